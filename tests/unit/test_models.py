"""The default method's ridge and tree solvers against scikit-learn's."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as SklearnRidge
from sklearn.tree import DecisionTreeRegressor

from fsengine.kernels import trees
from fsengine.models.additive import Ridge
from fsengine.models.losses import Logistic, Softmax, Squared
from fsengine.models.trees import Booster, TreeEnsemble


@pytest.mark.parametrize("class_count", [0, 2, 4])
def test_ridge_matches_scikit_learn(class_count):
    rng = np.random.default_rng(class_count)
    x, weight = rng.normal(size=(300, 5)) + rng.normal(size=(300, 1)), rng.uniform(0.5, 2, 300)
    y = x[:, 0] - x[:, 1] + rng.normal(size=300)
    labels = np.digitize(y, [-1, 0, 1] if class_count == 4 else [0.5])
    loss = {0: Squared(y[:, None]), 2: Logistic(labels[:, None] * 1.0), 4: Softmax(labels, 4)}
    penalties = np.r_[1e-9, np.full(5, 3.0)]
    beta = Ridge(np.vstack([np.ones(300), x.T]), loss[class_count], weight).solve(
        penalties, 200, 1e-12
    )
    reference = (
        LogisticRegression(alpha=3.0, tol=1e-10, max_iter=999) if class_count else SklearnRidge(3.0)
    )
    reference.fit(x, labels if class_count else y, sample_weight=weight)
    assert pytest.approx(np.atleast_2d(reference.coef_), abs=1e-3) == beta[1:].T


@pytest.mark.parametrize("output_count", [1, 3])
def test_tree_partition_matches_scikit_learn(output_count):
    rng = np.random.default_rng(output_count)
    codes = rng.integers(0, 8, (2000, 4), dtype=np.uint8)
    y = (
        np.sin(codes[:, :output_count]) * (codes[:, 3:] > 2)
        + codes[:, 1:2] / 4
        + rng.normal(0, 0.1, (2000, output_count))
    )
    # Large weights make the leaves' L2 penalty negligible; scikit-learn's trees have none.
    sketch = np.column_stack([np.ones(2000), y - y.mean(axis=0)]).astype(np.float32) * 1000
    splits, node = np.zeros((8, 2), np.uint32), np.empty(2000, np.uint32)
    columns, level_counts = np.arange(4, dtype=np.uint32), np.full(4, 8, np.uint64)
    trees.grow_tree(codes, columns, level_counts, sketch, 19_500.0, splits, np.zeros(4), node)
    leaves = DecisionTreeRegressor(max_depth=3, min_samples_leaf=20).fit(codes, y).apply(codes)
    assert len(set(zip(node, leaves, strict=True))) == len(set(node)) == len(set(leaves)) == 8


def test_ensemble_reproduces_the_boosters_held_out_predictions():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (1500, 12), dtype=np.uint8)
    y = ((codes[:, 0] > 7) * (codes[:, 1] / 8.0))[:, None]
    booster = Booster(codes, np.full(12, 16, np.uint64), Squared(y[:1000]), np.ones(1000))
    for _ in range(60):
        booster.add_tree()
    assert TreeEnsemble.from_booster(booster, 60).predict(codes[1000:]) == pytest.approx(
        booster.held_out_raw
    )
    assert np.mean((booster.held_out_raw - y[1000:]) ** 2) < 0.03 * y.var()
    assert set(np.argsort(booster.gains)[-2:]) == {0, 1}

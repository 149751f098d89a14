"""Model fitnesses against statsmodels, scikit-learn and LightGBM."""

import lightgbm
import numpy as np
import pytest
import statsmodels.formula.api as smf
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import (
    accuracy_score,
    average_precision_score,
    balanced_accuracy_score,
    f1_score,
    log_loss,
    mean_absolute_error,
    mean_squared_error,
    r2_score,
    roc_auc_score,
    root_mean_squared_error,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fsengine
from fsengine.kernels import gram
from fsengine.model_selection.scorers import Scorer
from fsengine.model_selection.splitters import make_folds
from fsengine.preprocessing.ingest import ingest
from fsengine.preprocessing.table import ColumnKind, Table
from helpers import make_planted_frame

SPLIT = {"columns": {"split": "part"}}


def make_frame(seed=0):
    frame, rng = make_planted_frame(400, seed=seed), np.random.default_rng(seed + 100)
    frame["c1"] = 50 + 7 * frame.c1
    return frame.assign(
        kind=rng.choice(list("abc"), 400), part=np.arange(400) % 2, w=rng.random(400) + 0.1
    )


def split_frame(frame):
    return frame[frame.part == 0], frame[frame.part == 1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("interactions", [False, True])
@pytest.mark.parametrize("columns", [["c3"], ["c0", "c1", "c4"], ["c0", "kind"]])
def test_linear_fitnesses_match_statsmodels(seed, interactions, columns):
    frame = make_frame(seed)
    train, valid = split_frame(frame)
    fit = smf.ols(f"y ~ ({' + '.join(columns)})**{1 + interactions}", train).fit()
    expected = {"r2": r2_score(valid.y, fit.predict(valid)), "f-statistic": fit.fvalue}
    expected["bic"] = -fit.bic
    if "kind" not in columns:  # a category's p-values depend on its reference level
        expected["p-value"] = -np.log(fit.pvalues.mean())
    for kind, value in expected.items():
        fitness = {"kind": kind, "interactions": interactions}
        actual = fsengine.score(frame, columns, "y", fitness=fitness, **SPLIT)
        assert actual == pytest.approx(value, rel=1e-8), kind


@pytest.mark.parametrize("kind", ["r2", "f-statistic", "bic"])
def test_collinear_column_does_not_change_the_score(kind):
    frame = make_frame().assign(sum=lambda f: f.c0 + 2 * f.c1)
    scores = [
        fsengine.score(frame, s, "y", fitness=kind) for s in (["c0", "c1"], ["c0", "c1", "sum"])
    ]
    assert scores[0] == pytest.approx(scores[1])


def test_missing_values_get_an_indicator_term():
    frame = make_frame()
    frame.loc[::5, "c0"] = np.nan
    fit = smf.ols("y ~ c0 + is_missing", frame.assign(is_missing=frame.c0.isna()).fillna(0)).fit()
    assert fsengine.score(frame, "c0", "y", fitness="f-statistic") == pytest.approx(fit.fvalue)


def test_weights_apply_to_fit_and_score():
    train, valid = split_frame(frame := make_frame())
    fit = smf.wls("y ~ c0", train, weights=train.w).fit()
    actual = fsengine.score(
        frame, "c0", "y", fitness="r2", columns={"split": "part", "weight": "w"}
    )
    assert actual == pytest.approx(r2_score(valid.y, fit.predict(valid), sample_weight=valid.w))


def test_lightgbm_fitness_matches_its_sklearn_api():
    train, valid = split_frame(frame := make_frame())
    columns, params = ["c0", "c1"], {"n_estimators": 20, "num_leaves": 5}

    def approximate_score(data, **overrides):
        fitness = {"kind": "lightgbm", "params": params, **overrides}
        return pytest.approx(fsengine.score(data, columns, "y", fitness=fitness, **SPLIT), rel=1e-6)

    options = params | {"n_jobs": 1, "verbose": -1}
    predicted = (
        lightgbm.LGBMRegressor(**options).fit(train[columns], train.y).predict(valid[columns])
    )
    assert r2_score(valid.y, predicted) == approximate_score(frame)
    assert -mean_absolute_error(valid.y, predicted) == approximate_score(frame, metric="mae")
    model = lightgbm.LGBMClassifier(**options).fit(train[columns], train.y > 1)
    probability, classes = model.predict_proba(valid[columns])[:, 1], frame.assign(y=frame.y > 1)
    assert -log_loss(valid.y > 1, probability) == approximate_score(classes)
    assert roc_auc_score(valid.y > 1, probability) == approximate_score(classes, metric="auc")


@pytest.mark.parametrize(
    "fitness", [Ridge(30), {"kind": "estimator", "estimator": "Ridge", "params": {"alpha": 30}}]
)
def test_estimator_accepts_an_instance_or_a_name(fitness):
    train, valid = split_frame(frame := make_frame())
    expected = Ridge(30).fit(train[["c0"]], train.y).score(valid[["c0"]], valid.y)
    assert fsengine.score(frame, "c0", "y", fitness=fitness, **SPLIT) == pytest.approx(expected)


def test_unseeded_estimator_is_reproducible():
    frame, forest = make_frame().assign(y=lambda f: f.y > 0), RandomForestClassifier(5)
    scores = {fsengine.score(frame, ["c0", "kind"], "y", fitness=forest) for _ in range(2)}
    assert len(scores) == 1
    assert forest.random_state is None


def test_custom_fitness_accepts_a_function_class_or_instance():
    def correlate_sum(X, y):
        return X.sum(axis=1).corr(y)

    class CorrelationFitness:
        def prepare(self, X, y):
            self.X, self.y = X, y

        def score(self, labels):
            return correlate_sum(self.X[labels], self.y)

    def propose_pairs(space):
        yield [(a, b) for a in range(space.count) for b in range(a)]

    for fitness in (correlate_sum, CorrelationFitness, CorrelationFitness()):
        selection = fsengine.select(
            make_planted_frame(), "y", search=propose_pairs, fitness=fitness
        )
        assert selection.searched == ["c0", "c1"]


def test_custom_fitness_exception_propagates():
    with pytest.raises(ZeroDivisionError):
        fsengine.select(make_planted_frame(), "y", search="forward", fitness=lambda X, y: 1 / 0)


def test_incompatible_metric_is_rejected_before_training(monkeypatch):
    monkeypatch.delattr(lightgbm, "Booster")
    with pytest.raises(fsengine.SpecError, match="'auc' does not fit a regression"):
        fsengine.select(
            make_planted_frame(),
            "y",
            search="forward",
            fitness={"kind": "lightgbm", "metric": "auc"},
        )


@pytest.mark.parametrize("seed", range(3))
def test_gram_kernels_match_numpy(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(80), rng.normal(size=(80, 4))]
    x[:, 3] = x[:, 1] - x[:, 2]
    y = x[:, 1:3] + rng.normal(size=(80, 2))
    halves = [np.c_[x, y][rows] for rows in (slice(50), slice(50, None))]
    train, valid = (np.array([half.T @ half]) for half in halves)
    terms = np.arange(5)
    factor, independent = gram.factorize_gram(train[0], terms, 2)
    assert independent.tolist() == [True, True, True, False, True]
    expected = np.linalg.cholesky(x[:50, independent].T @ x[:50, independent])
    np.testing.assert_allclose(factor[:5][np.ix_(independent, independent)], expected)
    fitted = x @ np.linalg.lstsq(x[:50], y[:50], rcond=None)[0]
    sums = ((fitted[:50] - y[:50].mean(axis=0)) ** 2).sum(), ((y - fitted)[:50] ** 2).sum(), 4
    assert gram.compute_sums_of_squares(train[0], terms, 2) == pytest.approx(sums)
    expected = r2_score(y[50:], fitted[50:], multioutput="variance_weighted")
    assert gram.compute_validation_r2(train, valid, terms, 2) == pytest.approx(expected)


@pytest.mark.parametrize("max_shared_terms", [1200, 0])
@pytest.mark.parametrize("levels", [3, 45])  # the dense and the sparse Gram computation
def test_weighted_r2_in_folds_matches_statsmodels(monkeypatch, levels, max_shared_terms):
    monkeypatch.setattr("fsengine.fitness.linear.MAX_SHARED_TERMS", max_shared_terms)
    frame = make_frame()[["c0", "w", "y"]].assign(kind=[f"k{k % levels}" for k in range(400)])
    fields = {"target": "y", "columns": {"weight": "w"}}
    scores = []
    for fold in make_folds(ingest(frame, fsengine.Spec.parse(fields)).table, 5, 0):
        train, valid = frame.iloc[fold.train], frame.iloc[fold.valid]
        predicted = smf.wls("y ~ c0 + kind", train, weights=train.w).fit().predict(valid)
        scores.append(r2_score(valid.y, predicted, sample_weight=valid.w))
    actual = fsengine.score(frame, ["c0", "kind"], fitness="r2", **fields)
    assert actual == pytest.approx(np.mean(scores))


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("no", "yes"), (2.0, 5.0)])
def test_estimators_and_metrics_use_original_labels(labels):
    frame = make_frame().assign(y=lambda f: np.array(labels)[(f.y > -1.5).astype(int)])
    (train, valid), positive_label = split_frame(frame), labels[1]
    model = LogisticRegression(class_weight={labels[0]: 5, positive_label: 1})
    model.fit(train[["c0"]], train.y)
    expected = {
        "f1": f1_score(valid.y, model.predict(valid[["c0"]]), pos_label=positive_label),
        "average-precision": average_precision_score(valid.y == positive_label, valid.c0),
    }
    for metric, value in expected.items():
        fitness = {"kind": "estimator", "estimator": model, "metric": metric}
        assert fsengine.score(frame, "c0", "y", fitness=fitness, **SPLIT) == pytest.approx(value)

    params = {"scale_pos_weight": 0.2, "n_estimators": 10}
    model = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, **params).fit(train[["c0"]], train.y)
    actual = fsengine.score(
        frame, "c0", "y", fitness={"kind": "lightgbm", "params": params}, **SPLIT
    )
    assert actual == pytest.approx(-log_loss(valid.y, model.predict_proba(valid[["c0"]])))


@pytest.mark.parametrize("text", [["kind"], make_column_selector(dtype_exclude="number")])
def test_encoding_pipeline_receives_original_columns(text):
    train, valid = split_frame(frame := make_frame().assign(y=lambda f: f.y + (f.kind == "a")))
    for columns in (["c0", "kind"], ["c0"]):
        model = make_pipeline(
            make_column_transformer((OneHotEncoder(), text), remainder="passthrough"), Ridge(9)
        )
        actual = fsengine.score(frame, columns, "y", fitness=model, **SPLIT)
        model = model if "kind" in columns else Ridge(9)
        assert actual == pytest.approx(
            model.fit(train[columns], train.y).score(valid[columns], valid.y)
        )


def test_lightgbm_is_invariant_to_scale_and_column_names():
    frame, fitness = make_frame(), {"kind": "lightgbm", "params": {"n_estimators": 10}}
    frames = [frame, frame.assign(c0=frame.c0 * 1e-40), frame.assign(y=frame.y + 1e10)]
    frames += [frame.assign(y=frame.y * unit) for unit in (1e-30, 1e45)]
    scores = [fsengine.score(data, "c0", "y", fitness=fitness, **SPLIT) for data in frames]
    named, model = frame.rename(columns={"c0": "a[b]: c"}), lightgbm.LGBMRegressor(n_estimators=10)
    scores.append(fsengine.score(named, "a[b]: c", "y", fitness=model, **SPLIT))
    assert scores == pytest.approx([scores[0]] * 6, abs=1e-4)


@pytest.mark.parametrize(
    "fitness",
    [
        {"kind": "lightgbm", "params": {"num_leafs": 2}},
        {"kind": "estimator", "estimator": "LGBMRegressor", "params": {"num_leafs": 2}},
        make_pipeline(lightgbm.LGBMRegressor(num_leafs=2)),
    ],
)
def test_unknown_lightgbm_parameter_is_rejected(fitness):
    with pytest.raises(fsengine.SpecError, match="'num_leafs'; did you mean 'num_lea"):
        fsengine.score(make_frame(), "c0", "y", fitness=fitness)


def make_scorer(name, target, class_count):
    return Scorer(name, Table(["x"], [target], [ColumnKind.NUMBER], target, class_count))


@pytest.mark.parametrize(
    ("name", "function", "sign"),
    [
        ("r2", r2_score, 1),
        ("neg_mean_squared_error", mean_squared_error, -1),
        ("RMSE", root_mean_squared_error, -1),
        ("l1", mean_absolute_error, -1),
    ],
)
def test_regression_scorers_match_scikit_learn(name, function, sign):
    target, predicted, weight = np.random.default_rng(0).random((3, 60))
    expected = sign * function(target, predicted, sample_weight=weight)
    assert make_scorer(name, target, 0)(target, predicted, weight) == pytest.approx(expected)


def test_multiclass_scorers_match_scikit_learn():
    rng = np.random.default_rng(0)
    target, weight = rng.integers(0, 3, 60), rng.random(60)
    probabilities = rng.dirichlet(np.ones(3), 10).repeat(6, axis=0)  # with ties
    labels, options = probabilities.argmax(axis=1), {"sample_weight": weight}
    expected = {
        "log_loss": -log_loss(target, probabilities, **options),
        "roc_auc": roc_auc_score(target, probabilities, multi_class="ovr", **options),
        "average-precision": average_precision_score(target, probabilities, **options),
        "accuracy": accuracy_score(target, labels, **options),
        "balanced-accuracy": balanced_accuracy_score(target, labels, **options),
        "f1": f1_score(target, labels, average="macro", **options),
    }
    actual = {
        name: make_scorer(name, target, 3)(target, probabilities, weight) for name in expected
    }
    assert actual == pytest.approx(expected)
    with pytest.raises(ValueError, match="NaN"):
        make_scorer("auc", target, 3)(target, probabilities * np.nan, weight)

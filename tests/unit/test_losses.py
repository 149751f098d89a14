"""Each loss against scikit-learn or statsmodels, and against its own derivative."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import approx_fprime, minimize
from scipy.special import expit, softmax
from sklearn import metrics

from fsengine.models import losses
from fsengine.models.losses import make_loss
from fsengine.models.metrics import Metric
from fsengine.preprocessing.table import ColumnKind, Table, Target
from fsengine.preprocessing.winsorizing import set_target_limits

ROW_COUNT = 120
rng = np.random.default_rng(0)
X, WEIGHT, EXPOSURE = (
    rng.normal(size=(ROW_COUNT, 2)),
    rng.integers(1, 4, ROW_COUNT),
    rng.uniform(0.1, 2, ROW_COUNT),
)
SKEWED = np.exp(2 * X[:, 0] + rng.normal(size=ROW_COUNT)) * (rng.random(ROW_COUNT) < 0.8)


def make_table(target, class_count=0, **fields):
    return Table(["a", "b"], list(X.T), [ColumnKind.NUMBER] * 2, target, class_count, **fields)


TABLES = {
    losses.Squared: make_table(X[:, 0] + rng.normal(size=ROW_COUNT)),
    losses.Logistic: make_table(rng.integers(0, 2, ROW_COUNT), 2),
    losses.Softmax: make_table(rng.integers(0, 3, ROW_COUNT), 3),
    losses.Poisson: make_table(rng.poisson(EXPOSURE * np.exp(X[:, 0])) * 70.0, exposure=EXPOSURE),
    losses.Tweedie: make_table(SKEWED, target_limits=(-np.inf, np.inf)),
    losses.Cox: make_table(
        rng.exponential(np.exp(-X[:, 0])).round(1), event=rng.random(ROW_COUNT) < 0.7
    ),
}


def make_raw_predictions(loss):
    return np.random.default_rng(1).normal(size=(ROW_COUNT, loss.output_count)).round(1)


@pytest.mark.parametrize("loss_class", TABLES)
def test_gradients_are_the_derivatives_of_the_losses(loss_class):
    loss = make_loss(replace(TABLES[loss_class], weight=WEIGHT.astype(float)))
    assert type(loss) is loss_class
    raw = make_raw_predictions(loss)
    residuals, curvature = loss.compute_gradients(raw)
    gradient = approx_fprime(
        raw.ravel(), lambda r: WEIGHT @ loss.compute_losses(r.reshape(raw.shape)), 1e-6
    )
    np.testing.assert_allclose(-gradient, (residuals * WEIGHT[:, None]).ravel(), atol=1e-4)
    if loss_class is not losses.Cox:  # its curvature holds the baseline hazard fixed
        shifted_residuals = loss.compute_gradients(raw + 1e-6 * np.eye(loss.output_count)[0])[0]
        np.testing.assert_allclose(
            (residuals - shifted_residuals)[:, 0] / 1e-6, curvature[:, 0], rtol=1e-3
        )


@pytest.mark.parametrize("loss_class", TABLES)
def test_null_model_residuals_have_zero_mean_and_variance_equal_to_curvature(loss_class):
    loss = make_loss(TABLES[loss_class])
    residuals, curvature = loss.compute_gradients(
        loss.predict_baseline(np.ones(ROW_COUNT), ROW_COUNT)
    )
    np.testing.assert_allclose(residuals.mean(axis=0), 0, atol=0.01)
    np.testing.assert_allclose(residuals.var(axis=0), curvature.mean(axis=0), rtol=0.15)


def test_losses_and_scores_match_scikit_learn():
    weighted = {"sample_weight": WEIGHT}
    for loss_class, link in (
        (losses.Logistic, lambda r: expit(r[:, 0])),
        (losses.Softmax, softmax),
    ):
        loss, target = make_loss(TABLES[loss_class]), TABLES[loss_class].target
        raw = make_raw_predictions(loss) + 1e-3 * X[:, :1] * np.arange(loss.output_count)
        probabilities = link(raw) if loss_class is losses.Logistic else link(raw, axis=1)
        mean = np.average(loss.compute_losses(raw), weights=WEIGHT)
        assert mean == pytest.approx(metrics.log_loss(target, probabilities, **weighted))
        expected = metrics.roc_auc_score(target, probabilities, multi_class="ovr", **weighted)
        assert loss.compute_metric(raw, WEIGHT) == pytest.approx(expected)

    target, raw = TABLES[losses.Squared].target, X[:, :1] / 2
    expected = metrics.r2_score(target, raw[:, 0] * target.std() + target.mean(), **weighted)
    assert make_loss(TABLES[losses.Squared]).compute_metric(raw, WEIGHT) == pytest.approx(expected)
    means = np.exp(raw[:, 0]) * SKEWED.mean()
    expected = metrics.d2_tweedie_score(SKEWED, means, power=1.5, **weighted)
    assert make_loss(TABLES[losses.Tweedie]).compute_metric(raw, WEIGHT) == pytest.approx(
        expected, rel=1e-3
    )


def minimize_loss(loss, weight, inputs):
    def compute_total_loss(beta):
        return weight @ loss.compute_losses((inputs @ beta)[:, None])

    return minimize(compute_total_loss, np.zeros(inputs.shape[1])).x


def test_poisson_matches_a_glm_with_an_offset():
    table, inputs = TABLES[losses.Poisson], sm.add_constant(X)
    fit = sm.GLM(table.target, inputs, sm.families.Poisson(), exposure=EXPOSURE).fit()
    beta = minimize_loss(loss := make_loss(table), np.ones(ROW_COUNT), inputs)
    np.testing.assert_allclose(beta[1:], fit.params[1:], atol=1e-4)
    explained = loss.compute_explained_deviance((inputs @ beta)[:, None], np.ones(ROW_COUNT))
    assert explained == pytest.approx(1 - fit.deviance / fit.null_deviance, rel=1e-4)


def test_cox_matches_statsmodels_with_ties_weights_and_a_fold():
    table, rows = TABLES[losses.Cox], np.arange(ROW_COUNT)[::-1][:90]
    loss = make_loss(replace(table, weight=WEIGHT * 1.0)).take_rows(rows)
    repeated_rows = rows.repeat(WEIGHT[rows])
    model = sm.PHReg(table.target[repeated_rows], X[repeated_rows], table.event[repeated_rows])
    beta = minimize_loss(loss, WEIGHT[rows], X[rows])
    np.testing.assert_allclose(beta, model.fit().params, atol=1e-4)
    gain = WEIGHT[rows] @ (
        loss.compute_losses(np.zeros((90, 1))) - loss.compute_losses((X[rows] @ beta)[:, None])
    )
    assert gain == pytest.approx(model.loglike(beta) - model.loglike(0 * beta))


def test_concordance_matches_brute_force():
    table = TABLES[losses.Cox]
    time, event, raw = table.target, table.event, X[:, :1].round(1)
    is_earlier = (time[:, None] < time) | (time[:, None] == time) & ~event
    pairs = is_earlier * event[:, None] * np.outer(WEIGHT, WEIGHT)
    expected = (pairs * (np.sign(raw - raw.T) + 1) / 2).sum() / pairs.sum()
    assert make_loss(table).compute_metric(raw, WEIGHT) == pytest.approx(expected)


def test_multi_target_loss_weights_targets_equally():
    numeric, multiclass = TABLES[losses.Squared], TABLES[losses.Softmax]
    loss = make_loss(replace(numeric, extra_targets=(Target(multiclass.target, 3),)))
    raw, ones = make_raw_predictions(loss), np.ones(ROW_COUNT)
    parts = [(make_loss(numeric), raw[:, :1]), (make_loss(multiclass), raw[:, 1:])]
    expected = np.mean([part.compute_explained_deviance(outputs, ones) for part, outputs in parts])
    assert loss.compute_explained_deviance(raw, ones) == pytest.approx(expected)
    assert loss.compute_metric(raw, ones) == pytest.approx(expected)
    assert loss.metric is Metric.MEAN_D2
    residuals = np.hstack([part.compute_gradients(outputs)[0] for part, outputs in parts])
    np.testing.assert_allclose(
        loss.take_rows(np.arange(9)).compute_gradients(raw[:9])[0], residuals[:9]
    )


@pytest.mark.parametrize("seed", range(3))
def test_target_tails_are_winsorized_only_if_unpredictable(seed):
    rng = np.random.default_rng(seed)
    x, normal = rng.normal(size=(2, 4000))

    def winsorize_target(target):
        limits = set_target_limits(Table(["x"], [x], [ColumnKind.NUMBER], target, 0)).target_limits
        return target if limits is None else np.clip(target, *limits)

    np.testing.assert_array_equal(winsorize_target(x + normal), x + normal)
    assert np.corrcoef(x, winsorize_target(x + rng.standard_cauchy(4000)))[0, 1] > 0.25
    sigma = np.where(x > 0, 1.3, 0.3)  # both halves have mean 1
    skewed = np.exp(sigma * normal - sigma**2 / 2)
    assert winsorize_target(skewed)[x > 0].mean() > 0.95 * skewed[x > 0].mean()

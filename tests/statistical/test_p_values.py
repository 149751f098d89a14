"""Size and power of the column tests, on independent and on dependent rows."""

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

from fsengine.inference.residuals import standardize_residuals
from fsengine.inference.tester import ColumnTester
from fsengine.models.losses import make_loss
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.table import Table


def make_table(x, y, class_count=0, kind="number", **roles):
    x = np.atleast_2d(x).astype(float)
    return Table(list(range(len(x))), list(x), [kind] * len(x), y, class_count, **roles)


def make_series(x, y):
    return make_table(x, y, time=np.arange(len(y)))


def make_tester(table, binned=None, model_columns=()):
    """Return a tester for the residuals of the intercept-only model."""
    loss, row_count = make_loss(table), table.row_count
    intercept = loss.fit_intercept(np.ones(row_count) if table.weight is None else table.weight)
    residuals, hessians = loss.compute_gradients(np.tile(intercept, (row_count, 1)))
    standardized = standardize_residuals(table, residuals.T, hessians.T)
    return ColumnTester(binned or BinnedFeatures(table), standardized, model_columns)


def collect_p_values(simulate, run_count, partners=()):
    tables = (simulate(np.random.default_rng(seed)) for seed in range(run_count))
    log_p = [
        make_tester(table).test_columns(np.arange(len(partners), table.column_count), partners)
        for table in tables
    ]
    return np.exp(log_p).ravel()


def assert_size_controlled(p, levels=(0.05, 0.001)):
    """Apply a binomial test, at 0.001, that the rejection rate is at most 1.2 times each level."""
    for level in levels:
        assert (p < level).sum() <= stats.binom.isf(0.001, len(p), 1.2 * level), level


def simulate_ar1(rng, phi, *shape):
    return lfilter([1], [1, -phi], rng.normal(size=shape))


COLUMNS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "sparse": lambda rng, shape: rng.poisson(0.02, shape),
    "category": lambda rng, shape: np.minimum(rng.geometric(0.2, shape) - 1, 20),
}
TARGETS = {
    "normal": lambda rng, n: {"y": rng.normal(size=n)},
    "skewed": lambda rng, n: {"y": rng.lognormal(0, 1.5, n)},
    "rare": lambda rng, n: {"y": (rng.permutation(n) < 6) * 1, "class_count": 2},
    "multiclass": lambda rng, n: {"y": rng.permutation(n) % 8, "class_count": 8},
    "weighted": lambda rng, n: {
        "y": rng.permutation(n) % 2,
        "class_count": 2,
        "weight": rng.lognormal(size=n),
    },
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("target", TARGETS)
def test_null_p_values_are_valid_in_the_far_tail(kind, target):
    rng = np.random.default_rng(0)
    x = COLUMNS[kind](rng, (2000, 200))
    binned = BinnedFeatures(make_table(x, x[0], kind=kind if kind == "category" else "number"))
    testers = [
        make_tester(make_table(x[0], **TARGETS[target](rng, 200)), binned) for _ in range(10)
    ]
    p = np.exp(np.concatenate([tester.test_columns(np.arange(2000)) for tester in testers]))
    assert_size_controlled(p, (0.05, 1e-3, 1e-4, 1e-6))
    assert_size_controlled(np.exp(testers[0].test_columns(np.arange(1, 2000), [0])))
    if kind == "normal" and target in ("normal", "multiclass"):
        assert np.abs(np.sort(p) - np.linspace(0, 1, len(p)))[: len(p) // 2].max() < 0.05
        assert (p < 0.05).mean() > 0.04


def simulate_unequal_exposure(rng):
    is_new = rng.integers(0, 2, 3000)
    years = np.where(is_new, rng.uniform(0.02, 0.5, 3000), rng.uniform(0.5, 1, 3000))
    return make_table(is_new, rng.poisson(0.2 * years) / years, weight=years)


def make_heteroscedastic_model(noise):
    return lambda rng: make_table(x := rng.normal(size=1000), (1 + 2 * (x > 1)) * noise(rng))


@pytest.mark.parametrize(
    "simulate",
    [
        simulate_unequal_exposure,
        make_heteroscedastic_model(lambda rng: rng.normal(size=1000)),
        make_heteroscedastic_model(lambda rng: rng.exponential(size=1000) - 1),
    ],
    ids=["exposure", "normal", "exponential"],
)
def test_p_values_are_valid_under_heteroscedasticity(simulate):
    assert_size_controlled(collect_p_values(simulate, 150), (0.05, 0.01))


def make_linear_model(row_count, noise, column=lambda rng, n: rng.normal(size=n)):
    return lambda rng: make_table(x := column(rng, row_count), x + noise(rng, row_count))


def simulate_class_marker(rng):
    y = np.repeat(np.arange(8), 7)
    return make_table(rng.normal(size=56) + 10 * (y == 0), y, 8)


DAYS, GROUPS = np.arange(1100), np.repeat(np.arange(100), 6)
ALTERNATIVES = {
    "16 rows": make_linear_model(16, lambda rng, n: 0.25 * rng.normal(size=n)),
    "Cauchy noise": make_linear_model(1000, lambda rng, n: 2 * rng.standard_cauchy(n)),
    "rare indicator": make_linear_model(
        1000, lambda rng, n: 0.5 * rng.normal(size=n), lambda rng, n: rng.random(n) < 0.01
    ),
    "quadratic": lambda rng: make_table(x := rng.normal(size=400), x**2 + 3 * rng.normal(size=400)),
    "class marker": simulate_class_marker,
    "weekends": lambda rng: make_series(
        DAYS % 7 > 4, 0.5 * (DAYS % 7 > 4) + simulate_ar1(rng, 0.5, 1100)
    ),
    "months": lambda rng: make_series(
        DAYS % 365 // 31, 3 * np.sin(DAYS / 58.1) + rng.normal(size=1100)
    ),
    "lag 7": lambda rng: make_series((y := simulate_ar1(rng, 1, 1107))[:-7], y[7:]),
    "random walk": lambda rng: make_series(
        x := simulate_ar1(rng, 1, 600), 0.25 * x + simulate_ar1(rng, 1, 600)
    ),
    "between groups": lambda rng: make_table(
        x := rng.normal(size=100)[GROUPS], 0.7 * x + rng.normal(size=100)[GROUPS], group=GROUPS
    ),
    "within groups": lambda rng: make_table(
        x := rng.normal(size=600),
        0.25 * x + 5 * rng.normal(size=100)[GROUPS] + rng.normal(size=600),
        group=GROUPS,
    ),
}


@pytest.mark.parametrize("name", ALTERNATIVES)
def test_effect_is_detected(name):
    assert np.median(collect_p_values(ALTERNATIVES[name], 11)) < 1e-4


def make_random_intercept_model(group_count, size, class_count=0):
    def simulate_table(rng):
        group = np.repeat(np.arange(group_count), rng.integers(size // 2, 2 * size, group_count))
        within = np.arange(30)[:, None] % 3 * rng.normal(size=(30, len(group)))
        y = rng.normal(size=group_count)[group] + rng.normal(size=len(group))
        x = rng.normal(size=(30, group_count))[:, group] + within
        return make_table(x, (y > 0.5) * 1 if class_count else y, class_count, group=group)

    return simulate_table


def simulate_unbalanced_panel(rng):
    day, shop = np.divmod(np.flatnonzero(rng.random(1500) < 0.6), 25)
    x = np.vstack([simulate_ar1(rng, 0.7, 15, 60)[:, day], rng.normal(size=(15, 25))[:, shop]])
    y = simulate_ar1(rng, 0.7, 60)[day] + rng.normal(size=25)[shop] + rng.normal(size=len(day))
    return make_table(x, y, group=shop, time=day)


def simulate_cohorts(rng):
    """Groups are nested in periods, and most periods have one group."""
    x, y = rng.integers(0, 10, (10, 100)), rng.normal(size=100)
    time = np.sort(rng.integers(0, 300, 100))[GROUPS]
    time = np.unique(time, return_inverse=True)[1]
    y = y[GROUPS] + rng.normal(size=600)
    return make_table(x[:, GROUPS], y, kind="category", group=GROUPS, time=time)


DEPENDENT_NULLS = {
    "groups nested in periods": simulate_cohorts,
    "random walks": lambda rng: make_series(
        simulate_ar1(rng, 1, 30, 300), simulate_ar1(rng, 1, 300)
    ),
    "random walks with drift": lambda rng: make_series(
        rng.normal(0.3, 1, (30, 300)).cumsum(axis=1), rng.normal(0.3, 1, 300).cumsum()
    ),
    "AR(1)": lambda rng: make_series(simulate_ar1(rng, 0.8, 30, 300), simulate_ar1(rng, 0.8, 300)),
    "daily values on hourly rows": lambda rng: make_series(
        rng.normal(size=(30, 40)).repeat(24, axis=1),
        rng.normal(size=40).repeat(24) + 0.3 * rng.normal(size=960),
    ),
    "100 groups": make_random_intercept_model(100, 4),
    "6 groups": make_random_intercept_model(6, 50),
    "binary target in groups": make_random_intercept_model(40, 6, class_count=2),
    "unbalanced panel": simulate_unbalanced_panel,
}


@pytest.mark.parametrize("name", DEPENDENT_NULLS)
def test_null_p_values_are_valid_on_dependent_rows(name):
    assert_size_controlled(collect_p_values(DEPENDENT_NULLS[name], 25))
    assert_size_controlled(collect_p_values(DEPENDENT_NULLS[name], 5, partners=[0]))


def test_moving_average_of_past_noise_is_not_significant():
    def simulate_table(rng):
        y = rng.normal(size=420)
        return make_series([np.convolve(y, np.ones(days))[19:419] for days in (3, 7, 20)], y[20:])

    assert_size_controlled(collect_p_values(simulate_table, 25))


def test_proxies_of_a_random_walk_are_not_significant_conditional_on_it():
    rng, proxies = np.random.default_rng(0), np.arange(1, 21)
    cause = simulate_ar1(rng, 1, 500)
    x = cause + 0.5 * simulate_ar1(rng, 1, 21, 500) * (np.arange(21) > 0)[:, None]
    table = make_series(x, cause + simulate_ar1(rng, 1, 500))
    assert make_tester(table).test_columns(proxies).max() < -10
    assert_size_controlled(np.exp(make_tester(table, model_columns=[0]).test_columns(proxies)))


def test_effective_sample_size_is_the_group_count_for_a_group_level_target():
    y = np.random.default_rng(0).normal(size=100)[GROUPS]
    assert make_tester(make_table(y, y)).effective_sample_size == 600
    grouped = make_tester(make_table(y, y, group=GROUPS))
    assert grouped.effective_sample_size == pytest.approx(100, rel=0.1)

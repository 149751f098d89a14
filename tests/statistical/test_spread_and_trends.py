"""Size and power of the tests under changes of spread, heavy tails and trends in time."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import fft, stats
from scipy.signal import lfilter

import fsengine
from fsengine.inference.residual_model import ResidualModel
from fsengine.inference.trend import compute_trend_log_p
from fsengine.pipeline.run import prepare_dataset
from fsengine.preprocessing.problem import Problem

DAYS = np.arange(600)


def compute_p_values(columns, y, **roles):
    """Return the marginal p-value of each of `columns`, by name."""
    spec = fsengine.Spec.parse({"target": "y", "columns": roles, "dependence": "none"})
    dataset = prepare_dataset(pd.DataFrame(columns).assign(y=y), spec)
    tester = Problem.from_dataset(dataset).get_cached(ResidualModel).make_tester((), ())
    log_p = tester.test_columns(np.arange(dataset.table.column_count))
    return dict(zip(dataset.table.labels, np.exp(log_p), strict=True))


def simulate_ar1(rng, phi, *shape):
    return lfilter([1], [1, -phi], rng.normal(size=shape))


@pytest.mark.parametrize(
    "simulate_target",
    [
        lambda rng, x: np.exp(x) * (1 - rng.exponential(size=len(x))),
        lambda rng, x: np.exp(x / 4) * (rng.lognormal(0, 1.5, len(x)) - np.exp(1.5**2 / 2)),
        lambda rng, x: (1 + 4 * (x > 1.3)) * (rng.lognormal(size=len(x)) - np.exp(0.5)),
    ],
    ids=["left skew", "winsorized target", "subgroup"],
)
def test_column_that_scales_skewed_noise_is_not_significant(simulate_target):
    rejection_count = 0
    for rng in np.random.default_rng(0).spawn(30):
        x = rng.normal(size=1000)
        rejection_count += compute_p_values({"x": x}, simulate_target(rng, x))["x"] < 0.01
    assert rejection_count <= stats.binom.isf(0.01, 30, 0.05)


@pytest.mark.parametrize("slope", [-0.8, 0.8])
def test_effect_on_the_mean_is_significant_beside_one_on_the_spread(slope):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    y = slope * x + np.exp(x / 2) * rng.lognormal(size=1500) - np.exp(x / 2 + 0.5)
    assert compute_p_values({"x": x}, y)["x"] < 1e-4


def test_power_under_cauchy_noise_matches_huber_regression():
    log_ratios = []
    for rng in np.random.default_rng(0).spawn(15):
        x = rng.normal(size=1000)
        y = 0.25 * x + rng.standard_cauchy(1000)
        expected = sm.RLM(y, sm.add_constant(x)).fit().pvalues[1]
        log_ratios.append(np.log(compute_p_values({"x": x}, y)["x"] / expected))
    assert np.median(log_ratios) < np.log(2)


@pytest.mark.parametrize("season", [0, 2])
def test_clocks_are_significant_under_a_trend_and_a_drifting_walk_is_not(season):
    rng = np.random.default_rng(0)
    columns = {
        "day": DAYS,
        "quarter": DAYS // 91,
        "noisy_trend": DAYS + 30 * rng.normal(size=600),
        "walk": rng.normal(0.4, 1, 600).cumsum(),
    }
    y = DAYS / 50 + season * np.sin(DAYS / 20) + simulate_ar1(rng, 0.5, 600)
    p = compute_p_values(columns, y, time="day")
    assert max(p["quarter"], p["noisy_trend"]) < 1e-3 < p["walk"]


@pytest.mark.parametrize(
    "simulate_series",
    [
        lambda rng: simulate_ar1(rng, 1, 200),
        lambda rng: simulate_ar1(rng, 1, 20),
        lambda rng: simulate_ar1(rng, 1, 200) + 5 * rng.normal(size=200),
        lambda rng: simulate_ar1(rng, 0.8, 200).cumsum(),
    ],
    ids=["walk", "short walk", "noisy walk", "smooth walk"],
)
def test_trend_test_is_valid_on_random_walks(simulate_series):
    log_p = []
    for rng in np.random.default_rng(0).spawn(80):
        components = fft.dct(simulate_series(rng))[None, 1:]
        log_p.append(compute_trend_log_p(components, components[:0]))
    assert (np.exp(log_p) < 0.05).sum() <= stats.binom.isf(0.005, 80, 0.05)


def test_random_walks_do_not_interact_with_a_fitted_random_walk():
    log_p = []
    for rng in np.random.default_rng(0).spawn(10):
        frame = pd.DataFrame(simulate_ar1(rng, 1, 11, 600).T).add_prefix("c")
        frame = frame.assign(day=DAYS, y=0.3 * frame.c0 + simulate_ar1(rng, 1, 600))
        spec = fsengine.Spec.parse({"target": "y", "columns": {"time": "day"}})
        model = Problem.from_dataset(prepare_dataset(frame, spec)).get_cached(ResidualModel)
        log_p.append(model.make_tester((0,), ()).test_columns(np.arange(1, 11), [0]))
    assert (np.exp(log_p) < 0.01).sum() <= stats.binom.isf(0.005, 100, 0.01)

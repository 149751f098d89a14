"""A decoy column changes a target's exposure, censoring or variance, but never its mean."""

import numpy as np
import pytest

import fsengine
from helpers import make_noise_frame

RUN_COUNT = 12


def simulate_claims(rng, signal, decoy):
    years = np.where(decoy, 0.15, 1.0) * rng.uniform(0.5, 1.5, len(decoy))
    amount = rng.gamma(rng.poisson(years * np.exp(signal)), 300)
    return {"years": years, "y": amount}, {"exposure": "years"}


def simulate_rates(rng, signal, decoy):
    years = np.where(decoy, 0.1, 1.0) * rng.uniform(0.5, 1.5, len(decoy))
    rate = rng.poisson(years * np.exp(signal - 0.5)) / years
    return {"years": years, "y": rate}, {"weight": "years"}


def simulate_survival(rng, signal, decoy):
    event_time = rng.exponential(np.exp(-3 * signal))
    censoring_time = rng.uniform(0, np.where(decoy, 0.5, 10))
    columns = {"y": np.minimum(event_time, censoring_time), "died": event_time < censoring_time}
    return columns, {"event": "died"}


def simulate_skewed(rng, signal, decoy):
    shape = np.where(decoy, 0.3, 5)
    return {"y": np.exp(signal) * rng.gamma(shape, 1 / shape)}, {}


def simulate_outliers(rng, signal, decoy):
    y = 2 * signal + rng.standard_cauchy(len(decoy)) + 1e6 * (rng.random(len(decoy)) < 0.02)
    return {"y": y}, {}


@pytest.mark.parametrize(
    "simulate",
    [simulate_claims, simulate_rates, simulate_survival, simulate_skewed, simulate_outliers],
)
def test_cause_is_selected_and_decoy_is_not(simulate):
    selected = []
    for seed in range(RUN_COUNT):
        frame, rng = make_noise_frame(800, 3, seed)
        frame["decoy"] = rng.random(800) < 0.5
        columns, roles = simulate(rng, 0.5 * frame.c0, frame.decoy)
        selected.append(fsengine.select(frame.assign(**columns), "y", columns=roles).features)
    # The test for predictable tails has size 0.005, and a false positive leaves outliers unclipped.
    assert sum("c0" not in features for features in selected) <= (simulate is simulate_outliers)
    # At a true error rate of 5%, more than 2 errors in 12 runs has probability 0.02.
    assert sum(features != ["c0"] for features in selected) <= 2

"""Counts, amounts, lifetimes and skewed numbers: error rates and power against the correctly
specified statsmodels model."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm

import fsengine
from common import map_in_processes, print_table, scale_count, select_cases

RUN_COUNT = scale_count(40)
ALPHA, COLUMN_COUNT = 0.05, 10


class Scenario(NamedTuple):
    # Draws the target's columns from the linear predictor, and a decoy that leaves the mean as is.
    draw: Callable[[np.random.Generator, Any, Any], dict[str, Any]]
    fields: dict[str, Any]
    oracle: Callable[[pd.DataFrame, pd.DataFrame], Any]  # fits the correctly specified model
    weak: float  # an effect size at which the oracle has about 80% power


def draw_counts(rng, signal, decoy):
    years = np.where(decoy, rng.uniform(0.05, 0.5, len(signal)), rng.uniform(0.5, 1.5, len(signal)))
    return {"years": years, "y": rng.poisson(years * np.exp(signal - 0.7))}


def draw_amounts(rng, signal, decoy):
    claims = draw_counts(rng, signal, decoy)
    return claims | {"y": rng.gamma(2 * claims["y"], 500)}


def draw_rates(rng, signal, decoy):
    claims = draw_counts(rng, signal, decoy)
    return claims | {"y": claims["y"] / claims["years"]}


def draw_lifetimes(rng, signal, decoy):
    event_time = (rng.exponential(size=len(signal)) / np.exp(signal)) ** (1 / 1.5)
    censoring_time = rng.uniform(0, np.where(decoy, 1, 4))
    return {"y": np.minimum(event_time, censoring_time), "died": event_time < censoring_time}


def draw_skewed(rng, signal, decoy):
    sigma = np.where(decoy, 1.2, 0.6)
    return {"y": np.exp(signal + rng.normal(0, sigma) - sigma**2 / 2)}


def draw_cauchy(rng, signal, decoy):
    return {"y": signal + rng.standard_cauchy(len(signal)) * np.where(decoy, 0.6, 0.4)}


def draw_gaussian(rng, signal, decoy):
    return {"y": signal + rng.normal(size=len(signal))}


def draw_two_targets(rng, signal, decoy):
    return draw_gaussian(rng, signal, decoy) | {"left": rng.random(len(signal)) < 0.3}


def make_poisson_model(frame, inputs, target=None):
    target = frame.y if target is None else target
    return sm.GLM(target, sm.add_constant(inputs), sm.families.Poisson(), exposure=frame.years)


def fit_gamma_model(frame, inputs):
    family = sm.families.Gamma(sm.families.links.Log())
    return sm.GLM(frame.y, sm.add_constant(inputs), family).fit(cov_type="HC1")


EXPOSURE = {"columns": {"exposure": "years"}}
SCENARIOS = {
    "plain": Scenario(draw_gaussian, {}, lambda f, x: sm.OLS(f.y, sm.add_constant(x)).fit(), 0.125),
    "counts": Scenario(draw_counts, EXPOSURE, lambda f, x: make_poisson_model(f, x).fit(), 0.19),
    "amounts": Scenario(
        draw_amounts, EXPOSURE, lambda f, x: make_poisson_model(f, x).fit(scale="X2"), 0.23
    ),
    "rates": Scenario(
        draw_rates,
        {"columns": {"weight": "years"}},
        lambda f, x: make_poisson_model(f, x, f.y * f.years).fit(),
        0.19,
    ),
    "lifetimes": Scenario(
        draw_lifetimes,
        {"columns": {"event": "died"}},
        lambda f, x: sm.PHReg(f.y, x, f.died).fit(),
        0.16,
    ),
    "skewed": Scenario(draw_skewed, {}, fit_gamma_model, 0.14),
    "cauchy": Scenario(draw_cauchy, {}, lambda f, x: sm.RLM(f.y, sm.add_constant(x)).fit(), 0.11),
    "several": Scenario(
        draw_two_targets,
        {"target": ["y", "left"]},
        lambda f, x: sm.OLS(f.y, sm.add_constant(x)).fit(),
        0.125,
    ),
}


def make_frame(scenario, seed, strong, weak, row_count=1000):
    rng = np.random.default_rng(seed)
    inputs = pd.DataFrame(rng.normal(size=(row_count, COLUMN_COUNT - 1))).add_prefix("c")
    inputs = inputs.rename(columns={"c0": "strong", "c1": "weak"})
    inputs["decoy"] = rng.integers(0, 2, row_count)
    signal = (strong * inputs.strong + weak * inputs.weak).to_numpy()
    return inputs.assign(**scenario.draw(rng, signal, inputs.decoy.to_numpy())), inputs


def select_features(frame, fields):
    return fsengine.select(frame, **{"target": "y", "progress": False} | fields)


def measure_rates(name):
    scenario, outcomes = SCENARIOS[name], []
    for seed in range(RUN_COUNT):
        null_features = select_features(
            make_frame(scenario, seed, 0, 0)[0], scenario.fields
        ).features
        frame, inputs = make_frame(scenario, RUN_COUNT + seed, 0.5, scenario.weak)
        selection = select_features(frame, scenario.fields)
        proven = set(selection.columns.column[selection.columns.proven])
        with warnings.catch_warnings(action="ignore"):
            p_value = np.asarray(scenario.oracle(frame, inputs).pvalues)[1 - COLUMN_COUNT]
        false_positives = proven - {"strong", "weak"}
        power = "weak" in selection.features, "weak" in proven, p_value < ALPHA / COLUMN_COUNT
        outcomes.append(
            (bool(null_features), bool(false_positives), "decoy" in selection.features, *power)
        )
    return name, *(f"{rate:.1%}" for rate in np.mean(outcomes, axis=0))


if __name__ == "__main__":
    header = [
        "Target", "Any selected, no signal", "Noise proven", "Decoy selected",
        "Weak cause selected", "Proven", "statsmodels, Bonferroni",
    ]  # fmt: skip
    print_table(
        f"1,000 × {COLUMN_COUNT}, {RUN_COUNT} runs each",
        header,
        map_in_processes(measure_rates, select_cases(SCENARIOS)),
    )

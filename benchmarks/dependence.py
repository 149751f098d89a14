"""Type I error rate and power of the single-column test on dependent rows.

Each table has one causal column and several noise columns with the same dependence structure. The
baseline is the correctly specified statsmodels model, at the same Bonferroni-corrected level.

A second table counts the runs of `select` that choose a noise column where no dependence is
declared. Names on the command line restrict the script to those rows of the second table.
"""

import math
import sys

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.signal import lfilter

import clustered_tables
import fsengine
from common import map_in_processes, print_table, scale_count, select_cases
from fsengine.inference.residual_model import ResidualModel
from fsengine.pipeline.run import prepare_dataset
from fsengine.preprocessing.problem import Problem

COLUMN_COUNT, ALPHA, RUN_COUNT = 8, 0.05, scale_count(200)
NAMES = ["cause", *(f"noise{k}" for k in range(1, COLUMN_COUNT))]


def make_panel(rng, effect, within_sd, customer_count=150, is_binary=False):
    """Each column has a customer effect, plus row-level noise of standard deviation `within_sd`."""
    ids = np.repeat(np.arange(customer_count), rng.integers(3, 10, customer_count))
    x = rng.normal(size=(customer_count, COLUMN_COUNT))[ids]
    x += within_sd * rng.normal(size=x.shape)
    y = effect * x[:, 0] + rng.normal(size=customer_count)[ids] + rng.normal(size=len(ids))
    frame = pd.DataFrame(x, columns=NAMES)
    return frame.assign(who=[f"c{k}" for k in ids], y=y > 0 if is_binary else y)


def make_series(rng, effect, autocorrelation, row_count=500):
    x = lfilter([1], [1, -autocorrelation], rng.normal(size=(row_count, COLUMN_COUNT + 1)), axis=0)
    frame = pd.DataFrame(x[:, 1:], columns=NAMES)
    return frame.assign(day=pd.date_range("2020", periods=row_count), y=effect * x[:, 1] + x[:, 0])


def compute_gee_p_value(frame, name):
    family = sm.families.Binomial() if frame.y.dtype == bool else sm.families.Gaussian()
    model = sm.GEE(
        frame.y.to_numpy(float), sm.add_constant(frame[name].to_numpy()), frame.who.to_numpy(),
        family=family, cov_struct=sm.cov_struct.Exchangeable(),
    )  # fmt: skip
    return model.fit().pvalues[1]


def compute_hac_p_value(frame, name, lags=10):
    model = sm.OLS(frame.y.to_numpy(), sm.add_constant(frame[name].to_numpy()))
    return model.fit(cov_type="HAC", cov_kwds={"maxlags": lags}).pvalues[1]


def compute_differenced_hac_p_value(frame, name):
    return compute_hac_p_value(frame[["y", name]].diff().dropna(), name, lags=4)


GROUP, TIME = {"group": "who"}, {"time": "day"}
BASELINE_NAMES = {
    compute_gee_p_value: "GEE",
    compute_hac_p_value: "HAC",
    compute_differenced_hac_p_value: "HAC of changes",
}
DESIGNS = {
    "panel, fixed columns": (lambda rng: make_panel(rng, 0.38, 0), GROUP, compute_gee_p_value),
    "panel, varying columns": (lambda rng: make_panel(rng, 0.14, 1), GROUP, compute_gee_p_value),
    "panel, two classes": (
        lambda rng: make_panel(rng, 0.42, 0, is_binary=True),
        GROUP,
        compute_gee_p_value,
    ),
    "series, AR(1) 0.7": (lambda rng: make_series(rng, 0.25, 0.7), TIME, compute_hac_p_value),
    "series, random walks": (
        lambda rng: make_series(rng, 0.18, 1.0),
        TIME,
        compute_differenced_hac_p_value,
    ),
}


def find_significant_columns(frame, roles):
    dataset = prepare_dataset(frame, fsengine.Spec.parse({"target": "y", "columns": roles}))
    model = Problem.from_dataset(dataset).get_cached(ResidualModel)
    log_p_values = model.make_tester((), ()).test_columns(np.arange(COLUMN_COUNT))
    return {
        dataset.table.labels[j]
        for j in np.flatnonzero(log_p_values < math.log(ALPHA / COLUMN_COUNT))
    }


def measure_rates(title):
    make_frame, roles, baseline = DESIGNS[title]
    is_gee = baseline is compute_gee_p_value
    names = NAMES[:1] if is_gee else NAMES  # GEE is slow, so it tests only the cause
    outcomes = []
    for seed in range(RUN_COUNT):
        frame = make_frame(np.random.default_rng(seed))
        baseline_columns = {name for name in names if baseline(frame, name) < ALPHA / COLUMN_COUNT}
        results = find_significant_columns(frame, roles), baseline_columns
        outcomes.append([("cause" in columns, bool(columns - {"cause"})) for columns in results])
    rates = [f"{rate:.1%}" for rate in np.mean(outcomes, axis=0).ravel()]
    noise_rate = "not run" if is_gee else rates[3]
    return title, *rates[:2], BASELINE_NAMES[baseline], rates[2], noise_rate


UNDECLARED = {
    "panel": clustered_tables.make_entities,
    "series": clustered_tables.make_walks,
    "copies": clustered_tables.make_copies,
    "replicates": clustered_tables.make_replicates,
    "SMOTE": clustered_tables.make_smote,
    "spatial": clustered_tables.make_fields,
}


def measure_false_selections(title):
    """An entity's key and the coordinates do predict the target, so they are counted apart."""
    outcomes = []
    for seed in range(RUN_COUNT):
        selection = fsengine.select(UNDECLARED[title](np.random.default_rng(seed)), "y")
        is_noise = [label.startswith("x") for label in selection.features]
        outcomes.append([bool(selection.dependence["notes"]), any(is_noise), not all(is_noise)])
    return title, *(f"{rate:.1%}" for rate in np.mean(outcomes, axis=0))


if __name__ == "__main__":
    if not sys.argv[1:]:
        header = [
            "Table",
            "Cause found",
            "Any noise",
            "Rival",
            "It finds the cause",
            "It finds noise",
        ]
        print_table(
            f"{RUN_COUNT} tables of each kind", header, map_in_processes(measure_rates, DESIGNS)
        )
    print_table(
        f"{RUN_COUNT} runs of select on noise, with nothing declared",
        ["Table", "Dependence found", "Any noise selected", "Key selected"],
        map_in_processes(measure_false_selections, select_cases(UNDECLARED)),
    )

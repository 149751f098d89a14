"""Power through `select`, against the statsmodels test that is told the structure.

The tables are those of dependence.py and outcomes.py. statsmodels tests at the Bonferroni level.
"""

import warnings

import numpy as np

import dependence
import fsengine
import outcomes
from common import map_in_processes, print_table, scale_count, select_cases

RUN_COUNT, ALPHA = scale_count(200), 0.05


def simulate_case(name, seed):
    """Return a table, its spec, its weak cause, and that cause's adjusted statsmodels p-value."""
    if name in dependence.DESIGNS:
        make_frame, roles, compute_p_value = dependence.DESIGNS[name]
        frame = make_frame(np.random.default_rng(seed))
        p_value = compute_p_value(frame, "cause") * dependence.COLUMN_COUNT
        return frame, {"columns": roles}, "cause", p_value
    scenario = outcomes.SCENARIOS[name]
    frame, inputs = outcomes.make_frame(scenario, seed, 0.5, scenario.weak)
    with warnings.catch_warnings(action="ignore"):
        p_value = np.asarray(scenario.oracle(frame, inputs[["strong", "weak"]]).pvalues)[-1]
    return frame, scenario.fields, "weak", p_value * outcomes.COLUMN_COUNT


def measure_rates(name):
    results = []
    for seed in range(RUN_COUNT):
        frame, fields, cause, p_value = simulate_case(name, seed)
        selection = fsengine.select(frame, **{"target": "y", "progress": False} | fields)
        is_eligible = selection.columns.set_index("column").q_value[cause] <= ALPHA
        has_noise = bool(set(selection.features) - {cause, "strong", "who"})
        results.append((p_value < ALPHA, is_eligible, cause in selection.features, has_noise))
    return name, *(f"{rate:.1%}" for rate in np.mean(results, axis=0))


if __name__ == "__main__":
    names = select_cases(dependence.DESIGNS | outcomes.SCENARIOS)
    header = ["Table", "statsmodels finds the cause", "Eligible", "Selected", "Any noise selected"]
    print_table(f"{RUN_COUNT} tables of each kind", header, map_in_processes(measure_rates, names))

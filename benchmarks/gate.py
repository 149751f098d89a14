"""How often the default gate rejects an ordinary weekly run, and how often a collapse.

Each table's selections are computed once. A history offers them to the gate in a random order, and
each week also offers one collapse of each kind, which is never published.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import fsengine
from common import map_in_processes, print_table, scale_count, select_cases
from fsengine.demo import churn
from fsengine.publishing.gate import get_rejection_reasons

SAMPLE_COUNT = scale_count(40, 2)  # ordinary tables per case, and the length of a history
RUN_COUNT = scale_count(200, 2)
SHUFFLED_FRACTIONS = (1.0, 0.7)

type Selections = list[fsengine.Selection]


def make_linear_frame(
    row_count: int, column_count: int, effects: list[float], seed: int
) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("c")
    return frame.assign(
        y=frame.iloc[:, : len(effects)] @ np.array(effects) + rng.normal(size=row_count)
    )


def make_imbalanced_frame(seed: int) -> pd.DataFrame:
    return make_linear_frame(3000, 10, [0.6, 0.4], seed).assign(y=lambda frame: frame.y > 2.6)


def make_churn_factory(row_count: int) -> Callable[[int], pd.DataFrame]:
    return lambda seed: churn(row_count, seed).rename(columns={"churned": "y"})


CASES: dict[str, tuple[Callable[[int], pd.DataFrame], dict[str, Any]]] = {
    "churn, 2,000 rows": (make_churn_factory(2000), {}),
    "churn, 400 rows": (make_churn_factory(400), {}),
    "churn, 2,000 rows, forward search": (make_churn_factory(2000), {"search": "forward"}),
    "one faint cause, 1,000 × 20": (lambda seed: make_linear_frame(1000, 20, [0.15], seed), {}),
    "five faint causes, 300 × 100": (lambda seed: make_linear_frame(300, 100, [0.3] * 5, seed), {}),
    "2% positives, 3,000 × 10": (make_imbalanced_frame, {}),
}


def shuffle_target(frame: pd.DataFrame, fraction: float) -> pd.DataFrame:
    """Permute the target among `fraction` of the rows, which leaves (1 - fraction)² of the R²."""
    rng, target = np.random.default_rng(0), frame.y.to_numpy(copy=True)
    rows = rng.choice(len(frame), round(fraction * len(frame)), replace=False)
    target[rows] = rng.permutation(target[rows])
    return frame.assign(y=target)


def compute_selections(name: str) -> tuple[Selections, list[Selections]]:
    """The selections of ordinary samples, and those of each kind of collapse."""
    make_frame, fields = CASES[name]

    def run_selection(frame: pd.DataFrame) -> fsengine.Selection:
        selection = fsengine.select(frame, "y", progress=False, **fields)
        return replace(selection, spec=selection.spec | {"output": "shared-output"}, values=None)

    ordinary = [run_selection(make_frame(seed)) for seed in range(SAMPLE_COUNT)]
    frames = [make_frame(SAMPLE_COUNT + seed) for seed in range(max(1, SAMPLE_COUNT // 5))]
    return ordinary, [
        [run_selection(shuffle_target(frame, fraction)) for frame in frames]
        for fraction in SHUFFLED_FRACTIONS
    ]


def simulate_histories(ordinary: Selections, collapses: list[Selections]) -> list[str]:
    """The rejection rates of the ordinary runs and of each kind of collapse."""
    rng, outcomes = np.random.default_rng(0), list[list[bool]]()
    while len(outcomes) < RUN_COUNT:
        first, *later = (ordinary[index] for index in rng.permutation(len(ordinary)))
        accepted = [first]
        for new in later[: RUN_COUNT - len(outcomes)]:
            offered = [new, *(kind[rng.integers(len(kind))] for kind in collapses)]
            outcomes.append([bool(get_rejection_reasons(each, accepted)) for each in offered])
            if not outcomes[-1][0]:
                accepted.insert(0, new)
    return [f"{rate:.1%}" for rate in np.mean(outcomes, axis=0)]


def measure_rejection_rates(name: str) -> list[str]:
    ordinary, collapses = compute_selections(name)
    scores = [selection.score or 0 for selection in ordinary]
    score = f"{np.mean(scores):.3f} ± {np.std(scores):.3f}"
    return [name, score, *simulate_histories(ordinary, collapses)]


if __name__ == "__main__":
    collapse_names = [f"{fraction:.0%} of the target shuffled" for fraction in SHUFFLED_FRACTIONS]
    print_table(
        f"Rejected, of {RUN_COUNT} weekly runs drawn from {SAMPLE_COUNT} samples",
        ["Table", "Ordinary score, mean ± SD", "Ordinary data", *collapse_names],
        map_in_processes(measure_rejection_rates, select_cases(CASES)),
    )

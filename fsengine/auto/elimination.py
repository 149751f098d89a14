"""Recursive feature elimination by the gain of boosted trees, which sees unproven interactions."""

from collections.abc import Sequence

import numpy as np

from fsengine.auto.size import make_size_grid
from fsengine.kernels.arrays import Array
from fsengine.model_selection.sample import Sample, TreeInputs
from fsengine.models.trees import Booster
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import RFE_TREE_COUNT


def rank_by_elimination(
    problem: Problem, sample: Sample, items: Sequence[int], rows: Array
) -> list[int]:
    """Return `items` from the best, given the forced columns."""
    if len(items) < 2:
        return list(items)
    columns = problem.get_columns(tuple(sorted(items)))
    inputs, indices = TreeInputs(sample, columns, (), rows), {j: k for k, j in enumerate(columns)}
    loss, weight = sample.loss.take_rows(rows), sample.weight[rows]
    remaining, eliminated = list(items), list[int]()
    while len(remaining) > 1:
        active = np.array([indices[j] for j in problem.get_columns(tuple(sorted(remaining)))])
        booster = Booster(inputs.take_rows(rows, active), inputs.level_counts[active], loss, weight)
        for _ in range(RFE_TREE_COUNT):
            booster.add_tree()
        gains = np.bincount(active, booster.gains, len(columns))
        remaining.sort(key=lambda item: -sum(gains[indices[j]] for j in problem.items[item]))
        count = make_size_grid(len(remaining))[-2]
        remaining, eliminated = remaining[:count], [*remaining[count:], *eliminated]
    return remaining + eliminated

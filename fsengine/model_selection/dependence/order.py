"""Find the order in which the rows are a series: a date, a row counter or the input's order.

The target must be autocorrelated along it, and some column's block means must be rough. A table
that is merely sorted fails this, because its means are smooth.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fsengine.kernels.arrays import Array
from fsengine.model_selection.dependence.probe import (
    ALPHA,
    MAX_ROWS,
    MIN_CLUSTERS,
    MIN_DESIGN_EFFECT,
    Probe,
    encode_ranks,
)
from fsengine.model_selection.dependence.roughness import measure_roughness
from fsengine.model_selection.spectral import Partition
from fsengine.preprocessing.table import ColumnKind

BLOCK_COUNTS = (24, 48, 192, 768)  # the time scales at which roughness is tested
MIN_BLOCK_ROWS = 3
WINDOW_ROWS = 50  # a long series is sampled in evenly spaced windows of this length
MIN_ROUGH_VARIANCE = 0.002  # the fraction of a column's variance that no smooth curve explains
MIN_SORTED_FRACTION = 0.9  # of a sorted target's steps, net, go in one direction


class Order(NamedTuple):
    ranks: Array
    column: int | None  # None for the input's order


def find_order(probe: Probe, group: Array | None) -> Order | None:
    """Of the orders along which the target is autocorrelated, the one with most rough columns."""
    best, best_count = None, 0
    for j, values in _iter_candidates(probe, group):
        rows = probe.shuffled_rows[np.argsort(values[probe.shuffled_rows], kind="stable")]
        if len(rows) > MAX_ROWS:
            starts = np.linspace(0, len(rows) - WINDOW_ROWS, MAX_ROWS // WINDOW_ROWS).astype(int)
            rows = rows[np.unique(starts[:, None] + np.arange(WINDOW_ROWS))]
        if not _is_target_autocorrelated(probe, rows):
            continue
        series = probe.read_standardized(probe.numeric_columns[probe.numeric_columns != j], rows)
        is_rough = np.zeros(len(series), bool)
        sizes = {max(len(rows) // count, MIN_BLOCK_ROWS) for count in BLOCK_COUNTS}
        min_z_score = -ndtri(ALPHA / max(len(series) * len(sizes), 1))
        for size in sizes:
            blocks = Partition(np.arange(len(rows)) // size)
            variance, _, z_score = measure_roughness(series, blocks, robust=True)
            is_rough |= (z_score > min_z_score) & (variance > MIN_ROUGH_VARIANCE)
        if is_rough.sum() > best_count:
            best, best_count = Order(values, j), is_rough.sum()
    return best and best._replace(ranks=encode_ranks(best.ranks))


def _iter_candidates(probe: Probe, group: Array | None) -> Iterator[tuple[int | None, Array]]:
    """Within groups the tests follow the input's order anyway, so only dates are tried there, and
    not one that is an attribute of the group, such as a date of birth."""
    table, has_groups = probe.table, group is not None
    if table.row_count < MIN_BLOCK_ROWS * MIN_CLUSTERS:
        return
    for j in probe.shuffled_columns.tolist():
        values, kind = table.values[j], table.kinds[j]
        is_counter = j >= probe.feature_count and kind == ColumnKind.NUMBER and not has_groups
        is_complete = (is_counter or kind == ColumnKind.DATE) and not np.isnan(values).any()
        if not is_complete or len(np.unique(values[probe.rows])) < MIN_CLUSTERS:
            continue
        if group is None or (pd.Series(values).groupby(group).transform("first") != values).any():
            yield j, values
    if not has_groups:
        yield None, np.arange(table.row_count)


def _is_target_autocorrelated(probe: Probe, rows: Array) -> bool:
    """Whether the lag-1 correlation along `rows` is significant, and not due to sorting by it."""
    steps = np.diff(probe.table.target[rows])
    step_count = np.count_nonzero(steps)
    is_sorted_by_class = step_count < 2 * probe.table.class_count
    if is_sorted_by_class or abs(np.sign(steps).sum()) >= MIN_SORTED_FRACTION * step_count:
        return False
    targets = np.vstack([probe.targets[:, rows], probe.residuals[:, rows]])
    correlation = (targets[:, 1:] * targets[:, :-1]).mean(axis=1).max()
    return bool(correlation > max(-ndtri(ALPHA) / len(rows) ** 0.5, (MIN_DESIGN_EFFECT - 1) / 4))

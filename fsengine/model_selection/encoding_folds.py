"""The folds and clusters of target statistics, which respect the dependence between rows."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fsengine.kernels.arrays import Array, make_rng
from fsengine.model_selection.splitters import Fold, get_periods, make_unseeded_folds
from fsengine.preprocessing.factors import make_factor
from fsengine.preprocessing.table import Table

FOLD_COUNT, BLOCK_COUNT = 5, 8  # of the cross-fitted and of the ordered statistics
MIN_CLUSTERS = 30  # a cluster-robust z-score is at most the square root of their number


def list_clusterings(table: Table) -> list[Array]:
    """The groups, and runs of periods that are long enough to be nearly independent."""
    clusterings = [] if table.group is None else [make_factor(table.group).codes]
    if (periods := get_periods(table)) is not None:
        distinct, ranks = np.unique(periods, return_inverse=True)
        count = min(max(math.isqrt(len(distinct)), MIN_CLUSTERS), len(distinct))
        clusterings.append(ranks * count // len(distinct))
    return clusterings


def make_ordered_folds(table: Table) -> list[Fold]:
    """Each block of rows validates on the earlier blocks. No fold divides a group or a period."""
    periods, is_odd = get_periods(table), None
    units = np.arange(table.row_count) if table.group is None else table.group
    shuffled = make_rng(0, "blocks").permutation(int(units.max()) + 1)[units]
    if periods is None:
        blocks = shuffled % BLOCK_COUNT
    else:
        blocks = np.searchsorted(np.sort(periods), periods) * BLOCK_COUNT // len(periods)
        is_odd = None if table.group is None else shuffled % 2 == 1
    halves = [(True, True)] if is_odd is None else [(is_odd, ~is_odd), (~is_odd, is_odd)]
    folds = (
        Fold(np.flatnonzero((blocks < k) & train), np.flatnonzero((blocks == k) & valid))
        for k in range(1, BLOCK_COUNT)
        for train, valid in halves
    )
    return [fold for fold in folds if len(fold.train)]


def iter_covering_folds(table: Table) -> Iterator[Fold]:
    """The models' folds, then folds among the rows that only ever train, such as the earliest."""
    folds = make_unseeded_folds(table, FOLD_COUNT)
    yield from folds
    rows = np.setdiff1d(np.arange(table.row_count), np.concatenate([f.valid for f in folds]))
    if table.train_mask is not None:
        inner = iter_covering_folds(table.training_table)
    elif len(rows) >= 2 * FOLD_COUNT and table.time is not None:
        earliest = replace(table.take_rows(rows), time=None)
        is_grouped = earliest.group is not None and len(np.unique(earliest.group)) >= FOLD_COUNT
        inner = iter_covering_folds(earliest if is_grouped else replace(earliest, group=None))
    else:
        return
    yield from (Fold(rows[train], rows[valid]) for train, valid in inner)

"""Bin columns into byte codes.

Ties are never split, missing values form their own level, and rare categories are pooled.
"""

import math
from dataclasses import dataclass

import numpy as np

from fsengine.execution.threads import locked_cached_property, make_slices, parallel_map
from fsengine.kernels.arrays import Array
from fsengine.kernels.binning import bin_columns, count_levels
from fsengine.kernels.counting import compute_adjusted_r2
from fsengine.preprocessing.table import ColumnKind, Table
from fsengine.spec.sections import Bins

DEFAULT_BIN_COUNT = 5
MAX_LEVELS = 250  # codes are uint8


@dataclass(frozen=True, repr=False, eq=False)
class BinnedColumns:
    codes: Array  # uint8, of shape (columns, rows)
    level_counts: Array  # the number of levels of each column
    missing_code: Array  # each column's last level if it has missing values, otherwise -1
    categorical: Array

    @locked_cached_property
    def counts(self) -> Array:
        """The number of rows by column and level."""
        counts = np.zeros((len(self.codes), self.level_counts.max(initial=1)), np.int32)
        count_levels(self.codes, counts)
        return counts


def choose_bin_count(row_count: int) -> int:
    """Return DEFAULT_BIN_COUNT, or fewer if a contingency table with the target would be sparse."""
    return max(2, min(DEFAULT_BIN_COUNT, math.isqrt(row_count // 20)))


def discretize(table: Table, bins: Bins) -> BinnedColumns:
    bin_count = bins.count or choose_bin_count(table.row_count)
    max_distinct = bins.count or DEFAULT_BIN_COUNT
    is_equal_width = bins.method == "equal-width"
    codes = np.empty((table.column_count, table.row_count), np.uint8)
    level_counts, missing_code = np.empty((2, table.column_count), np.int64)

    def bin_chunk(chunk: slice) -> None:
        values = table.to_matrix(range(chunk.start, chunk.stop))
        outputs = codes[chunk], level_counts[chunk], missing_code[chunk]
        bin_columns(values, bin_count, max_distinct, is_equal_width, *outputs)
        for j in np.flatnonzero(table.categorical[chunk]) + chunk.start:
            codes[j], level_counts[j], missing_code[j] = pool_rare_levels(table.values[j])

    parallel_map(bin_chunk, make_slices(table.column_count, table.row_count, 250_000))
    return BinnedColumns(codes, level_counts, missing_code, table.categorical)


def discretize_target(table: Table, bins: Bins) -> tuple[Array, int]:
    """Return the target's codes and their number of levels."""
    if table.class_count:
        return table.target.astype(np.uint16), table.class_count
    target_table = Table(["target"], [table.target], [ColumnKind.NUMBER], table.target, 0)
    binned = discretize(target_table, bins)
    return binned.codes[0].astype(np.uint16), int(binned.level_counts[0])


def compute_explained_variance(table: Table) -> Array:
    """Each column's adjusted R² for the class or the binned rank of the first target."""
    bins = Bins(count=int(np.clip(table.row_count // 5, 2, 32)))
    binned = discretize(table, bins)
    target, level_count = discretize_target(table, bins)
    embedding = np.eye(level_count) if table.class_count else np.arange(float(level_count))[:, None]
    return compute_adjusted_r2(binned.codes, binned.level_counts, target, embedding)


def count_frequent_levels(values: Array) -> int:
    """Count the levels that are not pooled. `values` are codes ordered by descending frequency."""
    counts = np.bincount(values[~np.isnan(values)].astype(np.intp))
    frequent = np.flatnonzero(counts >= np.clip(len(values) // 100, 2, 10))
    return min(int(frequent[-1]) + 1, MAX_LEVELS) if len(frequent) else 0


def pool_rare_levels(values: Array) -> tuple[Array, int, int]:
    """Return a categorical column's codes, its number of levels, and its missing code or -1."""
    pooled = np.minimum(values, count_frequent_levels(values))
    is_missing = np.isnan(pooled)
    next_code = int(np.max(pooled, where=~is_missing, initial=0)) + 1
    codes = np.where(is_missing, next_code, pooled).astype(np.uint8)
    return (codes, next_code + 1, next_code) if is_missing.any() else (codes, next_code, -1)

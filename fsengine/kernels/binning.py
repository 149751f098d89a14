"""Equal-frequency and equal-width binning of numeric columns."""

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import inner_kernel, kernel
from fsengine.kernels.histogram import BLOCK_SIZE, accumulate_counts


@inner_kernel
def _search_sorted(sorted_values: Array, value: float, include_ties: np.bool_) -> int:
    """Count the values below `value`. NaN, the edge of an infinite range, is above all."""
    low, high = 0, len(sorted_values)
    while low < high:
        middle = (low + high) >> 1
        if sorted_values[middle] > value or (sorted_values[middle] == value and not include_ties):
            high = middle
        else:
            low = middle + 1
    return low


@inner_kernel
def _find_edges(
    sorted_values: Array, bin_count: int, max_distinct: int, equal_width: bool, edges: Array
) -> int:
    """Write the maximum of each bin but the last into `edges`, and return the edge count.

    `sorted_values` has no NaN. Up to `max_distinct` distinct values get one bin each.
    """
    row_count = len(sorted_values)
    edge_count = 0
    for i in range(row_count - 1):
        if sorted_values[i] != sorted_values[i + 1]:
            if edge_count == max_distinct - 1:
                edge_count = -1
                break
            edges[edge_count] = sorted_values[i]
            edge_count += 1
    if edge_count >= 0:
        return edge_count

    edge_count = start = 0
    width = (sorted_values[-1] - sorted_values[0]) / bin_count
    for b in range(1, bin_count):
        # Divide the remaining rows evenly, so that a long run of ties takes only one bin.
        ideal_end = start + (round((row_count - start) / (bin_count - b + 1)) or 1)
        value = sorted_values[0] + b * width if equal_width else sorted_values[ideal_end - 1]
        end = tie_start = _search_sorted(sorted_values, value, np.bool_(False))
        if not equal_width:
            end = _search_sorted(sorted_values, value, np.bool_(True))
            if tie_start > start and (end == row_count or ideal_end - tie_start < end - ideal_end):
                end = tie_start
        if end == row_count:
            break
        if end > start:
            edges[edge_count] = sorted_values[end - 1]
            edge_count += 1
            start = end
    return edge_count


def bin_columns(
    values: Array,
    bin_count: int,
    max_distinct: int,
    equal_width: bool,
    codes: Array,
    level_counts: Array,
    missing_code: Array,
) -> None:
    """Bin `values` (columns × rows) into the last three arguments. NaN takes the last level."""
    edges, scratch = np.empty(max(bin_count, max_distinct)), np.empty(BLOCK_SIZE, np.int64)
    _bin_columns(
        values, np.sort(values), bin_count, max_distinct, equal_width,
        codes, level_counts, missing_code, edges, scratch,
    )  # fmt: skip


@kernel
def _bin_columns(
    values: Array,
    sorted_values: Array,
    bin_count: int,
    max_distinct: int,
    equal_width: bool,
    codes: Array,
    level_counts: Array,
    missing_code: Array,
    edges: Array,
    scratch: Array,
) -> None:
    row_count = values.shape[1]
    for j in range(len(values)):
        observed_count = row_count
        while observed_count and np.isnan(sorted_values[j, observed_count - 1]):
            observed_count -= 1
        edge_count = _find_edges(
            sorted_values[j, :observed_count], bin_count, max_distinct, equal_width, edges
        )
        # Comparing with every edge vectorizes; a binary search does not.
        for start in range(0, row_count, BLOCK_SIZE):
            block, out = values[j, start : start + BLOCK_SIZE], codes[j, start : start + BLOCK_SIZE]
            for i in range(len(block)):
                scratch[i] = 0
            for k in range(edge_count):
                edge = edges[k]
                for i in range(len(block)):
                    scratch[i] += block[i] > edge
            for i in range(len(block)):
                out[i] = edge_count + 1 if np.isnan(block[i]) else scratch[i]
        level_counts[j] = edge_count + 1 + (observed_count < row_count)
        missing_code[j] = edge_count + 1 if observed_count < row_count else -1


@kernel
def count_levels(codes: Array, counts: Array) -> None:
    for j in range(len(codes)):
        accumulate_counts(counts[j], codes[j])

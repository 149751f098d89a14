"""Histogram loops, unrolled by four.

Each loads four cell indices before its first store. Otherwise every load waits on memory
disambiguation against the previous store, which is four times slower.
"""

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import inner_kernel

BLOCK_SIZE = 2048  # rows that fit in the L1 cache


@inner_kernel
def accumulate_counts(histogram: Array, cells: Array) -> None:
    for k in range(len(cells) // 4):
        a, b, c, d = cells[4 * k], cells[4 * k + 1], cells[4 * k + 2], cells[4 * k + 3]
        histogram[a] += 1
        histogram[b] += 1
        histogram[c] += 1
        histogram[d] += 1
    for i in range(len(cells) // 4 * 4, len(cells)):
        histogram[cells[i]] += 1


@inner_kernel
def accumulate_values(histogram: Array, cells: Array, values: Array) -> None:
    for k in range(len(cells) // 4):
        a, b, c, d = cells[4 * k], cells[4 * k + 1], cells[4 * k + 2], cells[4 * k + 3]
        histogram[a] += values[4 * k]
        histogram[b] += values[4 * k + 1]
        histogram[c] += values[4 * k + 2]
        histogram[d] += values[4 * k + 3]
    for i in range(len(cells) // 4 * 4, len(cells)):
        histogram[cells[i]] += values[i]

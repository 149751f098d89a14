"""Three-way contingency tables on bit planes: AND and popcount process 64 rows per word.

Rows are sorted by class, and class c occupies the words from `class_offsets[c]`. Column j has the
planes from `plane_offsets[j]`: one for each level but the last, which follows from the margins.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import allocating_kernel, inner_kernel

PARTNER_BATCH_SIZE = 512  # fits in the CPU cache


@intrinsic  # type: ignore[untyped-decorator]
def _count_bits(_context: Any, _word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), generate_code


@allocating_kernel
def pack_planes(
    codes: Array, row_order: Array, plane_offsets: Array, planes: Array, start: int, stop: int
) -> None:
    """Fill the planes of the columns from `start` to `stop`.

    `row_order` lists the rows by class, each class padded to whole words with the row count.
    """
    row_count = codes.shape[1]
    padded = np.full(row_count + 1, 255, np.uint8)
    sorted_codes, flags = np.empty(len(row_order), np.uint8), np.empty(len(row_order), np.uint8)
    flag_words, packed = flags.view(np.uint64), np.empty(len(row_order) // 8, np.uint8)
    words = packed.view(np.uint64)
    for j in range(start, stop):
        column = codes[j]
        for i in range(row_count):
            padded[i] = column[i]
        for i in range(len(row_order)):
            sorted_codes[i] = padded[row_order[i]]
        for level in range(plane_offsets[j + 1] - plane_offsets[j]):
            code = np.uint8(level)
            for i in range(len(row_order)):
                flags[i] = sorted_codes[i] == code
            for i in range(len(flag_words)):  # the product gathers eight flags into its top byte
                packed[i] = (flag_words[i] * np.uint64(0x0102040810204080)) >> np.uint64(56)
            plane = planes[plane_offsets[j] + level]
            for w in range(len(words)):
                plane[w] = words[w]


@inner_kernel
def _count_intersection(left: Array, right: Array) -> int:
    total = 0
    for w in range(len(left)):
        total += _count_bits(left[w] & right[w])
    return total


@allocating_kernel
def count_margins(
    planes: Array, plane_offsets: Array, class_offsets: Array, class_sizes: Array
) -> Array:
    """Return counts by class and level. The levels of column j start at `plane_offsets[j] + j`."""
    margins = np.zeros((len(class_sizes), len(planes) + len(plane_offsets) - 1), np.int32)
    for j in range(len(plane_offsets) - 1):
        for c in range(len(class_sizes)):
            remainder = class_sizes[c]
            for plane in range(plane_offsets[j], plane_offsets[j + 1]):
                words = planes[plane, class_offsets[c] : class_offsets[c + 1]]
                margins[c, plane + j] = _count_intersection(words, words)
                remainder -= margins[c, plane + j]
            margins[c, plane_offsets[j + 1] + j] = remainder
    return margins


@allocating_kernel
def sum_pair_nlogn(
    planes: Array,
    transposed: Array,
    plane_offsets: Array,
    class_offsets: Array,
    margins: Array,
    nlogn: Array,
    j: int,
    start: int,
    stop: int,
) -> tuple[Array, Array]:
    """Return Σ n·log(n) over the cells of (j, partner) and of (j, partner, class), for each partner
    column from `start` to `stop`.

    `transposed` is `planes.T`, or empty. It is for tables with few rows, where the vectorized
    inner loop must run over the partners instead of the words.
    """
    plane_count = plane_offsets[j + 1] - plane_offsets[j]
    low, high = plane_offsets[start], plane_offsets[stop]
    class_count, level_count = len(margins), high - low + stop - start
    cells = np.empty((class_count, plane_count + 1, level_count), np.int32)
    intersections = np.zeros((plane_count, high - low), np.int64)
    for c in range(class_count):
        a, b = class_offsets[c], class_offsets[c + 1]
        if transposed.size:
            intersections[:] = 0
            for w in range(a, b):
                partner_words = transposed[w, low:high]
                for level in range(plane_count):
                    word, out = transposed[w, plane_offsets[j] + level], intersections[level]
                    for k in range(len(partner_words)):
                        out[k] += _count_bits(word & partner_words[k])
        else:
            for k in range(high - low):
                for level in range(plane_count):
                    intersections[level, k] = _count_intersection(
                        planes[plane_offsets[j] + level, a:b], planes[low + k, a:b]
                    )
        last_level = cells[c, plane_count]
        partner_margins = margins[c, low + start : high + stop]
        for k in range(level_count):
            last_level[k] = partner_margins[k]
        for level in range(plane_count):
            row, source = cells[c, level], intersections[level]
            margin = margins[c, plane_offsets[j] + j + level]
            index = np.uint64(0)
            for partner in range(stop - start):
                remainder, offset = margin, np.uint64(partner)
                for _ in range(plane_offsets[start + partner + 1] - plane_offsets[start + partner]):
                    row[index + offset] = source[index]
                    remainder -= source[index]
                    index += np.uint64(1)
                row[index + offset] = remainder
            for k in range(level_count):
                last_level[k] -= row[k]

    pair_terms, triple_terms = np.zeros(level_count), np.zeros(level_count)
    pooled = np.empty(level_count, np.int32)
    for level in range(plane_count + 1):
        pooled[:] = 0
        for c in range(class_count):
            row = cells[c, level]
            for k in range(level_count):
                triple_terms[k] += nlogn[np.uint32(row[k])]
                pooled[k] += row[k]
        for k in range(level_count):
            pair_terms[k] += nlogn[np.uint32(pooled[k])]
    pair_sums, triple_sums = np.empty(stop - start), np.empty(stop - start)
    index = np.uint64(0)
    for partner in range(stop - start):
        pair_sum = triple_sum = 0.0
        for _ in range(plane_offsets[start + partner + 1] - plane_offsets[start + partner] + 1):
            pair_sum += pair_terms[index]
            triple_sum += triple_terms[index]
            index += np.uint64(1)
        pair_sums[partner], triple_sums[partner] = pair_sum, triple_sum
    return pair_sums, triple_sums


@allocating_kernel
def find_best_partners(
    planes: Array,
    transposed: Array,
    plane_offsets: Array,
    class_offsets: Array,
    margins: Array,
    nlogn: Array,
    marginal: Array,
    columns: Array,
) -> tuple[Array, Array]:
    """Return each column's largest conditional mutual information with the class given one partner,
    and that partner, over the pairs whose lower index is in `columns`.

    `marginal` is −H(class | column) for each column. It and the gains are in rows × nats.
    """
    column_count = len(plane_offsets) - 1
    gains, partners = np.full(column_count, -np.inf), np.full(column_count, -1)
    for j in columns:
        for start in range(j + 1, column_count, PARTNER_BATCH_SIZE):
            stop = min(start + PARTNER_BATCH_SIZE, column_count)
            pair_sums, triple_sums = sum_pair_nlogn(
                planes, transposed, plane_offsets, class_offsets, margins, nlogn, j, start, stop
            )
            for k in range(start, stop):
                joint = triple_sums[k - start] - pair_sums[k - start]
                if joint - marginal[k] > gains[j]:
                    gains[j], partners[j] = joint - marginal[k], k
                if joint - marginal[j] > gains[k]:
                    gains[k], partners[k] = joint - marginal[j], j
    return gains, partners

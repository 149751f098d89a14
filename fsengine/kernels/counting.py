"""Contingency tables of binned columns, and information measures (in nats) computed from them."""

import numpy as np

from fsengine.execution.threads import make_slices, parallel_map
from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import allocating_kernel, inner_kernel, kernel
from fsengine.kernels.histogram import BLOCK_SIZE, accumulate_counts


def make_nlogn_table(row_count: int) -> Array:
    """Tabulate n·log(n) for n up to `row_count`, so that an entropy is a sum of lookups."""
    counts = np.arange(row_count + 1.0)
    return np.asarray(counts * np.log(np.maximum(counts, 1)))


@allocating_kernel
def encode_cells(
    codes: Array, level_counts: Array, columns: Array, cell_ids: Array
) -> tuple[int, int]:
    """Write each row's cell in the joint table of `columns` into `cell_ids`.

    Return an exclusive upper bound on the ids, and the number of columns read: encoding stops once
    each row has its own cell. Ids are compacted whenever they outnumber the rows, so they never
    overflow.
    """
    row_count, cell_count, read_count = len(cell_ids), 1, 0
    while True:
        first = read_count
        while read_count < len(columns) and cell_count <= row_count:
            cell_count *= level_counts[columns[read_count]]
            read_count += 1
        for start in range(0, row_count, BLOCK_SIZE):
            block = cell_ids[start : start + BLOCK_SIZE]
            for i in range(0 if first else len(block)):
                block[i] = 0
            for k in range(first, read_count):
                column = codes[columns[k]][start : start + BLOCK_SIZE]
                radix = np.uint32(level_counts[columns[k]])
                for i in range(len(block)):
                    block[i] = block[i] * radix + column[i]
        if cell_count <= row_count:
            return cell_count, read_count
        compact_ids = np.empty(cell_count, np.uint32)
        for cell in range(cell_count):
            compact_ids[cell] = 0
        cell_count = 0
        for i in range(row_count):
            if compact_ids[cell_ids[i]] == 0:
                cell_count += 1
                compact_ids[cell_ids[i]] = cell_count
            cell_ids[i] = compact_ids[cell_ids[i]] - 1
        if cell_count == row_count or read_count == len(columns):
            return cell_count, read_count


@inner_kernel
def _count_pairs(major: Array, radix: int, minor: Array, table: Array, scratch: Array) -> None:
    for cell in range(len(table)):
        table[cell] = 0
    for start in range(0, len(major), BLOCK_SIZE):
        high, low = major[start : start + BLOCK_SIZE], minor[start : start + BLOCK_SIZE]
        for i in range(len(high)):
            scratch[i] = high[i] * radix + low[i]
        accumulate_counts(table, scratch[: len(high)])


@allocating_kernel
def make_contingency_table(
    cell_ids: Array, cell_count: int, target: Array, class_count: int
) -> Array:
    table = np.empty(cell_count * class_count, np.int32)
    _count_pairs(cell_ids, class_count, target, table, np.empty(BLOCK_SIZE, np.uint64))
    return table.reshape(cell_count, class_count)


@allocating_kernel
def compute_entropy(counts: Array, nlogn: Array) -> float:
    total = 0.0
    row_count = len(nlogn) - 1
    for count in counts.ravel():
        total += nlogn[count]
    return float((nlogn[row_count] - total) / row_count)


@allocating_kernel
def _compute_row_totals(table: Array) -> Array:
    totals = np.zeros(len(table), np.int32)
    for cell in range(len(table)):
        for k in range(table.shape[1]):
            totals[cell] += table[cell, k]
    return totals


@allocating_kernel
def compute_joint_entropy(codes: Array, level_counts: Array, columns: Array, nlogn: Array) -> float:
    cell_ids = np.empty(codes.shape[1], np.uint32)
    cell_sizes = np.zeros(encode_cells(codes, level_counts, columns, cell_ids)[0], np.int32)
    accumulate_counts(cell_sizes, cell_ids)
    return compute_entropy(cell_sizes, nlogn)


@allocating_kernel
def _compute_null_entropies(
    cell_sizes: Array, shuffled: Array, cumulative: Array, nlogn: Array
) -> Array:
    """Return H(cells, shuffled target) for each shuffle, without a pass over the rows.

    A shuffled target is exchangeable, so each cell can take the next contiguous range of it.
    `cumulative` comes from `compute_cumulative_counts`.
    """
    row_count, shuffle_count = shuffled.shape
    width = cumulative.shape[1]
    class_count = width // shuffle_count
    stride = -(-row_count // (len(cumulative) - 1))
    totals = np.zeros(width)
    counts = np.zeros(width, np.int32)
    end = 0
    for size in cell_sizes:
        start, end = end, end + size
        if size < 2:  # n·log(n) is zero
            continue
        first, last = start // stride, end // stride
        for k in range(width):
            counts[k] = cumulative[last, k] - cumulative[first, k]
        for i in range(first * stride, start):
            for s in range(shuffle_count):
                counts[s * class_count + shuffled[i, s]] -= 1
        for i in range(last * stride, end):
            for s in range(shuffle_count):
                counts[s * class_count + shuffled[i, s]] += 1
        for k in range(width):
            totals[k] += nlogn[np.uint32(counts[k])]
    entropies = np.full(shuffle_count, nlogn[row_count] / row_count)
    for k in range(width):
        entropies[k // class_count] -= totals[k] / row_count
    return entropies


@allocating_kernel
def compute_cumulative_counts(shuffled: Array, class_count: int, stride_count: int) -> Array:
    """Return prefix sums: entry k has the class counts of each shuffle in the first k strides."""
    row_count, shuffle_count = shuffled.shape
    stride = -(-row_count // stride_count)
    cumulative = np.zeros((stride_count + 1, shuffle_count * class_count), np.int32)
    for k in range(stride_count):
        for c in range(shuffle_count * class_count):
            cumulative[k + 1, c] = cumulative[k, c]
        for i in range(k * stride, min(row_count, (k + 1) * stride)):
            for s in range(shuffle_count):
                cumulative[k + 1, s * class_count + shuffled[i, s]] += 1
    return cumulative


@allocating_kernel
def compute_subset_entropies(
    codes: Array,
    level_counts: Array,
    columns: Array,
    target: Array,
    class_count: int,
    shuffled: Array,
    cumulative: Array,
    nlogn: Array,
) -> tuple[float, float, Array, int]:
    """Return H(S), H(S, Y), H(S, shuffled Y) per shuffle, and the read count of `encode_cells`."""
    cell_ids = np.empty(len(target), np.uint32)
    cell_count, read_count = encode_cells(codes, level_counts, columns, cell_ids)
    table = make_contingency_table(cell_ids, cell_count, target, class_count)
    sizes = _compute_row_totals(table)
    null_entropies = (
        _compute_null_entropies(sizes, shuffled, cumulative, nlogn)
        if shuffled.size
        else np.empty(0)
    )
    return compute_entropy(sizes, nlogn), compute_entropy(table, nlogn), null_entropies, read_count


@allocating_kernel
def compute_pearson_statistic(table: Array) -> tuple[float, int]:
    """Return Pearson's chi-square and its degrees of freedom, ignoring empty rows and columns."""
    row_totals, column_totals = _compute_row_totals(table), np.zeros(table.shape[1])
    for cell in range(len(table)):
        for k in range(table.shape[1]):
            column_totals[k] += table[cell, k]
    total = 0.0
    for cell in range(len(table)):
        for k in range(table.shape[1]):
            if table[cell, k]:
                total += float(table[cell, k]) ** 2 / (row_totals[cell] * column_totals[k])
    dof = (np.count_nonzero(row_totals) - 1) * (np.count_nonzero(column_totals) - 1)
    return max(0.0, column_totals.sum() * (total - 1)), int(dof)


@allocating_kernel
def compute_pair_information(
    codes: Array, level_counts: Array, a: int, b: int, target: Array, class_count: int, nlogn: Array
) -> float:
    """Return I(a, b; target), which is I(a; target) if `a == b`."""
    codes_a, codes_b = codes[a], codes[b]
    radix = level_counts[b] if a != b else 1
    cell_count = level_counts[a] * radix
    if cell_count * class_count <= 256:
        byte_ids = np.empty(len(target), np.uint8)
        stride_a, stride_b = np.uint8(radix * class_count), np.uint8(class_count if a != b else 0)
        for i in range(len(target)):
            byte_ids[i] = codes_a[i] * stride_a + codes_b[i] * stride_b + target[i]
        table = np.zeros((cell_count, class_count), np.int32)
        accumulate_counts(table.ravel(), byte_ids)
    else:
        cell_ids = np.empty(len(target), np.uint32)
        pair = np.empty(2, np.int64)
        pair[0], pair[1] = a, b
        cell_count, _ = encode_cells(codes, level_counts, pair[: 1 + (a != b)], cell_ids)
        table = make_contingency_table(cell_ids, cell_count, target, class_count)
    class_sizes = _compute_row_totals(np.ascontiguousarray(table.T))
    return (
        compute_entropy(_compute_row_totals(table), nlogn)
        + compute_entropy(class_sizes, nlogn)
        - compute_entropy(table, nlogn)
    )


def compute_mutual_information(
    codes: Array, level_counts: Array, target: Array, class_count: int
) -> Array:
    """Return I(column; target) for each column."""
    nlogn = make_nlogn_table(len(target))

    def compute_batch(batch: slice) -> list[float]:
        return [
            compute_pair_information(codes, level_counts, j, j, target, class_count, nlogn)
            for j in range(batch.start, batch.stop)
        ]

    batches = make_slices(len(codes), len(target), 8_000_000)
    return np.asarray(np.maximum(np.concatenate(parallel_map(compute_batch, batches)), 0))


def compute_adjusted_r2(
    codes: Array, level_counts: Array, response: Array, embedding: Array
) -> Array:
    """Return the adjusted R² of a one-way ANOVA of `embedding[response]` on each column.

    `response` holds level codes, and `embedding` has one vector per level.
    """
    r2, mean = np.zeros(len(codes)), np.zeros(embedding.shape[1])
    table = np.empty(level_counts.max(initial=0) * len(embedding), np.int32)
    scratch = np.empty(BLOCK_SIZE, np.uint64)
    response, embedding = response.astype(np.uint16, copy=False), np.ascontiguousarray(embedding)
    _compute_adjusted_r2(codes, level_counts, response, embedding, r2, mean, table, scratch)
    return r2


@kernel
def _compute_adjusted_r2(
    codes: Array,
    level_counts: Array,
    response: Array,
    embedding: Array,
    r2: Array,
    mean: Array,
    table: Array,
    scratch: Array,
) -> None:
    row_count, radix = len(response), len(embedding)
    raw_ss = mean_ss = 0.0  # sums of squares
    for i in range(row_count):
        for d in range(len(mean)):
            mean[d] += embedding[response[i], d] / row_count
            raw_ss += embedding[response[i], d] ** 2
    for d in range(len(mean)):
        mean_ss += mean[d] * mean[d]
    mean_ss *= row_count
    if raw_ss - mean_ss < 1e-9:
        return
    cell_sum = mean  # reuses the buffer
    for j in range(len(codes)):
        _count_pairs(codes[j], radix, response, table[: level_counts[j] * radix], scratch)
        between_ss, cell_count = -mean_ss, 0
        for cell in range(level_counts[j]):
            size = 0
            for d in range(len(cell_sum)):
                cell_sum[d] = 0
            for level in range(radix):
                count = table[cell * radix + level]
                if count:
                    size += count
                    for d in range(len(cell_sum)):
                        cell_sum[d] += count * embedding[level, d]
            if size:
                cell_count += 1
                for d in range(len(cell_sum)):
                    between_ss += cell_sum[d] ** 2 / size
        unexplained = 1 - between_ss / (raw_ss - mean_ss)
        r2[j] = 1 - unexplained * (row_count - 1) / (row_count - cell_count or 1)

"""Shallow histogram-based regression trees, with one tree for all outputs.

A tree is stored as a binary heap: node 1 is the root, and node k has the children 2k and 2k + 1.
A node without a split sends every row left.
"""

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import kernel

NO_SPLIT = 255
L2_PENALTY = 1.0  # on leaf values, in Hessian units; the usual choice of LightGBM users


def grow_tree(
    codes: Array,
    columns: Array,
    level_counts: Array,
    derivatives: Array,
    min_hessian: float,
    splits: Array,
    gains: Array,
    node_ids: Array,
) -> None:
    """Fill `splits` (by node: the column and its last left level) and each row's leaf in
    `node_ids`, and add each split's gain to `gains`.

    `codes` is rows × columns, training rows first. `derivatives` has a row per training row: its
    Hessian, then one or three residuals. The Hessians in a leaf sum to at least `min_hessian`.
    """
    train_count, channel_count = derivatives.shape
    offsets = np.zeros(len(columns) + 1, np.uint64)
    np.cumsum(level_counts.take(columns) * channel_count, out=offsets[1:])
    histograms = np.zeros((len(splits), offsets[-1]), np.float32)
    # Only the smaller sibling is accumulated. The other's histogram follows by subtraction.
    is_smaller = np.zeros(2 * len(splits), np.bool_)
    node_sums = np.zeros(channel_count)
    _grow_tree(
        codes, columns, level_counts, derivatives, min_hessian, splits, gains, node_ids,
        offsets, histograms, is_smaller, node_sums, np.empty(train_count + 1, np.uint32),
    )  # fmt: skip


@kernel
def _grow_tree(
    codes: Array,
    columns: Array,
    level_counts: Array,
    derivatives: Array,
    min_hessian: float,
    splits: Array,
    gains: Array,
    node_ids: Array,
    offsets: Array,
    histograms: Array,
    is_smaller: Array,
    node_sums: Array,
    active_rows: Array,
) -> None:
    train_count, channel_count = derivatives.shape
    is_smaller[1], first_node = True, 1
    for i in range(len(node_ids)):
        node_ids[i] = 1
    while first_node < len(splits):
        active_count = np.uint64(0)
        for i in range(train_count):  # branchless: a branch would be mispredicted half the time
            active_rows[active_count] = i
            active_count += np.uint64(is_smaller[node_ids[i]])
        for position in range(active_count):
            row = active_rows[position]
            row_node, hessian, residual = node_ids[row], derivatives[row, 0], derivatives[row, 1]
            for k in range(len(columns)):
                index = offsets[k] + np.uint64(channel_count) * codes[row, columns[k]]
                histograms[row_node, index] += hessian
                histograms[row_node, index + np.uint64(1)] += residual
            if channel_count > 2:
                second, third = derivatives[row, 2], derivatives[row, 3]
                for k in range(len(columns)):
                    index = offsets[k] + np.uint64(channel_count) * codes[row, columns[k]]
                    histograms[row_node, index + np.uint64(2)] += second
                    histograms[row_node, index + np.uint64(3)] += third
        for node in range(first_node, 2 * first_node):
            splits[node, 0], splits[node, 1] = 0, NO_SPLIT
            if not (is_smaller[node] or is_smaller[node ^ 1]):
                continue
            histogram = histograms[node]
            if not is_smaller[node]:
                parent, sibling = histograms[node // 2], histograms[node ^ 1]
                for cell in range(len(histogram)):
                    histogram[cell] = parent[cell] - sibling[cell]
            node_square = 0.0
            for c in range(channel_count):
                node_sums[c] = 0
                for level in range(level_counts[columns[0]]):
                    node_sums[c] += histogram[level * channel_count + c]
                node_square += node_sums[c] ** 2 * (c > 0)
            node_hessian, node_residual = node_sums[0], node_sums[1]
            node_second, node_third = node_sums[channel_count - 2], node_sums[channel_count - 1]
            if node_hessian < 2 * min_hessian:
                continue
            best_score = node_score = node_square / (node_hessian + L2_PENALTY) * (1 + 1e-6) + 1e-9
            best_hessian = 0.0
            for k in range(len(columns)):
                index, left_hessian, left_residual = offsets[k], 0.0, 0.0
                left_second = left_third = 0.0
                for level in range(level_counts[columns[k]] - 1):
                    left_hessian += histogram[index]
                    left_residual += histogram[index + np.uint64(1)]
                    left, right = left_residual**2, (node_residual - left_residual) ** 2
                    if channel_count > 2:
                        left_second += histogram[index + np.uint64(2)]
                        left_third += histogram[index + np.uint64(3)]
                        left += left_second**2 + left_third**2
                        right += (node_second - left_second) ** 2 + (node_third - left_third) ** 2
                    index += np.uint64(channel_count)
                    a, b = left_hessian + L2_PENALTY, node_hessian - left_hessian + L2_PENALTY
                    if (
                        left * b + right * a > best_score * a * b
                        and min_hessian <= left_hessian <= node_hessian - min_hessian
                    ):
                        best_score, best_hessian = left / a + right / b, left_hessian
                        splits[node, 0], splits[node, 1] = columns[k], level
            if best_hessian:
                gains[splits[node, 0]] += best_score - node_score
                is_smaller[2 * node + (2 * best_hessian > node_hessian)] = True
        for i in range(len(node_ids)):
            row_node = node_ids[i]
            node_ids[i] = 2 * row_node + (codes[i, splits[row_node, 0]] > splits[row_node, 1])
        first_node *= 2


def apply_newton_step(
    node_ids: Array,
    residuals: Array,
    hessians: Array,
    learning_rate: float,
    values: Array,
    raw: Array,
) -> None:
    """Fill the leaf `values` from the training rows, and add them to every row's `raw` score."""
    hessian_sums = np.zeros(values.shape)
    _apply_newton_step(node_ids, residuals, hessians, learning_rate, values, raw, hessian_sums)


@kernel
def _apply_newton_step(
    node_ids: Array,
    residuals: Array,
    hessians: Array,
    learning_rate: float,
    values: Array,
    raw: Array,
    hessian_sums: Array,
) -> None:
    leaf_count, output_count = values.shape
    for i in range(len(residuals)):
        for d in range(output_count):
            values[node_ids[i] - leaf_count, d] += residuals[i, d]
            hessian_sums[node_ids[i] - leaf_count, d] += hessians[i, d]
    for leaf in range(leaf_count):
        for d in range(output_count):
            # A rare outcome has a small Hessian, so an unclipped step would overshoot.
            step = values[leaf, d] / (hessian_sums[leaf, d] + L2_PENALTY)
            values[leaf, d] = learning_rate * (-4.0 if step < -4 else 4.0 if step > 4 else step)
    for i in range(len(raw)):
        for d in range(output_count):
            raw[i, d] += values[node_ids[i] - leaf_count, d]


def add_predictions(codes: Array, splits: Array, values: Array, raw: Array) -> None:
    """Add the leaf values of every tree to `raw`."""
    _add_predictions(codes, splits, values, raw, np.empty(len(codes), np.uint32))


@kernel
def _add_predictions(
    codes: Array, splits: Array, values: Array, raw: Array, node_ids: Array
) -> None:
    leaf_count = splits.shape[1]
    for tree in range(len(splits)):
        tree_splits, first_node = splits[tree], 1
        for i in range(len(codes)):
            node_ids[i] = 1
        while first_node < leaf_count:
            for i in range(len(codes)):
                node = node_ids[i]
                node_ids[i] = 2 * node + (codes[i, tree_splits[node, 0]] > tree_splits[node, 1])
            first_node *= 2
        for i in range(len(codes)):
            for d in range(raw.shape[1]):
                raw[i, d] += values[tree, node_ids[i] - leaf_count, d]

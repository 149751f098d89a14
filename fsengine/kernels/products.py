"""The strongest column pairs in a block of contrast products."""

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import kernel


def find_best_products(products: Array, column_ids: Array, offset: int) -> tuple[Array, Array]:
    """For each column of a block, return a z-score and its best partner among the later columns.

    `products[r, a, b]` is the standardized sum of response r × contrast a × contrast b, with both
    contrasts indexed from `offset`. `column_ids` maps each contrast to its column.
    """
    _, block_size, contrast_count = products.shape
    column_count = column_ids[offset + block_size - 1] - column_ids[offset] + 1
    z_scores, partners = np.zeros(column_count), np.full(column_count, -1)
    square_sums, square_maxima = np.empty((2, contrast_count), np.float32)
    _find_best_products(
        products, column_ids, offset, z_scores, partners, square_sums, square_maxima
    )
    return z_scores, partners


@kernel
def _find_best_products(
    products: Array,
    column_ids: Array,
    offset: int,
    z_scores: Array,
    partners: Array,
    square_sums: Array,
    square_maxima: Array,
) -> None:
    response_count, block_size, contrast_count = products.shape
    first_column = column_ids[offset]
    a = 0
    while a < block_size:
        column, start = column_ids[offset + a], a
        for b in range(contrast_count):
            square_sums[b] = square_maxima[b] = 0
        while a < block_size and column_ids[offset + a] == column:
            for r in range(response_count):
                row = products[r, a]
                for b in range(contrast_count):
                    square_sums[b] += row[b] * row[b]
                    square_maxima[b] = max(square_maxima[b], row[b] * row[b])
            a += 1
        b, best_z = a, 0.0
        while b < contrast_count:
            partner, chi2, maximum, count = column_ids[offset + b], 0.0, 0.0, 0
            while b < contrast_count and column_ids[offset + b] == partner:
                chi2 += square_sums[b]
                maximum = max(maximum, square_maxima[b])
                count += 1
                b += 1
            if chi2 > best_z * best_z / 2:
                dof = count * (a - start) * response_count
                z = max(np.sqrt(chi2) - np.sqrt(dof) + 1, np.sqrt(maximum) - 0.2)
                if z > best_z:
                    best_z, partners[column - first_column] = z, partner
        z_scores[column - first_column] = best_z

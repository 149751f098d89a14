"""Least squares from Gram matrices, with no pass over the rows.

Each Gram matrix is of [1, terms..., responses...]. `terms` holds the indices of the model's terms.
"""

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import allocating_kernel

# A term is collinear if the earlier terms leave less than this fraction of its sum of squares.
COLLINEARITY_TOLERANCE = 1e-10


@allocating_kernel
def factorize_gram(gram: Array, terms: Array, response_count: int) -> tuple[Array, Array]:
    """Return the Cholesky factor, with the responses as extra rows, and a mask of the linearly
    independent terms. The column of a collinear term is zero."""
    size = len(terms)
    index = np.empty(size + response_count, np.int64)
    for i in range(size + response_count):
        index[i] = terms[i] if i < size else len(gram) - response_count + i - size
    lower = np.zeros((size + response_count, size))
    independent = np.zeros(size, np.bool_)
    for i in range(size + response_count):
        for j in range(min(i + 1, size)):
            total = gram[index[i], index[j]]
            for k in range(j):
                total -= lower[i, k] * lower[j, k]
            if i == j:
                independent[j] = (
                    total > COLLINEARITY_TOLERANCE * gram[index[i], index[i]] and total > 1e-9
                )
                lower[j, j] = np.sqrt(total) if independent[j] else 0.0
            elif independent[j]:
                lower[i, j] = total / lower[j, j]
    return lower, independent


@allocating_kernel
def compute_validation_r2(train: Array, valid: Array, terms: Array, response_count: int) -> float:
    """Return the mean over folds of the validation R², relative to the validation mean."""
    size, r2_sum = len(terms), 0.0
    for fold in range(len(train)):
        lower, independent = factorize_gram(train[fold], terms, response_count)
        gram = valid[fold]
        rss = tss = 0.0
        for r in range(response_count):
            y = len(gram) - response_count + r
            beta = lower[size + r].copy()
            for j in range(size - 1, -1, -1):
                if independent[j]:
                    beta[j] /= lower[j, j]
                    for k in range(j):
                        beta[k] -= beta[j] * lower[j, k]
            rss += gram[y, y]
            for i in range(size):
                rss += beta[i] * (beta[i] * gram[terms[i], terms[i]] - 2 * gram[y, terms[i]])
                for j in range(i):
                    rss += 2 * beta[i] * beta[j] * gram[terms[i], terms[j]]
            tss += gram[y, y] - gram[0, y] ** 2 / gram[0, 0]
        r2_sum += 1 - rss / tss if tss > 1e-9 else 0.0
    return r2_sum / len(train)


@allocating_kernel
def compute_sums_of_squares(
    gram: Array, terms: Array, response_count: int
) -> tuple[float, float, int]:
    """Return the explained and residual sums of squares, and the model's rank."""
    lower, independent = factorize_gram(gram, terms, response_count)
    ess = tss = 0.0
    for r in range(response_count):
        y = len(gram) - response_count + r
        tss += gram[y, y] - lower[len(terms) + r, 0] ** 2
        for j in range(1, len(terms)):
            ess += lower[len(terms) + r, j] ** 2
    return ess, max(tss - ess, 1e-13 * tss), int(independent.sum())

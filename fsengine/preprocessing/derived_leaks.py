"""Detect columns that are tied to the target by arithmetic: formulas and target encodings."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fsengine.kernels.arrays import Array

MAX_FORMULA_TERMS = 12  # of the forward search, in which proxies can enter before the operands
MIN_ROWS_PER_TERM = 5  # with fewer, some subset of a wide table fits any target
MIN_STEP_GAIN = 0.01  # of the residual variance; an operand of a short formula removes far more
MAX_EXCEPTION_RATE = 0.05  # of the rows, which may violate a formula
ROUNDING_TOLERANCE = 0.02  # relative to the target's median absolute deviation
# The sampling noise of the levels' means that an encoding may leave unexplained, which allows for
# rounding. A column that was not computed from these rows leaves all of it: a ratio of 1 or more.
MAX_LACK_OF_FIT = 1e-3
MAX_SLOPE_Z_SCORE = 5  # of a screen, which must not reject an encoding by chance
MIN_ENCODED_LEVELS = 5  # residual degrees of freedom; MAX_LACK_OF_FIT then has p < 1e-6


def find_formula(values: Array, target: Array) -> list[int]:
    """Return the indices of a few of `values` (columns × rows) whose weighted sum or product of
    powers equals `target`, or an empty list."""
    if operands := _find_linear_identity(values, target):
        return operands
    if target.min() < 0:
        return []
    values, target = values[:, target > 0], target[target > 0]
    positive = np.flatnonzero(~(values <= 0).any(axis=1))
    operands = _find_linear_identity(np.log(values[positive]), np.log(target))
    return positive[operands].tolist() if len(operands) > 1 else []


def _find_linear_identity(values: Array, target: Array) -> list[int]:
    """Forward selection by orthogonal least squares, then backward elimination."""
    if not values.size or not np.ptp(target):
        return []
    is_observed = ~np.isnan(values)
    means = np.sum(values, axis=1, where=is_observed) / is_observed.sum(axis=1).clip(1)
    terms = np.where(is_observed, values - means[:, None], 0)
    terms /= np.abs(terms).max(axis=1, keepdims=True) + 1e-300
    residuals = (target - target.mean()) / np.ptp(target)
    total, operands = residuals @ residuals, list[int]()
    for _ in range(MAX_FORMULA_TERMS):
        norms = np.einsum("ij,ij->i", terms, terms) + 1e-12
        gains = (terms @ residuals) ** 2 / norms
        if gains.max() <= MIN_STEP_GAIN * (residuals @ residuals):
            break
        operands.append(best := int(gains.argmax()))
        direction = terms[best] / np.sqrt(norms[best])
        residuals -= (residuals @ direction) * direction
        terms -= np.outer(terms @ direction, direction)
        if residuals @ residuals < total / 2 and _is_linear_identity(values[operands], target):
            for j in operands[:-1]:
                others = [k for k in operands if k != j]
                operands = others if _is_linear_identity(values[others], target) else operands
            return operands
    return []


def _is_linear_identity(values: Array, target: Array) -> bool:
    """Whether least trimmed squares on the complete rows leaves only rounding errors.

    The rows at the target's mode are checked but not fitted: a constant fits most of a sparse one.
    """
    is_complete = ~np.isnan(values).any(axis=0)
    values, target = values[:, is_complete], target[is_complete]
    if len(target) < MIN_ROWS_PER_TERM:
        return False
    distinct, counts = np.unique(target, return_counts=True)
    rows = fitted = np.flatnonzero(target != distinct[counts.argmax()])
    if len(rows) < MIN_ROWS_PER_TERM * (len(values) + 1):
        return False
    centered = values - np.median(values, axis=1, keepdims=True)
    scale = np.abs(centered).max(axis=1, keepdims=True) + 1e-300
    design = np.vstack([np.ones(len(target)), centered / scale]).T
    for _ in range(4):
        errors = np.abs(target - design @ np.linalg.lstsq(design[fitted], target[fitted])[0])
        fitted = rows[errors[rows] <= np.quantile(errors[rows], 1 - MAX_EXCEPTION_RATE)]
    deviations = np.abs(target - np.median(target))
    is_exception = errors > ROUNDING_TOLERANCE * np.median(deviations[deviations > 0])
    if max(is_exception.mean(), is_exception[rows].mean()) > MAX_EXCEPTION_RATE:
        return False
    return bool(np.unique(values, axis=1).shape[1] >= 2 * (len(values) + 1))  # else it is saturated


def is_target_encoding(values: Array, response: Array, keys: Sequence[Array], rows: Array) -> bool:
    """Whether `values` are the means of `response`, perhaps smoothed, over the rows that share
    one of `keys` or share the value itself. The sample `rows` rejects most keys cheaply."""
    observed = rows[~np.isnan(values[rows])]
    (variance, covariance), (_, response_variance) = np.cov(values[observed], response[observed])
    error = np.sqrt(variance * response_variance / len(observed))
    if covariance + MAX_SLOPE_Z_SCORE * error < variance:  # the slope on an encoding is at least 1
        return False
    return any(
        _matches_level_means(values, response, key) for key in _iter_keys(values, keys, rows)
    )


def _iter_keys(values: Array, keys: Sequence[Array], rows: Array) -> Iterator[Array]:
    for key in (values, *keys):
        order = rows[np.argsort(key[rows])]
        is_repeat = key[order[1:]] == key[order[:-1]]
        if is_repeat.any() and not (np.abs(np.diff(values[order]))[is_repeat] > 0).any():
            yield key


def _matches_level_means(values: Array, response: Array, key: Array) -> bool:
    """The lower tail of the lack-of-fit F test: `values` reproduce even the means' noise."""
    codes = pd.factorize(key, use_na_sentinel=False)[0]
    counts: Array = np.bincount(codes)
    encoded, means = (np.bincount(codes, array) / counts for array in (values, response))
    squares: Array = np.bincount(codes, (response - means[codes]) ** 2)
    is_usable = (counts > 1) & ~np.isnan(encoded)
    counts, encoded, means, squares = (a[is_usable] for a in (counts, encoded, means, squares))
    errors = (means - encoded) * np.sqrt(counts)
    # The odds of shrinkage towards the overall mean, up to a factor: the m-estimate's, those of
    # scikit-learn's empirical Bayes estimate, and those of category_encoders' sigmoid.
    odds = np.array([1 / counts, squares / counts**2, np.exp(-counts / 10)])
    level_count = np.count_nonzero(squares > 1e-12 * response.var())
    if level_count >= MIN_ENCODED_LEVELS + len(odds):
        design = (odds * (encoded - response.mean()) * np.sqrt(counts)).T
        errors -= design @ np.linalg.lstsq(design, errors)[0]
    pure_error = (squares / (counts - 1)).sum()
    return bool(
        level_count >= MIN_ENCODED_LEVELS and errors @ errors < MAX_LACK_OF_FIT * pure_error
    )

"""Additive effects of factors, shrunk by empirical Bayes (Micci-Barreca, 2001).

`responses` has the shape (rows, outputs).
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.preprocessing.factors import Factor

MAX_PRIOR_ROWS = 1000  # the shrinkage of a factor whose estimated variance is not positive


class LevelSums(NamedTuple):
    """A one-way analysis of variance, with one value of each variance per output."""

    sums: Array  # of the centered responses, by level and output
    sizes: Array  # the weight of each level, as a column
    within: Array  # the variance of a row around its level's effect
    between: Array  # the variance of the effects, by the method of moments
    z_score: float  # of the F statistic, in the normal approximation


def analyze_variance(factor: Factor, responses: Array, weight: Array) -> LevelSums:
    total = weight.sum()
    centered = responses - weight @ responses / total
    sums, sizes = _sum_by_level(factor, centered, weight)
    level_count = np.count_nonzero(sizes)
    squares, between_squares = weight @ centered**2, (sums**2 / (sizes + 1e-300)).sum(axis=0)
    # One pseudo-row with the total variance keeps this positive if no level is repeated.
    within = (squares - between_squares + squares / total) / (len(weight) - level_count + 1) + 1e-30
    excess = between_squares - (level_count - 1) * within
    between = excess / max(total - (sizes**2).sum() / total, 1e-9)
    z_score = (excess / within).sum() / np.sqrt(2 * level_count * len(within))
    return LevelSums(sums, sizes, within, between, float(z_score))


def _sum_by_level(factor: Factor, responses: Array, weight: Array) -> tuple[Array, Array]:
    sums = [np.bincount(factor.codes, weight * r, factor.level_count) for r in responses.T]
    return np.array(sums).T, np.bincount(factor.codes, weight, factor.level_count)[:, None]


def _fit_effects(factor: Factor, responses: Array, weight: Array) -> Array:
    """Each level's effect. Only a curve includes the responses' mean."""
    if (terms := factor.terms) is None:
        sums, sizes, within, between, _ = analyze_variance(factor, responses, weight)
        return np.asarray(sums / (sizes + within / np.maximum(between, within / MAX_PRIOR_ROWS)))
    sums, sizes = _sum_by_level(factor, responses, weight)
    # Beyond the training rows the penalized terms vanish, and the line extrapolates.
    penalties = np.where(np.arange(terms.shape[1]) < 2, 1e-3, 1)
    gram = (terms * sizes).T @ terms + np.diag(penalties)
    return np.asarray(terms @ np.linalg.solve(gram, terms.T @ sums))


def remove_effects(factors: Sequence[Factor], responses: Array, weight: Array) -> Array:
    """The in-sample residuals, after fitting each factor to those of the previous ones."""
    for factor in factors:
        responses = responses - _fit_effects(factor, responses, weight)[factor.codes]
    return responses


def predict_effects(
    factors: Sequence[Factor], responses: Array, weight: Array, folds: Iterable[tuple[Array, Array]]
) -> Array:
    """The summed effects for each fold's validation rows, fitted on its training rows; else 0."""
    predictions = np.zeros_like(responses)
    for train, valid in folds:
        residuals, train_weight = responses[train], weight[train]
        for factor in factors:
            codes = factor.codes[train]
            effects = _fit_effects(factor._replace(codes=codes), residuals, train_weight)
            residuals -= effects[codes]
            predictions[valid] += effects[factor.codes[valid]]
    return predictions

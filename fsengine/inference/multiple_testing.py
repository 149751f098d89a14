"""Alpha spending across the families of tests, and the Bonferroni and Benjamini-Hochberg rules.

The alpha fractions of all families sum to at most 1, which controls the family-wise error rate.
"""

import math

import numpy as np
from scipy.special import ndtri

from fsengine.kernels.arrays import Array
from fsengine.spec.defaults import MARGINAL_ALPHA_FRACTION

# A round's alpha is split equally among its five families: the conditional tests, the stratified
# tests, the differences of correlated columns, the pairs, and the larger sets.
FAMILY_ALPHA_FRACTION = 1 / 5
POWER = 0.8  # the conventional power for a minimum detectable effect


def get_round_alpha_fraction(round_index: int) -> float:
    """For `round_index` ≥ 1. The series sums to 1 − MARGINAL_ALPHA_FRACTION."""
    return (1 - MARGINAL_ALPHA_FRACTION) / (round_index * (round_index + 1))


def get_order_alpha_fraction(order: int) -> float:
    """Return the fraction of a round's alpha for interactions of `order` columns."""
    return FAMILY_ALPHA_FRACTION / 2.0 ** (order - 2)


def compute_bonferroni_penalty(test_count: float, alpha_fraction: float) -> float:
    """Return the term to add to a log p-value before comparing it with log(alpha)."""
    return math.log(max(test_count, 1)) - math.log(alpha_fraction)


def compute_q_values(log_p: Array, test_count: int) -> Array:
    """Return Benjamini-Hochberg adjusted p-values. `log_p` has the smallest of `test_count`."""
    order = np.argsort(log_p, kind="stable")
    adjusted = np.exp(log_p[order]) * test_count / np.arange(1, len(order) + 1)
    q_values = np.empty(len(order))
    q_values[order] = np.minimum.accumulate(adjusted[::-1])[::-1].clip(max=1)
    return q_values


def compute_min_detectable_effect(sample_size: float, test_count: int, alpha: float) -> float:
    """Return the correlation that a marginal test proves with probability POWER (Fisher's z)."""
    z_score = ndtri(POWER) - ndtri(MARGINAL_ALPHA_FRACTION * alpha / max(test_count, 1) / 2)
    return math.tanh(z_score / math.sqrt(max(sample_size - 3, 1)))

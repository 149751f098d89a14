"""Log p-values, accurate far beyond the point where the p-value itself underflows.

`dof` stands for degrees of freedom.
"""

from typing import Any

import numpy as np
from scipy import special

from fsengine.kernels.arrays import Array

_UNDERFLOW_LIMIT = 1e-280


def compute_chi2_log_p(statistic: Any, dof: Any) -> Array:
    """Return the log survival function of the chi-square distribution, or 0 where `dof` is 0."""
    x, a = np.broadcast_arrays(np.atleast_1d(statistic) / 2, np.atleast_1d(dof) / 2)
    p = np.where(a > 0, special.gammaincc(np.maximum(a, 0.5), np.maximum(x, 0)), 1.0)
    log_p: Array = np.log(np.maximum(p, _UNDERFLOW_LIMIT))
    if (underflow := p < _UNDERFLOW_LIMIT).any():
        x, a = x[underflow], a[underflow]
        fraction = np.zeros_like(x)  # Legendre's continued fraction for the incomplete gamma
        for k in range(30, 0, -1):
            fraction = k * (k - a) / (x + 2 * k + 1 - a - fraction)
        log_p[underflow] = a * np.log(x) - x - special.gammaln(a) - np.log(x + 1 - a - fraction)
    return log_p


def compute_f_log_p(statistic: Any, numerator_dof: Any, denominator_dof: Any) -> Array:
    """Return the log survival function of the F distribution.

    A two-sided t-test is F = t² with `numerator_dof` 1.
    """
    f, dfn, dfd = np.broadcast_arrays(np.atleast_1d(statistic), numerator_dof, denominator_dof)
    a, b = np.maximum(dfd, 1) / 2, np.maximum(dfn, 1) / 2
    x = np.maximum(a / (a + b * np.maximum(f, 0)), 1e-300)
    p = np.where((dfn > 0) & (dfd > 0), special.betainc(a, b, x), 1.0)
    log_p: Array = np.log(np.maximum(p, _UNDERFLOW_LIMIT))
    if (underflow := p < _UNDERFLOW_LIMIT).any():
        x, a, b = x[underflow], a[underflow], b[underflow]
        fraction = np.ones_like(x)  # the continued fraction for the incomplete beta
        for m in range(40, -1, -1):
            even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
            odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
            fraction = 1 + odd / (1 + even / fraction)
        log_p[underflow] = (
            a * np.log(x) + b * np.log1p(-x) - np.log(a * fraction) - special.betaln(a, b)
        )
    return log_p


def compute_bounded_log_p(statistic: Array, dof: Array, bound: Array) -> Array:
    """Return the log p-value of a chi-square-like statistic that cannot exceed `bound`.

    The null distribution is a beta on [0, `bound`] with mean `dof`. With the residual degrees of
    freedom as `bound`, this is the F test.
    """
    error_dof = np.clip(bound, dof + 1e-9, 1e9) - dof
    unexplained = np.maximum(error_dof + dof - statistic, 1e-12 * error_dof)
    f = statistic * error_dof / (unexplained * np.maximum(dof, 1e-9))
    return np.where(error_dof >= 1, compute_f_log_p(f, dof, error_dof), 0.0)


def combine_log_p(log_p: Array, weights: Array) -> Array:
    """Apply the Cauchy combination test along axis 0. Its tail is valid under any dependence."""
    weights = weights / np.maximum(weights.sum(axis=0), _UNDERFLOW_LIMIT)
    log_p = np.where(weights > 0, log_p, -1.0)
    # A discrete test can give p = 1, whose Cauchy quantile of −∞ would dominate the sum.
    p = np.clip(np.exp(log_p), 1e-30, 0.97)
    exact = np.log(np.arctan2(1, (weights / np.tan(np.pi * p)).sum(axis=0)) / np.pi)
    # As p tends to 0, the combination tends to the weighted harmonic mean.
    minimum = log_p.min(axis=0)
    relative_sum = (weights * np.exp(minimum - log_p)).sum(axis=0)
    asymptotic = minimum - np.log(np.maximum(relative_sum, _UNDERFLOW_LIMIT))
    return np.where(weights.any(axis=0), np.where(minimum < -60, asymptotic, exact), 0.0)

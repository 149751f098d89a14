"""A test for a linear trend in time that holds whether the noise is stationary or a random walk.

It uses the lowest cosine components of the period means. Their variances follow a local level model
(white noise plus a random walk, with or without smooth increments), whose parameters are unknown.
So the t-test of the slope is averaged over a grid of them, weighted by the restricted likelihood.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from fsengine.inference.band_regression import orthonormalize_terms
from fsengine.kernels.arrays import Array
from fsengine.kernels.p_values import combine_log_p, compute_f_log_p
from fsengine.spec.defaults import PRETEST_ALPHA, TREND_COMPONENT_COUNT


class SlopeTest(NamedTuple):
    log_p: float
    log_likelihood: float  # the maximum over the variance models


def compute_trend_log_p(residuals: Array, nuisance: Array) -> float:
    """Return the log p-value of a slope in any output.

    `residuals` and `nuisance` are variables × the cosine components 1, 2, ... of the period means.
    """
    period_count = residuals.shape[1] + 1
    count = min(period_count - 1, TREND_COMPONENT_COUNT)
    residuals, nuisance = residuals[:, :count], nuisance[:, :count]
    time = fft.dct(np.arange(period_count, dtype=float))[1 : count + 1]
    frequency = np.sin(np.arange(1, count + 1) * np.pi / (2 * period_count))
    frequency /= frequency[0]
    # The walk's spectrum ranges from negligible to dominant. Smooth increments steepen it.
    walks = np.geomspace(0.5, 4096, 20)[:, None] ** 2 / frequency**2
    variances = 1 + np.vstack([walks, walks / (1 + (frequency / 8) ** 2)])
    log_p = []
    for output in residuals:
        fit = _test_slope(output, time, nuisance, variances)
        if count == TREND_COMPONENT_COUNT:
            season = _fit_season(output, np.vstack([nuisance, time]), period_count)
            seasonal = _test_slope(output, time, np.vstack([nuisance, season]), variances)
            # A likelihood ratio test with 2 degrees of freedom, corrected for the search.
            if seasonal.log_likelihood - fit.log_likelihood > math.log(count / PRETEST_ALPHA):
                fit = seasonal
        log_p.append([fit.log_p])
    return float(combine_log_p(np.array(log_p), np.ones((len(log_p), 1)))[0])


def _test_slope(response: Array, time: Array, covariates: Array, variances: Array) -> SlopeTest:
    """Average the GLS t-test over the rows of `variances`, with their REML likelihoods."""
    covariates = orthonormalize_terms(covariates)
    dof = len(response) - len(covariates) - 1
    is_collinear = len(orthonormalize_terms(np.vstack([covariates, time]))) == len(covariates)
    if dof < 1 or is_collinear or not response.any():
        return SlopeTest(0.0, 0.0)
    design = np.vstack([covariates, time, response]).T / np.sqrt(variances)[:, :, None]
    triangle = np.linalg.qr(design, mode="r")
    log_norms = np.log(np.abs(triangle.diagonal(axis1=1, axis2=2)) + 1e-100)
    log_determinant = np.log(variances).sum(axis=1) / 2
    restricted = -log_determinant - log_norms[:, :-1].sum(axis=1) - dof * log_norms[:, -1]
    statistic = dof * (triangle[:, -2, -1] / np.exp(log_norms[:, -1])) ** 2
    log_p = special.logsumexp(special.log_softmax(restricted) + compute_f_log_p(statistic, 1, dof))
    log_likelihood = -log_determinant - len(response) * log_norms[:, -1]
    return SlopeTest(float(log_p), float(log_likelihood.max()))


def _fit_season(response: Array, covariates: Array, period_count: int) -> Array:
    """Return the components of the cosine and sine that best fit `response` given `covariates`.
    An unmodeled season would otherwise be taken for a random walk."""
    count = len(response)
    point_count = min(period_count, 8 * count)
    cycles = np.arange(2, count / 2, 0.05)  # a season repeats, so it has two cycles or more
    phases = 2 * np.pi * np.outer(cycles, np.arange(point_count) + 0.5) / point_count
    waves = fft.dct(np.stack([np.cos(phases), np.sin(phases)], axis=1))[:, :, 1 : count + 1]
    basis = orthonormalize_terms(covariates)
    projected = np.linalg.qr((waves - waves @ basis.T @ basis).mT).Q
    return np.asarray(waves[((response @ projected) ** 2).sum(axis=1).argmax()])

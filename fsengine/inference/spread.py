"""A second test for columns that change the residuals' spread.

With skewed noise, the rows of larger spread appear to have a different mean: winsorizing removes
more of their long tail, and most samples lack its largest values. Divided by their spread, all rows
have similar tails, so a weighted least squares test can keep those tails.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fsengine.inference.outliers import estimate_median, estimate_skew_sign, winsorize_tails
from fsengine.inference.residuals import StandardizedResiduals
from fsengine.kernels.arrays import Array
from fsengine.spec.defaults import MIN_Z_SCORE


class WeightedResiduals(NamedTuple):
    residuals: StandardizedResiduals
    skewness: float  # the argument of `correct_for_skewness`


def measure_spread(residuals: StandardizedResiduals) -> StandardizedResiduals:
    """Return the absolute deviations from the median, for a Brown-Forsythe test."""
    values = residuals.values / residuals.scale
    spread = np.abs(values - estimate_median(values))
    spread -= spread.mean(axis=1, keepdims=True)
    return replace(residuals, values=spread, variance=None, hessian=None)


def stabilize_variance(
    residuals: StandardizedResiduals, cells: Array, coarse_cells: Array
) -> WeightedResiduals | None:
    """Undo the winsorizing, and divide each row by the spread in its cell.

    Return None if the spread within the `coarse_cells` is uncorrelated with their means, or if a
    larger spread goes with a mean on the side of the long tail, as the bias has the other sign.
    """
    values, ones = residuals.values + residuals.excess, np.ones(len(cells))
    frame = pd.DataFrame((values / residuals.scale).T)
    deviations = (frame - frame.groupby(cells).transform("median")).abs().to_numpy()
    spread = np.sqrt(deviations).mean(axis=1)  # the root limits an outlier's influence
    sizes = np.maximum(np.bincount(coarse_cells), 1)
    contrast = (np.bincount(coarse_cells, spread) / sizes)[coarse_cells]
    shifts = residuals.values @ (contrast - contrast.mean())
    # A few gross outliers can correlate with the means by chance, so the bulk must agree.
    means = np.array([np.bincount(coarse_cells, output) / sizes for output in residuals.values])
    means = means[:, coarse_cells]
    for measure in (spread, np.minimum(spread, np.quantile(spread, 0.75))):
        errors = measure.std() * np.linalg.norm(means, axis=1)
        if (np.abs(means @ (measure - measure.mean())) <= MIN_Z_SCORE * errors).all():
            return None
    # A row's own deviation is replaced by the overall mean, or its weight would bias the test.
    scale = (np.bincount(cells, spread)[cells] - spread + spread.mean()) / np.bincount(cells)[cells]
    scale **= 2
    hessian = ones if residuals.hessian is None else residuals.hessian
    values = (values - estimate_median(values / hessian) * hessian) / scale

    hessian = hessian / scale

    if (shifts * [*map(estimate_skew_sign, values)] > 0).all():
        return None
    for output in values:
        if not estimate_skew_sign(winsorized := winsorize_tails(output, ones)):
            output[:] = winsorized
    values -= np.outer(values.sum(axis=1), hessian / hessian.sum())
    scores = values * (contrast - np.average(contrast, weights=hessian))
    skewness = (scores**3).sum(axis=1) / ((scores**2).sum(axis=1) ** 1.5 + 1e-300)
    weighted = replace(residuals, values=values, hessian=hessian / hessian.mean())
    return WeightedResiduals(weighted, float(np.max(-np.sign(shifts) * skewness)))


def correct_for_skewness(log_p: float, skewness: float) -> float:
    """Apply Hall's transformation to the t statistic of `log_p`, where that raises `log_p`.
    `skewness` is the score's, and positive if the statistic lies on the side of its short tail."""
    z_score = -special.ndtri_exp(log_p - math.log(2))
    corrected = z_score * (1 - (ratio := skewness * z_score / 3) + ratio**2 / 3)
    return max(log_p, float(special.log_ndtr(-corrected)) + math.log(2))

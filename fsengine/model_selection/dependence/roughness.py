"""An F test for variance between ordered cells beyond noise and a smooth trend.

A causal effect moves the means of a sorted column's cells along a smooth curve. A random intercept
per entity, or a random walk, makes them rough. Second differences of the means separate the two.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fsengine.kernels.arrays import Array
from fsengine.model_selection.spectral import Partition

CHI2_MEDIAN = 0.455  # with one degree of freedom
# Effective degrees of freedom per overlapping second difference, in their mean and their median.
MEAN_DOF_FACTOR, MEDIAN_DOF_FACTOR = 0.5, 0.25


class Roughness(NamedTuple):
    """Arrays with one entry per variable."""

    intraclass_correlation: Array
    within_variance: Array  # as a fraction of the total variance
    z_score: Array  # the F test's p-value as a normal deviate


def measure_roughness(values: Array, cells: Partition, robust: bool = False) -> Roughness:
    """Test each standardized variable in `values` (variables × rows).

    `robust` uses the median, so that a few jumps count as smooth, as in a table sorted by category.
    """
    means, sizes = cells.compute_means(values), cells.sizes
    within_dof = max(int(sizes.sum()) - len(sizes), 1)
    within = np.maximum((values**2).sum(axis=1) - means**2 @ sizes, 0) / within_dof
    null_variance = (1 / sizes[:-2] + 4 / sizes[1:-1] + 1 / sizes[2:]) / 6
    squares = np.diff(means, 2) ** 2 / 6 / null_variance
    between = np.median(squares, axis=1) / CHI2_MEDIAN if robust else squares.mean(axis=1)
    between_dof = len(null_variance) * (MEDIAN_DOF_FACTOR if robust else MEAN_DOF_FACTOR)
    p = special.fdtrc(between_dof, within_dof, between / np.maximum(within, 1e-9))
    z_score = -special.ndtri(np.maximum(p, 1e-300))
    return Roughness((between - within) / np.mean(1 / null_variance), within, z_score)

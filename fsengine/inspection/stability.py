"""The population stability index (PSI) of two histograms."""

import numpy as np

from fsengine.kernels.arrays import Array

MAX_PSI = 0.25  # credit scoring's threshold for a large shift
NULL_PSI_FACTOR = 3  # the margin for sampling noise, in multiples of the PSI's mean under no shift


def measure_shift(expected_counts: Array, actual_counts: Array) -> float | None:
    """The PSI if it exceeds MAX_PSI by more than sampling noise, and otherwise None.

    Without a shift, the PSI is about chi-squared times (1/n + 1/m), for n and m rows.
    """
    histograms = expected_counts + 0.5, actual_counts + 0.5  # keeps the logarithm finite
    expected, actual = (counts / counts.sum() for counts in histograms)
    psi = float((actual - expected) @ np.log(actual / expected))
    null_psi = len(expected) * sum(1 / counts.sum() for counts in histograms)
    return psi if psi > MAX_PSI + NULL_PSI_FACTOR * null_psi else None

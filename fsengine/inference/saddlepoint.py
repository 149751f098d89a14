"""The residuals' empirical cumulant generating function (CGF), for the far tails of their sums."""

import numpy as np

from fsengine.kernels.arrays import Array

BIN_COUNT = 48
KNOT_COUNT = 64  # per sign of the tilt; the exponent's interpolation error is about 1%
MAX_EXPONENT = 24  # tilt × largest residual: no row has a probability below e^-24


def tabulate_cumulants(residuals: Array) -> Array:
    """Return outputs × 2 × (tilt, CGF, its derivative) × knots, for residuals of variance 1.

    Index 1 of the second axis is for a compound Poisson sum. It applies to cells in which most rows
    are predicted almost exactly, so that the variance comes from rare residuals of the usual size.
    """
    output_count, row_count = residuals.shape
    low, high = residuals.min(axis=1, keepdims=True), residuals.max(axis=1, keepdims=True)
    bins_per_unit = (BIN_COUNT - 0.001) / np.maximum(high - low, 1e-12)
    bins = ((residuals - low) * bins_per_unit).astype(np.intp)
    bins = (bins + BIN_COUNT * np.arange(output_count)[:, None]).ravel()
    counts = np.bincount(bins, minlength=output_count * BIN_COUNT).reshape(-1, BIN_COUNT)
    sums = np.bincount(bins, residuals.ravel(), output_count * BIN_COUNT).reshape(-1, BIN_COUNT)
    occupied = counts.any(axis=0)
    support, pmf = (sums / np.maximum(counts, 1))[:, occupied], counts[:, occupied] / row_count
    support /= np.sqrt(np.maximum((pmf * support**2).sum(axis=1, keepdims=True), 1e-12))

    extremes = np.maximum(-support.min(axis=1), 1e-6), np.maximum(support.max(axis=1), 1e-6)
    min_tilt = 1 / (32 * np.maximum(*extremes))  # below it, the normal approximation holds
    grid = np.linspace(0, 1, KNOT_COUNT)
    left, right = (
        min_tilt[:, None] * (MAX_EXPONENT / extreme / min_tilt)[:, None] ** grid
        for extreme in extremes
    )
    tilts = np.hstack([-left[:, ::-1], np.zeros((output_count, 1)), right])
    tilted_pmf = np.exp(tilts[:, :, None] * support[:, None]) * pmf[:, None]
    mgf, derivative = tilted_pmf.sum(axis=2), (tilted_pmf @ support[:, :, None])[:, :, 0]
    cgf = [[tilts, np.log(mgf), derivative / mgf], [tilts, mgf - 1, derivative]]
    return np.ascontiguousarray(np.moveaxis(np.array(cgf), 2, 0))

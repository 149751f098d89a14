"""Stratified score statistics of binned columns against residuals.

`tables` holds per-row quantities (channels) summed by column, channel, stratum and level. Channel 0
is the row count. A cell is one level in one stratum. `cgf` is the residuals' cumulant generating
function, from `inference.saddlepoint.tabulate_cumulants`.
"""

from typing import Any

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import inner_kernel, kernel
from fsengine.kernels.histogram import BLOCK_SIZE, accumulate_values

HESSIAN, RESIDUAL, VARIANCE, SQUARE = range(4)  # the last axis of `channel_ids`
PEARSON, DEVIANCE, DOF, KURTOSIS = range(4)  # the last axis of the statistics
# Axis 2 of `cgf`. NumPy integers, because numba compiles one specialization per Python literal.
TILT, CUMULANT, MEAN = np.arange(3)


def accumulate_channels(
    codes: Array, columns: Array, channels: Array, strata: Array, out: Array
) -> None:
    """Add each channel into `out`: columns × channels × strata × levels."""
    tables = out.reshape(len(columns), len(channels), out.shape[2] * out.shape[3])
    scratch = np.empty(BLOCK_SIZE, np.uint32)
    _accumulate_channels(codes, columns, channels, strata, out.shape[3], tables, scratch)


@kernel
def _accumulate_channels(
    codes: Array,
    columns: Array,
    channels: Array,
    strata: Array,
    level_count: int,
    tables: Array,
    scratch: Array,
) -> None:
    for start in range(0, len(strata), BLOCK_SIZE):
        end = start + BLOCK_SIZE
        block_strata = strata[start:end]
        cells = scratch[: len(block_strata)]
        for c in range(len(columns)):
            block_codes = codes[columns[c]][start:end]
            for i in range(len(cells)):
                cells[i] = block_strata[i] * level_count + block_codes[i]
            for channel in range(len(channels)):
                accumulate_values(tables[c, channel], cells, channels[channel][start:end])


@kernel
def merge_levels(tables: Array, level_map: Array, out: Array) -> None:
    """Add `tables` into `out`, with each level of column c moved to `level_map[c, level]`."""
    for c in range(len(tables)):
        for channel in range(tables.shape[1]):
            for s in range(tables.shape[2]):
                for level in range(tables.shape[3]):
                    if tables[c, 0, s, level]:
                        out[c, channel, s, level_map[c, level]] += tables[c, channel, s, level]


@inner_kernel
def _interpolate_cgf(cgf: Array, k: int, poisson: int, argument: Any, x: float) -> float:
    """For output k, return the CGF at `x` if `argument` is TILT, or the rate function if MEAN.

    Both are conservative: a chord overestimates the CGF, and a tangent underestimates the rate.
    """
    low, high = 0, cgf.shape[3] - 1
    if cgf[k, poisson, argument, high // 2 - 1] < x < cgf[k, poisson, argument, high // 2 + 1]:
        return x * x / 2
    while high - low > 1:
        middle = (low + high) // 2
        if cgf[k, poisson, argument, middle] < x:
            low = middle
        else:
            high = middle
    t0, t1 = cgf[k, poisson, TILT, low], cgf[k, poisson, TILT, high]
    k0, k1 = cgf[k, poisson, CUMULANT, low], cgf[k, poisson, CUMULANT, high]
    if argument == MEAN:
        return max(t0 * x - k0, t1 * x - k1)  # type: ignore[no-any-return]
    return k0 + (k1 - k0) * (x - t0) / (t1 - t0)  # type: ignore[no-any-return]


@inner_kernel
def _compute_chernoff_deviance(
    contrast: Array,
    variances: Array,
    poisson: Array,
    score: float,
    max_tilt: float,
    cgf: Array,
    k: int,
) -> float:
    """Return twice the Chernoff exponent of P(Σ contrast × residual ≥ score)."""
    best, tilt, step = 0.0, max_tilt, 0.5
    # The exponent is concave in the tilt: search downwards, and reverse with a smaller step.
    for _ in range(24):
        exponent = tilt * score
        for cell in range(len(contrast)):
            exponent -= variances[cell] * _interpolate_cgf(
                cgf, k, poisson[cell], TILT, tilt * contrast[cell]
            )
        if exponent < best and best > 0:
            if 0.9 < step < 1.1:
                break
            step = step**-0.5
        best = max(best, exponent) if 0.9 < step < 1.1 else exponent
        tilt *= step
    return 2 * max(best, 0.0)


def compute_score_statistics(
    tables: Array, channel_ids: Array, dispersion: Array, cgf: Array, trends: Array, slopes: Array
) -> Array:
    """Return the statistics (columns × outputs × 4) of one contrast of each column's cells.

    In a trend test, a cell's coefficient is its level's entry in `trends` times its stratum's in
    `slopes`. With empty `trends` it is the cell's mean residual, which gives Pearson's omnibus
    statistic. `dispersion` (outputs × strata) scales the VARIANCE channel to variances.
    """
    out = np.zeros((len(tables), len(channel_ids), 4))
    cell_count = tables.shape[2] * tables.shape[3]
    buffers = np.empty((5, cell_count)), np.empty(cell_count, np.int64)
    _compute_score_statistics(tables, channel_ids, dispersion, cgf, trends, slopes, out, *buffers)
    return out


@kernel
def _compute_score_statistics(
    tables: Array,
    channel_ids: Array,
    dispersion: Array,
    cgf: Array,
    trends: Array,
    slopes: Array,
    out: Array,
    scratch: Array,
    poisson: Array,
) -> None:
    stratum_count, level_count, omnibus = tables.shape[2], tables.shape[3], trends.shape[1] == 0
    contrast, variances, sums = scratch[0], scratch[1], scratch[2]
    sizes, squares = scratch[3], scratch[4]
    for c in range(len(tables)):
        for k in range(len(channel_ids)):
            # Collect the non-empty cells, and center the contrast within each stratum.
            cell_count = dof = 0
            row_count = leverage = deviance = 0.0
            for s in range(stratum_count):
                first = cell_count
                weighted_sum = hessian_sum = stratum_size = 0.0
                for level in range(level_count if dispersion[k, s] > 0 else 0):
                    size = tables[c, 0, s, level]
                    if size > 0:
                        sizes[cell_count] = size
                        sums[cell_count] = tables[c, channel_ids[k, RESIDUAL], s, level]
                        variances[cell_count] = (
                            tables[c, channel_ids[k, VARIANCE], s, level] * dispersion[k, s]
                        )
                        squares[cell_count] = tables[c, channel_ids[k, SQUARE], s, level]
                        poisson[cell_count] = 2 * variances[cell_count] < size
                        if omnibus:
                            contrast[cell_count] = sums[cell_count] / variances[cell_count]
                        else:
                            contrast[cell_count] = trends[c, level] * slopes[s]
                        hessian = tables[c, channel_ids[k, HESSIAN], s, level]
                        weighted_sum += contrast[cell_count] * hessian
                        hessian_sum += hessian
                        stratum_size += size
                        cell_count += 1
                if cell_count - first < 2:
                    cell_count = first
                    continue
                dof += cell_count - first - 1
                row_count += stratum_size
                for cell in range(first, cell_count):
                    contrast[cell] -= weighted_sum / hessian_sum
                    leverage += sizes[cell] * (1 / sizes[cell] - 1 / stratum_size) ** 2

            # m0 to m4 are the contrast's variance-weighted moments; m2 is the score's variance.
            score = m2 = m3 = m4 = m0 = 0.0
            for cell in range(cell_count):
                term = contrast[cell] ** 2 * variances[cell]
                score += contrast[cell] * sums[cell]
                m2 += term
                m3 += term * contrast[cell]
                m4 += term * contrast[cell] ** 2
                m0 += variances[cell]
            if m2 < 1e-18:
                out[c, k, DOF] = dof if omnibus else 0
                continue
            pearson = score * score / m2
            if omnibus:
                kurtosis = row_count * leverage - dof * (dof + 2)
                for cell in range(cell_count):
                    mean = sums[cell] / variances[cell]
                    rate = _interpolate_cgf(cgf, k, poisson[cell], MEAN, mean)
                    deviance += 2 * variances[cell] * rate
            else:
                dof, kurtosis, deviance = 1, m4 * m0 / m2**2 - 3, pearson
                # A near-normal contrast gives a near-normal score for any residual distribution.
                if pearson > 2 and (kurtosis > 0.2 or m3**2 * m0 > 0.01 * m2**3):
                    deviance = _compute_chernoff_deviance(
                        contrast[:cell_count], variances, poisson, score, score / m2, cgf, k
                    )

            if channel_ids[k, SQUARE]:
                # Sandwich variance, for heteroscedasticity in the cells with large coefficients.
                sandwich = rss = inverse_dof = 0.0
                for cell in range(cell_count):
                    lack_of_fit = sums[cell] - score / m2 * contrast[cell] * variances[cell]
                    cell_rss = squares[cell] + (lack_of_fit**2 - sums[cell] ** 2) / sizes[cell]
                    cell_dof = max(sizes[cell] - 1, 1.0) if omnibus else sizes[cell]
                    cell_leverage = contrast[cell] ** 2 * variances[cell] / m2
                    if not omnibus:
                        cell_dof = max(cell_dof - cell_leverage, 0.5)
                    cell_rss = cell_rss * sizes[cell] / cell_dof
                    sandwich += contrast[cell] ** 2 * cell_rss
                    rss += cell_rss
                    inverse_dof += cell_leverage**2 / cell_dof
                inflation = sandwich / m2 * m0 / max(rss, 1e-300)
                if inflation > 1 and pearson < row_count:
                    # The inflation is estimated from few rows. Take Satterthwaite's degrees of
                    # freedom, then map Student's t to a normal deviate.
                    inverse_dof *= (1 - 1 / inflation) ** 2
                    wald = pearson / (1 - pearson / row_count) / inflation
                    if inverse_dof > 1e-12:
                        wald = np.log1p(wald * inverse_dof) / inverse_dof
                    pearson = wald / (1 + wald / row_count)
            out[c, k, PEARSON], out[c, k, DEVIANCE] = pearson, deviance
            out[c, k, DOF], out[c, k, KURTOSIS] = dof, kurtosis

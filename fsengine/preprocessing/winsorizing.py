"""Choose winsorizing limits for a heavy-tailed target that preserve which columns shift its mean.

A rank transform or a fixed cutoff would select a column that changes only the variance of a skewed
target. So the tails are retained unless they dominate the variance of the bulk. If they do:

1. Clip only the few rows that would outweigh all others. That limit grows with the row count, so
   its bias vanishes (the censored second moment of adaptive Huber regression).
2. If no column predicts the excess beyond the bulk, the tails add the same amount to every
   conditional mean. They are then noise, and are clipped at the edge of the bulk.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.kernels.p_values import compute_chi2_log_p
from fsengine.preprocessing.discretize import discretize
from fsengine.preprocessing.table import Table
from fsengine.spec.defaults import (
    BULK_MADS,
    HEAVY_TAIL_KURTOSIS,
    MAX_TEST_SAMPLE_ROWS,
    MIN_VARIANCE_RATIO,
    PRETEST_ALPHA,
)
from fsengine.spec.sections import Bins


def is_heavy_tailed(values: Array) -> bool:
    scaled = (values / (np.abs(values).max() or 1)).astype(float)  # prevents overflow
    squares = (scaled - scaled.mean()) ** 2
    return bool(np.mean(squares**2) > HEAVY_TAIL_KURTOSIS * squares.mean() ** 2)


def set_target_limits(table: Table) -> Table:
    first, *rest = map(_compute_limits, table.split_by_target())
    extra_targets = tuple(
        extra._replace(target_limits=limits)
        for extra, limits in zip(table.extra_targets, rest, strict=True)
    )
    return replace(table, target_limits=first, extra_targets=extra_targets)


def _compute_limits(table: Table) -> tuple[float, float] | None:
    # A large count may be due to a large exposure, and only the rank of a survival time matters.
    if table.class_count or not table.has_simple_target or not is_heavy_tailed(table.target):
        return None
    median = float(np.median(table.target))
    deviations = table.target - median
    # The MAD omits zero deviations, since most amounts may be zero.
    scale = BULK_MADS * float(np.median(np.abs(deviations[deviations != 0])))
    deviations = np.clip(deviations, -1e100 * scale, 1e100 * scale) / scale  # keeps squares finite
    bulk = np.clip(deviations, -1, 1)
    if deviations.var() < MIN_VARIANCE_RATIO * bulk.var():
        return float(table.target.min()), float(table.target.max())
    threshold = max(1, _solve_huber_threshold(np.abs(deviations), math.log(table.row_count)))
    tails = np.clip(deviations, -threshold, threshold) - bulk
    if tails.any() and not _are_tails_predictable(table, bulk, tails):
        threshold = 1
    return median - threshold * scale, median + threshold * scale


def _solve_huber_threshold(magnitudes: Array, effective_rows: float) -> float:
    """Solve sum(min(magnitudes, t)²) = effective_rows * t² for t."""
    squares = np.sort(magnitudes) ** 2
    for clipped_count in range(min(math.ceil(effective_rows), len(squares))):
        limit = squares[: len(squares) - clipped_count].sum() / (effective_rows - clipped_count)
        if limit >= squares[-1 - clipped_count]:
            return math.sqrt(limit)
    return 0.0


def _are_tails_predictable(table: Table, bulk: Array, tails: Array) -> bool:
    """Whether any column predicts `tails`, or shifts `bulk` and `tails` in opposite directions,
    which is the effect of a column that changes only the variance."""
    if not table.column_count:
        return False
    bulk_rows = subsample_rows(np.flatnonzero(tails == 0), MAX_TEST_SAMPLE_ROWS, 0)
    rows = np.sort(np.r_[bulk_rows, np.flatnonzero(tails)])
    responses = np.array([bulk[rows], tails[rows], np.clip(tails[rows], -2, 2)])
    centered = responses - responses.mean(axis=1, keepdims=True)
    responses = centered / responses.std(axis=1, keepdims=True)
    tests = []
    for codes in discretize(table.take_rows(rows), Bins()).codes:
        counts = np.bincount(codes)
        bin_sums = np.array([np.bincount(codes, response) for response in responses])
        bin_z = bin_sums / np.sqrt(np.maximum(counts, 1))
        trend = (np.arange(len(counts)) - codes.mean()) * np.sqrt(counts)
        trend_z = bin_z @ trend[:, None] / (np.linalg.norm(trend) or 1)
        for (bulk_z, tail_z, side_z), df in ((bin_z, np.count_nonzero(counts) - 1), (trend_z, 1)):
            opposing_z = -(side_z @ bulk_z) / (np.linalg.norm(bulk_z) or 1)
            is_opposed = opposing_z > -ndtri(PRETEST_ALPHA)
            tests.append((tail_z @ tail_z, bulk_z @ bulk_z if is_opposed else 0, df))
    tail_chi2, bulk_chi2, df = np.array(tests).T
    return bool(
        compute_chi2_log_p(tail_chi2, df).min() < math.log(PRETEST_ALPHA / len(tests))
        or compute_chi2_log_p(bulk_chi2, df).min() < math.log(PRETEST_ALPHA)
    )

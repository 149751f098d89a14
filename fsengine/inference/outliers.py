"""Clipping of heavy-tailed residuals that preserves their mean."""

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.spec.defaults import (
    DECISIVE_Z_SCORE,
    MAX_TEST_SAMPLE_ROWS,
    MIN_CLIPPING_FACTOR,
    MIN_EFFICIENCY_GAIN,
    MIN_Z_SCORE,
)


def winsorize_tails(values: Array, weight: Array) -> Array:
    """Halve the clipping threshold until the weighted sum of the amounts that the next halving
    would remove differs from zero by more than DECISIVE_Z_SCORE standard errors.

    This clips symmetric tails and isolated outliers. A skewed tail stays, because it contributes to
    the mean: without it, a column that changes only the variance would appear to shift the mean.
    """
    center = estimate_median(values)[0]
    deviations = np.abs(_take_sample(values) - center)
    deviations = deviations[deviations > 1e-9 * np.quantile(deviations, 0.99)]  # drops ties
    if not deviations.size:
        return values
    min_threshold = MIN_CLIPPING_FACTOR * np.quantile(deviations, 0.75)
    tail_mask = np.abs(values - center) > min_threshold
    tails, weight = values[tail_mask] - center, weight[tail_mask]
    threshold = np.abs(tails).max(initial=min_threshold)
    while threshold > min_threshold:
        lower = max(threshold / 2, min_threshold)
        clipped = weight * (np.clip(tails, -threshold, threshold) - np.clip(tails, -lower, lower))
        if abs(clipped.sum()) > DECISIVE_Z_SCORE * np.linalg.norm(clipped):
            break
        threshold = lower
    return np.asarray(np.clip(values, center - threshold, center + threshold))


def compute_huber_scores(values: Array) -> Array | None:
    """Return `values` clipped at their median absolute deviation, and centered.

    Return None unless that makes a location test more efficient by MIN_EFFICIENCY_GAIN, or if
    `values` are skewed, since the scores would then not estimate the mean.
    """
    center, sample = estimate_median(values), _take_sample(values)
    threshold = np.median(np.abs(sample - center))
    variance = np.clip(sample - center, -threshold, threshold).var()
    # A test's efficacy is the squared fraction of unclipped rows over the variance.
    # `values` are winsorized already, and the scores leave one half unclipped.
    unclipped = np.mean((sample > sample.min()) & (sample < sample.max()))
    is_efficient = 0 < MIN_EFFICIENCY_GAIN * variance * unclipped**2 < sample.var() / 4
    if not is_efficient or estimate_skew_sign(values):
        return None
    scores = np.clip(values - center, -threshold, threshold)
    return np.asarray(scores - scores.mean())


def estimate_skew_sign(values: Array) -> int:
    """Return 1 or -1 if a sign test puts the mean above or below the median, and otherwise 0."""
    z_score = np.sign(values.mean() - values).sum() / len(values) ** 0.5
    return int(np.sign(z_score)) if abs(z_score) > MIN_Z_SCORE else 0


def estimate_median(values: Array) -> Array:
    """Return the median along the last axis, which is kept with length 1."""
    return np.asarray(np.median(_take_sample(values), axis=-1, keepdims=True))


def _take_sample(values: Array) -> Array:
    return values[..., :: max(1, values.shape[-1] // MAX_TEST_SAMPLE_ROWS)]

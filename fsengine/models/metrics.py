"""The metrics' identifiers, and NumPy implementations of the frequent ones.

Importing scikit-learn takes longer than a small run, and its input validation as long as a fit.
"""

from collections.abc import Iterable
from enum import StrEnum

import numpy as np

from fsengine.kernels.arrays import Array


class Metric(StrEnum):
    """The value is the name that is displayed and stored."""

    R2 = "R²"
    D2 = "D²"
    AUC = "AUC"
    C_INDEX = "C-index"
    # Averages over several targets.
    MEAN_R2 = "mean R²"
    MEAN_D2 = "mean D²"
    MEAN_AUC = "mean AUC"
    # Only for the fitnesses `lightgbm` and `estimator`.
    MSE = "mse"
    RMSE = "rmse"
    MAE = "mae"
    LOG_LOSS = "log-loss"
    AVERAGE_PRECISION = "average-precision"
    ACCURACY = "accuracy"
    BALANCED_ACCURACY = "balanced-accuracy"
    F1 = "f1"

    @property
    def key(self) -> str:
        """The name in a spec."""
        return self.lower().replace("²", "2")

    @property
    def chance(self) -> float:
        """For the metric of a `Loss`, the score of a constant prediction."""
        return 0.5 if self in (Metric.AUC, Metric.MEAN_AUC, Metric.C_INDEX) else 0.0


def compute_r2(target: Array, predicted: Array, weight: Array) -> float:
    variance = np.average((target - np.average(target, weights=weight)) ** 2, weights=weight)
    error = np.average((target - predicted) ** 2, weights=weight)
    return float(1 - error / variance) if variance else 0.0


def compute_log_loss(target: Array, probabilities: Array, weight: Array) -> float:
    likelihoods = np.maximum(probabilities[np.arange(len(target)), target], 1e-15)
    return -float(np.average(np.log(likelihoods), weights=weight))


def compute_auc(is_positive: Array, predicted: Array, weight: Array) -> float:
    rank = np.unique(predicted, return_inverse=True)[1]
    positives = np.bincount(rank, weight * is_positive)
    negatives = np.bincount(rank, weight * ~is_positive)
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else 0.5


def compute_macro_auc(target: Array, scores: Array, weight: Array, classes: Iterable[int]) -> float:
    """The mean one-vs-rest AUC over `classes`. `scores` has a column for every class."""
    return float(np.mean([compute_auc(target == k, scores[:, k], weight) for k in classes]))


def compute_concordance(time_rank: Array, event: Array, hazard: Array, weight: Array) -> float:
    """Harrell's C: the fraction of comparable pairs in which the row with the earlier event has
    the higher `hazard`. `time_rank` is the dense rank of each row's time."""
    time_rank = 2 * time_rank + ~event  # at tied times, censoring comes after the event
    hazard_rank = np.unique(hazard, return_inverse=True)[1]
    order = np.argsort(hazard_rank)
    time_rank, hazard_rank, weight, event = (
        array[order] for array in (time_rank, hazard_rank, weight, event)
    )
    concordant = pairs = 0.0
    # As in a merge sort, each pair is counted once: at the highest bit where its times differ.
    for bit in range(int(time_rank.max()).bit_length()):
        order = np.argsort(time_rank >> (bit + 1), kind="stable")
        block, is_later = time_rank[order] >> (bit + 1), (time_rank[order] >> bit & 1).astype(bool)
        starts_cell = np.r_[True, (np.diff(block) != 0) | (np.diff(hazard_rank[order]) != 0)]
        cell, block = starts_cell.cumsum() - 1, block[starts_cell]
        earlier = np.bincount(cell, weight[order] * (event[order] & ~is_later))
        later = np.bincount(cell, weight[order] * is_later)
        totals = np.bincount(block, later)
        concordant += earlier @ (later.cumsum() - later / 2 - (totals.cumsum() - totals)[block])
        pairs += earlier @ totals[block]
    return float(concordant / pairs) if pairs else 0.5

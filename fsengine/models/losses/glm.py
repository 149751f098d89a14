"""The losses of generalized linear models."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.models.losses.base import Loss, compute_exp
from fsengine.models.metrics import Metric, compute_auc, compute_macro_auc


@dataclass(frozen=True, eq=False)
class _GlmLoss(Loss):
    target: Array  # of shape (rows, 1), except in Softmax

    def take_rows(self, rows: Array) -> Self:
        return replace(self, target=self.target[rows])


class Squared(_GlmLoss):
    """`target` is standardized."""

    output_count = 1
    metric = Metric.R2

    def fit_intercept(self, weight: Array) -> Array:
        return np.asarray(weight @ self.target / weight.sum())

    def compute_losses(self, raw: Array) -> Array:
        return np.asarray((self.target - raw)[:, 0] ** 2 / 2)

    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        return self.target - raw, np.ones_like(raw)


class Logistic(_GlmLoss):
    """`target` is 0 or 1."""

    output_count = 1
    metric = Metric.AUC

    def fit_intercept(self, weight: Array) -> Array:
        # A pseudocount of 0.5 per class keeps this finite in a fold that lacks a class.
        rate = (weight @ self.target / weight.mean() + 0.5) / (len(weight) + 1)
        return np.asarray(np.log(rate / (1 - rate)))

    def compute_losses(self, raw: Array) -> Array:
        softplus = np.maximum(raw, 0) + np.log1p(np.exp(-np.abs(raw)))
        return np.asarray((softplus - self.target * raw)[:, 0])

    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        probability = 0.5 + 0.5 * np.tanh(raw / 2)
        return self.target - probability, probability * (1 - probability)

    def compute_metric(self, raw: Array, weight: Array) -> float:
        return compute_auc(self.target[:, 0] > 0, raw[:, 0], weight)


@dataclass(frozen=True, eq=False)
class Softmax(_GlmLoss):
    """`target` is a vector of class indices."""

    output_count: int
    metric = Metric.AUC

    def fit_intercept(self, weight: Array) -> Array:
        counts = np.bincount(self.target, weight / weight.mean(), self.output_count) + 0.5
        return np.asarray(np.log(counts / counts.sum()))

    def compute_losses(self, raw: Array) -> Array:
        return np.asarray(-np.log(_compute_softmax(raw)[np.arange(len(raw)), self.target] + 1e-30))

    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        probabilities = _compute_softmax(raw)
        residuals = -probabilities
        residuals[np.arange(len(raw)), self.target] += 1
        return residuals, probabilities * (1 - probabilities)

    def compute_metric(self, raw: Array, weight: Array) -> float:
        return compute_macro_auc(self.target, _compute_softmax(raw), weight, np.unique(self.target))


def _compute_softmax(raw: Array) -> Array:
    odds = raw.T.copy()  # NumPy reduces the short last axis several times more slowly
    odds -= odds.max(axis=0)
    np.exp(odds, out=odds)
    odds /= odds.sum(axis=0)
    return np.ascontiguousarray(odds.T)


@dataclass(frozen=True, eq=False)
class Poisson(_GlmLoss):
    """Quasi-Poisson: `raw` is a log rate, and `target` is divided by its dispersion. The variance
    of a sum of claims is proportional to exposure, like that of a count, so amounts fit too."""

    expected: Array  # the target's expectation at the table's overall rate
    output_count = 1
    metric = Metric.D2

    @classmethod
    def from_exposure(cls, target: Array, exposure: Array) -> Self:
        expected = exposure * (target.sum() or 1) / exposure.sum()
        dispersion = np.sum((target - expected) ** 2) / expected.sum() or 1
        return cls(target[:, None] / dispersion, expected[:, None] / dispersion)

    def take_rows(self, rows: Array) -> Self:
        return type(self)(self.target[rows], self.expected[rows])

    def fit_intercept(self, weight: Array) -> Array:
        prior = weight.mean() / 2  # a pseudocount keeps this finite in a fold of zeros
        return np.asarray(np.log((weight @ self.target + prior) / (weight @ self.expected + prior)))

    def compute_losses(self, raw: Array) -> Array:
        mean = self.expected * compute_exp(raw)
        ratio = np.where(self.target > 0, self.target / mean, 1)
        return np.asarray((self.target * np.log(ratio) - self.target + mean)[:, 0])

    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        mean = self.expected * compute_exp(raw)
        return self.target - mean, mean


@dataclass(frozen=True, eq=False)
class Tweedie(_GlmLoss):
    """For skewed amounts, with or without zeros: `raw` is a log mean, and `target` is divided by
    its mean. The variance power is 1.5, halfway between Poisson and gamma."""

    dispersion: float
    output_count = 1
    metric = Metric.D2

    def fit_intercept(self, weight: Array) -> Array:
        return np.asarray(np.log((weight @ self.target / weight.mean() + 1) / (len(weight) + 1)))

    def compute_losses(self, raw: Array) -> Array:
        root = compute_exp(raw / 2)
        return np.asarray((2 * (np.sqrt(self.target) - root) ** 2 / root)[:, 0] / self.dispersion)

    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        root = compute_exp(raw / 2)
        observed, expected = self.target / root / self.dispersion, root / self.dispersion
        return observed - expected, (observed + expected) / 2

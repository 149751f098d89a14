"""The interface of a loss, and the sum of several targets' losses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.models.metrics import Metric

MAX_EXPONENT = 30.0  # keeps the exponential of an extreme prediction, and its square, finite
_MEAN_METRICS = frozendict({Metric.R2: Metric.MEAN_R2, Metric.AUC: Metric.MEAN_AUC})


class Loss(ABC):
    """A loss bound to the targets of some rows. `raw` is a prediction on the link scale, of shape
    (rows, outputs).

    The loss is half a deviance, scaled so that under the null model the residuals' variance is
    about the curvature. The caller applies sample weights.
    """

    output_count: int
    metric: Metric  # the conventional one for reports

    @abstractmethod
    def take_rows(self, rows: Array) -> Self: ...

    @abstractmethod
    def fit_intercept(self, weight: Array) -> Array:
        """The best constant prediction, one value per output."""

    @abstractmethod
    def compute_losses(self, raw: Array) -> Array:
        """The loss per row; 0 for a perfect prediction."""

    @abstractmethod
    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        """The residuals (the negative gradient) and the curvature, both shaped like `raw`."""

    def compute_metric(self, raw: Array, weight: Array) -> float:
        return self.compute_explained_deviance(raw, weight)

    def compute_explained_deviance(self, raw: Array, weight: Array) -> float:
        """D²: the fraction of the null model's loss that `raw` removes."""
        baseline = weight @ self.compute_losses(self.predict_baseline(weight, len(raw)))
        return float(1 - weight @ self.compute_losses(raw) / baseline) if baseline > 1e-12 else 0.0

    def predict_baseline(self, weight: Array, row_count: int) -> Array:
        """The null model's `raw`, repeated for `row_count` rows."""
        return np.tile(self.fit_intercept(weight), (row_count, 1))


def compute_exp(raw: Array) -> Array:
    return np.asarray(np.exp(np.clip(raw, -MAX_EXPONENT, MAX_EXPONENT)))


@dataclass(frozen=True, eq=False)
class MultiTarget(Loss):
    """`compute_losses` divides each target's loss by its null loss, so that a rare class counts as
    much as any other target. `compute_gradients` omits that scale, which changes no minimizer."""

    losses: list[Loss]
    scales: list[float]
    output_count: int
    metric: Metric

    @classmethod
    def from_losses(cls, losses: list[Loss], row_count: int) -> Self:
        scales = []
        for loss in losses:
            baseline = loss.compute_losses(loss.predict_baseline(np.ones(row_count), row_count))
            scales.append(0.5 / max(float(baseline.mean()), 1e-12))
        metrics = {_MEAN_METRICS.get(loss.metric, Metric.MEAN_D2) for loss in losses}
        metric = metrics.pop() if len(metrics) == 1 else Metric.MEAN_D2
        return cls(losses, scales, sum(loss.output_count for loss in losses), metric)

    def _split_outputs(self, raw: Array) -> list[tuple[Loss, Array]]:
        spans = pairwise(accumulate((loss.output_count for loss in self.losses), initial=0))
        return [(loss, raw[..., a:b]) for loss, (a, b) in zip(self.losses, spans, strict=True)]

    def take_rows(self, rows: Array) -> Self:
        return replace(self, losses=[loss.take_rows(rows) for loss in self.losses])

    def fit_intercept(self, weight: Array) -> Array:
        return np.concatenate([loss.fit_intercept(weight) for loss in self.losses])

    def compute_losses(self, raw: Array) -> Array:
        losses = [loss.compute_losses(outputs) for loss, outputs in self._split_outputs(raw)]
        return np.asarray(np.dot(self.scales, losses))

    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        gradients = [loss.compute_gradients(outputs) for loss, outputs in self._split_outputs(raw)]
        residuals, curvature = zip(*gradients, strict=True)
        return np.hstack(residuals), np.hstack(curvature)

    def compute_metric(self, raw: Array, weight: Array) -> float:
        scores = [
            loss.compute_explained_deviance(outputs, weight)
            if self.metric is Metric.MEAN_D2
            else loss.compute_metric(outputs, weight)
            for loss, outputs in self._split_outputs(raw)
        ]
        return float(np.mean(scores))

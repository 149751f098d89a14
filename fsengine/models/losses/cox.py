"""The loss of right-censored survival times."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.models.losses.base import Loss, compute_exp
from fsengine.models.metrics import Metric, compute_concordance


@dataclass(frozen=True, eq=False)
class Cox(Loss):
    """Cox's partial likelihood with Breslow's ties; `raw` is a log relative hazard.

    The baseline hazard is refitted for each `raw`, so the residuals are martingale residuals.
    A row's loss depends on its risk set, so this loss stores the sample weights.
    """

    time: Array
    event: Array
    weight: Array
    null_loss: Array  # computed on the whole table, so that folds and samples are comparable
    output_count = 1
    metric = Metric.C_INDEX

    @classmethod
    def from_times(cls, time: Array, event: Array, weight: Array | None) -> Self:
        rank, ones = np.unique(time, return_inverse=True)[1], np.ones(len(time))
        tie_counts = np.maximum(np.bincount(rank, event), 1)
        null_loss = np.log(_sum_at_risk(rank, ones) / tie_counts)[rank] * event
        return cls(rank, event, ones if weight is None else weight, null_loss)

    @cached_property
    def _time_rank(self) -> Array:
        return np.unique(self.time, return_inverse=True)[1]

    @cached_property
    def _event_weights(self) -> Array:
        return np.bincount(self._time_rank, self.weight * self.event)

    def take_rows(self, rows: Array) -> Self:
        arrays = self.time, self.event, self.weight, self.null_loss
        return type(self)(*(array[rows] for array in arrays))

    def fit_intercept(self, weight: Array) -> Array:
        return np.zeros(1)

    def _fit_baseline_hazard(self, raw: Array) -> tuple[Array, Array, Array]:
        """Each row's relative hazard and expected events, and each risk set's total hazard."""
        hazard = np.broadcast_to(compute_exp(raw).reshape(-1), self.time.shape)
        at_risk = _sum_at_risk(self._time_rank, self.weight * hazard)
        return hazard, np.cumsum(self._event_weights / at_risk)[self._time_rank] * hazard, at_risk

    def compute_losses(self, raw: Array) -> Array:
        hazard, expected, at_risk = self._fit_baseline_hazard(raw)
        mean_hazard = (at_risk / _sum_at_risk(self._time_rank, self.weight))[self._time_rank]
        partial_loss = self.null_loss + self.event * np.log(mean_hazard / hazard)
        # `expected - event` sums to zero. It attributes part of the loss to censored rows.
        return np.asarray(partial_loss + expected - self.event)

    def compute_gradients(self, raw: Array) -> tuple[Array, Array]:
        expected = self._fit_baseline_hazard(raw)[1][:, None]
        return self.event[:, None] - expected, expected

    def compute_metric(self, raw: Array, weight: Array) -> float:
        return compute_concordance(self._time_rank, self.event, raw[:, 0], weight)


def _sum_at_risk(time_rank: Array, values: Array) -> Array:
    """For each distinct time, the sum of `values` over its risk set."""
    return np.bincount(time_rank, values)[::-1].cumsum()[::-1]

"""Any kind of target as per-row quantities whose weighted means are interpretable."""

from typing import Any, NamedTuple

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.models.losses import make_loss
from fsengine.preprocessing.table import Table


class Outcome(NamedTuple):
    name: str
    values: Array
    weight: Array | None
    is_proportion: bool = False  # `values` are 0 or 1, and `name` is a predicate such as "y is a"
    class_name: str | None = None

    def get_weights(self) -> Array:
        return np.ones(len(self.values)) if self.weight is None else self.weight


def make_outcomes(table: Table, target: Any) -> list[Outcome]:
    """One outcome per numeric target and per class. `target` is a label, or a list of several."""
    labels = target if table.extra_targets else [target]
    groups = map(_make_target_outcomes, table.split_by_target(), labels, strict=True)
    return [outcome for group in groups for outcome in group]


def _make_target_outcomes(table: Table, label: Any) -> list[Outcome]:
    if table.class_count:
        return [
            Outcome(f"{label} is {name}", (table.target == k) * 1.0, table.weight, True, f"{name}")
            for k, name in enumerate(table.class_names)
        ]
    if table.event is not None:
        # Observed over expected events, as in a log-rank test. Unlike events per unit of time,
        # this does not depend on the length of follow-up.
        name = f"relative hazard of {table.role_labels.get('event', 'the event')}"
        expected = make_loss(table).compute_gradients(np.zeros((table.row_count, 1)))[1]
        numerator, denominator = table.event, expected[:, 0]
    elif table.exposure is not None:
        name = f"{label} per unit of {table.role_labels.get('exposure', 'exposure')}"
        numerator, denominator = table.target, table.exposure
    else:
        return [Outcome(str(label), table.target, table.weight)]
    weight = denominator if table.weight is None else denominator * table.weight
    return [Outcome(name, numerator / np.where(denominator > 0, denominator, 1), weight)]

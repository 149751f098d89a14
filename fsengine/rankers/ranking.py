"""The result of a ranker."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fsengine.kernels.arrays import Array


@dataclass
class Ranking:
    """Column indices, best first, with their scores and any further statistics in that order."""

    order: Array
    scores: Array
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_scores(cls, scores: Array, sort_key: Array | None = None, **details: Array) -> Self:
        """Sort by descending `sort_key`, or else `scores`. Ties keep the columns' order by name."""
        order = np.argsort(-(scores if sort_key is None else sort_key), kind="stable")
        return cls(order, scores[order], {name: values[order] for name, values in details.items()})

    @classmethod
    def from_importances(cls, importances: Array) -> Self:
        """Score by the percentage of the total. A negative importance scores 0."""
        clipped = np.maximum(importances, 0)
        return cls.from_scores(100 * clipped / (clipped.sum() or 1), importances)

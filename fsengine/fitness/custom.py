"""A custom fitness: a function of (X, y), or an object with `score` and optional `prepare`."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from fsengine.fitness.base import WORST_SCORE, ColumnIndices
from fsengine.preprocessing.decode import decode_features, decode_target
from fsengine.preprocessing.table import Table
from fsengine.spec import Spec, methods


class CustomFitness:
    name = "custom fitness"

    def __init__(self, table: Table, settings: methods.CustomFitness, spec: Spec) -> None:
        self.labels = table.labels
        self.frame = decode_features(table.training_table)
        self.target = decode_target(table.training_table)
        self.code: Any = settings.code() if inspect.isclass(settings.code) else settings.code
        if hasattr(self.code, "prepare"):
            self.code.prepare(self.frame, self.target)

    def __call__(self, subsets: Sequence[ColumnIndices]) -> list[float]:
        return [self._score_subset(subset) if subset else WORST_SCORE for subset in subsets]

    def _score_subset(self, subset: ColumnIndices) -> float:
        if hasattr(self.code, "score"):
            score = float(self.code.score([self.labels[j] for j in subset]))
        else:
            score = float(self.code(self.frame.iloc[:, list(subset)], self.target))
        if math.isnan(score):
            raise ValueError(f"The fitness returned NaN for {[self.labels[j] for j in subset]}")
        return min(max(score, WORST_SCORE), -WORST_SCORE)

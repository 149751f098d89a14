"""Estimator parameters that address the input's columns, rewritten for a subset of them."""

import ast
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fsengine.errors import SpecError

# One value for each column, with the value that has no effect.
VECTOR_PARAMS = frozendict(monotonic_cst=0, monotone_constraints=0, feature_contri=1)
CATEGORY_PARAMS = ("categorical_features", "cat_features", "text_features")
GROUP_PARAMS = ("interaction_cst", "interaction_constraints")  # lists of lists of columns


class ColumnMapping:
    """From the input's columns to those of the matrix that an estimator is fitted on."""

    def __init__(
        self, input_labels: Sequence[Hashable], labels: Sequence[Hashable], is_value: Sequence[bool]
    ) -> None:
        """`labels` has the source of each matrix column; `is_value` is false for an indicator."""
        self.input_labels, self.labels, self.is_value = list(input_labels), labels, is_value

    def map_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """The new values of those `params` that address columns."""
        mapped: dict[str, Any] = {}
        for name, value in params.items():
            if value is None:
                continue
            if name in VECTOR_PARAMS:
                mapped[name] = self._map_vector(name, value)
            elif name in CATEGORY_PARAMS and not isinstance(value, str):
                mapped[name] = self.map_selection(value) or None
            elif name in GROUP_PARAMS and value not in ("pairwise", "no_interactions"):
                groups = [self.map_selection(list(group)) for group in _parse_literal(value)]
                groups = [group for group in groups if group]
                mapped[name] = (
                    (str(groups) if isinstance(value, str) else groups) if groups else None
                )
        return mapped

    def map_selection(self, columns: Any) -> Any:
        """Convert a name, an index, a slice, a mask or a list to indices of the matrix."""
        if callable(columns):
            return columns
        if np.isscalar(columns):  # it selects a vector, as a text vectorizer needs
            return next(iter(self.map_selection([columns])), [])
        labels = self._resolve_labels(columns)
        return [k for label in labels for k, source in enumerate(self.labels) if source == label]

    def _resolve_labels(self, columns: Any) -> list[Hashable]:
        labels = self.input_labels
        if isinstance(columns, slice):
            start, stop = columns.start, columns.stop
            start = self._get_index(start) if isinstance(start, str) else start
            stop = self._get_index(stop) + 1 if isinstance(stop, str) else stop
            return labels[start : stop : columns.step]
        if np.asarray(columns).dtype == bool:
            return [labels[self._get_index(k)] for k in np.flatnonzero(columns)]
        return [labels[self._get_index(column)] for column in columns]

    def _get_index(self, column: Any) -> int:
        count = len(self.input_labels)
        if isinstance(column, str) and column in self.input_labels:
            return self.input_labels.index(column)
        if not isinstance(column, str) and -count <= column < count:
            return int(column)
        raise SpecError(
            f"Bad spec: the estimator addresses the column {column!r}, which is not among the "
            f"input's {count} columns besides the target"
        )

    def _map_vector(self, name: str, value: Any) -> tuple[Any, ...] | list[Any]:
        parsed = _parse_literal(value)
        pairs = parsed.items() if isinstance(parsed, dict) else enumerate(np.ravel(parsed).tolist())
        by_label = {self.input_labels[self._get_index(column)]: item for column, item in pairs}
        vector = [
            by_label.get(label, VECTOR_PARAMS[name]) if is_value else VECTOR_PARAMS[name]
            for label, is_value in zip(self.labels, self.is_value, strict=True)
        ]
        return vector if isinstance(value, list) else tuple(vector)  # XGBoost needs a tuple


def _parse_literal(value: Any) -> Any:
    """LightGBM and XGBoost also take lists as text, such as `(1,0,-1)`."""
    return ast.literal_eval(value) if isinstance(value, str) else value

"""The validated, encoded table that every method reads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import xxhash

from fsengine.execution.threads import locked_cached_property, make_slices, parallel_map
from fsengine.kernels.arrays import Array

ROW_FIELDS = (
    "target", "group", "time", "weight", "train_mask", "sequence", "exposure", "event", "location",
    "is_original", "fold_roles", "input_rows",
)  # fmt: skip
TRUE_STRINGS = ("yes", "y", "true", "t", "1")
FALSE_STRINGS = ("no", "n", "false", "f", "0")


class ColumnKind(StrEnum):
    NUMBER = "number"
    DATE = "date"
    DURATION = "duration"
    CATEGORY = "category"
    STATISTIC = "statistic"  # a target statistic; only in the tables of a TargetEncoding
    NESTED = "nested"  # lists, dicts or arrays; never in a Table


class Target(NamedTuple):
    """The fields of a Table that describe one target."""

    target: Array
    class_count: int
    class_names: Any = None
    target_limits: tuple[float, float] | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """The candidate features, sorted by label so that the input's column order has no effect."""

    labels: list[Hashable]
    # Read-only: numeric columns are often views of the user's frame. Category codes are ordered by
    # descending frequency. A missing value is NaN.
    values: list[Array]
    kinds: list[ColumnKind]
    target: Array  # numbers or class codes; the first target if there are several
    class_count: int  # 0 for regression
    group: Array | None = None
    time: Array | None = None  # period indices; the rows are sorted by them
    weight: Array | None = None
    train_mask: Array | None = None  # from `columns.split`
    sequence: Array | None = None  # each row's rank in an inferred serial order
    screened_out_count: int = 0  # columns tested during loading; multiple testing must count them
    level_names: dict[Hashable, Any] = field(default_factory=dict)
    class_names: Any = None
    target_limits: tuple[float, float] | None = None  # winsorizing bounds of a heavy-tailed target
    extra_targets: tuple[Target, ...] = ()  # the targets after the first
    exposure: Array | None = None  # if set, the target is a count or an amount over this exposure
    event: Array | None = None  # if set, the target is a time, censored where this is false
    role_labels: dict[str, Hashable] = field(default_factory=dict)  # each role's input column
    # The candidates that identify `group`. If there are any, folds validate on known groups.
    key_labels: tuple[Hashable, ...] = ()
    location: Array | None = None  # rows × 2 spatial coordinates; `sequence` numbers small cells
    is_original: Array | None = None  # false for copied or interpolated rows, which the tests skip
    fold_roles: Array | None = None  # rows × the folds of `cv`; see model_selection/user_folds.py
    input_rows: Array | None = None  # each row's index in the input, for the user's estimator
    input_labels: tuple[Hashable, ...] = ()  # all input columns but the targets, in input order

    @property
    def row_count(self) -> int:
        return len(self.target)

    @property
    def column_count(self) -> int:
        return len(self.labels)

    @property
    def has_simple_target(self) -> bool:
        """Whether there is one target, with no exposure and no censoring."""
        return self.exposure is None and self.event is None and not self.extra_targets

    @property
    def task(self) -> str:
        if self.extra_targets:
            return "multi-target"
        if not self.has_simple_target:
            return "rate" if self.event is None else "survival"
        return "classification" if self.class_count else "regression"

    @property
    def positive_class(self) -> int:
        """The code of a binary target's True, "yes" or higher number; otherwise the rarer class."""
        first, second = self.class_names
        if isinstance(first, str) or isinstance(second, str):
            is_first = str(first).lower() in TRUE_STRINGS or str(second).lower() in FALSE_STRINGS
            return 0 if is_first else 1
        return int(second > first)

    @locked_cached_property
    def categorical(self) -> Array:
        return np.array([kind == ColumnKind.CATEGORY for kind in self.kinds], bool)

    @locked_cached_property
    def column_indices(self) -> dict[Hashable, int]:
        return {label: j for j, label in enumerate(self.labels)}

    @locked_cached_property
    def training_table(self) -> Table:
        """The rows for methods that hold none out: all, or the training rows of `columns.split`."""
        if self.train_mask is None:
            return self
        return replace(self.take_rows(np.flatnonzero(self.train_mask)), train_mask=None)

    @locked_cached_property
    def fingerprint(self) -> str:
        """A digest of all the data that a score can depend on."""
        # Selections store the digest, so the names that enter it must not change.
        row_arrays = {
            "trains" if name == "train_mask" else name: array
            for name, array in self._get_row_arrays().items()
        }
        for k, extra in enumerate(self.extra_targets):
            row_arrays[f"target {k}, {extra.class_count}"] = extra.target
        header = repr((self.labels, list(map(str, self.kinds)), self.class_count, list(row_arrays)))
        chunks = make_slices(self.column_count, self.row_count, 8_000_000)
        batches = [*(self.values[chunk] for chunk in chunks), list(row_arrays.values())]
        digests = parallel_map(_hash_arrays, batches)
        return xxhash.xxh3_128_hexdigest(b"".join([header.encode(), *digests]))

    def split_by_target(self) -> list[Table]:
        """Return one single-target table for each target."""
        if not self.extra_targets:
            return [self]
        first = replace(self, extra_targets=())
        return [first, *(replace(first, **extra._asdict()) for extra in self.extra_targets)]

    def to_matrix(self, columns: Sequence[int] | Array, rows: Array | slice = slice(None)) -> Array:
        """Return a new float array of shape (columns, rows)."""
        if not len(columns):
            return np.empty((0, len(self.target[rows])))
        return np.array([self.values[j][rows] for j in columns], np.float64)

    def get_response_matrix(self) -> Array:
        """Return the target as one float column, or one-hot encoded if it has over two classes."""
        if self.class_count <= 2:
            return self.target.astype(float)[:, None]
        indicators: Array = self.target[:, None] == np.arange(self.class_count)
        return indicators.astype(float)

    def take_rows(self, rows: Array) -> Table:
        fields: dict[str, Any] = {k: array[rows] for k, array in self._get_row_arrays().items()}
        extras = tuple(extra._replace(target=extra.target[rows]) for extra in self.extra_targets)
        values = [column[rows] for column in self.values]
        return replace(self, values=values, extra_targets=extras, **fields)

    def select_columns(self, columns: Sequence[int]) -> Table:
        return replace(
            self,
            labels=[self.labels[j] for j in columns],
            values=[self.values[j] for j in columns],
            kinds=[self.kinds[j] for j in columns],
        )

    def append_numbers(self, columns: dict[Hashable, Array]) -> Table:
        return replace(
            self,
            labels=[*self.labels, *columns],
            values=[*self.values, *columns.values()],
            kinds=[*self.kinds, *[ColumnKind.NUMBER] * len(columns)],
        )

    def _get_row_arrays(self) -> dict[str, Array]:
        return {name: array for name in ROW_FIELDS if (array := getattr(self, name)) is not None}


def _hash_arrays(arrays: list[Array]) -> bytes:
    hasher = xxhash.xxh3_128()
    for array in arrays:
        hasher.update(array.dtype.str.encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.digest()

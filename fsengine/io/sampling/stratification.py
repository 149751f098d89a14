"""Stratum sizes over all rows, and the inclusion probabilities that follow from them."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.io.limits import MAX_CLASSES
from fsengine.io.sampling.hashing import hash_column, to_float_array
from fsengine.io.task_inference import get_max_class_count
from fsengine.kernels.arrays import Array

RARE_CLASS_FRACTION = 0.25  # of a balanced class's size; larger classes gain little from weighting
MIN_ROWS_PER_PERIOD = 10  # in expectation, so a period is missed with probability 1 in 22,000
HASH_BUCKET_COUNT = 1 << 14  # estimates the mean multiplicity of rows to within 0.011
MAX_MEAN_MULTIPLICITY = 1.1


class StratifyBy(StrEnum):
    CLASS = auto()
    PERIOD = auto()
    NONZERO = auto()  # one stratum: the non-zero rows of a count or an amount


class Stratifier(NamedTuple):
    """A division of the rows into strata by one column."""

    column: Any
    by: StratifyBy
    is_declared: bool = False  # the spec sets `task: classification`, so nothing is inferred

    @property
    def key(self) -> str:
        return f"{self.by} {self.column}"

    def get_stratum_ids(self, column: Any) -> Array:
        """Return each row's stratum id, or 0 if the row is in no stratum."""
        if self.by is not StratifyBy.NONZERO:
            return hash_column(column)
        values = to_float_array(column)
        return np.zeros(len(column), bool) if values is None else np.abs(values) > 0

    def count_strata(self, column: Any) -> tuple[Counter[int], int]:
        """Return the sizes by stratum id, and the most strata that this column may have."""
        if self.by is StratifyBy.NONZERO:
            return +Counter({1: int(np.count_nonzero(self.get_stratum_ids(column)))}), MAX_CLASSES
        sizes = Counter[int]()
        if pa.types.is_nested(column.type) or column.null_count == len(column):
            return sizes, MAX_CLASSES
        # The slice is long enough to exceed the limit even if some values hash to 0 or collide.
        values, counts = pc.value_counts(column)[: MAX_CLASSES + 4].flatten()
        ids = hash_column(pa.chunked_array([values])).tolist()
        for stratum_id, count in zip(ids, counts.to_pylist(), strict=True):
            sizes[stratum_id] += count
        del sizes[0]
        is_inferred = self.by is StratifyBy.CLASS and not self.is_declared
        if is_inferred and (numbers := to_float_array(values)) is not None:
            return sizes, get_max_class_count(numbers[np.isfinite(numbers)])
        return sizes, MAX_CLASSES


@dataclass(repr=False)
class RowCounts:
    """Counts over some partitions. Merging is commutative and associative."""

    row_count: int = 0
    labeled_row_count: int = 0
    stratum_sizes: dict[str, Counter[int]] = field(default_factory=dict)  # by Stratifier.key
    max_strata: dict[str, int] = field(default_factory=dict)  # above it, counting stops
    hash_histogram: Array = field(default_factory=lambda: np.zeros(HASH_BUCKET_COUNT, np.int64))

    def add_column(self, stratifier: Stratifier, column: Any) -> None:
        if not self._has_too_many_strata(stratifier.key):
            self._add_sizes(stratifier.key, *stratifier.count_strata(column))

    def _add_sizes(self, key: str, sizes: Counter[int], max_strata: int) -> None:
        if sizes and not self._has_too_many_strata(key):
            self.stratum_sizes.setdefault(key, Counter()).update(sizes)
            self.max_strata[key] = min(max_strata, self.max_strata.get(key, max_strata))

    def _has_too_many_strata(self, key: str) -> bool:
        return key in self.stratum_sizes and len(self.stratum_sizes[key]) > self.max_strata[key]

    def _get_sizes(self, stratifier: Stratifier) -> Counter[int] | None:
        key = stratifier.key
        return None if self._has_too_many_strata(key) else self.stratum_sizes.get(key)

    def merge(self, *others: RowCounts) -> RowCounts:
        for other in others:
            self.row_count += other.row_count
            self.labeled_row_count += other.labeled_row_count
            self.hash_histogram += other.hash_histogram
            for key, sizes in other.stratum_sizes.items():
                self._add_sizes(key, sizes, other.max_strata[key])
        return self

    def get_inclusion_probabilities(
        self, stratifier: Stratifier, sample_size: float, is_final: bool
    ) -> dict[int, float]:
        """Return the minimum inclusion probability by stratum id, for `sample_size` rows in all.

        Further rows and strata can only lower a probability. Until `is_final` the result is
        therefore an upper bound, and rows above it can be dropped safely.
        """
        if not (sizes := self._get_sizes(stratifier)):
            return {}
        if stratifier.by is StratifyBy.PERIOD:
            quota = min(MIN_ROWS_PER_PERIOD, RARE_CLASS_FRACTION * sample_size / len(sizes))
            return {stratum_id: min(1, quota / size) for stratum_id, size in sizes.items()}
        has_classes = self._get_sizes(stratifier._replace(by=StratifyBy.CLASS))
        if is_final and stratifier.by is StratifyBy.NONZERO and has_classes:
            return {}
        class_count = max(len(sizes), 2)
        return {
            stratum_id: min(1, sample_size / class_count / size)
            for stratum_id, size in sizes.items()
            if not is_final or size <= RARE_CLASS_FRACTION * self.labeled_row_count / class_count
        }

    def has_many_duplicates(self) -> bool:
        """Duplicate rows share a hash, so the histogram is overdispersed relative to Poisson."""
        return bool(self.hash_histogram.var() > MAX_MEAN_MULTIPLICITY * self.hash_histogram.mean())

"""A table with its spec: everything a worker needs to score a subset or run a step."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fsengine.execution.steps import Subset
from fsengine.execution.threads import locked_cached_property
from fsengine.io.storage import Directory
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.table import Table
from fsengine.spec import Spec


@dataclass(frozen=True, repr=False, eq=False)
class Problem:
    table: Table
    spec: Spec
    forced: list[int]
    # The units that a Subset indexes: an unforced column, or a bundle from `columns.together`.
    items: list[list[int]]
    checkpoints: Directory | None = None
    _cache: dict[Any, Any] = field(default_factory=dict, init=False)
    _locks: dict[Any, threading.Lock] = field(default_factory=dict, init=False)

    @classmethod
    def from_dataset(cls, dataset: Dataset, checkpoints: Directory | None = None) -> Self:
        indices = dataset.table.column_indices
        bundles = [
            sorted(indices[k] for k in labels if k in indices) for labels in dataset.together
        ]
        bundle_by_column = {j: [j] for j in indices.values()}
        bundle_by_column |= {j: bundle for bundle in bundles for j in bundle}
        forced = {j for label in dataset.forced for j in bundle_by_column[indices[label]]}
        items = [
            bundle for j, bundle in bundle_by_column.items() if j == bundle[0] and j not in forced
        ]
        return cls(dataset.table, dataset.spec, sorted(forced), items, checkpoints)

    def get_cached[T](self, factory: Callable[[Problem], T]) -> T:
        """Return `factory(self)`, such as bins or a model, computed once for all threads."""
        with self._locks.setdefault(factory, threading.Lock()):
            if factory not in self._cache:
                self._cache[factory] = factory(self)
        value: T = self._cache[factory]
        return value

    @locked_cached_property
    def item_indices(self) -> dict[int, int]:
        """The index in `items` of each unforced column."""
        return {j: index for index, item in enumerate(self.items) for j in item}

    def get_columns(self, subset: Subset) -> Sequence[int]:
        """Return the column indices of `subset`, together with the forced columns."""
        if len(self.items) == self.table.column_count:
            return subset
        return sorted([*self.forced, *(j for index in subset for j in self.items[index])])

    def get_subset(self, columns: Sequence[int]) -> Subset:
        return tuple(sorted({self.item_indices[j] for j in columns if j in self.item_indices}))

    def expand_bundles(self, columns: Sequence[int]) -> tuple[int, ...]:
        """Return `columns` in order, each replaced by its whole bundle, without duplicates."""
        indices = self.item_indices
        bundles = (self.items[indices[j]] if j in indices else [j] for j in columns)
        return tuple(dict.fromkeys(j for bundle in bundles for j in bundle))

    @property
    def candidate_count(self) -> int:
        """The number of items that remain after `screen`."""
        return min(len(self.items), self.spec.screen.top) if self.spec.screen else len(self.items)

    @property
    def sizes(self) -> range:
        """The item counts that `size` allows in addition to the forced columns."""
        size, forced_count, max_count = self.spec.size, len(self.forced), self.candidate_count
        if size.max is not None:
            max_count = min(max_count, size.max - forced_count)
        return range(max(0, size.min - forced_count), max_count + 1)

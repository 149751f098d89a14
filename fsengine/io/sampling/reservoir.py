"""Bottom-k sampling by hash, so that the sample is independent of the order of the rows.

Each row, or each group, gets a key in [0, 1) from its values, and the lowest keys are kept. Rows in
rare strata are kept up to a higher key, and weighted by their inverse inclusion probability.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.io.column_names import ColumnResolver
from fsengine.io.limits import MAX_ROWS, check_memory, check_shape
from fsengine.io.sampling.hashing import get_value_ids, hash_column, hash_rows, to_float_array
from fsengine.io.sampling.stratification import RowCounts, Stratifier, StratifyBy
from fsengine.io.sources.schemas import (
    ColumnTypes,
    get_batch_types,
    get_columns,
    get_value_type,
    is_text_type,
)
from fsengine.io.sources.stream import ColumnRequest
from fsengine.io.violations import Violation
from fsengine.kernels.arrays import Array
from fsengine.kernels.hashing import fill_keys, mix_bits

SAMPLE_CELLS = 110_000_000  # 1,000,000 × 100 is not sampled, even with a target and roles
MIN_SAMPLE_ROWS = 10_000  # at any column count; fewer rows would detect only strong effects
ROW_INDEX_BITS = 40  # a row id is (partition index << ROW_INDEX_BITS) + row index

type ContractCheck = Callable[[Any], list[Violation]]  # takes an Arrow table or a pandas frame
type InclusionProbabilities = dict[Stratifier, dict[int, float]]


@dataclass(frozen=True, repr=False)
class SamplingPlan:
    """The parameters for sampling a partition. Columns are identified by their spec names."""

    request: ColumnRequest
    sample_size: float | None  # None for the default
    targets: tuple[Any, ...] = ()
    stratifiers: tuple[Stratifier, ...] = ()
    group: Any = None
    seed: int = 0
    check: ContractCheck | None = None
    unique_columns: tuple[Any, ...] = ()
    # A row is unusable if its target is one of these, or if one of `weights` is zero.
    missing_values: tuple[Any, ...] = ()  # `data.missing`
    missing_labels: tuple[str, ...] = ()  # in lower case
    weights: tuple[Any, ...] = ()
    partition_offsets: dict[int, int] | None = None  # if set, keys also depend on the row index
    # Prior knowledge of the source saves work, and never changes the result.
    known_counts: RowCounts | None = None  # of other partitions
    counts_are_complete: bool = False  # `known_counts` covers all partitions
    max_key: float = 1.0  # an upper bound on the final cutoff

    def get_row_budget(self, column_count: int) -> float:
        default = min(MAX_ROWS, max(MIN_SAMPLE_ROWS, SAMPLE_CELLS // max(column_count, 1)))
        return self.sample_size or default


class Chunk(NamedTuple):
    table: pa.Table
    row_ids: Array
    keys: Array | None = None


@dataclass(repr=False, eq=False)
class Reservoir:
    """The sample of some partitions. Merging is commutative and associative.

    While all rows fit the budget they are only buffered: nothing is hashed, counted or checked.
    """

    plan: SamplingPlan
    chunks: list[Chunk] = field(default_factory=list)
    counts: RowCounts = field(default_factory=RowCounts)
    cutoff: float = 1.0  # rows with a key at or above it are kept only for a rare stratum
    is_sampling: bool = False
    column_count: int = 0  # without ignored columns
    partition_types: list[tuple[int, ColumnTypes]] = field(default_factory=list)
    digests: dict[int, tuple[int, int]] = field(default_factory=dict)  # (row count, hash sum)
    violations: Counter[str] = field(default_factory=Counter)  # row counts by description
    value_ids: dict[Any, list[Array]] = field(default_factory=dict)  # of plan.unique_columns
    _rows_since_trim: int = 0
    _byte_count: int = 0

    def __post_init__(self) -> None:
        self.cutoff = min(self.cutoff, self.plan.max_key)
        self.is_sampling = self.is_sampling or self.plan.known_counts is not None

    @property
    def row_budget(self) -> float:
        return self.plan.get_row_budget(self.column_count)

    def add_partition(self, index: int, batches: Iterator[pa.Table]) -> None:
        row_id = index << ROW_INDEX_BITS
        for batch in batches:
            if (types := (index, get_batch_types(batch))) not in self.partition_types[-1:]:
                self.partition_types.append(types)
                labels = self.plan.request.select_labels(batch.column_names)
                self.column_count = max(self.column_count, len(labels))
            self.counts.row_count += len(batch)
            self._add_chunks([Chunk(batch, np.arange(row_id, row_id + len(batch)))])
            row_id += len(batch)
        self.trim_to_budget()

    def merge(self, other: Reservoir) -> None:
        self.counts.merge(other.counts)
        self.cutoff = min(self.cutoff, other.cutoff)
        self.column_count = max(self.column_count, other.column_count)
        self.partition_types += other.partition_types
        self.digests |= other.digests
        self.violations.update(other.violations)
        for name, ids in other.value_ids.items():
            self.value_ids.setdefault(name, []).extend(ids)
        self._add_chunks(other.chunks, other.is_sampling)

    def _add_chunks(self, chunks: list[Chunk], are_sampled: bool = False) -> None:
        start = len(self.chunks)
        self.chunks += chunks
        chunks.clear()  # drops the caller's references, so each chunk is freed once it is filtered
        if not self.is_sampling and (are_sampled or self.counts.row_count > self.row_budget):
            self.is_sampling, start = True, 0
        for index in range(start, len(self.chunks)):
            if self.is_sampling and (chunk := self.chunks[index]).keys is None:
                chunk = chunk._replace(keys=self._compute_keys(chunk))
                self.chunks[index] = self._filter_chunk(chunk, self._get_probabilities())
            self._rows_since_trim += len(self.chunks[index].row_ids)
            self._byte_count += self.chunks[index].table.get_total_buffer_size()
        check_shape(int(min(self.counts.row_count, self.row_budget)), self.column_count)
        if self._rows_since_trim > self.row_budget / 4:
            self.trim_to_budget()
        check_memory(self._byte_count / 2)  # a lower bound on what a run needs besides the sample

    def _compute_keys(self, chunk: Chunk) -> Array:
        """Check, count and hash every row of `chunk`. Unusable rows get an infinite key."""
        table, plan, row_count = chunk.table, self.plan, len(chunk.row_ids)
        if not row_count:
            return np.empty(0)
        self.violations.update(dict(plan.check(table) if plan.check else ()))
        for name in plan.unique_columns:
            self.value_ids.setdefault(name, []).append(get_value_ids(get_column(table, name)))
        if plan.group is None:
            hashes = hash_rows(get_columns(table), row_count, plan.seed)
        else:
            hashes = hash_column(get_column(table, plan.group), plan.seed)
        partition = int(chunk.row_ids[0]) >> ROW_INDEX_BITS
        if plan.partition_offsets is not None:
            indices = (chunk.row_ids - (partition << ROW_INDEX_BITS)).astype(np.uint64)
            indices += np.uint64(plan.partition_offsets[partition])
            hashes = mix_bits(hashes) + mix_bits(indices)
        keys = np.empty(row_count)
        fill_keys(keys, self.counts.hash_histogram, hashes, _get_usable_mask(table, plan))
        previous_count, hash_sum = self.digests.get(partition, (0, 0))
        self.digests[partition] = previous_count + row_count, (hash_sum + int(hashes.sum())) % 2**64
        if not plan.counts_are_complete:
            update_counts(self.counts, table, plan)
        return keys

    def get_known_counts(self) -> RowCounts:
        """Return the counts of this reservoir's rows together with the plan's."""
        known = self.plan.known_counts or RowCounts()
        return known if self.plan.counts_are_complete else RowCounts().merge(known, self.counts)

    def _get_probabilities(self, is_final: bool = False) -> InclusionProbabilities:
        """Return the inclusion probabilities; unless `is_final`, only those above the cutoff."""
        plan, counts, floor = self.plan, self.get_known_counts(), 0 if is_final else self.cutoff
        targets = {item.column for item in plan.stratifiers if item.by is not StratifyBy.PERIOD}
        quota, is_final = (
            self.row_budget / max(1, len(targets)),
            is_final or plan.counts_are_complete,
        )
        probabilities = {}
        for stratifier in plan.stratifiers:
            by_stratum = counts.get_inclusion_probabilities(stratifier, quota, is_final)
            probabilities[stratifier] = {k: p for k, p in by_stratum.items() if p > floor}
        return probabilities

    def _filter_chunk(self, chunk: Chunk, probabilities: InclusionProbabilities) -> Chunk:
        table, row_ids, keys = chunk
        if keys is None or keys.max(initial=0) < self.cutoff:
            return chunk
        rows = np.flatnonzero(keys < _get_key_thresholds(chunk, probabilities, self.cutoff))
        return (
            chunk if len(rows) == len(keys) else Chunk(table.take(rows), row_ids[rows], keys[rows])
        )

    def trim_to_budget(self) -> None:
        """Lower the cutoff until the sample fits the budget, and drop the rows above it."""
        self._rows_since_trim = 0
        if not self.is_sampling or not self.chunks:
            return
        keys = np.concatenate([chunk.keys for chunk in self.chunks])
        self.cutoff = min(self.cutoff, _get_kth_key(keys, self.row_budget))
        probabilities = self._get_probabilities()
        for index, chunk in enumerate(self.chunks):  # in place, to free one chunk at a time
            self.chunks[index] = self._filter_chunk(chunk, probabilities)
        self.chunks = [chunk for chunk in self.chunks if len(chunk.row_ids)] or self.chunks[:1]
        self._byte_count = sum(chunk.table.get_total_buffer_size() for chunk in self.chunks)

    def select_rows(self) -> tuple[Array, Array | None]:
        """After the last partition, return the sample's indices into `chunks`, and its weights."""
        self.trim_to_budget()
        keys = np.concatenate([chunk.keys for chunk in self.chunks])
        rare = self._get_probabilities(is_final=True)
        thresholds = np.concatenate([_get_key_thresholds(chunk, rare, 0) for chunk in self.chunks])
        other_keys = keys[keys >= thresholds]
        quota = max(self.row_budget - (len(keys) - len(other_keys)), self.row_budget // 10)
        thresholds = np.maximum(thresholds, min(self.cutoff, _get_kth_key(other_keys, quota)))
        probabilities = thresholds[rows := np.flatnonzero(keys < thresholds)]
        return rows, 1 / probabilities if len(rows) and np.ptp(probabilities) else None

    def collect_violations(self) -> list[Violation]:
        """Return the totals over all batches, with `unique` checked across batches."""
        row_counts = dict(self.violations)
        for name, parts in self.value_ids.items():
            ids = np.concatenate(parts)
            parts.clear()
            ids.sort()
            equals_next = np.concatenate([[False], ids[1:] == ids[:-1], [False]])
            if duplicate_count := int(np.count_nonzero(equals_next[1:] | equals_next[:-1])):
                row_counts[f"column {name!r} fails unique"] = duplicate_count
        return [Violation(*item) for item in sorted(row_counts.items())]


def get_column(table: pa.Table, name: Any) -> Any:
    """Return the column that the spec calls `name`, or nulls if the table's file predates it."""
    if isinstance(name, str) and (index := table.schema.get_field_index(name)) >= 0:
        return table.column(index)
    label = ColumnResolver(table.column_names).find_label(name)
    return pa.chunked_array([pa.nulls(len(table))]) if label is None else table[label]


def update_counts(counts: RowCounts, table: pa.Table, plan: SamplingPlan) -> None:
    is_usable = _get_usable_mask(table, plan)
    counts.labeled_row_count += (usable_count := int(np.count_nonzero(is_usable)))
    for stratifier in plan.stratifiers:
        column = get_column(table, stratifier.column)
        counts.add_column(
            stratifier, column.filter(is_usable) if usable_count < len(table) else column
        )


def _get_usable_mask(table: pa.Table, plan: SamplingPlan) -> Array:
    """Return which rows a run can use: those with every target, and no weight of zero."""
    mask = np.ones(len(table), bool)
    for name in plan.targets:
        column = get_column(table, name)
        if column.null_count or pa.types.is_floating(column.type):
            mask &= ~column.is_null(nan_is_null=True).to_numpy()
        if is_text_type(get_value_type(column.type)):
            labels = column.unique().cast(pa.large_string()).drop_null().to_pylist()
            missing = [k for k in labels if k.strip().lower() in plan.missing_labels]
            missing += [k for k in labels if k.strip() in map(str, plan.missing_values)]
            mask &= ~pc.is_in(column, pa.array(missing, pa.large_string())).to_numpy()
        elif plan.missing_values and column.type != pa.bool_():
            sentinels = pd.to_numeric(pd.Series(plan.missing_values), errors="coerce")
            mask &= ~np.isin(to_float_array(column), sentinels)  # type: ignore[arg-type]
    for name in plan.weights:
        mask &= to_float_array(get_column(table, name)) != 0
    return mask


def _get_kth_key(keys: Array, k: float) -> float:
    """Return the key that has `k` keys below it, or 1 if there are no more than `k`."""
    return float(np.partition(keys, int(k))[int(k)]) if k < len(keys) else 1.0


def _get_key_thresholds(chunk: Chunk, probabilities: InclusionProbabilities, floor: float) -> Array:
    """Return each row's highest inclusion probability over its strata, and at least `floor`."""
    thresholds = np.full(len(chunk.row_ids), floor, float)
    for stratifier, by_stratum in probabilities.items():
        if by_stratum and len(thresholds):
            ids = stratifier.get_stratum_ids(get_column(chunk.table, stratifier.column))
            strata = np.array(sorted(by_stratum), np.uint64)
            rows = np.flatnonzero(ids == strata[0] if len(strata) == 1 else np.isin(ids, strata))
            values = np.array([by_stratum[stratum_id] for stratum_id in strata.tolist()])
            thresholds[rows] = np.maximum(thresholds[rows], values[strata.searchsorted(ids[rows])])
    return thresholds

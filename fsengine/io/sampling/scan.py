"""The pass over a source: sample every partition, and assemble the kept rows into one table."""

import math
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fsengine.execution.threads import make_slices, parallel_map
from fsengine.io.limits import check_memory, check_shape, release_memory
from fsengine.io.sampling.reservoir import (
    ROW_INDEX_BITS,
    ContractCheck,
    Reservoir,
    SamplingPlan,
    get_column,
    update_counts,
)
from fsengine.io.sampling.stratification import RowCounts
from fsengine.io.sources import schemas
from fsengine.io.sources.stream import BATCH_CELLS, ColumnRequest, Partition, Stream
from fsengine.io.violations import Violation, raise_violations
from fsengine.kernels.arrays import Array

MIN_SAMPLED_GROUPS = 10  # two per fold; with fewer, sampling rows from all groups is better
RUN_MEMORY_FACTOR = 2  # a run needs at least this multiple of the sample's size


class ScanResult(NamedTuple):
    table: pa.Table
    rows_read: int
    absent_rows: dict[str, Array]  # by label, a mask of the rows whose file lacks the column
    absent_files: dict[str, list[bool]]  # likewise, of the stream's partitions
    # The rest are set only if the table is a sample.
    row_ids: Array | None = None
    weight: Array | None = None
    plan: SamplingPlan | None = None


class Scanner:
    """Reads partitions on this process's threads. The flow's subclass reads them in tasks."""

    def count_strata(self, stream: Stream, plan: SamplingPlan) -> RowCounts:
        """Count the strata in a preliminary pass that reads only their columns."""
        strata = (item.column for item in plan.stratifiers)
        request = ColumnRequest((*plan.targets, *plan.weights, *strata))
        total, lock = RowCounts(), threading.Lock()

        def count_partition(partition: Partition) -> None:
            counts = RowCounts()
            for batch in partition.iter_batches(request):
                counts.row_count += len(batch)
                update_counts(counts, batch, plan)
            with lock:
                total.merge(counts)

        parallel_map(count_partition, stream.partitions)
        return total

    def sample_partitions(self, stream: Stream, plan: SamplingPlan) -> Reservoir:
        return read_partitions(dict(enumerate(stream.partitions)), plan)


def read_partitions(partitions: dict[int, Any], plan: SamplingPlan) -> Reservoir:
    total, lock = Reservoir(plan), threading.Lock()

    def read_partition(index: int) -> None:
        with lock:
            reservoir = Reservoir(get_next_plan(total))
        reservoir.add_partition(index, partitions[index].iter_batches(plan.request))
        with lock:
            total.merge(reservoir)

    parallel_map(read_partition, list(partitions))
    total.trim_to_budget()
    return total


def get_next_plan(total: Reservoir) -> SamplingPlan:
    """Return a plan with which the next partition drops the rows that `total` already excludes."""
    if not total.is_sampling:
        return total.plan
    return replace(total.plan, max_key=total.cutoff, known_counts=total.get_known_counts())


def scan_stream(stream: Stream, plan: SamplingPlan, scanner: Scanner) -> ScanResult:
    """Read `stream` once, and again only if it has too few groups or many duplicate rows."""
    plan = _prepare_plan(stream, plan, scanner)
    while True:
        reservoir = scanner.sample_partitions(stream, _limit_max_key(plan))
        reservoir.chunks.sort(key=lambda chunk: chunk.row_ids[:1].tolist())
        reservoir.partition_types.sort(key=lambda entry: entry[0])
        file_types = ((stream.partitions[k].name, v) for k, v in reservoir.partition_types)
        types = schemas.unify_types(file_types, stream.columns or ())
        types = schemas.fill_null_types(types, reservoir.chunks[0].table)
        counts = reservoir.counts
        row_ids = np.concatenate([chunk.row_ids for chunk in reservoir.chunks])
        if not reservoir.is_sampling:
            absences = _find_absences(reservoir, types, row_ids)
            return ScanResult(_assemble_table(reservoir, types, None), counts.row_count, *absences)
        raise_violations(reservoir.collect_violations())
        rows, weight = reservoir.select_rows()
        keys = np.concatenate([chunk.keys for chunk in reservoir.chunks])[rows]
        if plan.missing_labels and _has_constant_text_target(reservoir):
            # A label such as "NA" is then the second class, and not a missing value.
            plan = replace(plan, missing_labels=(), known_counts=None, counts_are_complete=False)
        elif reservoir.cutoff >= 1:
            break
        elif plan.group is not None:
            if len(pd.unique(keys[keys < reservoir.cutoff])) >= MIN_SAMPLED_GROUPS:
                break
            plan = replace(plan, group=None)
        elif not plan.partition_offsets and counts.has_many_duplicates():
            plan = replace(plan, partition_offsets=_compute_offsets(stream, reservoir))
        else:
            break
        plan = replace(plan, check=None, unique_columns=())
        del reservoir  # frees it before the next pass
    order = np.argsort(row_ids := row_ids[rows])
    # Tests of an autocorrelated target need the source's order. Otherwise sort by key, which makes
    # the folds independent of the source's layout too.
    if reservoir.cutoff < 1 and not _is_autocorrelated(reservoir, rows[order]):
        order = order[np.argsort(keys[order], kind="stable")]
    absences = _find_absences(reservoir, types, row_ids[order])
    table = _assemble_table(reservoir, types, rows[order])
    weight = None if weight is None else weight[order]
    return ScanResult(table, counts.row_count, *absences, row_ids[order], weight, plan)


def _has_constant_text_target(reservoir: Reservoir) -> bool:
    for name in reservoir.plan.targets:
        parts = [get_column(chunk.table, name) for chunk in reservoir.chunks]
        texts = [k for k in parts if schemas.is_text_type(schemas.get_value_type(k.type))]
        if texts and len({label for k in texts for label in k.unique()[:2].to_pylist()}) < 2:
            return True
    return False


def _find_absences(
    reservoir: Reservoir, types: dict[str, Any], row_ids: Array
) -> tuple[dict[str, Array], dict[str, list[bool]]]:
    """Return masks of the rows and of the partitions that lack a column, for each such column."""
    labels: dict[int, set[str]] = {}
    for index, batch_types in reservoir.partition_types:
        labels.setdefault(index, set()).update(batch_types)
    incomplete = set(types) - set.intersection(*labels.values())
    partitions = {
        label: [label not in present for present in labels.values()]
        for label in reservoir.plan.request.select_labels(types)
        if label in incomplete
    }
    rows = {k: np.array(mask)[row_ids >> ROW_INDEX_BITS] for k, mask in partitions.items()}
    return rows, partitions


def _prepare_plan(stream: Stream, plan: SamplingPlan, scanner: Scanner) -> SamplingPlan:
    """Check the limits against columnar metadata, and count the strata if sampling is needed."""
    if not stream.schemas or stream.row_count is None:
        return plan
    types = (column_types := stream.get_column_types(plan.request)).values()
    budget = plan.get_row_budget(len(types))
    if plan.check:
        plan = replace(plan, check=partial(_check_padded, plan.check, column_types))
    if stream.window_filter is None:
        check_shape(row_count := int(min(stream.row_count, budget)), len(types))
        row_bits = sum(dtype.bit_width if pa.types.is_primitive(dtype) else 64 for dtype in types)
        check_memory(RUN_MEMORY_FACTOR * row_count * row_bits / 8)
    # The window may remove enough rows, which only the count shows.
    if (
        stream.row_count > budget
        and not stream.has_small_files
        and (counts := scanner.count_strata(stream, plan)).row_count > budget
    ):
        return replace(plan, sample_size=budget, known_counts=counts, counts_are_complete=True)
    return plan


def _check_padded(check: ContractCheck, types: dict[str, Any], batch: pa.Table) -> list[Violation]:
    """Check `batch` with nulls for the columns that only later files have."""
    for label in types.keys() - set(batch.column_names):
        batch = batch.append_column(label, pa.nulls(len(batch), types[label]))
    return check(batch)


def _limit_max_key(plan: SamplingPlan) -> SamplingPlan:
    """Bound the cutoff from the row count, as keys are uniform; the margin is 8 standard errors."""
    if plan.known_counts is None or plan.sample_size is None or plan.group is not None:
        return plan
    max_rows = plan.sample_size + 8 * math.sqrt(plan.sample_size) + 30
    return replace(plan, max_key=min(1, max_rows / max(plan.known_counts.labeled_row_count, 1)))


def _compute_offsets(stream: Stream, reservoir: Reservoir) -> dict[int, int]:
    """Number each file's rows consecutively, starting from a hash of the file's content."""
    starts, offsets = Counter[str](), {}
    for index, (_, hash_sum) in reservoir.digests.items():
        starts[stream.partitions[index].name] += hash_sum
    for index, (row_count, _) in sorted(reservoir.digests.items()):
        offsets[index] = starts[name := stream.partitions[index].name] % 2**63
        starts[name] += row_count
    return offsets


def _is_autocorrelated(reservoir: Reservoir, rows: Array) -> bool:
    """Return whether a target's lag-1 rank autocorrelation exceeds 4 standard errors."""
    if reservoir.plan.group is not None or len(rows) < 3:
        return False
    for name in reservoir.plan.targets:
        parts = [get_column(chunk.table, name).to_pandas() for chunk in reservoir.chunks]
        values = pd.concat([part for part in parts if len(part)]).iloc[rows]
        ranks = values.rank() if values.dtype.kind in "iufM" else pd.factorize(values)[0]
        centered = np.asarray(ranks, float) - np.mean(ranks)
        if abs(centered[1:] @ centered[:-1]) > 4 * (centered @ centered) / math.sqrt(len(rows)):
            return True
    return False


def _assemble_table(reservoir: Reservoir, types: dict[str, Any], rows: Array | None) -> pa.Table:
    """Concatenate column by column and free the inputs, so the table is never in memory twice."""
    metadata = schemas.get_pandas_metadata(reservoir.chunks[0].table.schema, types)
    chunks = [(len(chunk.row_ids), schemas.get_columns(chunk.table)) for chunk in reservoir.chunks]
    reservoir.chunks.clear()
    row_count = sum(size for size, _ in chunks) if rows is None else len(rows)
    labels = reservoir.plan.request.select_labels(types)

    def concat_column(label: str) -> Any:
        dtype = pa.large_string() if types[label] == pa.string() else types[label]  # as in pandas
        if pa.types.is_dictionary(dtype):  # together the files may exceed a narrow index type
            dtype = pa.dictionary(pa.int32(), dtype.value_type, dtype.ordered)
        parts = (chunk.pop(label) if label in chunk else pa.nulls(size) for size, chunk in chunks)
        arrays = (array for part in parts for array in schemas.cast_column(part, dtype).chunks)
        column = pa.chunked_array(list(arrays), dtype)
        column = column.unify_dictionaries().combine_chunks() if column.num_chunks > 1 else column
        return column if rows is None else column.take(rows)

    # All ignored columns share one array.
    placeholder = np.full(row_count if len(labels) < len(types) else 0, np.nan, np.float32)
    columns = dict.fromkeys(types, pa.array(placeholder))
    blocks = make_slices(len(labels), row_count, 2 * BATCH_CELLS)
    map_columns: Any = parallel_map if len(blocks) > 1 else map
    for block in blocks:
        columns |= zip(labels[block], map_columns(concat_column, labels[block]), strict=True)
        if len(blocks) > 1:
            release_memory()
    return pa.table(columns, metadata=metadata)

"""Scans a source's partitions as parallel tasks, with checkpoints that let a killed run resume."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xxhash

from fsengine.execution.threads import limit_threads
from fsengine.io.load import MAX_SMALL_FILE_BYTES
from fsengine.io.sampling.reservoir import Reservoir, SamplingPlan
from fsengine.io.sampling.scan import Scanner, get_next_plan, read_partitions
from fsengine.io.sampling.serialization import deserialize_reservoir, serialize_reservoir
from fsengine.io.sampling.stratification import RowCounts
from fsengine.io.sources.stream import SourceUnavailableError, Stream
from fsengine.io.storage import Directory
from fsengine.pipeline.run import get_worker_count
from fsengine.publishing.outputs import REVISION
from fsengine.spec import Spec
from fsengine.spec.sections import Runner
from fsengine_tasks.internals import Opaque
from fsengine_tasks.redaction import define_task
from fsengine_tasks.runners import iter_completed_tasks
from fsengine_tasks.storage import get_partitions_directory

BYTES_PER_TASK = 256_000_000  # about 1 s of reading, which makes the task overhead negligible
MIN_TASK_COUNT = 16  # unless there are fewer partitions
# These affect the sample.
_SCAN_FIELDS = ("data", "target", "task", "columns", "by", "expect", "seed")


@define_task("read-partition")
def _read_partitions(arguments: Opaque) -> Opaque:
    with limit_threads(1):
        reservoir = read_partitions(*arguments.content)
    # The caller has these already, so they are not serialized with the result.
    reservoir.plan = replace(reservoir.plan, check=None, known_counts=None)
    return Opaque(reservoir)


@dataclass(repr=False)
class TaskScanner(Scanner):
    """A failed task fails the scan; `ingest` then retries it from the partition checkpoints."""

    spec: Spec

    def count_strata(self, stream: Stream, plan: SamplingPlan) -> RowCounts:
        checkpoints = self._open_checkpoints(stream, plan)
        if reservoir := checkpoints.read_reservoir("survey", plan):
            return reservoir.counts
        counts = super().count_strata(stream, plan)
        checkpoints.write_reservoir("survey", Reservoir(plan, counts=counts))
        return counts

    def sample_partitions(self, stream: Stream, plan: SamplingPlan) -> Reservoir:
        partition_count = len(stream.partitions)
        if stream.version is None or partition_count < 2:
            return super().sample_partitions(stream, plan)
        task_count = min(partition_count, max(MIN_TASK_COUNT, stream.byte_count // BYTES_PER_TASK))
        checkpoints, merged, pending = self._open_checkpoints(stream, plan), Reservoir(plan), {}
        plan_key = _hash_values(plan.request, plan.sample_size, plan.group, plan.partition_offsets)
        for indices in np.array_split(np.arange(partition_count), task_count):
            name = f"{plan_key}-{indices[0]}"
            if reservoir := checkpoints.read_reservoir(name, plan):
                merged.merge(reservoir)
            else:
                pending[name] = {index: stream.partitions[index] for index in indices.tolist()}
        if pending:
            for name, reservoir in self._run_tasks(pending, merged, stream.byte_count):
                checkpoints.write_reservoir(name, reservoir)
                merged.merge(reservoir)
        merged.trim_to_budget()
        return merged

    def _run_tasks(
        self, partitions: dict[str, dict[int, Any]], merged: Reservoir, byte_count: int
    ) -> Iterator[tuple[str, Reservoir]]:
        """Submit a task only when a worker is free, so that its plan reflects earlier results."""
        settings, worker_count = self.spec.runner, get_worker_count(self.spec)
        if byte_count < MAX_SMALL_FILE_BYTES and not settings.address:
            settings = Runner()  # threads: starting processes would take longer than the read
        parameters = (
            (name, {"arguments": Opaque((group, get_next_plan(merged)))})
            for name, group in partitions.items()
        )
        completed = iter_completed_tasks(_read_partitions, parameters, settings, worker_count)
        with closing(completed):  # shuts the runner down after an error
            for name, future in completed:
                try:
                    reservoir = future.result().content
                except SourceUnavailableError:
                    if not settings.address:
                        raise
                    # The files may be on a local disk that remote workers cannot access.
                    reservoir = read_partitions(partitions[name], get_next_plan(merged))
                yield name, reservoir

    def _open_checkpoints(self, stream: Stream, plan: SamplingPlan) -> _Checkpoints:
        spec = self.spec
        # Rereading a small, unsampled source is faster than checkpointing it.
        is_sampled = (spec.data and spec.data.sample) or plan.known_counts
        is_expensive = stream.byte_count >= MAX_SMALL_FILE_BYTES or is_sampled
        # A pandera schema in `expect` has no stable hash for the key.
        if not (is_expensive and stream.version and isinstance(spec.expect, dict)):
            return _Checkpoints(None)
        fields = spec.anchored().plain()
        scan_fields = [fields.get(name) for name in _SCAN_FIELDS]
        key = _hash_values(REVISION, stream.version, plan.missing_labels, scan_fields)
        directory = get_partitions_directory(spec)
        for stale_key in set(directory.list_names()) - {key}:
            directory.remove_entry(stale_key)
        return _Checkpoints(directory / key)


@dataclass(frozen=True)
class _Checkpoints:
    directory: Directory | None  # None disables checkpointing

    def read_reservoir(self, name: str, plan: SamplingPlan) -> Reservoir | None:
        if self.directory:
            with suppress(FileNotFoundError, BadZipFile, ValueError, EOFError):
                return deserialize_reservoir(self.directory.read_bytes(f"{name}.npz"), plan)
        return None

    def write_reservoir(self, name: str, reservoir: Reservoir) -> None:
        if self.directory:
            self.directory.write_bytes(f"{name}.npz", serialize_reservoir(reservoir))


def delete_partition_checkpoints(spec: Spec) -> None:
    """They contain cell values, and are not needed once the selection is computed."""
    if spec.data and spec.data.path:
        get_partitions_directory(spec).remove_entry("")


def _hash_values(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=repr).encode())

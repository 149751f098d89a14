"""The tasks of a run with `by`. Prefect identifies a segment by its number, never by its value."""

import contextvars
import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fsengine.errors import DataError
from fsengine.io.storage import Directory
from fsengine.pipeline.run import Run, get_worker_count
from fsengine.pipeline.segments import Segment, SegmentedTable
from fsengine.result.selection import Selection
from fsengine.spec import Spec
from fsengine_tasks import events
from fsengine_tasks.internals import Opaque
from fsengine_tasks.partitions import TaskScanner
from fsengine_tasks.publishing import publish_or_announce_rejection
from fsengine_tasks.redaction import define_task
from fsengine_tasks.runners import iter_completed_tasks
from fsengine_tasks.storage import (
    get_job_directory,
    get_job_name,
    get_source_options,
    get_storage_options,
    open_scratch_directory,
)

logger = logging.getLogger("fsengine")

MAX_CONCURRENT_ANNOUNCEMENTS = 16  # each waits some seconds for the server to store its event


@define_task("split-segments", retry=True)
def split_segments(frame: Any, spec: Spec) -> SegmentedTable:
    options = get_source_options(spec) if frame is None else None
    output = get_job_directory(spec, get_job_name(spec))
    return SegmentedTable(frame, spec, output, options, TaskScanner(spec))


@define_task("select-segment", retry=True)
def _select_segment(number: int, arguments: Opaque) -> Opaque:
    """One task runs a whole segment: tasks submitted from a task would deadlock a bounded pool."""
    segment, job, is_private = arguments.content
    spec, dataset = segment.spec, segment.prepare_dataset()
    if spec.output:
        output = Directory(spec.output, get_storage_options(spec))
    else:
        output = open_scratch_directory(job.name, dataset.table)
    run = Run(dataset, output, private=is_private)
    with run.make_local_evaluator() as evaluator:
        selection = run.select_features(evaluator)
    return Opaque(publish_or_announce_rejection(run, selection, job))


def iter_segment_outcomes(table: SegmentedTable) -> Iterator[tuple[Any, Selection | Exception]]:
    """Run the segments as parallel tasks, and yield each value with its outcome when it ends."""
    spec, jobs = table.spec, _make_jobs(table)

    def iter_parameters() -> Iterator[tuple[Any, dict[str, Any]]]:
        for value, job in jobs.items():
            segment = _limit_workers(table.get_segment(value), table)
            arguments = Opaque((segment, job, spec.output is not None))
            yield value, {"number": job.segment_number, "arguments": arguments}

    task = _select_segment.with_options(task_run_name="segment-{number}")
    _announce_changes(table, jobs)  # those that a killed run did not deliver
    completed = iter_completed_tasks(task, iter_parameters(), spec.runner, get_worker_count(spec))
    for value, future in completed:
        try:
            outcome = future.result().content
        except Exception as error:
            outcome = error.with_traceback(None)  # the traceback would keep the rows in memory
        yield value, outcome
    _announce_changes(table, jobs)


def _make_jobs(table: SegmentedTable) -> dict[Any, events.Job]:
    name, parent_url = get_job_name(table.spec), table.output.url if table.output else None
    return {
        value: events.Job(f"{name}-segment-{number}", number, parent_url)
        for value, number in table.numbers.items()
    }


def _limit_workers(segment: Segment, table: SegmentedTable) -> Segment:
    """Share the threads in proportion to the rows. A worker process has one core."""
    runner, thread_count = segment.spec.runner, 1
    if runner.kind == "threads":
        row_fraction = len(segment.loaded.frame) / len(table.loaded.frame)
        thread_count = math.ceil(get_worker_count(segment.spec) * row_fraction)
    runner = runner.model_copy(update={"workers": thread_count})
    return replace(segment, spec=segment.spec.model_copy(update={"runner": runner}))


def _announce_changes(table: SegmentedTable, jobs: dict[Any, events.Job]) -> None:
    """This runs outside the segments' tasks, where waiting for the server would idle a worker."""

    def announce_change(value: Any) -> None:
        try:
            events.announce_change(table.outputs[value], jobs[value])
        except DataError, OSError:
            logger.warning("Could not announce segment %d; the next run does", table.numbers[value])

    with ThreadPoolExecutor(MAX_CONCURRENT_ANNOUNCEMENTS) as pool:
        futures = [
            pool.submit(contextvars.copy_context().run, announce_change, value)
            for value in table.outputs
        ]
    for future in futures:
        future.result()

"""The stages of a selection as tasks. Tables are passed in memory, never through the server."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from fsengine.api import parse_call, score_subsets
from fsengine.execution.threads import limit_threads
from fsengine.fitness import get_fitness
from fsengine.pipeline.run import Run, get_worker_count, prepare_dataset
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.loading import load_validated
from fsengine.result.selection import Selection
from fsengine_tasks.partitions import TaskScanner
from fsengine_tasks.redaction import define_task
from fsengine_tasks.storage import (
    get_job_directory,
    get_job_name,
    get_source_options,
    open_scratch_directory,
)


@define_task("ingest", retry=True)
def ingest(data: Any, target: Any = None, spec: Any = None, **fields: Any) -> Dataset:
    """Read and validate a table. Pass the result to `discretize`.

    Args:
        data: A frame or a path, as for `fsengine.select`.
        target: The column to explain.
        spec: A complete `Spec`, instead of `target` and `fields`; `data` is then a frame or None.
        **fields: The spec's fields.

    Raises:
        SpecError: The spec is malformed, or requests an unsupported combination.
        DataError: The table cannot be read, lacks a named column, or breaks `expect` or a limit.
    """
    frame = data
    if spec is None:
        frame, spec = parse_call(data, target, fields)
    spec.check_unsegmented("the task `ingest`")
    started = datetime.now(UTC)
    with limit_threads(get_worker_count(spec)):
        options = get_source_options(spec) if frame is None else None
        loaded = load_validated(frame, spec, options, TaskScanner(spec))
    return replace(prepare_dataset(loaded, spec), started=started)


@define_task("discretize", retry=True)
def discretize(table: Dataset) -> Run:
    """Bin the columns and open the checkpoints. The result is the `run` of the other tasks.

    Args:
        table: The result of `ingest`.

    Raises:
        SpecError: The search could not finish on a table of this width.
    """
    job_name = get_job_name(table.spec, table.labels)
    output = get_job_directory(table.spec, job_name) or open_scratch_directory(
        job_name, table.table
    )
    return Run(table, output, private=table.spec.output is not None)


@define_task("score")
def score(run: Run, subsets: Sequence[Sequence[Hashable]]) -> list[float]:
    """Return the fitness of each subset.

    Args:
        run: The result of `discretize`.
        subsets: Lists of column names.

    Raises:
        DataError: A column is not in the table, has a role or was set aside.
    """
    return score_subsets(run.dataset, get_fitness(run.problem), subsets)


@define_task("search")
def search(run: Run) -> list[Any]:
    """Run the search in one task, on local threads, and return the best subset's column names.

    Args:
        run: The result of `discretize`.
    """
    with run.make_local_evaluator() as evaluator:
        result = run.run_search(evaluator)
    return [run.dataset.table.labels[index] for index in result.columns]


@define_task("checkpoint")
def checkpoint(run: Run) -> int:
    """Write the unsaved results to the journal, and return their count.

    Args:
        run: The result of `discretize`.
    """
    return run.loop.journal.write_segment()


@define_task("confirm")
def confirm(run: Run) -> Selection:
    """Confirm the best subset and assign each column a verdict. Runs the search if necessary.

    Args:
        run: The result of `discretize`.
    """
    with run.make_local_evaluator() as evaluator:
        return run.select_features(evaluator)

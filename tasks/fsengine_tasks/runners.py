"""The Prefect task runner that `spec.runner` selects.

A flow's own runner is fixed before the spec is known, so tasks are submitted to this one directly.
"""

import queue
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from prefect.task_runners import ProcessPoolTaskRunner, ThreadPoolTaskRunner
lazy from prefect_dask import DaskTaskRunner

from fsengine.errors import SpecError
from fsengine.spec.sections import Runner


def make_task_runner(settings: Runner, worker_count: int) -> Any:
    if settings.kind == "threads":
        return ThreadPoolTaskRunner(max_workers=worker_count)
    if settings.kind == "processes":
        return ProcessPoolTaskRunner(max_workers=worker_count)
    try:
        runner_class = DaskTaskRunner  # resolves the lazy import
    except ImportError:
        raise SpecError("Bad spec: runner: dask needs fsengine's extra `dask`") from None
    if settings.address:
        return runner_class(address=settings.address)
    cluster = {"n_workers": worker_count, "threads_per_worker": 1, "host": "127.0.0.1"}
    return runner_class(cluster_kwargs=cluster | {"dashboard_address": "127.0.0.1:0"})


def get_max_in_flight(runner: Any, settings: Runner, worker_count: int) -> int:
    """Return the number of concurrent tasks: by default, one per thread of a remote cluster."""
    if settings.address and not settings.workers:
        return max(1, sum(runner.client.nthreads().values()))
    return worker_count


def iter_completed_tasks[K](
    task: Any, parameters: Iterator[tuple[K, dict[str, Any]]], settings: Runner, worker_count: int
) -> Generator[tuple[K, Any]]:
    """Run `task` on each key's parameters, and yield the key and the future when it ends.

    `parameters` is advanced only when a worker is free, so it can depend on earlier results.
    """
    completed: queue.SimpleQueue[tuple[K, Any]] = queue.SimpleQueue()
    with make_task_runner(settings, worker_count) as runner:
        max_in_flight, in_flight = get_max_in_flight(runner, settings, worker_count), 0
        while True:
            for key, values in islice(parameters, max_in_flight - in_flight):
                future = runner.submit(task, values)
                future.add_done_callback(lambda _, entry=(key, future): completed.put(entry))
                in_flight += 1
            if not in_flight:
                return
            yield completed.get()
            in_flight -= 1

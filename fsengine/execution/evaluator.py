"""Schedules the loop's pending items. Timing decides where they run, never what is proposed."""

import logging
import math
import queue
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Self

from fsengine.execution.loop import Loop, StopReason
from fsengine.execution.steps import Item, Plan, get_item_tag
from fsengine.execution.threads import limit_threads
from fsengine.spec.sections import Budget

logger = logging.getLogger("fsengine")

type Compute = Callable[[Sequence[Item]], list[Any]]
MAX_CHUNK_SECONDS = 2.0  # bounds the time between two opportunities to checkpoint


def compute_timed(compute: Compute, items: Sequence[Item], threads: int) -> tuple[list[Any], float]:
    """Return the results of `items` and the seconds that they took."""
    with limit_threads(threads):
        started = time.perf_counter()
        return compute(items), time.perf_counter() - started


class Evaluator:
    """Computes on local threads.

    The flow overrides `submit_chunk`, `compute_inline` and `save_checkpoint` with Prefect tasks.
    """

    min_dispatch_seconds = 0.004  # the smallest chunk that amortises the overhead of dispatch

    def __init__(
        self,
        compute: Compute,
        workers: int,
        on_progress: Callable[[Loop], object] = lambda _: None,
    ) -> None:
        self.compute, self.workers, self.on_progress = compute, workers, on_progress
        self.max_in_flight = workers
        self._pool = ThreadPoolExecutor(workers, "fsengine")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def run_plan[R](self, loop: Loop, plan: Plan[R], budget: Budget | None = None) -> R:
        """Run `plan` to completion and return its return value."""
        try:
            loop.start_plan(plan, budget)
            while loop.pending:
                if loop.is_past_deadline:
                    loop.stop_plan(StopReason.SECONDS)
                elif self._is_batch_cheap(loop):
                    self.compute_inline(loop)
                else:
                    self._dispatch_batch(loop)
                self._checkpoint_and_report(loop)
        except BaseException:
            # Bypass the override: no task may start while the run is shutting down.
            self._try_checkpoint(loop, Evaluator.save_checkpoint)
            raise
        self._try_checkpoint(loop, type(self).save_checkpoint)
        outcome: R = loop.outcome
        return outcome

    def submit_chunk(self, items: list[Item], threads: int) -> Any:
        """Return a future of `compute_timed`'s result."""
        return self._pool.submit(compute_timed, self.compute, items, threads)

    def save_checkpoint(self, loop: Loop) -> None:
        loop.journal.write_segment()

    def compute_inline(self, loop: Loop) -> None:
        """Compute consecutive cheap batches in this process, for one time slice."""
        deadline = min(time.monotonic() + MAX_CHUNK_SECONDS / 2, loop.deadline or math.inf)
        with limit_threads(1):
            while loop.pending and time.monotonic() < deadline and self._is_batch_cheap(loop):
                # A batch that is too cheap for a subclass's tasks may still be worth local threads.
                if _estimate_batch_seconds(loop) >= 2 * Evaluator.min_dispatch_seconds:
                    self._dispatch_batch(loop, local=True)
                    continue
                items, started = list(loop.pending), time.perf_counter()
                loop.record_results(items, self.compute(items), time.perf_counter() - started)

    def _is_batch_cheap(self, loop: Loop) -> bool:
        is_fast = _estimate_batch_seconds(loop) < 2 * self.min_dispatch_seconds
        return is_fast and len(loop.pending) <= _get_max_chunk_size(loop)

    def _dispatch_batch(self, loop: Loop, local: bool = False) -> None:
        """Submit the pending batch in chunks. With `local`, bypass a subclass's overrides."""
        backend = Evaluator if local else type(self)
        max_in_flight = self.workers if local else self.max_in_flight
        unsent, unsent_count = iter(list(loop.pending)), len(loop.pending)
        tag, threads = _get_batch_tag(loop), max(1, self.workers // unsent_count)
        completed: queue.SimpleQueue[tuple[list[Item], Any]] = queue.SimpleQueue()
        in_flight = 0
        while in_flight or (unsent_count and not loop.is_past_deadline):
            while unsent_count and in_flight < max_in_flight and not loop.is_past_deadline:
                size = _choose_chunk_size(
                    loop, tag, unsent_count, max_in_flight, backend.min_dispatch_seconds
                )
                chunk = list(islice(unsent, size))
                future = backend.submit_chunk(self, chunk, threads)
                future.add_done_callback(lambda _, entry=(chunk, future): completed.put(entry))
                unsent_count -= len(chunk)
                in_flight += 1
            try:
                chunk, future = completed.get(timeout=0.25)
            except queue.Empty:
                pass
            else:
                in_flight -= 1
                loop.record_results(chunk, *future.result())
            if not local:
                self._checkpoint_and_report(loop)

    def _checkpoint_and_report(self, loop: Loop) -> None:
        if loop.is_checkpoint_due:
            self._try_checkpoint(loop, type(self).save_checkpoint)
        self.on_progress(loop)

    def _try_checkpoint(self, loop: Loop, save: Callable[[Any, Loop], None]) -> None:
        if loop.journal.unsaved:
            try:
                save(self, loop)
            except OSError as error:  # the results stay in `unsaved` for the next checkpoint
                logger.warning("Could not save a checkpoint, and will try again: %s", error)
        loop.saved_at = time.monotonic()


def _get_batch_tag(loop: Loop) -> str:
    return get_item_tag(next(iter(loop.pending)))


def _estimate_batch_seconds(loop: Loop) -> float:
    return len(loop.pending) * loop.seconds_per_item.get(_get_batch_tag(loop), math.inf)


def _get_max_chunk_size(loop: Loop) -> int:
    """Under a deadline, extrapolate the latest timing to at most 16 times as many items."""
    return 16 * loop.timed_item_count if loop.deadline else sys.maxsize


def _choose_chunk_size(
    loop: Loop, tag: str, item_count: int, workers: int, min_seconds: float
) -> int:
    """Shrink chunks with the remaining `item_count`, so that the workers finish together."""
    if tag not in loop.seconds_per_item:
        return 1
    item_seconds = max(loop.seconds_per_item[tag], 1e-7)
    max_seconds = MAX_CHUNK_SECONDS
    if loop.deadline:
        max_seconds = min(max_seconds, max(loop.deadline - time.monotonic(), 0) / 2)
    seconds = min(max(item_count * item_seconds / (2 * workers), min_seconds), max_seconds)
    max_size = min(math.ceil(item_count / workers), _get_max_chunk_size(loop))
    return max(1, min(round(seconds / item_seconds), max_size))

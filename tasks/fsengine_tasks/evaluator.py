"""An evaluator that runs the loop's pending work as Prefect tasks, sized by measured cost."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from prefect.task_runners import TaskRunner

from fsengine.execution.evaluator import Evaluator, compute_timed
from fsengine.execution.loop import Loop
from fsengine.execution.steps import Item, get_item_tag
from fsengine.pipeline.methods import compute_batch
from fsengine.pipeline.run import Run
from fsengine.preprocessing.problem import Problem
from fsengine_tasks.internals import Opaque, quote_argument
from fsengine_tasks.redaction import define_task
from fsengine_tasks.runners import get_max_in_flight, make_task_runner
from fsengine_tasks.shared_table import ProblemReference, share_problem
from fsengine_tasks.steps import checkpoint


def _compute_chunk(work: Opaque, thread_count: int) -> Opaque:
    problem, items = work.content
    if isinstance(problem, ProblemReference):
        problem = problem.load()
    return Opaque(compute_timed(partial(compute_batch, problem), items, thread_count))


@cache
def _get_chunk_task(name: str) -> Any:
    return define_task(name, retry=True)(_compute_chunk)


@define_task("search-steps")
def _compute_inline(evaluator: Evaluator, loop: Loop) -> None:
    Evaluator.compute_inline(evaluator, loop)


class _UnwrappingFuture:
    """Adapts a Prefect future of an `Opaque` to a future of its content."""

    def __init__(self, future: Any) -> None:
        self.future = future
        self.add_done_callback = future.add_done_callback

    def result(self) -> Any:
        return self.future.result().content


class TaskEvaluator(Evaluator):
    """Runs one task per expensive candidate, and one per chunk of cheaper candidates.

    If a whole batch costs less than a task's overhead, one task computes many batches.
    """

    min_dispatch_seconds = 0.5

    def __init__(
        self,
        run: Run,
        runner: TaskRunner[Any],
        problem: Problem | ProblemReference,
        on_progress: Callable[[Loop], None],
    ) -> None:
        super().__init__(run.compute_batch, run.worker_count, on_progress)
        self.run, self.runner, self.problem = run, runner, problem
        self.max_in_flight = get_max_in_flight(runner, run.spec.runner, run.worker_count)

    def submit_chunk(self, items: list[Item], thread_count: int) -> Any:
        if isinstance(self.problem, ProblemReference):
            thread_count = 1  # a worker process has one core; its siblings may be using the others
        parameters = {"work": Opaque((self.problem, items)), "thread_count": thread_count}
        task = _get_chunk_task(get_item_tag(items[0]))
        return _UnwrappingFuture(self.runner.submit(task, parameters))

    def compute_inline(self, loop: Loop) -> None:
        _compute_inline(self, quote_argument(loop))

    def save_checkpoint(self, loop: Loop) -> None:
        checkpoint(self.run)


@contextmanager
def open_task_evaluator(run: Run, on_progress: Callable[[Loop], None]) -> Iterator[TaskEvaluator]:
    with ExitStack() as stack:
        problem: Problem | ProblemReference = run.problem
        if run.spec.runner.kind != "threads":
            assert run.store
            problem = stack.enter_context(share_problem(run.problem, run.store.directory))
        runner = stack.enter_context(make_task_runner(run.spec.runner, run.worker_count))
        yield stack.enter_context(TaskEvaluator(run, runner, problem, on_progress))

"""The interface of a search method, and the function that computes its batches."""

from collections.abc import Sequence
from typing import Any, Protocol

from fsengine.errors import SpecError
from fsengine.execution.loop import Loop
from fsengine.execution.steps import Plan, Step
from fsengine.fitness import get_fitness
from fsengine.pipeline.auto import AutoMethod
from fsengine.pipeline.search import NamedSearch, SearchResult
from fsengine.preprocessing.problem import Problem


class Method(Protocol):
    score_name: str
    has_reliable_length: bool  # whether `expected_evaluations` can predict the remaining time
    expected_evaluations: int  # used only to report progress

    def search(self, loop: Loop) -> Plan[SearchResult]:
        """If the budget is exhausted at any yield, return the best result so far."""


def make_method(problem: Problem) -> Method:
    """This also prepares the fitness, so an infeasible spec raises SpecError before any search."""
    size, forced_count = problem.spec.size, len(problem.forced)
    if size.max is not None and size.max < forced_count:
        raise SpecError(f"Bad spec: size.max is {size.max}, but {forced_count} columns are forced")
    if size.min > (usable_count := forced_count + problem.candidate_count):
        raise SpecError(
            f"Bad spec: size asks for {size.min} columns, but only {usable_count} can be used"
        )
    return AutoMethod(problem) if problem.spec.search.kind == "auto" else NamedSearch(problem)


def compute_batch(problem: Problem, batch: Sequence[Any]) -> list[Any]:
    """Run a batch of steps, or score a batch of subsets. A batch never mixes the two."""
    if isinstance(batch[0], Step):
        return [step.run(problem) for step in batch]
    return get_fitness(problem)([problem.get_columns(subset) for subset in batch])

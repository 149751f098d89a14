"""The search stage: from a Problem to a SearchResult, and the named searches."""

import math
import operator
import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from fsengine import searches
from fsengine.auto.path import SelectionPath
from fsengine.auto.steps import Score
from fsengine.execution.loop import BudgetExhausted, Loop
from fsengine.execution.steps import Plan, Step, Subset, run_step
from fsengine.fitness import MODEL_FITNESS_KINDS, get_fitness
from fsengine.inference.evidence import Evidence
from fsengine.pipeline.racing import apply_racing
from fsengine.preprocessing.discretize import choose_bin_count
from fsengine.preprocessing.problem import Problem
from fsengine.rankers import rank_columns
from fsengine.searches import SearchGenerator, Space
from fsengine.searches.sequential import GreedyBatch

# With more candidates than WIDE_TABLE_COLUMNS, `size.max` defaults to WIDE_TABLE_MAX_SIZE.
WIDE_TABLE_COLUMNS = 300
WIDE_TABLE_MAX_SIZE = 100


@dataclass(frozen=True)
class SearchResult:
    columns: tuple[int, ...]  # the best subset
    score: float | None
    screened: Subset | None  # the columns that passed the screen, if there was one
    evidence: Evidence | None = None  # if the method ran the screening tests
    path: SelectionPath | None = None  # if the method cross-validated a selection path
    all_columns: Score | None = None  # the score of all columns on the path's folds
    drifted: dict[int, str] = field(default_factory=dict)  # columns dropped for drift, and its kind


@dataclass(frozen=True)
class RankItems(Step[list[int]]):
    """The `top` items of `among`, by the screen's ranker if `screening`, else by the search's."""

    tag = "rank-columns"
    screening: bool
    among: Subset | None
    top: int

    def run(self, problem: Problem) -> list[int]:
        spec, items, table = problem.spec, problem.items, problem.table
        ranker = spec.screen.by if self.screening and spec.screen else spec.search.by  # type: ignore[union-attr]
        assert ranker
        columns = sorted(j for item in self.among or range(len(items)) for j in items[item])
        extra_count = sum(len(members) - 1 for members in items)  # a bundle takes several ranks
        table = table if len(columns) == table.column_count else table.select_columns(columns)
        order = rank_columns(table, ranker, spec, self.top + extra_count).order
        return list(dict.fromkeys(problem.item_indices[columns[j]] for j in order))[: self.top]


def screen_items(problem: Problem) -> Plan[Subset | None]:
    """The items that pass the spec's screen, or None if it removes nothing."""
    if problem.candidate_count == len(problem.items):
        return None
    return tuple(sorted((yield from run_step(RankItems(True, None, problem.candidate_count)))))


def get_best_subset(problem: Problem, loop: Loop) -> tuple[tuple[int, ...], float | None]:
    """The columns and score of the best subset of an allowed size, or else of any size."""
    if loop.best is None and not loop.history:
        return tuple(problem.forced), None
    best = loop.best if loop.best is not None else max(loop.history, key=loop.history.__getitem__)
    return tuple(problem.get_columns(best)), loop.history[best]


class NamedSearch:
    """The method that combines the spec's `search` with its `fitness`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings = problem, problem.spec.search
        self.fits_models = problem.spec.effective_fitness.kind in MODEL_FITNESS_KINDS
        space = self._make_space()
        searches.check_feasible(self.settings, space, self.fits_models)
        self.expected_evaluations = searches.estimate_evaluation_count(self.settings, space)
        # These stop at a size that depends on the scores, unless the spec fixes it.
        stops_early = self.settings.kind in ("forward", "floating", "best-first")
        self.has_reliable_length = not stops_early or len(problem.sizes) == 1
        self.score_name = get_fitness(problem).name

    def _make_space(self) -> Space:
        problem, spec = self.problem, self.problem.spec
        min_size, max_size = problem.sizes[0], problem.sizes[-1]
        is_wide = problem.candidate_count > WIDE_TABLE_COLUMNS
        if is_wide and spec.size.max is None and spec.search.kind != "exhaustive":
            max_size = max(min_size, WIDE_TABLE_MAX_SIZE)
        # The article's rule: the size at which each cell of the joint bins has about 100 rows.
        row_count = problem.table.training_table.row_count
        bin_count = spec.bins.count or choose_bin_count(row_count)
        typical_size = min(max(round(math.log(max(row_count / 100, 1), bin_count)), 2), 8)
        rng = random.Random(spec.seed)
        return Space(problem.candidate_count, min_size, max_size, typical_size, rng)

    def search(self, loop: Loop) -> Plan[SearchResult]:
        items = None
        with suppress(BudgetExhausted):
            items = yield from screen_items(self.problem)
            yield from self._propose_subsets(items)
        columns, score = get_best_subset(self.problem, loop)
        return SearchResult(columns, score, items and tuple(self.problem.get_columns(items)))

    def _propose_subsets(self, screened: Subset | None) -> Plan[None]:
        problem, space = self.problem, self._make_space()
        if not space.smallest:
            yield [()]
        if not space.largest:
            return
        if getattr(self.settings, "by", None):
            order = yield from run_step(RankItems(False, screened, space.largest))
            space.order = [screened.index(item) for item in order] if screened else order
        search = searches.start_search(self.settings, space)
        if screened or self.settings.kind == "custom":
            search = _remap_subsets(search, screened or range(space.count))
        # With `budget.evaluations`, each evaluation is better spent on a full score.
        may_race = self.fits_models and not problem.spec.budget.evaluations
        folds = getattr(get_fitness(problem), "folds", ())
        yield from apply_racing(search) if may_race and len(folds) > 2 else search


def _remap_subsets(search: SearchGenerator, items: Sequence[int]) -> SearchGenerator:
    """Map the indices that `search` proposes to `items`. A custom search's may be out of range."""

    def remap_subset(subset: Iterable[int]) -> Subset:
        indices = sorted(set(map(operator.index, subset)))
        if indices and not 0 <= indices[0] <= indices[-1] < len(items):
            raise ValueError(
                f"The search proposed {indices}, but columns run from 0 to {len(items) - 1}"
            )
        return tuple(items[index] for index in indices)

    with suppress(StopIteration):
        batch = next(search)
        while True:
            batch_type = GreedyBatch if isinstance(batch, GreedyBatch) else list
            batch = search.send((yield batch_type(map(remap_subset, batch))))

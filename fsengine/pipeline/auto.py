"""The default method: tests restrict the candidates, and a cross-validated path selects."""

from contextlib import suppress

from fsengine.auto.path import SelectionPath, compute_selection_path
from fsengine.auto.quantile_tests import add_quantile_evidence
from fsengine.auto.steps import ScoreColumns
from fsengine.auto.user_metric import get_reported_score
from fsengine.execution.loop import BudgetExhausted, Loop
from fsengine.execution.steps import Plan, Subset, run_step
from fsengine.fitness import get_fitness
from fsengine.inference.evidence import Evidence, run_screening_tests
from fsengine.inspection.contributions import MeasureContributions
from fsengine.pipeline.omissions import admit_keys, recover_shortfall
from fsengine.pipeline.search import SearchResult, get_best_subset, screen_items
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import MAX_PATH_ATTEMPTS


class AutoMethod:
    expected_evaluations, has_reliable_length = 35, False

    def __init__(self, problem: Problem) -> None:
        self.problem, self.fitness = problem, problem.spec.fitness and get_fitness(problem)
        has_own_score = self.fitness or problem.spec.has_user_metric
        self.score_name = get_fitness(problem).name if has_own_score else "held-out skill"

    def search(self, loop: Loop) -> Plan[SearchResult]:
        problem, drifted = self.problem, dict[int, str]()
        screened = evidence = None
        with suppress(BudgetExhausted):
            if items := (yield from screen_items(problem)):
                screened = tuple(problem.get_columns(items))
            evidence = yield from run_screening_tests(problem, screened)
            evidence = yield from add_quantile_evidence(problem, evidence)
            if evidence.complete:
                path = yield from self._compute_path(loop, evidence, screened, drifted)
                path, evidence = yield from admit_keys(problem, evidence, path, screened)
                if self.fitness:  # a named fitness chooses among the sizes up to the path's
                    points = [point for size, point in path.points.items() if size <= path.size]
                    yield [problem.get_subset(point.columns) for point in points]
                    columns, score = get_best_subset(problem, loop)
                    return SearchResult(columns, score, screened, evidence, drifted=drifted)
                all_columns = yield from run_step(ScoreColumns(None, evidence.terms))
                allowed = set(screened or range(problem.table.column_count)) - drifted.keys()
                path, evidence = yield from recover_shortfall(
                    problem,
                    evidence,
                    path,
                    allowed,
                    all_columns.apply_tolerance(problem.spec.tolerance),
                )
                columns, score = (
                    path.best.columns,
                    get_reported_score(problem, path.best.score.skill),
                )
                return SearchResult(columns, score, screened, evidence, path, all_columns, drifted)
        evidence = evidence or Evidence.make_untested(problem)
        columns = problem.expand_bundles(
            [*problem.forced, *(j for j in evidence.model_columns if j not in drifted)]
        )
        return SearchResult(columns, None, screened, evidence, drifted=drifted)

    def _compute_path(
        self, loop: Loop, evidence: Evidence, candidates: Subset | None, drifted: dict[int, str]
    ) -> Plan[SelectionPath]:
        """With a time column, add the columns that harm the latest period to `drifted`."""
        problem = self.problem
        pool = evidence.eligible if problem.spec.goal == "minimal" else evidence.proven

        def record_score(columns: Subset, skill: float) -> None:
            if not self.fitness:  # otherwise the history is the named fitness's memo
                loop.record_score(problem.get_subset(columns), get_reported_score(problem, skill))

        for _ in range(MAX_PATH_ATTEMPTS):
            path = yield from compute_selection_path(
                problem, evidence, pool, candidates, on_score=record_score
            )
            if problem.table.time is None or not pool:
                break
            # A drifted column can lower every score so far that the empty subset is the best.
            if not (columns := path.best.columns or path.points[max(path.points)].columns):
                break
            contributions = yield from run_step(MeasureContributions(columns, evidence.terms))
            harmful = {
                k: contribution.drift
                for j, contribution in contributions.items()
                if contribution.drift and j in problem.item_indices
                for k in problem.expand_bundles([j])
            }
            if not harmful:
                break
            drifted |= harmful
            remaining = candidates or range(problem.table.column_count)
            candidates = tuple(j for j in remaining if j not in drifted)
        return path

"""The selection path: the best subset of each size, its score, and the chosen size."""

from collections.abc import Callable, Iterable

from fsengine.auto.metric_path import MetricPathSearch
from fsengine.auto.path_search import PathPoint, PathSearch, SelectionPath
from fsengine.execution.steps import Plan, Subset
from fsengine.inference.evidence import Evidence
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import TOLERANCE

__all__ = ["PathPoint", "SelectionPath", "compute_selection_path"]

type ScoreCallback = Callable[[Subset, float], None]


def compute_selection_path(
    problem: Problem,
    evidence: Evidence,
    eligible: Iterable[int],
    among: Subset | None,
    tolerance_factor: float = 1,
    on_score: ScoreCallback = lambda columns, skill: None,
) -> Plan[SelectionPath]:
    """Select from the `eligible` columns that are `among` the given ones, if any are given. Where
    `size.min` asks for more, the columns with the next best evidence follow."""
    tolerance = TOLERANCE if problem.spec.tolerance is None else problem.spec.tolerance
    search_class = MetricPathSearch if problem.spec.has_user_metric else PathSearch
    path = yield from search_class(
        problem, evidence, set(eligible), among, tolerance * tolerance_factor
    ).run()
    for point in path.points.values():
        on_score(point.columns, point.score.skill)
    return path

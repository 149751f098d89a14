"""How often each column is selected when the rows change."""

from collections import Counter

from fsengine.auto.candidates import collect_candidates
from fsengine.auto.steps import RankResamples
from fsengine.auto.stepwise import Ranking
from fsengine.execution.steps import Plan, run_step
from fsengine.inference.evidence import Evidence
from fsengine.preprocessing.problem import Problem


def rank_resamples(problem: Problem, evidence: Evidence) -> Plan[list[Ranking]]:
    """The resampled rankings of all eligible columns, for a method that has made none."""
    candidates = collect_candidates(problem, evidence, set(evidence.eligible), None)[0]
    return (yield from run_step(RankResamples(candidates))) if candidates.items else []


def compute_frequencies(problem: Problem, resamples: list[Ranking], size: int) -> dict[int, float]:
    """For every column, the fraction of `resamples` whose best `size` items contain it."""
    subsets = [ranking.get_subset(size) for ranking in resamples] or [()]
    counts = Counter(j for subset in subsets for j in problem.get_columns(subset))
    return {j: counts[j] / len(subsets) for j in range(problem.table.column_count)}

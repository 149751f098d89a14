"""Racing: skip the remaining folds of candidates that cannot be the best of their batch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, stdev

from fsengine.execution.steps import Plan, Step, run_steps
from fsengine.fitness import get_fitness
from fsengine.fitness.base import WORST_SCORE
from fsengine.fitness.models import ModelFitness
from fsengine.preprocessing.problem import Problem
from fsengine.searches import SearchGenerator, Subset
from fsengine.searches.sequential import GreedyBatch

MIN_RACE_CANDIDATES = 15
INITIAL_CANDIDATE_COUNT = 5
ELIMINATION_Z_SCORE = 4


@dataclass(frozen=True)
class ScoreFirstFold(Step[float]):
    tag = "score-first-fold"
    subset: Subset

    def run(self, problem: Problem) -> float:
        fitness = get_fitness(problem)
        assert isinstance(fitness, ModelFitness)
        return float(fitness.score_first_fold(tuple(problem.get_columns(self.subset))))


def apply_racing(search: SearchGenerator) -> Plan[None]:
    """Relay the batches of `search`, racing those of which it uses only the best score."""
    with suppress(StopIteration):
        batch = next(search)
        while True:
            is_race = isinstance(batch, GreedyBatch) and len(batch) >= MIN_RACE_CANDIDATES
            batch = search.send((yield from _race_candidates(batch)) if is_race else (yield batch))


def _race_candidates(candidates: Sequence[Subset]) -> Plan[list[float]]:
    """Score all candidates on the first fold, and on all folds those that could be the best.

    The fully scored candidates estimate the difference between a full and a first-fold score. If
    the first-fold scores are closer together than its spread, nothing is eliminated.
    """
    first_scores = yield from run_steps([ScoreFirstFold(subset) for subset in candidates])
    order = sorted(range(len(candidates)), key=lambda k: -first_scores[k])
    scores: dict[int, float] = {}
    pending = order[:INITIAL_CANDIDATE_COUNT]
    while pending:
        scores.update(zip(pending, (yield [candidates[k] for k in pending]), strict=True))
        errors = [score - first_scores[k] for k, score in scores.items()]
        threshold = max(scores.values()) - fmean(errors) - ELIMINATION_Z_SCORE * stdev(errors)
        pending = [k for k in order if k not in scores and first_scores[k] >= threshold]
    return [scores.get(k, WORST_SCORE) for k in range(len(candidates))]

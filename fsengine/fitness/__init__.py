"""A fitness is built once per problem and scores subsets of its columns. Higher is better."""

from collections.abc import Callable

from fsengine.fitness import counting, custom, linear, models
from fsengine.fitness.base import Fitness
from fsengine.preprocessing.problem import Problem

FITNESSES: frozendict[str, Callable[..., Fitness]] = frozendict({
    "information": counting.Information,
    "chi-square": counting.ChiSquare,
    "r2": linear.HeldOutR2,
    "f-statistic": linear.FStatistic,
    "p-value": linear.MeanPValue,
    "bic": linear.Bic,
    "lightgbm": models.make_lightgbm_fitness,
    "estimator": models.EstimatorFitness,
    "custom": custom.CustomFitness,
})  # fmt: skip
MODEL_FITNESS_KINDS = ("lightgbm", "estimator")


def get_fitness(problem: Problem) -> Fitness:
    return problem.get_cached(_make_fitness)


def _make_fitness(problem: Problem) -> Fitness:
    settings = problem.spec.effective_fitness
    return FITNESSES[settings.kind](problem.table, settings, problem.spec)

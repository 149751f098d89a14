"""Tests for a metric that the mean does not optimize, on the gradient of the pinball loss.

A column may move a quantile and leave the mean, which the other tests look at, unchanged.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fsengine.execution.steps import Plan, Step, Subset, Terms, run_step
from fsengine.fitness import get_fitness
from fsengine.fitness.models import ScorerFitness
from fsengine.inference.evidence import ColumnEvidence, Evidence, EvidenceKind
from fsengine.inference.residual_model import ResidualModel
from fsengine.inference.residuals import standardize_residuals
from fsengine.inference.tester import ColumnTester
from fsengine.model_selection.scorers import UNKNOWN_LOSS_QUANTILES
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import QUANTILE_ALPHA_FRACTION


@dataclass(frozen=True)
class TestQuantiles(Step[list[float]]):
    """Each column's log p-value, against the quantiles of the residuals of `model_columns`."""

    __test__ = False
    tag = "test-quantiles"
    quantiles: tuple[float, ...]
    model_columns: Subset
    terms: Terms

    def run(self, problem: Problem) -> list[float]:
        model, levels = problem.get_cached(ResidualModel), np.array(self.quantiles)
        residuals = model.get_gradients(self.model_columns, self.terms)[0][:, 0]
        cuts = np.quantile(residuals, levels, weights=model.table.weight, method="inverted_cdf")
        gradients = levels[:, None] - (residuals <= cuts[:, None])
        standardized = standardize_residuals(model.table, gradients)
        tester = ColumnTester(model.binned, standardized, self.model_columns)
        return list(map(float, tester.test_columns(np.arange(problem.table.column_count))))


def add_quantile_evidence(problem: Problem, evidence: Evidence) -> Plan[Evidence]:
    """Divide alpha between `evidence` and Bonferroni tests of the metric's quantiles, if any."""
    if not evidence.complete or not (quantiles := _get_quantiles(problem)):
        return evidence
    step = TestQuantiles(quantiles, evidence.model_columns, evidence.model_terms)
    log_p, alpha = (yield from run_step(step)), problem.spec.confirm.alpha
    test_count = problem.table.column_count + problem.table.screened_out_count

    def merge_tests(test: ColumnEvidence, log_p: float) -> ColumnEvidence:
        q_value = min(test.q_value / (1 - QUANTILE_ALPHA_FRACTION), 1)
        adjusted_p = math.exp(log_p) * test_count / QUANTILE_ALPHA_FRACTION
        is_proven = test.proven and q_value <= alpha
        if is_proven or adjusted_p > alpha:
            return replace(test, q_value=min(q_value, adjusted_p), proven=is_proven)
        return replace(
            test, log_p=log_p, q_value=adjusted_p, proven=True, test_kind=EvidenceKind.CONDITIONAL
        )

    tests = list(map(merge_tests, evidence.columns, log_p, strict=True))
    eligible = tuple(j for j, test in enumerate(tests) if test.q_value <= alpha)
    ranking = tuple(sorted(evidence.ranking, key=lambda j: tests[j].q_value > alpha))
    return replace(evidence, columns=tests, eligible=eligible, ranking=ranking)


def _get_quantiles(problem: Problem) -> tuple[float, ...]:
    if problem.spec.has_user_metric:
        fitness = get_fitness(problem)
        assert isinstance(fitness, ScorerFitness)
        return fitness.scorer.quantiles
    is_custom = problem.spec.effective_fitness.kind == "custom"
    return UNKNOWN_LOSS_QUANTILES if is_custom and problem.table.task == "regression" else ()

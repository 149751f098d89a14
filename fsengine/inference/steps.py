"""The column tests as journaled steps that any worker can run."""

import math
from dataclasses import dataclass

import numpy as np

from fsengine.execution.steps import Step, Subset, Terms
from fsengine.inference.forward import (
    AcceptedFeature,
    ForwardStep,
    list_partner_sets,
)
from fsengine.inference.interactions import plan_scan, scan_sets
from fsengine.inference.multiple_testing import (
    FAMILY_ALPHA_FRACTION,
    compute_bonferroni_penalty,
    get_round_alpha_fraction,
)
from fsengine.inference.residual_model import ResidualModel
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import (
    MARGINAL_ALPHA_FRACTION,
    MAX_ROUNDS,
    MIN_RESIDUAL_VARIANCE,
    PRESCREEN_FACTOR,
)


@dataclass(frozen=True)
class RoundResult:
    log_p: list[float]  # of every column against this round's residuals
    penalty: float  # the Bonferroni penalty for `log_p`
    accepted: list[AcceptedFeature]
    coverage: list[str]
    effective_sample_size: float


@dataclass(frozen=True)
class TestColumns(Step[RoundResult]):
    """Round 0 runs the marginal tests, and later rounds the tests conditional on `model_columns`.

    The expensive interaction scans run only if the cheaper tests accept no new column.
    """

    __test__ = False
    tag = "test-columns"
    round_index: int
    model_columns: Subset
    terms: Terms
    proven: Subset  # in earlier rounds
    candidates: Subset | None  # the columns that may be accepted; None for all

    def run(self, problem: Problem) -> RoundResult:
        model, columns = problem.get_cached(ResidualModel), np.arange(problem.table.column_count)
        candidates = columns if self.candidates is None else np.array(self.candidates, int)
        alpha = problem.spec.confirm.alpha
        step = ForwardStep(model, self.model_columns, self.terms, candidates, alpha)
        log_p, sample_size = np.zeros(len(columns)), float(step.tester.effective_sample_size)
        if self.model_columns:
            variance = model.get_gradients(self.model_columns, self.terms)[0].var()
            if variance < MIN_RESIDUAL_VARIANCE * model.get_gradients((), ())[0].var():
                return RoundResult(log_p.tolist(), 0.0, [], [], sample_size)
        remaining = np.setdiff1d(columns, self.model_columns)
        for j in self.model_columns:
            step.tester.condition_on(j, remaining)
        log_p[remaining] = step.tester.test_columns(remaining)
        if self.round_index == 0:
            penalty = compute_bonferroni_penalty(model.hypothesis_count, MARGINAL_ALPHA_FRACTION)
            step.select_main_effects(log_p, penalty)
        else:
            fraction = get_round_alpha_fraction(self.round_index)
            penalty = compute_bonferroni_penalty(
                model.hypothesis_count, fraction * FAMILY_ALPHA_FRACTION
            )
            known = {*self.proven, *self.model_columns}
            step.select_main_effects(log_p, penalty)
            if known.issuperset(step.model_columns):
                step.select_stratified_effects(fraction)
            if known.issuperset(step.model_columns):
                step.select_pure_interactions(log_p, fraction)
        return RoundResult(log_p.tolist(), penalty, step.accepted, step.coverage, sample_size)


@dataclass(frozen=True)
class TestProxies(Step[list[AcceptedFeature]]):
    """Find columns that explain the target within the strata of `proven` columns.

    The tests use the null model's residuals, since a fitted model masks proxies of its columns.
    """

    __test__ = False
    tag = "test-proxies"
    proven: Subset
    terms: Terms

    def run(self, problem: Problem) -> list[AcceptedFeature]:
        model, log_alpha = problem.get_cached(ResidualModel), math.log(problem.spec.confirm.alpha)
        tester, table = model.make_tester((), ()), model.table
        # Each partner set costs a pass over the table, so a large table gets fewer.
        cell_count = max(table.column_count, 1) * table.row_count * model.loss.output_count
        partner_sets = list_partner_sets(self.proven, self.terms)[: max(2, int(1e9 / cell_count))]
        unspent = (1 - MARGINAL_ALPHA_FRACTION) / (MAX_ROUNDS + 1)  # the alpha fraction left over
        penalty = compute_bonferroni_penalty(model.hypothesis_count * len(partner_sets), unspent)
        accepted: dict[int, AcceptedFeature] = {}
        for partners in partner_sets:
            remaining = np.setdiff1d(np.arange(table.column_count), [*accepted, *self.proven])
            coarse_log_p = tester.test_columns(remaining, partners)
            for j in remaining[coarse_log_p < PRESCREEN_FACTOR * (log_alpha - penalty)].tolist():
                if (log_p := tester.test_column(j, partners)) + penalty < log_alpha:
                    accepted[j] = AcceptedFeature(j, partners, log_p, log_p + penalty)
        return list(accepted.values())


@dataclass(frozen=True)
class TestPairs(Step[list[Subset]]):
    """Find the pairs among `columns` with a significant interaction."""

    __test__ = False
    tag = "test-pairs"
    columns: Subset
    terms: Terms

    def run(self, problem: Problem) -> list[Subset]:
        model, columns = problem.get_cached(ResidualModel), np.array(self.columns)
        step = ForwardStep(model, self.columns, self.terms, columns, problem.spec.confirm.alpha)
        residuals = step.tester.residuals.values
        if plan := plan_scan(model.binned, columns, 2, len(residuals), budget_factor=0.2):
            for pair in scan_sets(model.binned, residuals, plan, model.seed):
                step.test_set(pair, alpha_fraction=1.0)
        return [feature.term for feature in step.accepted]

"""The rounds of tests, and the multiple-testing decisions on which columns may be selected.

1. Test each column marginally.
2. Fit the additive model to the accepted columns, and test the others against its residuals. If no
   new column is significant, test within strata, and then for pure interactions. Repeat.
3. A column is proven if any test passes the Bonferroni threshold for its fraction of alpha. It is
   eligible if it is proven, or passes Benjamini-Hochberg in the first round or the last.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import numpy as np

from fsengine.execution.loop import BudgetExhausted
from fsengine.execution.steps import Plan, Subset, Terms, run_step
from fsengine.inference.forward import AcceptedFeature
from fsengine.inference.multiple_testing import compute_min_detectable_effect, compute_q_values
from fsengine.inference.steps import RoundResult, TestColumns, TestProxies
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import MARGINAL_ALPHA_FRACTION, MAX_ROUNDS


class EvidenceKind(StrEnum):
    """The kind of test that a column's p-value comes from."""

    MARGINAL = "alone"
    CONDITIONAL = "given"  # against a model's residuals
    INTERACTION = "together"  # jointly with partner columns


@dataclass(frozen=True)
class ColumnEvidence:
    log_p: float  # of the marginal test, unless only a later test is significant
    q_value: float
    proven: bool
    test_kind: EvidenceKind
    partners: Subset


@dataclass(frozen=True)
class Evidence:
    columns: list[ColumnEvidence]  # empty if the budget ran out before the first round
    eligible: Subset
    model_columns: Subset  # of the last round's model
    model_terms: Terms  # its interactions
    terms: Terms  # those of `model_terms` without which some column is not significant
    ranking: Subset  # all columns, by the smaller p-value of the first and last rounds
    coverage: list[str]
    min_detectable_effect: float | None
    complete: bool

    @classmethod
    def make_untested(cls, problem: Problem) -> Self:
        return cls([], (), (), (), (), tuple(range(problem.table.column_count)), [], None, False)

    @property
    def proven(self) -> Subset:
        return tuple(j for j in self.eligible if self.columns[j].proven)


def run_screening_tests(
    problem: Problem, candidates: Subset | None, rounds: int = MAX_ROUNDS
) -> Plan[Evidence]:
    """Run the marginal tests and up to `rounds` conditional rounds.

    Only `candidates` may enter the model, but every correction counts all columns of the table. The
    error control therefore holds whichever search or screen chose the candidates.
    """
    alpha, proven, complete = problem.spec.confirm.alpha, set[int](), False
    results: list[RoundResult] = []
    interacting: list[AcceptedFeature] = []  # significant only jointly with partners
    proxies: list[AcceptedFeature] = []
    model_columns: Subset = ()
    terms: Terms = ()
    with suppress(BudgetExhausted):
        for index in range(rounds + 1):
            step = TestColumns(index, model_columns, terms, tuple(sorted(proven)), candidates)
            results.append(result := (yield from run_step(step)))
            accepted = [feature.column for feature in result.accepted]
            converged = index > 0 and proven.issuperset(accepted)
            significant = np.add(result.log_p, result.penalty) < math.log(alpha)
            proven.update(np.flatnonzero(significant).tolist())
            with_partners = [feature for feature in result.accepted if feature.partners]
            interacting += [feature for feature in with_partners if feature.column not in proven]
            proven.update(accepted)
            model_columns = tuple(dict.fromkeys([*model_columns, *problem.forced, *accepted]))
            terms = tuple(dict.fromkeys([*terms, *(feature.term for feature in with_partners)]))
            if converged:
                break
        if problem.spec.goal == "all-relevant" and proven:
            ranked = sorted(proven, key=results[0].log_p.__getitem__)
            partners = tuple(dict.fromkeys([*model_columns, *ranked]))
            proxies = yield from run_step(TestProxies(partners, terms))
        complete = True
    if not results:
        return Evidence.make_untested(problem)

    test_count = problem.table.column_count + problem.table.screened_out_count
    columns = _combine_rounds(results, interacting + proxies, step.model_columns, test_count, alpha)
    min_log_p = np.minimum(results[0].log_p, results[-1].log_p)
    return Evidence(
        columns,
        tuple(j for j, column in enumerate(columns) if column.q_value <= alpha),
        model_columns,
        terms,
        tuple(dict.fromkeys(feature.term for feature in interacting)),
        tuple(np.argsort(min_log_p, kind="stable").tolist()),
        results[-1].coverage,
        compute_min_detectable_effect(results[0].effective_sample_size, test_count, alpha),
        complete,
    )


def _combine_rounds(
    results: Sequence[RoundResult],
    interacting: list[AcceptedFeature],
    model_columns: Subset,
    test_count: int,
    alpha: float,
) -> list[ColumnEvidence]:
    log_p = np.array([result.log_p for result in results])  # rounds × columns
    bonferroni_p = np.exp(np.minimum(log_p + [[result.penalty] for result in results], 0))
    min_p, best_round = bonferroni_p.min(axis=0), bonferroni_p.argmin(axis=0)
    # For Benjamini-Hochberg, the last round's model columns count among that round's discoveries.
    last_log_p = np.where(np.isin(np.arange(log_p.shape[1]), model_columns), -np.inf, log_p[-1])
    marginal_q, conditional_q = (
        np.minimum(compute_q_values(values, test_count) / MARGINAL_ALPHA_FRACTION, 1)
        for values in (log_p[0], last_log_p)
    )
    conditional_q[list(model_columns)] = 1
    q_values = np.minimum.reduce([marginal_q, conditional_q, min_p])
    first_interaction = {feature.column: feature for feature in reversed(interacting)}

    def summarize_column(j: int) -> ColumnEvidence:
        q, proven = float(q_values[j]), bool(min_p[j] < alpha)
        if feature := first_interaction.get(j):
            q, kind = min(q, math.exp(feature.adjusted_log_p)), EvidenceKind.INTERACTION
            return ColumnEvidence(feature.log_p, q, True, kind, feature.partners)
        kind, index = EvidenceKind.MARGINAL, 0
        if q <= alpha < marginal_q[j]:
            kind, index = EvidenceKind.CONDITIONAL, best_round[j] if proven else -1
        return ColumnEvidence(float(log_p[index, j]), q, proven, kind, ())

    return [summarize_column(j) for j in range(len(q_values))]

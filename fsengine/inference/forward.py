"""One round of forward selection: accept the columns and sets that explain the current residuals.

A test rejects if its log p-value plus its family's Bonferroni `penalty` is below log(alpha).
`alpha_fraction` is the round's fraction of alpha.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fsengine.execution.steps import Subset, Terms
from fsengine.inference import interactions
from fsengine.inference.multiple_testing import (
    FAMILY_ALPHA_FRACTION,
    compute_bonferroni_penalty,
    get_order_alpha_fraction,
)
from fsengine.inference.residual_model import ResidualModel
from fsengine.kernels.arrays import Array
from fsengine.spec.defaults import (
    FINAL_SCAN_BUDGET_FACTOR,
    MAX_CONDITIONING_COUNT,
    MAX_SCAN_CANDIDATES,
    PRESCREEN_FACTOR,
    SCAN_BUDGET_FRACTIONS,
    SCAN_OPERATION_BUDGET,
)


@dataclass(frozen=True)
class AcceptedFeature:
    column: int
    partners: Subset
    log_p: float
    adjusted_log_p: float  # with the Bonferroni penalty

    @property
    def term(self) -> Subset:
        return tuple(sorted((self.column, *self.partners)))


def list_partner_sets(columns: Sequence[int], terms: Terms) -> list[Subset]:
    """Return the sets that another column may interact with, the most likely first."""
    singles = [(j,) for j in columns[: MAX_CONDITIONING_COUNT // 2]]
    larger = {*(term for term in terms if len(term) < 5), *combinations(sorted(columns[:4]), 2)}
    return [*singles, *sorted(larger)][:MAX_CONDITIONING_COUNT]


class ForwardStep:
    """Extends the model of `columns` and `terms` with some of `candidates`."""

    def __init__(
        self, model: ResidualModel, columns: Subset, terms: Terms, candidates: Array, alpha: float
    ) -> None:
        self._model, self._terms, self._candidates = model, terms, candidates
        self._log_alpha = math.log(alpha)
        self.tester = model.make_tester(columns, terms)
        self.model_columns = list(columns)
        self.accepted: list[AcceptedFeature] = []
        self.coverage: list[str] = []

    @property
    def _remaining(self) -> Array:
        return self._candidates[~np.isin(self._candidates, self.model_columns)]

    def _accept_column(self, j: int, partners: Sequence[int], log_p: float, penalty: float) -> None:
        self.accepted.append(AcceptedFeature(j, tuple(map(int, partners)), log_p, log_p + penalty))
        if j not in self.model_columns:
            self.model_columns.append(j)
            basis = self._model.basis
            self.tester.regress_out(basis.expand_column(j, basis.get_knot_count(1)))

    def select_main_effects(self, log_p: Array, penalty: float) -> None:
        """Accept the most significant column, condition on it, and retest only the columns that
        were significant (early dropping, as in FBED)."""
        columns = self._remaining
        current_log_p = log_p[columns]
        max_model_size = max(3, self._model.table.row_count // 20)
        for _ in range(min(MAX_CONDITIONING_COUNT, max_model_size - len(self.model_columns))):
            order = np.argsort(current_log_p, kind="stable")
            columns = columns[order[current_log_p[order] + penalty < self._log_alpha]]
            if not len(columns):
                return
            j, columns = int(columns[0]), columns[1:]
            self._accept_column(j, (), float(log_p[j]), penalty)
            self.tester.condition_on(j, columns)
            current_log_p = self.tester.test_columns(columns)

    def select_stratified_effects(self, alpha_fraction: float) -> None:
        """Test each remaining column within the strata of model columns."""
        columns, model, tester = self._remaining, self._model, self.tester
        # Each partner set costs a pass over the table, at about 500 operations per cell.
        cell_count = max(len(columns), 1) * (model.table.row_count + 300)
        cell_count *= min(model.loss.output_count, 8) * (8 if tester.residuals.structure else 1)
        max_sets = int(SCAN_OPERATION_BUDGET / 500 / cell_count)
        partner_sets = list_partner_sets(self.model_columns, self._terms)[:max_sets]
        penalty = compute_bonferroni_penalty(
            model.hypothesis_count * len(partner_sets), alpha_fraction * FAMILY_ALPHA_FRACTION
        )
        hits = []
        for partners in partner_sets:
            coarse_log_p = tester.test_columns(columns, partners)
            indices = np.flatnonzero(coarse_log_p < PRESCREEN_FACTOR * (self._log_alpha - penalty))
            hits += [(coarse_log_p[k], int(columns[k]), partners) for k in indices]
        for _, j, partners in sorted(hits)[:MAX_SCAN_CANDIDATES]:
            if j in self.model_columns:
                continue
            if (log_p := tester.test_column(j, partners)) + penalty < self._log_alpha:
                self._accept_column(j, partners, log_p, penalty)
                tester.regress_out_cells([j, *partners])

    def select_pure_interactions(self, log_p: Array, alpha_fraction: float) -> None:
        """Scan for sets with no lower-order effect, by increasing order, until one is accepted."""
        binned, residuals, seed = self._model.binned, self.tester.residuals.values, self._model.seed
        ranked = self._remaining[np.argsort(log_p[self._remaining], kind="stable")]
        columns = np.r_[self.model_columns, ranked].astype(int)
        initial_size = len(self.model_columns)
        # A large table takes long anyway, so its scan gets a larger budget.
        factor = np.clip(1000 * binned.row_count * len(columns) / SCAN_OPERATION_BUDGET, 1, 10)
        factor = factor if self.model_columns else FINAL_SCAN_BUDGET_FACTOR
        self._select_differences(columns, alpha_fraction)
        for order in SCAN_BUDGET_FRACTIONS:
            if len(self.model_columns) > initial_size:
                return
            plan = interactions.plan_scan(binned, columns, order, len(residuals), factor)
            if plan is None:
                break
            self.coverage.append(plan.describe_coverage(len(columns), binned.row_count))
            for members in interactions.scan_sets(binned, residuals, plan, seed):
                self.test_set(members, alpha_fraction)
        if not self.model_columns and len(columns) > len(self.coverage) + 1:
            superset = interactions.anneal_set(binned, residuals, columns, seed)
            self._prune_set(list(superset), alpha_fraction)

    def test_set(self, members: Sequence[int], alpha_fraction: float) -> None:
        """Accept `members` if each new one is significant conditional on all the others."""
        penalty = compute_bonferroni_penalty(
            math.comb(self._model.hypothesis_count, len(members)),
            alpha_fraction * get_order_alpha_fraction(len(members)),
        )
        results = []
        for j in [j for j in members if j not in self.model_columns] or members[:1]:
            partners = [k for k in members if k != j]
            if (log_p := self.tester.test_column(j, partners)) + penalty >= self._log_alpha:
                return
            results.append((j, partners, log_p))
        for j, partners, log_p in results:
            self._accept_column(j, partners, log_p, penalty)
        self.tester.regress_out_cells(members)

    def _prune_set(self, members: list[int], alpha_fraction: float) -> None:
        """Eliminate the least significant member until `test_set` accepts the rest."""
        while len(members) > 2:
            self.test_set(members, alpha_fraction)
            if self.accepted:
                return
            log_p = [self.tester.test_column(j, [k for k in members if k != j]) for j in members]
            if min(log_p) > self._log_alpha:  # a superset of an interaction would be significant
                return
            del members[int(np.argmax(log_p))]

    def _select_differences(self, columns: Array, alpha_fraction: float) -> None:
        """Test the differences of highly correlated columns, such as a price and a cost."""
        pairs = interactions.find_correlated_pairs(self._model.table, columns, self._model.seed)
        penalty = compute_bonferroni_penalty(len(pairs), alpha_fraction * FAMILY_ALPHA_FRACTION)
        pairs = [pair for pair in pairs if set(pair).isdisjoint(self.model_columns)]
        values = {j: self._model.basis.standardize_column(j) for pair in pairs for j in pair}

        def compute_difference(j: int, k: int) -> Array:
            a, b = values[j], values[k]
            return np.asarray(a - b * (a @ b) / (b @ b))

        residuals, hits = self.tester.residuals.values, []
        for j, k in pairs:
            difference = compute_difference(j, k)
            if (norm := np.linalg.norm(difference)) > 1e-4 * np.linalg.norm(values[j]):
                hits.append((np.linalg.norm(residuals @ difference) / norm, j, k))
        for _, j, k in sorted(hits, reverse=True)[:MAX_SCAN_CANDIDATES]:
            difference = compute_difference(j, k)
            if (log_p := self.tester.test_trend(difference)) + penalty < self._log_alpha:
                self._accept_column(j, [k], log_p, penalty)
                self._accept_column(k, [j], log_p, penalty)
                self.tester.regress_out(difference[None] / difference.std())

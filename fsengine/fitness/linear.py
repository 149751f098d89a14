"""Least-squares fitnesses, computed from Gram matrices. Class targets are one-hot encoded."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp

from fsengine.execution.threads import make_slices, parallel_map
from fsengine.fitness.base import WORST_SCORE, ColumnIndices
from fsengine.kernels import gram as kernels
from fsengine.kernels.arrays import Array
from fsengine.kernels.p_values import compute_f_log_p
from fsengine.model_selection.user_folds import make_fitness_folds
from fsengine.preprocessing.design import (
    compute_sparse_gram,
    encode_column,
    is_sparse_faster,
    standardize_terms,
)
from fsengine.preprocessing.table import Table
from fsengine.spec import Spec, methods

MAX_SHARED_TERMS = 1200  # above this, a Gram matrix per subset is cheaper than a shared one
MAX_TERMS = 1500


class GramMatrices:
    """The Gram matrices of [1, terms, responses] on each of several sets of rows."""

    def __init__(self, table: Table, row_sets: list[Array], interactions: bool) -> None:
        self.row_sets, self.interactions = row_sets, interactions
        self.weight = table.weight
        self.blocks = parallel_map(lambda j: encode_column(table, j), range(table.column_count))
        self.target = standardize_terms(np.ascontiguousarray(table.get_response_matrix().T))
        self.response_count = len(self.target.terms)
        self.widths = [len(block.mean) for block in self.blocks]  # term counts
        self.shared: Array | None = None
        if self.count_terms(all_columns := range(table.column_count)) <= MAX_SHARED_TERMS:
            effects = self.list_effects(all_columns)
            sizes = (math.prod(self.widths[j] for j in effect) for effect in effects)
            spans = (range(*span) for span in pairwise(accumulate(sizes, initial=1)))
            self.spans = dict(zip(effects, spans, strict=True))
            self.shared = self._compute_grams(effects)

    def count_terms(self, columns: ColumnIndices) -> int:
        total = sum(self.widths[j] for j in columns)
        if not self.interactions:
            return total
        return total + (total**2 - sum(self.widths[j] ** 2 for j in columns)) // 2

    def list_effects(self, columns: ColumnIndices) -> list[tuple[int, ...]]:
        pairs = combinations(columns, 2) if self.interactions else ()
        return [*((j,) for j in columns), *pairs]

    def get_subset_grams(self, columns: ColumnIndices) -> tuple[Array, Array]:
        """The Gram matrices, and the indices in them of the intercept and the subset's terms."""
        effects = self.list_effects(columns)
        if self.shared is not None:
            return self.shared, np.array([0, *(t for e in effects for t in self.spans[e])])
        grams = self._compute_grams(effects)
        return grams, np.arange(grams.shape[1] - self.response_count)

    def _compute_grams(self, effects: list[tuple[int, ...]]) -> Array:
        columns = [effect[0] for effect in effects if len(effect) == 1]
        pairs = [effect for effect in effects if len(effect) == 2]
        blocks = [*(self.blocks[j] for j in columns), self.target]
        if not pairs and is_sparse_faster(blocks[:-1]):
            return np.array([compute_sparse_gram(blocks, r, self.weight) for r in self.row_sets])
        size = 1 + self.count_terms(columns) + self.response_count
        grams = np.zeros((len(self.row_sets), size, size))
        for chunk in make_slices(self.target.terms.shape[1], size, 4_000_000):
            length = chunk.stop - chunk.start
            mains = {j: self.blocks[j].terms[:, chunk] for j in columns}
            products = [(mains[a][:, None] * mains[b]).reshape(-1, length) for a, b in pairs]
            intercept, target = np.ones((1, length)), self.target.terms[:, chunk]
            terms = np.concatenate([intercept, *(mains[j] for j in columns), *products, target])
            if self.weight is not None:
                terms *= np.sqrt(self.weight[chunk])
            for gram, rows in zip(grams, self.row_sets, strict=True):
                start, stop = np.searchsorted(rows, (chunk.start, chunk.stop))
                is_complete = stop - start == length
                selected = terms if is_complete else terms.take(rows[start:stop] - chunk.start, 1)
                gram += selected @ selected.T
        return grams


class LinearFitness(ABC):
    grams: GramMatrices

    def __call__(self, subsets: Sequence[ColumnIndices]) -> list[float]:
        return [
            self.score_subset(s) if self.grams.count_terms(s) <= MAX_TERMS else WORST_SCORE
            for s in subsets
        ]

    @abstractmethod
    def score_subset(self, subset: ColumnIndices) -> float: ...


class HeldOutR2(LinearFitness):
    name = "held-out R²"

    def __init__(self, table: Table, settings: methods.R2, spec: Spec) -> None:
        folds = make_fitness_folds(table, settings, spec.seed)
        self.fold_count = len(folds)
        row_sets = [fold.valid for fold in folds]
        # In k-fold validation, a training Gram matrix is the sum of the other folds' matrices.
        is_covered = np.array_equal(np.sort(np.concatenate(row_sets)), np.arange(table.row_count))
        self.is_partition = is_covered and all(sum(map(len, f)) == table.row_count for f in folds)
        if not self.is_partition:
            row_sets += [fold.train for fold in folds]
        self.grams = GramMatrices(table, row_sets, settings.interactions)
        self.shared = None if self.grams.shared is None else self._split_grams(self.grams.shared)

    def _split_grams(self, grams: Array) -> tuple[Array, Array]:
        valid = grams[: self.fold_count]
        return valid.sum(axis=0) - valid if self.is_partition else grams[self.fold_count :], valid

    def score_subset(self, subset: ColumnIndices) -> float:
        grams, terms = self.grams.get_subset_grams(subset)
        train, valid = self.shared or self._split_grams(grams)
        return kernels.compute_validation_r2(train, valid, terms, self.grams.response_count)


class InSampleFitness(LinearFitness):
    def __init__(self, table: Table, settings: methods.Linear, spec: Spec) -> None:
        table = table.training_table
        self.row_count = table.row_count
        self.grams = GramMatrices(table, [np.arange(table.row_count)], settings.interactions)

    def compute_sums_of_squares(self, subset: ColumnIndices) -> tuple[float, float, int]:
        grams, terms = self.grams.get_subset_grams(subset)
        return kernels.compute_sums_of_squares(grams[0], terms, self.grams.response_count)


class FStatistic(InSampleFitness):
    name = "F statistic"

    def score_subset(self, subset: ColumnIndices) -> float:
        explained, residual, rank = self.compute_sums_of_squares(subset)
        if not 1 < rank < self.row_count:
            return 0.0
        return explained / (rank - 1) / (residual / (self.row_count - rank))


class Bic(InSampleFitness):
    name = "−BIC"

    def score_subset(self, subset: ColumnIndices) -> float:
        _, residual, rank = self.compute_sums_of_squares(subset)
        if rank > self.row_count / 2:  # near saturation the likelihood is unbounded
            return WORST_SCORE
        # The indicators of k classes have k − 1 degrees of freedom.
        response_count = max(1, self.grams.response_count - 1)
        target_variance = float(np.mean(self.grams.target.scale**2))
        variance = residual / self.row_count / response_count * target_variance
        deviance = self.row_count * (math.log(2 * math.pi * variance) + 1)
        return -response_count * (deviance + rank * math.log(self.row_count))


class MeanPValue(InSampleFitness):
    """The mean p-value of all unstandardized coefficients, including the intercept, as in R."""

    name = "−log of the mean p-value"

    def score_subset(self, subset: ColumnIndices) -> float:
        if not subset:
            return 0.0
        log_p = self.fit_coefficients(subset)[1]
        log_p = log_p[~np.isnan(log_p)]
        return float(math.log(len(log_p)) - logsumexp(log_p)) if len(log_p) else 0.0

    def fit_coefficients(self, subset: ColumnIndices) -> tuple[Array, Array]:
        """The standardized coefficients and the unstandardized coefficients' log p-values, of shape
        (terms, responses) with the intercept first. A collinear term's p-value is NaN."""
        grams, terms = self.grams.get_subset_grams(subset)
        gram, response_count, target = grams[0], self.grams.response_count, self.grams.target
        factor, independent = kernels.factorize_gram(gram, terms, response_count)
        beta = np.zeros((len(terms), response_count))
        log_p = np.full_like(beta, np.nan)
        if (residual_df := self.row_count - independent.sum()) < 1:
            return beta, log_p
        submatrix = np.ix_(independent, independent)
        inverse = solve_triangular(factor[submatrix], np.eye(independent.sum()), lower=True)
        explained = factor[len(terms) :, independent]
        beta[independent] = inverse.T @ explained.T
        total = gram.diagonal()[-response_count:]
        residual = np.maximum(total - (explained**2).sum(axis=1), 1e-13)
        uncentering = self._make_uncentering_matrix(subset, len(terms))[submatrix]
        raw = uncentering @ beta[independent]
        raw[0] += target.mean / target.scale
        variances = ((uncentering @ inverse.T) ** 2).sum(axis=1)[:, None] * residual / residual_df
        log_p[independent] = compute_f_log_p(raw**2 / variances, 1, residual_df)
        return beta, log_p

    def _make_uncentering_matrix(self, subset: ColumnIndices, size: int) -> Array:
        """Map centered coefficients to uncentered ones: (a − ā)(b − b̄) expands to ab, a, b, 1."""
        blocks = self.grams.blocks
        shift = np.concatenate([[0], *(blocks[j].mean / blocks[j].scale for j in subset)])
        matrix = np.eye(size)
        matrix[0, 1 : len(shift)] = -shift[1:]
        if self.grams.interactions:
            starts = accumulate((self.grams.widths[j] for j in subset), initial=1)
            spans = [range(*span) for span in pairwise(starts)]
            pairs = [(a, b) for one, other in combinations(spans, 2) for a in one for b in other]
            for term, (a, b) in enumerate(pairs, len(shift)):
                matrix[[0, a, b], term] = shift[a] * shift[b], -shift[b], -shift[a]
        return matrix

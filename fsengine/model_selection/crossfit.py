"""Cross-validation of a subset with a blend of an additive spline model and boosted trees.

Trees miss signal in small differences between columns, and the additive model misses interactions,
so the held-out loss chooses the blend weight. It also chooses the ridge penalty and the tree count.
Each is chosen once for all folds, which keeps the selection bias small.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fsengine.execution.steps import Subset, Terms
from fsengine.execution.threads import parallel_map
from fsengine.kernels.arrays import Array
from fsengine.model_selection.sample import Sample, TreeInputs
from fsengine.model_selection.splitters import get_cluster_ids, make_unseeded_folds
from fsengine.model_selection.target_encoding import TargetEncoding
from fsengine.model_selection.user_folds import get_user_folds
from fsengine.models.additive import RIDGE_PENALTIES, DesignMatrix, Ridge, multiply_matrices
from fsengine.models.trees import Booster, TreeEnsemble
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import (
    BLEND_WEIGHTS,
    EARLY_STOPPING_TOLERANCE,
    LARGE_SAMPLE_ROWS,
    LOSS_BLOCK_COUNT,
    MAX_BASIS_TERMS,
    MAX_TREES,
    TREES_PER_EVALUATION,
)

MIN_PARALLEL_CELLS = 50_000  # below this, boosting threads mostly wait for each other


def bin_training_rows(problem: Problem) -> BinnedFeatures:
    """Bin the rows that the statistical tests use. Call it through `problem.get_cached`."""
    return BinnedFeatures(problem.get_cached(TargetEncoding).ordered_table)


def filter_terms(terms: Terms, columns: Sequence[int]) -> Terms:
    """The interactions whose members are all in `columns`."""
    return tuple(filter(set(columns).issuperset, terms))


@dataclass(frozen=True, eq=False)
class FoldFit:
    inputs: TreeInputs
    trees: TreeEnsemble
    coefficients: list[Array]  # of the additive model: a block for each column and interaction


@dataclass(frozen=True, eq=False)
class CrossFit:
    folds: list[FoldFit]
    blend: float  # the additive model's weight
    raw: Array  # out-of-fold predictions, in the order of `CrossValidator.held_out`
    losses: Array


class CrossValidator:
    """One instance per problem: use `problem.get_cached(CrossValidator)`."""

    def __init__(self, problem: Problem) -> None:
        table = problem.table
        binned = problem.get_cached(bin_training_rows) if table.train_mask is None else None
        self.sample = sample = Sample(
            table, binned, problem.get_cached(TargetEncoding).cross_fitted_table
        )
        # Temporal folds are also the reported periods, so there are always five.
        count = 5 if sample.table.row_count < LARGE_SAMPLE_ROWS or table.time is not None else 3
        self.folds = folds = get_user_folds(sample.table) or make_unseeded_folds(
            sample.table, count
        )
        self.held_out = np.concatenate([fold.valid for fold in folds])
        self.fold_offsets = np.cumsum([0, *(len(fold.valid) for fold in folds)])
        self.loss = sample.loss.take_rows(self.held_out)
        self.normalized_weight = sample.weight[self.held_out] / sample.weight[self.held_out].sum()
        self._training = [(sample.loss.take_rows(f.train), sample.weight[f.train]) for f in folds]
        clusters = get_cluster_ids(sample.table)
        self._clusters = None if clusters is None else clusters[self.held_out]
        intercepts = np.array([loss.fit_intercept(weight) for loss, weight in self._training])
        self._baseline = np.repeat(intercepts, np.diff(self.fold_offsets), axis=0)
        self._baseline_gradients = self.loss.compute_gradients(self._baseline)
        self.baseline_loss = max(self._compute_mean_loss(self._baseline), 1e-12)
        self._fit_cached = lru_cache(32)(self._fit_blend)

    def fit(self, columns: Sequence[int], terms: Terms) -> CrossFit:
        return self._fit_cached(tuple(sorted(columns)), filter_terms(terms, columns))

    def compute_skill(self, fit: CrossFit) -> float:
        """The fraction of the null model's held-out loss that `fit` removes."""
        return float(1 - fit.losses @ self.normalized_weight / self.baseline_loss)

    def compute_skill_error(self, fit: CrossFit) -> float:
        """The standard error of the skill, by the delta method."""
        scaled_baseline = self.loss.compute_losses(self._baseline) * (1 - self.compute_skill(fit))
        return self.estimate_gain(scaled_baseline - fit.losses)[1]

    def compute_metric(self, fit: CrossFit) -> float:
        return self.loss.compute_metric(fit.raw, self.normalized_weight)

    def compute_block_losses(self, fit: CrossFit) -> list[float]:
        """The loss relative to the null model's, summed in blocks that never split a cluster."""
        units = np.arange(len(fit.losses)) if self._clusters is None else self._clusters
        blocks = np.unique(units, return_inverse=True)[1] % LOSS_BLOCK_COUNT
        weight = self.sample.comparison_weight[self.held_out]
        baseline_loss = max(weight @ self.loss.compute_losses(self._baseline), 1e-12)
        losses = np.bincount(blocks, fit.losses * weight) / baseline_loss
        return list(map(float, losses))

    def estimate_gain(
        self, differences: Array, indices: Array | slice = slice(None)
    ) -> tuple[float, float]:
        """The mean of the per-row loss `differences` at `indices` and its cluster-robust standard
        error, both relative to `baseline_loss`."""
        weight = self.normalized_weight[indices] / self.normalized_weight[indices].sum()
        mean = float(differences[indices] @ weight)
        deviations = (differences[indices] - mean) * weight
        variance = deviations @ deviations
        if self._clusters is not None:  # a period has few clusters, whose estimate can be near 0
            sums = np.bincount(self._clusters[indices], deviations)
            count = np.count_nonzero(sums)
            variance = max(variance, sums @ sums * count / max(count - 1, 1))
        return mean / self.baseline_loss, math.sqrt(variance) / self.baseline_loss

    def _compute_mean_loss(self, raw: Array) -> float:
        return float(self.loss.compute_losses(raw) @ self.normalized_weight)

    def _fit_blend(self, columns: Subset, terms: Terms) -> CrossFit:
        if not columns:
            return CrossFit([], 0.0, self._baseline, self.loss.compute_losses(self._baseline))
        inputs = [TreeInputs(self.sample, columns, terms, fold.train) for fold in self.folds]
        trees, raw = self._fit_trees(inputs)
        blend, coefficients = 0.0, [list[Array]() for _ in self.folds]
        if len(columns) <= MAX_BASIS_TERMS:
            coefficients, additive_raw = self._fit_additive(columns, terms)
            difference = additive_raw - raw
            blend = min(BLEND_WEIGHTS, key=lambda w: self._compute_mean_loss(raw + w * difference))
            raw = raw + blend * difference
        fits = list(map(FoldFit, inputs, trees, coefficients, strict=True))
        return CrossFit(fits, blend, raw, self.loss.compute_losses(raw))

    def _fit_trees(self, inputs: list[TreeInputs]) -> tuple[list[TreeEnsemble], Array]:
        """Boost all folds in lockstep, with early stopping on their pooled held-out loss."""
        boosters = [
            Booster(encoded.take_rows(np.concatenate(fold)), encoded.level_counts, *training)
            for encoded, fold, training in zip(inputs, self.folds, self._training, strict=True)
        ]

        def add_trees(booster: Booster) -> Array:
            for _ in range(TREES_PER_EVALUATION):
                booster.add_tree()
            return booster.held_out_raw

        is_parallel = boosters[0].codes.size > MIN_PARALLEL_CELLS
        best_loss, best_count, best_raw = np.inf, 0, self._baseline
        for count in range(TREES_PER_EVALUATION, MAX_TREES + 1, TREES_PER_EVALUATION):
            raw = np.concatenate(
                parallel_map(add_trees, boosters) if is_parallel else [*map(add_trees, boosters)]
            )
            loss = self._compute_mean_loss(raw)
            min_improvement = EARLY_STOPPING_TOLERANCE * min(loss, abs(self.baseline_loss - loss))
            has_converged = best_loss - loss < min_improvement
            if loss < best_loss:
                best_loss, best_count, best_raw = loss, count, raw
            if has_converged and (count > best_count or count > 3 * TREES_PER_EVALUATION):
                break
        return [TreeEnsemble.from_booster(booster, best_count) for booster in boosters], best_raw

    def _fit_additive(self, columns: Subset, terms: Terms) -> tuple[list[list[Array]], Array]:
        """Each fold's coefficient blocks, and the out-of-fold predictions."""
        matrix = self.sample.basis.make_design_matrix(columns, terms)

        def prepare_fold(k: int) -> tuple[DesignMatrix, Ridge]:
            """The design matrix of the held-out rows, and the solver for the training rows."""
            train, valid = (matrix.terms.take(rows, axis=1) for rows in self.folds[k])
            return DesignMatrix(valid, matrix.block_starts), Ridge(train, *self._training[k])

        folds = parallel_map(prepare_fold, range(len(self.folds)))
        residuals, curvature = self._baseline_gradients

        def predict_held_out(betas: list[Array]) -> Array:
            terms = (design.terms.T for design, _ in folds)
            return np.concatenate(list(map(multiply_matrices, terms, betas, strict=True)))

        def approximate_loss(penalty: float) -> float:
            step = predict_held_out(
                [ridge.solve_quadratic(design.get_penalties(penalty)) for design, ridge in folds]
            )
            losses = step * (curvature.mean(axis=1, keepdims=True) * step / 2 - residuals)
            return float(self.normalized_weight @ losses.sum(axis=1))

        penalty = min((len(columns) * p for p in RIDGE_PENALTIES), key=approximate_loss)
        betas = [ridge.solve(design.get_penalties(penalty)) for design, ridge in folds]
        blocks = [
            np.split(beta, design.block_starts)[1:]
            for (design, _), beta in zip(folds, betas, strict=True)
        ]
        return blocks, predict_held_out(betas)

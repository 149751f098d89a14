"""Held-out scores of the least-squares model over repeated folds.

It is too crude to report, but a fit costs so little that its curve can average many folds, each
with its own selection. That makes the curve smooth enough to choose a size on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from fsengine.auto.design import DesignBuilder
from fsengine.execution.steps import Subset, Terms
from fsengine.execution.threads import parallel_map
from fsengine.kernels.arrays import Array
from fsengine.model_selection.splitters import Fold, make_unseeded_folds
from fsengine.model_selection.user_folds import get_user_folds
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import FOLD_COUNT, MAX_REPEATS, RESAMPLED_ROWS, RIDGE_PENALTIES


@dataclass(frozen=True)
class Estimate:
    skill: float
    metric: float  # the loss's familiar metric, such as AUC


class Resampler:
    """One instance per problem: use `problem.get_cached(Resampler)`."""

    def __init__(self, problem: Problem) -> None:
        self.builder = problem.get_cached(DesignBuilder)
        sample, rows = self.builder.sample, self.builder.sample.training_rows
        repeat_count = min(-(-RESAMPLED_ROWS // len(rows)), MAX_REPEATS)
        folds = make_unseeded_folds(sample.table.training_table, FOLD_COUNT, repeat_count)
        folds = get_user_folds(sample.table) or folds
        self.folds = [Fold(rows[train], rows[valid]) for train, valid in folds]
        held_out = np.concatenate([fold.valid for fold in self.folds])
        self._loss, self._responses = (
            sample.loss.take_rows(held_out),
            self.builder.responses[held_out],
        )
        self._weight = sample.comparison_weight[held_out] / sample.comparison_weight[held_out].sum()
        self._baseline = np.concatenate(
            [
                sample.loss.take_rows(train).predict_baseline(sample.weight[train], len(valid))
                for train, valid in self.folds
            ]
        )
        self._baseline_loss = max(self._weight @ self._loss.compute_losses(self._baseline), 1e-12)

    def score_subsets(self, subsets: Sequence[Sequence[Subset]], terms: Terms) -> list[Estimate]:
        """Each element of `subsets` has the items of each fold, or one subset for all folds."""

        def predict_fold(k: int) -> list[Array]:
            return self._predict(self.folds[k], [each[k % len(each)] for each in subsets], terms)

        estimates = []
        for by_fold in zip(*parallel_map(predict_fold, range(len(self.folds))), strict=True):
            predictions = np.concatenate(by_fold, axis=1)  # of shape (penalties, rows, outputs)
            errors = ((predictions - self._responses) ** 2).sum(axis=2) @ self._weight
            raw = self._calibrate(predictions[errors.argmin()])
            skill = 1 - self._weight @ self._loss.compute_losses(raw) / self._baseline_loss
            estimates.append(Estimate(float(skill), self._loss.compute_metric(raw, self._weight)))
        return estimates

    def _predict(self, fold: Fold, subsets: list[Subset], terms: Terms) -> list[Array]:
        """For each subset, the predicted responses of the held-out rows under each penalty."""
        items = sorted({item for subset in subsets for item in subset})
        design = self.builder.make_design(items, terms, fold.train)
        blocks = self.builder.make_blocks(items, terms)
        values = np.concatenate([block.values[:, fold.valid] for block in blocks]).T - design.means
        predictions = []
        for subset in map(set, subsets):
            active = np.array([subset.issuperset(k) for k in design.block_items])[design.block_ids]
            gram, links = design.gram[np.ix_(active, active)], design.links[active]
            penalties = (design.get_penalties(max(len(subset), 1) * p) for p in RIDGE_PENALTIES)
            coefficients = [
                _solve_linear_system(gram + np.diag(each[active]), links) for each in penalties
            ]
            predictions.append(values[:, active] @ np.array(coefficients))
        return predictions

    def _calibrate(self, predictions: Array) -> Array:
        """Least squares gives the direction of the first Newton step from the null model. Fit its
        length and the intercept, for each output, on the real loss."""
        # In these units the objective's curvature is about 1 in every parameter.
        scales = np.sqrt(self._weight @ predictions**2) + 1e-12
        terms = np.stack([predictions / scales, np.ones_like(predictions)])
        terms /= self.builder.response_scales

        def get_raw(parameters: Array) -> Array:
            return np.asarray(
                self._baseline
                + terms[0] * parameters[: len(scales)]
                + terms[1] * parameters[len(scales) :]
            )

        def compute_objective(parameters: Array) -> tuple[float, Array]:
            raw = get_raw(parameters)
            gradient = -self._weight @ (terms * self._loss.compute_gradients(raw)[0])
            return float(self._weight @ self._loss.compute_losses(raw)), gradient.ravel()

        start = np.concatenate([scales, np.zeros_like(scales)])
        bounds = [(0, None)] * len(scales) + [(None, None)] * len(scales)
        options = {"maxfun": 12, "ftol": 1e-6}
        return get_raw(
            minimize(compute_objective, start, jac=True, bounds=bounds, options=options).x
        )


def _solve_linear_system(matrix: Array, right_side: Array) -> Array:
    return np.asarray(lapack.dposv(matrix, right_side)[1] if len(matrix) else right_side)

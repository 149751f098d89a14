"""Cross-validation of a subset in the user's metric, with their estimator or the default model."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from fsengine.execution.steps import Terms
from fsengine.execution.threads import parallel_map
from fsengine.fitness import get_fitness
from fsengine.fitness.models import FoldScorer, ScorerFitness, SubsetTooSmallError
from fsengine.kernels.arrays import Array
from fsengine.model_selection.crossfit import CrossValidator
from fsengine.model_selection.splitters import Fold, get_cluster_ids
from fsengine.models.losses import Tweedie
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import MIN_SCORE_BLOCKS


class MetricValidator:
    """One instance per problem: use `problem.get_cached(MetricValidator)`.

    Skill is linear in the metric: 0 at `baseline`, and 1 at `baseline + scale`, a perfect score.
    """

    def __init__(self, problem: Problem) -> None:
        fitness, spec = get_fitness(problem), problem.spec
        assert isinstance(fitness, ScorerFitness)
        self.fitness, self.folds, self._blend = fitness, fitness.folds, None
        # The blend predicts the mean, so a quantile is left to LightGBM's objective for it.
        is_default_model = spec.search.kind == "auto" and not (spec.fitness or spec.estimator)
        if is_default_model and len(fitness.scorer.quantiles) != 1:
            self._blend = problem.get_cached(CrossValidator)
            rows = self._blend.sample.rows
            self.folds = [Fold(rows[train], rows[valid]) for train, valid in self._blend.folds]
            weight = np.zeros(
                problem.table.row_count
            )  # the blend's sample oversamples rare classes
            weight[rows], self.fitness = self._blend.sample.weight, copy.copy(fitness)
            self.fitness.table = replace(problem.table, weight=weight)
        clusters, count = get_cluster_ids(problem.table), -(-MIN_SCORE_BLOCKS // len(self.folds))
        self._block_ids = [
            np.unique(valid if clusters is None else clusters[valid], return_inverse=True)[1]
            % count
            for _, valid in self.folds
        ]
        self.baseline_blocks = self._score_blocks([*map(self.fitness.fit_baseline, self.folds)])
        self.baseline = float(self.baseline_blocks.mean())
        self.scale = max(self._compute_perfect_score() - self.baseline, 0) or 1.0

    def score_subset(self, columns: Sequence[int], terms: Terms) -> Array | None:
        """Scores of blocks of held-out rows, whose mean is that of the folds' scores. None if the
        subset is too small for the estimator."""
        if not columns:
            return self.baseline_blocks
        if self._blend:
            predicted = _invert_link(self._blend, self._blend.fit(columns, terms).raw)
            pairs = zip(
                np.split(predicted, self._blend.fold_offsets[1:-1]), self.folds, strict=True
            )
            return self._score_blocks(
                [self.fitness.bind_predictions(p, columns, f) for p, f in pairs]
            )
        with suppress(SubsetTooSmallError):
            return self._score_blocks(
                parallel_map(lambda fold: self.fitness.fit_fold(columns, fold), self.folds)
            )
        return None

    def convert_skill(self, skill: float) -> float:
        return self.baseline + self.scale * skill

    def _score_blocks(self, scorers: list[FoldScorer]) -> Array:
        """A metric such as AUC is no mean over rows, so blocks get jackknife pseudo-values."""
        count, scores = -(-MIN_SCORE_BLOCKS // len(scorers)), []
        for score_rows, ids in zip(scorers, self._block_ids, strict=True):
            score, deviations = score_rows(slice(None)), np.zeros(count)
            if count > 1 and ids.max() + 1 == count:
                with suppress(ValueError):  # the metric may be undefined on a part of the fold
                    partial = np.array([score_rows(np.flatnonzero(ids != k)) for k in range(count)])
                    deviations = (count - 1) * (partial.mean() - partial)
            scores.append(score + deviations)
        return np.concatenate(scores)

    def _compute_perfect_score(self) -> float:
        table = self.fitness.table

        def score_fold(fold: Fold) -> float:
            target = table.target[fold.valid]
            exact = np.eye(table.class_count)[target] if table.class_count else target
            return self.fitness.bind_predictions(exact, (), fold)(slice(None))

        # A callable may need a real estimator, and a deviance is undefined for a prediction of 0.
        with suppress(AttributeError, TypeError, ValueError):
            return fmean(map(score_fold, self.folds))
        return 0.0 if self.baseline < 0 else 1.0


def get_reported_score(problem: Problem, skill: float) -> float:
    """`skill` in the user's metric, if there is one."""
    has_metric = problem.spec.has_user_metric
    return problem.get_cached(MetricValidator).convert_skill(skill) if has_metric else skill


def _invert_link(validator: CrossValidator, raw: Array) -> Array:
    """Convert the blend's predictions to class probabilities, or to the target's units."""
    table, loss = validator.sample.table, validator.sample.loss
    if table.class_count:
        return np.asarray(expit(np.c_[-raw, raw]) if table.class_count == 2 else softmax(raw, 1))
    target = np.clip(table.target, *table.target_limits) if table.target_limits else table.target
    scaled: Any = loss  # its target is an affine function of the table's
    mean = np.exp(raw[:, 0]) if isinstance(loss, Tweedie) else raw[:, 0]
    slope = target.std() / scaled.target.std()
    return np.asarray(target.mean() + slope * (mean - scaled.target.mean()))

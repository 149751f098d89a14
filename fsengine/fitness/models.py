"""Fitnesses that train a model on each fold and score it on the held-out rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
lazy from sklearn.base import is_classifier

from fsengine.errors import SpecError
from fsengine.execution.threads import locked_cached_property
from fsengine.fitness.base import WORST_SCORE, ColumnIndices
from fsengine.kernels.arrays import Array
from fsengine.model_selection.scorers import FixedPredictor, Response, Scorer
from fsengine.model_selection.splitters import Fold
from fsengine.model_selection.user_folds import make_fitness_folds
from fsengine.models.estimator import EstimatorAdapter, check_weight_support, decode_labels
from fsengine.models.losses import make_loss
from fsengine.models.metrics import Metric
from fsengine.preprocessing.decode import decode_features
from fsengine.preprocessing.table import Table
from fsengine.spec import Spec, methods
lazy from fsengine.models.boosting import train_lightgbm

type Settings = methods.Lightgbm | methods.Estimator
# The score of a fitted fold on some of its validation rows, given by indices into `fold.valid`.
type FoldScorer = Callable[[Array | slice], float]


class SubsetTooSmallError(Exception):
    """The estimator rejects a subset, although it can be fitted on all columns."""


class ModelFitness(ABC):
    name: str

    def __init__(self, table: Table, settings: Settings, spec: Spec) -> None:
        self.table, self.params, self.seed = table, settings.params, spec.seed
        self.folds = make_fitness_folds(table, settings, spec.seed)
        # Racing scores the first fold alone, and may then score all folds of the same subset.
        self.score_first_fold = lru_cache(4096)(lambda s: self.score_fold(s, self.folds[0]))

    def __call__(self, subsets: Sequence[ColumnIndices]) -> list[float]:
        return [self._score_subset(subset) for subset in subsets]

    def _score_subset(self, subset: ColumnIndices) -> float:
        first_score = self.score_first_fold(tuple(subset))
        return fmean([first_score, *(self.score_fold(subset, fold) for fold in self.folds[1:])])

    @abstractmethod
    def score_fold(self, subset: ColumnIndices, fold: Fold) -> float: ...

    def get_weights(self, rows: Array) -> Array:
        return np.ones(len(rows)) if self.table.weight is None else self.table.weight[rows]


class LightgbmLossFitness(ModelFitness):
    """LightGBM with the target's `Loss` as its objective, scored by D² or by the loss's metric."""

    def __init__(self, table: Table, settings: methods.Lightgbm, spec: Spec) -> None:
        super().__init__(table, settings, spec)
        self.loss = make_loss(table)
        choices = {metric.key: metric for metric in (Metric.D2, self.loss.metric)}
        key = str(settings.metric or "d2").lower().replace("²", "2").replace("_", "-")
        if key not in choices:
            raise SpecError(
                f"Bad spec: the metric {settings.metric!r} does not fit a {table.task} task; "
                f"choose from {', '.join(choices)}"
            )
        self.metric = choices[key]
        self.name = f"held-out {self.metric}"

    def score_fold(self, subset: ColumnIndices, fold: Fold) -> float:
        train, valid = fold
        if subset:
            model = train_lightgbm(self.table, subset, train, self.seed, self.params, 1, self.loss)
            raw = model.predict(valid)
        else:
            raw = self.loss.take_rows(train).predict_baseline(self.get_weights(train), len(valid))
        loss, weight = self.loss.take_rows(valid), self.get_weights(valid)
        if self.metric is Metric.D2:
            return loss.compute_explained_deviance(raw, weight)
        return loss.compute_metric(raw, weight)


class ScorerFitness(ModelFitness):
    """A regressor or classifier of one target, scored by a `Scorer`."""

    def __init__(self, table: Table, settings: Settings, spec: Spec) -> None:
        self.scorer = Scorer(settings.metric, table)
        self.name = self.scorer.name
        super().__init__(table, settings, spec)

    def score_fold(self, subset: ColumnIndices, fold: Fold) -> float:
        try:
            return self.fit_fold(subset, fold)(slice(None))
        except SubsetTooSmallError:
            return WORST_SCORE

    def fit_fold(self, subset: ColumnIndices, fold: Fold) -> FoldScorer:
        if subset and np.ptp(self.table.target[fold.train]) > 0:
            return self.fit_model(subset, fold)
        return self.fit_baseline(fold)

    @abstractmethod
    def fit_model(self, subset: ColumnIndices, fold: Fold) -> FoldScorer: ...

    def fit_baseline(self, fold: Fold) -> FoldScorer:
        """Predict the class frequencies, the quantile that the metric rewards, or the mean."""
        target, weight = self.table.target[fold.train], self.get_weights(fold.train)
        if self.table.class_count:
            constant: Any = np.bincount(target, weight, self.table.class_count) / weight.sum()
        elif len(quantiles := self.scorer.quantiles) == 1:
            constant = np.quantile(target, quantiles[0], weights=weight, method="inverted_cdf")
        else:
            constant = np.average(target, weights=weight)
        return self.bind_predictions(np.repeat([constant], len(fold.valid), axis=0), (), fold)

    def bind_predictions(self, predicted: Array, subset: ColumnIndices, fold: Fold) -> FoldScorer:
        """`predicted` is for `fold.valid`: a vector, or in classification a column per class."""
        table, scorer = self.table, self.scorer
        if scorer.needs_estimator:
            labels = scorer.class_labels if table.class_count else None
            frame = decode_features(table.select_columns(subset), as_given=True)
            return self.bind_model(FixedPredictor(predicted, fold.valid, labels), frame, fold)
        target, weight = table.target[fold.valid], self.get_weights(fold.valid)
        return lambda k: self._check_score(scorer(target[k], predicted[k], weight[k]))

    def bind_model(self, model: Any, frame: Any, fold: Fold) -> FoldScorer:
        def score_rows(indices: Array | slice) -> float:
            rows = fold.valid[indices]
            arguments = frame.iloc[rows], self.labels[rows], self.get_weights(rows)
            return self._check_score(self.scorer.call_function(model, *arguments))

        return score_rows

    @locked_cached_property
    def labels(self) -> Array:
        return decode_labels(self.table)

    def _check_score(self, score: float) -> float:
        if not np.isfinite(score):
            raise SpecError(
                f"Bad spec: the {self.name} of a fold is {score}; use fewer or stratified folds"
            )
        return score


class LightgbmFitness(ScorerFitness):
    def __init__(self, table: Table, settings: methods.Lightgbm, spec: Spec) -> None:
        super().__init__(table, settings, spec)
        if not spec.fitness and len(quantiles := self.scorer.quantiles) == 1:
            self.params = {"objective": "quantile", "alpha": quantiles[0]}

    def fit_model(self, subset: ColumnIndices, fold: Fold) -> FoldScorer:
        model = train_lightgbm(self.table, subset, fold.train, self.seed, self.params)
        predicted = model.predict(fold.valid)
        predicted = predicted if self.table.class_count else predicted[:, 0]
        return self.bind_predictions(predicted, subset, fold)


def make_lightgbm_fitness(table: Table, settings: methods.Lightgbm, spec: Spec) -> ModelFitness:
    fitness_class = LightgbmFitness if table.has_simple_target else LightgbmLossFitness
    return fitness_class(table, settings, spec)


class EstimatorFitness(ScorerFitness):
    """A scikit-learn estimator, fitted on a DataFrame and the original class labels."""

    def __init__(self, table: Table, settings: methods.Estimator, spec: Spec) -> None:
        model = settings.make_estimator()
        name = type(model).__name__
        if is_classifier(model) != bool(table.class_count):
            raise SpecError(
                f"Bad spec: {name} does not fit a {table.task} task; set task if that is wrong"
            )
        if spec.estimator and settings.metric is None and table.class_count:
            # Unlike log loss, these do not depend on whether the estimator is calibrated.
            has_scores = hasattr(model, "predict_proba") or hasattr(model, "decision_function")
            settings = settings.model_copy(update={"metric": "auc" if has_scores else "accuracy"})
        super().__init__(table, settings, spec)
        if self.scorer.response is Response.PROBABILITIES and not hasattr(model, "predict_proba"):
            raise SpecError(f"Bad spec: {name} gives no probabilities; name a metric such as auc")
        self.adapter = EstimatorAdapter(table, model, spec.seed)
        if spec.columns.weight is not None:
            check_weight_support(self.adapter)
        labels = self.scorer.class_labels if table.class_count else ()
        self.class_indices = {label: k for k, label in enumerate(labels)}
        self._prepare_subset = lru_cache(2)(self.adapter.prepare_subset)  # shared by the folds

    def fit_model(self, subset: ColumnIndices, fold: Fold) -> FoldScorer:
        frame, model = self._prepare_subset(tuple(subset))
        try:
            model = self.adapter.fit_rows(frame, model, fold.train)
        except ValueError:
            if len(subset) < self.table.column_count and self._accepts_all_columns:
                raise SubsetTooSmallError from None
            raise
        if self.scorer.needs_estimator:
            return self.bind_model(model, frame, fold)
        return self.bind_predictions(self._predict(model, frame.iloc[fold.valid]), subset, fold)

    def fit_baseline(self, fold: Fold) -> FoldScorer:
        """A callable may read attributes of the estimator, such as `coef_`. Its baseline is then
        the estimator fitted on a constant column."""
        with suppress(AttributeError, TypeError):
            (score_rows := super().fit_baseline(fold))(slice(None))
            return score_rows
        frame, model = self.adapter.prepare_subset([0])
        frame = frame.iloc[np.zeros(len(frame), int)].set_axis(frame.index)
        return self.bind_model(self.adapter.fit_rows(frame, model, fold.train), frame, fold)

    @locked_cached_property
    def _accepts_all_columns(self) -> bool:
        frame, model = self.adapter.prepare_subset(range(self.table.column_count))
        with suppress(ValueError):
            self.adapter.fit_rows(frame, model, self.folds[0].train)
            return True
        return False

    def _predict(self, model: Any, inputs: Any) -> Array:
        if not self.table.class_count:
            return np.ravel(model.predict(inputs))
        if self.scorer.response is Response.LABELS:
            indices = [self.class_indices[label] for label in np.ravel(model.predict(inputs))]
            return np.asarray(np.eye(self.table.class_count)[indices])
        scores = (getattr(model, "predict_proba", None) or model.decision_function)(inputs)
        indices = [self.class_indices[label] for label in model.classes_]
        predicted = np.zeros((len(inputs), self.table.class_count))
        predicted[:, indices] = scores if scores.ndim == 2 else np.c_[-scores, scores]
        return predicted

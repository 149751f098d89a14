"""Scorers of held-out predictions, named as in scikit-learn or by the usual abbreviations."""

import inspect
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy import sklearn.metrics
lazy import sklearn.utils

from fsengine.errors import SpecError, format_suggestion
from fsengine.kernels.arrays import Array
from fsengine.models.estimator import decode_labels
from fsengine.models.metrics import Metric, compute_log_loss, compute_macro_auc, compute_r2
from fsengine.preprocessing.table import Table


class Response(Enum):
    """The kind of prediction that a metric needs."""

    VALUES = auto()
    PROBABILITIES = auto()
    SCORES = auto()  # probabilities or a decision function
    LABELS = auto()


_RESPONSES = frozendict(
    dict.fromkeys([Metric.R2, Metric.MSE, Metric.RMSE, Metric.MAE], Response.VALUES)
    | {Metric.LOG_LOSS: Response.PROBABILITIES}
    | dict.fromkeys([Metric.AUC, Metric.AVERAGE_PRECISION], Response.SCORES)
    | dict.fromkeys([Metric.ACCURACY, Metric.BALANCED_ACCURACY, Metric.F1], Response.LABELS)
)
_NEGATED_METRICS = frozenset({Metric.MSE, Metric.RMSE, Metric.MAE, Metric.LOG_LOSS})
_SKLEARN_FUNCTIONS: frozendict[Metric | None, str] = frozendict({
    Metric.MSE: "mean_squared_error", Metric.RMSE: "root_mean_squared_error",
    Metric.MAE: "mean_absolute_error", Metric.ACCURACY: "accuracy_score",
    Metric.BALANCED_ACCURACY: "balanced_accuracy_score", Metric.F1: "f1_score",
})  # fmt: skip
_METRICS_BY_KEY = frozendict({metric.key: metric for metric in _RESPONSES})
_ALIASES = frozendict({
    "mean-squared-error": "mse", "l2": "mse", "root-mean-squared-error": "rmse",
    "mean-absolute-error": "mae", "l1": "mae", "logloss": "log-loss", "binary-logloss": "log-loss",
    "multi-logloss": "log-loss", "roc-auc": "auc",
})  # fmt: skip
_MEAN_FUNCTIONS = frozenset({
    "r2_score", "explained_variance_score", "mean_squared_error", "root_mean_squared_error",
    "mean_poisson_deviance", "mean_gamma_deviance", "mean_tweedie_deviance", "d2_tweedie_score",
})  # fmt: skip
_QUANTILE_FUNCTIONS = frozenset({
    "mean_pinball_loss", "d2_pinball_score", "mean_absolute_error", "d2_absolute_error_score",
    "median_absolute_error",
})  # fmt: skip
UNKNOWN_LOSS_QUANTILES = (0.1, 0.5, 0.9)  # they reveal a change of location, spread or skew


class Scorer:
    """A metric's name, a scorer or a callable. Higher is better: errors are negated."""

    def __init__(self, scoring: Any, table: Table) -> None:
        self._table, self.metric = table, None
        self.positive_classes = [table.positive_class] if table.class_count == 2 else None
        self._scorer, self._is_named = scoring, not callable(scoring)
        if self._is_named:
            name = scoring or ("log-loss" if table.class_count else "r2")
            key = name.lower().replace("_", "-").removeprefix("neg-")
            self.metric = _METRICS_BY_KEY.get(_ALIASES.get(key, key))
            self._scorer = None if self.metric else _get_named_scorer(name)
        # scikit-learn has no public access to a scorer's parts.
        self._function = getattr(self._scorer, "_score_func", None)
        self._options = getattr(self._scorer, "_kwargs", {})
        if self._function and "zero_division" in inspect.signature(self._function).parameters:
            self._options = {"zero_division": 0} | self._options  # the default, without a warning
        if metric := self.metric:
            self.response, self.sign = _RESPONSES[metric], -1 if metric in _NEGATED_METRICS else 1
            name = str(metric) if metric is Metric.R2 else metric.key
        else:
            self.response, self.sign = self._infer_response(), getattr(self._scorer, "_sign", 1)
            name = scoring if self._is_named else _get_function_name(self._function or scoring)
        self.metric_name = "−" * (self.sign < 0) + name.removeprefix("neg_")
        self.name = f"held-out {self.metric_name}"
        if (self.response is Response.VALUES) == bool(table.class_count):
            raise SpecError(f"Bad spec: the metric {name!r} does not fit a {table.task} task")

    @property
    def needs_estimator(self) -> bool:
        """Whether this is a function of (estimator, X, y), which `call_function` calls."""
        return not self.metric and self._function is None

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The quantiles of the target that the metric rewards predicting. There are none if the
        mean minimizes its loss, or if there are classes, whose means determine all else."""
        name = _SKLEARN_FUNCTIONS.get(self.metric) or _get_function_name(self._function)
        if self._table.class_count or self.metric is Metric.R2 or name in _MEAN_FUNCTIONS:
            return ()
        if name in _QUANTILE_FUNCTIONS:
            return (self._options.get("alpha", 0.5),)
        return UNKNOWN_LOSS_QUANTILES

    def __call__(self, target: Array, predicted: Array, weight: Array) -> float:
        """In classification, `target` has codes, and `predicted` a column for each."""
        if self.metric is None:
            return self._call_score_function(target, predicted, weight)
        if self.metric is Metric.R2:
            return compute_r2(target, predicted, weight)
        if self.metric is Metric.LOG_LOSS:
            return -compute_log_loss(target, predicted, weight)
        if self.response is Response.SCORES:
            return self._score_ranking(target, predicted, weight)
        options: dict[str, Any] = {"sample_weight": weight}
        if self.metric is Metric.F1:
            options |= {"average": "macro", "zero_division": 0, "labels": self.positive_classes}
        if self.response is Response.LABELS:
            predicted = predicted.argmax(axis=1)
        function = getattr(sklearn.metrics, _SKLEARN_FUNCTIONS[self.metric])
        return self.sign * float(function(target, predicted, **options))

    def _score_ranking(self, target: Array, scores: Array, weight: Array) -> float:
        if len(observed := np.unique(target)) < 2:
            return 0.5  # undefined; a constant does not affect the order of the subsets
        if not np.isfinite(scores).all():
            raise ValueError(f"Cannot compute {self.metric}: a prediction is NaN or infinite")
        classes = self.positive_classes or observed
        if self.metric is Metric.AUC:
            return compute_macro_auc(target, scores, weight, classes)
        function = sklearn.metrics.average_precision_score
        precisions = [function(target == k, scores[:, k], sample_weight=weight) for k in classes]
        return float(np.mean(precisions))

    def call_function(self, model: Any, inputs: Any, labels: Array, weight: Array) -> float:
        options = _get_weight_options(self._scorer, weight)
        return float(self._scorer(model, inputs, labels, **options))

    @cached_property
    def class_labels(self) -> Array:
        """The label of each class code."""
        codes = np.arange(self._table.class_count)
        return decode_labels(replace(self._table, target=codes))

    def _infer_response(self) -> Response:
        methods = set(np.atleast_1d(getattr(self._scorer, "_response_method", "predict")))
        if methods != {"predict"}:
            return Response.SCORES if "decision_function" in methods else Response.PROBABILITIES
        is_regression_metric = getattr(self._function, "__module__", "").endswith("._regression")
        is_class_metric = getattr(self._function, "__module__", "").endswith("._classification")
        has_classes = is_class_metric or (self._table.class_count and not is_regression_metric)
        return Response.LABELS if has_classes else Response.VALUES

    def _call_score_function(self, target: Array, predicted: Array, weight: Array) -> float:
        """Pass the labels and predictions as scikit-learn's scorer would."""
        assert self._function
        if self._table.class_count:
            labels = self.class_labels
            if self._is_named and self.positive_classes:  # these scorers assume the label 1
                labels = (np.arange(2) == self.positive_classes[0]).astype(int)
            target, order = labels[target], np.argsort(labels)
            if self.response is Response.LABELS:
                predicted = labels[predicted.argmax(axis=1)]
            elif self.positive_classes:
                positive = self._options.get("pos_label", labels[order[1]])
                predicted = predicted[:, np.argmax(labels == positive)]
            else:
                predicted = predicted[:, order]
        options = self._options | _get_weight_options(self._function, weight)
        return self.sign * float(self._function(target, predicted, **options))


class FixedPredictor:
    """Presents stored predictions as a fitted estimator, for a function of (estimator, X, y).
    The index of X identifies the rows."""

    def __init__(self, predicted: Array, rows: Array, class_labels: Array | None) -> None:
        self._predicted, self._rows, self._labels = predicted, pd.Index(rows), class_labels
        if class_labels is not None:
            self.classes_ = np.sort(class_labels)

    def __sklearn_tags__(self) -> Any:
        kind = "regressor" if self._labels is None else "classifier"
        return sklearn.utils.Tags(kind, sklearn.utils.TargetTags(required=True))

    def predict(self, inputs: pd.DataFrame) -> Array:
        predicted: Array = self._predicted.take(self._rows.get_indexer(inputs.index), axis=0)
        return predicted if self._labels is None else self._labels.take(predicted.argmax(axis=1))

    def predict_proba(self, inputs: pd.DataFrame) -> Array:
        assert self._labels is not None
        predicted: Array = self._predicted.take(self._rows.get_indexer(inputs.index), axis=0)
        return predicted.take(np.argsort(self._labels), axis=1)


def _get_named_scorer(name: str) -> Any:
    if name not in (names := sklearn.metrics.get_scorer_names()):
        choices = f"; choose from {', '.join(_METRICS_BY_KEY)}, or scikit-learn's scorers"
        hint = format_suggestion(name, [*_METRICS_BY_KEY, *names]) or choices
        raise SpecError(f"Bad spec: unknown metric {name!r}{hint}")
    return sklearn.metrics.get_scorer(name)


def _get_function_name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return name if name.isidentifier() else "score"


def _get_weight_options(function: Any, weight: Array) -> dict[str, Array]:
    is_accepted = np.ptp(weight) > 0 and "sample_weight" in inspect.signature(function).parameters
    return {"sample_weight": weight} if is_accepted else {}

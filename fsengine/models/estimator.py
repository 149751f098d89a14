"""The adapter that fits a user's estimator on a subset of a table's columns."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from sklearn import config_context
lazy from sklearn.base import OneToOneFeatureMixin, clone
lazy from sklearn.compose import ColumnTransformer
lazy from sklearn.pipeline import Pipeline
lazy from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder
lazy from sklearn.utils import get_tags
lazy from sklearn.utils.multiclass import type_of_target
lazy from sklearn.utils.validation import has_fit_parameter

from fsengine.errors import SpecError
from fsengine.kernels.arrays import Array
from fsengine.models.column_params import CATEGORY_PARAMS, ColumnMapping
from fsengine.preprocessing.decode import decode_features, decode_target
from fsengine.preprocessing.design import make_named_terms
from fsengine.preprocessing.table import Table


class EstimatorAdapter:
    """An estimator that selects or encodes columns gets the original values. Any other gets
    numbers: categories are one-hot encoded and, unless it allows NaN, missing values are imputed
    and flagged by an indicator. Rows and columns are in the input's order."""

    def __init__(self, table: Table, model: Any, seed: int) -> None:
        self.table, self.model, estimators = table, model, list_estimators(model)
        self.labels = decode_labels(table)
        self._input_labels = table.input_labels or tuple(table.labels)
        self._input_indices = {label: k for k, label in enumerate(self._input_labels)}
        for key, value in model.get_params().items():  # scores must be reproducible
            if value is None and key.rpartition("__")[2] == "random_state":
                model.set_params(**{key: seed % 2**31})
        for estimator in estimators:
            if type(estimator).__name__.startswith("LGBM"):
                estimator.set_params(n_jobs=1, verbose=-1)
        encoders = ColumnTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder
        self._encodes_columns = any(
            isinstance(estimator, encoders) or _declares_categories(estimator)
            for estimator in estimators
        )
        modules = [type(estimator).__module__ for estimator in estimators]
        has_imputer = any(module.startswith("sklearn.impute") for module in modules)
        self._allows_nan = has_imputer or get_tags(model).input_tags.allow_nan
        # These libraries reject column names with a bracket, a comma or a colon.
        self._rejects_names = any(module.startswith(("lightgbm", "xgboost")) for module in modules)
        self.weight_param = _find_weight_param(model)
        self.prepare_subset(range(min(table.column_count, 1)))  # validates the addressed columns

    def prepare_subset(self, subset: Sequence[int]) -> tuple[pd.DataFrame, Any]:
        """The DataFrame of `subset`, and an unfitted clone of the estimator adapted to it."""
        table = self.table
        subset = sorted(subset, key=lambda j: self._input_indices[table.labels[j]])
        if self._encodes_columns:
            frame = decode_features(table.select_columns(subset), as_given=True)
            sources, is_value = [table.labels[j] for j in subset], [True] * len(subset)
        else:
            terms = [(j, *term) for j in subset for term in self._encode_column(j).items()]
            names, sources = [name for _, name, _ in terms], [table.labels[j] for j, *_ in terms]
            is_value = [name == str(label) for name, label in zip(names, sources, strict=True)]
            use_names = not self._rejects_names and len(set(names)) == len(names)
            matrix = np.array([values for *_, values in terms]).T
            frame = pd.DataFrame(matrix, columns=names if use_names else None, copy=False)
        return frame, self._adapt_model(ColumnMapping(self._input_labels, sources, is_value))

    def fit_rows(self, frame: pd.DataFrame, model: Any, rows: Array) -> Any:
        """Fit a clone of `model` on `rows`, with the table's weights and groups."""
        table, model, options = self.table, clone(model), {}
        if table.input_rows is not None:
            rows = rows[np.argsort(table.input_rows[rows], kind="stable")]
        inputs, labels = frame.iloc[rows], self.labels[rows]
        if table.weight is not None and self.weight_param:
            options[self.weight_param] = table.weight[rows]
        if table.group is not None:
            for estimator in _iter_group_consumers(model):
                estimator.cv = list(estimator.cv.split(inputs, labels, table.group[rows]))
        with config_context(enable_metadata_routing=False):
            model.fit(inputs, labels, **options)
        return model

    def _adapt_model(self, mapping: ColumnMapping) -> Any:
        model = clone(self.model)
        readers = list(_iter_input_readers(model))
        dropped = set(self._input_labels) - set(mapping.labels)
        for estimator in list_estimators(model):
            is_reader = any(estimator is reader for reader in readers)
            if isinstance(estimator, ColumnTransformer):
                estimator.transformers = [
                    (name, each, mapping.map_selection(k) if is_reader else _drop_names(k, dropped))
                    for name, each, k in estimator.transformers
                ]
            elif is_reader and (params := mapping.map_params(estimator.get_params(deep=False))):
                groups = params.get("interaction_constraints")
                if groups and type(estimator).__module__.startswith("xgboost"):
                    params["interaction_constraints"] = str(groups)  # it reads a list as names
                estimator.set_params(**params)
        return model

    def _encode_column(self, j: int) -> dict[str, Any]:
        values = self.table.to_matrix([j])[0]
        if self.table.categorical[j] or (not self._allows_nan and np.isnan(values).any()):
            return make_named_terms(self.table, j)
        return {str(self.table.labels[j]): values}


def list_estimators(model: Any) -> list[Any]:
    """`model` and all its nested estimators."""
    return [model, *filter(_is_estimator, model.get_params().values())]


def decode_labels(table: Table) -> Array:
    """The target as scikit-learn accepts it."""
    labels: Array = decode_target(table).infer_objects().to_numpy()
    if labels.dtype.kind in "iub" or not table.class_count:
        return labels
    if labels.dtype.kind == "f" and type_of_target(labels) != "continuous":
        return labels
    return labels.astype(str)  # scikit-learn accepts no other dtype for class labels


def check_weight_support(adapter: EstimatorAdapter) -> None:
    if not adapter.weight_param:
        raise SpecError(f"Bad spec: {type(adapter.model).__name__} cannot honour columns.weight")


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and not inspect.isclass(value)


def _declares_categories(estimator: Any) -> bool:
    params = estimator.get_params(deep=False)
    return any(not isinstance(params.get(name), str | None) for name in CATEGORY_PARAMS)


def _list_children(model: Any) -> list[Any]:
    """The estimators that a meta-estimator passes its own input to."""
    params = model.get_params(deep=False)
    members = [*(params.get("estimators") or ()), *(params.get("transformer_list") or ())]
    children = [params.get("estimator"), params.get("regressor"), *(each for _, each in members)]
    return list(filter(_is_estimator, children))


def _iter_input_readers(model: Any) -> Iterator[Any]:
    """The nested estimators whose input has the same columns as that of `model`."""
    if not isinstance(model, Pipeline):
        yield model
        for child in _list_children(model):
            yield from _iter_input_readers(child)
        return
    for step in filter(_is_estimator, model.named_steps.values()):
        yield from _iter_input_readers(step)
        is_imputer = getattr(step, "add_indicator", True) is False
        if not (isinstance(step, OneToOneFeatureMixin) or is_imputer):
            return


def _iter_group_consumers(model: Any) -> Iterator[Any]:
    """The outermost nested estimators that have a splitter of their own that needs groups."""
    if (splitter := getattr(model, "cv", None)) is None:
        is_pipeline = isinstance(model, Pipeline)
        children = model.named_steps.values() if is_pipeline else _list_children(model)
        for child in filter(_is_estimator, children):
            yield from _iter_group_consumers(child)
    elif uses_groups(splitter):
        yield model


def uses_groups(splitter: Any) -> bool:
    """A splitter that does not declare its metadata is assumed to use them."""
    if hasattr(splitter, "get_metadata_routing"):
        return bool(splitter.get_metadata_routing().consumes("split", ["groups"]))
    return hasattr(splitter, "split") and not isinstance(splitter, str)


def _find_weight_param(model: Any) -> str | None:
    """The keyword of `model.fit` that passes weights to the final estimator."""
    if isinstance(model, Pipeline):
        name, final = model.steps[-1]
        return (param := _find_weight_param(final)) and f"{name}__{param}"
    if has_fit_parameter(model, "sample_weight"):
        return "sample_weight"
    if inspect.getfullargspec(inspect.unwrap(model.fit)).varkw is None:
        return None
    params = set(map(_find_weight_param, _list_children(model)))
    return params.pop() if len(params) == 1 else None


def _drop_names(columns: Any, dropped: set[Any]) -> Any:
    """For a later step of a pipeline, whose indices do not refer to the input."""
    if isinstance(columns, str):
        return [] if columns in dropped else columns
    if callable(columns) or isinstance(columns, int | slice):
        return columns
    return [column for column in columns if not isinstance(column, str) or column not in dropped]

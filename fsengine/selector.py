"""`select` as a scikit-learn transformer."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fsengine.api import select
from fsengine.errors import DataError
from fsengine.io.containers import convert_container, get_header, is_frame, take_columns
from fsengine.io.frames import read_arrow_stream
from fsengine.io.sources.sparse import is_sparse
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.array_inputs import attach_columns
from fsengine.spec.nested import expand_field, set_nested_value


class FeatureSelector(SelectorMixin, BaseEstimator):  # type: ignore[misc]
    """Keep the columns that `fsengine.select` selects.

    The parameters are the fields of `Spec`, and None selects the spec's default. A key inside a
    field is a nested parameter, such as `size__max` or `estimator__C`.

    Parameters
    ----------
    search : str, dict or generator function
        How subsets are proposed; `auto` by default.
    fitness : str, dict, estimator or function
        How a named search scores a subset.
    estimator : estimator, str or dict
        The model to select for; by default the built-in ones.
    scoring : str, scorer or callable
        The metric to select for.
    cv : int, dict, splitter or list of index pairs
        The folds. Indices refer to the rows of X.
    tolerance : float
        The fraction of the best skill that a shorter list may give up.
    task : {"classification", "regression"}
        By default inferred from `y`.
    columns : dict
        Roles of X's columns, such as `force`, `time` or `exposure`.
    expect : dict or pandera schema
        A contract that the table must meet.
    dependence : {"auto", "none"}
        Whether to look for repeated entities and serial order among the rows.
    bins : int, str or dict
        The bins of the counting fitnesses and rankers.
    screen : dict
        A ranker (`by`) that narrows the table to its `top` columns first.
    goal : {"minimal", "proven", "all-relevant"}
        Which list to keep.
    size : int or dict
        An exact number of columns, or `min` and `max`.
    confirm : bool or dict
        Whether a named search's winner is tested, and the level `alpha` of all tests.
    assess : bool, int or dict
        Outer folds in which the whole selection is repeated, for an unbiased score.
    leaks : {"auto", "warn", "exclude", "fail"}
        How to handle a column that leaks the target.
    keep_previous : bool
        Keep the features stored in `output` unless the new ones predict significantly better.
    gate : bool or dict
        The conditions for a new selection to replace the one stored in `output`.
    budget : dict
        The maximum `seconds` and `evaluations`.
    seed : int
        Seeds every random choice.
    runner : dict
        `workers` is the number of threads.
    output : str or path
        A directory or URL for the result and checkpoints.
    n_jobs : int
        Overrides `runner.workers`; -1 is all cores, which is also the default.
    random_state : int, RandomState or Generator
        Overrides `seed`.

    Attributes
    ----------
    selection_ : Selection
        The whole result, with a verdict for every column.
    support_ : ndarray of bool
        For each column of X, whether it is kept.
    ranking_ : ndarray of int
        For each column of X, 1 if it is kept, and otherwise its rank from 2, as in `RFE`. Columns
        that were no candidates share the last rank.
    feature_importances_ : ndarray of float
        For each column of X, its `contribution`, or 0 if that is negative or it is not kept. NaN
        for a kept column whose contribution was not measured, as with `confirm=False`.
    n_features_in_ : int
        The number of X's columns.
    feature_names_in_ : ndarray of str
        Their names, where all are strings.

    Examples
    --------
    >>> from fsengine.demo import surface
    >>> table = surface(rows=2000)
    >>> FeatureSelector().fit(table.drop(columns="z"), table["z"]).get_feature_names_out().tolist()
    ['x', 'y']
    """

    __metadata_request__fit: ClassVar = {"groups": True}  # as scikit-learn's group splitters do

    def __init__(
        self,
        search: Any = None,
        fitness: Any = None,
        *,
        estimator: Any = None,
        scoring: Any = None,
        cv: Any = None,
        tolerance: float | None = None,
        task: str | None = None,
        columns: Any = None,
        expect: Any = None,
        dependence: str | None = None,
        bins: Any = None,
        screen: Any = None,
        goal: str | None = None,
        size: Any = None,
        confirm: Any = None,
        assess: Any = None,
        leaks: str | None = None,
        keep_previous: bool | None = None,
        gate: Any = None,
        budget: Any = None,
        seed: int | None = None,
        runner: Any = None,
        output: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.search = search
        self.fitness = fitness
        self.estimator = estimator
        self.scoring = scoring
        self.cv = cv
        self.tolerance = tolerance
        self.task = task
        self.columns = columns
        self.expect = expect
        self.dependence = dependence
        self.bins = bins
        self.screen = screen
        self.goal = goal
        self.size = size
        self.confirm = confirm
        self.assess = assess
        self.leaks = leaks
        self.keep_previous = keep_previous
        self.gate = gate
        self.budget = budget
        self.seed = seed
        self.runner = runner
        self.output = output
        self.n_jobs = n_jobs
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters.

        Parameters
        ----------
        deep : bool
            Whether to add those of nested estimators, and the keys of dicts.
        """
        params: dict[str, Any] = super().get_params(deep)
        if deep:
            for name, field in super().get_params(deep=False).items():
                if isinstance(field, dict):
                    params |= {f"{name}__{key}": value for key, value in field.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, without changing the dicts and estimators that they held.

        Parameters
        ----------
        **params
            Fields, or keys inside them such as `size__max`, whether the field is set or not.

        Raises
        ------
        ValueError
            There is no such parameter.
        """
        names = self.get_params(deep=False)
        nested = [key for key in params if "__" in key and key.partition("__")[0] in names]
        super().set_params(**{key: value for key, value in params.items() if key not in nested})
        for key in sorted(nested):  # a parent comes before its keys
            name, *path = key.split("__")
            field = expand_field(name, getattr(self, name))
            setattr(self, name, set_nested_value(field, path, params[key]))
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Select the columns.

        Parameters
        ----------
        X : frame, array or sparse matrix
            It may hold text, dates and missing values.
        y : Series, array or frame
            The target, matched to X by position. Several columns are several targets, and a
            structured array of an event indicator and a time is a survival target.
        sample_weight : array, optional
            As `columns.weight`.
        groups : array, optional
            As `columns.group`.

        Returns
        -------
        self

        Raises
        ------
        SpecError, DataError
            As for `select`; also if the lengths differ.
        """
        if y is None:
            raise DataError("FeatureSelector requires y to be passed, but the target y is None")
        if not is_frame(X := read_arrow_stream(X)):
            X = check_array(X, "csc", dtype=None, ensure_all_finite=False, ensure_min_samples=2)
        validate_data(self, get_header(X), skip_check_array=True)

        arrays = {"target": y, "weight": sample_weight, "group": groups}
        arrays = {role: values for role, values in arrays.items() if values is not None}
        data, fields = attach_columns(X, arrays, self.columns)
        self.selection_ = select(data, progress=False, **self._get_spec_fields() | fields)
        count = self.n_features_in_
        labels = data.columns[:count] if isinstance(data, pd.DataFrame) else pd.RangeIndex(count)
        self._set_column_attributes(labels)
        return self

    def _get_spec_fields(self) -> dict[str, Any]:
        fields = self.get_params(deep=False)
        if (n_jobs := fields.pop("n_jobs")) is not None:
            runner = expand_field("runner", self.runner)
            fields["runner"] = set_nested_value(runner, ["workers"], effective_n_jobs(n_jobs))
        if isinstance(
            state := fields.pop("random_state"), np.random.RandomState | np.random.Generator
        ):
            state = int.from_bytes(state.bytes(4))
        return fields if state is None else fields | {"seed": state}

    def _set_column_attributes(self, labels: pd.Index) -> None:
        selection = self.selection_
        self.support_ = np.asarray(labels.isin(selection.features))
        order = labels.get_indexer(pd.Index(selection.ranking, dtype=object))
        order = order[(order >= 0) & ~self.support_[order]]  # -1 is an index level or a role
        self.ranking_ = np.where(self.support_, 1, len(order) + 2)
        self.ranking_[order] = np.arange(len(order)) + 2
        gains = {row["column"]: row.get("contribution", np.nan) for row in selection.verdicts}
        self.feature_importances_ = np.zeros(len(labels))
        kept_gains = [gains[label] for label in labels[self.support_]]
        self.feature_importances_[self.support_] = np.maximum(kept_gains, 0)

    def transform(self, X: Any) -> Any:
        """Reduce a table to the selected columns, in the input's order.

        Parameters
        ----------
        X : frame, array or sparse matrix
            With the columns that `fit` saw. A frame with names may lack those that are not kept.

        Returns
        -------
        array, sparse matrix or frame
            After `set_output`, a frame whose columns keep their types.

        Raises
        ------
        NotFittedError
            Before `fit`.
        ValueError
            A selected column is missing, or the columns differ otherwise from those that `fit` saw.
        """
        check_is_fitted(self)
        container = self._get_output_container()
        if is_frame(X := read_arrow_stream(X)):
            # The mixin would convert the whole frame to one array, which fails on text and dates.
            return convert_container(take_columns(X, self._find_selected_indices(X)), container)
        # The mixin's own wrapper for `set_output` would give an object array's columns no types.
        selected = SelectorMixin.transform.__wrapped__(self, X)
        if container == "default" or is_sparse(selected):
            return selected
        return convert_container(pd.DataFrame(selected).infer_objects(), container)

    def inverse_transform(self, X: Any) -> Any:
        """Put the selected columns back at their input indices, with zeros in all others.

        Parameters
        ----------
        X : frame, array or sparse matrix
            As `transform` returns it. It may hold text and missing values.

        Returns
        -------
        array or sparse matrix

        Raises
        ------
        NotFittedError
            Before `fit`.
        ValueError
            The number of columns differs from the number selected.
        """
        support = self.get_support()
        if is_sparse(X):
            return super().inverse_transform(X)
        X = convert_container(X, "default") if is_frame(X := read_arrow_stream(X)) else X
        X = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_features=0)
        if X.shape[1] != support.sum():
            raise ValueError(f"X has {X.shape[1]} columns, but {support.sum()} were selected")
        restored = np.zeros((len(X), len(support)), X.dtype)
        restored[:, support] = X
        return restored

    def _find_selected_indices(self, frame: Any) -> list[int]:
        header, names = get_header(frame), getattr(self, "feature_names_in_", None)
        labels = header.columns
        if names is not None and labels.is_unique:
            selected = names[self.support_]
            if set(selected) <= set(labels) < set(names):
                return [int(index) for index in labels.get_indexer(selected)]
        validate_data(self, header, skip_check_array=True, reset=False)
        return [int(index) for index in np.flatnonzero(self.support_)]

    def _get_output_container(self) -> str:
        """Return what `set_output` chose, or else scikit-learn's global setting."""
        container = getattr(self, "_sklearn_output_config", {}).get("transform")
        return str(container or get_config()["transform_output"])

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

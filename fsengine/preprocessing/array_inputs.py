"""Targets and roles that are passed as arrays, as in `select(X, y)`."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fsengine.errors import DataError
from fsengine.io.frames import convert_to_frame
from fsengine.io.sources.opening import collect_frame
from fsengine.io.sources.sparse import SparseTable, is_sparse
from fsengine.kernels.arrays import Array
from fsengine.spec import Spec


def is_array_like_target(target: Any, data: Any) -> bool:
    """Whether `target` holds the target's values, as opposed to labels of columns of `data`."""
    if isinstance(target, list | tuple | pd.Index):
        row_count = data.shape[0] if hasattr(data, "shape") else None  # unknown for a lazy frame
        if not isinstance(row_count, int) or row_count != len(target):
            return False
        is_arrow = isinstance(data, pa.Table | pa.RecordBatch)
        labels = set(data.column_names if is_arrow else getattr(data, "columns", ()))
        are_labels = all(isinstance(item, Hashable) and item in labels for item in target)
        return not are_labels or len(set(target)) < row_count
    return hasattr(target, "__len__") and not isinstance(target, str | bytes | dict | set)


def check_index_alignment(data: Any, target: Any) -> None:
    """Reject a permuted index, which pandas would align by label and scikit-learn by position."""
    if not isinstance(data, pd.DataFrame) or not isinstance(target, pd.Series | pd.DataFrame):
        return
    index = data.index
    if (
        len(data) == len(target)
        and not index.equals(target.index)
        and target.index.isin(index).all()
    ):
        raise DataError(
            "X and y have the same index in another order; pass y.loc[X.index] to match the rows "
            "by label, or y.to_numpy() to match them by position"
        )


def attach_columns(
    data: Any, values_by_role: dict[str, Any], declared_roles: Any = None
) -> tuple[Any, dict[str, Any]]:
    """Return a shallow copy of `data` with each role's values as columns, aligned by position.

    Also return the spec's fields that name them: `target`, and `columns` if there are other roles.
    `declared_roles` is the caller's own `columns`, which the latter extends.
    """
    if is_sparse(data):
        frame = pd.DataFrame(index=range(data.shape[0]))
        frame, fields = attach_columns(frame, values_by_role, declared_roles)
        return SparseTable(data, frame), fields
    if isinstance(data, np.ndarray) and data.ndim == 2:
        data = pd.DataFrame(data, copy=False)
    frame = (data if isinstance(data, pd.DataFrame) else collect_frame(data)).copy(deep=False)
    row_count, labels = len(frame), dict[str, Any]()
    if isinstance(target := values_by_role["target"], np.ndarray) and target.dtype.names:
        values_by_role = values_by_role | _split_survival_target(target)
    for role, values in values_by_role.items():
        values = values.toarray() if is_sparse(values) else values
        columns = _split_columns(values, role)
        if len(columns) != 1 and role != "target":
            raise DataError(f"The {role} must be one column, and has {len(columns):,}")
        if any(len(column) != row_count for column in columns.values()):
            raise DataError(f"X has {row_count:,} rows, but the {role} has {len(values):,}")
        if len(columns) > 1:  # a training fold can lack a rare label of a multilabel target
            columns = {k: v for k, v in columns.items() if _is_learnable(v)} or columns
        is_outcome = role in ("target", "event")
        added = [_add_column(frame, label, column, is_outcome) for label, column in columns.items()]
        labels[role] = added[0] if len(added) == 1 else added
    fields = {"target": labels.pop("target")}
    if labels:
        roles = dict(declared_roles or {}) | labels
        if "group" in labels:  # it is no column of `data`, so it must not become a feature
            declared = Spec.parse(fields | {"columns": roles}).columns
            roles["ignore"] = [*declared.ignore, labels["group"]]
        fields["columns"] = roles
    return frame, fields


def _split_survival_target(target: Array) -> dict[str, pd.Series]:
    """Split a structured array of an event indicator and a time, as scikit-survival uses."""
    fields = [pd.Series(target[name].ravel(), name=name) for name in target.dtype.names or ()]
    fields.sort(key=lambda field: (field.dtype != bool, not field.isin([0, 1]).all()))
    if len(fields) != 2 or not fields[0].isin([0, 1]).all():
        raise DataError(
            "A structured target must have two fields, a boolean event indicator and a time; "
            "pass several targets as a frame or a 2-D array"
        )
    return {"event": fields[0], "target": fields[1]}


def _is_learnable(target: pd.Series) -> bool:
    """Whether at least 2 rows differ from the mode: one to train on and one to validate on."""
    counts = (target.dropna().astype(str) if target.dtype == object else target).value_counts()
    return bool(counts.iloc[1:].sum() >= 2)


def _split_columns(values: Any, role: str) -> dict[str, pd.Series]:
    if hasattr(values, "columns"):
        return {str(label): column for label, column in convert_to_frame(values).items()}
    name = getattr(values, "name", None)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = convert_to_frame(pa.table({role: values})).iloc[:, 0]
    elif hasattr(values, "to_arrow"):  # a Polars Series
        values = convert_to_frame(values.to_frame()).iloc[:, 0]
    elif hasattr(values, "to_pandas"):  # such as an xarray DataArray
        values = values.to_pandas()
    if not isinstance(values, pd.Series | pd.api.extensions.ExtensionArray):
        values = np.asarray(values, object if isinstance(values, list | tuple) else None)
        if values.ndim not in (1, 2) or values.dtype.names:
            raise DataError(f"The {role} must have one value for each row")
        if values.ndim == 2 and values.shape[1] != 1:
            return {
                f"{role}_{k}": pd.Series(column).infer_objects()
                for k, column in enumerate(values.T)
            }
        values = pd.Series(values.ravel()).infer_objects()
    return {name if name and isinstance(name, str) else role: pd.Series(values)}


def _add_column(frame: pd.DataFrame, label: str, column: pd.Series, is_outcome: bool) -> str:
    """Return the label used.

    An outcome reuses an equal column, as in `select(table, table["price"])`, since a copy would
    leak it. A column that is also passed as weights or groups remains a candidate.
    """
    column = column.set_axis(frame.index)
    while label in frame.columns or label in frame.index.names:
        if is_outcome and label in frame.columns and frame[label].equals(column):
            return label
        label += "_"
    frame[label] = column.array
    return label

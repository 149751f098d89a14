"""Conversions between pandas, Arrow and Polars frames."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.errors import DataError
from fsengine.io.arrow_types import convert_to_arrow, normalize_table
from fsengine.io.column_names import NO_HEADER_HINT, ColumnResolver
from fsengine.io.limits import check_shape

MAX_EXACT_INTEGER = 2**53  # in float64


class ColumnOptions(NamedTuple):
    as_text: Collection[Any]  # columns that are not parsed
    only: Collection[Any] | None  # if given, only these are parsed, and only losslessly


def convert_to_frame(data: Any) -> pd.DataFrame:
    """Convert a pandas, Arrow or Polars frame to pandas, and validate its columns."""
    if not isinstance(data, pd.DataFrame):
        if not hasattr(data, "__arrow_c_stream__"):
            expected = "a path, or a pandas, Arrow or Polars frame"
            raise DataError(f"The data must be {expected}, not {type(data).__name__}")
        data = convert_arrow_to_pandas(convert_to_arrow(data))
    check_shape(0, data.shape[1])  # the row limit applies to the sample
    check_unique_labels(data.columns.tolist())
    return data


def read_arrow_stream(data: Any) -> Any:
    """Return a record batch, a reader or a DuckDB relation as a table, and anything else as is."""
    is_stream = hasattr(data, "__arrow_c_stream__")
    is_frame = isinstance(data, pd.DataFrame | pa.Table) or hasattr(type(data), "collect_schema")
    return pa.table(data) if is_stream and not is_frame else data


def convert_arrow_to_pandas(table: pa.Table, exact: bool = False) -> pd.DataFrame:
    """Convert `table`, turning a stored named index into columns.

    With `exact`, the index stays an index and the columns keep their Arrow types.
    """

    def map_type(data_type: Any) -> Any:
        # Nested values are never features, and not all of them convert to Python objects.
        is_kept = not pa.types.is_dictionary(data_type) if exact else pa.types.is_nested(data_type)
        return pd.ArrowDtype(data_type) if is_kept else None

    check_unique_labels(table.column_names)
    table = normalize_table(table)
    mapper = map_type if exact or any(map(pa.types.is_nested, table.schema.types)) else None
    frame = table.to_pandas(date_as_object=False, split_blocks=True, types_mapper=mapper)
    for label, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and has_long_integers(column) and label in frame and not exact:
            frame[label] = convert_to_series(column).array
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels and not exact else frame


def convert_to_series(column: Any) -> pd.Series:
    """By default integers with nulls become floats, in which 19-digit keys would be equal."""
    is_inexact = column.null_count and has_long_integers(column)
    series: pd.Series = column.to_pandas(types_mapper=pd.ArrowDtype if is_inexact else None)
    return series


def has_long_integers(column: Any) -> bool:
    """Whether an Arrow column has integers that float64 would round."""
    if not pa.types.is_integer(column.type) or column.null_count == len(column):
        return False
    return bool(max(map(abs, pc.min_max(column).as_py().values())) > MAX_EXACT_INTEGER)


def get_index_columns(frame: pd.DataFrame) -> dict[Hashable, pd.Series]:
    """Return the named index levels that no column shadows."""
    return {
        name: pd.Series(frame.index.get_level_values(level), frame.index)
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    }


def convert_pandas_to_arrow(frame: pd.DataFrame) -> pa.Table:
    """Convert `frame`, casting columns of mixed types to strings."""
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column, from_pandas=True))
        except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:
            columns.append(cast_to_string(column))
    return pa.table(columns, names=[str(label) for label in frame.columns])


def cast_to_string(column: pd.Series) -> Any:
    """Apply `str` to each cell, preserving nulls."""
    cells = column.astype(object).map(str, na_action="ignore").astype(object)
    return pa.array(cells, pa.large_string(), from_pandas=True)


def check_unique_labels(labels: Iterable[Any]) -> None:
    counts = Counter(labels)
    if duplicates := [label for label, count in counts.items() if count > 1]:
        if ColumnResolver(counts).has_value_like_labels:
            message = "More than one column has the same name, and some look like values"
            raise DataError(f"{message}; {NO_HEADER_HINT}")
        raise DataError(f"More than one column is named {', '.join(map(repr, duplicates[:10]))}")

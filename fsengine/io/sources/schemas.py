"""Unification of column types across the batches and files of a source."""

import json
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

from fsengine.errors import DataError, format_errors

type ColumnTypes = dict[str, pa.DataType]


class MixedTypesError(DataError):
    """The batches have incompatible types for `columns`."""

    columns: Sequence[str] = ()


def is_text_type(dtype: Any) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def get_value_type(dtype: Any) -> Any:
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def get_columns(batch: Any) -> dict[str, Any]:
    return dict(zip(batch.column_names, batch.columns, strict=True))


def get_batch_types(batch: pa.Table) -> ColumnTypes:
    """Report all-null columns as the null type, because their inferred type is arbitrary."""
    return {
        label: pa.null() if column.null_count == len(column) else column.type
        for label, column in get_columns(batch).items()
    }


def _promote_types(left: Any, right: Any) -> Any:
    """Return a type that can represent the values of both types, or None."""
    if left is None or left == right:
        return left
    pair = [left, right]
    if pa.null() not in pair and not all(map(pa.types.is_dictionary, pair)):
        pair = [get_value_type(dtype) for dtype in pair]
    if not all(map(pa.types.is_date, pair)):
        pair = [pa.timestamp("s") if pa.types.is_date(dtype) else dtype for dtype in pair]
    if all(map(pa.types.is_timestamp, pair)) and pair[0] != pair[1]:
        # Nanoseconds overflow in 2262. A time with no zone is taken as UTC, as in a window.
        zones = {dtype.tz for dtype in pair}
        return pa.timestamp("us", zones.pop() if len(zones) == 1 else "UTC")
    is_exact = all(pa.types.is_integer(dtype) or pa.types.is_decimal(dtype) for dtype in pair)
    needs_decimal = any(dtype == pa.uint64() or pa.types.is_decimal(dtype) for dtype in pair)
    if is_exact and needs_decimal and not all(map(pa.types.is_unsigned_integer, pair)):
        # Arrow would promote int64 to a decimal of too few digits, and uint64 to int64.
        pair = [pa.decimal128(20) if pa.types.is_integer(dtype) else dtype for dtype in pair]
    try:
        schemas = [pa.schema({"": dtype}) for dtype in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowTypeError, pa.ArrowInvalid:
        return None


def unify_types(
    batch_types: Iterable[tuple[str, ColumnTypes]], declared: Collection[str] = ()
) -> ColumnTypes:
    """Return one type per column, given the file name and the types of each batch, in order.

    Raises MixedTypesError if promotion fails, and DataError if a column that is not `declared` is
    absent from some file on: it would be selected, and then be missing from new data.
    """
    files_by_type: dict[str, dict[Any, list[str]]] = {}
    file_indices: dict[str, int] = {}
    for file, types in batch_types:
        file_indices.setdefault(file, len(file_indices))
        for label, dtype in types.items():
            files_by_type.setdefault(label, {}).setdefault(dtype, []).append(file)
    unified, missing, mixed, all_files = {}, [], {}, list(file_indices)
    for label, files in files_by_type.items():
        unified[label] = reduce(_promote_types, files)
        examples = [(dtype, names[0]) for dtype, names in files.items() if dtype != pa.null()]
        indices = {file_indices[name] for names in files.values() for name in names}
        if examples and max(indices) < len(indices) < len(all_files) and label not in declared:
            lacking = all_files[len(indices)]
            missing.append(f"{label!r} is in {examples[0][1]} but not in {lacking} or after it")
        elif unified[label] is None:
            mixed[label] = f"{label!r} is " + " but ".join(f"{k} in {v}" for k, v in examples)
    if not missing and not mixed:
        return unified
    message = format_errors("The table's parts have different schemas", [*missing, *mixed.values()])
    message += "\nFix the files, or list such a column in columns.ignore."
    if missing:
        raise DataError(message)
    error = MixedTypesError(message)
    error.columns = list(mixed)
    raise error


def fill_null_types(types: ColumnTypes, batch: pa.Table) -> ColumnTypes:
    """Give columns that are null in every batch the type that they have in `batch`."""
    fields = (field for field in batch.schema if types.get(field.name) == pa.null())
    return types | {field.name: field.type for field in fields}


def cast_column(column: Any, dtype: Any) -> pa.ChunkedArray:
    if column.type != dtype:
        is_empty = column.null_count == len(column)
        # Callers only widen types, so the unchecked cast cannot overflow.
        column = pa.nulls(len(column), dtype) if is_empty else column.cast(dtype, safe=False)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def cast_batch(batch: pa.Table, types: ColumnTypes) -> pa.Table:
    present, nulls = get_columns(batch), pa.nulls(batch.num_rows)
    columns = {label: cast_column(present.get(label, nulls), types[label]) for label in types}
    return pa.table(columns, metadata=get_pandas_metadata(batch.schema, types))


def get_pandas_metadata(schema: pa.Schema, types: ColumnTypes) -> dict[str, str] | None:
    """Return the pandas metadata of `schema`, without the columns whose type `types` changes."""
    if not (metadata := schema.pandas_metadata):
        return None
    unchanged = {field.name for field in schema if types.get(field.name) == field.type != pa.null()}
    metadata["columns"] = [
        entry
        for entry in metadata["columns"]
        if entry.get("field_name", entry["name"]) in unchanged
    ]
    metadata["index_columns"] = [
        index
        for index in metadata["index_columns"]
        if isinstance(index, dict) or index in unchanged
    ]
    return {"pandas": json.dumps(metadata)}

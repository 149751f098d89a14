"""The one conversion of Arrow types, which every source's columns pass through.

Arrow cannot filter, hash or convert to pandas every type that it can store. After the conversion
it can, and no value has changed, except for intervals and infinite dates.
"""

import sys
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import polars

DAYS_PER_MONTH = 30  # as when PostgreSQL and DuckDB compare intervals
_DATE_RANGE = np.array(["0001-01-01", "10000-01-01"], "datetime64[D]")  # Python's, end exclusive
_INT128 = pa.decimal256(39, 0)  # decimal128 has one digit too few
_REPLACEMENTS = frozendict({
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.float16(): pa.float32(),
    pa.month_day_nano_interval(): pa.duration("us"),
})  # fmt: skip


def normalize_type(dtype: Any) -> Any:
    """Return the type of the column that `normalize_column` makes from one of `dtype`."""
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, normalize_type(dtype.value_type), dtype.ordered)
    if pa.types.is_run_end_encoded(dtype):
        return normalize_type(dtype.value_type)
    if pa.types.is_decimal32(dtype) or pa.types.is_decimal64(dtype):
        return pa.decimal128(dtype.precision, dtype.scale)
    if isinstance(dtype, pa.BaseExtensionType):
        if dtype.extension_name.startswith(("pandas.", "arrow.uuid")):  # pandas converts these
            return dtype
        return pa.bool_() if dtype == pa.bool8() else normalize_type(dtype.storage_type)
    if dtype.num_fields:
        return _normalize_nested_type(dtype)
    return _REPLACEMENTS.get(dtype, dtype)


def _normalize_nested_type(dtype: Any) -> Any:
    fields = [dtype.field(index) for index in range(dtype.num_fields)]
    # Arrow has no cast from an interval, and a nested value is never a feature.
    normalized = [
        field if pa.types.is_interval(field.type) else field.with_type(normalize_type(field.type))
        for field in fields
    ]
    if normalized == fields or pa.types.is_union(dtype):
        return dtype
    if pa.types.is_map(dtype):
        return pa.map_(*normalized[0].type.fields)
    return pa.struct(normalized) if pa.types.is_struct(dtype) else pa.large_list(normalized[0])


def normalize_column(column: Any) -> pa.ChunkedArray:
    """Convert an array or a chunked array. Dates outside the years 1 to 9999 become null."""
    column = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
    if (dtype := normalize_type(column.type)) != column.type:
        column = pa.chunked_array([_convert_chunk(chunk, dtype) for chunk in column.chunks], dtype)
    if pa.types.is_dictionary(dtype) and any(k.dictionary.null_count for k in column.chunks):
        return column.cast(dtype.value_type).dictionary_encode().cast(dtype)  # for pandas
    if pa.types.is_date(dtype) or (pa.types.is_timestamp(dtype) and dtype.unit != "ns"):
        return _mask_infinite_dates(column)
    return column


def normalize_table(table: Any) -> pa.Table:
    """Apply `normalize_column` to each column of a table or a record batch."""
    columns = list(map(normalize_column, table.columns))
    return pa.table(columns, table.column_names, metadata=table.schema.metadata)


def _convert_chunk(chunk: Any, dtype: Any) -> Any:
    if pa.types.is_run_end_encoded(chunk.type):
        return _convert_chunk(pc.run_end_decode(chunk), dtype)
    if isinstance(chunk, pa.ExtensionArray):
        return _convert_chunk(chunk.storage, dtype)
    if not pa.types.is_interval(chunk.type):
        return chunk.cast(dtype)
    parts = np.frombuffer(chunk.buffers()[1] or b"", "i4,i4,i8", chunk.offset + len(chunk))
    months, days, nanoseconds = (parts[k][chunk.offset :].astype(int) for k in ("f0", "f1", "f2"))
    microseconds = (months * DAYS_PER_MONTH + days) * 86_400_000_000 + nanoseconds // 1000
    return pa.array(microseconds, dtype, mask=np.asarray(chunk.is_null()))


def _mask_infinite_dates(column: Any) -> Any:
    """PostgreSQL and DuckDB export the dates `infinity` and `-infinity` as extreme integers."""
    is_days = column.type == pa.date32()
    ticks = column.cast(pa.int32() if is_days else pa.int64())
    unit = "D" if is_days else getattr(column.type, "unit", "ms")
    start, end = _DATE_RANGE.astype(f"datetime64[{unit}]").astype(int).tolist()
    if all(k is None or start <= k < end for k in pc.min_max(ticks).as_py().values()):
        return column
    return pc.if_else(pc.and_(pc.greater_equal(ticks, start), pc.less(ticks, end)), column, None)


def convert_to_arrow(data: Any) -> pa.Table:
    """Convert a Polars DataFrame, or any object with `__arrow_c_stream__`, to a table."""
    is_polars = isinstance(data, getattr(sys.modules.get("polars"), "DataFrame", ()))  # no import
    if not is_polars:
        return data if isinstance(data, pa.Table) else pa.table(data)
    # Polars exports its 128-bit integers in a private format, so they are passed as text.
    dtypes = {name: _replace_int128(dtype) for name, dtype in data.schema.items()}
    changed = {name: dtype for name, dtype in dtypes.items() if dtype != data.schema[name]}
    table = data.cast(changed).to_arrow()
    for name, dtype in changed.items():
        if not dtype.is_nested():
            table = table.set_column(data.get_column_index(name), name, table[name].cast(_INT128))
    return table


def _replace_int128(dtype: Any) -> Any:
    match dtype:
        case polars.Int128() | polars.UInt128():
            return polars.String()
        case polars.List():
            return polars.List(_replace_int128(dtype.inner))
        case polars.Array():
            return polars.Array(_replace_int128(dtype.inner), dtype.size)
        case polars.Struct():
            return polars.Struct({name: _replace_int128(inner) for name, inner in dtype})
    return dtype

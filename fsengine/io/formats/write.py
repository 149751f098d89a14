"""Write frames atomically to one file, in the format that its suffix names."""

import json
import posixpath
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json
lazy from pyarrow import parquet

from fsengine.errors import SpecError
from fsengine.io.frames import convert_pandas_to_arrow
from fsengine.io.storage import open_atomic

SUFFIXES = (".parquet", ".feather", ".csv", ".tsv", ".jsonl")
JSON_BATCH_CELLS = 200_000  # held as Python objects at a time


def write_table(frame: pd.DataFrame, location: str) -> None:
    write_frames([frame], location)


def write_frames(frames: Iterable[pd.DataFrame], location: str) -> None:
    """Stream one or more frames that have the same columns and types."""
    suffix = posixpath.splitext(location)[1].lower()
    if suffix not in SUFFIXES:
        raise SpecError(f"Cannot write {location}: its name must end in {', '.join(SUFFIXES)}")
    with open_atomic(location) as file:
        if suffix in (".parquet", ".feather"):
            tables = (pa.Table.from_pandas(f, None, any(f.index.names) or None) for f in frames)
            _write_arrow(tables, file, is_parquet=suffix == ".parquet")
            return
        for index, frame in enumerate(frames):
            frame = frame.reset_index() if any(frame.index.names) else frame
            if suffix == ".jsonl":
                _write_json_lines(convert_pandas_to_arrow(frame), file)
            else:
                for label in frame.columns[frame.dtypes == pd.ArrowDtype(pa.uuid())]:
                    frame[label] = pa.array(frame[label]).to_pylist()  # pandas would write bytes
                separator = "," if suffix == ".csv" else "\t"
                frame.to_csv(file, sep=separator, index=False, header=not index)


def _write_json_lines(table: pa.Table, file: IO[bytes]) -> None:
    """DataFrame.to_json would round floats to 15 decimal places, and times to milliseconds."""
    table = pa.table(list(map(_prepare_json_column, table.columns)), table.column_names)
    encode = partial(to_json, inf_nan_mode="strings", bytes_mode="base64", serialize_unknown=True)
    for batch in table.to_batches(JSON_BATCH_CELLS // max(table.num_columns, 1)):
        file.writelines(encode(record) + b"\n" for record in batch.to_pylist())


def _prepare_json_column(column: Any) -> Any:
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_duration(column.type):
        return pa.array(column.to_pandas().map(pd.Timedelta.isoformat, "ignore"), from_pandas=True)
    if pa.types.is_timestamp(column.type):
        date_format = "%Y-%m-%dT%H:%M:%S" + ("Z" if column.type.tz else "")
        return pc.strftime(column.cast(pa.timestamp(column.type.unit)), date_format)
    return column


def _write_arrow(tables: Iterator[pa.Table], file: IO[bytes], is_parquet: bool) -> None:
    head = list(islice(tables, 2))
    schema = _make_schema(head[0], is_parquet, has_more_batches=len(head) > 1)
    if is_parquet:
        writer = parquet.ParquetWriter(file, schema)
    else:
        writer = pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression="lz4"))
    with writer:
        for table in chain(head, tables):
            writer.write_table(table.cast(schema))


def _make_schema(table: pa.Table, is_parquet: bool, has_more_batches: bool) -> pa.Schema:
    """Return the file's schema, which must admit the nulls and categories of later batches."""
    metadata = table.schema.pandas_metadata
    for entry in metadata["columns"]:
        # Readers should get pandas' default dtypes, but nullable integers must not become floats.
        dtype = entry["numpy_type"]
        if dtype.endswith("[pyarrow]") or (has_more_batches and dtype == "object"):
            column = table[entry["field_name"]]
            is_nullable = column.null_count or has_more_batches
            dtype = "boolean" if is_nullable and column.type == pa.bool_() else "object"
            if is_nullable and pa.types.is_integer(column.type):
                dtype = str(column.type).replace("u", "U").replace("int", "Int")
            entry["numpy_type"] = dtype
    fields = list(table.schema)
    for index, field in enumerate(fields):
        if has_more_batches and pa.types.is_dictionary(field.type):
            widened = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            # Feather allows only one dictionary per column.
            fields[index] = field.with_type(widened if is_parquet else field.type.value_type)
    return pa.schema(fields, {"pandas": json.dumps(metadata)})

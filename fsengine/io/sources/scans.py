"""Single-partition sources that execute their own query: Polars, Dask and pandas frames."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa
lazy import polars

from fsengine.io.arrow_types import convert_to_arrow
from fsengine.io.frames import cast_to_string, check_unique_labels, convert_pandas_to_arrow
from fsengine.io.sources.schemas import get_value_type, is_text_type
from fsengine.io.sources.stream import ColumnRequest, SinglePartition, Stream, get_batch_size
from fsengine.io.sources.window import WindowFilter, find_window_column, get_lower_bound
from fsengine.spec.source import Window

# Yields batches of the given columns. It may skip rows that the filter excludes.
type ScanFunction = Callable[[list[str], WindowFilter | None], Iterator[Any]]


def open_scan(
    name: str, schema: pa.Schema, scan: ScanFunction, window: Window | WindowFilter | None
) -> Stream:
    """Open `scan` as a stream. A Window costs an extra scan of its column, to find its start."""
    labels = schema.names
    check_unique_labels(labels)
    if isinstance(window, Window):
        batches = scan([find_window_column(window, labels)], None)
        window = WindowFilter.from_batches(window, chain([schema.empty_table()], batches))
    window_labels = [find_window_column(window.window, labels)] if window else []

    def iter_batches(request: ColumnRequest) -> Iterator[pa.Table]:
        columns = list(dict.fromkeys(request.select_labels(labels) + window_labels)) or labels[:1]
        batch = None
        for batch in scan(columns, window):
            mask = window.get_mask(batch) if window else None
            for label in request.mixed:
                text = cast_to_string(batch[label].to_pandas(integer_object_nulls=True))
                batch = batch.set_column(batch.column_names.index(label), label, text)
            yield request.project_batch(batch, labels, mask)
        if batch is None:
            yield request.project_batch(schema.empty_table(), labels)

    return Stream([SinglePartition(name, iter_batches)], columns=labels, window_filter=window)


def open_polars(frame: Any, window: Window | None) -> Stream:
    schema = convert_to_arrow(frame.clear().collect()).schema

    def scan_columns(columns: list[str], window_filter: WindowFilter | None) -> Iterator[Any]:
        query = frame
        if window_filter:
            field = schema.field(find_window_column(window_filter.window, schema.names))
            values = polars.selectors.by_name(field.name).as_expr()
            if getattr(field.type, "tz", None):
                values = values.dt.convert_time_zone("UTC")
            elif is_text_type(get_value_type(field.type)):
                values = values.cast(polars.String)
            query = query.filter(
                values >= polars.lit(get_lower_bound(window_filter.start, field.type))
            )
        query = query.select(polars.selectors.by_name(columns))
        for batch in query.collect_batches(chunk_size=get_batch_size(len(columns))):
            yield convert_to_arrow(batch)

    return open_scan("the LazyFrame", schema, scan_columns, window)


def open_dask(frame: Any, window: Window | None) -> Stream:
    """Compute one Dask partition at a time, on the scheduler that the user has configured."""
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    labels = {str(label): label for label in frame.columns}

    def scan_columns(columns: list[str], _: WindowFilter | None) -> Iterator[Any]:
        for partition in frame[[labels[name] for name in columns]].to_delayed():
            yield from _iter_frame_batches(partition.compute())

    schema = pa.schema(dict.fromkeys(labels, pa.null()))
    return open_scan("the Dask frame", schema, scan_columns, window)


def open_frame(frame: pd.DataFrame) -> Stream:
    def iter_batches(request: ColumnRequest) -> Iterator[pa.Table]:
        return _iter_frame_batches(select_frame_columns(frame, request))

    return Stream([SinglePartition("the frame", iter_batches)], row_count=len(frame))


def select_frame_columns(frame: pd.DataFrame, request: ColumnRequest) -> pd.DataFrame:
    return frame.loc[:, frame.columns.isin(request.select_labels(frame.columns))]


def _iter_frame_batches(frame: pd.DataFrame) -> Iterator[pa.Table]:
    batch_size = get_batch_size(frame.shape[1])
    for start in range(0, len(frame), batch_size):
        yield convert_pandas_to_arrow(frame.iloc[start : start + batch_size])


def to_arrow_column(values: Any) -> Any:
    """Convert Python values to Arrow. Mixed types, which SQLite allows, become text."""
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:
        return cast_to_string(pd.Series(values, dtype=object))

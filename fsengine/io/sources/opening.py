"""Dispatch from a `Source` or a lazy frame to the reader that opens it as a `Stream`."""

import posixpath
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain, compress, islice
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

import pandas as pd
import pyarrow as pa
import xxhash

from fsengine.errors import DataError, Message, SpecError, get_message, redact_messages
from fsengine.io.column_names import ColumnResolver
from fsengine.io.formats.read import read_batches
from fsengine.io.frames import convert_to_frame
from fsengine.io.sources import schemas
from fsengine.io.sources.listing import (
    SourceFile,
    detect_columnar_format,
    find_files,
    get_natural_key,
    is_delta_table,
)
from fsengine.io.sources.scans import open_dask, open_polars, open_scan
from fsengine.io.sources.stream import ColumnRequest, SourceUnavailableError, Stream
from fsengine.io.sources.window import WindowFilter
from fsengine.io.storage import resolve_location, translate_storage_errors
from fsengine.spec.source import Source, Window
from fsengine.spec.urls import is_redacted
lazy from fsengine.io.sources.columnar import open_columnar_files, open_dataset
lazy from fsengine.io.sources.database import Database, SQLite, resolve_url
lazy from fsengine.io.sources.delta import read_snapshot
lazy from fsengine.io.sources.postgresql import PostgreSQL


def open_source(source: Source, options: dict[str, Any] | None = None) -> Stream:
    """`options` are fsspec storage options, or a database login."""
    if any(map(is_redacted, [*source.paths, source.database or ""])):
        raise DataError("The URL was stored without its private parts; pass the table or full URL")
    if source.is_database:
        if not find_spec("sqlalchemy"):
            raise SpecError("Bad spec: data.database needs fsengine's extra `sql`")
        return _open_database(source, options)
    if not source.paths:
        raise SpecError("Bad spec: data: needs a path, or a database with a table or query")
    try:
        with translate_storage_errors():
            if any(path.startswith(("http://", "https://")) for path in source.paths):
                return _open_downloads(source, options)
            if len(source.paths) == 1 and is_delta_table(source.paths[0], options):
                return _open_delta(source, options)
            return _open_files(find_files(source.paths, options), source, options)
    except PermissionError:
        raise DataError(f"Cannot read {source.path}: permission denied") from None
    except FileNotFoundError:
        raise SourceUnavailableError(f"Cannot read {source.path}: a file vanished") from None


def _open_database(source: Source, login: dict[str, Any] | None) -> Stream:
    url = resolve_url(source, login or {})
    if (backend := url.get_backend_name()) == "postgresql" and find_spec("adbc_driver_postgresql"):
        return PostgreSQL(url, source).open_stream()
    return (SQLite if backend == "sqlite" else Database)(url, source).open_stream()


def open_lazy_frame(data: Any, window: Window | None) -> Stream | None:
    """Open a Polars LazyFrame, a pyarrow Dataset or a Dask frame; return None for other types."""

    def is_instance(module: str, name: str) -> bool:  # does not import the module
        return isinstance(data, getattr(sys.modules.get(module), name, ()))

    if is_instance("polars", "LazyFrame"):
        return open_polars(data, window)
    if is_instance("dask.dataframe", "DataFrame"):
        return open_dask(data, window)
    return open_dataset(data, window) if is_instance("pyarrow.dataset", "Dataset") else None


def collect_frame(data: Any) -> pd.DataFrame:
    """Materialize an eager or lazy frame as pandas."""
    stream = open_lazy_frame(data, None)
    return convert_to_frame(data if stream is None else _concat_batches(stream, ColumnRequest()))


def check_source_exists(source: Source | None) -> None:
    """Fail early on missing local paths, before a server or a cluster is started."""
    for path in source.paths if source else []:
        if "://" not in path and not is_delta_table(path, None):
            find_files([path], None)


def read_all_rows(
    source: Source, as_text: Collection[Any] = (), only: Collection[Any] | None = None
) -> pa.Table:
    """Read without sampling. With `only`, read just those columns, with their values verbatim."""
    names = None if only is None else tuple(only)
    request = ColumnRequest(names, as_text=tuple(as_text), verbatim=only is not None)
    return _concat_batches(open_source(source), request)


def _concat_batches(stream: Stream, request: ColumnRequest) -> pa.Table:
    batches = [batch for _, batch in iter_uniform_batches(stream, request)]
    return pa.concat_tables(batches, promote_options="permissive")


def iter_uniform_batches(stream: Stream, request: ColumnRequest) -> Iterator[tuple[str, pa.Table]]:
    """Yield (file name, batch) pairs with one schema. Inferred types may take a second pass."""

    def iter_batches() -> Iterator[tuple[str, pa.Table]]:
        for partition in stream.partitions:
            yield from ((partition.name, batch) for batch in partition.iter_batches(request))

    def infer_types(batches: Iterator[tuple[str, pa.Table]]) -> schemas.ColumnTypes:
        return schemas.unify_types((name, schemas.get_batch_types(k)) for name, k in batches)

    head = list(islice(rest := iter_batches(), 2))
    batches: Iterator[tuple[str, pa.Table]] = chain(head, rest)
    if len(head) == 1 or not (stream.infers_types or stream.schemas):
        yield from batches
        return
    if stream.schemas:
        types = stream.get_column_types(request)
    else:
        try:
            types = infer_types(batches)
        except schemas.MixedTypesError as error:
            request = replace(request, mixed=tuple(error.columns))
            types = infer_types(iter_batches())
        types, head, batches = schemas.fill_null_types(types, head[0][1]), [], iter_batches()
    yield from ((name, schemas.cast_batch(batch, types)) for name, batch in batches)


@dataclass(frozen=True, repr=False)
class TextFile:
    """A file in a non-columnar format, whose reader infers the column types."""

    name: str
    source: Source
    options: dict[str, Any] | None
    partition_values: dict[str, Any]
    window_filter: WindowFilter | None = None

    def iter_batches(self, request: ColumnRequest) -> Iterator[pa.Table]:
        window_names = [self.window_filter.window.column] if self.window_filter else []
        as_text = [name for name in (*request.as_text, *request.ignore) if name not in window_names]
        only, location = request.only if request.verbatim else None, str(self.source.path)
        try:
            for batch in read_batches(self.source, self.options, [*as_text, *request.mixed], only):
                for key, value in self.partition_values.items():
                    if key not in batch.column_names:
                        batch = batch.append_column(key, pa.repeat(value, batch.num_rows))
                mask = self.window_filter.get_mask(batch) if self.window_filter else None
                yield request.project_batch(batch, batch.column_names, mask)
        except DataError as error:
            filesystem, path = resolve_location(location, self.options)
            if filesystem.exists(path):  # name a download by its URL, not by its temporary path
                message = get_message(error)
                forms = (
                    k.replace(location, self.name) for k in (message, redact_messages(message))
                )
                raise DataError(Message(*forms)) from None
            message = f"Cannot read {self.name}: it vanished during the read"
            raise SourceUnavailableError(message) from None


def _open_delta(source: Source, options: dict[str, Any] | None) -> Stream:
    snapshot = read_snapshot(source.paths[0], options)
    if snapshot.files:
        stream = _open_files(snapshot.files, source, options, snapshot.schema)
    else:
        stream = open_scan(source.paths[0], snapshot.schema, lambda *_: iter(()), None)
    notes = [f"The Delta table was read at version {snapshot.version}."]
    return replace(stream, metadata={"kind": "delta", "version": snapshot.version, "notes": notes})


def _open_files(
    files: list[SourceFile],
    source: Source,
    options: dict[str, Any] | None,
    delta_schema: pa.Schema | None = None,
) -> Stream:
    selected, window, window_filter = files, source.window, None
    if window and (key := ColumnResolver(files[0].partition_values).find_label(window.column)):
        # Partitions before the window are never opened, so their schemas may differ.
        keys = pa.table({key: pa.array([file.partition_values[str(key)] for file in files])})
        window_filter = WindowFilter.from_batches(window, [keys])
        selected = list(compress(files, window_filter.get_mask(keys).to_pylist()))
    if format_name := "parquet" if delta_schema else detect_columnar_format(files):
        stream = open_columnar_files(selected, format_name, window_filter or window, delta_schema)
    else:
        parts = [
            TextFile(f.name, source.model_copy(update={"path": f.url}), options, f.partition_values)
            for f in selected
        ]
        if window and not window_filter:
            batches = [part.iter_batches(ColumnRequest()) for part in parts]
            window_filter = WindowFilter.from_batches(window, *batches)
        parts = [replace(part, window_filter=window_filter) for part in parts]
        is_json = files[0].suffix in (".json", ".jsonl", ".ndjson")
        stream = Stream(
            parts, infers_types=True, has_typed_cells=is_json, window_filter=window_filter
        )
    bounds = stream.window_filter and (stream.window_filter.start, stream.window_filter.end)
    fingerprint = repr([bounds, *((file.url, file.size, file.revision) for file in files)])
    return replace(
        stream,
        metadata={"kind": "files", "files": len(files)},
        version=xxhash.xxh3_128_hexdigest(fingerprint.encode(errors="replace")),
        byte_count=sum(file.size for file in files),
    )


def _open_downloads(source: Source, options: dict[str, Any] | None) -> Stream:
    """Download each URL once, because HTTP servers need not support listings or range requests."""
    with ExitStack() as cleanup:
        directory, files = cleanup.enter_context(TemporaryDirectory(prefix="fsengine-")), []
        for index, url in enumerate(sorted(source.paths, key=get_natural_key)):
            local_path = f"{directory}/{index}-{posixpath.basename(unquote(urlsplit(url).path))}"
            filesystem, path = resolve_location(url, options)
            try:
                filesystem.get_file(path, local_path)
            except FileNotFoundError:
                raise DataError(f"Cannot read {url}: there is no such file") from None
            files += [replace(file, name=url) for file in find_files([local_path], None)]
        stream = replace(_open_files(files, source, None), version=None)
        weakref.finalize(stream, cleanup.pop_all().close)
        return stream

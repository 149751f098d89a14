"""A Delta table as the list of its live Parquet files, in the order of their commits.

deltalake's own readers return the files in no defined order, so only its log reader is used.
"""

import posixpath
from bisect import bisect_left
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
lazy from deltalake import DeltaTable
lazy from deltalake.exceptions import DeltaError

from fsengine.errors import DataError, SpecError
from fsengine.io.remote import get_delta_options
from fsengine.io.sources.listing import SourceFile, get_natural_key
from fsengine.io.sources.stream import SourceUnavailableError
from fsengine.io.storage import resolve_location

MAX_COMMITS_READ = 1_000  # each is one request; older files are ordered by modification time


@dataclass(frozen=True, repr=False)
class DeltaSnapshot:
    version: int
    schema: pa.Schema
    files: list[SourceFile]


def read_snapshot(location: str, options: dict[str, Any] | None) -> DeltaSnapshot:
    if not find_spec("deltalake"):
        raise SpecError(f"{location} is a Delta table, which needs fsengine's extra `delta`")
    filesystem, root = resolve_location(location, options)
    is_local = "local" in filesystem.protocol
    try:
        table = DeltaTable(
            root if is_local else location, storage_options=get_delta_options(filesystem)
        )
        return _list_live_files(table, filesystem, location)
    except DeltaError as error:
        # deltalake raises one type for a failed request and for a log that it cannot parse.
        reason = "is invalid or unsupported" if is_local else "could not be loaded"
        message = f"Cannot read the Delta table {location}: its transaction log {reason}"
        error_type = DataError if is_local else SourceUnavailableError
        raise error_type(f"{message} ({type(error).__name__})") from None


def _list_live_files(table: Any, filesystem: Any, location: str) -> DeltaSnapshot:
    schema = pa.schema(table.schema().to_arrow())
    root = filesystem._strip_protocol(unquote(table.table_uri))

    def get_path(uri: str) -> str:  # relative to the table, or absolute in a shallow clone
        path = unquote(uri)
        return str(filesystem._strip_protocol(path) if ":/" in path else posixpath.join(root, path))

    deleted_rows = {
        get_path(uri.as_py()): np.flatnonzero(~np.asarray(is_live.values))
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for uri, is_live in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }
    commit_times = sorted(commit.get("timestamp", 0) for commit in table.history(MAX_COMMITS_READ))
    is_history_complete = len(commit_times) > table.version()
    actions, entries = pa.table(table.get_add_actions()), []
    partitions = actions["partition"] if "partition" in actions.column_names else None
    columns = actions.select(["path", "size_bytes", "modification_time"]).to_pydict().values()
    for index, (uri, size, modified) in enumerate(zip(*columns, strict=True)):
        # A commit's files are written in parallel, so their names order them and not their times.
        commit = bisect_left(commit_times, modified)
        is_dated = commit < len(commit_times) and (commit > 0 or is_history_complete)
        path, values = get_path(uri), {} if partitions is None else dict(partitions[index].items())
        name = posixpath.join(location, path.removeprefix(f"{root}/"))
        deleted = deleted_rows.pop(path, None)
        file = SourceFile(filesystem, path, size, str(table.version()), name, name, values, deleted)
        key = commit_times[commit] if is_dated else modified
        entries.append(((key, get_natural_key(f"{list(map(str, values.values()))} {path}")), file))
    if deleted_rows:
        raise DataError(f"Cannot read {location}: a deletion vector matches none of its files")
    files = [file for _, file in sorted(entries, key=lambda entry: entry[0])]
    return DeltaSnapshot(table.version(), schema, files)

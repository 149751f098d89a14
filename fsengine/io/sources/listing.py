"""Expansion of paths, directories and globs into files, with their Hive partition values."""

import glob
import os
import posixpath
import re
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec.utils import infer_compression

from fsengine.errors import DataError
from fsengine.execution.threads import parallel_map
from fsengine.io.storage import resolve_location
from fsengine.kernels.arrays import Array

_FORMAT_BY_SUFFIX = frozendict({
    ".parquet": "parquet", ".parq": "parquet", ".pq": "parquet", ".orc": "orc",
    ".feather": "ipc", ".arrow": "ipc", ".arrows": "ipc", ".ipc": "ipc",
})  # fmt: skip
_FORMAT_BY_MAGIC = frozendict({b"PAR1": "parquet", b"ORC": "orc", b"ARROW1": "ipc"})
_SKIPPED_SUFFIXES = (".md", ".crc", ".yaml", ".yml", ".html", ".pdf", "/")
# Hadoop, Spark, Flink, Flume, browsers and editors use these names until a write is complete.
_UNCOMMITTED_NAME = re.compile(
    r"^(\.|~\$|_te?mp(orary)?(?![a-z]))|\.te?mp$|\.in-?progress"
    r"|^[^=]*(~|\.(part|partial|pending|crdownload|_copying_))$",  # these may end a partition value
    re.IGNORECASE,
)
_TABLE_FORMAT_BY_MARKER = frozendict(
    {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
)
_REVISION_KEYS = ("mtime", "ETag", "etag", "LastModified", "last_modified", "created", "generation")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, repr=False)
class SourceFile:
    filesystem: Any
    path: str
    size: int
    revision: str  # changes when the content changes
    url: str
    name: str  # for error messages
    partition_values: dict[str, pa.Scalar] = field(default_factory=dict)
    deleted_rows: Array | None = None  # the indices in a Delta deletion vector

    @property
    def is_local(self) -> bool:
        return "local" in self.filesystem.protocol

    @property
    def suffix(self) -> str:
        name = posixpath.splitext(self.path)[0] if infer_compression(self.path) else self.path
        return posixpath.splitext(name)[1].lower()


def is_delta_table(location: str, options: dict[str, Any] | None) -> bool:
    filesystem, path = resolve_location(location, options)
    return bool(filesystem.isdir(posixpath.join(path, "_delta_log")))


def find_files(locations: Sequence[str], options: dict[str, Any] | None) -> list[SourceFile]:
    """Return each file once, in natural order (month2 before month10)."""
    listings = [_list_files(location, options) for location in locations]
    by_url = {file.url: file for _, files in listings for file in files}
    files = [by_url[url] for url in sorted(by_url, key=get_natural_key)]
    root = posixpath.commonpath([root.lstrip("/") for root, _ in listings])
    partitions = [_parse_partitions(file.path.lstrip("/").removeprefix(root)) for file in files]
    for key in dict.fromkeys(key for values in partitions for key in values):
        column = _infer_partition_type([values.get(key, _NULL_PARTITION) for values in partitions])
        for file, value in zip(files, column, strict=True):
            file.partition_values[key] = value
    return files


def get_natural_key(name: str) -> tuple[list[Any], str]:
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", name))], name


def _parse_partitions(relative_path: str) -> dict[str, str]:
    pairs = (name.split("=", 1) for name in relative_path.split("/")[:-1] if "=" in name)
    return {unquote(key): unquote(value) for key, value in pairs}


def _infer_partition_type(values: list[str]) -> pa.Array:
    text = pa.array([None if value == _NULL_PARTITION else value for value in values], pa.string())
    for dtype in (pa.int32(), pa.int64(), pa.date32(), pa.timestamp("us")):
        with suppress(pa.ArrowInvalid):
            if len((typed := text.cast(dtype)).unique()) == len(text.unique()):  # 1 is not 01
                return typed
    return text


def _list_files(location: str, options: dict[str, Any] | None) -> tuple[str, list[SourceFile]]:
    """Return the directory below which names are parsed as partitions, and the files."""
    filesystem, path = resolve_location(location, options)
    root = path = path.rstrip("/")
    if filesystem.isfile(path):  # even if its name contains glob characters
        file = _make_file(filesystem, filesystem.info(path), location)
        url = location if "://" in location else path
        return posixpath.dirname(path), [replace(file, name=location, url=url)]
    is_local = "local" in filesystem.protocol
    if filesystem.isdir(path):
        entries = dict(_walk_local([path])) if is_local else filesystem.find(path, detail=True)
    elif glob.has_magic(path):
        while glob.has_magic(root):
            root = posixpath.dirname(root)
        entries = dict(_walk_local(glob.glob(path, recursive=True))) if is_local else {}
        for name, info in {} if is_local else filesystem.glob(path, detail=True).items():
            is_file = info["type"] == "file"
            entries |= {name: info} if is_file else filesystem.find(name, detail=True)
        if not entries:
            raise DataError(f"Cannot read {location}: no file matches it")
    else:
        raise DataError(f"Cannot read {location}: there is no such file or directory")
    segments = {name: name.removeprefix(root).lstrip("/").split("/") for name in entries}
    _reject_table_formats(filesystem, root, list(segments.values()))
    # Each name, with the number of its `_key=value` directories. Such a directory is a partition
    # if every file is in one, and otherwise a writer's staging area.
    depths = {
        name: sum(part.startswith("_") for part in segments[name])
        for name, info in entries.items()
        if info["size"] and not any(map(_is_skipped, segments[name]))
        if not name.lower().endswith(_SKIPPED_SUFFIXES)
    }
    if not depths:
        raise DataError(f"Cannot read {location}: the directory holds no tables")
    min_depth = min(depths.values())
    names = [name for name, depth in depths.items() if depth == min_depth]
    return root, [_make_file(filesystem, entries[name], location) for name in names]


def _is_skipped(name: str) -> bool:
    return (name.startswith("_") and "=" not in name) or bool(_UNCOMMITTED_NAME.search(name))


def _walk_local(paths: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield what fsspec's `find` would, but follow symbolic links and skip aliases and cycles."""
    visited = set()  # real paths
    # Links wait at the end of the queue, so that a file is named by its own path if it has one.
    pairs = ((path, os.path.realpath(path)) for path in paths)
    queue = deque(sorted(pairs, key=lambda pair: (pair[0] != pair[1], pair[0])))
    while queue:
        path, real_path = queue.popleft()
        if real_path in visited:
            continue
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            if path == real_path or not os.path.islink(path):
                visited.add(real_path)
            yield path, {"name": path, "size": status.st_size, "mtime": status.st_mtime_ns}
            continue
        visited.add(real_path)
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if _is_skipped(entry.name):
                yield f"{entry.path}/", {"size": 0}  # it may mark a table format
            elif entry.is_symlink():
                queue.append((entry.path, os.path.realpath(entry)))
            else:
                queue.appendleft((entry.path, f"{real_path}/{entry.name}"))


def _make_file(filesystem: Any, info: dict[str, Any], location: str) -> SourceFile:
    url = path = info["name"]
    if "://" in location:  # in a chain such as zip://*::s3://..., the path is the first URL's
        protocol, _, rest = location.partition("://")
        url = f"{protocol}://{path}" + "".join(rest.partition("::")[1:])
    revision = str([info.get(key) for key in _REVISION_KEYS])
    return SourceFile(filesystem, path, info["size"] or 0, revision, url, url)


def _reject_table_formats(filesystem: Any, root: str, relative_paths: list[list[str]]) -> None:
    """Refuse the data files of Delta, Hudi and Iceberg tables, which include deleted rows."""
    directories = [root]  # the table's root may be above partitions and Iceberg's `data`
    while "=" in (name := posixpath.basename(directories[-1])) or name == "data":
        directories.append(posixpath.dirname(directories[-1]))
    markers = [(path, name) for path in directories for name in _TABLE_FORMAT_BY_MARKER]
    markers = [(path, name) for path, name in markers if filesystem.isdir(f"{path}/{name}")]
    markers += {
        (posixpath.join(root, *parts[:depth]), name)
        for parts in relative_paths
        for depth, name in enumerate(parts[:-1])
        if name in _TABLE_FORMAT_BY_MARKER
    }
    for directory, marker in markers:
        if marker == "_delta_log":
            raise DataError(
                f"Cannot read the files of {directory}: it is a Delta table, whose files hold "
                "deleted rows too; set data.path to that directory alone"
            )
        names = filesystem.ls(f"{directory}/{marker}", detail=False)
        if marker == ".hoodie" or any(".metadata.json" in name for name in names):
            raise DataError(
                f"Cannot read {directory}: it is an Apache {_TABLE_FORMAT_BY_MARKER[marker]} "
                "table, whose files hold deleted rows too; query it in a database, or export it"
            )


def detect_columnar_format(files: Sequence[SourceFile]) -> str | None:
    """Return Arrow's name for the files' common format, or None if it is not columnar."""
    if len(files) == 1:
        return _sniff_format(files[0])
    is_compressed = infer_compression(files[-1].path)
    examples = {}  # one file per format, where an unknown format is identified by its suffix
    for suffix, file in {file.suffix: file for file in files}.items():
        format_name = None if is_compressed else _FORMAT_BY_SUFFIX.get(suffix)
        examples[format_name or _sniff_format(file) or suffix] = file.name
    if len(examples) > 1:
        names = " and ".join(list(examples.values())[:2])
        raise DataError(f"The files have several formats, as {names}; choose one with a glob")
    if "ipc" in examples and not all(parallel_map(_sniff_format, files)):
        return None  # some are Arrow streams, which have the same suffix but no footer
    return next((name for name in examples if name in _FORMAT_BY_MAGIC.values()), None)


def _sniff_format(file: SourceFile) -> str | None:
    """Detect the format from the magic bytes, because Hive and Athena write no suffix."""
    head = file.filesystem.cat_file(file.path, start=0, end=8)
    name = next((name for magic, name in _FORMAT_BY_MAGIC.items() if head.startswith(magic)), None)
    # The header line of a text file may start with "ORC" too.
    return None if name == "orc" and file.suffix not in ("", ".orc") else name

"""Columnar files and pyarrow Datasets, partitioned into row groups or runs of small files."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem

from fsengine.errors import DataError
from fsengine.execution.threads import get_thread_limit, parallel_map
from fsengine.io.column_names import ColumnResolver
from fsengine.io.frames import check_unique_labels
from fsengine.io.limits import check_shape
from fsengine.io.sources.listing import SourceFile, get_natural_key
from fsengine.io.sources.scans import open_scan
from fsengine.io.sources.stream import (
    BATCH_CELLS,
    UNNAMED_INDEX_PREFIX,
    ColumnRequest,
    SourceUnavailableError,
    Stream,
    get_batch_size,
)
from fsengine.io.sources.window import WindowFilter, find_window_column
from fsengine.io.storage import translate_storage_errors
from fsengine.kernels.arrays import Array
from fsengine.spec.source import Window

PARTITION_CELLS = 32_000_000  # row groups are combined up to this size, the unit of parallelism
MIN_PARTITION_COUNT = 32  # small files are combined only while this many partitions remain
_LOCAL_FILESYSTEM = LocalFileSystem()


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    """Replace Arrow's exceptions, whose messages may quote cell values."""
    try:
        with translate_storage_errors():
            yield
    except FileNotFoundError:
        raise SourceUnavailableError(f"Cannot read {name}: it vanished during the read") from None
    except PermissionError:
        raise DataError(f"Cannot read {name}: permission denied") from None
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        error_type, reason = DataError, "it is damaged, or not in the format of its suffix"
        # Arrow reports a corrupt page as an OSError with no errno. It passes on the exceptions of
        # a Python file system, which may have no errno either, but originate outside Arrow.
        is_from_arrow = traceback.extract_tb(error.__traceback__)[-1].filename.endswith(".pxi")
        if isinstance(error, OSError) and (error.errno or not is_from_arrow):
            error_type, reason = SourceUnavailableError, "storage failed or timed out"
        elif isinstance(error, NotImplementedError):
            reason = "Arrow cannot read a type in it"
        raise error_type(f"Cannot read {name}: {reason} ({type(error).__name__})") from None


@dataclass(frozen=True, repr=False)
class Fragment:
    """Row groups of one file, or consecutive small files that have the same schema."""

    name: str  # of the first file
    files: list[Any]  # pyarrow's file fragments
    schema: pa.Schema
    row_count: int
    stored_names: dict[str, str] | None = None  # by label, for Delta's column mapping
    deleted_rows: Array | None = None
    window_filter: WindowFilter | None = None

    def iter_batches(self, request: ColumnRequest) -> Iterator[pa.Table]:
        labels, offset = self.schema.names, 0
        columns = request.select_labels(labels, self.schema)
        if self.window_filter:
            columns += ColumnRequest((self.window_filter.window.column,)).select_labels(labels)
        others = f" or one of the next {len(self.files) - 1} files" if len(self.files) > 1 else ""
        with _translate_read_errors(self.name + others):
            for batch in self._scan_columns(list(dict.fromkeys(columns))):
                mask = self.window_filter.get_mask(batch) if self.window_filter else None
                if self.deleted_rows is not None:
                    rows = np.arange(offset, offset + len(batch))
                    is_live = np.isin(rows, self.deleted_rows, invert=True)
                    mask = pa.array(is_live if mask is None else is_live & np.asarray(mask))
                offset += len(batch)
                yield request.project_batch(batch, labels, mask)
        if not offset:
            yield request.project_batch(self.schema.empty_table(), labels)

    def _scan_columns(self, labels: list[str]) -> Iterator[Any]:
        schema, columns = self.schema, labels
        if names := self.stored_names:
            schema = pa.schema([field.with_name(names[field.name]) for field in schema])
            columns = [names[label] for label in labels]
        scanner = ds.FileSystemDataset(self.files, schema, self.files[0].format).scanner(
            columns=columns,
            batch_size=get_batch_size(len(labels)),
            batch_readahead=0,
            use_threads=get_thread_limit() > 1,
        )
        batches = [scanner.to_table()] if len(self.files) > 1 else scanner.to_batches()
        for batch in batches:
            if len(self.files) > 1:  # the cost of later steps is per chunk
                for index, column in enumerate(batch.columns):
                    if not pa.types.is_dictionary(column.type):
                        batch = batch.set_column(index, batch.field(index), column.combine_chunks())
            yield batch.rename_columns(labels) if names else batch

    def iter_window_batches(self, window: Window) -> Iterator[Any]:
        keys = ds.get_partition_keys(self.files[0].partition_expression)
        label = ColumnResolver(self.schema.names).find_label(window.column)
        if label is None:
            yield self.schema.empty_table()
        elif label in keys and len(self.files) == 1:
            yield pa.table({label: [keys[label]]})
        else:
            yield from self.iter_batches(ColumnRequest((label,)))

    def split_row_groups(self) -> list[Fragment]:
        """Split by PARTITION_CELLS, dropping row groups whose statistics precede the window."""
        file, window_filter = self.files[0], self.window_filter
        if window_filter and not ColumnRequest((window_filter.window.column,)).select_labels(
            self.schema.names
        ):
            return []
        is_divisible = len(self.files) == 1 and self.deleted_rows is None
        if not is_divisible or not isinstance(file, ds.ParquetFileFragment):
            return [self]
        if window_filter and not self.stored_names:
            # Arrow cannot compare some types, such as string_view, with their statistics.
            with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
                file = file.subset(window_filter.to_expression(self.schema), self.schema)
        splits: list[dict[int, int]] = []  # row counts by row group id
        cell_count = PARTITION_CELLS
        for row_group in file.row_groups:
            if cell_count >= PARTITION_CELLS:
                splits, cell_count = [*splits, {}], 0
            splits[-1][row_group.id] = row_group.num_rows
            cell_count += row_group.num_rows * len(self.schema)
        return [
            replace(self, files=[file.subset(row_group_ids=list(k))], row_count=sum(k.values()))
            for k in splits
        ]


def open_columnar_files(
    files: Sequence[SourceFile],
    format_name: str,
    window: Window | WindowFilter | None,
    table_schema: pa.Schema | None = None,
) -> Stream:
    """`table_schema` is a Delta table's. Otherwise each file's own schema applies."""
    if format_name == "parquet":
        is_local = files[0].is_local  # from a disk, read page by page and not a row group ahead
        file_format = ds.ParquetFileFormat(
            ds.ParquetReadOptions(coerce_int96_timestamp_unit="us"),  # nanoseconds overflow in 2262
            ds.ParquetFragmentScanOptions(pre_buffer=not is_local, use_buffered_stream=is_local),
        )
    else:
        file_format = ds.OrcFileFormat() if format_name == "orc" else ds.IpcFileFormat()

    def make_fragment(file: SourceFile) -> tuple[str, Any, Array | None]:
        filesystem = (
            _LOCAL_FILESYSTEM if file.is_local else PyFileSystem(FSSpecHandler(file.filesystem))
        )
        conditions = [
            ds.field(key) == value if value.is_valid else ds.field(key).is_null()
            for key, value in file.partition_values.items()
        ]
        expression = reduce(and_, conditions) if conditions else None
        fragment = file_format.make_fragment(file.path, filesystem, expression)
        return file.name, fragment, file.deleted_rows

    key_types = {key: value.type for key, value in files[0].partition_values.items()}
    fragments = _group_files(files, make_fragment, table_schema, key_types)
    return _open_fragments(fragments, window, table_schema)


def _group_files(
    files: Sequence[Any],
    make_fragment: Callable[[Any], tuple[str, Any, Array | None]],
    table_schema: pa.Schema | None,
    key_types: dict[str, Any],
) -> list[Fragment]:
    """Read each file's footer, and combine consecutive files up to one batch."""

    def group_slice(start: int) -> list[Fragment]:
        groups: list[Fragment] = []
        open_schema = None  # the stored schema of the last group, if more files may join it
        for name, file, deleted_rows in map(make_fragment, files[start : start + step]):
            with _translate_read_errors(name):
                stored = file.physical_schema
                is_parquet = isinstance(file, ds.ParquetFileFragment)
                row_count = sum(k.num_rows for k in file.row_groups) if is_parquet else None
                row_count = file.count_rows() if row_count is None else row_count
            if (
                stored == open_schema
                and deleted_rows is None
                and (groups[-1].row_count + row_count) * len(stored) <= BATCH_CELLS
            ):
                # A new fragment has no cached footer, which may be larger than the file's data.
                arguments = file.path, file.filesystem, file.partition_expression
                groups[-1].files.append(file.format.make_fragment(*arguments))
                groups[-1] = replace(groups[-1], row_count=groups[-1].row_count + row_count)
                continue
            schema, names = _resolve_schema(stored, table_schema, key_types, len(files) > 1)
            row_count -= 0 if deleted_rows is None else len(deleted_rows)
            groups.append(Fragment(name, [file], schema, row_count, names, deleted_rows))
            # pandas stores a named RangeIndex as bounds, which hold for one file only.
            indexes = (stored.pandas_metadata or {}).get("index_columns", [])
            has_named_range = any(isinstance(index, dict) and index["name"] for index in indexes)
            open_schema = None if has_named_range or deleted_rows is not None else stored
        return groups

    step = max(1, len(files) // MIN_PARTITION_COUNT)
    return [k for groups in parallel_map(group_slice, range(0, len(files), step)) for k in groups]


def _resolve_schema(
    stored: pa.Schema, table_schema: pa.Schema | None, key_types: dict[str, Any], has_siblings: bool
) -> tuple[pa.Schema, dict[str, str] | None]:
    """Return the columns that a file has, and their stored names if any differs from its label."""
    check_unique_labels(stored.names)
    check_shape(0, len(stored))
    if table_schema is None:
        # pandas stores its unnamed index in some files and not in others.
        fields = [
            k for k in stored if not (has_siblings and k.name.startswith(UNNAMED_INDEX_PREFIX))
        ]
        keys = [item for item in key_types.items() if item[0] not in stored.names]
        return pa.schema([*fields, *keys], stored.metadata), None
    fields, names = [], {}
    for field in table_schema:
        name = (field.metadata or {}).get(b"delta.columnMapping.physicalName", b"").decode()
        name = name if name and name in stored.names else field.name
        if name in stored.names or name in key_types:
            is_mapped_struct = name != field.name and pa.types.is_nested(field.type)
            fields.append(field.with_type(stored.field(name).type) if is_mapped_struct else field)
            names[field.name] = name
    is_mapped = list(names) != list(names.values())
    return pa.schema(fields, table_schema.metadata), names if is_mapped else None


def _open_fragments(
    fragments: list[Fragment], window: Window | WindowFilter | None, table_schema: pa.Schema | None
) -> Stream:
    if isinstance(window, Window):
        batches = [fragment.iter_window_batches(window) for fragment in fragments]
        window = WindowFilter.from_batches(window, *batches)
    fragments = [replace(fragment, window_filter=window) for fragment in fragments]
    partitions = [part for k in fragments for part in k.split_row_groups()] or fragments[:1]
    return Stream(
        partitions,
        columns=(table_schema or partitions[-1].schema).names,
        schemas={partition.name: partition.schema for partition in partitions},
        row_count=sum(partition.row_count for partition in partitions),
        window_filter=window,
        has_small_files=sum(len(k.files) for k in partitions) > 2 * len(partitions),
    )


def open_dataset(dataset: Any, window: Window | None) -> Stream:
    """Open a pyarrow Dataset with its own schema, partitioning and filter."""
    schema = dataset.schema
    check_unique_labels(schema.names)
    if window:
        find_window_column(window, schema.names)
    try:
        files = list(dataset.get_fragments()) if isinstance(dataset, ds.FileSystemDataset) else []
    except ValueError:  # a filtered dataset does not expose its fragments
        files = []
    if files := sorted(files, key=lambda file: get_natural_key(file.path)):
        keys = {k: None for file in files for k in ds.get_partition_keys(file.partition_expression)}
        fragments = _group_files(files, lambda file: (file.path, file, None), schema, keys)
        return _open_fragments(fragments, window, schema)

    def scan_columns(columns: list[str], _: WindowFilter | None) -> Iterator[Any]:
        with _translate_read_errors("the dataset"):
            yield from dataset.to_batches(columns=columns)

    return open_scan("the dataset", schema, scan_columns, window)

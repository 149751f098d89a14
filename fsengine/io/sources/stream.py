"""The interface of all sources: a list of partitions, each an iterator of Arrow batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from fsengine.errors import DataError
from fsengine.io.arrow_types import normalize_column, normalize_type
from fsengine.io.column_names import ColumnResolver
from fsengine.io.sources.schemas import get_columns, unify_types
from fsengine.io.sources.window import WindowFilter

BATCH_CELLS = 8_000_000  # small relative to a sample, yet enough to amortize Python's overhead
UNNAMED_INDEX_PREFIX = "__index_level_"  # of the columns in which pandas stores an unnamed index


class SourceUnavailableError(DataError, OSError):
    """A connection failed or a file was deleted during a read. Flows retry this error."""


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read, by the names in the spec."""

    only: tuple[Any, ...] | None = None
    ignore: tuple[Any, ...] = ()
    as_text: tuple[Any, ...] = ()
    mixed: tuple[str, ...] = ()  # read as text, because a previous pass found incompatible types
    verbatim: bool = False  # preserve the values and the pandas index, to write them out again

    def select_labels(self, labels: Iterable[Any], schema: pa.Schema | None = None) -> list[Any]:
        resolver = ColumnResolver(labels)
        selected = set(map(resolver.find_label, self.only or ()))
        # After an unknown name the caller needs all labels, to suggest one in its error message.
        if self.only is None or (self.verbatim and None in selected):
            selected = set(resolver.labels)
        selected -= {label for label in selected if str(label).startswith(UNNAMED_INDEX_PREFIX)}
        if self.verbatim and schema is not None and (metadata := schema.pandas_metadata):
            selected |= {label for label in metadata["index_columns"] if isinstance(label, str)}
        selected -= set(map(resolver.find_label, self.ignore))
        return [label for label in resolver.labels if label in selected]

    def project_batch(self, batch: Any, labels: Sequence[str], mask: Any = None) -> pa.Table:
        """Keep the rows in `mask`. Ignored columns become null, so they still get a verdict."""
        ignored = map(ColumnResolver(labels).find_label, self.ignore)
        columns, present = dict.fromkeys(ignored, pa.nulls(batch.num_rows)), get_columns(batch)
        for label in self.select_labels(labels, batch.schema):
            columns[label] = normalize_column(present[label])
        ordered = {label: columns[label] for label in labels if label in columns}
        # A file that predates all of the selected columns still has its rows.
        table = (
            pa.table(ordered, metadata=batch.schema.metadata)
            if ordered
            else pa.table(batch.select([]))
        )
        return table if mask is None or pc.all(mask).as_py() else table.filter(mask)


class Partition(Protocol):
    @property
    def name(self) -> str:
        """The file's name, which several partitions may share."""

    def iter_batches(self, request: ColumnRequest) -> Iterator[pa.Table]:
        """Yield the rows inside the source's window, in at least one (possibly empty) batch."""


@dataclass(frozen=True, repr=False)
class SinglePartition:
    """The only partition of a source that cannot be split."""

    name: str
    iter_batches: Callable[[ColumnRequest], Iterator[pa.Table]]


@dataclass(frozen=True, repr=False)
class Stream:
    """An opened source."""

    partitions: Sequence[Partition]
    metadata: dict[str, Any] = field(default_factory=dict)  # becomes `Selection.source`
    columns: list[str] | None = None  # if known before any row is read
    infers_types: bool = False  # if so, the reader can also leave a column as text
    has_typed_cells: bool = False  # each cell is a number or a string, as in JSON and SQLite
    schemas: Mapping[str, pa.Schema] = field(default_factory=dict)  # by name, for columnar files
    row_count: int | None = None  # before `window_filter` removes any
    window_filter: WindowFilter | None = None
    has_small_files: bool = False  # if so, reading a few columns costs nearly a full pass
    version: str | None = None  # a content digest, if other processes can read the partitions
    byte_count: int = 0

    def get_column_types(self, request: ColumnRequest) -> dict[str, Any]:
        """Unify `schemas` for the requested columns. Raises DataError if they are incompatible."""

        def select_types(schema: pa.Schema) -> dict[str, Any]:
            labels = request.select_labels(schema.names, schema)
            return {label: normalize_type(schema.field(label).type) for label in labels}

        file_types = ((name, select_types(schema)) for name, schema in self.schemas.items())
        return unify_types(file_types, self.columns or ())


def get_batch_size(column_count: int) -> int:
    return max(1024, min(131_072, BATCH_CELLS // max(column_count, 1)))

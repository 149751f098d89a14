"""Apply a selection to new data: project it onto the features, and check their types."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from fsengine.errors import DataError, format_errors
from fsengine.io.column_names import ColumnResolver
from fsengine.io.formats.cells import CellParser
from fsengine.io.frames import (
    check_unique_labels,
    convert_arrow_to_pandas,
    convert_to_frame,
    get_index_columns,
    read_arrow_stream,
)
from fsengine.io.missing_values import MISSING_TOKENS
from fsengine.io.sources.opening import read_all_rows
from fsengine.preprocessing.encode import encode_column
from fsengine.preprocessing.parsing import extract_text
from fsengine.preprocessing.table import ColumnKind
from fsengine.spec.source import Source

TYPE_SAMPLE_ROWS = 1_000  # enough to infer the kind of a column that needs no parsing
_KIND_NAMES: Mapping[str, str] = frozendict(
    {
        ColumnKind.NUMBER: "numbers",
        ColumnKind.DATE: "dates",
        ColumnKind.DURATION: "durations",
        ColumnKind.CATEGORY: "text or categories",
        ColumnKind.NESTED: "nested values",
    }
)


def apply_selection(
    frame: Any,
    features: Sequence[Hashable],
    keep: Sequence[Hashable],
    kinds: Sequence[str],
    spec: dict[str, Any],
) -> Any:
    """Implement `Selection.apply`. `kinds` is empty for a selection of format 1."""
    names = [*features, *keep]
    if isinstance(frame, str | os.PathLike):
        frame = read_scoring_file(frame, spec, names, get_text_columns(features, kinds, spec))
    elif not isinstance(frame, pa.RecordBatch):  # a batch comes back as a batch
        frame = read_arrow_stream(frame)
    is_pandas, is_arrow = isinstance(frame, pd.DataFrame), hasattr(type(frame), "column_names")
    index_labels = list(get_index_columns(frame.iloc[:0])) if is_pandas else []
    resolver = ColumnResolver([*(frame.column_names if is_arrow else frame.columns), *index_labels])
    if missing := [name for name in names if resolver.find_label(name) is None]:
        errors = list(map(resolver.format_not_found, missing))
        raise DataError(format_errors("Cannot apply the selection", errors))
    labels = list(dict.fromkeys(map(resolver.find_label, names)))
    if is_pandas:
        if levels := [label for label in labels if label in index_labels]:
            frame = frame.reset_index(levels)
        projected = sample = frame.loc[:, labels]
        check_unique_labels(projected.columns)
    else:
        projected = frame.select(labels)
        if hasattr(projected, "collect"):  # a Polars LazyFrame
            sample = convert_to_frame(projected.head(TYPE_SAMPLE_ROWS).collect())
        else:
            sample = convert_to_frame(projected[:TYPE_SAMPLE_ROWS])
    _check_kinds(sample, features, kinds, spec)
    return projected


def get_text_columns(
    features: Sequence[Hashable], kinds: Sequence[str], spec: dict[str, Any]
) -> list[Hashable]:
    """The columns to read as text, even if all their cells in a new file look like numbers."""
    pairs = zip(features, kinds, strict=False)
    categorical = [label for label, kind in pairs if kind == ColumnKind.CATEGORY]
    return _get_declared_text_columns(spec) + categorical


def _get_declared_text_columns(spec: dict[str, Any]) -> list[Hashable]:
    return [
        label
        for label, contract in spec.get("expect", {}).items()
        if isinstance(contract, dict) and contract.get("type") in ("text", "category")
    ]


def _check_kinds(
    frame: pd.DataFrame, features: Sequence[Hashable], kinds: Sequence[str], spec: dict[str, Any]
) -> None:
    """Raise DataError if the kind of a feature in `frame` differs from its entry in `kinds`."""
    if isinstance(spec.get("expect", {}).get("python"), str):
        return  # a pandera schema may have coerced the run's columns, and it is not stored
    resolver, errors = ColumnResolver(frame.columns.tolist()), []
    # Values of any type are valid in a column that is declared as text or category.
    declared = set(map(resolver.find_label, _get_declared_text_columns(spec)))
    forced = set(map(resolver.find_label, spec.get("columns", {}).get("force", [])))
    for name, expected in zip(features, kinds, strict=False):
        if (label := resolver.find_label(name)) is None or label in declared:
            continue
        actual = _infer_kind(frame[label], expected, spec)
        if actual != expected and not (actual == ColumnKind.NESTED and label in forced):
            before, after = _KIND_NAMES[expected], _KIND_NAMES[actual]
            errors.append(f"{name!r} held {before} in the run, and now holds {after}")
    if errors:
        raise DataError(format_errors("Cannot apply the selection, as a type has changed", errors))


def _infer_kind(column: pd.Series, expected: str, spec: dict[str, Any]) -> str:
    """The kind of `column`; `expected` if its cells are compatible with that."""
    expects_category = expected == ColumnKind.CATEGORY
    if column.dtype.kind in "iufb" and expected == ColumnKind.NUMBER:
        return expected
    if isinstance(column.dtype, pd.CategoricalDtype) and expects_category:
        return expected
    column = column.dropna()
    if column.empty:
        return expected
    sample = column.iloc[:TYPE_SAMPLE_ROWS]
    if (text := extract_text(sample if expects_category else column)) is None:
        return encode_column(sample).kind
    if expects_category:
        return expected
    source = Source.from_stored(spec.get("data", {}), "unused")  # only its parsing options apply
    parser = CellParser(source, typed=True, numeric={0})
    parsed = parser.parse_columns({0: text}).get(0)
    if parsed is not None:
        is_empty = parsed.null_count == len(parsed)
        return expected if is_empty else encode_column(parsed.to_pandas()).kind
    # A small table may have only missing values, or lack the cells that disambiguate a format.
    tokens = {*MISSING_TOKENS, *(str(token).lower() for token in source.missing), "true", "false"}
    has_only_tokens = {cell.lower() for cell in text.unique().drop_null().to_pylist()} <= tokens
    return expected if has_only_tokens or parser.has_ambiguous_format else ColumnKind.CATEGORY


def read_scoring_file(
    path: str | os.PathLike[str],
    spec: dict[str, Any],
    columns: list[Any] | None = None,
    text_columns: Sequence[Hashable] = (),
) -> pd.DataFrame:
    """Read `columns` (by default all) from `path`, with the reader options of the run's source."""
    source = Source.from_stored(spec.get("data", {}), os.fspath(path))
    table = read_all_rows(source, [*text_columns, *_get_declared_text_columns(spec)], columns)
    return convert_arrow_to_pandas(table, exact=columns is not None)

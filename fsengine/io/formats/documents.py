"""Tables in JSON and XML."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any
from xml.etree import ElementTree

import pandas as pd
import pyarrow as pa

from fsengine.errors import DataError
from fsengine.io.column_names import ColumnResolver
from fsengine.io.formats.layout import TableBuilder
from fsengine.io.formats.text import align_to_lines
from fsengine.io.frames import ColumnOptions, cast_to_string, convert_pandas_to_arrow
from fsengine.io.limits import check_memory, check_shape, iter_within_memory
from fsengine.spec.source import Source

_NO_TABLE = "its JSON holds no table; write it as a list of records, or as JSON Lines"
JSON_MEMORY_FACTOR = 10  # bytes of Python objects per character
CELL_BYTES = 24  # in pandas and in Arrow together, even for a key that a record lacks


def read_json(
    blocks: Iterator[str], has_lines_suffix: bool, options: ColumnOptions
) -> Iterator[pa.Table]:
    """Read JSON Lines by block, or any pandas `orient` at once. Values keep their JSON types."""
    blocks = align_to_lines(blocks) if has_lines_suffix else blocks
    head = next(blocks, "")
    first_line, _, rest = head.lstrip().partition("\n")
    is_lines = False
    with suppress(DataError):  # raised unless the first line is a complete value
        is_record = isinstance(_parse_json(first_line), dict)
        is_lines = bool(rest.strip()) or (is_record and has_lines_suffix)
    blocks = chain([head], blocks)
    labels: list[Any] = []
    texts = iter_within_memory(blocks, JSON_MEMORY_FACTOR)
    for document in _parse_lines(blocks) if is_lines else [_parse_json("".join(texts))]:
        frame = _build_frame(document, labels)
        labels = frame.columns.tolist()
        for label in set(map(ColumnResolver(labels).find_label, options.as_text)) - {None}:
            frame[label] = pd.arrays.ArrowExtensionArray(cast_to_string(frame[label]))
        yield convert_pandas_to_arrow(frame)


def _parse_lines(blocks: Iterable[str]) -> Iterator[Any]:
    """Parse each block as one array that has the same line numbers."""
    line_offset = 0
    for block in align_to_lines(blocks):
        lines = [f",{line}" if line.strip() else "" for line in block.split("\n")]
        if any(lines):
            yield _parse_json(f"[{'\n'.join(lines).replace(',', '', 1).rstrip()}]", line_offset)
        line_offset += len(lines) - 1


def _parse_json(text: str, line_offset: int = 0) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = line_offset + error.lineno
        raise DataError(f"it is not valid JSON in line {line}: {error.msg}") from None
    except ValueError, RecursionError:
        raise DataError("its JSON has too long an integer, or is nested too deeply") from None


def _build_frame(document: Any, previous_labels: list[Any]) -> pd.DataFrame:
    """Use dtype=object, so that a null does not turn integers into floats."""
    types = set(map(type, document)) if isinstance(document, list) else {None}
    if types in ({dict}, {list}, set()):
        keys = chain(*document) if dict in types else range(max(map(len, document), default=0))
        labels = list(dict.fromkeys(chain(previous_labels, keys)))
        check_shape(0, len(labels))
        check_memory(CELL_BYTES * len(labels) * len(document))
        return pd.DataFrame(document, columns=labels, dtype=object)
    if isinstance(document, dict):
        values = list(document.values())
        if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
            return pd.DataFrame(document["data"], columns=document["columns"], dtype=object)
        lists = [value for value in values if isinstance(value, list)]
        if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
            return _build_frame(lists[0], [])  # records beside metadata
        if len(lists) == len(values) and len(set(map(len, lists))) == 1:
            return pd.DataFrame(document, dtype=object)
        if values and all(isinstance(value, dict) for value in values):
            # orient="index" or "columns": the row axis has numeric keys, or else more keys.
            outer, inner = ("".join(keys).isdigit() for keys in (document, values[0]))
            is_row_major = outer if outer != inner else len(values) > len(values[0])
            if not is_row_major:  # pandas would convert a column of integers and nulls to floats
                row_keys = dict.fromkeys(chain(*values))
                values = [{k: cells.get(row) for k, cells in document.items()} for row in row_keys]
            return _build_frame(values, [])
    raise DataError(_NO_TABLE)


def read_xml(raw: bytes, source: Source, options: ColumnOptions) -> pa.Table:
    """Read one element per row, whose children or attributes are the cells."""
    try:
        rows = list(ElementTree.fromstring(raw))  # pandas.read_xml would turn "NA" into null
    except ElementTree.ParseError as error:
        raise DataError(f"it is not valid XML in line {error.position[0]}") from None
    if len({row.tag for row in rows}) != 1 or any(len(cell) for row in rows for cell in row):
        raise DataError("its XML is not a flat table with one element per row")
    records = [row.attrib | {cell.tag: cell.text for cell in row} for row in rows]
    tags = list(dict.fromkeys(tag for record in records for tag in record))
    columns = [pa.array([record.get(tag) for record in records], pa.string()) for tag in tags]
    header = [tag.rpartition("}")[2] for tag in tags]  # without the namespace
    return TableBuilder(header, source, options).build_table(columns)

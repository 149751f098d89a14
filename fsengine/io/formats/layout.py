"""Locate the header in a sheet or text file, and build typed tables from the rows below it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from fsengine.errors import DataError
from fsengine.io.column_names import (
    NO_HEADER_HINT,
    VALUE_PATTERN,
    ColumnResolver,
    number_duplicates,
)
from fsengine.io.formats import summary_rows
from fsengine.io.formats.cells import CellParser, trim_cells
from fsengine.io.frames import ColumnOptions, check_unique_labels
from fsengine.io.limits import check_shape
from fsengine.io.missing_values import MISSING_TOKENS
from fsengine.spec.source import Source

HEADER_SEARCH_ROWS = 60
HEADER_SEARCH_COLUMNS = 200
MAX_SUBHEADER_ROWS = 2  # data loggers write units and statistics, survey tools captions and ids


def find_header(rows: Sequence[Sequence[str]], source: Source) -> tuple[int, int]:
    """Return the indices of the header and of the first data row, equal with `header: false`."""
    header_index = _find_header_index(rows, source)
    if source.header is False:
        return header_index, header_index
    missing_tokens = {*MISSING_TOKENS, *(str(token).lower() for token in source.missing)}
    data_start = header_index + 1
    for index in range(data_start, min(data_start + MAX_SUBHEADER_ROWS, len(rows))):
        if _is_subheader(rows[index], rows[index + 1 :], missing_tokens):
            data_start = index + 1
        elif any(cell.strip().lower() not in missing_tokens for cell in rows[index]):
            break
    return header_index, data_start


def _is_subheader(row: Sequence[str], rows: Sequence[Sequence[str]], missing: set[str]) -> bool:
    """Whether `row` has units or captions: no values, and words above columns of numbers."""
    cells = enumerate(cell.strip() for cell in row[:HEADER_SEARCH_COLUMNS])
    texts = {index: cell for index, cell in cells if cell.lower() not in missing}
    columns = {index: _get_cells(rows, index) for index in texts}
    # The first of two such rows may repeat in the second.
    if any(_is_value(text) or text in columns[index][1:] for index, text in texts.items()):
        return False
    numeric_count = sum(map(_is_numeric, columns.values()))
    return numeric_count > 1 or numeric_count == len(texts) == 1


def _get_cells(rows: Sequence[Sequence[str]], index: int) -> list[str]:
    return [cell for row in rows if index < len(row) and (cell := row[index].strip())]


def _is_numeric(cells: list[str]) -> bool:
    return sum(map(_is_value, cells[:9])) > len(cells[:9]) / 2


def _find_header_index(rows: Sequence[Sequence[str]], source: Source) -> int:
    """Return the index of the first row that is about as full as the rest, as titles are not."""
    if source.header:
        if source.header > len(rows):
            raise DataError(f"data.header is line {source.header}, past the end of the table")
        return source.header - 1
    filled = {  # row index to the indices of its non-empty cells
        index: cells
        for index, row in enumerate(rows)
        if (cells := [k for k, cell in enumerate(row[:HEADER_SEARCH_COLUMNS]) if cell.strip()])
    }
    if not filled:
        raise DataError("the file is empty")
    if source.header is False:
        return min(filled)
    spans = {index: cells[-1] - cells[0] + 1 for index, cells in filled.items()}
    modal_span = Counter([span for span in spans.values() if span > 1] or [1]).most_common(1)[0][0]
    median_count = sorted(map(len, filled.values()))[len(filled) // 2]
    min_count = max(median_count * 0.6, min(2, modal_span))
    # A header may be one cell short, because an index column has no name.
    candidates = [k for k in filled if spans[k] + 1 >= modal_span and len(filled[k]) >= min_count]
    if not candidates:
        raise DataError("no line looks like a header; set data.header to its line number")
    header_index = candidates[0]
    for index in candidates[1:]:  # a caption of several cells ends to the left of the header
        if filled[index][-1] <= filled[header_index][-1] or any(map(_is_value, rows[index])):
            break
        if any(_is_value(cell) for row in rows[index + 1 :] for cell in row):
            header_index = index
    _check_header(rows[header_index], rows[header_index + 1 :], header_index + 1)
    return header_index


def _is_value(cell: str) -> bool:
    return bool(VALUE_PATTERN.fullmatch(cell.strip()))


def _check_header(header: Sequence[str], rows: Sequence[Sequence[str]], line: int) -> None:
    """Reject a data row: it has numbers above numbers, and categories that recur below it."""
    names = [cell.strip() for cell in header[:HEADER_SEARCH_COLUMNS]]
    numbers = [float(name) for name in names if name.replace(".", "", 1).isdecimal()]
    # Years, wavelengths and indices are valid column names, and they are monotonic.
    is_series = len(set(numbers)) == len(numbers) > 3 and sorted(numbers) in (
        numbers,
        numbers[::-1],
    )
    if is_series or names == [str(k) for k in range(len(names))]:
        return
    numeric_names = text_names = recurring_names = distinct_names = 0
    for index, name in enumerate(names):
        cells = _get_cells(rows, index)
        if name.lower() in MISSING_TOKENS or len(cells) < 5:
            continue
        if _is_numeric(cells):
            numeric_names += _is_value(name)
            text_names += not _is_value(name)
        elif 1 < len(set(cells)) <= len(cells) / 2:  # a categorical column
            recurring_names += name in cells
            distinct_names += name not in cells
    header_votes = text_names + distinct_names
    if recurring_names > header_votes or (numeric_names and not header_votes):
        raise DataError(
            f"line {line} looks like data, not like a header; {NO_HEADER_HINT} (its columns are "
            "then named 0, 1, ...), or else to the header's line"
        )


class TableBuilder:
    """Labels, validates and types the columns under one header, one block of rows at a time."""

    def __init__(
        self, header: Sequence[str], source: Source, options: ColumnOptions, separator: str = ","
    ) -> None:
        self.header = [" ".join(name.split()) for name in header]
        if source.header is False:
            self.header = [str(k) for k in range(len(header))]
        names = [name or f"Unnamed: {k}" for k, name in enumerate(self.header)]
        self.labels = number_duplicates(names)
        self.names_by_label = dict(zip(self.labels, names, strict=True))
        check_unique_labels(self.labels)
        self.resolver = ColumnResolver(self.labels)
        self.text_labels = set(map(self.resolver.find_label, options.as_text))
        if options.only is not None:
            self.text_labels |= set(self.labels) - set(map(self.resolver.find_label, options.only))
        self.parser = CellParser(source, False, separator, lossless=options.only is not None)
        self.column_sums: dict[str, float] = {}
        self.row_count = 0

    def build_table(
        self,
        columns: Sequence[Any],
        is_last: bool = True,
        numeric_cells: Mapping[Any, Any] = frozendict(),
    ) -> pa.Table:
        """Drop empty rows, notes and unnamed empty columns, and parse the string columns.

        `numeric_cells` maps a workbook's mixed columns to the cells that are stored as numbers.
        """
        cells = {}
        for name, label, column in zip(self.header, self.labels, columns, strict=True):
            column = trim_cells(column) if column.type == pa.string() else column
            if name or column.null_count < len(column):
                cells[label] = column
        if cells and sum(not column.null_count for column in cells.values()) < 2:
            mask = summary_rows.find_data_rows(list(cells.values()), is_last)
            cells = {label: column.filter(mask) for label, column in cells.items()}
            numeric_cells = {label: column.filter(mask) for label, column in numeric_cells.items()}
        row_count, first_row = len(next(iter(cells.values()), [])), self.row_count + 1
        check_shape(0, len(cells))
        texts = {label: column for label, column in cells.items() if column.type == pa.string()}
        summary_rows.check_repeated_header(texts, self.names_by_label, len(cells), first_row)
        if row_count and is_last:
            summary_rows.check_total_label(list(cells.values()))
        unparsed = {label: text for label, text in texts.items() if label not in self.text_labels}
        cells |= self.parser.parse_columns(unparsed, self.resolver, first_row, numeric_cells)
        cells |= {k: cells[k].cast(pa.string()) for k in cells if k in self.text_labels}
        if row_count:
            summary_rows.check_total_sums(cells, self.column_sums, first_row, is_last)
        self.row_count += row_count
        return pa.table(cells)

"""Excel and OpenDocument sheets, read by calamine. Cells keep their stored types."""

import io
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import reduce
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa
import python_calamine as calamine

from fsengine.errors import DataError, format_suggestion
from fsengine.io.formats.layout import HEADER_SEARCH_ROWS, TableBuilder, find_header
from fsengine.io.frames import MAX_EXACT_INTEGER, ColumnOptions
from fsengine.io.limits import check_memory
from fsengine.spec.source import Source

CELL_BYTES = 24  # at least: a reference in its row and in its column, and its Arrow value
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_XLSX = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


def read_workbook(raw: bytes, source: Source, options: ColumnOptions) -> pa.Table:
    try:
        workbook = calamine.load_workbook(io.BytesIO(raw))
        sheet_name = _choose_sheet(workbook, source.sheet)
        rows = _read_rows(workbook, sheet_name, raw)
    except calamine.PasswordError:
        raise DataError("it is locked with a password; save a copy without one") from None
    except calamine.CalamineError:
        raise DataError(
            "it is damaged, too large, locked with a password, or not a workbook"
        ) from None
    head = [list(map(_format_cell, r)) for r in rows[: HEADER_SEARCH_ROWS + (source.header or 0)]]
    header_index, data_start = find_header(head, source)
    builder = TableBuilder(head[header_index], source, options)
    cells = list(zip(*rows[data_start:], strict=True)) or [()] * len(builder.labels)
    for index in _find_uncomputed_formulas(raw, sheet_name, cells, data_start):
        if (label := builder.labels[index]) not in builder.text_labels:
            raise DataError(
                f"column {builder.resolver.format_label(label)} holds formulas whose results are "
                "not stored; save the workbook once in a spreadsheet program, or list the column "
                "in columns.ignore"
            )
    columns, numeric_cells = list(map(_convert_uniform_column, cells)), {}
    for index, column in enumerate(cells):
        if columns[index] is None:
            columns[index] = pa.array(map(_format_cell, column), pa.string())
            numbers = [cell if type(cell) in (int, float) else None for cell in column]
            numeric_cells[builder.labels[index]] = _convert_uniform_column(numbers)
    return builder.build_table(columns, numeric_cells=numeric_cells)


def _choose_sheet(workbook: calamine.CalamineWorkbook, sheet: str | int | None) -> str:
    names = workbook.sheet_names
    if sheet is not None:
        if str(sheet) in names:
            return str(sheet)
        if isinstance(sheet, int) and 0 <= sheet < len(names):
            return names[sheet]
        suggestion = format_suggestion(sheet, names)
        raise DataError(f"there is no sheet {sheet!r} among {names}{suggestion}")
    visible = [
        each.name
        for each in workbook.sheets_metadata
        if each.visible == calamine.SheetVisibleEnum.Visible
        and each.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    if len(visible) == 1:
        return visible[0]
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in visible]
    tables = [each.name for each in sheets if each.height > 5 and each.width > 1]
    if len(tables) > 1:
        raise DataError(f"the sheets {tables} all hold tables; choose one with data.sheet")
    return (tables or visible or names)[0]


def _read_rows(workbook: calamine.CalamineWorkbook, name: str, raw: bytes) -> list[list[Any]]:
    """Return the sheet's rows, with a vertically merged cell repeated in each of its rows."""
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merges = [(top, bottom, left) for (top, left), (bottom, _) in sheet.merged_cell_ranges]
    except calamine.MergedCellsNotSupported:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        merges = list(_find_ods_merges(raw, name))
    last_row, last_column = sheet.end or (0, 0)  # one stray cell can make the range huge
    check_memory(CELL_BYTES * last_row * last_column)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    for top, bottom, left in merges:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(cell is not None for cell in row):
                row[left] = rows[top][left]
    return rows


def _find_ods_merges(raw: bytes, name: str) -> Iterator[tuple[int, int, int]]:
    """Yield (top, bottom, left) of merged ranges, which calamine reports only for Excel."""
    xml = zipfile.Path(io.BytesIO(raw), "content.xml").read_bytes()
    if xml.count(b'rows-spanned="') == xml.count(b'rows-spanned="1"'):
        return
    tables = ElementTree.fromstring(xml).iter(f"{_ODS}table")
    top = 0
    for row in next(t for t in tables if t.get(f"{_ODS}name") == name).iter(f"{_ODS}table-row"):
        left = 0
        for cell in row:
            if (span := int(cell.get(f"{_ODS}number-rows-spanned", 1))) > 1:
                yield top, top + span - 1, left
            left += int(cell.get(f"{_ODS}number-columns-repeated", 1))
        top += int(row.get(f"{_ODS}number-rows-repeated", 1))


def _find_uncomputed_formulas(
    raw: bytes, sheet_name: str, columns: list[tuple[Any, ...]], data_start: int
) -> Iterator[int]:
    """Yield the column index of each formula that has no stored result.

    calamine returns such a cell as empty or, if XlsxWriter wrote it, as 0.
    """
    zero_columns = {k for k, column in enumerate(columns) if column and set(column) <= {0, None}}
    if not zero_columns and not any(None in column for column in columns):
        return
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(io.BytesIO(raw)) as archive:
        xml = archive.read(_find_sheet_path(archive, sheet_name))
        if b"<f>" not in xml and b"<f " not in xml:
            return
        is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        for _, cell in ElementTree.iterparse(io.BytesIO(xml)):
            if cell.tag == f"{_XLSX}row":
                cell.clear()
            elif cell.find(f"{_XLSX}f") is not None and (reference := cell.get("r")):
                letters = reference.rstrip("0123456789")
                index = reduce(lambda n, letter: 26 * n + ord(letter) - 64, letters, 0) - 1
                row = int(reference.removeprefix(letters)) - 1 - data_start
                is_empty = cell.get("t") != "str" and not cell.findtext(f"{_XLSX}v")
                is_data = index < len(columns) and 0 <= row < len(columns[0])
                if is_data and (is_empty or (is_stale and index in zero_columns)):
                    yield index


def _find_sheet_path(archive: zipfile.ZipFile, name: str) -> str:
    """The number in a sheet's path need not be its index, as after a chartsheet."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    ids = {k.get("name"): v for k in sheets for key, v in k.items() if key.endswith("}id")}
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {each.get("Id"): each.attrib["Target"] for each in relationships}
    return posixpath.normpath(posixpath.join("/xl", targets[ids[name]]))[1:]


def _convert_uniform_column(cells: Any) -> Any:
    """Return the cells in their common type, or None if they are text or of mixed types."""
    types = set(map(type, cells)) - {type(None)}
    if types <= {int, float}:  # a workbook stores integers as floats
        values = pa.array(cells, pa.float64())
        valid = values.drop_null().to_numpy()
        is_whole = len(valid) and (abs(valid) < MAX_EXACT_INTEGER).all() and (valid % 1 == 0).all()
        return values.cast(pa.int64()) if is_whole else values
    if types <= {date, datetime}:
        timestamps = [datetime(*c.timetuple()[:3]) if type(c) is date else c for c in cells]
        return pa.array(timestamps, pa.timestamp("us"))
    return pa.array(cells) if len(types) == 1 and str not in types else None


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return "" if cell is None else str(cell)

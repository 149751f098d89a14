"""Detect notes, repeated headers and totals, which would otherwise be read as data."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.errors import DataError
from fsengine.kernels.arrays import Array

_TOTAL_LABEL = re.compile(r"(grand |sub-?)?(totals?|sum|summe|gesamt):?", re.IGNORECASE)
_SUMMARY_LABEL = re.compile(rf"{_TOTAL_LABEL.pattern}|(average|mean):?", re.IGNORECASE)
MAX_NOTE_ROWS = 50  # with more single-cell rows, the table is sparse
MAX_CHECKED_COLUMNS = 12
MIN_ADDENDS = 5  # with fewer, a cell often equals their sum by chance
SUM_TOLERANCE = 1e-3  # relative difference between a total and the sum of its rounded cells
SUBTOTAL_SEARCH_ROWS = 5_000


def find_data_rows(columns: list[Any], is_last: bool) -> Array:
    """Return a mask of the rows that are neither empty nor a single-cell caption or note."""
    counts = np.sum([column.is_valid().to_numpy(zero_copy_only=False) for column in columns], 0)
    mask: Array = counts > 0
    full_rows, single_cell_rows = np.flatnonzero(counts > 1), np.flatnonzero(counts == 1)
    if len(columns) < 3 or not len(full_rows) or len(single_cell_rows) > MAX_NOTE_ROWS:
        return mask
    for row in single_cell_rows.tolist():
        column = next(column for column in columns if column[row].is_valid)
        if column.type == pa.string() and re.search(r"[^\W\d]", cell := column[row].as_py()):
            max_spaces = pc.max(pc.count_substring(column.take(full_rows[:1000]), " ")).as_py() or 0
            is_footer = is_last and row > full_rows[-1]
            # A note has more words than the column's values, or follows a dropped row at the end.
            is_sentence = cell.count(" ") > max_spaces and (is_footer or max_spaces < 2)
            mask[row] = not (is_sentence or (is_footer and not mask[row - 1]))
    return mask


def check_repeated_header(
    texts: dict[str, Any], names: dict[str, str], column_count: int, first_row: int
) -> None:
    labels = list(texts)
    if len(labels) < max(2, column_count - 1) or labels[-1].isdigit():
        return
    row = pc.index(texts[labels[-1]], names[labels[-1]]).as_py()
    if row >= 0 and all(texts[label][row].as_py() == names[label] for label in labels[1:]):
        raise DataError(f"data row {row + first_row} repeats the header; remove it")


def check_total_label(columns: list[Any]) -> None:
    """Reject a last row that begins with a label such as "Total". Elsewhere it is a category."""
    for index, column in enumerate(columns[:MAX_CHECKED_COLUMNS]):
        if isinstance(cell := column[-1].as_py(), str) and _SUMMARY_LABEL.fullmatch(cell):
            is_label = index or _TOTAL_LABEL.fullmatch(cell) or len(column) > 50
            if is_label and pc.sum(pc.equal(column, cell)).as_py() == 1:
                raise DataError("the last row is a total, not data; remove it")
        if cell is not None:
            return


def check_total_sums(
    cells: dict[str, Any], column_sums: dict[str, float], first_row: int, is_last: bool
) -> None:
    """Reject a row that sums all rows before it or, as the first row, all rows after it.

    `column_sums` holds the sums of the previous blocks, and is updated.
    """
    labels = [k for k, c in cells.items() if pa.types.is_integer(c.type) or c.type == pa.float64()]
    votes, suspect_rows, columns = Counter[int](), set[int](), []
    for label in labels[:MAX_CHECKED_COLUMNS]:
        values = cells[label].to_numpy(zero_copy_only=False).astype(float)
        values[~np.isfinite(values)] = 0
        columns.append(values)
        total = column_sums[label] = column_sums.get(label, 0.0) + values.sum()
        for row, addends in _find_sum_rows(values, total, first_row == 1, is_last).items():
            if np.count_nonzero(addends) >= MIN_ADDENDS:
                votes[row] += 1
                # A chance match rarely exceeds twice every addend, or is exact in its decimals.
                is_large = (addends >= 0).all() and values[row] > 2 * addends.max()
                if is_large or (
                    values[row] % 1 and np.isclose(values[row], addends.sum(), 1e-9, 0)
                ):
                    suspect_rows.add(row)
    for row in sorted(suspect_rows):
        nonzero_count = sum(values[row] != 0 for values in columns)
        is_last_row = is_last and row == len(columns[0]) - 1
        if votes[row] >= (nonzero_count / 3 if is_last_row else max(2, 0.6 * nonzero_count)):
            location = "the last row" if is_last_row else f"data row {row + first_row}"
            raise DataError(f"{location} is a total of other rows, not data; remove it")


def _find_sum_rows(values: Array, total: float, is_first: bool, is_last: bool) -> dict[int, Array]:
    """Map each row that equals a sum of other rows to its addends within this block."""
    head = values[: SUBTOTAL_SEARCH_ROWS if is_first else 0]
    is_subtotal = (np.abs(np.cumsum(head) - 2 * head) <= 1e-9 * np.abs(head)) & (head != 0)
    sum_rows = {row: values[:row] for row in np.flatnonzero(is_subtotal)[:10].tolist()}
    for row, addends in ((len(values) - 1, values[:-1]), (0, values[1:])):
        is_total = values[row] and abs(total - 2 * values[row]) <= SUM_TOLERANCE * abs(values[row])
        if is_total and is_last and (row or is_first):
            sum_rows[row] = addends
    return sum_rows

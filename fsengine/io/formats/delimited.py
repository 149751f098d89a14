"""Delimited text. Arrow tokenizes it, because it rejects a ragged row instead of padding it."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fsengine.errors import DataError
from fsengine.io.formats import layout
from fsengine.io.frames import ColumnOptions
from fsengine.io.limits import MAX_LINE_LENGTH, check_shape
from fsengine.spec.source import Source

SEPARATORS = ",;\t|"
SEPARATOR_SAMPLE_LENGTH = 1 << 22  # characters; a header and a row of the widest table
MIN_BLOCK_ROWS = 5_000  # types are inferred per block, so wide files need larger blocks
MAX_FIELD_WIDTH = 30  # characters of a number or a date; longer text must not enlarge the blocks
MAX_CELL_LENGTH = 2 * MAX_LINE_LENGTH  # a quote that stays open for longer is treated as unclosed
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|.+")
_BARE_COMMA = re.compile(r"\D,[^ ]|,[^\d ]")  # neither inside a number nor as in prose
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def read_delimited(
    chunks: Iterator[str], block_size: int, source: Source, options: ColumnOptions
) -> Iterator[pa.Table]:
    """Yield one table per block. `chunks` hold whole lines, of about `block_size` characters.

    pyarrow.csv.open_csv would read a file on a background thread, which hangs the interpreter at
    exit if the reader is still referenced, as it is by a traceback.
    """
    block, separator = next(chunks, ""), source.separator
    if hint := re.match(r'"?sep=(.)"?[^\S\r\n]*(?=[\r\n])', block):  # Excel's convention
        block, separator = block[hint.end() :], separator or hint[1]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))  # 128 KB by default
    row_count = layout.HEADER_SEARCH_ROWS + (source.header or 0)
    separator = separator or _detect_separator(block[:SEPARATOR_SAMPLE_LENGTH], row_count)
    rows, offsets = _read_head(block, separator, row_count)
    header, data_start = _parse_header(rows, source)
    has_padded_quotes = f'{separator} "' in block[: offsets[-1]]
    min_block_size = MIN_BLOCK_ROWS * min(offsets[-1] // len(rows), MAX_FIELD_WIDTH * len(header))
    line_count = len(_LINE.findall(block, 0, offsets[data_start]))
    block = block[offsets[data_start] :]
    builder = layout.TableBuilder(header, source, options, separator)
    for chunk in chain(chunks, [""]):
        if chunk and (len(block) < min_block_size or len(chunk) < block_size / 2):
            block += chunk
            continue
        if has_padded_quotes:  # in `a, "b, c"` Arrow would take the quotes for text
            quoted_cell = rf'(?m)(^|{re.escape(separator)}) *("(?:[^"]++|"")*+"?)'
            block = re.sub(quoted_cell, r"\1\2", block)
        columns, open_row = _tokenize_block(block, separator, len(header), line_count)
        line_count += block.count("\n") - open_row.count("\n")
        if open_row and (not chunk or len(open_row) > MAX_CELL_LENGTH):
            raise DataError(f"a quote opens in line {line_count + 1} and never closes")
        if '"' in block:
            _check_stray_quotes(columns, separator, builder.row_count)
        block = open_row + chunk
        table, columns = builder.build_table(columns, is_last=not chunk), []  # frees the text
        yield table


def _read_head(block: str, separator: str, row_count: int) -> tuple[list[list[str]], list[int]]:
    """Return the first rows, and their offsets in `block` followed by the last row's end."""
    rows, offsets, end = [], [0], 0
    lines = (block[match.start() : (end := match.end())] for match in _LINE.finditer(block))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    for row in islice(reader, row_count):
        rows.append(row)
        offsets.append(end)
    return rows, offsets


def _detect_separator(block: str, row_count: int) -> str:
    """Return the separator that gives the largest fraction of rows one width above 1.

    In a tie, a comma that may be part of the cells loses, and then the fraction of numbers decides.
    """
    scores = {}
    for separator in SEPARATORS:
        rows, offsets = _read_head(block, separator, row_count)
        rows = [row for row in rows if row]
        if widths := Counter(len(row) for row in rows if len(row) > 1):
            cells = [cell.strip() for row in rows for cell in row[: layout.HEADER_SEARCH_COLUMNS]]
            number_fraction = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) / len(cells)
            is_bare = separator != "," or bool(_BARE_COMMA.search(block, 0, offsets[-1]))
            scores[separator] = max(widths.values()) / len(rows), is_bare, number_fraction
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise DataError(f"the separator could be any of {best}; set data.separator")
    return best[0] if best else ","


def _parse_header(rows: list[list[str]], source: Source) -> tuple[list[str], int]:
    """Return the header's cells and the index of the first data row."""
    header_index, data_start = layout.find_header(rows, source)
    header = rows[header_index]
    data_rows = [row for row in rows[data_start:] if any(row)] or [header]
    width = Counter(map(len, data_rows)).most_common(1)[0][0]
    check_shape(0, width)
    # Trailing separators on only the header, or on only the data rows.
    longer_rows = data_rows if width > len(header) else [header]
    if not any("".join(row[min(width, len(header)) :]).strip() for row in longer_rows):
        header = (header + [""] * width)[:width]
    if len(header) == 1 and not source.separator:
        raise DataError("it has one column only; set data.separator")
    return header, data_start


def _tokenize_block(
    block: str, separator: str, width: int, line_offset: int
) -> tuple[list[Any], str]:
    """Return the string columns, and the text of a last row whose quote is still open."""
    # The sentinel closes an open quote and is too wide, so Arrow hands that row to the handler.
    sentinel = f'\n\x04"{separator * width}'
    invalid_rows = []

    def handle_invalid_row(row: Any) -> str:
        if not row.text.strip(f"{separator} \t\x1a"):
            return "skip"
        invalid_rows.append(row)
        return "skip" if row.text.endswith(sentinel[1:]) else "error"

    content = (block + sentinel).encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(width))),
                use_threads=False,  # otherwise rows are not numbered
                block_size=min(len(content) + 1, 1 << 30),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=handle_invalid_row
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                default_column_type=pa.string(),
                strings_can_be_null=True,
                null_values=[""],
            ),
        )
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        return columns, invalid_rows[-1].text[: -len(sentinel)]
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
    row = invalid_rows[0]
    line = line_offset + block.count("\n", 0, max(0, f"\n{block}".find(f"\n{row.text}"))) + 1
    if "\n" in row.text.strip():
        raise DataError(f"a stray quote in line {line} joins the following lines; fix that line")
    raise DataError(
        f"line {max(line, line_offset + row.number)} has {row.actual_columns} cells and the header "
        f"has {width}; fix or remove that line, or set data.separator or data.header if they were "
        "detected wrongly"
    )


def _check_stray_quotes(columns: list[Any], separator: str, row_offset: int) -> None:
    """Reject multiline cells in which every line has as many separators as a row."""
    for text in columns:
        if np.frombuffer(text.buffers()[2] or b" ", np.uint8).min(initial=255) > ord("\r"):
            continue
        breaks, separators, padded = (
            pc.count_substring_regex(text, pattern).fill_null(0).to_numpy()
            for pattern in (r"[\r\n]+", re.escape(separator), re.escape(f"{separator} "))
        )
        has_rows = (breaks > 0) & (separators >= breaks * max(1, len(columns) - 1))
        # Prose can have that many commas too, but with a space after each.
        has_rows &= (separators - padded >= breaks * (len(columns) - 1)) | (breaks > 10)
        if has_rows.sum() > (breaks > 0).sum() / 2 or (breaks[has_rows] > 10).any():
            row = int(np.argmax(has_rows))
            raise DataError(
                f"a stray quote in data row {row_offset + row + 1} joins the {breaks[row]:,} "
                "following lines; remove the quote, or double it inside a quoted cell"
            )

"""Parse string columns as numbers, dates, durations and booleans.

A column is converted only if it has one interpretation, and that merges no distinct values.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.errors import DataError, format_errors
from fsengine.io.column_names import ColumnResolver
from fsengine.io.formats.datetimes import (
    ZONE_NAME,
    DateParser,
    is_minutes_and_seconds,
    parse_durations,
)
from fsengine.io.formats.numbers import NumberParser, ParsedNumbers, has_collisions
from fsengine.io.formats.tokens import (
    MAX_INVALID_FRACTION,
    MAX_LOW_CARDINALITY,
    AmbiguousFormatError,
    ColumnParseError,
    match_regex,
)
from fsengine.io.frames import has_long_integers
from fsengine.io.missing_values import MISSING_TOKENS, MISSING_WORDS
from fsengine.kernels.arrays import Array
from fsengine.spec.source import Source

_IDENTIFIER = r"^[a-z]{1,2}[-_]?\d+$|\d[a-z]+\d+[a-z]"  # skips the slow parser for unique keys


def trim_cells(column: Any) -> Any:
    """Trim whitespace, and replace empty strings with null."""
    text = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    # As a signed byte, the first byte of all whitespace is at most 32. Most columns have none.
    content = text.buffers()[2]
    if not content or np.frombuffer(content, np.int8).min() <= 32:
        text = pc.utf8_trim_whitespace(text)
    if pc.min(pc.binary_length(text)).as_py() == 0:
        return pc.if_else(pc.equal(text, ""), None, text)
    return text


class CellParser:
    """Parses the string columns of one table, which share a decimal mark and a date order.

    In a `typed` source, such as a frame, strings may be intentional: codes stay text, and errors
    are collected in `errors` instead of raised. A `lossless` parser converts only the cells that
    format back to about the same text. `numeric` columns are declared as numbers, and
    high-cardinality `targets` are never codes.
    """

    def __init__(
        self,
        source: Source | None,
        typed: bool,
        separator: str = ",",
        lossless: bool = False,
        numeric: Collection[Hashable] = (),
        targets: Collection[Hashable] = (),
    ) -> None:
        source = source or Source()
        self.typed, self.lossless, self.numeric, self.targets = typed, lossless, numeric, targets
        self.missing_tokens = [*MISSING_TOKENS, *(str(each).lower() for each in source.missing)]
        self.number_parser = NumberParser(source.decimal, separator)
        self.date_parser = DateParser(source.dayfirst)
        self.errors: dict[Hashable, str] = {}
        self.has_ambiguous_format = False  # whether an option would resolve one of `errors`

    def parse_columns(
        self,
        columns: dict[Any, Any],
        resolver: ColumnResolver | None = None,
        first_row: int = 1,
        numeric_cells: Mapping[Any, Any] = frozendict(),
    ) -> dict[Any, Any]:
        """Return only the converted columns. A workbook's `numeric_cells` keep their values."""
        parsed: dict[Any, Any] = {}
        for is_final in (False, True):  # unambiguous columns first: they may resolve the others
            for label in [label for label in columns if label not in parsed]:
                text, numbers = columns[label], numeric_cells.get(label)
                try:
                    if numbers is not None:
                        parsed[label] = self._parse_mixed(label, text, numbers, is_final)
                    else:
                        parsed[label] = self._parse_column(label, text, is_final)
                except ColumnParseError as error:
                    is_ambiguous = isinstance(error, AmbiguousFormatError)
                    if is_final or not is_ambiguous:
                        parsed[label] = text
                        self.has_ambiguous_format |= is_ambiguous
                        if is_ambiguous or not self.lossless:
                            self.errors[label] = _format_error(error, first_row)
        if self.errors and not self.typed:
            format_label = (resolver or ColumnResolver(columns)).format_label
            errors = [f"column {format_label(k)} {error}" for k, error in self.errors.items()]
            raise DataError(format_errors("unclear cells", errors))
        return {label: column for label, column in parsed.items() if column is not columns[label]}

    def _parse_mixed(self, label: Hashable, text: Any, numbers: Any, is_final: bool) -> Any:
        if numbers.null_count == len(numbers):  # stored as text throughout, so it may be codes
            try:
                return self._parse_column(label, text, is_final)
            except ColumnParseError as error:
                if error.invalid_mask is None:
                    raise
                return text
        strings = pc.if_else(numbers.is_valid(), None, text)
        is_text = self._find_present(pc.utf8_lower(strings.fill_null("")))
        if not is_text.any():
            return numbers
        values = self._parse_column(label, strings, is_final)
        if has_long_integers(values):  # keys that a spreadsheet can store only as text
            return text
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            return pc.coalesce(numbers, values.cast(pa.float64(), safe=False))
        is_continuous = pc.count_distinct(numbers).as_py() > len(numbers) / 2
        if is_continuous and is_text.mean() <= MAX_INVALID_FRACTION:
            raise ColumnParseError("holds numbers, but also other text", is_text)
        return text

    def _find_present(self, tokens: Any) -> Array:
        is_missing = pc.is_in(tokens, pa.array(self.missing_tokens, tokens.type))
        return np.asarray(pc.invert(is_missing))

    def _parse_column(self, label: Hashable, text: Any, is_final: bool) -> Any:
        if text.null_count == len(text):
            return pa.nulls(len(text), pa.float64())
        values = None if self.typed else self.number_parser.cast_plain(text)
        if values is not None and not self._has_collisions(text, values):
            return values
        encoded = text.dictionary_encode()
        all_tokens = pc.utf8_lower(encoded.dictionary)
        is_present = self._find_present(all_tokens)
        tokens = all_tokens.filter(is_present)
        # "none" beside "unknown" are two answers, not two spellings of a missing value.
        has_answers = len(MISSING_WORDS & set(all_tokens.filter(~is_present).to_pylist())) > 1
        if not len(tokens) or (has_answers and len(tokens) <= MAX_LOW_CARDINALITY):
            return text
        indices = pa.array(np.cumsum(is_present) - 1, mask=~is_present)  # into `tokens`
        values = None
        if match_regex(tokens[:200], r"\d|^[+-]?inf(inity)?$").mean() > 0.5:
            try:
                values = self._parse_tokens(label, encoded, tokens, is_present, is_final)
            except ColumnParseError as error:
                if error.invalid_mask is not None:  # expand the mask from tokens to rows
                    row_mask = pa.array(error.invalid_mask).take(indices).take(encoded.indices)
                    error.invalid_mask = np.asarray(row_mask.fill_null(False))
                raise
        elif not self.typed and len(tokens) <= 6 and set(tokens.to_pylist()) <= {"true", "false"}:
            values = pc.equal(tokens, "true")
        return text if values is None else values.take(indices).take(encoded.indices)

    def _has_collisions(self, text: Any, values: Any) -> bool:
        """In a continuous column, whose values rarely repeat, 2.5 and 2.50 do not collide."""
        if pa.types.is_integer(values.type):
            return False
        head = np.sort(values[:1000].drop_null().to_numpy())
        distinct_count = np.count_nonzero(head[1:] > head[:-1]) + 1
        min_count = max(MAX_LOW_CARDINALITY, 0.9 * np.count_nonzero(~np.isnan(head)))
        if not self.lossless and distinct_count > min_count:
            return False
        tokens = text.unique().drop_null()
        return has_collisions(tokens, tokens.cast(pa.float64()))

    def _parse_tokens(
        self, label: Hashable, encoded: Any, tokens: Any, is_present: Array, is_final: bool
    ) -> Any:
        """Return one value for each of `tokens`, or None if the column stays text."""
        is_declared = label in self.numeric
        is_code = self.typed and not is_declared and len(tokens) <= MAX_LOW_CARDINALITY
        counts = np.bincount(encoded.indices.drop_null())[is_present]
        cased_tokens = encoded.dictionary.filter(is_present)
        numbers: ParsedNumbers | None
        if (values := self.number_parser.cast_plain(tokens)) is not None:
            collides = pa.types.is_floating(values.type) and has_collisions(tokens, values)
            numbers = ParsedNumbers(values, True, collides)
        elif not self.typed and is_minutes_and_seconds(tokens):
            return None  # another block may have only mm:ss, so the whole column is parsed later
        elif (values := parse_durations(tokens)) is not None:
            is_allowed = not self.lossless or match_regex(tokens, r"^-?\d+ days( |$)").all()
            return values if is_allowed else None
        elif (values := self.date_parser.parse_dates(cased_tokens, is_final)) is not None:
            return None if self.lossless and match_regex(cased_tokens, ZONE_NAME).any() else values
        elif is_code or match_regex(tokens[:200], _IDENTIFIER).mean() > 0.9:
            return None
        else:
            numbers = self.number_parser.parse_formatted(tokens, counts, is_final, is_declared)
        if numbers is None or is_code:
            return None
        if self.lossless:
            return numbers.values if numbers.is_plain and not numbers.has_collisions else None
        if is_declared or len(tokens) > max(MAX_LOW_CARDINALITY, counts.sum() / 2):
            return numbers.values
        # A frame stores plain numbers as strings if they are codes, or if a token marks nulls.
        is_code = self.typed and numbers.is_plain and label not in self.targets
        return None if numbers.has_collisions or (is_code and is_present.all()) else numbers.values


def _format_error(error: ColumnParseError, first_row: int) -> str:
    if error.invalid_mask is None:
        return str(error)
    rows = np.flatnonzero(error.invalid_mask) + first_row
    hint = "list missing-value spellings in data.missing, or give it the type category under expect"
    if rows.tolist() == [1]:
        hint = f"if that row is the header, set data.header; if not, remove it, {hint}"
    return f"{error} in {len(rows):,} of its cells, first in data row {rows[0]}; {hint}"

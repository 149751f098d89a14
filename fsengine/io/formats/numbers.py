"""Parse numbers with one grammar: a sign, digits with marks, and one unit per column."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.io.formats.tokens import (
    MAX_INVALID_FRACTION,
    MAX_LOW_CARDINALITY,
    AmbiguousFormatError,
    ColumnParseError,
    match_regex,
    replace_regex,
)
from fsengine.io.frames import MAX_EXACT_INTEGER
from fsengine.kernels.arrays import Array

SAMPLE_SIZE = 30  # cells that decide whether to try Arrow's cast
_SPACE = r"\s\x{a0}\x{202f}\x{2009}"
_DIGITS_BY_MARK = frozendict({
    ".": r"^(((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?)$",
    ",": r"^(((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)(e[+-]?\d+)?|inf(inity)?)$",
})  # fmt: skip
_LETTER = r"[a-z\x{b5}\x{df}-\x{7ff}]"  # \pL takes milliseconds to compile, for every column
_CURRENCY = r"[$\x{a2}-\x{a5}\x{e3f}\x{20a0}-\x{20cf}]"
_ISO_CODE = "usd|eur|gbp|chf"
_NUMBER = (
    rf"^(?P<prefix>[^\d.,]*?(?:{_LETTER}\.)?[{_SPACE}]*)"
    rf"(?P<digits>[.,]?\d(?:[\d.,]|['\x{{2019}}{_SPACE}]\d{{3}})*(?:e[+-]?\d+)?|inf(?:inity)?)"
    r"(?P<suffix>\D*(?:m[23]|/\d+ ?[a-z]+)?)$"
)
# Not part of a unit: signs, accounting parentheses and spreadsheets' text escapes.
_PADDING = rf"^[-+−–('=\"{_SPACE}]+|[-+−–)\"{_SPACE}]+$"
# Units are encoded as "prefix|suffix". A symbol (or no unit) means a number at any cardinality.
_SYMBOL = rf"^([a-z]{{0,3}}{_CURRENCY}|{_ISO_CODE})?\|({_CURRENCY}|%|{_ISO_CODE})?$"
_UNIT = rf"^([a-z]{{0,3}}{_CURRENCY}|{_LETTER}{{1,3}}\.?)?\|([a-z$%/\x{{a2}}-\x{{ffff}}][^<>]*)?$"


class ParsedNumbers(NamedTuple):
    values: Any
    is_plain: bool  # no unit or integer digit was discarded
    has_collisions: bool  # as between 3.1 and 3.10


class NumberParser:
    """Parses the numbers of one table, whose columns share a decimal mark."""

    def __init__(self, decimal: str | None, separator: str) -> None:
        self.decimal, self.separator = decimal, separator
        self.seen_marks: set[str] = set()

    def cast_plain(self, text: Any) -> Any:
        """Fast path: return Arrow's cast if it is unambiguous (collisions aside), or else None."""
        sample = [cell for cell in text[:SAMPLE_SIZE].to_pylist() if cell]
        decimals = [cell for cell in sample if "." in cell]
        sample = sample or text.drop_null()[:SAMPLE_SIZE].to_pylist()
        if not sample or not sample[0][-1].isdigit() or (decimals and self.decimal == ","):
            return None
        is_mark_known = self.decimal or self.seen_marks == {"."}
        if decimals and not is_mark_known and all(map(_is_ambiguous_thousands, decimals)):
            return None
        try:
            data_type = pa.float64() if decimals else pa.int64()
            if len(text) > 1000:
                text[:200].cast(data_type)  # a failing cast is slow, so fail on a slice
            values = text.cast(data_type)
        except pa.ArrowInvalid:
            return None
        if not decimals:
            return values if values.cast(text.type).equals(text) else None  # not 007 or 0x1F
        if (np.abs(values.to_numpy(zero_copy_only=False)) >= MAX_EXACT_INTEGER).any():
            return None
        self.seen_marks.add(".")
        return values

    def parse_formatted(
        self, tokens: Any, counts: Array, is_final: bool, is_declared: bool
    ) -> ParsedNumbers | None:
        """Parse lower-case `tokens` with frequencies `counts`. A declared column is not codes."""
        is_diverse = is_declared or len(tokens) > MAX_LOW_CARDINALITY
        digits, is_negative, units = _split_tokens(tokens)
        unit, has_unit = _find_common_unit(units, digits, counts)
        is_symbol = unit and match_regex(pa.array([unit]), _SYMBOL)[0]
        if not unit or not (is_symbol or is_diverse):
            return None
        is_valid = {
            mark: match_regex(digits, _DIGITS_BY_MARK[mark]) & has_unit
            for mark in self.decimal or _DIGITS_BY_MARK
        }
        marks = [mark for mark, mask in is_valid.items() if mask.all()]
        if not marks:
            invalid = min((~mask for mask in is_valid.values()), key=lambda m: counts[m].sum())
            is_number = np.logical_or.reduce(list(is_valid.values()))
            is_rare = counts[invalid].sum() <= MAX_INVALID_FRACTION * counts.sum()
            if is_symbol and is_number.sum() > 10 and (is_rare or is_number.all()):
                message = "holds numbers, but also other text or another decimal mark"
                raise ColumnParseError(message, invalid)
            return None
        has_mark = match_regex(digits, "[.,]")
        has_word_prefix = not is_symbol and unit[0].isalpha()
        if not (is_declared or has_mark.any()) and (
            has_word_prefix or match_regex(digits, r"^0\d").any()
        ):
            return None  # codes such as "Lot 12" or "02"
        if not (mark := self._choose_mark(marks, digits, has_mark, is_diverse, is_final)):
            return None
        digits = pc.replace_substring(digits, "," if mark == "." else ".", "")
        digits = pc.replace_substring(digits, ",", ".")
        if is_negative.any():
            digits = pc.if_else(is_negative, replace_regex(digits, "^(.)", r"-\1"), digits)
        if not match_regex(digits, r"^-?\d+$").all():
            values = digits.cast(pa.float64())
            is_rounded = match_regex(digits, r"^-?[1-9]\d{15,}\.?\d*$").any()
            is_plain = unit == "|" and not is_rounded
            if (collides := has_collisions(digits, values)) and is_rounded and not is_declared:
                return None  # long keys
            return ParsedNumbers(values, is_plain, collides)
        is_phone_number = match_regex(tokens, r"^\+").all()
        try:
            return ParsedNumbers(
                digits.cast(pa.int64()), unit == "|" and not is_phone_number, False
            )
        except pa.ArrowInvalid:
            return None  # identifiers that overflow int64

    def _choose_mark(
        self, marks: list[str], digits: Any, has_mark: Array, is_diverse: bool, is_final: bool
    ) -> str | None:
        """Return the decimal mark, or None if the commas more likely separate list items."""
        if self.decimal or not has_mark.any():
            return marks[0]
        if marks == [","] and not is_diverse and "," not in self.seen_marks:
            if not is_final:
                raise AmbiguousFormatError("")  # retried after the other columns
            if self.seen_marks or self.separator == ",":
                return None
        if len(marks) == 1:
            self.seen_marks.add(marks[0])
            return marks[0]
        # Every mark is followed by three digits, as in 1,234 or 1.234.
        if is_final and len(self.seen_marks) == 1:
            return next(iter(self.seen_marks))
        has_comma = match_regex(digits, ",").any()
        if is_final and not has_comma and (self.separator != ";" or has_mark.all()):
            return "."
        raise AmbiguousFormatError(
            "has a mark followed by three digits, which could be a decimal mark or a thousands "
            'separator; set data.decimal to "." or ","'
        )


def has_collisions(tokens: Any, values: Any) -> bool:
    """Whether distinct tokens parse to one value. 1 and 1.0 are one token, as are 0 and -0."""
    value_count: int = pc.count_distinct(pc.add(values, 0.0)).as_py()  # -0.0 + 0.0 is 0.0
    if value_count == len(tokens):
        return False
    normalized = replace_regex(replace_regex(tokens, r"^\+|\.0*$"), r"^-0$", "0")
    return bool(value_count < pc.count_distinct(normalized).as_py())


def _is_ambiguous_thousands(cell: str) -> bool:
    integer, _, fraction = cell.lstrip("+-").partition(".")
    return len(fraction) == 3 and 0 < len(integer) <= 3 and integer[0] != "0"


def _split_tokens(tokens: Any) -> tuple[Any, Array, Any]:
    """Return each token's digits, whether it is negative, and its unit."""
    if match_regex(tokens, r"^-?[\d.,]+$").all():
        return pc.utf8_ltrim(tokens, "-"), match_regex(tokens, "^-"), pa.repeat("|", len(tokens))
    groups = pc.extract_regex(tokens.cast(pa.string()), _NUMBER).flatten()
    prefix, digits, suffix = (group.fill_null("") for group in groups)
    is_negative = match_regex(prefix, "[-−–]") | match_regex(suffix, "^[-−–]$")
    is_negative |= match_regex(prefix, r"\(") & match_regex(suffix, r"\)")
    # A letter directly before the digits, as in v1.2 or E-11.9, marks a code.
    is_code = match_regex(prefix, f"{_LETTER}-?$") & ~match_regex(prefix, f"({_ISO_CODE})-?$")
    suffix = replace_regex(replace_regex(suffix, _PADDING), "([a-z]{2})s$", r"\1")  # day, days
    units = pc.binary_join_element_wise(replace_regex(prefix, _PADDING), suffix, "|")
    digits = replace_regex(digits, rf"['\x{{2019}}{_SPACE}]")
    return digits, is_negative, pc.if_else(is_code, "code", units)


def _find_common_unit(units: Any, digits: Any, counts: Array) -> tuple[str | None, Array]:
    """Return the most frequent unit, if it is valid, and a mask of the compatible tokens."""
    encoded = units.dictionary_encode()
    names, codes = encoded.dictionary, encoded.indices.to_numpy()
    is_unitless = match_regex(names, r"^\|$")
    is_currency = match_regex(names, _SYMBOL) & ~match_regex(names, "%")
    unit_counts = np.bincount(codes, counts)
    # A currency, or the unit of a zero, may be omitted. 5% beside 0.05 is incompatible.
    if is_currency.all() and not is_unitless.all():
        unit_counts[is_unitless] = 0
    index = int(np.argmax(unit_counts))
    is_omitted = is_unitless[codes] & (is_currency[index] | match_regex(digits, "^[0.,]+$"))
    unit = names[index].as_py() if match_regex(names, _UNIT)[index] else None
    return unit, (codes == index) | is_omitted

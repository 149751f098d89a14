"""Bands: coarse bins for display, whose names contain cut points and category names from the data.

Cut points are rounded before the rows are assigned, so a band contains exactly the rows that
satisfy its printed condition.
"""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fsengine.kernels.arrays import Array
from fsengine.preprocessing.table import ColumnKind, Table

CUT_TOLERANCE = 0.2  # the fraction of a band's rows by which a cut may move to a rounder number
MIN_BAND_ROWS = 5  # for numeric bands, unless each distinct value gets its own band
_TIME_STEPS = (86_400, 21_600, 3600, 900, 60, 15, 1)  # seconds


class Bands(NamedTuple):
    """`codes` numbers the bands in order; missing values, if any, have the last code."""

    label: str
    codes: Array
    names: list[str]  # excludes the band of missing values
    cuts: list[str] | None  # the lower bound of each band but the first; None for a category
    is_single_value: list[bool]
    has_missing: bool

    @property
    def code_count(self) -> int:
        return len(self.names) + self.has_missing

    def format_condition(self, members: list[int]) -> str:
        """The condition that selects the bands `members`. Numeric bands must be adjacent."""
        first, last = min(members), max(members)
        if first == len(self.names):
            return f"{self.label} is missing"
        if self.cuts is None or (first == last and self.is_single_value[first]):
            return f"{self.label} is {' or '.join(self.names[k] for k in members)}"
        if first == 0:
            return f"{self.label} < {self.cuts[last]}"
        if last == len(self.cuts):
            return f"{self.label} ≥ {self.cuts[first - 1]}"
        return f"{self.cuts[first - 1]} ≤ {self.label} < {self.cuts[last]}"


def make_bands(table: Table, j: int, count: int) -> Bands:
    """Column `j` in at most `count` bands of about equal size; a category keeps every level."""
    values, label = table.values[j], table.labels[j]
    levels = table.level_names.get(label)
    if not table.categorical[j]:
        return make_numeric_bands(str(label), values, count, table.kinds[j], levels)
    names = [quote_level(level) for level in table.level_names[label]]
    codes = np.nan_to_num(values, nan=len(names)).astype(np.intp)
    return Bands(str(label), codes, names, None, [True] * len(names), len(names) in codes)


def make_numeric_bands(
    label: str, values: Array, count: int, kind: ColumnKind = ColumnKind.NUMBER, levels: Any = None
) -> Bands:
    """`levels` names the values of an ordered category."""
    format_value = _make_formatter(values, kind, levels)
    values = values.view(np.uint8) if values.dtype == bool else values
    is_missing = np.isnan(values)
    distinct, counts = np.unique(values[~is_missing], return_counts=True)
    starts: list[int] = [0] if len(distinct) else []  # indices into `distinct`
    cuts: list[Decimal] = []
    offsets = np.cumsum(counts) - counts  # the row count below each distinct value
    while starts and (span := _find_cut_range(offsets, counts, starts[-1], count - len(cuts))):
        cut, start = _choose_round_cut(distinct, *span, kind)
        cuts.append(cut)
        starts.append(start)

    cut_names = [format_value(cut) for cut in cuts]
    names, is_single = [], []
    for k, (start, stop) in enumerate(zip(starts, [*starts[1:], len(distinct)], strict=False)):
        value = _to_decimal(distinct[start])
        is_single.append(stop - start == 1 and (not cuts or _has_few_decimals(value)))
        if is_single[-1]:
            names.append(format_value(value))
        elif not cuts:
            names.append("any value")
        elif k == 0:
            names.append(f"< {cut_names[0]}")
        elif k == len(cuts):
            names.append(f"≥ {cut_names[-1]}")
        else:
            names.append(f"{cut_names[k - 1]} to < {cut_names[k]}")
    codes = np.searchsorted(distinct[starts[1:]], values, side="right")
    codes[is_missing] = len(names)
    return Bands(label, codes, names, cut_names, is_single, bool(is_missing.any()))


def quote_level(level: object) -> str:
    """Quote a level's name if it could be misread as part of a rule's syntax."""
    text = str(level)
    is_ambiguous = re.search(r'^(missing)?$|^\s|\s$|\s(and|or|is)\s|["<≤≥→]', text)
    return json.dumps(text, ensure_ascii=False) if is_ambiguous or not text.isprintable() else text


def _find_cut_range(
    offsets: Array, counts: Array, start: int, bands_left: int
) -> tuple[int, int] | None:
    """The inclusive range of indices of distinct values at which the next band may begin."""
    if bands_left < 2 or start + 1 == len(counts):
        return None
    if len(counts) - start <= bands_left and counts[start:].sum() > MIN_BAND_ROWS * bands_left:
        return start + 1, start + 1
    total = offsets[-1] + counts[-1]
    band_size = max((total - offsets[start]) / bands_left, MIN_BAND_ROWS)
    ideal_offset = offsets[start] + band_size
    margin = CUT_TOLERANCE * band_size
    first, stop = np.searchsorted(offsets, [ideal_offset - margin, ideal_offset + margin]).tolist()
    if first == stop:  # tied values span the whole range, so take the nearer end of the tie
        ends = [k for k in (first - 1, first) if start < k < len(counts)]
        first = min(ends, key=lambda k: abs(offsets[k] - ideal_offset))
        stop = first + 1
    return (first, stop - 1) if total - offsets[first] >= min(MIN_BAND_ROWS, total // 4) else None


def _has_few_decimals(value: Decimal) -> bool:
    """A longer decimal reads better as an interval, and may be a clipped infinity."""
    return (shifted := value.scaleb(4)) == shifted.to_integral_value()


def _to_decimal(value: Any) -> Decimal:
    """Convert via the dtype's shortest representation, so that a float32 0.1 gives 0.1."""
    is_integer = abs(value.item()) < 2**63 and value == int(value)
    return Decimal(int(value) if is_integer else str(value))


def _choose_round_cut(
    distinct: Array, first: int, last: int, kind: ColumnKind
) -> tuple[Decimal, int]:
    """The roundest cut that starts a band within `distinct[first : last + 1]`, and that index."""
    low, high = _to_decimal(distinct[first - 1]), _to_decimal(distinct[last])
    for cut in _iter_round_numbers(high, high - low, kind):
        if cut <= low:
            continue
        typed = distinct.dtype.type(cut if distinct.dtype.kind == "f" else int(cut))
        start = int(np.searchsorted(distinct, typed))
        # A float32 just under its printed value would fall below the cut as a float64.
        if start >= first and distinct[start].item() >= type(typed.item())(cut):
            return cut, start
    return high, last


def _iter_round_numbers(high: Decimal, span: Decimal, kind: ColumnKind) -> Iterator[Decimal]:
    """Candidate cuts of at most `high`, the roundest first."""
    yield Decimal(0) if high >= 0 and kind != ColumnKind.DATE else high - span
    if kind == ColumnKind.DATE:
        timestamp = np.datetime64(int(high // 1), "s")
        for unit in ("Y", "M"):
            yield Decimal(int(timestamp.astype(f"M8[{unit}]").astype("M8[s]").astype(np.int64)))
    steps = [Decimal(step) for step in _TIME_STEPS] if kind != ColumnKind.NUMBER else []
    max_exponent = 0 if steps else max(span.adjusted(), high.adjusted()) + 1
    for exponent in range(max_exponent, span.adjusted() - 3, -1):
        steps += [Decimal(10).scaleb(exponent - 1), Decimal(5).scaleb(exponent - 1)]
    for step in steps:
        floor = (high / step).to_integral_value("ROUND_FLOOR") * step
        yield floor
        yield floor - step


def _make_formatter(values: Array, kind: ColumnKind, levels: Any) -> Callable[[Decimal], str]:
    if levels is not None:
        return lambda value: quote_level(levels[int(value.to_integral_value("ROUND_CEILING"))])
    if values.dtype == bool:
        return lambda value: str(bool(value))
    formatters = {ColumnKind.DATE: _format_date, ColumnKind.DURATION: _format_duration}
    return formatters.get(kind, _format_number)


def _format_number(value: Decimal) -> str:
    value = value.normalize() + 0  # adding 0 turns -0 into 0
    if not -7 < value.adjusted() < 20:
        return f"{value.normalize():e}"
    return f"{value:,f}" if abs(value) >= 10_000 else f"{value:f}"  # no separator in a year


def _format_date(seconds: Decimal) -> str:
    timestamp = np.datetime64(int(seconds * 1_000_000), "us")
    day, _, time = np.datetime_as_string(timestamp).partition("T")
    time = time.rstrip("0").rstrip(".") if seconds % 1 else time[:8].removesuffix(":00")
    return day if time == "00:00" else f"{day} {time}"


def _format_duration(seconds: Decimal) -> str:
    text = str(pd.Timedelta(np.timedelta64(int(seconds * 1_000_000), "us")))
    return text.removeprefix("0 days ") if text.startswith("0") else text.removesuffix(" 00:00:00")

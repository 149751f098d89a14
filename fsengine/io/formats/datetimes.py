"""Parse dates and durations with pandas, after checking that they have one interpretation."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from fsengine.io.formats.tokens import (
    MAX_INVALID_FRACTION,
    AmbiguousFormatError,
    ColumnParseError,
    match_regex,
    replace_regex,
)
from fsengine.kernels.arrays import Array

SAMPLE_SIZE = 20  # tokens that are tried before the whole column
# Two-digit years that may be birth years or due dates. Lower ones are 20xx, higher ones 19xx.
AMBIGUOUS_YEARS = range(40, 69)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(1[6-9]|2[0-2])\d\d"
_YEAR_LAST = (
    r"(?P<lead>^|\s)(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4}|\d\d)"
    r"(?P<rest>$|[\s,Tt])"
)
_SHORT_YEAR = (
    r"(?i)(^|\s)(\d\d?[-/]\d\d?[-/]|\d\d\.\d\d\.|"
    rf"\d\d?[a-z]{{0,2}}[-. /]*{_MONTH}[-, /]*|{_MONTH}[- ]\d\d?[a-z]{{0,2}}[-, ]+)\d\d($|[\s,])"
)
# pandas parses almost anything as a date, so require a year and one more component.
_DATE = (
    rf"{_SHORT_YEAR}|(^|\D){_YEAR}([-/.]\d\d?[-/.]\d|[-/]\d\d$|-?q\d$|\d{{4}}[t ]\d)"
    rf"|(^|\s)(\d\d?[-/.]\d\d?[-/.]|\d\d?/){_YEAR}|{_MONTH}.*{_YEAR}|{_YEAR}.*{_MONTH}"
)
_TIME = r"\d+:[0-5]\d(:[0-5]\d)?(\.\d+)?"
# Hours from UTC. Abbreviations are not unique: AST, CST and PST are taken as North American, BST as
# British and IST as Indian. dateutil knows only those of the machine's own zone.
_ZONE_OFFSETS = frozendict(
    HST=-10, AKST=-9, AKDT=-8, PST=-8, PDT=-7, MST=-7, MDT=-6, CST=-6, CDT=-5, EST=-5, EDT=-4,
    AST=-4, ADT=-3, NST=-3.5, NDT=-2.5, BRT=-3, ART=-3, WET=0, WEST=1, BST=1, CET=1, CEST=2, MET=1,
    MEST=2, MEZ=1, MESZ=2, EET=2, EEST=3, MSK=3, WAT=1, CAT=2, SAST=2, EAT=3, PKT=5, IST=5.5, ICT=7,
    WIB=7, WITA=8, WIT=9, HKT=8, SGT=8, AWST=8, JST=9, KST=9, ACST=9.5, ACDT=10.5, AEST=10, AEDT=11,
    NZST=12, NZDT=13,
)  # fmt: skip
_TIME_END = r"(?P<time>:\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?) ?"
ZONE_NAME = rf"{_TIME_END}\(?(?P<zone>{'|'.join(_ZONE_OFFSETS)})\b\)?"
# As in "+0100 CET" and "GMT+0100 (CET)". dateutil would invert the sign after GMT.
_NAMED_OFFSET = rf"{_TIME_END}(?:GMT|UTC)?([-+]\d[\d:]*)(?: [A-Z]{{3,4}}$| \(.*\)$)?"
_DOTTED_TIME = r"^[0-2]?\d\.[0-5]\d\.[0-5]\d$"
_AM_PM_TIME = r"^\d\d?(:\d\d){0,2}(\.\d+)?\s*[ap]\.?m\.?$"
# pandas skips unexpected characters in a duration, and parses P1M as one minute.
_TERM = r"(\d+(\.\d+)? ?[a-z]+,? ?)"
_DURATION = rf"^(-?{_TERM}+(\+{_TIME})?|{_TERM}*\d+:\d\d:[\d.]+|-?p(\d+[wd])*(t[\d.hms]+)?)$"
_DURATION_UNIT = r"\d ?(day|hour|hr|min|sec)|\d ?[dhm] ?\d+ ?[hms]|^-?p(t|\d+dt)\d"


def _match_all(tokens: Any, pattern: str) -> bool:
    return all(match_regex(part, pattern).all() for part in (tokens[:SAMPLE_SIZE], tokens))


def is_minutes_and_seconds(tokens: Any) -> bool:
    """Whether the times with one colon are mm:ss rather than h:mm."""
    if not _match_all(tokens, f"^-?{_TIME}$"):
        return False
    leading = np.abs(replace_regex(tokens, ":.*").cast(pa.float64()).to_numpy())
    has_hours = match_regex(tokens, ":.*:")
    hours, others = leading[has_hours], leading[~has_hours]
    if not len(hours) or not len(others):
        return bool(len(others) and match_regex(tokens, r"\.").any())  # only seconds have decimals
    # As hours, they would not be times of day, or would lie beyond durations of about an hour.
    is_beyond = hours.min() <= 1 and hours.max() < np.median(others)
    return bool(others.max() >= 24 > hours.max() or is_beyond)


def parse_durations(tokens: Any) -> Any:
    """Parse lower-case durations and times of day, or return None."""
    if not match_regex(tokens[:SAMPLE_SIZE], r"[:a-z]|\..*\.").all():
        return None
    if _match_all(tokens, _DOTTED_TIME) and match_regex(tokens, r"\.00\.").any():  # never a month
        tokens = pc.replace_substring(tokens, ".", ":")
    if _match_all(tokens, f"^-?{_TIME}$"):
        padded = r"\10:\2" if is_minutes_and_seconds(tokens) else r"\1\2:00"
        cells = replace_regex(tokens, r"^(-?)(\d+:[\d.]+)$", padded).to_pylist()
        durations = pd.to_timedelta(cells, errors="coerce")
    elif _match_all(tokens, _AM_PM_TIME):
        timestamps = _parse_timestamps(replace_regex(tokens, "^(.)", r"2000-01-01 \1"))
        durations = timestamps - timestamps.normalize()
    elif _match_all(tokens, _DURATION) and match_regex(tokens, _DURATION_UNIT).any():
        cells = [cell.upper() if "p" in cell else cell for cell in tokens.to_pylist()]
        with warnings.catch_warnings(action="ignore"):
            durations = pd.to_timedelta(cells, errors="coerce")
    else:
        return None
    return None if durations.hasnans else pa.array(durations)


class DateParser:
    """Parses the dates of one table, whose columns share the order of day and month."""

    def __init__(self, dayfirst: bool | None) -> None:
        self.dayfirst = dayfirst
        self.seen_dayfirst: set[bool] = set()

    def parse_dates(self, tokens: Any, is_final: bool) -> Any:
        step = max(1, len(tokens) // SAMPLE_SIZE)
        if match_regex(tokens[::step], _DATE).mean() <= 0.5:
            return None
        with suppress(pa.ArrowInvalid):  # fast path for ISO 8601
            tokens[::step].cast(pa.timestamp("us"))
            return tokens.cast(pa.timestamp("us"))
        has_short_year = match_regex(tokens, _SHORT_YEAR)
        has_year = match_regex(tokens, _DATE) | match_regex(tokens, r"(^|\D)\d{4}\D")  # 9999-12-31
        tokens, error = self._reorder_to_iso(_replace_zone_names(tokens), is_final)
        if error and not is_final:
            raise error
        if _parse_timestamps(tokens[::step]).isna().mean() > 0.5:
            return None
        dates = _parse_timestamps(tokens)
        if (is_invalid := dates.isna() | ~has_year).mean() > MAX_INVALID_FRACTION:
            return None
        if is_invalid.any():
            raise ColumnParseError("holds dates, but also other text", is_invalid)
        if error:
            raise error
        return pa.array(_set_century(dates, has_short_year) if has_short_year.any() else dates)

    def _reorder_to_iso(self, tokens: Any, is_final: bool) -> tuple[Any, ColumnParseError | None]:
        """Rewrite 01/02/2024 year first, in one order per column; pandas would decide per cell."""
        groups = pc.extract_regex(tokens, _YEAR_LAST)
        if groups.null_count == len(tokens):
            return tokens, None
        first, second, year = (
            group.cast(pa.int32()).to_numpy(zero_copy_only=False) for group in groups.flatten()[1:4]
        )
        invalid_if = {True: (second > 12) | (first > 31), False: (first > 12) | (second > 31)}
        dayfirst = self.dayfirst
        error: ColumnParseError | None = None
        if dayfirst is None:
            dayfirst = bool(invalid_if[True].sum() < invalid_if[False].sum())
            if invalid_if[not dayfirst].any():
                if not invalid_if[dayfirst].any():
                    self.seen_dayfirst.add(dayfirst)
            elif is_final and len(self.seen_dayfirst) == 1:
                (dayfirst,) = self.seen_dayfirst
            elif not np.array_equal(first, second, equal_nan=True):
                error = AmbiguousFormatError(
                    "holds dates that could be day-first or month-first; set data.dayfirst to "
                    "true or false, or convert the column in a frame"
                )
            # The year should have fewer distinct values than the day.
            is_reversible = np.nanmax(year) <= 31 and np.nanmax(second) <= 12
            if is_reversible and len(np.unique(first)) < len(np.unique(year)):
                error = ColumnParseError(
                    "holds dates that could begin with the day or with the year; write the years "
                    "with four digits, or set data.dayfirst"
                )
        tokens = replace_regex(
            tokens, _YEAR_LAST, r"\1~\4-\3-\2\5" if dayfirst else r"\1~\4-\2-\3\5"
        )
        tokens = replace_regex(replace_regex(tokens, r"~(\d\d-)", r"20\1"), "~")  # ~ marks the year
        return pc.if_else(invalid_if[dayfirst], "invalid", tokens), error


def _replace_zone_names(tokens: Any) -> Any:
    tokens = replace_regex(tokens, _NAMED_OFFSET, r"\1 \2")
    for zone in pc.extract_regex(tokens, ZONE_NAME).flatten()[1].drop_null().unique().to_pylist():
        hours, minutes = divmod(round(abs(offset := _ZONE_OFFSETS[zone]) * 60), 60)
        replacement = rf"\1 {'-' if offset < 0 else '+'}{hours:02}{minutes:02}"
        tokens = replace_regex(tokens, rf"{_TIME_END}\(?{zone}\b\)?", replacement)
    return tokens


def _parse_timestamps(tokens: Any) -> Any:
    """Use one format if it agrees on a sample with format="mixed", which is slow."""
    cells = np.array(tokens.to_pylist(), object)

    def parse_cells(subset: Array, date_format: str) -> Array:
        timestamps = pd.to_datetime(subset, format=date_format, errors="coerce", utc=True)
        return np.array(timestamps.tz_localize(None).as_unit("us"))

    with warnings.catch_warnings(action="ignore"):
        dates = np.full(len(cells), np.datetime64("NaT", "us"))
        if len(cells) > 2 * SAMPLE_SIZE:
            step = len(cells) // SAMPLE_SIZE
            guessed = parse_cells(cells, guess_datetime_format(cells[0]) or "ISO8601")
            sample = guessed[::step]
            if (np.isnat(sample) | (sample == parse_cells(cells[::step], "mixed"))).all():
                dates = guessed
        if (is_unparsed := np.isnat(dates)).any():
            dates[is_unparsed] = parse_cells(cells[is_unparsed], "mixed")
    return pd.DatetimeIndex(dates)


def _set_century(dates: Any, has_short_year: Array) -> Any:
    """Override pandas' century, which depends on the format and on the current date."""
    years = np.asarray(dates.year) % 100
    if np.isin(years[has_short_year], AMBIGUOUS_YEARS).any():
        raise ColumnParseError(
            "holds dates whose years have two digits and could lie in either century; write them "
            "with four, or list the column in columns.ignore"
        )
    centuries = np.where(years < AMBIGUOUS_YEARS.start, 2000, 1900)
    shifts = (centuries + years - dates.year) * has_short_year
    for shift in set(shifts.tolist()) - {0}:
        dates = dates.where(shifts != shift, dates + pd.DateOffset(years=shift))
    return dates

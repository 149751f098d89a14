"""The rolling window: the rows within `window.last` of the latest value up to `window.until`."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.errors import DataError
from fsengine.execution.threads import parallel_map
from fsengine.io.arrow_types import normalize_column
from fsengine.io.column_names import ColumnResolver
from fsengine.io.sources.schemas import get_value_type, is_text_type
from fsengine.spec.source import Window

MAX_UTC_OFFSET = timedelta(hours=14)  # a local time with no zone may be this far ahead of UTC
_EARLIEST_START = datetime(1, 1, 3, tzinfo=UTC)  # leaves room for `get_lower_bound`'s margin


def find_window_column(window: Window, labels: Iterable[Any]) -> Any:
    resolver = ColumnResolver(labels)
    if (label := resolver.find_label(window.column)) is None:
        raise DataError(f"Bad data: data.window: {resolver.format_not_found(window.column)}")
    return label


def get_window_values(window: Window, batch: Any) -> Any:
    """Return the window's column, or nulls if the batch is from a file that predates it."""
    label = ColumnResolver(batch.column_names).find_label(window.column)
    return pa.nulls(len(batch)) if label is None else batch[label]


def _is_yyyymmdd(column: Any) -> bool:
    """Data warehouses store dates as integers such as 20260131."""
    return pa.types.is_integer(column.type) and all(
        10000101 <= value <= 99991231 for value in pc.min_max(column).as_py().values()
    )


def _to_comparable(window: Window, column: Any) -> Any:
    """Convert to int64 or float64 for a numeric `window.last`, and else to zoned timestamps."""
    column = normalize_column(column)
    dtype = get_value_type(column.type)
    timestamp_type = pa.timestamp("us", getattr(dtype, "tz", None) or "UTC")
    if column.null_count == len(column):
        return pa.nulls(len(column), timestamp_type if window.span else pa.float64())
    column = column.cast(dtype)
    if window.span is None:
        if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
            return column.cast("int64" if pa.types.is_integer(dtype) else "float64", safe=False)
        reason = "does not hold numbers, so last must be a span such as 90 days"
    elif pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return column.cast(timestamp_type, safe=False)
    elif is_text_type(dtype) or _is_yyyymmdd(column):
        text = column.cast(pa.large_string()).to_pandas()
        timestamps = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        if not (timestamps.isna() & text.notna() & (text != "")).any():
            return pa.array(timestamps).cast(timestamp_type, safe=False)
        reason = "holds text that is not a date such as 2026-01-31"
    else:
        reason = "does not hold dates, so last must be a plain number"
    raise DataError(f"Bad data: data.window: the column {window.column!r} {reason}")


def _get_mask(values: Any, lower: Any, upper: Any) -> Any:
    """Return whether lower < value <= upper, which is false for null and NaN."""
    if pa.types.is_integer(values.type):  # as floats, 19-digit values would be equal
        lower, upper = (math.floor(min(max(k, -(2**63)), 2**63 - 1)) for k in (lower, upper))
    elif pa.types.is_floating(values.type):
        lower, upper = float(lower), float(upper)
    is_after_lower = pc.greater(values, pa.scalar(lower, values.type))
    return pc.and_(is_after_lower, pc.less_equal(values, pa.scalar(upper, values.type)))


def get_upper_limit(window: Window, zone: Any = UTC) -> Any:
    """Return the highest value that may end the window. A date in `until` ends in `zone`."""
    until = window.until
    if until is None:
        return datetime.now(UTC) + MAX_UTC_OFFSET if window.span else math.nextafter(math.inf, 0)
    if type(until) is date:
        return datetime.combine(until, time.max, zone)
    return until.replace(tzinfo=until.tzinfo or zone) if isinstance(until, datetime) else until


def find_latest_values(window: Window, column: Any) -> tuple[Any, Any]:
    """Return the latest value up to the upper limit, and the latest of all. Either may be None."""
    values = _to_comparable(window, column)
    latest = pc.max(values).as_py()
    limit = get_upper_limit(window, getattr(latest, "tzinfo", UTC))
    if latest is None or latest <= limit:
        return latest, latest
    is_allowed = _get_mask(values, _EARLIEST_START if window.span else -math.inf, limit)
    return pc.max(values.filter(is_allowed)).as_py(), latest


def compute_window_start(window: Window, end: Any) -> Any:
    """Return `end` minus `window.last`. Days and longer units follow the calendar of its zone."""
    if (span := window.span) is None:
        return end - (math.ceil if isinstance(end, int) else float)(float(window.last))
    if span.keys() & {"seconds", "minutes", "hours"}:
        end = end.astimezone(UTC)
    with suppress(OverflowError, ValueError):  # the span reaches before the year 1
        start = (local_end := pd.Timestamp(end.replace(tzinfo=None))) - pd.DateOffset(**span)
        # A month's last snapshot is on its last day or its last business day.
        is_month_end = local_end.day >= (local_end.replace(day=1) + pd.offsets.BMonthEnd()).day
        if is_month_end and span.keys() & {"months", "years"}:
            start = datetime.combine(start.replace(day=start.days_in_month).date(), time.max)
        return max(datetime.combine(start.date(), start.time(), end.tzinfo), _EARLIEST_START)
    return _EARLIEST_START


@dataclass(frozen=True, repr=False)
class WindowFilter:
    window: Window
    start: Any  # exclusive: a number or an aware datetime
    end: Any  # inclusive
    has_future_rows: bool = False  # they are left out, although `window.until` is not set

    @classmethod
    def from_batches(cls, window: Window, *partitions: Iterable[Any]) -> Self:
        """Each of `partitions` yields tables with the window's column, and is read in parallel."""
        labels: dict[str, None] = {}

        def find_pairs(batches: Iterable[Any]) -> list[tuple[Any, Any]]:
            pairs = []
            for batch in batches:
                labels.update(dict.fromkeys(batch.column_names))
                pairs.append(find_latest_values(window, get_window_values(window, batch)))
            return pairs

        pairs = [pair for pairs in parallel_map(find_pairs, partitions) for pair in pairs]
        end, latest = (max(filter(pd.notna, (p[k] for p in pairs)), default=None) for k in (0, 1))
        is_limited_by_clock = window.until is None and window.span is not None
        if end is None and is_limited_by_clock:
            end = latest  # if all dates are in the future, none of them is an outlier
        if end is None:
            find_window_column(window, labels)
            reason = "is empty" if latest is None else "has no value up to data.window.until"
            raise DataError(f"Bad data: data.window: the column {window.column!r} {reason}")
        start = compute_window_start(window, end)
        return cls(window, start, end, has_future_rows=is_limited_by_clock and latest > end)

    def get_mask(self, batch: Any) -> Any:
        values = _to_comparable(self.window, get_window_values(self.window, batch))
        return _get_mask(values, self.start, self.end).fill_null(False)

    def to_expression(self, schema: pa.Schema) -> Any:
        field = schema.field(find_window_column(self.window, schema.names))
        bound, zone = get_lower_bound(self.start, field.type), getattr(field.type, "tz", None)
        return pc.field(field.name) >= pa.scalar(bound, zone and pa.timestamp("us", zone))


def get_lower_bound(start: Any, dtype: Any) -> Any:
    """Return an inclusive bound of type `dtype`, for predicate pushdown.

    A margin of one day covers time zones and date formats; `WindowFilter.get_mask` is exact.
    """
    dtype = get_value_type(dtype)
    if not isinstance(start, datetime):
        return (int if pa.types.is_integer(dtype) else float)(start // 1)
    day = start.astimezone(UTC).date() - timedelta(days=1)
    if is_text_type(dtype):
        return day.isoformat()
    if pa.types.is_integer(dtype):
        return int(day.strftime("%Y%m%d"))
    if pa.types.is_timestamp(dtype):
        return datetime.combine(day, time.min, UTC if dtype.tz else None)
    return day

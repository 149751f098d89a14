"""The rolling window: calendar arithmetic, its upper limit, and every type of its column."""

import sqlite3
from contextlib import closing
from datetime import date

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet
import pytest

from fsengine import DataError, Spec, SpecError
from fsengine.io.load import load_table

DAYS = pd.date_range("2024-01-01", "2024-12-31")


def load_window(data, values=None, **window):
    source = {"window": {"column": "day", **window}} | (data if values is None else {})
    frame = None if values is None else pd.DataFrame({"day": values, "y": np.arange(len(values))})
    return load_table(frame, Spec.parse({"data": source, "target": "y"}))


def get_window_rows(values, **window):
    return load_window({}, values, **window).frame.y.tolist()


@pytest.mark.parametrize("frequency", ["ME", "BME", "MS"])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_months_hold_as_many_snapshots(frequency, zone):
    snapshots = pd.date_range("2023-01-01", periods=26, freq=frequency, tz=zone)
    for count in range(14, 27):
        for last, expected in [("1 month", 1), ("3 months", 3), ("1 year", 12)]:
            assert len(get_window_rows(snapshots[:count], last=last)) == expected


def test_days_follow_the_calendar_and_hours_the_clock():
    days = pd.date_range(end="2024-11-05", periods=40, tz="Europe/Berlin")  # DST ends on 27 October
    assert len(get_window_rows(days, last="30 days")) == 30
    hours = pd.date_range(end="2024-10-27 12:00", periods=60, freq="h", tz="Europe/Berlin")
    assert len(get_window_rows(hours, last="24 hours")) == 24
    assert len(get_window_rows(days, last="9000 years")) == 40


def test_until_is_inclusive_and_the_window_ends_at_the_latest_value_before_it():
    hours = pd.date_range("2024-01-01", periods=96, freq="h", tz="Asia/Tokyo")
    assert get_window_rows(hours, last="1 day", until=date(2024, 1, 2)) == list(range(24, 48))
    assert get_window_rows(hours, last="2 hours", until="2024-01-01T00:00Z") == [8, 9]
    assert get_window_rows(DAYS, last="2 days", until="2026-01-01") == [364, 365]
    assert get_window_rows(2**62 + np.arange(9), last=2, until=2**62 + 5) == [4, 5]
    assert get_window_rows([1.0, 2.0, 3.0, np.inf, np.nan], last=2) == [1, 2]
    with pytest.raises(DataError, match="no value up to"):
        get_window_rows(DAYS, last="2 days", until="2020-01-01")
    for window in ({"last": 2, "until": "2024-01-01"}, {"last": "2 days", "until": 5}):
        with pytest.raises(SpecError, match="until must be"):
            get_window_rows(DAYS, **window)


def test_dates_that_are_all_in_the_future_are_no_outliers():
    assert get_window_rows(pd.date_range("2200-01-01", periods=5), last="2 days") == [3, 4]


@pytest.mark.parametrize("kind", ["parquet", "partitions", "csv", "sqlite"])
def test_future_dates_and_backfills_in_every_source(tmp_path, kind):
    days = [*DAYS[-20:].strftime("%Y-%m-%d"), "2199-01-01", "9999-12-31"]
    frame, source = pd.DataFrame({"day": days, "y": range(22)}), {"path": tmp_path / f"t.{kind}"}
    if kind == "sqlite":
        with closing(sqlite3.connect(source["path"])) as connection:
            frame.to_sql("t", connection, index=False)
        source = {"database": f"sqlite:///{source['path']}", "table": "t"}
    elif kind == "csv":
        frame.to_csv(source["path"], index=False)
    else:
        frame.to_parquet(source["path"], partition_cols=["day"] if kind == "partitions" else None)
    loaded = load_window(source, last="3 days")
    assert loaded.frame.y.tolist() == [17, 18, 19]
    assert "in the future" in loaded.warnings[0]
    loaded = load_window(source, last="3 days", until="2024-12-15")
    assert (loaded.frame.y.tolist(), loaded.warnings) == ([1, 2, 3], [])
    assert load_window(source, last="1 day", until="2100-01-01").frame.y.tolist() == [19]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(DAYS.tz_localize("America/New_York").as_unit("ns")),
        pa.array(DAYS.tz_localize("+05:30").as_unit("ms")),
        pa.array(DAYS.date),
        pa.array(DAYS.strftime("%Y-%m-%d")).cast(pa.string_view()),
        pa.array(DAYS.strftime("%Y-%m-%d")).dictionary_encode(),
        pa.array(DAYS.strftime("%Y%m%d").astype("uint32")),
    ],
    ids=lambda column: str(column.type),
)
def test_every_type_of_column(tmp_path, column):
    table, path = pa.table({"day": column, "y": range(366)}), tmp_path / "t.parquet"
    pyarrow.parquet.write_table(table, path, row_group_size=50)
    spec = {"target": "y", "data": {"window": {"column": "day", "last": "100 days"}}}
    loaded = load_window({"path": path}, last="100 days")
    assert loaded.frame.y.tolist() == list(range(266, 366))
    if getattr(column.type, "tz", None) != "+05:30":  # Polars has no fixed offsets
        assert load_table(polars.from_arrow(table).lazy(), Spec.parse(spec)).rows_read == 100

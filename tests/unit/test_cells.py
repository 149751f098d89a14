"""Text is parsed only if it has one interpretation, and that merges no distinct values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fsengine import DataError, Spec
from fsengine.io.formats.cells import CellParser, trim_cells
from fsengine.preprocessing.ingest import ingest

_rng = np.random.default_rng(0)
AMOUNTS = (_rng.random(90) * 9000 - 2000).round(2)
TIMESTAMPS = pd.Timestamp("1998") + pd.to_timedelta(_rng.integers(0, 6e6, 90), "min")
DURATIONS = pd.to_timedelta(_rng.integers(0, 9e5, 90), "s")


def parse_cells(cells, other_cells=None, **options):
    columns = {"x": cells} | ({"other": other_cells} if other_cells else {})
    texts = {
        label: trim_cells(pa.array(list(each), pa.string())) for label, each in columns.items()
    }
    return (texts | CellParser(None, False, **options).parse_columns(texts))["x"].to_pylist()


def ingest_cells(cells, name="x", **fields):
    frame = pd.DataFrame({name: list(cells), "y": _rng.normal(size=len(cells))})
    return ingest(
        frame.assign(z=_rng.normal(size=len(cells))), Spec.parse({"target": "y"} | fields)
    )


@pytest.mark.parametrize(
    "format_amount",
    [
        "{:.2f} kg".format,
        "{:,.2f} mg/dL".format,
        "{:.2f}°C".format,
        "{:.2f} m2".format,
        "R$ {:.2f}".format,
        "SEK {:.2f}".format,
        "{:+.6e}".format,
        lambda x: f"{x:,.2f} €".translate(str.maketrans(",.-", ".,−")),
        lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}",
    ],
)
def test_amounts_with_one_unit_parse_as_numbers(format_amount):
    assert parse_cells(map(format_amount, AMOUNTS)) == AMOUNTS.tolist()


@pytest.mark.parametrize(
    "date_format",
    [
        "%d%b%Y %H:%M",
        "%a %b %d %H:%M:%S %Y",
        "%Y%m%dT%H%M%S",
        "%m/%d/%Y %I:%M %p",
        "%H:%M %d.%m.%Y",
        "%d/%m/%y %H:%M",
        "%d-%b-%y %H:%M",
        "%Y-%m-%dT%H:%M:%SZ",
    ],
)
def test_date_formats_parse(date_format):
    assert parse_cells(TIMESTAMPS.strftime(date_format)) == TIMESTAMPS.tolist()


def test_iso_dates_among_day_first_dates_keep_their_order():
    cells = [
        timestamp.strftime("%d/%m/%Y" if k % 2 else "%Y-%m-%d")
        for k, timestamp in enumerate(TIMESTAMPS)
    ]
    assert parse_cells(cells) == TIMESTAMPS.normalize().tolist()


def test_durations_and_times_of_day_parse():
    for cells in (
        DURATIONS.astype(str),
        map(str, DURATIONS.to_pytimedelta()),
        DURATIONS.map(pd.Timedelta.isoformat),
    ):
        assert parse_cells(cells) == DURATIONS.tolist()
    assert (
        parse_cells(TIMESTAMPS.strftime("%I:%M %p"))
        == (TIMESTAMPS - TIMESTAMPS.normalize()).tolist()
    )


def test_two_digit_years_get_a_fixed_century_or_raise():
    assert [day.year for day in parse_cells(["15-Jan-70", "15-Jan-99", "15-Jan-31"])] == [
        1970,
        1999,
        2031,
    ]
    with pytest.raises(DataError, match="either century"):
        parse_cells(["15-Jan-55", "15-Jan-99"])
    with pytest.raises(DataError, match="with the day or with the year"):
        parse_cells(TIMESTAMPS[TIMESTAMPS.year > 2000].strftime("%y-%m-%d"))


@pytest.mark.parametrize(
    "cells",
    [
        ["01", "02", "11"],
        ["7", "07", "8"],
        ["2.1", "2.10", "2.2"],
        ["1E2", "10E1", "2E3"],
        ["1", "1,3", "2,3"],
        ["0x1F", "0x20"],
        [str(8 * 10**19 + k) for k in range(30)],
        ["1", "2", "none", "unknown"],
        ["true", "false", "True", "maybe"],
        ["1.2.10", "1.13.11", "2.3.12"],
        ["59:30", "1:02:03"],
        ["P1M", "P2M"],
        ["1,5 days", "2-3 days"],
        [f"{k}.5 {'kg' if k % 9 else 'lb'}" for k in range(30)],
        [f"{'$€'[k % 2]}{k}" for k in range(30)],
    ],
    ids=lambda cells: cells[1],
)
def test_codes_and_ambiguous_cells_stay_text(cells):
    assert parse_cells(cells * 5) == cells * 5


def test_equal_numbers_in_different_formats_do_not_collide():
    assert parse_cells(["1", "1.0", "0", "-0.0"] * 9) == [1, 1, 0, 0] * 9
    assert parse_cells([*map(str, AMOUNTS), "2.5", "2.50"]) == [*AMOUNTS, 2.5, 2.5]
    decimal_commas = [str(x).replace(".", ",") for x in AMOUNTS]
    assert parse_cells(["1,5", "2"] * 45, other_cells=decimal_commas) == [1.5, 2] * 45


def test_lossless_parser_keeps_units_and_times_as_text():
    for cells in (["$5", "$6"], ["10:30", "11:00"], ["+4930123", "+4930124"]):
        assert parse_cells(cells, lossless=True) == cells != parse_cells(cells)


def test_frame_strings_stay_codes_without_evidence_of_numbers():
    codes = [str(k) for k in range(200, 230)] * 10
    assert ingest_cells(codes).table.kinds[0] == "category"
    assert ingest_cells([*codes, "V57"]).table.kinds[0] == "category"
    assert ingest_cells([*codes, "?"]).table.kinds[0] == "number"
    assert ingest_cells(codes, expect={"x": "number"}).table.kinds[0] == "number"
    assert ingest_cells(AMOUNTS.astype(str)).table.kinds[0] == "number"
    assert not ingest_cells(codes, name="t", target="t").table.class_count
    assert "day-first" in ingest_cells(["01/02/2024", "03/04/2024"] * 9).warnings[0]


def test_unparsed_digits_warn_and_identifiers_do_not():
    dataset = ingest_cells([f"{k // 12} ft {k % 12} in" for k in range(90)])
    assert "could not be read" in dataset.set_aside["x"]
    assert "'x' was set aside" in dataset.warnings[0]
    assert "'x' was set aside" in ingest_cells([f"{k * 7:04}" for k in range(90)]).warnings[0]
    for key in ("ORD-2024-{}", "Customer {}", "u{}@example.com", "8000000000000000000{:02}"):
        dataset = ingest_cells([key.format(k) for k in range(90)])
        assert (dataset.set_aside["x"][:5], dataset.warnings) == ("an id", [])


def test_category_variants_are_normalized_or_reported():
    assert ingest_cells(["Köln", "Ko\u0308ln", "Oslo"] * 9).table.level_names["x"].size == 2
    assert "letter case" in ingest_cells(["Oslo", "Rome"] * 20 + ["oslo."]).warnings[0]
    assert ingest_cells(["AA", "Aa", "aa", "bb"] * 9).warnings == []


@pytest.mark.parametrize(
    ("name", "is_excluded"),
    [("rank", False), ("Unnamed: 0", True), ("row_no", True), ("user_id", True)],
)
def test_permuted_counter_is_excluded_only_if_named_like_an_id(name, is_excluded):
    assert (name in ingest_cells(_rng.permutation(90), name).set_aside) == is_excluded

"""Files as other programs export them are read exactly, and oversized ones are rejected."""

import json
import tracemalloc
import uuid
from datetime import timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from openpyxl.chart import BarChart

from fsengine import DataError, Spec
from fsengine.io.formats import delimited, read, text
from fsengine.io.formats.cells import CellParser
from fsengine.io.formats.write import write_table
from fsengine.io.frames import convert_arrow_to_pandas
from fsengine.io.load import load_table
from fsengine.preprocessing.ingest import ingest
from fsengine.preprocessing.parsing import parse_frame
from fsengine.spec.source import Source

ROWS = "".join(f"{'ab'[k % 2]},{k * 7 % 31}.5,{k * 5 % 23}\n" for k in range(40))


def read_text(directory, content, name="t.csv", only=None, **options):
    (path := directory / name).write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    tables = read.read_batches(Source(path=path, **options), only=only)
    return pa.concat_tables(tables, promote_options="permissive")


def load_frame(path, **options):
    spec = Spec.parse({"data": {"path": path, **options}, "target": "y"})
    return parse_frame(load_table(None, spec).frame, spec)


def parse_text(cells):
    return CellParser(None, typed=True).parse_columns({0: pa.array(cells)})[0].to_pylist()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(read, "BLOCK_BYTES", 200)
    monkeypatch.setattr(read, "JSON_BLOCK_BYTES", 200)
    monkeypatch.setattr(delimited, "MIN_BLOCK_ROWS", 1)


@pytest.mark.parametrize(
    "subheader", ["-,kg,1/s\n", ",°C,\n", "Site,Net mass,Count\n", "\n,kg,mm\n", "TS,V,V\n,Avg,V\n"]
)
def test_rows_of_units_and_captions_are_skipped(tmp_path, subheader):
    expected = read_text(tmp_path, f"site,x,y\n{ROWS}")
    assert read_text(tmp_path, f"site,x,y\n{subheader}{ROWS}") == expected


def test_first_data_row_is_not_taken_for_units(tmp_path):
    assert len(read_text(tmp_path, f"site,x,y\nc,NA,NA\n{ROWS}")) == 41
    assert len(read_text(tmp_path, f"site,x,y\nc,tbd,tbd\n{ROWS}", missing="tbd")) == 41
    for row in ("a,lost,lost", "c,lost,3", "c,lost,"):
        with pytest.raises(DataError, match="also other text"):
            read_text(tmp_path, f"site,x,y\n{row}\n{ROWS}")


def test_duplicate_names_are_numbered_and_ambiguous(tmp_path):
    assert read_text(tmp_path, f"site,y,y\n{ROWS}").column_names == ["site", "y (1)", "y (2)"]
    with pytest.raises(DataError, match=r"'y' could be any of the columns 'y \(1\)', 'y \(2\)'"):
        ingest(None, Spec.parse({"data": tmp_path / "t.csv", "target": "y"}))
    with pytest.raises(DataError, match="repeats the header"):
        read_text(tmp_path, f"site,y,y\n{ROWS}" * 2)


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d %H:%M:%S %Z", "%a %b %d %H:%M:%S %Z %Y", "%m/%d/%Y %I:%M %p %Z",
     "%Y-%m-%d %H:%M:%S %z %Z", "%a %b %d %Y %H:%M:%S GMT%z (%Z)"],
)  # fmt: skip
def test_zone_abbreviations_agree_with_the_time_zone_database(date_format):
    instants = pd.date_range("2025-01-13", periods=6, freq="1447h", tz="UTC")
    zones = ["America/St_Johns", "America/Chicago", "America/Los_Angeles", "Europe/London"]
    zones += ["Europe/Athens", "Asia/Kolkata", "Australia/Adelaide", "Pacific/Auckland"]
    cells = [cell for zone in zones for cell in instants.tz_convert(zone).strftime(date_format)]
    assert parse_text(cells) == instants.tz_localize(None).tolist() * len(zones)


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["59:30", "1:02:03"], [3570, 3723]),
        (["4:13", "-12:05", "01:00:00"], [253, -725, 3600]),
        (["1:02.5", "0:59.25", "75:00"], [62.5, 59.25, 4500]),
        (["14:15", "20:00", "09:15:30"], [51_300, 72_000, 33_330]),
        (["37:30", "38:00:10"], [135_000, 136_810]),
    ],
)
def test_minutes_are_distinguished_from_hours(cells, seconds):
    assert parse_text(cells) == [timedelta(seconds=each) for each in seconds]


def test_minutes_stay_minutes_in_a_block_without_hours(tmp_path, small_blocks):
    seconds = range(1500, 5400, 30)
    cells = [str(timedelta(seconds=each)).removeprefix("0:") for each in seconds]
    pd.DataFrame({"time": cells, "y": 1}).to_csv(path := tmp_path / "t.csv", index=False)
    assert load_frame(path)["time"].dt.total_seconds().tolist() == list(seconds)


@pytest.mark.parametrize("note", ["word " * 40_000, "a;b;c\n" * 40_000], ids=["line", "lines"])
def test_long_field_in_the_first_row(tmp_path, note):
    table = read_text(tmp_path, f'site,x,y\n"{note}",1.5,2\n{ROWS}'.replace("a;b;c", "a;b", 1))
    assert (len(table), table["x"][0].as_py()) == (41, 1.5)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("padding", range(2))
def test_first_non_ascii_byte_may_come_late(tmp_path, small_blocks, encoding, padding):
    head = f"site,x,y\n{ROWS}".ljust(598 + padding, "K")  # the UTF-8 character spans two blocks
    table = read_text(tmp_path, f"{head}öln,1.5,2\n".encode(encoding))
    assert table["site"][-1].as_py().endswith("Köln")


def test_separator_tie_is_decided_by_numbers_or_rejected(tmp_path):
    assert read_text(tmp_path, "a|b,y\n" + "p|q,1\nq|p,2\n" * 9).column_names == ["a|b", "y"]
    assert read_text(tmp_path, "mass, net;y\n" + "1,5 kg;a\n" * 9).column_names[1] == "y"
    with pytest.raises(DataError, match="separator could be any of"):
        read_text(tmp_path, "a|b,y\n" + "p|q,r\nq|p,s\n" * 9)


def test_formulas_are_found_in_a_sheet_after_a_chartsheet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["x", "y", "sum"], *([k, k % 7, "=A2+B2"] for k in range(20))]:
        workbook.active.append(row)
    workbook.create_chartsheet("Chart", 0).add_chart(BarChart())
    workbook.save(path := tmp_path / "t.xlsx")
    with pytest.raises(DataError, match="'sum' holds formulas"):
        next(read.read_batches(Source(path=path)))


def test_long_keys_stay_distinct_beside_missing_values(tmp_path):
    keys = [9 * 10**18 + k for k in range(30)]
    (path := tmp_path / "t.csv").write_text("key,y\n" + "".join(f"{k},1\n" for k in [*keys, -1]))
    for options in ({"missing": -1}, {}):
        assert load_frame(path, **options)["key"][:30].tolist() == keys
    frame = pd.DataFrame({"number": [*keys, -1], "text": [*map(str, keys), "NA"]})
    for column in parse_frame(frame, Spec(target="y", data={"missing": -1})).values():
        assert (column.dropna().tolist(), column.isna().sum()) == (keys, 1)
    table = read_text(tmp_path, "key,y\n" + "".join(f"{key}.0,1\n" for key in keys))
    assert len(table["key"].unique()) == 30


def test_json_lines_blocks_concatenate_to_the_whole_table(tmp_path, small_blocks):
    records = [{"y": k, "code": k if k < 30 else f"V{k}", "key": 2**62 + k} for k in range(60)]
    for record in records[:20] + records[40:]:
        del record["key"]
    lines = "\r\n\r\n".join(map(json.dumps, records))
    (path := tmp_path / "t.jsonl").write_text(lines)
    assert len(list(read.read_batches(Source(path=path)))) > 5
    frame = load_frame(path)
    assert frame["code"].tolist() == [str(record["code"]) for record in records]
    assert frame["key"].dropna().tolist() == [2**62 + k for k in range(20, 40)]
    with pytest.raises(DataError, match="JSON in line 120"):
        read_text(tmp_path, lines + "\n{", "t.jsonl", only=())
    assert read_text(tmp_path, '{"y": 1}', "t.jsonl").to_pylist() == [{"y": 1}]


def test_json_lines_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(read, "JSON_BLOCK_BYTES", 20_000)
    read_text(tmp_path, '{"y": 1}', "t.jsonl")  # completes the lazy imports
    (path := tmp_path / "t.jsonl").write_text(
        (json.dumps({"note": "n" * 200, "y": 1}) + "\n") * 10**4
    )
    tracemalloc.start()
    row_count = sum(map(len, read.read_batches(Source(path=path))))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (row_count, peak_bytes < path.stat().st_size / 2) == (10**4, True)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize("position", [0, 30])
def test_line_over_the_limit_is_rejected(tmp_path, small_blocks, monkeypatch, name, position):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 1000)
    lines = ROWS.split() if name == "t.csv" else ['{"y": 1}'] * 40
    lines.insert(position, "1," * 501)
    with pytest.raises(DataError, match="line is over the limit of 1,000"):
        read_text(tmp_path, "\n".join(["site,x,y"] * (name == "t.csv") + lines), name)


def test_arrow_stream_is_read_in_blocks(tmp_path, small_blocks):
    expected = pa.table({"y": range(100)})
    with pa.ipc.new_stream(str(path := tmp_path / "t.arrow"), expected.schema) as writer:
        writer.write_table(expected, max_chunksize=10)
    tables = list(read.read_batches(Source(path=path)))
    assert (pa.concat_tables(tables), len(tables) > 2) == (expected, True)


def test_uuid_is_written_to_csv_as_text(tmp_path):
    key = uuid.UUID(int=7)
    table = pa.table({"key": pa.array([key.bytes, None], pa.uuid()), "y": [1, 2]})
    write_table(convert_arrow_to_pandas(table, exact=True), str(path := tmp_path / "t.csv"))
    assert path.read_text().split() == ["key,y", f"{key},1", ",2"]


def test_json_lines_output_is_exact(tmp_path):
    table = pa.table({
        "float": [1.257302210933933e-13, np.nan, -np.inf],
        "key": pa.array([2**64 - 1, None, 0], pa.uint64()),
        "price": [Decimal("12345678901234567.89"), None, Decimal("0.10")],
        "time": pa.array([1, None, 0], pa.timestamp("ns", "Europe/Berlin")),
        "wait": pa.array([90, None, 0], pa.duration("s")),
    })  # fmt: skip
    write_table(convert_arrow_to_pandas(table, exact=True), str(path := tmp_path / "t.jsonl"))
    first, second, third = map(json.loads, path.read_text().splitlines())
    assert first == {
        "float": 1.257302210933933e-13,
        "key": 2**64 - 1,
        "price": "12345678901234567.89",
        "time": "1970-01-01T00:00:00.000000001Z",
        "wait": "P0DT0H1M30S",
    }
    assert (set(second.values()), third["float"]) == ({None}, "-Infinity")

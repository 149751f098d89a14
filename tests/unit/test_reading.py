"""Variants of a file give the same table as the clean frame, or an error that names the cause."""

import gzip
import io

import fsspec
import numpy as np
import pandas as pd
import pandera.pandas as pandera
import polars
import pyarrow as pa
import pytest

import fsengine
from fsengine import DataError, Spec
from fsengine.preprocessing.ingest import ingest
from helpers import get_verdict, make_planted_frame

_rng = np.random.default_rng(0)
CLEAN = pd.DataFrame(
    {
        "größe": np.where(_rng.random(60) < 0.1, np.nan, _rng.normal(900, 700, 60).round(2)),
        "city": _rng.choice(["Köln", "Paris, TX", "Oslo"], 60),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(_rng.integers(0, 300, 60), "D"),
        "count": _rng.integers(0, 9, 60),
        "y": _rng.normal(size=60).round(4),
    }
)


def format_csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def ingest_table(data, **fields):
    frame, data = (None, data) if isinstance(data, str | dict) else (data, None)
    return ingest(frame, Spec.parse({"data": data, "target": "Y", **fields})).table


def assert_equals_clean_table(table):
    expected = ingest_table(CLEAN)
    assert (table.labels, table.kinds) == (expected.labels, expected.kinds)
    np.testing.assert_array_equal(
        [*table.values, table.target], [*expected.values, expected.target]
    )


def write_file(directory, content, name="t.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(directory / name)


CSV_VARIANTS = {
    "semicolons and decimal commas": format_csv(sep=";", decimal=","),
    "tabs": format_csv(sep="\t"),
    "byte-order mark": format_csv().encode("utf-8-sig"),
    "windows": format_csv(lineterminator="\r\n").encode("cp1252"),
    "utf-16": format_csv(sep="\t").encode("utf-16"),
    "title": "Sales, north\nExported today\n\n" + format_csv(),
    "excel's hint": "sep=;\n" + format_csv(sep=";"),
    "empty rows": format_csv().replace("\n", "\n,,,,\n", 3) + "\n\n",
    "trailing separators": format_csv().replace("\n", ",,\n"),
    "stray spaces": format_csv(sep=";").replace(";", " ; "),
    "missing-value token": format_csv(na_rep="N/A"),
    "spaces before quotes": format_csv(sep=";")
    .replace(";", ", ")
    .replace("Paris, TX", '"Paris, TX"'),
    "trailing separators on data rows": format_csv().replace("\n", ",\n").replace(",\n", "\n", 1),
    "carriage returns": format_csv(lineterminator="\r"),
    "blanks": format_csv(na_rep=" "),
    "thousands": format_csv(CLEAN.assign(größe=CLEAN.größe.map("{:,.2f}".format, "ignore"))),
    "day first": format_csv(date_format="%d.%m.%Y"),
    "month first": format_csv(date_format="%m/%d/%Y"),
    "month names": format_csv(date_format="%d %b %Y"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_the_clean_table(tmp_path, variant):
    assert_equals_clean_table(ingest_table(write_file(tmp_path, CSV_VARIANTS[variant])))


WRITERS = {
    "t.parquet": CLEAN.to_parquet,
    "t.feather": CLEAN.to_feather,
    "t.csv.gz": lambda path: CLEAN.to_csv(path, index=False),
    "t.csv.zip": lambda path: CLEAN.to_csv(path, index=False),
    "t.tsv.bz2": lambda path: CLEAN.to_csv(path, index=False, sep="\t"),
    "t.jsonl": lambda path: CLEAN.to_json(path, orient="records", lines=True, date_format="iso"),
    "t.xlsx": lambda path: CLEAN.to_excel(path, index=False, startrow=2, startcol=1),
    "directory": lambda path: CLEAN.assign(part=[1] * 30 + [2] * 30).to_parquet(
        path, partition_cols=["part"]
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_format_matches_the_clean_table(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_equals_clean_table(
        ingest_table(str(tmp_path / name), columns={"ignore": ["part"] * (name == "directory")})
    )


def test_frames_and_urls_match_the_clean_table():
    assert_equals_clean_table(ingest_table(pa.table(CLEAN)))
    assert_equals_clean_table(ingest_table(polars.from_pandas(CLEAN)))
    assert_equals_clean_table(ingest_table(CLEAN.convert_dtypes(dtype_backend="pyarrow")))
    fsspec.filesystem("memory").pipe_file("/t.csv", format_csv().encode())
    assert_equals_clean_table(ingest_table("memory://t.csv"))


def make_two_sheet_workbook():
    with pd.ExcelWriter(content := io.BytesIO()) as writer:
        CLEAN.head(20).to_excel(writer, sheet_name="old", index=False)
        CLEAN.to_excel(writer, sheet_name="new", index=False)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "a,y\n", "no rows"),
        ("t.csv", format_csv() + "1,2\n", "line 62 has 2 cells"),
        ("t.csv", format_csv() + "Total,,,1,2\n", "last row is a total"),
        ("t.csv", format_csv() * 2, "repeats the header"),
        (
            "t.csv",
            format_csv() + "lots,Oslo,2024-01-01,1,2\n",
            "'größe' holds numbers.*data.missing",
        ),
        ("t.csv", "d,y\n" + "01/02/2024,1\n03/04/2024,2\n" * 9, "data.dayfirst"),
        ("t.csv", "n;y\n" + "1,234;1\n5,678;2\n" * 9, "data.decimal"),
        ("t.csv.gz", gzip.compress(format_csv().encode())[:-40], "damaged"),
        ("t.csv.bz2", b"BZh9" + format_csv().encode(), "damaged"),
        ("t.csv", "y\n1\n2\n", "one column only"),
        ("t.parquet", format_csv(), "damaged"),
        ("t.xlsx", make_two_sheet_workbook(), "data.sheet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_invalid_file_error_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        ingest_table(write_file(tmp_path, content, name))


def test_options_resolve_ambiguous_files(tmp_path):
    assert_equals_clean_table(
        ingest_table(
            {"path": write_file(tmp_path, make_two_sheet_workbook(), "t.xlsx"), "sheet": "new"}
        )
    )
    assert_equals_clean_table(
        ingest_table({"path": write_file(tmp_path, format_csv(na_rep="-200")), "missing": -200})
    )
    assert_equals_clean_table(
        ingest_table(
            {"path": write_file(tmp_path, format_csv().encode("cp850")), "encoding": "cp850"}
        )
    )
    path = write_file(tmp_path, "n;y\n" + "".join(f"1,{n};{n}\n" for n in range(100, 200, 3)))
    assert [ingest_table({"path": path, "decimal": mark}).values[0][0] for mark in ",."] == [
        1.1,
        1100,
    ]


def test_spelling_variants_of_a_class_are_merged():
    assert ingest_table(CLEAN.assign(y=["Yes", "no", "yes ", "No", "YES."] * 12)).class_count == 2
    assert ingest_table(CLEAN.assign(y=["AA", "Aa", "aa"] * 20)).class_count == 3


def test_unusable_columns_are_excluded_with_reasons():
    frame = make_planted_frame().assign(
        c0=lambda f: pd.to_timedelta(f.c0, "h"),
        note=[f"the caller number {n} was upset" for n in range(600)],
        tags=[[n] for n in range(600)],
    )
    selection = fsengine.select(frame, "y")
    assert sorted(selection.features) == ["c0", "c1"]
    assert [get_verdict(selection, k).reason for k in ("note", "tags")] == [
        "free text",
        "nested values",
    ]


def test_contract_violations_are_reported_together_without_values():
    frame = make_planted_frame().assign(age=[987654] * 7 + [None] * 3 + [30] * 590, plan="secret")
    expect = {
        "age": {"type": "number", "max": 120, "nullable": False},
        "plan": {"values": ["basic"]},
        "c0": "text",
        "agee": {},
    }
    with pytest.raises(DataError) as caught:
        fsengine.select(frame, "y", expect=expect)
    for violation in (
        "'age' fails max: 120 in 7 rows",
        "'age' fails nullable: false in 3 rows",
        "'plan' fails values in 600 rows",
        "'c0' fails type: text",
        "did you mean 'age'",
    ):
        assert violation in str(caught.value)
    assert "987654" not in str(caught.value)
    assert "secret" not in str(caught.value)
    schema = pandera.DataFrameSchema({"c0": pandera.Column(float, pandera.Check.gt(9))})
    with pytest.raises(DataError, match="'c0' fails greater_than in 600 rows"):
        fsengine.select(frame, "y", expect=schema)


def test_input_over_the_limits_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="100,001 columns, over the limit"):
        ingest_table(pd.DataFrame(np.zeros((2, 100_001))))
    pd.DataFrame({"y": np.zeros(10_000_001, bool)}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(DataError, match="10,000,001 rows, over the limit"):
        ingest_table({"path": str(tmp_path / "t.parquet"), "sample": "all"})
    with pytest.raises(DataError, match="1,001 classes, over the limit"):
        ingest_table(make_planted_frame(3003).assign(y=[f"k{n % 1001}" for n in range(3003)]))
    monkeypatch.setattr("psutil.virtual_memory", lambda: pd.Series({"total": 100}))
    with pytest.raises(DataError, match="GB of memory"):
        ingest_table(write_file(tmp_path, format_csv()))

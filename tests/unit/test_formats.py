"""Every file format gives the same table, and a rejected file gets an error with the cause."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pandera.pandas as pandera
import polars
import pyarrow as pa
import pytest

import fsengine
from fsengine import DataError, Spec
from fsengine.io.formats import delimited, read
from fsengine.preprocessing.ingest import ingest
from fsengine.result.applying import apply_selection
from fsengine.spec.source import Source

FAST_SPEC = {"search": "forward", "fitness": "bic", "confirm": False}
SECRET = "churned-SECRET"


def make_random_frame(seed, row_count=120):
    """Columns of every type, some with nulls. A code and an amount cause `y`."""
    rng = np.random.default_rng(seed)
    codes = [["01", "02", "11"], ["3.1", "3.10", "3.2"], ["1", "1,3", "2,3"]][seed % 3]
    frame = pd.DataFrame(
        {
            "code": rng.choice(codes, row_count),
            "amount": (rng.normal(size=row_count) * 10.0 ** rng.integers(0, 5)).round(
                rng.integers(1, 5)
            ),
            "count": rng.integers(-5, 10 ** rng.integers(1, 9), row_count),
            "key": [str(8 * 10**19 + 7 * k) for k in range(row_count)],
            "word": rng.choice(["Köln", "a, b", 'the "x"', "€", "NA", "two\nlines"], row_count),
            "day": pd.Timestamp("1950") + pd.to_timedelta(rng.integers(0, 30_000, row_count), "D"),
            "flag": rng.random(row_count) < 0.5,
        }
    )
    signal = frame.amount / frame.amount.std() + 2 * (frame.code == codes[1])
    frame.loc[rng.random(row_count) < 0.05, "amount"] = np.nan
    frame = frame.assign(y=(signal + rng.normal(0, 0.3, row_count)).round(5))
    return frame[list(rng.permutation(frame.columns))]


TABLE = make_random_frame(0)[["word", "count", "amount", "y"]].assign(word=["a", "b", "c"] * 40)
TABLE["count"] = np.random.default_rng(0).integers(1, 99, 120)
TEXT = TABLE.to_csv(index=False)


def ingest_content(directory, content, name="t.csv", target="y", **options):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    data = {"path": directory / name, **options}
    return ingest(None, Spec.parse({"data": data, "target": target}))


def make_zip(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "" if name.endswith("/") else TEXT)
    return content.getvalue()


def make_tar(*names):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return content.getvalue()


def insert_total(index, label, rows=slice(None)):
    total = TABLE[rows].sum(numeric_only=True).round(6).to_frame().T.assign(word=label)
    return pd.concat([TABLE[:index], total, TABLE[index:]])[list(TABLE)].to_csv(index=False)


def insert_cells(*cells):
    lines = TEXT.splitlines()
    for row, cell in zip((10, 13), cells, strict=False):
        lines[row] = cell + lines[row][1:]
    return "\n".join(lines)


REJECTED_FILES = {
    "two files in a zip": ("t.zip", make_zip("a.csv", "b.csv"), "zip archive holds 2 files"),
    "two files in a tar": ("t.tar", make_tar("a.csv", "b.csv"), "tar archive holds 2 files"),
    "truncated zstd": (
        "t.csv.zst",
        pa.compress(TEXT.encode(), "zstd", asbytes=True)[:-9],
        "damaged",
    ),
    "pickle": ("t.pkl", pickle.dumps([1]), r"format, \.pkl, is not supported"),
    "html": ("t.xls", TABLE.to_html(), "HTML"),
    "arff": ("t.arff", "% iris\n@RELATION t\n", r"format, \.arff, is not supported"),
    "git lfs": ("t.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "binary": ("t.csv", bytes(range(256)) * 9, "not text"),
    "json": ("t.json", '{"a": 1}', "JSON holds no table"),
    "json lines": ("t.jsonl", '{"y": 1}\n{"y": 2}\n{"y": \n', "JSON in line 3"),
    "no header": ("t.csv", TABLE.to_csv(index=False, header=False), "header to false"),
    "nameless total": ("t.csv", insert_total(120, None), "last row is a total"),
    "total on top": ("t.csv", insert_total(0, "World"), "row 1 is a total"),
    "subtotal": ("t.csv", insert_total(40, "North", slice(40)), "row 41 is a total"),
    "two stray quotes": ("t.csv", insert_cells('"a', 'b"'), "stray quote in data row 10"),
    "one stray quote": ("t.csv", insert_cells('"a'), "quote opens in line 11"),
}


@pytest.mark.parametrize("case", REJECTED_FILES)
def test_rejection_names_the_cause(tmp_path, case):
    name, content, message = REJECTED_FILES[case]
    with pytest.raises(DataError, match=message):
        ingest_content(tmp_path, content, name)


def test_memory_error_is_not_reported_as_corruption(tmp_path, monkeypatch):
    def raise_memory_error(*_, **__):
        raise pa.ArrowMemoryError

    monkeypatch.setattr("pyarrow.csv.read_csv", raise_memory_error)
    with pytest.raises(DataError, match="too little memory"):
        ingest_content(tmp_path, TEXT)


ACCEPTED_FILES = {
    "zip with a directory": ("t.zip", make_zip("out/", "out/t.csv", "__MACOSX/out/._t.csv")),
    "gzip by another name": ("t.csv", gzip.compress(TEXT.encode())),
    "gzip in two parts": (
        "t.gz",
        gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    ),
    "caption of several cells": ("t.csv", "Sales,by shop,north,\n" + TEXT),
    "caption within": ("t.csv", TEXT.replace("\nc,", "\nThe north,,,\nc,", 1)),
    "notes below": ("t.csv", TEXT + "Source: the shops' own books,,,\n,,,\nProvisional,,,\n"),
}


@pytest.mark.parametrize("case", ACCEPTED_FILES)
def test_only_data_rows_are_read(tmp_path, case):
    actual = ingest_content(tmp_path, ACCEPTED_FILES[case][1], ACCEPTED_FILES[case][0])
    assert (actual.labels, actual.row_counts["read"]) == (["word", "count", "amount"], 120)


def test_ordinary_rows_are_not_detected_as_totals(tmp_path):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        draws = [rng.integers(-1, 2, (30, 2)), rng.poisson(0.5, (30, 2)), rng.zipf(1.8, (30, 2))]
        pd.DataFrame(draws[seed % 3]).add_prefix("n").to_csv(tmp_path / "t.csv", index=False)
        assert len(next(read.read_batches(Source(path=tmp_path / "t.csv")))) == 30


def test_headerless_and_numeric_header_tables(tmp_path):
    actual = ingest_content(
        tmp_path, TABLE.to_csv(index=False, header=False), target=3, header=False
    )
    assert (actual.labels, actual.row_counts["used"]) == (["0", "1", "2"], 120)
    years = TABLE.assign(word=1.5).set_axis(range(2020, 2024), axis=1)
    assert (
        ingest_content(tmp_path, years.to_csv(index=False), target=2023).row_counts["used"] == 120
    )


@pytest.mark.parametrize(
    "first", [f"{SECRET},1.5,7", f"{SECRET},{SECRET},7", f"{SECRET},{SECRET.lower()},7.5"]
)
@pytest.mark.parametrize("rest", ["a,b,1\nb,a,2\n", "a,1.5,1\nb,2.5,2\n", "a,01/02/2024,1\n"])
def test_errors_never_quote_the_first_row_of_a_headerless_file(tmp_path, first, rest):
    with pytest.raises(DataError) as caught:
        ingest_content(tmp_path, f"{first}\n{rest * 20}", target="churned")
    assert "secret" not in str(caught.value).lower()


@pytest.mark.parametrize("first", [f"{SECRET},a,a", f"{SECRET},{SECRET},a", f"{SECRET},c,{SECRET}"])
def test_errors_never_quote_an_all_text_first_row(tmp_path, first):
    with pytest.raises(DataError) as caught:
        ingest_content(tmp_path, f"{first}\n" + "a,b,a\nb,a,b\n" * 20, target="churned")
    assert SECRET not in str(caught.value)


def test_blocks_concatenate_to_the_whole_table(tmp_path, monkeypatch):
    frame = make_random_frame(1, 600)
    frame.loc[10:300, "word"] = 'one,\n"two"\nthree\nfour'  # blocks end inside these cells
    frame.to_csv(tmp_path / "t.csv", index=False, encoding="cp1252")
    source = Source(path=tmp_path / "t.csv")
    (expected,) = read.read_batches(source)
    monkeypatch.setattr(read, "BLOCK_BYTES", 9_001)
    monkeypatch.setattr(delimited, "MIN_BLOCK_ROWS", 10)
    blocks = list(read.read_batches(source))
    assert len(blocks) > 4
    assert pa.concat_tables(blocks).equals(expected)
    assert expected["word"].to_pylist() == frame.word.tolist()


def test_unclosed_quote_is_located_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "BLOCK_BYTES", 500)
    monkeypatch.setattr(delimited, "MIN_BLOCK_ROWS", 10)
    lines = TEXT.splitlines()
    lines[70] = lines[70].replace(",", ',"', 1)
    with pytest.raises(DataError, match="quote opens in line 71 and never closes"):
        ingest_content(tmp_path, "\n".join(lines))


@pytest.mark.parametrize(
    ("header", "line", "expected"),
    [
        ("mass, kg;size, m", "1,5;2,5", ["mass, kg", "size, m"]),
        ("tags,n", "a|b|c,1", ["tags", "n"]),
        ("note,n", '"a;b\nc;d",1', ["note", "n"]),
    ],
)
def test_separator_detection(tmp_path, header, line, expected):
    (path := tmp_path / "t.csv").write_text("\n".join([header, *[line] * 20]))
    assert next(read.read_batches(Source(path=path))).column_names == expected


def test_workbook_types_merges_and_formulas(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["site", "x", "w", "code", "y"])
    for k in range(40):
        x = "0,5" if k == 7 else [1.125, 2.375][k % 2]
        workbook.active.append(
            [None if k % 20 else f"s{k}", x, f"{k},25", 250.1 if k else "V57", k % 7]
        )
    workbook.active.merge_cells("A2:A21")
    workbook.active.merge_cells("A22:A41")
    workbook.save(path := tmp_path / "t.xlsx")
    (table,) = read.read_batches(Source(path=path))
    assert table["site"].to_pylist() == ["s0"] * 20 + ["s20"] * 20
    assert set(table["x"].to_pylist()) == {0.5, 1.125, 2.375}
    assert set(table["code"].to_pylist()) == {"V57", "250.1"}
    workbook.active["B9"] = "=E9*2"
    workbook.save(path)
    with pytest.raises(DataError, match="'x' holds formulas"):
        list(read.read_batches(Source(path=path)))
    assert len(next(read.read_batches(Source(path=path), as_text=["x"]))) == 40


def test_opendocument_merged_cells(tmp_path):
    def format_row(*cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    def format_cell(text, row_span=1):
        return (
            f'<table:table-cell office:value-type="string" table:number-rows-spanned="{row_span}">'
            f"<text:p>{text}</text:p></table:table-cell>"
        )

    covered = format_row(format_cell(2), "<table:covered-table-cell/>")
    rows = format_row(format_cell("y"), format_cell("site"))
    rows += format_row(format_cell(1), format_cell("A", 2)) + covered
    namespaces = [
        f'xmlns:{k}="urn:oasis:names:tc:opendocument:xmlns:{k}:1.0"'
        for k in ("office", "table", "text")
    ]
    with zipfile.ZipFile(path := tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {' '.join(namespaces)}><table:table table:name='s'>{rows}"
            "</table:table></office:document-content>",
        )
    assert next(read.read_batches(Source(path=path)))["site"].to_pylist() == ["A", "A"]


def test_named_index_is_ignored_in_a_frame_and_a_column_in_a_file(tmp_path):
    frame = make_random_frame(0).set_index("code")
    assert "index" in ingest(frame, Spec.parse({"target": "y"})).ignored["code"]
    frame.to_parquet(path := tmp_path / "t.parquet")
    actual = fsengine.select(path, "y", **FAST_SPEC)
    assert (
        actual.apply(path).code.tolist() == actual.apply(frame).code.tolist() == list(frame.index)
    )


def test_rows_and_columns_dropped_by_a_schema_are_excluded():
    frame = TABLE.set_axis([0, 1] * 60)
    columns = {"count": pandera.Column(int, pandera.Check.gt(20)), "y": pandera.Column(float)}
    schema = pandera.DataFrameSchema(columns, drop_invalid_rows=True, strict="filter")
    actual = ingest(frame, Spec.parse({"target": "y", "expect": schema}))
    np.testing.assert_array_equal(actual.table.target, frame.y[frame["count"] > 20])
    assert actual.set_aside == dict.fromkeys(["word", "amount"], "dropped by the schema")


def test_apply_rejects_a_feature_whose_type_changed(tmp_path):
    frame = make_random_frame(0)
    features, kinds = ["code", "amount", "day"], ["category", "number", "date"]

    def apply_to(data):
        return apply_selection(data, features, [], kinds, {"expect": {}})

    for change, message in [
        ({"code": 2}, "'code' held text or categories in the run, and now holds numbers"),
        ({"amount": "SECRET"}, "'amount' held numbers in the run, and now holds text"),
        ({"day": 20240101}, "'day' held dates in the run, and now holds numbers"),
    ]:
        for kind in (pd.DataFrame, pa.table, polars.from_pandas):
            with pytest.raises(DataError, match=message) as caught:
                apply_to(kind(frame.assign(**change)))
            assert "SECRET" not in str(caught.value)
    for change in ({"amount": 3}, {"amount": None}, {"amount": "1.5"}, {"day": "01/02/2024"}):
        assert len(apply_to(frame.assign(**change))) == 120
    frame.assign(code="11").to_csv(path := tmp_path / "t.csv")
    assert set(apply_to(path).code) == {"11"}

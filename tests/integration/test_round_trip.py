"""A random typed table gives the same values, order and selection from every source and format."""

import json
import sqlite3
from contextlib import closing

import dask.dataframe
import fsspec
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.dataset
import pytest
from adbc_driver_postgresql import dbapi
from deltalake import write_deltalake
from pyarrow import feather, orc, parquet

import fsengine
from fsengine import Spec
from fsengine.io.formats.write import SUFFIXES
from fsengine.io.load import load_table
from fsengine.pipeline.export import export_features
from fsengine.preprocessing.parsing import parse_frame
from postgres import PASSWORD, find_bin_directory, run_postgres

FAST_SPEC = {"search": "forward", "fitness": "bic", "confirm": False}
ROW_COUNT, PART_COUNT = 120, 12


def make_random_table(seed):
    """Columns of every type in a random order, most with nulls. `code` and `amount` cause `y`."""
    rng = np.random.default_rng(seed)
    codes = [["01", "02", "11"], ["3.1", "3.10", "3.2"]][seed % 2]
    words = ["Köln", "a, b", 'the "x"', "€", "NA", "two\nlines"]
    code, signal = rng.choice(codes, ROW_COUNT), rng.normal(size=ROW_COUNT)
    columns = {
        "amount": signal * 10.0 ** rng.integers(-15, 9),
        "count": rng.integers(-5, 10 ** rng.integers(1, 9), ROW_COUNT),
        "key": 9 * 10**18 + rng.permutation(ROW_COUNT),
        "serial": [str(8 * 10**19 + 7 * k) for k in range(ROW_COUNT)],
        "word": rng.choice(words, ROW_COUNT),
        "time": rng.integers(-(10**9), 10**9, ROW_COUNT).astype("M8[s]").astype("M8[us]"),
        "flag": rng.random(ROW_COUNT) < 0.5,
    }
    arrays = {k: pa.array(v, mask=rng.random(ROW_COUNT) < 0.05) for k, v in columns.items()}
    y = signal + 2 * (code == codes[1]) + rng.normal(0, 0.3, ROW_COUNT)
    table = pa.table(arrays | {"code": code, "y": y})
    return table.select(rng.permutation(table.num_columns).tolist())


def to_frame(table):
    """Python objects, so that no writer rounds an integer because of a null."""
    return pd.DataFrame(table.to_pylist(), dtype=object)


def make_csv_writer(**options):
    return lambda table, path: to_frame(table).to_csv(path, index=False, **options)


def write_compressed_csv(table, path):
    with pa.output_stream(path) as file:
        file.write(to_frame(table).to_csv(index=False).encode())


def make_json_writer(orient):
    def write_json(table, path):
        document = to_frame(table).to_dict(orient)
        values = document if path.suffix == ".jsonl" else [document]
        path.write_text("\n".join(json.dumps(value, default=str) for value in values))

    return write_json


def write_arrow_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


def with_text_keys(table):
    """For formats whose only numbers are floats."""
    return table.set_column(table.column_names.index("key"), "key", table["key"].cast("string"))


def write_workbook(table, path):
    to_frame(with_text_keys(table)).to_excel(path, index=False)


def write_stata(table, path):
    frame = with_text_keys(table).to_pandas().astype({"flag": float})
    frame.to_stata(path, write_index=False, version=118)


def split_table(table):
    return [pa.table(batch) for batch in table.to_batches(ROW_COUNT // PART_COUNT)]


def make_directory_writer(write, suffix):
    def write_directory(table, path):
        path.mkdir()
        for index, part in enumerate(split_table(table)):
            write(part, path / f"part-{index}{suffix}")

    return write_directory


def write_delta(table, path):
    for part in split_table(table):
        write_deltalake(path, part, mode="append")


def write_sqlite(table, path):
    rows = json.loads(json.dumps(to_frame(table).to_numpy().tolist(), default=str))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"CREATE TABLE t ({', '.join(table.column_names)})")
        connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return {"database": f"sqlite:///{path}", "table": "t"}


def write_to_memory(table, path):
    with fsspec.open(url := f"memory://{path}.parquet", "wb") as file:
        parquet.write_table(table, file)
    return url


FILE_WRITERS = {
    "t.csv": make_csv_writer(),
    "t.tsv": make_csv_writer(sep="\t", encoding="utf-16"),
    "t.csv.xz": make_csv_writer(sep=";", encoding="cp1252"),
    "t.tar.gz": make_csv_writer(),
    "t.csv.zst": write_compressed_csv,
    "t.csv.lz4": write_compressed_csv,
    "t.jsonl": make_json_writer("records"),
    **{f"{k}.json": make_json_writer(k) for k in ("dict", "list", "records", "split", "index")},
    "t.xml": lambda table, path: to_frame(table).to_xml(path, index=False, parser="etree"),
    "t.parquet": parquet.write_table,
    "t.feather": feather.write_feather,
    "t.arrows": write_arrow_stream,
    "t.orc": orc.write_table,
    "t.xlsx": write_workbook,
    "t.dta": write_stata,
    "parquet-parts": make_directory_writer(parquet.write_table, ".parquet"),
    "stream-parts": make_directory_writer(write_arrow_stream, ".arrow"),
    "jsonl-parts": make_directory_writer(make_json_writer("records"), ".jsonl"),
    "delta": write_delta,
    "sqlite": write_sqlite,
    "url": write_to_memory,
}
FRAME_MAKERS = {
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "batch": lambda table: table.to_batches()[0],
    "reader": lambda table: table.to_reader(7),
    "dataset": pyarrow.dataset.dataset,
    "polars": polars.from_arrow,
    "lazy": lambda table: polars.from_arrow(table).cast({"key": polars.Int128}).lazy(),
    "dask": lambda table: dask.dataframe.from_pandas(FRAME_MAKERS["pandas"](table), 3),
}


@pytest.fixture(scope="module")
def postgres_url():
    if not find_bin_directory():
        pytest.skip("PostgreSQL is not installed")
    with pytest.MonkeyPatch.context() as patch, run_postgres() as url:
        patch.setenv("PGPASSWORD", PASSWORD)
        yield url


@pytest.fixture(scope="module", params=range(2))
def case(request):
    table = make_random_table(request.param)
    expected = fsengine.select(table, "y", **FAST_SPEC)
    assert {"code", "amount"} <= set(expected.features)
    return table, expected


def assert_same_values(frame, table, relative_error):
    columns = parse_frame(frame, Spec(target="y"))
    for label, expected in table.to_pydict().items():
        actual = [None if pd.isna(cell) else cell for cell in columns[label].astype(object)]
        if table[label].type == pa.float64():
            actual, expected = np.array(actual, float), np.array(expected, float)
            np.testing.assert_allclose(actual, expected, relative_error, err_msg=label)
        else:
            assert actual == expected, label


def assert_round_trip(make_data, case, relative_error=0.0):
    """`make_data` is called for each read, since a stream can be read only once."""
    table, expected = case
    is_frame = not isinstance(data := make_data(), str | dict)
    spec = Spec.parse({"data": None if is_frame else data, "target": "y"})
    frame = load_table(data if is_frame else None, spec).frame
    assert list(frame) == table.column_names
    assert_same_values(frame, table, relative_error)
    selection = fsengine.select(make_data(), "y", **FAST_SPEC)
    assert (selection.features, selection.kinds) == (expected.features, expected.kinds)
    assert selection.score == pytest.approx(expected.score, rel=1e-12)
    if isinstance(data, str):
        assert_same_values(selection.apply(data, keep=list(frame)), table, relative_error)


@pytest.mark.parametrize("name", [*FILE_WRITERS, *FRAME_MAKERS, *SUFFIXES, "postgres"])
def test_table_survives_the_round_trip(tmp_path, request, case, name):
    table, selection = case
    path = tmp_path / name
    if name in FRAME_MAKERS:
        return assert_round_trip(lambda: FRAME_MAKERS[name](table), case)
    if name in FILE_WRITERS:
        data = FILE_WRITERS[name](table, path) or str(path)
    elif name in SUFFIXES:  # the output of `fsengine apply`, which puts the features first
        make_csv_writer()(table, source := tmp_path / "source.csv")
        data = str(tmp_path / f"output{name}")
        export_features(selection, str(source), data, table.column_names)
        case = table.select([*dict.fromkeys(selection.features + table.column_names)]), selection
    else:
        data = {"database": request.getfixturevalue("postgres_url"), "table": "t"}
        with dbapi.connect(data["database"], autocommit=True) as link, link.cursor() as cursor:
            cursor.adbc_ingest("t", table, "replace")
    # openpyxl writes 16 significant digits.
    return assert_round_trip(lambda: data, case, 1e-15 if name == "t.xlsx" else 0)

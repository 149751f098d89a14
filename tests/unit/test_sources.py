"""Files, directories, lakes, SQLite and frames as sources, with column and window pushdown."""

import functools
import http.server
import json
import pickle
import shutil
import sqlite3
import threading
from contextlib import closing
from urllib.parse import quote

import fsspec
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import scipy.sparse
from scipy.stats import chi2_contingency
from sqlalchemy.dialects.sqlite.base import SQLiteDialect
lazy import dask.dataframe
lazy from deltalake import DeltaTable, write_deltalake

import fsengine
from fsengine import DataError, Spec, SpecError
from fsengine.execution import cgroups
from fsengine.io.formats.read import read_batches
from fsengine.io.load import load_table, read_column_names
from fsengine.io.sampling.scan import Scanner
from fsengine.io.sources import stream
from fsengine.io.sources.opening import open_source
from fsengine.io.sources.sparse import SparseTable, _compute_log_p_values
from fsengine.io.storage import open_atomic
from fsengine.pipeline.export import export_features
from fsengine.spec.source import Source
from helpers import make_planted_frame

TABLE = make_planted_frame(120, 3).assign(
    day=pd.date_range("2026-01-01", periods=120), plan=["a", "b"] * 60
)
WINDOW = {"column": "Day", "last": "30 days"}


def load_source(data, frame=None, scanner=None, **fields):
    return load_table(frame, Spec.parse({"data": data, "target": "y"} | fields), scanner=scanner)


def write_monthly_files(directory, suffix="parquet", name="month{}"):
    for month, part in TABLE.groupby(TABLE.day.dt.month):
        path = directory / f"{name.format(month * 4)}.{suffix}"
        path.parent.mkdir(exist_ok=True, parents=True)
        options = {"csv": {"index": False}, "json": {"orient": "records", "date_format": "iso"}}
        getattr(part.reset_index(drop=True), f"to_{suffix}")(path, **options.get(suffix, {}))
    return directory


def assert_target_equals(result, expected=TABLE):
    np.testing.assert_allclose(result.frame.y, expected.y, atol=1e-9)


@pytest.mark.parametrize("suffix", ["parquet", "feather", "orc", "csv", "json"])
def test_directories_globs_and_lists(tmp_path, suffix):
    write_monthly_files(tmp_path, suffix)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("Monthly exports")
    paths = sorted(tmp_path.glob("month*"))
    for data in (tmp_path, str(tmp_path / f"month*.{suffix}"), [*paths, paths[0]]):
        assert_target_equals(load_source(data))
    assert_target_equals(load_source({"path": tmp_path, "window": WINDOW}), TABLE[-30:])
    assert read_column_names(Spec.parse({"data": tmp_path, "target": "y"})) == list(TABLE)


def test_invalid_file_sets_raise_specific_errors(tmp_path):
    with pytest.raises(DataError, match="no file matches"):
        load_source(str(tmp_path / "*.csv"))
    with pytest.raises(DataError, match="holds no tables"):
        load_source(tmp_path)
    with pytest.raises(DataError, match="several formats"):
        load_source(write_monthly_files(write_monthly_files(tmp_path), "csv"))


def test_only_directories_below_the_root_are_partitions(tmp_path):
    directory = write_monthly_files(tmp_path / "run=7", "csv", "month={}/t[1]")
    assert load_source(directory).frame.month.unique().tolist() == [4, 8, 12, 16]
    assert list(load_source(directory / "month=4/t[1].csv").frame) == list(TABLE)
    polars.from_pandas(TABLE).write_parquet(tmp_path / "p", partition_by="plan")
    assert load_source(tmp_path / "p").frame.plan.value_counts().tolist() == [60, 60]


def test_int96_timestamps_do_not_overflow(tmp_path):
    table = pa.table({"y": [1], "end": pa.array([np.datetime64("9999-12-31", "us")])})
    pyarrow.parquet.write_table(table, tmp_path / "part-0", use_deprecated_int96_timestamps=True)
    assert load_source(tmp_path).frame.end[0].year == 9999


def test_partitions_before_the_window_are_never_opened(tmp_path):
    TABLE[-40:].assign(day=TABLE.day.dt.date).to_parquet(tmp_path, partition_cols=["day"])
    for old in tmp_path.glob("day=2026-03-*/*"):
        old.write_bytes(b"not Parquet")
    assert_target_equals(load_source({"path": tmp_path, "window": WINDOW}), TABLE[-30:])
    with pytest.raises(DataError, match=r"2026-03.*damaged"):
        load_source(tmp_path)


def test_ignored_columns_are_never_read(tmp_path):
    TABLE.astype({"plan": "category"}).to_parquet(path := tmp_path / "t.parquet")
    chunk = pyarrow.parquet.read_metadata(path).row_group(0).column(2)
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * 40)
    with pytest.raises(DataError, match="damaged") as error:
        load_source(path)
    assert not isinstance(error.value, stream.SourceUnavailableError)
    assert list(load_source({"path": path, "columns": ["c0"]}).frame) == ["c0", "y"]
    result = fsengine.select(path, "y", columns={"ignore": ["c2", "plan"]})
    assert set(result.columns.column) == set(TABLE) - {"y"}


def iter_frames():
    zoned = TABLE.assign(day=TABLE.day.dt.tz_localize("Asia/Tokyo"))
    yield from (TABLE, pa.table(TABLE), pyarrow.dataset.dataset(pa.table(TABLE)))
    for frame in (TABLE, zoned, TABLE.astype({"day": str}), TABLE.astype({"plan": "category"})):
        yield polars.from_pandas(frame).lazy()
    yield dask.dataframe.from_pandas(TABLE, npartitions=3)


def test_lazy_frames_and_datasets(tmp_path):
    dataset = pyarrow.dataset.dataset(
        sorted(map(str, write_monthly_files(tmp_path, name="{:02}").iterdir()))
    )
    for frame in (*iter_frames(), dataset):
        assert_target_equals(load_source(None, frame))
        result = load_source({"window": WINDOW, "columns": ["c1"]}, frame)
        assert_target_equals(result, TABLE[-30:])
        assert list(result.frame) == ["c1", "y"]
    assert_target_equals(
        load_source(None, dataset.filter(pyarrow.dataset.field("plan") == "a")), TABLE[::2]
    )


def test_numeric_monthly_and_invalid_windows():
    frame = TABLE.assign(week=np.arange(120) // 10)
    assert load_source({"window": {"column": "week", "last": 2}}, frame).rows_read == 20
    assert load_source({"window": {"column": "day", "last": "2 months"}}, frame).rows_read == 61
    days = frame.assign(day=frame.day.dt.strftime("%Y%m%d").astype(int))
    assert load_source({"window": WINDOW}, polars.from_pandas(days).lazy()).rows_read == 30
    for column, last, cause in [
        ("week", "3 days", "plain number"),
        ("day", 3, "span"),
        ("plan", "3 days", "not a date"),
        ("dya", "3 days", "no column"),
    ]:
        with pytest.raises(DataError, match=cause):
            load_source({"window": {"column": column, "last": last}}, frame)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_schema_mismatch_names_the_column_and_file(tmp_path, suffix):
    def load_with_extra_file(frame, **fields):
        getattr(frame, f"to_{suffix}")(
            write_monthly_files(tmp_path, suffix) / f"z.{suffix}", index=False
        )
        return load_source(tmp_path, **fields)

    assert load_with_extra_file(TABLE.assign(c0=1, plan=None).iloc[:, ::-1]).rows_read == 240
    for mismatched in (TABLE.drop(columns="c0"), TABLE.assign(c0="word")):
        with pytest.raises(DataError, match=f"'c0' is .* in .*z.{suffix}"):
            load_with_extra_file(mismatched)
        assert load_with_extra_file(mismatched, columns={"ignore": ["c0"]}).rows_read == 240


def test_codes_are_typed_across_files(tmp_path):
    (tmp_path / "a.csv").write_text("zip,y\n10115,1\n80331,2\n")
    (tmp_path / "b.csv").write_text("zip,y\n01067,1\n80331,2\n")
    assert load_source(tmp_path).frame.zip.tolist() == ["10115", "80331", "01067", "80331"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_deleted_file_raises_a_retryable_error(tmp_path, suffix):
    class DeletingScanner(Scanner):
        def sample_partitions(self, *arguments):
            (tmp_path / f"month8.{suffix}").unlink()
            return super().sample_partitions(*arguments)

    with pytest.raises(stream.SourceUnavailableError, match=r"month8.*vanished"):
        load_source(write_monthly_files(tmp_path, suffix), scanner=DeletingScanner())


def test_delta_tables_are_read_by_their_log(tmp_path):
    write_deltalake(tmp_path, TABLE, partition_by=["plan"])
    DeltaTable(tmp_path).delete("plan = 'b'")
    result = load_source({"path": tmp_path, "window": WINDOW})
    assert_target_equals(result, TABLE[90::2])
    assert result.metadata["version"] == 1
    unpickled = pickle.loads(pickle.dumps(open_source(Source(path=tmp_path)).partitions))
    assert (
        sum(
            len(batch)
            for partition in unpickled
            for batch in partition.iter_batches(stream.ColumnRequest())
        )
        == 60
    )
    for files in (str(tmp_path / "**/*.parquet"), tmp_path / "plan=b"):
        with pytest.raises(DataError, match="Delta table"):
            load_source(files)


def test_delta_tables_with_deletion_vectors(tmp_path):
    write_deltalake(tmp_path, TABLE, configuration={"delta.enableDeletionVectors": "true"})
    DeltaTable(tmp_path).delete("plan = 'b'")
    assert_target_equals(load_source({"path": tmp_path, "window": WINDOW}), TABLE[90::2])


def test_other_file_systems(tmp_path):
    for suffix in ("csv", "parquet"):
        archive = shutil.make_archive(
            tmp_path / suffix, "zip", write_monthly_files(tmp_path / suffix, suffix)
        )
        assert_target_equals(load_source(f"zip://*.{suffix}::file://{archive}"))


@pytest.mark.parametrize(
    ("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/commit", "Hudi")]
)
def test_other_table_formats_are_refused(tmp_path, marker, name):
    write_monthly_files(tmp_path / "t/data")
    (tmp_path / "t" / marker).parent.mkdir()
    (tmp_path / "t" / marker).write_text("{}")
    for data in (tmp_path, tmp_path / "t", tmp_path / "t/data", str(tmp_path / "t/**/*.parquet")):
        with pytest.raises(DataError, match=name):
            load_source(data)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_http_source(tmp_path, suffix):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    write_monthly_files(tmp_path, suffix)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert_target_equals(load_source(f"{url}/month4.{suffix}?raw=1"), TABLE[:31])
            with pytest.raises(DataError, match="no such file"):
                load_source(f"{url}/absent.csv")
        finally:
            server.shutdown()


def test_sqlite(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        TABLE.rename(columns={"c0": 'a "b" 5% :c'}).to_sql("or.der;", connection, index=False)
        late = pd.DataFrame({"y": range(3000), "late": [None] * 2999 + [0.5], "n": 7})
        late.to_sql("late", connection, index=False)
        connection.executescript("UPDATE late SET n = '' WHERE y = 2500")  # as `.import` leaves it
    (tmp_path / "spec.yaml").write_text(
        "data: {database: 'sqlite:///shop.db', table: late}\ntarget: y"
    )
    monkeypatch.setattr("fsengine.io.sources.database.FETCH_CELLS", 1)
    result = load_table(None, spec := Spec.load(tmp_path / "spec.yaml")).frame
    assert (result.y.tolist(), result.late.sum(), result.n.sum()) == (
        list(range(3000)),
        0.5,
        7 * 2999,
    )
    url = spec.data.database
    assert_target_equals(
        load_source({"database": url, "table": "or.der;", "window": WINDOW}), TABLE[-30:]
    )
    query = """SELECT * FROM "or.der;" WHERE plan LIKE 'a%' AND plan != ':b' -- some\n;"""
    assert_target_equals(load_source({"database": url, "query": query}), TABLE[::2])
    with pytest.raises(DataError, match="no such table"):
        load_source({"database": url, "table": "absent"})
    with pytest.raises(DataError, match="no such database"):
        load_source({"database": f"sqlite:///{tmp_path}/absent.db", "table": "t"})


def test_sqlite_is_opened_read_only(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "50% #1.db")) as connection:
        TABLE.to_sql("t", connection, index=False)
    url = f"sqlite:///{quote(str(path))}?timeout=5"
    assert_target_equals(load_source({"database": url, "table": "t"}))
    assert load_source({"database": url, "query": "SELECT * FROM t WHERE 0"}).frame.shape == (0, 6)
    with pytest.raises(DataError, match="unable to open"):
        load_source({"database": f"sqlite:///file:{tmp_path}/absent.db?uri=true", "table": "t"})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "data",
    [
        {"database": "postgresql://me:hunter2@host/shop", "table": "t"},
        {"database": "postgresql://host/shop?password=hunter2", "table": "t"},
        {"database": "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2", "table": "t"},
        ["a.csv", "https://me:hunter2@host/b.csv"],
    ],
)
def test_spec_rejects_credentials_in_urls(data):
    with pytest.raises(SpecError, match="no credentials") as error:
        Spec.parse({"data": data, "target": "y"})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("kind", ["classes", "amounts"])
def test_sparse_screen_keeps_significant_columns(monkeypatch, kind):
    monkeypatch.setattr("fsengine.io.sources.sparse.MAX_UNSUPERVISED_CELLS", 0)
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random(4000, 3000, density=0.01, format="csc", random_state=rng)
    cause = int(np.argsort(np.diff(matrix.indptr))[1000])
    amounts = rng.normal(size=4000) + 3 * (matrix[:, [cause]].toarray()[:, 0] > 0)
    y = pd.DataFrame({"y": amounts > 1.5 if kind == "classes" else np.exp(amounts)})
    result = load_source(None, SparseTable(matrix, y), columns={"force": [5]})
    permuted = load_source(None, SparseTable(matrix, y[::-1]), columns={"force": [5]})
    assert set(result.frame) ^ set(permuted.frame) == {cause}
    assert result.screened_out_count == len(result.excluded_columns) == 3000 - 102
    np.testing.assert_array_equal(result.frame[5], matrix[:, [5]].toarray()[:, 0])


def test_the_sparse_screen_agrees_with_scipy():
    rng = np.random.default_rng(0)
    nonzero, classes = rng.random((500, 4)) < [0.004, 0.05, 0.5, 0.99], rng.integers(3, size=500)
    log_p = _compute_log_p_values(scipy.sparse.csc_array(nonzero * 2.0), pd.Series(classes), None)[
        0
    ]
    tables = [pd.crosstab(column, classes) for column in nonzero.T]
    expected = [chi2_contingency(table, lambda_="log-likelihood").pvalue for table in tables]
    np.testing.assert_allclose(np.exp(log_p), expected)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": "300000000"}),
        (
            "4:memory:/outside\n2:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": "300000000",
            },
        ),
    ],
)
def test_memory_limit_comes_from_the_cgroup(tmp_path, monkeypatch, membership, files):
    unlimited = {"pod/job/memory.max": "max"}
    for name, content in (files | unlimited | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "CGROUP_MEMBERSHIP_FILE", tmp_path / "self")
    zeros = pa.table(dict.fromkeys("xyz", np.zeros(7_000_000)))
    pyarrow.parquet.write_table(zeros, tmp_path / "t.parquet")
    with pytest.raises(DataError, match=r"GB of memory and this process may use 0\.3 GB"):
        load_source(tmp_path / "t.parquet")


@pytest.mark.parametrize("suffix", ["parquet", "feather", "csv", "jsonl"])
def test_apply_streams(tmp_path, monkeypatch, suffix):
    selection = fsengine.select(TABLE[["c0", "c1", "y"]], "y")
    monkeypatch.setattr(stream, "BATCH_CELLS", 1)
    later = (
        make_planted_frame(3000, 3)
        .assign(n=pd.array([1] * 2999 + [None], "Int64"))
        .rename_axis("id")
    )
    later.to_parquet(tmp_path / "later.parquet")
    output = str(tmp_path / f"out.{suffix}")
    assert export_features(selection, str(tmp_path / "later.parquet"), output, ["n"]) == (3000, 3)
    reader = getattr(pd, f"read_{suffix}", functools.partial(pd.read_json, lines=True))
    written = reader(output).reset_index()
    assert written.id.tolist() == list(range(3000))
    np.testing.assert_allclose(written.c0, later.c0)

    write_monthly_files(tmp_path / "text", "csv")
    assert export_features(selection, str(tmp_path / "text"), output, ["day"]) == (120, 3)
    before = (tmp_path / f"out.{suffix}").read_bytes()
    (tmp_path / "text/z.csv").write_text("c0,day\n1,2026-05-01\n")
    with pytest.raises(DataError, match="c1"):
        export_features(selection, str(tmp_path / "text"), output, ["day"])
    assert (tmp_path / f"out.{suffix}").read_bytes() == before


def test_remote_read_errors_are_retryable_and_redacted(monkeypatch):
    def fail_to_open(*_, **__):
        raise OSError("private")

    TABLE.to_parquet(url := "memory://retry/t.parquet")
    monkeypatch.setattr(fsspec.filesystem("memory").__class__, "_open", fail_to_open)
    with pytest.raises(stream.SourceUnavailableError, match="storage failed") as error:
        load_source(url)
    assert "private" not in str(error.value)


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_failed_atomic_write_keeps_the_previous_content(tmp_path, protocol):
    filesystem, path = fsspec.url_to_fs(location := f"{protocol}{tmp_path}/new/t.bin")
    with open_atomic(location) as file:
        file.write(b"first")
    with pytest.raises(RuntimeError), open_atomic(location) as file:
        file.write(b"second")
        raise RuntimeError
    assert filesystem.cat_file(path) == b"first"
    assert filesystem.ls(path.removesuffix("/t.bin"), detail=False) == [path]


def test_sqlite_rows_are_in_insertion_order_with_exact_values(tmp_path):
    rows = [(9 - k, 2**62 + k, 1e6 + k / 7, k) for k in range(9)]
    with closing(sqlite3.connect(tmp_path / "t.db")) as connection, connection:
        connection.execute("CREATE TABLE t (day INTEGER, key INTEGER, x REAL, y INTEGER)")
        connection.execute("CREATE INDEX by_day ON t (day)")
        connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", rows)
    source = {"database": f"sqlite:///{tmp_path}/t.db", "table": "t"}
    frame = load_source(source | {"window": {"column": "day", "last": 5}}).frame
    assert list(frame.itertuples(index=False)) == rows[:5]


def test_upper_case_identifiers(tmp_path, monkeypatch):
    """The dialects of Oracle and Snowflake set this flag, and SQLAlchemy then lowers names."""
    monkeypatch.setattr(SQLiteDialect, "requires_name_normalize", True)
    with closing(sqlite3.connect(tmp_path / "t.db")) as connection:
        TABLE.rename(columns=str.upper).to_sql("ORDERS", connection, index=False)
    source = {"database": f"sqlite+aiosqlite:///{tmp_path}/t.db", "table": "orders"}
    assert list(load_source(source).frame) == list(TABLE.columns.str.upper())


def test_words_in_one_block_of_json_lines_stay_text(tmp_path):
    values = ["too low" if k == 5 else k / 7 for k in range(5000)]
    lines = (json.dumps({"x": value, "y": 1, "note": "n" * 1000}) for value in values)
    (path := tmp_path / "t.jsonl").write_text("\n".join(lines))
    assert len(list(read_batches(Source(path=path)))) > 1
    assert load_source(path).frame.x.tolist() == list(map(str, values))

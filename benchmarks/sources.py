"""Sources at full size: `python benchmarks/sources.py [lake small-files database sparse memory]`.

The lake takes 16 GB of scratch space. Each memory measurement runs in its own process.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet
lazy import sqlalchemy

import fsengine
from common import (
    ROOT,
    Rows,
    format_seconds,
    get_peak_memory,
    measure_memory,
    measure_time,
    print_table,
    run_case,
    run_in_subprocess,
    scale_count,
    select_cases,
)
from fsengine.execution.threads import limit_threads
from fsengine.io.load import load_table
from shapes import make_sparse_counts

TRUE_FEATURES = ["x0", "x1", "x2"]


def measure_selection(data: Any, target: Any = "y") -> tuple[list[Any], float, int]:
    elapsed, selection = measure_time(lambda: fsengine.select(data, target, progress=False))
    return sorted(selection.features), elapsed, get_peak_memory()


def write_lake(directory: str, rows: int) -> None:
    """Each column of a file is a slice of one long random series, which is fast to generate."""
    rng, step = np.random.default_rng(0), 1_000_000
    series = rng.standard_normal(60 * step, np.float32)
    for index in range(rows // step):
        starts = rng.choice(len(series) - step, 40, replace=False)
        columns = {f"x{j}": series[start : start + step] for j, start in enumerate(starts)}
        risk = sum(columns[name] for name in TRUE_FEATURES) + rng.standard_normal(step, np.float32)
        columns["y"] = (risk > 2 * 3.719).astype(np.int8)  # 1 in 10,000
        pyarrow.parquet.write_table(
            pa.table(columns), f"{directory}/{index}.parquet", use_dictionary=False
        )


def measure_arrow_scan(directory: str, threads: int) -> float:
    pa.set_cpu_count(threads)
    dataset = pyarrow.dataset.dataset(directory)
    return measure_time(lambda: sum(map(len, dataset.to_batches(use_threads=threads > 1))))[0]


def measure_load(directory: str, threads: int) -> tuple[float, int]:
    """Call this pinned to `threads` cores, because Arrow has its own thread pool."""
    spec = fsengine.Spec.parse({"data": directory, "target": "y"})
    load_table(
        None,
        fsengine.Spec.parse(
            {"data": {"path": f"{directory}/0.parquet", "sample": 9}, "target": "y"}
        ),
    )
    with limit_threads(threads):
        elapsed, loaded = measure_time(lambda: load_table(None, spec))
    return elapsed, int(pd.util.hash_pandas_object(loaded.frame[["x0", "y"]]).sum())


def run_on_cores(function: Callable[[str, int], Any], directory: str, cores: int) -> Any:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        return run_in_subprocess(function, directory, cores)
    finally:
        os.sched_setaffinity(0, allowed)


def benchmark_lake() -> Rows:
    """A lake"""
    with tempfile.TemporaryDirectory(prefix="fsengine-bench-") as directory:
        yield from measure_lake(directory)


def measure_lake(directory: str) -> Rows:
    rows = scale_count(100, 2) * 1_000_000
    run_in_subprocess(write_lake, directory, rows)
    os.sync()
    name = f"{rows:,} × 40 of Parquet"
    features, elapsed, peak_bytes = run_in_subprocess(measure_selection, directory)
    yield f"{name}: the selection", f"{features} in {format_seconds(elapsed)}", str(TRUE_FEATURES)
    yield f"{name}: peak memory", f"{peak_bytes / 1e9:.2f} GB", "under 2 GB"
    passes = {}
    for cores in (1, 2):
        scan_seconds = run_on_cores(measure_arrow_scan, directory, cores)
        passes[cores] = elapsed, _ = run_on_cores(measure_load, directory, cores)
        ratio = elapsed / scan_seconds
        measured = f"{format_seconds(elapsed)} / {format_seconds(scan_seconds)} = {ratio:.2f}"
        yield f"The pass over a bare pyarrow scan, {cores} core(s)", measured, "at most 1.5"
    same = "the same sample" if passes[1][1] == passes[2][1] else "ANOTHER SAMPLE"
    yield "Two workers against one", f"{passes[1][0] / passes[2][0]:.2f}, {same}", "at least 1.7"


def benchmark_small_files() -> Rows:
    """Many small files"""
    file_count, rng = scale_count(10_000), np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="fsengine-bench-") as directory:
        for index in range(file_count):
            columns = {name: rng.normal(size=100) for name in [*(f"x{j}" for j in range(9)), "y"]}
            pyarrow.parquet.write_table(pa.table(columns), f"{directory}/{index}.parquet")
        scan_seconds = run_on_cores(measure_arrow_scan, directory, 2)
        elapsed, _ = run_on_cores(measure_load, directory, 2)
    ratio = elapsed / scan_seconds
    measured = f"{format_seconds(elapsed)} / {format_seconds(scan_seconds)} = {ratio:.2f}"
    yield (
        f"{file_count:,} Parquet files of 100 × 10 over a bare pyarrow scan",
        measured,
        "at most 2",
    )


def benchmark_database() -> Rows:
    """A database"""
    sys.path.append(str(ROOT / "tests"))
    from postgres import PASSWORD, run_postgres

    rows = scale_count(2_000_000)
    kinds = ["random()"] * 20 + ["(random() * 1000)::int"] * 7 + ["'level ' || n % 17"] * 2
    columns = ", ".join(f"{kind} AS x{j}" for j, kind in enumerate(kinds))
    os.environ["PGPASSWORD"] = PASSWORD
    with run_postgres() as url:
        engine = sqlalchemy.create_engine(url.replace("postgresql", "postgresql+psycopg"))
        with engine.begin() as connection:
            query = f"SELECT {columns}, random() AS y FROM generate_series(1, {rows}) AS n"
            connection.execute(sqlalchemy.text(f"CREATE UNLOGGED TABLE t AS {query}"))
            connection.execute(sqlalchemy.text("SELECT sum(y) FROM t"))
        spec = fsengine.Spec.parse({"data": {"database": url, "table": "t"}, "target": "y"})
        load_seconds, loaded = measure_time(lambda: load_table(None, spec).frame.shape, 2)
        pandas_seconds, expected = measure_time(
            lambda: pd.read_sql("SELECT * FROM t", engine).shape
        )
    assert loaded == expected
    ratio = pandas_seconds / load_seconds
    measured = f"{format_seconds(pandas_seconds)} / {format_seconds(load_seconds)} = {ratio:.1f}"
    yield f"{rows:,} × 30 from PostgreSQL: `read_sql` over ours", measured, "at least 3"


def select_sparse() -> tuple[list[Any], float, int]:
    return measure_selection(*make_sparse_counts(scale_count(100_000), 50_000, [7, 20_000, 49_999]))


def benchmark_sparse() -> Rows:
    """A sparse matrix"""
    features, elapsed, peak_bytes = run_in_subprocess(select_sparse)
    name = f"{scale_count(100_000):,} × 50,000 sparse counts"
    yield f"{name}: the selection", f"{features} in {format_seconds(elapsed)}", "[7, 20000, 49999]"
    yield f"{name}: peak memory", f"{peak_bytes / 1e9:.2f} GB", "under 2 GB"


def make_table(kind: str, rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    dtype = np.float32 if kind == "float32" else np.float64
    columns = {
        f"x{j}": rng.standard_normal(rows, dtype) for j in range(50 if kind == "float32" else 25)
    }
    y = columns["x0"] + columns["x1"] + rng.standard_normal(rows, dtype)
    if kind == "text":
        words = pd.Series([f"level {k}" for k in range(30)])
        for j in range(2, 14):
            columns[f"x{j}"] = words.take(rng.integers(30, size=rows)).array
    return pd.DataFrame(columns | {"y": y}, copy=False)


def measure_added_memory(kind: str, rows: int, path: str | None) -> int:
    """Exclude the table itself, and the libraries and kernels, which a warm-up run loads."""
    fsengine.select(make_table(kind, 2000), "y", progress=False)
    data = path or make_table(kind, rows)
    return measure_memory(lambda: measure_selection(data))[1]


def benchmark_memory() -> Rows:
    """A table that fits in memory"""
    rows = scale_count(500_000)
    for kind, source in [
        ("float32", "frame"), ("text", "frame"), ("float32", "parquet"), ("text", "csv"),
    ]:  # fmt: skip
        frame = make_table(kind, rows)
        size = frame.memory_usage(deep=True).sum()
        with tempfile.TemporaryDirectory() as directory:
            path = None if source == "frame" else f"{directory}/t.{source}"
            if path:
                write = pyarrow.csv.write_csv if source == "csv" else pyarrow.parquet.write_table
                write(pa.table(frame), path)
            ratio = run_in_subprocess(measure_added_memory, kind, rows, path) / size
        name = f"{size / 1e6:.0f} MB, {kind}, from a {source}: memory added, in sizes of the table"
        yield name, f"{ratio:.1f}" + " (the table included)" * bool(path), "at most 3"


if __name__ == "__main__":
    cases = {
        "lake": benchmark_lake,
        "small-files": benchmark_small_files,
        "database": benchmark_database,
        "sparse": benchmark_sparse,
        "memory": benchmark_memory,
    }
    for case in select_cases(cases).values():
        print_table(case.__doc__, ["What", "Measured", "Goal"], run_case(case))

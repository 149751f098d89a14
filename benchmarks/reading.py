"""CPU seconds from a file to a checked table, compared with pandas reading the same file."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common import Rows, format_seconds, measure_cpu_time, print_table, scale_count
from fsengine import Spec
from fsengine.preprocessing.ingest import ingest


def write_files(row_count: int, directory: Path) -> dict[Path, Callable[[Path], Any]]:
    """Write the files, and map each to the pandas call that reads it."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(row_count, 20)).round(5)).add_prefix("x")
    numbers["y"] = rng.normal(size=row_count)
    mixed = numbers.iloc[:, -5:].assign(
        key=[f"C{k:08}" for k in range(row_count)],
        town=rng.choice(["Köln", "Paris, TX", "Oslo"], row_count),
        visits=rng.poisson(5, row_count),
        price=rng.integers(100, 9000, row_count) / 100,
        day=pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 1500, row_count), "D"),
        seen=pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 10**8, row_count), "s"),
        income=np.where(
            rng.random(row_count) < 0.1, np.nan, rng.normal(4e4, 9e3, row_count).round(2)
        ),
    )
    wide = pd.DataFrame(rng.normal(size=(200, row_count // 50)).round(4)).add_prefix("x")
    numbers.to_csv(directory / "numbers.csv", index=False)
    mixed.to_csv(directory / "mixed.csv", index=False, na_rep="NA")
    mixed.to_csv(directory / "commas.csv", index=False, sep=";", decimal=",")
    wide.assign(y=rng.normal(size=200)).to_csv(directory / "wide.csv", index=False)
    mixed.to_parquet(directory / "mixed.parquet")
    mixed[: row_count // 4].to_json(
        directory / "mixed.jsonl", orient="records", lines=True, date_format="iso"
    )
    mixed[: row_count // 20].to_excel(directory / "mixed.xlsx", index=False)
    return {
        directory / "numbers.csv": pd.read_csv,
        directory / "mixed.csv": pd.read_csv,
        directory / "commas.csv": partial(pd.read_csv, sep=";", decimal=","),
        directory / "wide.csv": pd.read_csv,
        directory / "mixed.parquet": pd.read_parquet,
        directory / "mixed.jsonl": partial(pd.read_json, lines=True),
        directory / "mixed.xlsx": partial(pd.read_excel, engine="calamine"),
    }


def measure_reading() -> Rows:
    with tempfile.TemporaryDirectory() as directory:
        for path, read_with_pandas in write_files(
            scale_count(100_000, 2000), Path(directory)
        ).items():
            read_with_fsengine = partial(ingest, None, Spec.parse({"data": path, "target": "y"}))
            # The minimum of two runs, because the first includes imports.
            times = [
                format_seconds(measure_cpu_time(job, 2)[0])
                for job in (read_with_fsengine, partial(read_with_pandas, path))
            ]
            yield path.name, f"{path.stat().st_size / 1e6:.1f}", *times


if __name__ == "__main__":
    print_table(
        "From a file to a checked table",
        ["File", "MB", "fsengine", "pandas, unchecked"],
        measure_reading(),
    )

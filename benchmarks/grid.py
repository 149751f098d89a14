"""Time the four interfaces and the named searches on each shape of table, using all cores."""

import subprocess
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import fsengine
from common import (
    BIN,
    Rows,
    format_seconds,
    measure_time,
    print_table,
    run_prefect_server,
    scale_count,
    select_cases,
)
from fsengine.searches import SEARCHES
from shapes import make_multiclass_frame, make_numeric_frame, make_sparse_counts
lazy from fsengine_flows import select_features  # Prefect must load after the server is configured

type Table = tuple[Any, Any]  # the features and the target


def split_target(frame: pd.DataFrame) -> Table:
    return frame.drop(columns="target"), frame["target"]


SHAPES: dict[str, Callable[[], Table]] = {
    "small": lambda: split_target(make_numeric_frame(500, 10)),
    "tall": lambda: split_target(make_numeric_frame(scale_count(100_000, 500), 30)),
    "wide": lambda: split_target(make_numeric_frame(300, scale_count(5000, 50))),
    "sparse": lambda: make_sparse_counts(
        scale_count(10_000, 500), scale_count(2000, 200), [1, 2, 3]
    ),
    "12 classes": lambda: split_target(make_multiclass_frame(scale_count(5000, 500), 30, 12)),
}


def time_job(job: Callable[[], Any]) -> str:
    try:
        return format_seconds(measure_time(job)[0])
    except fsengine.SpecError:
        return "refused"
    except Exception:
        traceback.print_exc()
        return "failed"


def time_interfaces(features: Any, target: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        cells = [
            time_job(partial(fsengine.select, features, target, progress=False)),
            time_job(partial(fsengine.FeatureSelector().fit, features, target)),
            time_job(partial(select_features, features, target, output=directory)),
        ]
        if not isinstance(features, pd.DataFrame):
            return [*cells, "no file format"]
        features.assign(target=target).to_parquet(file := Path(directory, "table.parquet"))
        command = [BIN / "fsengine", "select", file, "--target", "target"]
        return [*cells, time_job(partial(subprocess.run, command, check=True, capture_output=True))]


def time_searches(features: Any, target: Any) -> list[str]:
    fields = {"size": {"max": 5}, "budget": {"evaluations": 2000}, "confirm": False}
    select = partial(fsengine.select, features, target, progress=False, **fields)
    return [time_job(partial(select, search=kind)) for kind in SEARCHES]


def iter_rows(measure: Callable[[Any, Any], list[str]]) -> Rows:
    measure(*SHAPES["small"]())  # warm up imports and JIT compilation
    for name, make_table in select_cases(SHAPES).items():
        features, target = make_table()
        yield "{}, {:,} × {:,}".format(name, *features.shape), *measure(features, target)


if __name__ == "__main__":
    with run_prefect_server():
        header = ["Table", "`select`", "`FeatureSelector`", "The flow", "`fsengine select`"]
        print_table("The default, by interface", header, iter_rows(time_interfaces))
    print_table(
        "Named searches", ["Table", *(f"`{kind}`" for kind in SEARCHES)], iter_rows(time_searches)
    )

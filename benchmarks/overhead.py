"""The flow's overhead relative to `fsengine.select`, on a running Prefect server."""

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

lazy from prefect.logging.handlers import APILogWorker

import fsengine
from common import format_seconds, measure_time, print_table, run_prefect_server, scale_count
from shapes import make_numeric_frame
lazy from fsengine_flows import select_features  # Prefect reads the server's URL on import

FIELDS = {"target": "target", "search": "forward", "fitness": "lightgbm", "size": 3}
ROW_COUNT = scale_count(40_000, 300)


def time_selection(select: Any, frame: Any, **runner: Any) -> tuple[float, Any]:
    with TemporaryDirectory() as output:
        return measure_time(partial(select, frame, output=output, runner=runner, **FIELDS))


def measure_runners() -> Iterator[tuple[Any, ...]]:
    time_selection(select_features, make_numeric_frame(100, 5))  # warms up imports and kernels
    frame = make_numeric_frame(ROW_COUNT, 8)
    baseline, expected = time_selection(fsengine.select, frame, workers=2)
    yield "`select`", 2, format_seconds(baseline), "1.00x", ""
    for kind in ("threads", "processes", "dask"):
        seconds, selection = time_selection(select_features, frame, kind=kind, workers=2)
        matches = "yes" if selection.history.equals(expected.history) else "NO"
        ratio = f"{seconds / baseline:.2f}x"
        yield f"the flow on {kind}", 2, format_seconds(seconds), ratio, matches


if __name__ == "__main__":
    with run_prefect_server():
        header = ["How", "Workers", "Time", "Over `select`", "Same history"]
        print_table(f"Forward `lightgbm`, 3 of {ROW_COUNT:,} × 8", header, measure_runners())
        APILogWorker.drain_all()  # otherwise it retries for a minute at exit

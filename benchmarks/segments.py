"""The time of one run with `by`, relative to a separate `fsengine.select` for each segment."""

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
lazy from prefect.logging.handlers import APILogWorker

import fsengine
from common import format_seconds, measure_time, print_table, run_prefect_server, scale_count
from shapes import make_numeric_frame
lazy from fsengine_flows import select_features  # Prefect reads the server's URL on import

SEGMENT_COUNT, ROW_COUNT, COLUMN_COUNT = 50, scale_count(2000, 200), 20


def select_separately(frame: Any) -> dict[Any, fsengine.Selection]:
    return {value: fsengine.select(rows, "target") for value, rows in frame.groupby("store")}


def select_with_output(select: Any, frame: Any) -> Any:
    with TemporaryDirectory() as output:
        return select(frame, "target", by="store", output=output)


def measure_segments() -> Iterator[tuple[Any, ...]]:
    frame = make_numeric_frame(SEGMENT_COUNT * ROW_COUNT, COLUMN_COUNT)
    frame["store"] = np.arange(len(frame)) % SEGMENT_COUNT
    select_with_output(select_features, frame[frame["store"] < 2])  # warms up imports and kernels
    baseline, expected = measure_time(partial(select_separately, frame))
    yield f"{SEGMENT_COUNT} calls of `select`", format_seconds(baseline), "1.00x", ""
    for name, run in {
        "`select` with `by`": partial(fsengine.select, frame, "target", by="store"),
        "the same, with an `output`": partial(select_with_output, fsengine.select, frame),
        "the flow, with an `output`": partial(select_with_output, select_features, frame),
    }.items():
        seconds, segments = measure_time(run)
        is_same = all(segments[value].features == expected[value].features for value in expected)
        yield (
            name,
            format_seconds(seconds),
            f"{seconds / baseline:.2f}x",
            "yes" if is_same else "NO",
        )


if __name__ == "__main__":
    with run_prefect_server():
        title = f"{SEGMENT_COUNT} segments of {ROW_COUNT:,} × {COLUMN_COUNT}"
        print_table(title, ["How", "Time", "Ratio", "Same features"], measure_segments())
        APILogWorker.drain_all()  # otherwise it retries for a minute at exit

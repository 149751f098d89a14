"""Scale, cores and start-up, on all cores. Each case runs in its own process."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

lazy import lightgbm

import fsengine
from common import (
    BIN,
    Rows,
    collect_rows,
    format_seconds,
    measure_memory,
    measure_time,
    print_table,
    run_in_subprocess,
    scale_count,
    select_cases,
)
from fsengine.demo import churn
from shapes import make_numeric_frame, make_text_frame

select = partial(fsengine.select, target="target", progress=False)


def benchmark_tall() -> Rows:
    select(make_numeric_frame(scale_count(50_000, 2000), 20))  # warm-up
    frame = make_numeric_frame(scale_count(1_000_000), 100, causes=10, seed=1)
    shape, size = f"{len(frame):,} × 100", frame.memory_usage().sum()
    elapsed, added, selection = measure_memory(partial(select, frame))
    is_exact = "yes" if set(selection.features) == set(frame.columns[:10]) else "NO"
    yield f"The default on {shape}", f"{format_seconds(elapsed)}; exactly the 10 causes: {is_exact}"
    fit, _ = measure_time(
        lambda: lightgbm.LGBMRegressor(verbose=-1).fit(frame.iloc[:, :-1], frame.target)
    )
    yield "… over one 100-tree LightGBM fit", f"{elapsed / fit:.2f}x of {format_seconds(fit)}"
    yield "… memory added, over the table's size", f"{added / size:.2f}x"
    for kind in ("backward", "annealing"):
        fields = {"search": kind, "size": {"max": 5}, "budget": {"evaluations": 2000}}
        search = partial(select, confirm=False, **fields)
        search(frame.iloc[:2000, -20:])
        elapsed, _ = measure_time(partial(search, frame))
        yield f"Search `{kind}` on {shape}, 2,000 evaluations", format_seconds(elapsed)


def benchmark_start_up() -> Rows:
    def time_command(*command: Any, repeats: int = 2, **variables: str) -> float:
        env = os.environ | variables
        run = partial(subprocess.run, command, env=env, check=True, capture_output=True)
        return measure_time(run, repeats)[0]

    with tempfile.TemporaryDirectory() as folder:
        churn(2000, 0).to_csv(file := Path(folder, "churn.csv"), index=False)
        command = BIN / "fsengine", "select", file, "--target", "churned"
        first, later = (time_command(*command, repeats=n, NUMBA_CACHE_DIR=folder) for n in (1, 2))
        name = "The first `fsengine select` after installing over a later one, 2,000 rows"
        yield name, f"{first / later:.1f}x of {format_seconds(later)}"
        make_numeric_frame(500, 10).to_csv(file := Path(folder, "small.csv"), index=False)
        select_seconds = time_command(
            BIN / "fsengine", "select", file, "--target", "target", repeats=3
        )
    yield "`fsengine select` on a CSV of 500 × 10", format_seconds(select_seconds)
    import_seconds = time_command(sys.executable, "-c", "import pandas, pandera.pandas, lightgbm")
    yield "… importing pandas, pandera and LightGBM alone", format_seconds(import_seconds)
    yield "`fsengine --help`", format_seconds(time_command(BIN / "fsengine", "--help"))


def benchmark_rankers() -> Rows:
    frame = make_text_frame(scale_count(50_000, 5000), 40)
    for kind in ("linear", "projection"):
        fsengine.rank(frame.iloc[:300, -5:], "target", kind, 2)
        elapsed, _ = measure_time(partial(fsengine.rank, frame, "target", kind, 20))
        yield f"Ranker `{kind}` on {len(frame):,} × 40 of text", format_seconds(elapsed)


def benchmark_cores() -> Rows:
    frame = make_numeric_frame(5000, scale_count(3000, 50))
    job = partial(fsengine.rank, frame, "target", "pairs")
    one, two = (measure_time(partial(job, runner={"workers": n}), 2)[0] for n in (1, 2))
    yield f"Two cores over one: `pairs` on 5,000 × {frame.shape[1] - 1:,}", f"{one / two:.2f}x"


if __name__ == "__main__":
    cases = select_cases(
        {
            "tall": benchmark_tall,
            "start_up": benchmark_start_up,
            "rankers": benchmark_rankers,
            "cores": benchmark_cores,
        }
    )
    rows = (row for case in cases.values() for row in run_in_subprocess(collect_rows, case))
    print_table("Wall time on all cores", ["What", "Measured"], rows)

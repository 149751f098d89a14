"""Time fsengine against other libraries on the same work, on one core. RSCRIPT locates R."""

import os
import subprocess
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LinearRegression
lazy import mdfs

import fsengine
from common import (
    ROOT,
    Rows,
    collect_rows,
    format_seconds,
    map_in_processes,
    measure_time,
    print_table,
    scale_count,
    select_cases,
)
from fsengine.demo import surface
from fsengine.fitness import FITNESSES
from fsengine.preprocessing.discretize import BinnedColumns, discretize, discretize_target
from fsengine.preprocessing.ingest import ingest
from fsengine.rankers import joint
from fsengine.spec import Spec


def format_comparison(
    workload: str, peer: str, peer_seconds: float, own_seconds: float, is_same: bool
) -> Rows:
    times = format_seconds(peer_seconds), format_seconds(own_seconds)
    yield workload, peer, *times, f"{peer_seconds / own_seconds:,.1f}x", "yes" if is_same else "NO"


def run_rscript(script: str, *arguments: object) -> list[str]:
    command = [
        os.environ.get("RSCRIPT", "Rscript"),
        ROOT / "benchmarks" / script,
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def make_frame(values: np.ndarray, target: np.ndarray) -> pd.DataFrame:
    frame = pd.DataFrame(values, columns=[f"c{j:04}" for j in range(values.shape[1])])
    return frame.assign(target=target)


def compare_information() -> Rows:
    frame = surface(17_973, noise=1)
    spec = Spec.parse(
        {"target": "z", "fitness": {"kind": "information", "redundancy": "published"}}
    )
    table = ingest(frame, spec).table
    fitness = FITNESSES[spec.effective_fitness.kind](table, spec.effective_fitness, spec)
    own_seconds, scores = measure_time(lambda: fitness([(0, 1, 2)] * 1000), 5)
    codes = np.vstack([discretize(table, spec.bins).codes, discretize_target(table, spec.bins)[0]])
    with tempfile.TemporaryDirectory() as directory:
        pd.DataFrame(codes.T).to_csv(file := Path(directory, "codes.csv"), index=False)
        peer_seconds, value = map(float, run_rscript("information.R", file))
    workload = "One three-column fitness, 17,973 rows"
    return format_comparison(
        workload, "R, infotheo", peer_seconds, own_seconds / 1000, abs(value - scores[0]) < 0.002
    )


def _compare_forward(
    frame: pd.DataFrame, size: int, fitness: str, model: object, repeats: int
) -> Rows:
    select = partial(
        fsengine.select, target="target", search="forward", fitness=fitness, confirm=False
    )
    select(frame.iloc[:200, -3:])  # warm up
    own_seconds, selection = measure_time(lambda: select(frame, size=size), repeats)
    peer = SequentialFeatureSelector(model, n_features_to_select=size, cv=5)
    features = frame.drop(columns="target")
    peer_seconds, _ = measure_time(
        lambda: peer.fit(features.to_numpy(), frame["target"].to_numpy())
    )
    is_same = set(features.columns[peer.get_support()]) == set(selection.features)
    workload = f"Forward `{fitness}`, {size} of {len(frame):,} × {features.shape[1]}"
    return format_comparison(
        workload, "SequentialFeatureSelector", peer_seconds, own_seconds, is_same
    )


def compare_forward_r2() -> Rows:
    rng, row_count = np.random.default_rng(0), scale_count(20_000, 500)
    x = rng.normal(size=(row_count, 100))
    y = x[:, ::10] @ np.linspace(0.3, 1, 10) + rng.normal(size=row_count)
    return _compare_forward(make_frame(x, y), 10, "r2", LinearRegression(), 5)


def compare_forward_lightgbm() -> Rows:
    rng, row_count = np.random.default_rng(0), scale_count(5000, 200)
    x = rng.random((row_count, 30))
    y = 10 * np.sin(np.pi * x[:, 3] * x[:, 7]) + 20 * (x[:, 1] - 0.5) ** 2 + 10 * x[:, 9]
    y += 5 * x[:, 25]
    frame = make_frame(x, y + rng.normal(size=row_count))
    return _compare_forward(frame, 5, "lightgbm", LGBMRegressor(n_jobs=1, verbose=-1), 1)


def compare_pairs() -> Rows:
    rng, column_count = np.random.default_rng(0), scale_count(2000, 100)
    x = rng.normal(size=(2000, column_count))
    y = ((x[:, 17] * x[:, -9] > 0) ^ (rng.random(2000) < 0.2)).astype(np.intc)
    frame = make_frame(x, y)
    own_seconds, ranking = measure_time(
        lambda: fsengine.rank(frame, "target", "pairs", top=2, bins=2), 3
    )
    x = np.asfortranarray(x)
    peer_seconds, result = measure_time(
        lambda: mdfs.compute_max_ig(x, y, dimensions=2, divisions=1, range_=0, seed=0)
    )
    is_same = set(frame.columns[np.argsort(result.max_igs)[-2:]]) == set(ranking["feature"])
    return format_comparison(
        f"`pairs`, 2,000 × {column_count:,}, 2 bins", "MDFS", peer_seconds, own_seconds, is_same
    )


def compare_filters() -> Rows:
    rng, row_count, column_count = np.random.default_rng(0), scale_count(50_000, 2000), 200
    codes = rng.integers(0, 5, (column_count + 1, row_count), np.uint8)
    codes[-1] = np.clip((codes[:column_count:20].sum(axis=0) + codes[-1] - 12) // 4, 0, 4)
    binned = BinnedColumns(
        codes[:-1],
        np.full(column_count, 5),
        np.full(column_count, -1),
        np.zeros(column_count, bool),
    )
    with tempfile.TemporaryDirectory() as directory:
        codes.tofile(file := Path(directory, "codes"))
        for kind in ("mrmr", "jmi", "cmim"):
            rank = getattr(joint, f"compute_{kind}")
            own_seconds, ranking = measure_time(
                partial(rank, binned, codes[-1].astype(np.uint16), 5, 20), 4
            )
            peer_seconds, *order = run_rscript("praznik.R", file, row_count, kind.upper())
            is_same = list(map(int, order)) == ranking.order.tolist()
            workload = f"`{kind}`, 20 of {row_count:,} × {column_count}, from codes"
            yield from format_comparison(
                workload, "praznik", float(peer_seconds), own_seconds, is_same
            )


if __name__ == "__main__":
    cases = {
        "information": compare_information,
        "forward_r2": compare_forward_r2,
        "forward_lightgbm": compare_forward_lightgbm,
        "pairs": compare_pairs,
        "filters": compare_filters,
    }
    results = map_in_processes(collect_rows, select_cases(cases).values(), workers=1)
    header = ["Work", "Peer", "Its time", "Ours", "Ratio", "Same answer"]
    print_table("The same work on one core", header, chain.from_iterable(results))

"""Compare the default with other selectors: `python benchmarks/quality.py [real] [planted]`.

All methods get the same rows and columns, and one core.
"""

import sys
import traceback
import warnings
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd

import planted
import real
from baselines import FSENGINE, METHODS, SelectorResult
from common import Rows, map_in_processes, measure_cpu_time, print_table, scale_count, select_cases

SPLIT_COUNT, SEED_COUNT = scale_count(2), scale_count(4)
SIZES = (5, 10, 20)
MIN_SKILL_DEFICIT = 0.01  # in skill; smaller differences are not listed as losses
type Record = dict[str, Any]


@cache
def warm_up_selector() -> None:
    """Exclude imports and JIT compilation from the timings."""
    warnings.simplefilter("ignore")
    for problem in (planted.make_xor, planted.make_mixed_interaction):
        inputs, target, causes = planted.generate_problem(problem, 99)
        METHODS[FSENGINE](inputs[list({*causes, *inputs.columns[:10]})], target, 0)


def run_selector(method: str, *arguments: Any) -> tuple[float, SelectorResult | None]:
    """Return the CPU seconds and the result, which is None if `method` is missing or fails."""
    warm_up_selector()
    try:
        with redirect_stdout(sys.stderr):
            return measure_cpu_time(partial(METHODS[method], *arguments))
    except Exception:
        traceback.print_exc()
        return 0.0, None


def compute_jaccard(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second) if first | second else 1.0


def compute_stability(method: str, inputs: pd.DataFrame, target: pd.Series) -> float:
    subsets = []
    for seed in (1, 2):
        rows = inputs.sample(frac=0.9, random_state=seed).index
        _, result = run_selector(method, inputs.loc[rows], target.loc[rows], 0)
        if result is None:
            return np.nan
        subsets.append(set(result.features))
    return compute_jaccard(*subsets)


def compare_selectors(job: tuple[int, str]) -> list[Record]:
    seed, name = job
    parts = inputs, _, target, _ = real.split_table(name, seed)
    originals = [c for c in inputs if not c.startswith((real.SHUFFLED, *real.DERIVED))]
    score_subset = cache(partial(real.compute_skill, parts))
    base_record = {
        "table": name, "shape": f"{len(inputs):,} × {inputs.shape[1]}",
        "all": score_subset(frozenset(originals)),
        "all_linear": score_subset(frozenset(originals), True),
    }  # fmt: skip
    records, size = [], 0
    for method in METHODS:
        record = base_record | {"method": method}
        if seed == 0 and method in (FSENGINE, "elimination"):
            record["stability"] = compute_stability(method, inputs, target)
        record["cpu"], result = run_selector(method, inputs, target, size)
        if result is None and method == FSENGINE:
            print(f"\nfsengine failed on split {seed} of {name}, which is left out.", flush=True)
            return []
        if result is None:
            continue
        features = frozenset(result.features)
        size = len(features) if method == FSENGINE else size
        record |= {
            "skill": score_subset(features), "linear": score_subset(features, True),
            "length": len(features),
            "shuffled": sum(c.startswith(real.SHUFFLED) for c in features),
            "derived": sum(c.startswith(real.DERIVED) for c in features),
        }  # fmt: skip
        records.append(record | {f"at{k}": score_subset(frozenset(result.at(k))) for k in SIZES})
    return records


def summarize_methods(means: pd.DataFrame) -> Rows:
    """Skills are summed over the tables before dividing, so that a weak table cannot dominate."""
    for method, group in means.groupby("method", sort=False):
        total = group.sum(numeric_only=True)
        retained = [total.skill / total["all"], total.linear / total.all_linear]
        decoys = group[["shuffled", "derived"]].div(group.length, axis=0).fillna(0).mean()
        yield (
            method, *(f"{fraction:.3f}" for fraction in retained), f"{group.length.median():.1f}",
            *(f"{fraction:.1%}" for fraction in decoys),
            *(f"{total[f'at{k}'] / total['all']:.3f}" for k in SIZES), f"{total.cpu:.1f}",
        )  # fmt: skip


def summarize_tables(means: pd.DataFrame) -> Rows:
    for name, group in means.groupby("table", sort=False):
        cells = {row.method: f"{row.skill:.3f} ({row.length:.0f})" for row in group.itertuples()}
        first = group.iloc[0]
        yield name, first["shape"], f"{first['all']:.3f}", *(cells.get(m, "–") for m in METHODS)


def format_rfe_comparison(by_method: pd.DataFrame) -> tuple[str, str]:
    pair = by_method.loc[[FSENGINE, "elimination"]]
    return "{:.1f} / {:.1f}".format(*pair.cpu), "{:.2f} / {:.2f}".format(*pair.stability)


def summarize_deficits(means: pd.DataFrame) -> Rows:
    for name, group in means.groupby("table", sort=False):
        group, cells = group.set_index("method"), []
        for measure in ("skill", *(f"at{k}" for k in SIZES)):
            advantage = group[measure] - group.loc[FSENGINE, measure]
            cells.append(
                f"{advantage.idxmax()} +{advantage.max():.3f}"
                if advantage.max() > MIN_SKILL_DEFICIT
                else ""
            )
        yield name, *cells, *format_rfe_comparison(group)
    overall = means.groupby("method")[["cpu", "stability"]].mean()
    yield "Mean", "", *("" for _ in SIZES), *format_rfe_comparison(overall)


def benchmark_real_tables() -> None:
    records = chain.from_iterable(
        map_in_processes(compare_selectors, product(range(SPLIT_COUNT), real.TABLES))
    )
    keys = ["table", "shape", "method"]
    means = pd.DataFrame(records).groupby(keys, sort=False, as_index=False).mean()
    header = [
        "Method", "Skill kept", "By a linear judge", "Median list", "Shuffled decoys",
        "Derived decoys", *(f"Best {k}" for k in SIZES), "CPU seconds",
    ]  # fmt: skip
    count = means.table.nunique()
    ran_on_all_tables = means.groupby("method").table.transform("size") == count
    print_table(
        f"All {count} tables, {SPLIT_COUNT} splits each",
        header,
        summarize_methods(means[ran_on_all_tables]),
    )
    common = means[means.groupby("table").method.transform("size") == means.method.nunique()]
    print_table(
        f"The {common.table.nunique()} tables that every rival takes",
        header,
        summarize_methods(common),
    )
    header = ["Table", "Training rows × columns", "All originals", *METHODS]
    print_table("Skill, and the length of the list", header, summarize_tables(means))
    header = [
        "Table", "Ahead with its own list", *(f"Ahead at {k}" for k in SIZES),
        "CPU seconds, ours / elimination", "Stability, ours / elimination",
    ]  # fmt: skip
    print_table("Where fsengine loses", header, summarize_deficits(means))


def measure_recovery(job: tuple[Any, int, str]) -> Record:
    problem, seed, method = job
    inputs, target, causes = planted.generate_problem(problem, seed)
    cpu_seconds, result = run_selector(method, inputs, target, len(causes))
    name = problem.__name__.removeprefix("make_").replace("_", " ")
    record = {"problem": name, "seed": seed, "method": method}
    if result is None:
        return record
    features = set(result.features)
    f1 = 2 * len(features & causes) / (len(features) + len(causes)) if features | causes else 1
    return record | {
        "shape": "{:,} × {:,}".format(*inputs.shape), "cpu": cpu_seconds,
        "f1": f1,
        "extra": len(features - causes), "missed": len(causes - features),
    }  # fmt: skip


def benchmark_planted_problems() -> None:
    problems = planted.COMPARED_PROBLEMS[: scale_count(len(planted.COMPARED_PROBLEMS), 2)]
    result = pd.DataFrame(map_in_processes(measure_recovery, product(problems, [0], METHODS)))
    scores = result.pivot(index="problem", columns="method", values="f1")
    scores = scores.loc[result.problem.unique(), list(METHODS)]
    scores.loc["Mean"] = scores.mean()
    scores.loc["Mean CPU seconds"] = result.groupby("method").cpu.mean()
    cells = scores.map(lambda value: "–" if np.isnan(value) else f"{value:.2f}")
    print_table("F1 on one draw of each problem", ["Problem", *METHODS], cells.itertuples())

    jobs = product(
        planted.COMPARED_PROBLEMS + planted.OTHER_PROBLEMS, range(SEED_COUNT), [FSENGINE]
    )
    result = pd.DataFrame(map_in_processes(measure_recovery, jobs))
    if failures := result.f1.isna().sum():
        print(f"\nfsengine failed on {failures} draws, which are left out.")
    groups = result.groupby(["problem", "shape"], sort=False)
    means = groups[["f1", "extra", "missed", "cpu"]].mean()
    means.loc[("Mean", ""), :] = means.mean()
    cells = means.map("{:.2f}".format).assign(f1=means.f1.map("{:.3f}".format)).reset_index()
    header = ["Problem", "Rows × columns", "F1", "Extra", "Missed", "CPU seconds"]
    print_table(f"fsengine on {SEED_COUNT} draws of each", header, cells.itertuples(index=False))


if __name__ == "__main__":
    benchmarks = {"real": benchmark_real_tables, "planted": benchmark_planted_problems}
    for benchmark in select_cases(benchmarks).values():
        benchmark()

"""Family-wise error and false discovery rates, under the global null and with true causes."""

import os
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import fsengine
from common import map_in_processes, print_table, select_cases

RUNS = int(os.environ.get("RUNS", "200"))
type Case = tuple[Callable[[np.random.Generator], pd.DataFrame], dict[str, Any]]


def make_frame(values: Any, target: Any, **extra_columns: Any) -> pd.DataFrame:
    return pd.DataFrame(values).add_prefix("c").assign(target=target, **extra_columns)


def make_normal_null(rng):
    return make_frame(rng.normal(size=(300, 12)), rng.normal(size=300))


def make_small_null(rng):
    return make_frame(rng.normal(size=(150, 8)), rng.normal(size=150))


def make_rare_class_null(rng):
    return make_frame(rng.lognormal(size=(1500, 8)), rng.random(1500) < 0.02)


def make_multiclass_null(rng):
    return make_frame(
        rng.integers(0, 3, (500, 7)), rng.choice(5, 500, p=[0.6, 0.25, 0.1, 0.03, 0.02])
    )


def make_heavy_tailed_null(rng):
    return make_frame(rng.standard_cauchy((300, 8)), rng.pareto(1, 300) * (rng.random(300) < 0.3))


def make_missing_value_null(rng):
    values = rng.normal(size=(500, 8))
    values[rng.random(values.shape) < np.linspace(0.01, 0.98, 8)] = np.nan
    return make_frame(values, rng.random(500) < 0.1)


def make_categorical_null(rng):
    values = {j: [f"v{v}" for v in rng.zipf(1.3, 600) % (5 + 40 * j)] for j in range(5)}
    return make_frame(values, rng.random(600) < 0.1)


def make_wide_null(rng):
    return make_frame(rng.normal(size=(60, 400)), rng.random(60) < 0.5)


def make_duplicated_null(rng):
    return pd.concat([make_small_null(rng)] * 4)


def make_grouped_null(rng):
    group = np.repeat(np.arange(40), rng.integers(2, 12, 40))
    values = rng.normal(size=(40, 6))[group] + rng.normal(size=(len(group), 6)) * np.linspace(
        0, 2, 6
    )
    return make_frame(values, (rng.random(40) < 0.4)[group], group=group)


def make_random_walk_null(rng):
    values = np.c_[rng.normal(size=(300, 4)).cumsum(axis=0), rng.normal(size=(300, 2))]
    return make_frame(values, rng.normal(size=300).cumsum(), time=np.arange(300))


def make_correlated_null(rng):
    """Return noise columns with a pairwise correlation of 0.8."""
    values = rng.normal(size=(300, 12)) + 2 * rng.normal(size=(300, 1))
    return make_frame(values, rng.normal(size=300))


def add_causes(make_null: Any, effects: list[float]) -> Any:
    def make_frame_with_causes(rng):
        noise = make_null(rng)
        causes = pd.DataFrame(rng.normal(size=(len(noise), len(effects)))).add_prefix("cause")
        return noise.join(causes).assign(target=noise.target + causes.to_numpy() @ effects)

    return make_frame_with_causes


def make_redundant_signal(rng):
    """Return 40 mostly redundant true columns, which relax the Benjamini-Hochberg threshold."""
    latent = rng.normal(size=(200, 2))
    proxies = pd.DataFrame(np.tile(latent, 20) + 0.3 * rng.normal(size=(200, 40)))
    target = latent.sum(axis=1) + rng.normal(size=200)
    return make_frame(rng.normal(size=(200, 40)), target).join(proxies.add_prefix("cause"))


NULL_CASES: dict[str, Case] = {
    "plain": (make_normal_null, {}),
    "correlated": (make_correlated_null, {}),
    "rare": (make_rare_class_null, {}),
    "classes": (make_multiclass_null, {}),
    "heavy": (make_heavy_tailed_null, {}),
    "gaps": (make_missing_value_null, {}),
    "text": (make_categorical_null, {}),
    "wide": (make_wide_null, {}),
    "repeated": (make_duplicated_null, {}),
    "grouped": (make_grouped_null, {"columns": {"group": "group"}}),
    "walks": (make_random_walk_null, {"columns": {"time": "time"}}),
    "annealing on information": (make_small_null, {"search": "annealing"}),
    "floating on r2": (make_small_null, {"search": "floating", "fitness": "r2"}),
}
SIGNAL_CASES: dict[str, Case] = {
    "one cause": (add_causes(make_normal_null, [1.0]), {}),
    "five weak causes": (add_causes(make_normal_null, [0.2] * 5), {}),
    "two causes, correlated noise": (add_causes(make_correlated_null, [1.0, 0.3]), {}),
    "many proxies": (make_redundant_signal, {}),
}


def run_replicate(job: tuple[str, int]) -> tuple[bool, bool, float, list[float]]:
    """Return whether any column is selected, whether any noise column is proven, the false
    discovery proportion, and the noise columns' p-values."""
    name, seed = job
    make_data, fields = (NULL_CASES | SIGNAL_CASES)[name]
    frame = make_data(np.random.default_rng(seed))
    selection = fsengine.select(frame, "target", seed=seed, runner={"workers": 1}, **fields)
    noise = selection.columns[selection.columns.column.str.fullmatch(r"c\d+")]
    proportion = noise.column.isin(selection.features).sum() / max(len(selection.features), 1)
    return (
        bool(selection.features),
        bool(noise.proven.any()),
        proportion,
        noise.p_value.dropna().tolist(),
    )


def generate_rows():
    names = select_cases(SIGNAL_CASES | NULL_CASES)
    results = map_in_processes(
        run_replicate, [(name, seed) for name in names for seed in range(RUNS)]
    )
    for name in names:
        selected, proven, proportions, p_values = zip(*islice(results, RUNS), strict=True)
        pooled = np.concatenate(p_values)
        selection_rate = f"{np.mean(selected):.1%}" if name in NULL_CASES else ""
        yield (
            name, selection_rate, f"{np.mean(proven):.1%}",
            f"{np.mean(proportions):.1%}", f"{np.mean(pooled < 0.05):.1%}",
            f"{stats.kstest(pooled, 'uniform').statistic:.2f}",
        )  # fmt: skip
    next(results, None)  # exhausts the generator, which shuts the pool down


if __name__ == "__main__":
    header = ["Table", "Anything selected", "Any noise proven", "Share of noise in the list"]
    header += ["Noise with p < 0.05", "Its distance from uniform (KS)"]
    print_table(f"Error rates, {RUNS} runs each", header, generate_rows())

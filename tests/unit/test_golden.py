"""The answers on generated tables change only together with the checkpoints' `REVISION`.

After raising `REVISION`, run `python tests/unit/test_golden.py` to record the new answers.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import fsengine
from fsengine.demo import churn, surface
from fsengine.publishing.outputs import REVISION

GOLDEN_FILE = Path(__file__).resolve().parent.parent / "stored/golden.json"
SCORE_TOLERANCE = 1e-4  # single-precision sums differ between BLAS builds
ROW_COUNT = 600


def make_table():
    """Features c0 to c7, a proxy of c0, a category, and a column for each target and role."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 8))).add_prefix("c")
    table["proxy"] = table.c0 + rng.normal(0, 0.5, ROW_COUNT)
    table["category"] = rng.choice(list("abcd"), ROW_COUNT)
    table["c7"] = table.c7.mask(rng.random(ROW_COUNT) < 0.2)
    signal = table.c0 + 0.7 * table.c1 + (table.category == "a")
    group = np.arange(ROW_COUNT) % 40
    exposure = rng.uniform(0.2, 2, ROW_COUNT)
    number = signal + rng.normal(size=ROW_COUNT)
    extra_columns = {
        "number": number,
        "binary": np.where(number > 1, "yes", "no"),
        "multiclass": np.array(list("wxyz"))[np.digitize(number, [-1, 0, 1])],
        "skewed": np.exp(number),
        "count": rng.poisson(exposure * np.exp(0.5 * signal)),
        "duration": rng.exponential(np.exp(-signal)),
        "xor": (table.c2 * table.c3 > 0) ^ (rng.random(ROW_COUNT) < 0.1),
        "noise": rng.normal(size=ROW_COUNT),
        "clustered": number + rng.normal(size=40)[group],
        "serial": number + lfilter([0.4], [1, -0.9], rng.normal(size=ROW_COUNT)),
        "group": group,
        "time": np.arange(ROW_COUNT),
        "exposure": exposure,
        "event": rng.random(ROW_COUNT) < 0.7,
        "weight": rng.uniform(0.5, 2, ROW_COUNT),
        "frequency": rng.integers(1, 4, ROW_COUNT),
        "split": np.where(rng.random(ROW_COUNT) < 0.7, "train", "test"),
    }
    return table, pd.DataFrame(extra_columns)


def make_case(target, *roles, columns=(), **fields):
    features, extra_columns = make_table()
    targets = target if isinstance(target, list) else [target]
    columns = {role: role for role in roles} | dict(columns)
    return features.join(extra_columns[[*targets, *roles]]), target, {"columns": columns} | fields


CASES = {
    "regression": make_case("number"),
    "binary": make_case("binary"),
    "multiclass": make_case("multiclass"),
    "skewed": make_case("skewed"),
    "rate": make_case("count", "exposure"),
    "survival": make_case("duration", "event"),
    "multi-target": make_case(["number", "xor"]),
    "interaction": make_case("xor"),
    "noise": make_case("noise"),
    "group": make_case("clustered", "group"),
    "time": make_case("serial", "time"),
    "weight-and-split": make_case("number", "weight", "split"),
    "frequency": make_case("binary", "frequency"),
    "force-and-together": make_case(
        "number", columns={"force": ["c5"], "together": {"pair": ["c1", "c2"]}, "ignore": ["c6"]}
    ),
    "all-relevant": make_case("number", goal="all-relevant"),
    "size-and-screen": make_case("binary", size=4, screen={"by": "mrmr", "top": 6}),
    "forward-r2": make_case("number", search="forward", fitness="r2"),
    "floating-lightgbm": make_case(
        "binary",
        search="floating",
        fitness={"kind": "lightgbm", "folds": 2, "params": {"n_estimators": 10}},
        size={"max": 2},
    ),
    "ranking-unconfirmed": make_case(
        "number", search={"kind": "ranking", "by": "jmi"}, fitness="bic", confirm=False
    ),
    "annealing": (surface(1500, noise=4), "z", {"search": "annealing"}),
    "export": (churn(1500), "churned", {}),
}


def compute_answer(name):
    table, target, fields = CASES[name]
    selection = fsengine.select(table, target, **fields)
    return {
        "features": selection.features,
        "score": pytest.approx(selection.score, abs=SCORE_TOLERANCE),
        "verdicts": {row["column"]: row["verdict"] for row in selection.verdicts},
    }


def record_answers():
    golden = json.loads(GOLDEN_FILE.read_text())
    answers = {name: compute_answer(name) for name in CASES}
    changed = [
        name for name in CASES if golden["answers"].get(name, answers[name]) != answers[name]
    ]
    if changed and golden["revision"] == REVISION:
        sys.exit(f"Raise REVISION first: the answers changed for {', '.join(changed)}")
    lines = (
        f"{json.dumps(name)}: {json.dumps(answer, default=lambda score: score.expected)}"
        for name, answer in answers.items()
    )
    body = ",\n".join(lines)
    GOLDEN_FILE.write_text(f'{{"revision": {REVISION}, "answers": {{\n{body}\n}}}}\n')


@pytest.mark.parametrize("name", CASES)
def test_answer_matches_the_recorded_revision(name):
    golden = json.loads(GOLDEN_FILE.read_text())
    assert (REVISION, compute_answer(name)) == (golden["revision"], golden["answers"][name])


if __name__ == "__main__":
    record_answers()

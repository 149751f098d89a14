"""The defaults of pandera, LightGBM, numba, PyYAML and Arrow never silently change a result."""

import subprocess
import sys
import time

import lightgbm
import pandera.pandas as pandera
import polars
import pyarrow as pa
import pytest
from pandera.config import config_context

import fsengine
from fsengine import DataError, Spec, SpecError
from fsengine.preprocessing.contract import find_violations
from fsengine.spec.model import merge_sources
from fsengine.spec.source import Source
from helpers import make_planted_frame

FAST_SPEC = {"search": "forward", "fitness": "bic", "confirm": False}


def describe_violations(frame, expect):
    return list(map(str, find_violations(frame, Spec(target="y", expect=expect).expect)))


@pytest.mark.parametrize(
    "config",
    [
        {"validation_enabled": False},
        {"validation_depth": "SCHEMA_ONLY"},
        {"validation_depth": "DATA_ONLY"},
    ],
)
def test_pandera_configuration_disables_no_check(config):
    schema = pandera.DataFrameSchema({"c0": pandera.Column(int, pandera.Check.gt(99))})
    with config_context(**config):
        assert len(describe_violations(make_planted_frame(), schema)) == 2
        with pytest.raises(DataError, match="'c0' fails min: 99"):
            fsengine.select(make_planted_frame(), "y", expect={"c0": {"min": 99}})


def test_unique_ignores_nulls():
    frame = make_planted_frame()[:6].assign(key=["a", None, None, "b", "c", "d"])
    assert describe_violations(frame, {"key": {"unique": True}}) == []
    frame.loc[5, "key"] = "a"
    expected = ["column 'key' fails unique in 2 rows"]
    assert describe_violations(frame, {"key": {"unique": True}}) == expected


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"early_stopping_rounds": 5}, "no validation set"),
        ({"max_bin_by_feature": [9, 9]}, "by index"),
        ({"metric": "auc"}, "beside `params`"),
        ({"raw_score": True}, "whole model"),
        ({"weight": "c0"}, "command line"),
        ({"n_estimators": 5, "num_trees": 9}, "alias of 'n_estimators'"),
        ({"objective": ["l2 config=a"]}, "whitespace"),
    ],
)
def test_lightgbm_parameter_without_effect_is_rejected(params, reason):
    with pytest.raises(SpecError, match=reason):
        Spec.parse({"target": "y", "fitness": {"kind": "lightgbm", "params": params}})


def test_lightgbm_subsample_is_applied():
    def compute_score(**params):
        fitness = {"kind": "lightgbm", "folds": 2, "params": {"n_estimators": 5, **params}}
        return fsengine.score(make_planted_frame(), "c0", "y", fitness=fitness)

    expected = compute_score(subsample=0.5, subsample_freq=1)
    assert compute_score(subsample=0.5) == expected != compute_score()
    estimator = lightgbm.LGBMRegressor(metric="l1", min_data_in_leaf=5)
    Spec.parse({"target": "y", "search": "forward", "fitness": estimator})


def test_kernel_is_recompiled_only_when_its_package_changes(tmp_path):
    """The kernel's own file, which is all that numba checks, stays the same."""
    (tmp_path / "main.py").write_text(
        "from constants import STEP\n"
        "from fsengine.kernels.compiling import kernel\n"
        "@kernel\n"
        "def add_step(x): return x + STEP\n"
        "print(add_step(1), add_step.stats.cache_hits.total())\n"
    )
    outputs = []
    for step in (1, 1, 20):
        (tmp_path / "constants.py").write_text(f"STEP = {step}")
        outputs.append(subprocess.check_output([sys.executable, tmp_path / "main.py"]).split())
    assert outputs == [[b"2", b"0"], [b"2", b"1"], [b"21", b"0"]]


def make_alias_chain(first, template):
    lines = (f"a{k}: &a{k} {template.format(', '.join([f'*a{k - 1}'] * 9))}" for k in range(1, 12))
    return "\n".join([f"a0: &a0 {first}", *lines])


OVERSIZED_SPECS = {
    "aliases as a key": make_alias_chain("[x]", "[{}]") + "\n? *a11\n: 1",
    "merge keys": make_alias_chain("{x: 1}", "{{<<: [{}]}}"),
    "aliases of a long string": f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 1000}]",
    "cycle": "a: &a [*a]",
    "nesting": "a: " + "[" * 100_000,
    "decimal integer": "size: " + "9" * 5000,
    "hexadecimal integer": "target: 0x" + "f" * 5000,
    "list as a key": "? [a]\n: 1",
    "long key": f"? {'x' * 10_000}\n: 1",
    "wrong tag": "seed: !!bool 2",
}


@pytest.mark.parametrize("name", OVERSIZED_SPECS)
def test_oversized_spec_is_rejected_quickly(tmp_path, name):
    (path := tmp_path / "spec.yaml").write_text(f"data: t.csv\n{OVERSIZED_SPECS[name]}\n")
    start = time.process_time()
    with pytest.raises(SpecError) as caught:
        Spec.load(path)
    assert time.process_time() - start < 1
    assert len(str(caught.value)) < 1000


def test_new_location_keeps_the_data_options(tmp_path):
    database = Source(database="sqlite:///a.db", table="t", sample=9)
    assert merge_sources(database, "b.csv") == {"path": "b.csv", "sample": 9}
    expected = {"database": "sqlite:///a.db", "query": "q", "sample": 9}
    assert merge_sources(database, {"query": "q"}) == expected
    assert merge_sources("a.csv", {"sheet": 1}) == {"path": "a.csv", "sheet": 1}
    (path := tmp_path / "spec.yaml").write_text("data: {path: a.csv, header: false}\ntarget: y")
    assert Spec.load(path, data="b.csv").data == Source(path="b.csv", header=False)


ARROW_INPUTS = {
    "batch": pa.RecordBatch.from_pandas,
    "reader": lambda frame: pa.table(frame).to_reader(100),
    "int128": lambda frame: polars.from_pandas(frame).cast({"c0": polars.Int128}),
}


@pytest.mark.parametrize("name", ARROW_INPUTS)
def test_arrow_inputs_match_the_frame(name):
    frame, convert = make_planted_frame(), ARROW_INPUTS[name]
    frame["c0"] = (frame.c0 * 1000).astype(int)
    features = frame.drop(columns="y")
    selector = fsengine.FeatureSelector(**FAST_SPEC).fit(convert(features), frame.y)
    assert (selector.transform(convert(features)) == frame[["c0", "c1"]].to_numpy()).all()
    selection = fsengine.select(convert(features), frame.y.to_numpy(), **FAST_SPEC)
    assert pa.array(selection.apply(convert(features))["c1"].to_numpy()) == pa.array(frame.c1)

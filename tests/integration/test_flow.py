"""The flow and its tasks, on a real Prefect server."""

import asyncio
import json
import runpy
import time
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from prefect import flow, task
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runtime import flow_run

import fsengine
import fsengine_flows.selection
import fsengine_tasks as tasks
from fsengine.demo import churn
from fsengine.io.storage import Directory
from fsengine_flows import SelectionSpec, select_features, selection_flow
from helpers import (
    ROOT,
    assert_same_selection,
    make_planted_frame,
    on_server,
    wait_until,
    write_spec,
)

pytestmark = [on_server, pytest.mark.usefixtures("client", "no_pictures")]


@pytest.fixture
def run_ids(monkeypatch):
    """The ids of this test's flow runs."""
    ids = []

    def record_id(request, run=fsengine_flows.selection.run_selection):
        ids.append(flow_run.id)
        return run(request)

    monkeypatch.setattr(fsengine_flows.selection, "run_selection", record_id)
    return ids


def wait_for_task_runs(client, run_id, last_task="publish"):
    """Return the task runs by task name. The server records them asynchronously."""

    def read_if_final():
        runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
        by_name = defaultdict(list)
        for run in runs:
            by_name[run.name.rsplit("-", 1)[0]].append(run)
        is_final = all(run.state and run.state.is_final() for run in runs)
        return is_final and last_task in by_name and by_name

    return wait_until(read_if_final)


@pytest.mark.parametrize("workers", [1, 2])
def test_cheap_search_matches_select_in_few_named_tasks(client, run_ids, workers):
    frame, fields = make_planted_frame(2000, 40), {"search": {"kind": "annealing", "steps": 3000}}
    selection = select_features(frame, "y", runner={"workers": workers}, seed=workers, **fields)
    assert_same_selection(selection, fsengine.select(frame, "y", seed=workers, **fields))
    runs = wait_for_task_runs(client, run_ids[0])
    assert {"ingest", "discretize", "search-steps", "checkpoint", "publish"} <= set(runs)
    assert sum(map(len, runs.values())) < 60
    artifacts = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": run_ids}))
    assert {artifact.type for artifact in artifacts} == {"progress", "markdown", "table"}


def test_expensive_candidate_gets_its_own_task(client, run_ids):
    def score_slowly(X, y):
        time.sleep(0.6)
        return -X.shape[1]

    select_features(
        make_planted_frame(columns=4), "y", search="forward", fitness=score_slowly, size=1
    )
    assert len(wait_for_task_runs(client, run_ids[0])["score-subsets"]) == 4


def test_subflow_resumes_when_its_parent_retries():
    selections, frame = [], make_planted_frame(20_000, 10).astype("float32")

    @flow(retries=1)
    def run_parent():
        selections.append(select_features(frame, "y", search="forward"))
        assert len(selections) == 2

    rng_state = np.random.get_state()[1].copy()  # noqa: NPY002
    run_parent()
    assert_same_selection(*selections)
    assert [selection.evaluations["computed"] > 0 for selection in selections] == [True, False]
    assert (np.random.get_state()[1] == rng_state).all()  # noqa: NPY002


def test_concurrent_subflows_inside_an_async_flow():
    @flow
    async def run_parent():
        calls = (
            asyncio.to_thread(select_features, make_planted_frame(causes=n), "y") for n in (1, 3)
        )
        return [select_features(make_planted_frame(), "y"), *await asyncio.gather(*calls)]

    assert [len(selection.features) for selection in asyncio.run(run_parent())] == [2, 1, 3]


def test_storage_errors_are_retried_but_data_errors_are_not(client, run_ids, tmp_path, monkeypatch):
    failing_methods = {"write_bytes", "compare_and_swap"}  # of `discretize` and of `publish`

    def fail_once(method):
        def call_method(*arguments):
            if method.__name__ in failing_methods:
                failing_methods.remove(method.__name__)
                raise ConnectionResetError
            return method(*arguments)

        return call_method

    for name in failing_methods:
        monkeypatch.setattr(Directory, name, fail_once(getattr(Directory, name)))
    expected = select_features(make_planted_frame(), "y", output=tmp_path)
    assert not failing_methods
    with pytest.raises(fsengine.DataError):
        select_features(make_planted_frame().assign(y=1), "y", output=tmp_path)
    runs = wait_for_task_runs(client, run_ids[1], last_task="ingest")
    assert {name: [run.run_count for run in runs[name]] for name in runs} == {"ingest": [1]}
    assert_same_selection(fsengine.Selection.load(tmp_path), expected)


def test_block_is_accepted_as_a_spec(tmp_path):
    spec = fsengine.Spec.load(write_spec(tmp_path, make_planted_frame(), size=1))
    SelectionSpec(spec=spec).save("weekly", overwrite=True)
    assert len(selection_flow("fsengine-spec/weekly").features) == 1
    assert len(select_features(SelectionSpec.load("weekly"), size=3).features) == 3


def test_tasks_run_in_a_user_flow():
    @flow
    def run_tasks():
        run = tasks.discretize(
            tasks.ingest(task(make_planted_frame)(), target="y", search="forward")
        )
        scores = tasks.score(run, [["c0"], ["c5"]])
        tasks.search(run)
        tasks.publish(run, selection := tasks.confirm(run))
        return scores, selection

    scores, selection = run_tasks()
    assert scores[0] == fsengine.score(make_planted_frame(), "c0", "y") > scores[1]
    assert_same_selection(selection, fsengine.select(make_planted_frame(), "y", search="forward"))


@pytest.mark.parametrize("search", ["auto", "forward"])
def test_confirm_runs_the_search_if_necessary(search):
    @flow
    def run_tasks():
        return tasks.confirm(
            tasks.discretize(tasks.ingest(make_planted_frame(), target="y", search=search))
        )

    assert_same_selection(
        selection := run_tasks(), fsengine.select(make_planted_frame(), "y", search=search)
    )
    assert sorted(selection.features) == ["c0", "c1"]


def test_every_interface_gives_the_same_selection_on_mixed_types(tmp_path, cli):
    frame = make_planted_frame(1200, 7, causes=3).rename(columns={"c0": 'größe, "[cm]"'})
    frame["c1"] = pd.qcut(frame.c1, 4, labels=list("abcd"))
    frame["c2"] = pd.Timestamp("2020", tz="Europe/Oslo") + pd.to_timedelta(frame.c2 * 90, "D")
    frame["c3"] = frame.c3.mask(frame.y + frame.c4 > 2)
    frame = frame.assign(same=7, key=[f"k{n}x" for n in range(1200)], who=np.arange(1200) // 2)
    fields = {"columns": {"group": "who", "ignore": ["c6"]}}
    expected = fsengine.select(frame, "y", **fields)
    assert {'größe, "[cm]"', "c1", "c2", "c3"} <= set(expected.features)
    stdout = cli("select", "--spec", write_spec(tmp_path, frame, **fields), "--json")[0]
    for actual in (
        select_features(frame, "y", **fields),
        fsengine.Selection.from_json(stdout),
        fsengine.FeatureSelector(**fields).fit(frame.drop(columns="y"), frame.y).selection_,
    ):
        assert_same_selection(actual, expected)
        pd.testing.assert_frame_equal(actual.columns, expected.columns)


def test_spec_above_the_parameter_limit_still_runs(client, run_ids):
    expect = {"c0": {"values": ["level 0", "level 1", "long" * 150_000]}}
    frame = make_planted_frame().assign(c0=lambda f: np.where(f.c0 > 0, "level 0", "level 1"))
    assert "c0" in select_features(frame, "y", expect=expect).features
    assert "too large" in client.read_flow_run(run_ids[0]).parameters["spec"]


def test_example_etl_writes_the_features_and_the_model(tmp_path):
    churn(3000).to_parquet(source := tmp_path / "churn.parquet")
    etl = runpy.run_path(ROOT / "deployments/etl.py")["train_on_selected"]
    selection = etl(str(source), "churned", str(tmp_path))
    assert list(pd.read_parquet(tmp_path / "features.parquet")) == [*selection.features, "churned"]
    assert "plan" in (tmp_path / "model.txt").read_text()


def test_compare_scores_each_spec_on_held_out_rows(tmp_path, cli):
    specs = [
        write_spec(tmp_path, make_planted_frame(2000), name, size=n)
        for name, n in (("a", 1), ("b", 2))
    ]
    one, two, all_columns = json.loads(cli("compare", *specs, "--json")[0])
    assert [one["spec"], len(one["features"]), len(two["features"])] == ["a", 1, 2]
    assert (
        one["held_out"] + 0.2 < two["held_out"] == pytest.approx(all_columns["held_out"], abs=0.05)
    )


def test_run_selects_x_and_y_on_the_bunny(bunny, tmp_path, cli):
    spec = write_spec(tmp_path, bunny.drop(columns="split"), target="z", search="annealing")
    assert sorted(json.loads(cli("run", spec, "--json")[0])["features"]) == ["x", "y"]

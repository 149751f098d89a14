"""Process pools, Dask clusters and object storage give the same selection as a local run."""

import json
import os
import re
from dataclasses import replace

import pytest
from prefect.blocks.system import Secret
from sklearn.model_selection import TimeSeriesSplit
from sklearn.tree import DecisionTreeRegressor
lazy import s3fs

import fsengine
from fsengine.io.storage import Directory
from fsengine.publishing.outputs import OutputStore
from fsengine.publishing.publishing import publish_selection
from fsengine_flows import select_features
from fsengine_tasks.evaluator import TaskEvaluator
from helpers import (
    assert_same_selection,
    find_free_port,
    is_port_open,
    make_planted_frame,
    make_segmented_frame,
    on_server,
    run_command,
    run_service,
    wait_until,
    write_spec,
)

pytestmark = [on_server, pytest.mark.usefixtures("client", "no_pictures")]
LIGHTGBM = {"kind": "lightgbm", "folds": 2, "params": {"n_estimators": 30}}
FIELDS = {"search": "forward", "fitness": LIGHTGBM, "size": 2}
FRAME = make_planted_frame(1000, 6)


@pytest.fixture(scope="module")
def expected():
    return fsengine.select(FRAME, "y", **FIELDS)


@pytest.fixture(autouse=True)
def low_dispatch_threshold(monkeypatch):
    """By default, a table this small is scored in the flow's own process."""
    monkeypatch.setattr(TaskEvaluator, "min_dispatch_seconds", 0.005)


def test_own_estimator_and_splitter_run_on_a_remote_cluster(tmp_path, dask_cluster):
    frame = FRAME.iloc[:, ::-1]  # the constraints refer to this order, not the sorted one
    signs = [int(name == "c0") for name in frame.columns.drop("y")]
    model = DecisionTreeRegressor(max_depth=4, monotonic_cst=signs)
    fields = {"estimator": model, "scoring": "neg_mean_absolute_error", "cv": TimeSeriesSplit(2)}
    runner = {"kind": "dask", "address": dask_cluster[0]}
    selection = select_features(frame, "y", runner=runner, output=tmp_path, **fields)
    assert_same_selection(selection, fsengine.select(frame, "y", **fields))


def test_segments_run_on_a_remote_cluster(tmp_path, dask_cluster):
    frame = make_segmented_frame({"a": 300, "b": 300, "tiny": 3})
    runner = {"kind": "dask", "address": dask_cluster[0]}
    segments = select_features(frame, "y", by="region", runner=runner, output=tmp_path)
    assert [selection.features for selection in segments.values()] == [["c0"], ["c1"]]
    assert isinstance(segments.errors["tiny"], fsengine.DataError)


def test_remote_cluster_tolerates_a_killed_worker(expected, tmp_path, dask_cluster):
    address, workers = dask_cluster
    selection = select_features(
        FRAME, "y", runner={"kind": "dask", "address": address, "workers": 2},
        progress=lambda progress: progress.evaluations > 4 and workers[0].kill(),
        output=tmp_path, **FIELDS,
    )  # fmt: skip
    assert workers[0].wait(5) == -9
    assert_same_selection(selection, expected)
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_worker_processes_match_the_local_selection(expected, tmp_path, kind):
    runner = {"kind": kind, "workers": 1}
    selection = select_features(FRAME, "y", runner=runner, output=tmp_path, **FIELDS)
    assert_same_selection(selection, expected)
    assert select_features(FRAME, "y", output=tmp_path, **FIELDS).evaluations["computed"] == 0


def test_script_without_a_main_guard_gets_an_explanation(tmp_path):
    write_spec(tmp_path, make_planted_frame(), runner={"kind": "processes", "workers": 1}, **FIELDS)
    script = tmp_path / "script.py"
    script.write_text("import fsengine_flows\nfsengine_flows.select_features(spec='spec.yaml')")
    stderr = run_command(script, program="python", cwd=tmp_path, status=1)[1]
    assert re.search("SpecError: .*__main__", stderr.splitlines()[-1]), stderr
    assert stderr.count("Beginning flow run") == 1


def test_remote_cluster_requires_an_output(closed_address):
    runner = {"kind": "dask", "address": f"tcp://{closed_address}"}
    with pytest.raises(fsengine.SpecError, match="workers share"):
        select_features(make_planted_frame(), "y", runner=runner)


def test_data_checkpoints_and_results_on_s3(tmp_path):
    secret, url = os.urandom(8).hex(), f"http://127.0.0.1:{(port := find_free_port())}"
    options = {"key": "test", "secret": secret, "endpoint_url": url}
    Secret(value=options).save("lake", overwrite=True)
    with run_service("moto_server", "-H", "127.0.0.1", "-p", port):
        wait_until(lambda: is_port_open(port))
        s3fs.S3FileSystem(**options).mkdir("lake")
        Directory("s3://lake", options).write_bytes("t.parquet", make_planted_frame().to_parquet())
        fields = {"output": "s3://lake/runs", "credentials": "lake"}
        first, second = (select_features("s3://lake/t.parquet", "y", **fields) for _ in range(2))
        directory = Directory("s3://lake/runs", options)
        stored = directory.read_bytes("selection.json").decode()

        # Of two writers that read the same revision, only the first succeeds.
        assert [directory.compare_and_swap("file", None, data) for data in (b"1", b"2")] == [
            True,
            False,
        ]
        revision = directory.read_revision("file")[1]
        assert [directory.compare_and_swap("file", revision, data) for data in (b"3", b"4")] == [
            True,
            False,
        ]
        assert directory.read_bytes("file") == b"3"
        stale = replace(first, features=[], verdicts=[], values=None)
        assert (
            "not published"
            in publish_selection(OutputStore(directory), stale, private=False).warnings[-1]
        )
        assert directory.read_bytes("selection.json").decode() == stored
    assert_same_selection(first, fsengine.select(make_planted_frame(), "y"))
    assert second.evaluations["computed"] == 0
    assert json.loads(stored)["features"] == first.features
    assert secret not in stored

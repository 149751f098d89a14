"""Partition scans as tasks: resumption after a kill, retries, and a remote Dask cluster."""

import os
import signal

import numpy as np
import pytest

import fsengine
from fsengine.io.sources.columnar import Fragment
from fsengine.pipeline.run import prepare_dataset
from fsengine_flows import select_features
from fsengine_tasks import ingest
from helpers import make_planted_frame, on_server, run_service, wait_until

pytestmark = [on_server, pytest.mark.usefixtures("client", "no_pictures")]

BLOCKING_SCRIPT = """
import time
from fsengine.io.sources.columnar import Fragment
from fsengine_flows import select_features

def block_on_fifth_file(self, request, iter_batches=Fragment.iter_batches):
    if request.only is None and self.name.endswith("4.parquet"):
        open("blocked", "w").close()
        time.sleep(600)
    return iter_batches(self, request)

Fragment.iter_batches = block_on_fifth_file
select_features({"path": "lake", "sample": 600}, "y", output="out", runner={"workers": 1})
"""


@pytest.fixture
def source(tmp_path):
    frame = make_planted_frame(6000, 3)
    frame["y"] = frame.y > 3
    (tmp_path / "lake").mkdir()
    for index in range(6):
        frame[index::6].to_parquet(tmp_path / f"lake/{index}.parquet", index=False)
    return {"path": str(tmp_path / "lake"), "sample": 600}


def spy_on_reads(monkeypatch, on_read):
    def notify_and_read(self, request, iter_batches=Fragment.iter_batches):
        on_read(os.path.basename(self.name))
        return iter_batches(self, request)

    monkeypatch.setattr(Fragment, "iter_batches", notify_and_read)


def test_killed_run_reads_only_the_remaining_partitions(source, tmp_path, monkeypatch):
    with run_service("python", "-c", BLOCKING_SCRIPT, cwd=tmp_path) as process:
        wait_until(lambda: (tmp_path / "blocked").exists() or process.poll())
        process.send_signal(signal.SIGKILL)
    assert list(tmp_path.glob("out/checkpoints/partitions/*/*.npz"))
    expected = fsengine.select(source, "y")
    spy_on_reads(monkeypatch, (files_read := []).append)
    actual = select_features(source, "y", output=str(tmp_path / "out"))
    assert sorted(files_read) == ["4.parquet", "5.parquet"]
    assert (actual.features, actual.score) == (expected.features, expected.score)
    assert not (tmp_path / "out/checkpoints/partitions").exists()


def test_scan_is_retried_when_a_file_is_replaced(source, tmp_path, monkeypatch):
    def rename_last_file(file_name):
        if file_name == "0.parquet" and (last_file := tmp_path / "lake/5.parquet").exists():
            last_file.rename(tmp_path / "lake/6.parquet")

    spy_on_reads(monkeypatch, rename_last_file)
    dataset = ingest(source, "y", output=str(tmp_path / "out"), runner={"workers": 1})
    assert dataset.row_counts["read"] == 6000


def test_remote_cluster_draws_the_local_sample(source, tmp_path, monkeypatch, dask_cluster):
    fields = {"expect": {"c0": {"min": -9, "unique": True}}, "output": str(tmp_path / "out")}
    expected = prepare_dataset(None, fsengine.Spec.parse({"data": source, "target": "y"} | fields))
    spy_on_reads(monkeypatch, (files_read := []).append)
    actual = ingest(source, "y", runner={"kind": "dask", "address": dask_cluster[0]}, **fields)
    assert len(files_read) == 6  # this process only counts the strata
    assert actual.table.fingerprint == expected.table.fingerprint
    np.testing.assert_array_equal(actual.table.weight, expected.table.weight)

import gc
import json
import os
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hypothesis import settings
lazy from distributed import LocalCluster
lazy from prefect import get_client
lazy from prefect.events.worker import EventsWorker
lazy from prefect.logging.handlers import APILogWorker

from helpers import GC_TUNING_SOURCE, find_free_port, is_port_open, run_service, wait_until
lazy from fsengine_flows.cli import main

# Only the server's flush and polling intervals; a worker's behaviour keeps Prefect's defaults.
SERVER_SETTINGS = {
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
    # Unbatched, the writes of task states are a third of the server's work.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT1S",
}

# Before Prefect is imported: disable usage reports and the developer's own settings.
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
HOME = tempfile.TemporaryDirectory(prefix="fsengine-tests-", ignore_cleanup_errors=True)
PORT = find_free_port()
Path(HOME.name, "site").mkdir()
Path(HOME.name, "site/sitecustomize.py").write_text(GC_TUNING_SOURCE)
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_API_URL=f"http://127.0.0.1:{PORT}/api",
    PREFECT_HOME=HOME.name,
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PYTHONPATH=os.pathsep.join(filter(None, [f"{HOME.name}/site", os.getenv("PYTHONPATH")])),
)

gc.set_threshold(100_000)
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def client():
    """Start the Prefect server of this process and its children, and yield a client.

    xdist workers do not share a server: under load, concurrent writers to its SQLite database
    get status 503, and the client's backoff then costs more than a second server's start.
    """
    arguments = "server", "start", "--host", "127.0.0.1", "--port", PORT, "--no-ui"
    with run_service("prefect", *arguments, env=SERVER_SETTINGS):
        wait_until(lambda: is_port_open(PORT), 300)
        with get_client(sync_client=True) as connected:
            yield connected
        for sender in (APILogWorker, EventsWorker):  # otherwise they retry for a minute at exit
            sender.drain_all(timeout=10)


@pytest.fixture(scope="session")
def dask_cluster(client, tmp_path_factory):
    """A scheduler's address, and its two worker processes. A test may kill the first."""
    with ExitStack() as stack:
        cluster = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None)
        address = stack.enter_context(cluster).scheduler_address
        command = "dask", "worker", address, "--nthreads", 1, "--no-nanny", "--host", "127.0.0.1"
        command += "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        directory = tmp_path_factory.mktemp("dask")
        workers = [stack.enter_context(run_service(*command, cwd=directory)) for _ in range(2)]
        wait_until(lambda: len(cluster.scheduler.workers) == 2)
        yield address, workers


@pytest.fixture
def closed_address():
    """A loopback `host:port` that the test has bound, and that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="session")
def public():
    """The directory of public tables and reference values, which is outside the repository."""
    shared = os.environ.get("FSENGINE_SHARED", Path(__file__).resolve().parents[2] / "shared")
    if not (directory := Path(shared, "data")).is_dir():
        pytest.skip("the public data is absent; FSENGINE_SHARED names its parent directory")
    return directory


@pytest.fixture(scope="session")
def bunny(public):
    return pd.read_parquet(public / "bunny_noise.parquet")


@pytest.fixture(scope="session")
def reference(public):
    return json.loads((public / "bunny_reference.json").read_text())


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs the CLI in this process, and returns its stdout and stderr."""

    def run_cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["fsengine", *map(str, arguments)])
        for process_wide_setter in ("signal.signal", "gc.set_threshold"):
            monkeypatch.setattr(process_wide_setter, lambda *_: None)
        # The environment variables that `main` sets must not leak into later subprocesses.
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        assert status is None or (exit_info.value.code or 0) == status, stdout + stderr
        return stdout, stderr

    return run_cli


@pytest.fixture
def no_pictures(monkeypatch):
    """Stub out the report and the plots, whose rendering takes longer than a small selection."""
    monkeypatch.setattr(
        "fsengine.report.page.render_report", lambda selection, *_: repr(selection.features)
    )
    monkeypatch.setattr("fsengine.inspection.description.describe_features", lambda *_: None)
    monkeypatch.setattr("fsengine.report.plots.render_data_uri", lambda *_, **__: "")

"""Synthetic tables, subprocesses and polling."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

lazy from fsengine_tasks.internals import read_events

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
# For `sitecustomize`: garbage collection is a large part of each process's import and exit time.
GC_TUNING_SOURCE = "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze)\n"
# The tests of an xdist group run in one process, and so share its Prefect server.
on_server = pytest.mark.xdist_group("flows")
on_other_server = pytest.mark.xdist_group("deployments")  # mostly idle, waiting for timeouts
# Every position of a URL that can hold a secret.
SECRET_URL_PATTERNS = [
    "http://me:{secret}@{address}/t.csv",
    "http://{secret}@{address}/t.csv",
    "http://{address}/t.csv?password={secret}",
    "http://{address}/t.csv?format=csv&auth={secret}",
    "http://{address}/t.csv?{secret}",
    "http://{address}/t.csv;session={secret}",
    "http://{address}/t.csv#{secret}",
    "zip://t.csv::http://me:{secret}@{address}/t.zip",
    "simplecache::http://{address}/t.csv?code={secret}",
    "memory://KEY:{secret}@bucket/t.csv",
    "memory://{secret}@bucket/t.csv",
    "memory://bucket/t.csv?code={secret}",
    "postgresql://me@tenant:{secret}@{address}/shop",
    "postgresql://:{secret}@{address}/shop",
    "postgresql://me@{address}/shop?password=%26{secret}",
    "postgresql://me@{address}/shop?auth={secret}",
    "postgresql://me@{address}/shop?{secret}",
    "postgresql://me@{address}/shop;auth={secret}",
    "postgresql://me/{secret}@{address}",
]


def make_noise_frame(rows=600, columns=6, seed=0):
    """Return standard normal columns c0, c1, ..., and the generator that drew them."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("c"), rng


def make_planted_frame(rows=600, columns=6, seed=0, causes=2):
    """`y` is the sum of the first `causes` columns, plus noise."""
    frame, rng = make_noise_frame(rows, columns, seed)
    return frame.assign(y=frame.iloc[:, :causes].sum(axis=1) + rng.normal(0, 0.7, rows))


def make_segmented_frame(row_counts, seed=0):
    """The column `region` has the keys of `row_counts`. In the n-th region, `y` depends on c{n}."""
    frame, rng = make_noise_frame(sum(row_counts.values()), seed=seed)
    indices = rng.permutation(np.repeat(range(len(row_counts)), list(row_counts.values())))
    y = frame.to_numpy()[np.arange(len(frame)), indices] + rng.normal(0, 0.5, len(frame))
    return frame.assign(y=y, region=pd.Series(list(row_counts)).to_numpy()[indices])


def get_verdict(selection, column):
    return selection.columns.set_index("column").loc[column]


def assert_same_selection(actual, expected):
    assert (actual.features, actual.score) == (expected.features, expected.score)
    pd.testing.assert_frame_equal(actual.history, expected.history, check_exact=True)


def start_process(*arguments, program="fsengine", env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    path = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    command = [str(BIN / program), *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | path | (env or {}), **options)


def run_command(*arguments, status=0, **options):
    """Run a program, assert its exit status, and return its stdout and stderr."""
    process = start_process(*arguments, **options)
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, stdout + stderr
    return stdout, stderr


@contextmanager
def run_service(program, *arguments, **options):
    """Run a program in its own process group, which is killed when the block exits."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = start_process(*arguments, program=program, start_new_session=True, **quiet | options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def write_spec(directory, frame, name="spec", **fields):
    frame.to_parquet(directory / "table.parquet")
    spec_file = directory / f"{name}.yaml"
    spec_file.write_text(yaml.safe_dump({"data": "table.parquet", "target": "y"} | fields))
    return spec_file


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=120):
    """Poll with exponential backoff, and return the first truthy result of `condition`."""
    deadline, delay = time.monotonic() + timeout, 0.1
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout} s"
        time.sleep(delay := min(1.2 * delay, 0.6))
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_events(name, substring=""):
    """Return the server's events named `name` whose JSON contains `substring`."""
    return [event for event in read_events(event={"name": [name]}) if str(substring) in str(event)]


def list_segments(output):
    return sorted(Path(output).glob("checkpoints/*/*.arrow"))

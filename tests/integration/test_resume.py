"""Checkpoints under signals, corruption, a full disk and concurrent runs."""

import errno
import os
import signal

import pandas as pd
import pytest

import fsengine
from fsengine import Selection
from helpers import (
    assert_same_selection,
    list_segments,
    make_noise_frame,
    make_planted_frame,
    start_process,
    wait_until,
    write_spec,
)

LONG_SEARCH = {"search": {"kind": "annealing", "steps": 3000}}
# The CLI with a throttled search, so that it can be killed midway on any machine.
THROTTLED_CLI = """
import time
from fsengine.execution.loop import Loop
from fsengine_flows.cli import main

def record_slowly(*arguments, record=Loop.record_results):
    time.sleep(0.05)
    record(*arguments)

Loop.record_results = record_slowly
main()
"""

pytestmark = pytest.mark.usefixtures("no_pictures")


def run_selection(output, frame=None, **fields):
    frame = make_planted_frame(columns=12) if frame is None else frame
    return fsengine.select(frame, "y", **{"search": "annealing", "output": output} | fields)


def restore_sigint():
    """A shell's background job inherits SIG_IGN for SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture(scope="module")
def long_run():
    frame = make_planted_frame(2000, 40)
    return frame, fsengine.select(frame, "y", **LONG_SEARCH)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_run_resumes_to_the_uninterrupted_selection(tmp_path, long_run, signal_number):
    frame, expected = long_run
    spec = write_spec(tmp_path, frame, output="out", runner={"workers": 1}, **LONG_SEARCH)
    options = {"program": "python", "env": {"PYTHONHASHSEED": "1"}, "preexec_fn": restore_sigint}
    process = start_process("-c", THROTTLED_CLI, "select", "--spec", spec, **options)
    wait_until(lambda: list_segments(tmp_path / "out"))
    process.send_signal(signal_number)
    stderr = process.communicate()[1]
    assert not (tmp_path / "out/selection.json").exists()
    if signal_number == signal.SIGINT:
        assert (process.returncode, "same command to resume" in stderr) == (130, True), stderr
    saved_count = len(
        {tuple(s) for file in list_segments(tmp_path / "out") for s in pd.read_feather(file).subset}
    )

    resumed = fsengine.select(spec=spec)  # with a different PYTHONHASHSEED
    assert_same_selection(resumed, expected)
    assert resumed.evaluations == {
        "reused": saved_count,
        "computed": len(expected.history) - saved_count,
    }


def test_concurrent_runs_in_one_directory_agree(tmp_path):
    spec = write_spec(tmp_path, make_planted_frame(5000, 30), output="out", search="annealing")
    processes = [start_process("select", "--spec", spec, "--json") for _ in range(2)]
    for selection in [Selection.from_json(process.communicate()[0]) for process in processes]:
        assert_same_selection(selection, Selection.load(tmp_path / "out"))


def test_compare_and_swap_is_atomic_across_processes(tmp_path):
    script = f"""
from fsengine.io.storage import Directory
directory, swap_count = Directory({str(tmp_path)!r}), 0
while swap_count < 100:
    content, revision = directory.read_revision("count")
    swap_count += directory.compare_and_swap("count", revision, str(int(content or 0) + 1).encode())
"""
    processes = [start_process("-c", script, program="python") for _ in range(3)]
    assert [process.communicate()[1] for process in processes] == [""] * 3
    assert (tmp_path / "count").read_text() == "300"


@pytest.mark.parametrize("search", ["auto", "genetic"])
def test_larger_budget_resumes_and_a_repeat_computes_nothing(tmp_path, search):
    run_selection(tmp_path, search=search, budget={"evaluations": 2})
    resumed = run_selection(tmp_path, search=search)
    assert resumed.evaluations["reused"] >= 2
    assert_same_selection(resumed, run_selection(None, search=search))
    assert run_selection(tmp_path, search=search).evaluations["computed"] == 0


@pytest.mark.parametrize("corrupt", [lambda b: b[:-20], lambda b: b"", lambda b: b[:900] + b[901:]])
def test_corrupt_segment_is_discarded_and_recomputed(tmp_path, caplog, corrupt):
    first, segment = run_selection(tmp_path), list_segments(tmp_path)[0]
    segment.write_bytes(corrupt(segment.read_bytes()))
    assert_same_selection(second := run_selection(tmp_path), first)
    assert second.evaluations["computed"] > 0
    assert "damaged checkpoint" in caplog.text


@pytest.mark.parametrize("write_count", range(1, 5))
def test_full_disk_preserves_the_stored_selection(tmp_path, monkeypatch, write_count):
    run_selection(tmp_path)
    stored, remaining_writes = (tmp_path / "selection.json").read_bytes(), iter(range(write_count))

    def fail_when_full(_):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fail_when_full)
        run_selection(tmp_path, seed=1)
    assert (tmp_path / "selection.json").read_bytes() == stored
    assert not list(tmp_path.rglob("*.tmp"))
    assert_same_selection(run_selection(tmp_path, seed=1), run_selection(None, seed=1))


def test_new_data_reuses_nothing_and_reports_the_changes(tmp_path):
    run_selection(tmp_path)
    changed = run_selection(
        tmp_path, make_planted_frame(columns=12).rename(columns={"c1": "c5", "c5": "c1"})
    )
    assert changed.evaluations["reused"] == 0
    assert (changed.changes["added"], changed.changes["dropped"]) == (["c5"], ["c1"])


def test_keep_previous_holds_until_the_new_list_is_significantly_better(tmp_path):
    frame, rng = make_noise_frame(1000)
    frame = frame.assign(c1=frame.c0 + frame.c1 / 100, y=frame.c0 + rng.normal(size=1000))
    fields = {"search": "auto", "keep_previous": True}
    (first,) = run_selection(tmp_path, frame, **fields).features
    swapped = frame.rename(columns={"c0": "c1", "c1": "c0"})
    assert run_selection(None, swapped, **fields).features != [first]
    retained = run_selection(tmp_path, swapped, **fields)
    assert (retained.features, retained.changes["kept_previous"]) == ([first], True)
    assert "c3" in run_selection(tmp_path, swapped.assign(y=frame.y + frame.c3), **fields).features


def test_user_code_resumes_only_with_a_declared_version(tmp_path):
    def score_subset(X, y):
        return X.sum(axis=1).corr(y)

    def is_reused():
        return (
            run_selection(tmp_path, search="forward", fitness=score_subset).evaluations["reused"]
            > 0
        )

    assert [is_reused(), is_reused()] == [False, False]
    score_subset.version = 1
    assert [is_reused(), is_reused()] == [False, True]
    score_subset.version = 2
    assert not is_reused()

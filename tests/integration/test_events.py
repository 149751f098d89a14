"""The events that a flow emits, and its behaviour when the server is unresponsive."""

import threading
import time

import httpx
import pytest

import fsengine
from fsengine.errors import Rejected
from fsengine.io.storage import Directory
from fsengine_flows import select_features
from fsengine_tasks import artifacts, events
from fsengine_tasks.events import CHANGED_EVENT, REJECTED_EVENT
from helpers import find_events, make_planted_frame, on_server, wait_until

pytestmark = [on_server, pytest.mark.usefixtures("client", "no_pictures")]
RENAMED_FRAME = make_planted_frame(seed=1).rename(columns={"c1": "d"})


def get_changes(output):
    changes = sorted(
        find_events("fsengine.selection.changed", output), key=lambda event: event["occurred"]
    )
    return [(event["payload"]["added"], event["payload"]["dropped"]) for event in changes]


def test_changes_rejections_and_rollbacks_are_announced_once(tmp_path, cli):
    make_planted_frame().to_parquet(source := tmp_path / "a table.parquet")
    select_features(source, "y", output=(output := tmp_path / "out"))
    (first,) = output.glob("history/*.json")
    selection, repeated = (select_features(RENAMED_FRAME, "y", output=output) for _ in range(2))
    assert (repeated.evaluations["computed"], repeated.changes["added"]) == (0, ["d"])
    with pytest.raises(Rejected):
        select_features(RENAMED_FRAME.head(100), "y", output=output)
    (rejection,) = wait_until(lambda: find_events(REJECTED_EVENT, output))
    assert "100 rows" in rejection["payload"]["reason"]
    (change,) = find_events(CHANGED_EVENT, output)
    expected = {
        "output": str(output),
        "rows": 600,
        "score": selection.score,
        "features": selection.features,
    }
    assert change["resource"]["prefect.resource.id"].startswith("fsengine.selection.y-")
    assert expected.items() <= change["payload"].items()
    cli("promote", output, first.stem)
    assert get_changes(output) == [(["d"], ["c1"]), (["c1"], ["d"])]

    materializations = find_events(
        "prefect.asset.materialization.succeeded", f"file://{output}/selection.json"
    )
    assert f"file://{tmp_path}/a_table.parquet" in str(
        [event["related"] for event in materializations]
    )


def test_shift_in_data_health_is_announced_once(tmp_path):
    shifted = make_planted_frame(seed=1).eval("c1 = c1 + 3")
    for frame in (make_planted_frame(), shifted, shifted):
        select_features(frame, "y", output=tmp_path)
    (change,) = find_events(CHANGED_EVENT, tmp_path)
    (shift,) = change["payload"]["health"]
    assert (change["payload"]["added"], shift["column"]) == ([], "c1") and shift["psi"] > 1


def test_pinned_rollback_holds_until_unpin(tmp_path, cli):
    fsengine.select(make_planted_frame(), "y", output=tmp_path)
    (first,) = tmp_path.glob("history/*.json")
    assert "fsengine unpin" in cli("promote", tmp_path, first.stem, "--pin")[0]
    for expected_changes in ([], [(["d"], ["c1"])]):
        select_features(RENAMED_FRAME, "y", output=tmp_path)
        assert get_changes(tmp_path) == expected_changes
        assert ("Unpinned" in cli("unpin", tmp_path)[0]) == (not expected_changes)


def test_change_is_announced_after_a_crash_that_follows_the_write(tmp_path, monkeypatch):
    def swap_and_crash(*arguments, swap=Directory.compare_and_swap):
        swap(*arguments)
        raise MemoryError

    fsengine.select(make_planted_frame(), "y", output=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="MemoryError"):
        patch.setattr(Directory, "compare_and_swap", swap_and_crash)
        select_features(RENAMED_FRAME, "y", output=tmp_path)
    select_features(make_planted_frame(seed=2), "y", output=tmp_path)  # reverts the change
    assert get_changes(tmp_path) == [(["d"], ["c1"]), (["c1"], ["d"])]


def test_lost_event_is_resent(tmp_path, monkeypatch):
    output = Directory(str(tmp_path))
    for frame in (make_planted_frame(), RENAMED_FRAME):
        fsengine.select(frame, "y", output=tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(events, "emit_event", lambda **_: None)
            patch.setattr(events, "CONFIRM_TIMEOUT_SECONDS", 0.1)
            assert events.announce_change(output, events.Job("job")) == (frame is not RENAMED_FRAME)
    assert events.announce_change(output, events.Job("job"))
    assert get_changes(tmp_path) == [(["d"], ["c1"])]


@pytest.mark.parametrize("hangs", [False, True])
def test_artifacts_neither_fail_nor_block_a_run(monkeypatch, hangs):
    finished = threading.Event()

    def refuse_connection(*_):
        finished.wait(100 * hangs)
        raise httpx.ConnectError("refused")

    monkeypatch.setattr(artifacts, "call_sync", refuse_connection)
    monkeypatch.setattr(artifacts, "PROGRESS_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(artifacts, "SEND_TIMEOUT_SECONDS", 0.1)
    started = time.monotonic()
    assert sorted(select_features(make_planted_frame(), "y").features) == ["c0", "c1"]
    finished.set()
    assert time.monotonic() - started < 100

"""Segments, and other runs that must share no state, on a real Prefect server."""

import threading

import pytest
from prefect import flow
from prefect.events import emit_event

import fsengine
from fsengine.pipeline.run import Run
from fsengine_flows import select_features
from fsengine_tasks.events import CHANGED_EVENT, REJECTED_EVENT
from helpers import (
    assert_same_selection,
    find_events,
    make_planted_frame,
    make_segmented_frame,
    on_server,
    run_service,
    wait_until,
    write_spec,
)

pytestmark = [on_server, pytest.mark.usefixtures("client", "no_pictures")]


def test_segments_run_in_parallel_and_match_select(monkeypatch):
    frame, barrier = make_segmented_frame({"a": 300, "b": 300, "tiny": 3}), threading.Barrier(2)
    expected = fsengine.select(frame, "y", by="region")

    def wait_and_publish(*arguments, publish=Run.publish_selection):
        barrier.wait(60)
        return publish(*arguments)

    monkeypatch.setattr(Run, "publish_selection", wait_and_publish)
    segments = select_features(frame, "y", by="region", runner={"workers": 2})
    assert (list(segments), list(segments.errors)) == (["a", "b"], ["tiny"])
    for value in expected:
        assert_same_selection(segments[value], expected[value])


def test_events_identify_a_segment_by_its_number(tmp_path, cli):
    select_features(make_segmented_frame({"a": 300, "b": 300}), "y", by="region", output=tmp_path)
    (first,) = tmp_path.glob("region=b/history/*.json")
    frame = make_segmented_frame({"a": 30, "b": 300}, seed=1)
    segments = select_features(
        frame.assign(y=frame.y + frame.c2), "y", by="region", output=tmp_path
    )
    assert isinstance(segments.errors["a"], fsengine.Rejected)
    cli("promote", tmp_path / "region=b", first.stem)
    (rejection,) = wait_until(lambda: find_events(REJECTED_EVENT, tmp_path))
    payloads = [event["payload"] for event in (rejection, *find_events(CHANGED_EVENT, tmp_path))]
    assert [(each["segment"], each["output"]) for each in payloads] == [
        (number, str(tmp_path)) for number in (1, 2, 2)
    ]


def test_killed_run_keeps_its_finished_segments(tmp_path):
    frame, output = make_segmented_frame(dict.fromkeys(range(4), 300)), tmp_path / "out"
    spec = write_spec(tmp_path, frame, by="region", output="out", runner={"workers": 1})
    with run_service("fsengine", "run", spec):  # ends with SIGKILL
        wait_until(lambda: list(output.glob("region=1/checkpoints/*")))
    segments = select_features(spec=spec)
    assert [segments[value].evaluations["computed"] > 0 for value in (0, 3)] == [False, True]
    assert len(list(output.glob("region=0/history/*.json"))) == 1


def test_runs_without_output_share_no_state(tmp_path):
    path, frame = tmp_path / "table.parquet", make_planted_frame().add_prefix("own_")

    @flow
    def select_from_each(frames):
        for each in frames():
            each.to_parquet(path)
            assert select_features(path, "own_y", keep_previous=True).changes is None
        emit_event("test.finished", {"prefect.resource.id": str(path)})

    select_from_each(lambda: [frame, frame, frame.assign(own_y=frame.own_c4 + frame.own_c5)[:99]])
    wait_until(lambda: find_events("test.finished", path))
    assert find_events(CHANGED_EVENT, "own_") == []

"""`selection.json` and `report.html` under failed writes, damage, rejection and a pin."""

import errno
import itertools
import os
import shutil

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import fsengine
from fsengine import DataError, Rejected, Selection
from fsengine.io.storage import Directory
from fsengine.publishing.history import list_history
from fsengine.publishing.outputs import OutputStore
from fsengine.publishing.publishing import promote_selection, publish_selection, unpin_selection
from helpers import make_planted_frame

FRAME = make_planted_frame(300, 3)
RENAMED_FRAME = make_planted_frame(300, 3, seed=1).rename(columns={"c1": "d"})
TRUNCATED_FRAME = FRAME.head(100)


def get_statuses(store):
    return [row["status"] for row in list_history(store.directory)]


def get_first_name(store):
    return list_history(store.directory)[0]["name"]


def make_failing(function, success_count, failures):
    """Wrap `function` so that the call after `success_count` others raises ENOSPC."""
    counter = itertools.count()

    def call_or_fail(*arguments, **options):
        if next(counter) == success_count:
            failures.append(arguments)
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments, **options)

    return call_or_fail


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("is_promotion", [False, True])
@pytest.mark.parametrize(
    ("protocol", "owner", "name"),
    [("", os, "fsync"), ("", os, "replace"), ("memory://", MemoryFileSystem, "pipe_file")],
)
def test_failed_write_changes_nothing(tmp_path, monkeypatch, is_promotion, protocol, owner, name):
    def read_state():
        names = ("selection.json", "report.html")
        archived = (store.directory / "history").list_names()
        return [*map(store.directory.read_bytes, names), store.directory.list_names(), archived]

    store = OutputStore(Directory(f"{protocol}{tmp_path}"))
    for frame in (RENAMED_FRAME, FRAME):
        fsengine.select(frame, "y", output=store.directory.url)
    selection, expected = fsengine.select(RENAMED_FRAME, "y"), read_state()
    for success_count in itertools.count():
        with monkeypatch.context() as patch:
            patch.setattr(
                owner, name, make_failing(getattr(owner, name), success_count, failures := [])
            )
            try:
                if is_promotion:
                    promote_selection(store, get_first_name(store))
                else:
                    publish_selection(store, selection, private=False)
            except OSError:
                assert read_state() == expected
            else:
                break
    assert success_count >= 4
    assert not failures
    assert "d" in (features := store.read_selection().features)
    assert store.directory.read_bytes("report.html").decode() == repr(features)


@pytest.mark.usefixtures("no_pictures")
def test_lost_selection_file_does_not_reset_the_gate(tmp_path):
    fsengine.select(FRAME, "y", output=tmp_path)
    expected = (file := tmp_path / "selection.json").read_text()
    file.write_text(expected[:200])
    with pytest.raises(Rejected):
        fsengine.select(TRUNCATED_FRAME, "y", output=tmp_path)
    assert file.read_text() == expected
    file.unlink()
    with pytest.raises(Rejected):
        fsengine.select(TRUNCATED_FRAME, "y", output=tmp_path)
    shutil.rmtree(tmp_path / "history")
    fsengine.select(TRUNCATED_FRAME, "y", output=tmp_path)


def test_report_starts_with_a_later_rejection_until_a_run_passes(tmp_path):
    def read_report_top():
        return (tmp_path / "report.html").read_text().partition("<header>")[0]

    fsengine.select(FRAME, "y", output=tmp_path)
    for row_count in (100, 90):
        with pytest.raises(Rejected):
            fsengine.select(FRAME.head(row_count), "y", output=tmp_path)
        assert read_report_top().count("was rejected") == 1
        assert f"was rejected: it has {row_count} rows" in read_report_top()
    assert 'id="the-effects"' in (tmp_path / "report.html").read_text()
    fsengine.select(FRAME, "y", output=tmp_path)
    assert "was rejected" not in read_report_top()


def test_pin_holds_a_rollback_until_unpin(tmp_path):
    store, file = OutputStore(Directory(str(tmp_path))), tmp_path / "selection.json"
    with pytest.raises(DataError, match="no selection"):
        unpin_selection(store)
    for frame in (FRAME, RENAMED_FRAME):
        fsengine.select(frame, "y", output=tmp_path)
    promote_selection(store, get_first_name(store), pin=True)
    expected = file.read_text()
    file.write_text("{")  # the history has the pin too
    held = fsengine.select(RENAMED_FRAME, "y", output=tmp_path)
    assert "d" in held.features
    assert "pinned" in held.warnings[-1]
    assert file.read_text() == expected
    assert "It is pinned" in (tmp_path / "report.html").read_text()
    assert get_statuses(store) == ["replaced", "replaced", "pinned", "held"]

    assert [unpin_selection(store), unpin_selection(store)] == [True, False]
    assert "It is pinned" not in (tmp_path / "report.html").read_text()
    assert get_statuses(store) == ["replaced", "replaced", "held", "current"]
    fsengine.select(RENAMED_FRAME, "y", output=tmp_path)
    assert "d" in Selection.load(tmp_path).features

"""The gate, concurrent runs and the archives of one output directory."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import fsengine
from fsengine import DataError, Selection
from fsengine.errors import Rejected
from fsengine.io.storage import Directory
from fsengine.publishing import history
from fsengine.publishing.outputs import OutputStore
from fsengine.publishing.publishing import publish_selection
from helpers import ROOT, make_planted_frame

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture
def run_selection(tmp_path):
    return lambda frame, **fields: fsengine.select(frame, "y", output=tmp_path, **fields)


def make_frame(seed=0, row_count=600):
    return make_planted_frame(row_count, 4, seed)


def shuffle_target(frame):
    return frame.assign(y=np.random.default_rng(0).permutation(frame.y))


@pytest.mark.parametrize(
    ("degrade", "fields", "reason"),
    [
        (lambda f: f.head(250), {}, "250 rows, and the answer of .* had 600"),
        (lambda f: f.assign(y=f.y.mask(f.index >= 200)), {}, "200 rows"),
        (shuffle_target, {}, "score fell"),
        (lambda f: f.assign(y=f.y + 4 * shuffle_target(f).y), {}, "score fell"),
        (shuffle_target, {"size": 2}, "score fell"),
        (shuffle_target, {"search": "forward", "fitness": "bic"}, "score fell"),
        (shuffle_target, {"search": "forward", "fitness": "r2", "confirm": False}, "score fell"),
        (lambda f: f.drop(columns="c1"), {}, "no usable c1"),
        (lambda f: f.assign(c1=0), {}, "no usable c1"),
        (lambda f: f.assign(after=2 * f.y), {}, "new likely leak: after"),
        (lambda f: f.head(550), {"gate": {"min_rows": 600}}, "gate.min_rows is 600"),
        (
            lambda f: f.assign(y=f.y + shuffle_target(f).y / 2),
            {"gate": {"min_score": 0.68}},
            "min_score",
        ),
        (lambda f: f.rename(columns={"c1": "d"}), {"gate": {"max_dropped": 0}}, "drops c1"),
    ],
)
def test_regression_is_rejected_and_archived(run_selection, tmp_path, degrade, fields, reason):
    run_selection(make_frame(), **fields)
    expected = [(tmp_path / name).read_bytes() for name in ("selection.json", "report.html")]
    with pytest.raises(Rejected, match=reason) as error:
        run_selection(degrade(make_frame(1)), **fields)
    assert [
        (tmp_path / name).read_bytes() for name in ("selection.json", "report.html")
    ] == expected
    (entry,) = tmp_path.glob("rejected/*.json")
    assert entry.stem in str(error.value)


@pytest.mark.parametrize(
    ("frame", "fields"),
    [
        (make_frame(1, 400), {}),
        (make_frame(1).rename(columns={"c1": "d"}), {}),
        (make_frame(1).drop(columns="c3"), {}),
        (make_frame(1, 100), {"gate": False}),
        (make_frame(1, 200), {"gate": {"min_rows": 150}}),
        (make_frame(1), {"size": 1}),
        (make_frame(1), {"search": "forward"}),
        (make_frame(1), {"columns": {"ignore": ["c0", "c1"]}}),
    ],
)
def test_ordinary_data_and_other_specs_are_published(run_selection, tmp_path, frame, fields):
    run_selection(make_frame())
    assert run_selection(frame, **fields).to_json() == (tmp_path / "selection.json").read_text()


def test_explicit_limit_applies_to_the_first_selection(run_selection, tmp_path):
    with pytest.raises(Rejected, match=r"gate\.min_rows is 1,000"):
        run_selection(make_frame(), gate={"min_rows": 1000})
    assert not (tmp_path / "selection.json").exists()


def test_stored_feature_order_applies_to_every_field(run_selection):
    frame = make_frame().assign(c1=lambda f: np.where(f.c1 > 0, "high", "low"))
    assert run_selection(frame).features == ["c0", "c1"]
    frame["y"] += 2 * (frame.c1 == "high")
    assert fsengine.select(frame, "y").features == ["c1", "c0"]
    selection = run_selection(frame)
    assert (
        selection.features == selection.at(2) == list(selection.columns.column[:2]) == ["c0", "c1"]
    )
    assert selection.ranking[:2] == selection.features
    assert (selection.kinds, selection.table().labels) == (["number", "category"], ["c0", "c1"])


def test_changes_survive_a_retry_but_not_new_data(run_selection):
    run_selection(make_frame())
    renamed = [make_frame(seed).rename(columns={"c1": "d"}) for seed in (1, 1, 2)]
    changes = [run_selection(frame).changes for frame in renamed]
    assert [change["added"] for change in changes] == [["d"], ["d"], []]
    assert changes[0]["missing"] == ["c1"]


@pytest.mark.parametrize(
    ("protocol", "method", "file"),
    [("", "compare_and_swap", "selection.json"), ("memory://", "write_bytes", "report.html")],
)
def test_newer_concurrent_run_wins_at_either_write(tmp_path, monkeypatch, protocol, method, file):
    output, original = f"{protocol}{tmp_path}", getattr(Directory, method)
    pending_frames = [make_frame(1).rename(columns={"c1": "d"})]

    def write_after_newer_run(directory, name, *arguments):
        if pending_frames and name == file:
            fsengine.select(pending_frames.pop(), "y", output=output)
        return original(directory, name, *arguments)

    monkeypatch.setattr(Directory, method, write_after_newer_run)
    older = fsengine.select(make_frame(), "y", output=output)
    assert "d" in (stored_features := Selection.load(output).features)
    assert Directory(output).read_bytes("report.html").decode() == repr(stored_features)
    assert ("not published" in str(older.warnings)) == (file == "selection.json")


def test_future_timestamp_does_not_block_later_runs(run_selection, tmp_path):
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    (tmp_path / "selection.json").write_text(
        replace(run_selection(make_frame()), started=tomorrow).to_json()
    )
    assert run_selection(make_frame(1)).fingerprint == Selection.load(tmp_path).fingerprint


def test_promote_accepts_and_rolls_back(run_selection, tmp_path, cli):
    def read_history():
        rows = json.loads(cli("history", tmp_path, "--json")[0])
        return [row["status"] for row in rows], [row["name"] for row in rows]

    expected = run_selection(make_frame()).features
    for _ in range(2):  # a retry adds no second copy
        with pytest.raises(Rejected):
            run_selection(make_frame(1).drop(columns="c1"))
    assert "no usable c1" in cli("history", tmp_path)[0]
    statuses, (first, rejected) = read_history()
    assert statuses == ["current", "rejected"]
    cli("promote", tmp_path, rejected)
    assert Selection.load(tmp_path).changes["dropped"] == ["c1"]
    cli("promote", tmp_path, first)
    assert Selection.load(tmp_path).features == expected
    assert (tmp_path / "report.html").read_text() == repr(expected)
    assert read_history()[0] == ["replaced", "replaced", "current"]
    assert "no answer named" in cli("promote", tmp_path, "latest", status=2)[1]
    assert "no answers" in cli("history", tmp_path / "other", status=2)[1]


def test_archives_and_checkpoints_are_pruned(run_selection, tmp_path, monkeypatch):
    limits = history.MAX_ARCHIVE_ENTRIES | {history.PUBLISHED: 2}
    monkeypatch.setattr(history, "MAX_ARCHIVE_ENTRIES", limits)
    fingerprints = [run_selection(make_frame(seed)).fingerprint for seed in (0, 1, 2, 3, 3)]
    archived = [
        Selection.load(file).fingerprint for file in sorted(tmp_path.glob("history/*.json"))
    ]
    assert archived == fingerprints[2:4]
    assert len(list(tmp_path.glob("history/*.html"))) == 2
    assert len(list(tmp_path.glob("checkpoints/*"))) == 3


def test_newer_format_is_refused_and_corrupt_file_is_backed_up(run_selection, tmp_path):
    selection, file = fsengine.select(make_frame(), "y"), tmp_path / "selection.json"
    file.write_text(newer_format := json.dumps({"format": 99}))
    for attempt in (
        lambda: run_selection(make_frame()),
        lambda: publish_selection(OutputStore(Directory(str(tmp_path))), selection, private=True),
    ):
        with pytest.raises(DataError, match="upgrade fsengine"):
            attempt()
    assert file.read_text() == newer_format
    file.write_text("{")
    assert run_selection(make_frame()).features == Selection.load(tmp_path).features
    assert [backup.read_text() for backup in tmp_path.glob("history/unreadable-*")] == ["{"]


def test_substitute_among_the_features_passes_the_gate(run_selection):
    """The two columns' contributions vanish while the score stays, so the gate must use that."""
    frame = make_planted_frame(causes=1)
    run_selection(frame, goal="all-relevant")
    selection = run_selection(frame.assign(proxy=frame.c0 + 0.05 * frame.c5), goal="all-relevant")
    assert sorted(selection.features) == ["c0", "proxy"]


def test_format_1_selection_is_replaced_and_its_features_are_reported(run_selection, tmp_path):
    previous = Selection.load(ROOT / "tests/stored/selection-1.json")
    (ROOT / "tests/stored/selection-1.json").copy(tmp_path / "selection.json")
    assert run_selection(make_frame()).changes["dropped"] == previous.features
    assert Selection.load(tmp_path).target == "y"

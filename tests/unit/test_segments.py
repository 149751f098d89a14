"""`by`: one selection per segment, without Prefect."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import fsengine
from fsengine import DataError, Rejected, Selection, SpecError
from fsengine.io import load
from fsengine.io.storage import Directory
from fsengine.pipeline.segment_index import register_segments
from fsengine.pipeline.segments import SegmentedTable
from helpers import assert_same_selection, make_planted_frame, make_segmented_frame, write_spec

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize("options", [{}, {"sample": 200}])
def test_each_segment_equals_a_selection_on_its_rows(tmp_path, monkeypatch, options):
    frame, opened = make_segmented_frame({"b": 300, None: 300, "a": 400, "tiny": 3}), []
    frame.to_parquet(path := tmp_path / "table.parquet")
    open_source = load.open_source
    monkeypatch.setattr(load, "open_source", lambda *a: opened.append(a) or open_source(*a))
    segments = fsengine.select({"path": path} | options, "y", by="REGION")
    assert (list(segments), list(segments.errors), len(opened)) == (["a", "b", None], ["tiny"], 1)
    for value, rows in (("a", frame.region == "a"), (None, frame.region.isna())):
        expected = fsengine.select(frame[rows], "y", spec={"data": options})
        assert_same_selection(segments[value], expected)
        assert segments[value].rows == expected.rows
    selected = segments.table.apply(lambda column: column.index[column].tolist())
    assert selected.to_dict("list") == {"a": ["c2"], "b": ["c0"], None: ["c1"]}
    assert pickle.loads(pickle.dumps(segments)).table.equals(segments.table)


def test_segments_have_their_own_gate_history_and_stable_number(tmp_path):
    frame = make_segmented_frame({2: 300, 3: 300})
    fsengine.select(frame, "y", by="region", output=tmp_path)
    frame = make_segmented_frame({2: 300, 3: 300, 1: 300, None: 1}, seed=1)  # now floats
    frame["y"] = frame.y.mask(frame.region == 3, frame.y.to_numpy()[::-1])
    segments = fsengine.select(frame, "y", by="region", output=tmp_path)
    assert segments.numbers == {1: 3, 2: 1, 3: 2, None: 4}
    assert [type(error) for error in segments.errors.values()] == [Rejected, DataError]
    assert (segments[1].changes, segments[2].changes["added"]) == (None, [])
    assert Selection.load(tmp_path / "region=3").features == ["c1"]
    assert len(list(tmp_path.glob("region=2/history/*.json"))) == 2


def test_directory_names_are_safe_distinct_and_stable(tmp_path):
    values = [
        "us", "US", "", ".", "..", "../a", "a\\b", "a.", "a ", "a%20", "*", "\0", "\ud800",
        "é" * 300, "é" * 301, "1", 1, 1.5, None, "__HIVE_DEFAULT_PARTITION__",
        pd.Timestamp("2026-06-30"),
    ]  # fmt: skip
    output = Directory(str(tmp_path))
    entries = dict(zip(values, register_segments(output, "a/b", values), strict=True))
    names = [name for _, name in entries.values()]
    assert len({name.lower().rstrip(". ") for name in names}) == len(values)
    for name in names:
        (tmp_path / name).mkdir()
        assert not set(name) & set('/\\:*?"<>|')
    assert (names[0], names[-1]) == ("a%2Fb=us", "a%2Fb=2026-06-30")
    for subset in (values[::-1], ["US"]):
        assert register_segments(output, "a/b", subset) == [entries[value] for value in subset]


def test_small_segment_keeps_its_rows_when_the_source_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr("fsengine.io.sampling.reservoir.MAX_ROWS", 2000)
    make_segmented_frame({"large": 20_000, "small": 200}).to_parquet(path := tmp_path / "t.parquet")
    source = {"path": path, "columns": ["c0"]}
    table = SegmentedTable(None, fsengine.Spec(data=source, target="y", by="region"), None)
    large, small = (table.get_segment(value).loaded for value in ("large", "small"))
    assert (len(small.frame), small.weight) == (200, None) and len(large.frame) <= 2000
    assert [large.rows_read, small.rows_read] == pytest.approx([20_000, 200], rel=0.1)


@pytest.mark.parametrize(
    ("by", "error_type", "message"),
    [
        ("regoin", DataError, "did you mean 'region'"),
        ("y", SpecError, "by must not be the target"),
        ("c0", DataError, "None of the 20 segments of 'c0'.*1 rows"),
        ("nested", DataError, "nested"),
    ],
)
def test_unusable_segment_column_is_reported(by, error_type, message):
    frame = make_planted_frame(20).assign(region="a", nested=list(np.ones((20, 2))))
    with pytest.raises(error_type, match=message):
        fsengine.select(frame, "y", by=by)


def test_operations_with_one_result_refuse_segments():
    with pytest.raises(SpecError, match="rank does not support `by`"):
        fsengine.rank(make_planted_frame(), "y", spec={"by": "c0"})


def test_command_line_prints_each_segment(tmp_path, cli):
    spec = write_spec(tmp_path, make_segmented_frame({"north": 300, "south": 300, "tiny": 3}))
    stdout, stderr = cli("select", "--spec", spec, "--by", "region")
    assert [line.split()[1::3] for line in stdout.splitlines()[1:]] == [
        ["north", "c0"],
        ["south", "c1"],
    ]
    assert "No selection for 'tiny'" in stderr
    north, _, tiny = json.loads(cli("select", "--spec", spec, "--by", "region", "--json")[0])
    assert (north["selection"]["features"], "3 rows" in tiny["error"]) == (["c0"], True)

"""Directories and Delta tables: which files are read, in which order, and with which schema."""

import json
import struct
import uuid
from base64 import z85encode
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
lazy from deltalake import DeltaTable, write_deltalake

import fsengine
from fsengine import DataError, Spec
from fsengine.io.load import load_table
from fsengine.io.sources.opening import open_source
from fsengine.pipeline.run import prepare_dataset
from fsengine.spec.source import Source


def load_lake(path, columns=None, **data):
    spec = {"data": {"path": path, **data}, "target": "y", "columns": columns}
    return load_table(None, Spec.parse(spec))


def write_file(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), path)


def test_uncommitted_files_are_skipped(tmp_path):
    write_file(tmp_path / "_day=1/part-0.parquet", y=[1])
    for name in [
        "_day=1/part-1.parquet._COPYING_", "_day=1/part-1.inprogress.5f2c", "_day=1/a.parquet~",
        "_day=2.tmp/part-0.parquet", "_day=1/_staging=1/part-0.parquet", ".day=3/part-0.parquet",
        "_temporary/_day=4/part-0.parquet", "_tmp_day=5/part-0.parquet",
    ]:  # fmt: skip
        write_file(tmp_path / name, y=[2])
    for path in (tmp_path, str(tmp_path / "**")):
        assert load_lake(path).frame.to_dict("list") == {"y": [1], "_day": [1]}


def test_symbolic_links_are_followed_once(tmp_path):
    write_file(tmp_path / "volume/part.parquet", y=[1])
    write_file((lake := tmp_path / "lake") / "day=2/part.parquet", y=[2])
    (lake / "day=1").symlink_to(tmp_path / "volume")
    (lake / "current").symlink_to(lake / "day=2")
    (lake / "day=2/alias.parquet").symlink_to("part.parquet")
    (lake / "day=2/parent").symlink_to(lake)
    for path in (lake, str(lake / "*/*.parquet")):
        assert load_lake(path).frame.to_dict("list") == {"y": [1, 2], "day": [1, 2]}


def test_arrow_streams_beside_arrow_files(tmp_path):
    for index, new_writer in enumerate([pa.ipc.new_stream, pa.ipc.new_file]):
        table = pa.table({"y": [index]})
        with new_writer(tmp_path / f"{index}.arrow", table.schema) as writer:
            writer.write_table(table)
    assert load_lake(tmp_path).frame.y.tolist() == [0, 1]


def test_small_files_are_combined_in_order(tmp_path):
    for k in range(200):
        added = {"late": [k]} if k >= 101 else {}
        word = pa.array([f"w{k}"]).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
        write_file(tmp_path / f"week={k // 7}/{k}.parquet", y=[k], word=word, **added)
    assert len(open_source(Source(path=tmp_path)).partitions) < 40
    loaded = load_lake(tmp_path)
    assert loaded.frame.y.tolist() == list(range(200))
    assert (loaded.frame.week == loaded.frame.y // 7).all()
    assert loaded.frame.word.tolist() == [f"w{k}" for k in range(200)]
    assert loaded.absent_rows["late"].tolist() == [True] * 101 + [False] * 99
    assert "week=14/101.parquet" in loaded.warnings[0]
    assert "week=14" not in loaded.warnings[0].redacted
    sample = load_lake(tmp_path, sample=50)
    assert (sample.absent_rows["late"] == (sample.frame.y < 101)).all()
    assert load_lake(tmp_path, window={"column": "late", "last": 500}).rows_read == 99
    dataset = pyarrow.dataset.dataset(tmp_path, partitioning="hive")
    assert load_table(dataset, Spec.parse({"target": "y"})).frame.y.tolist() == list(range(200))


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (pa.array([2**62 + 1]), pa.array([Decimal("0.25")])),
        (pa.array([-1]), pa.array([2**64 - 1], pa.uint64())),
        (pa.array([1], pa.int8()), pa.array([0.5])),
        (pa.array([1000], pa.timestamp("ns")), pa.array([25 * 10**13], pa.timestamp("ms"))),
        (pa.array([0], pa.timestamp("ms", "UTC")), pa.array([0], pa.timestamp("ms", "Asia/Tokyo"))),
    ],
)
def test_widened_types_keep_their_values(tmp_path, older, newer):
    write_file(tmp_path / "1.parquet", x=older, y=[0])
    write_file(tmp_path / "2.parquet", x=newer, y=[1])
    loaded = load_lake(tmp_path)
    assert loaded.frame.x.tolist() == older.to_pylist() + newer.to_pylist()
    assert "2.parquet on, these columns changed" in loaded.warnings[0]


def test_target_and_contract_may_be_absent_from_older_files(tmp_path):
    write_file(tmp_path / "1.parquet", x=range(300))
    write_file(tmp_path / "2.parquet", x=range(300), y=np.arange(300) / 7)
    spec = {"data": {"path": tmp_path, "sample": 100}, "target": "y", "expect": {"y": {"min": 0}}}
    assert prepare_dataset(None, Spec.parse(spec)).table.row_count == 100
    with pytest.raises(DataError, match="no column 'z'"):
        prepare_dataset(None, Spec.parse(spec | {"target": "z", "expect": {}}))


def write_evolving_lake(directory, make_target, suffix="parquet"):
    """The last 300 of 900 rows have the columns `added`, `copy` and `flag`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(900, 3)), columns=["x", "added", "error"])
    frame["y"] = make_target(frame.assign(is_new=frame.index >= 600))
    frame = frame.drop(columns="error")
    getattr(frame[:600].drop(columns="added"), f"to_{suffix}")(
        directory / f"1.{suffix}", index=False
    )
    newer = frame[600:].assign(copy=frame.y, flag=1)
    getattr(newer, f"to_{suffix}")(directory / f"2.{suffix}", index=False)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_absence_is_neither_signal_nor_leak(tmp_path, suffix):
    write_evolving_lake(tmp_path, lambda k: k.is_new & (k.x + k.error > -1.5), suffix)
    selection = fsengine.select(tmp_path, "y", dependence="none")
    assert (selection.features, selection.leaks) == (["x"], ["copy"])
    assert any(f"2.{suffix}" in text and "'added'" in text for text in selection.warnings)


def test_added_cause_keeps_its_missing_values_without_drift(tmp_path):
    write_evolving_lake(tmp_path, lambda k: k.x + k.added + k.error / 2)
    table = prepare_dataset(None, Spec.parse({"data": tmp_path, "target": "y"})).table
    assert table.labels == ["added", "x"]
    assert np.isnan(table.values[0]).sum() == 600


def test_ignored_column_may_exist_only_before_the_window(tmp_path):
    write_file(tmp_path / "day=1/part.parquet", y=[1], legacy=[1])
    write_file(tmp_path / "day=2/part.parquet", y=[2])
    frame = load_lake(tmp_path, {"ignore": ["legacy", "typo"]}, window={"column": "day", "last": 1})
    assert list(frame.frame) == ["y", "day", "legacy"]


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_delta_files_are_read_in_commit_order(tmp_path, mapping):
    options = {"partition_by": ["plan"], "configuration": {"delta.columnMapping.mode": mapping}}
    for k, plans in enumerate([["z 5%"] * 2, ["b", "c"], ["a", "a"], ["b", "b"]]):
        table = pa.table({"y": [2 * k, 2 * k + 1], "plan": plans})
        write_deltalake(tmp_path, table, mode="append", **options)
    DeltaTable(tmp_path).create_checkpoint()
    frame = load_lake(tmp_path).frame
    assert frame.y.tolist() == list(range(8))
    assert frame.plan.tolist() == ["z 5%", "z 5%", *"bcaabb"]
    assert load_lake(tmp_path, window={"column": "y", "last": 3}).frame.y.tolist() == [5, 6, 7]


def test_delta_column_added_by_a_later_commit(tmp_path):
    write_deltalake(tmp_path, pa.table({"y": [0]}))
    write_deltalake(tmp_path, pa.table({"y": [1], "x": [1]}), mode="append", schema_mode="merge")
    assert load_lake(tmp_path).absent_rows["x"].tolist() == [True, False]
    DeltaTable(tmp_path).delete()
    assert load_lake(tmp_path).frame.shape == (0, 2)


def test_delta_deletion_vector(tmp_path):
    """deltalake writes no deletion vector, so this commits one as the protocol defines it."""
    table = pa.table({"y": range(10), "plan": ["a b"] * 10})
    options = {"partition_by": ["plan"], "configuration": {"delta.enableDeletionVectors": "true"}}
    write_deltalake(tmp_path, table, **options)
    actions = map(json.loads, (tmp_path / f"_delta_log/{0:020}.json").read_text().splitlines())
    added = next(action["add"] for action in actions if "add" in action)
    # A 64-bit Roaring bitmap with one array container, of the row indices 2 and 7.
    bitmap = struct.pack("<IQI IIHHI HH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 2, 7)
    vector = {"storageType": "i", "pathOrInlineDv": z85encode(bitmap).decode()}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 2}
    commit = [
        {
            "commitInfo": {
                "timestamp": added["modificationTime"] + 9,
                "txnId": str(uuid.UUID(int=1)),
            }
        },
        {"remove": {"path": added["path"], "dataChange": True, "deletionTimestamp": 1}},
        {"add": added | {"deletionVector": vector}},
    ]
    (tmp_path / f"_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    assert load_lake(tmp_path).frame.y.tolist() == [0, 1, 3, 4, 5, 6, 8, 9]
    assert load_lake(tmp_path, window={"column": "y", "last": 4}).frame.y.tolist() == [6, 8, 9]


def test_partition_that_resembles_a_temporary_name_is_read(tmp_path):
    write_file(tmp_path / "_temperature=20/state=order.pending/part.parquet", y=[1])
    assert load_lake(tmp_path).rows_read == 1

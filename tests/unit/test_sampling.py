"""Sampling: inclusion, weights, and invariance to the source's layout."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pandera.pandas as pandera
import pytest
from scipy.stats import kstest

import fsengine
from fsengine import DataError, Spec
from fsengine.execution.threads import limit_threads
from fsengine.io.sampling import reservoir
from fsengine.io.sampling.scan import Scanner
from fsengine.io.sampling.serialization import deserialize_reservoir, serialize_reservoir
from fsengine.io.task_inference import infer_task
from fsengine.preprocessing.loading import load_validated
from helpers import make_planted_frame

ROW_COUNT = 12_000


def make_frame(seed=0):
    frame, rng = make_planted_frame(ROW_COUNT, 3, seed), np.random.default_rng(seed)
    return frame.assign(n=np.arange(ROW_COUNT), word=rng.choice(["a", "bb", None], ROW_COUNT))


def load_sample(data, size=1000, threads=1, scanner=None, **fields):
    is_path = not isinstance(data, pd.DataFrame)
    source = {"sample": size} | ({"path": data} if is_path else {})
    with limit_threads(threads):
        spec = Spec.parse({"data": source, "target": "y"} | fields)
        return load_validated(None if is_path else data, spec, scanner=scanner)


def write_files(directory, frame, count, suffix="parquet", **options):
    directory.mkdir(exist_ok=True)
    for k, rows in enumerate(np.array_split(np.arange(len(frame)), count)):
        write = getattr(frame.iloc[rows], f"to_{suffix}")
        write(directory / f"part{k}.{suffix}", index=False, **options)
    return directory


@pytest.mark.parametrize("rare", [False, True])
def test_the_sample_ignores_layout_format_order_and_workers(tmp_path, rare):
    frame = make_frame()
    frame = frame.assign(y=(frame.y > 3.5).astype(int)) if rare else frame
    expected = load_sample(frame)
    assert (len(expected.frame), expected.rows_read, expected.weight is not None) == (
        1000,
        ROW_COUNT,
        rare,
    )
    shuffled = frame.sample(frac=1, random_state=1)
    for data, threads in [
        (write_files(tmp_path / "one", frame, 1, row_group_size=5000), 1),
        (write_files(tmp_path / "many", shuffled, 7), 3),
        (write_files(tmp_path / "text", shuffled, 5, "csv"), 2),
        (sorted((tmp_path / "many").iterdir())[::-1], 1),
    ]:
        actual = load_sample(data, threads=threads)
        assert actual.frame.n.tolist() == expected.frame.n.tolist()
        np.testing.assert_array_equal(actual.weight, expected.weight)
    assert set(load_sample(frame, seed=1).frame.n) != set(expected.frame.n)


def test_the_sample_is_uniform():
    frame = make_frame()
    sample = load_sample(frame).frame
    assert kstest(sample.n / ROW_COUNT, "uniform").pvalue > 0.01
    assert kstest(sample.y, frame.y).pvalue > 0.01


def test_the_default_is_a_number_of_cells(monkeypatch):
    assert reservoir.SAMPLE_CELLS > 1_000_000 * 101
    monkeypatch.setattr(reservoir, "SAMPLE_CELLS", 66_000)
    assert len(load_sample(make_frame(), None).frame) == 11_000
    assert len(load_sample(make_frame(), "all").frame) == ROW_COUNT


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("kind", ["class", "text", "event", "amount"])
def test_rare_rows_are_all_included_and_reweighted(tmp_path, kind, suffix):
    frame = make_frame()
    rare = (frame.n % 300 == 0) | (frame.n >= ROW_COUNT - 20)  # some occur only in the last file
    frame = frame.assign(
        y={"class": rare * 1, "text": rare.map(str) + "!", "amount": rare * frame.y**2}.get(
            kind, frame.y**2
        ),
        died=rare,
    )
    columns = {"event": "died"} if kind == "event" else {}
    loaded = load_sample(write_files(tmp_path, frame, 6, suffix), columns=columns)
    sample = loaded.frame.died.to_numpy()
    assert (len(sample), sample.sum()) == (1000, rare.sum())
    assert np.average(sample, weights=loaded.weight) == pytest.approx(rare.mean(), rel=0.1)


def test_balanced_classes_need_no_weights():
    frame = make_frame()
    assert load_sample(frame.assign(y=frame.y > 0.8)).weight is None


def test_groups_are_not_split_unless_too_few_fit(tmp_path):
    frame = make_frame().assign(shop=np.arange(ROW_COUNT) % 400, region=np.arange(ROW_COUNT) % 5)
    sample = load_sample(write_files(tmp_path, frame, 4), columns={"group": "shop"}).frame
    assert sample.shop.value_counts().tolist() == [30] * 33
    sample = load_sample(tmp_path, columns={"group": "region"}).frame
    assert (len(sample), sample.region.nunique()) == (1000, 5)


def test_every_period_is_covered():
    frame = make_frame().assign(week=np.maximum(np.arange(ROW_COUNT) // 2, 5990))
    loaded = load_sample(frame, columns={"time": "week"})
    assert set(loaded.frame.week) == set(frame.week)
    assert loaded.weight.sum() == pytest.approx(ROW_COUNT, rel=0.1)


def test_duplicate_rows_keep_their_proportions(tmp_path):
    flags = np.random.default_rng(0).random((ROW_COUNT, 3)) < [0.1, 0.5, 0.4]
    frame = pd.DataFrame(flags, columns=["a", "b", "y"])
    sample = load_sample(write_files(tmp_path / "few", frame, 3, row_group_size=700)).frame
    np.testing.assert_allclose(sample.mean(), frame.mean(), atol=0.05)
    assert sample.equals(load_sample(write_files(tmp_path / "other", frame, 3), threads=2).frame)


def test_autocorrelated_target_preserves_row_order():
    frame = make_frame()
    assert load_sample(frame.assign(y=frame.y.cumsum())).frame.n.is_monotonic_increasing


def test_unlabeled_rows_do_not_count_against_the_budget(tmp_path):
    frame = make_frame()
    frame.loc[frame.n % 4 > 0, "y"] = None
    assert load_sample(write_files(tmp_path, frame, 3)).frame.y.count() == 1000
    assert load_sample(tmp_path, 5000).frame.y.count() == 3000


@pytest.mark.parametrize("suffix", ["parquet", "csv", None])
def test_the_contract_holds_for_rows_outside_the_sample(tmp_path, suffix):
    frame = make_frame()
    frame.loc[[5, 6000, ROW_COUNT - 1], "c0"] = -77.125
    frame.loc[ROW_COUNT - 1, "n"] = 3
    data = write_files(tmp_path, frame, 4, suffix) if suffix else frame
    with pytest.raises(DataError) as error:
        load_sample(data, 50, expect={"c0": {"min": -10}, "n": {"unique": True}})
    assert "'c0' fails min: -10 in 3 rows" in str(error.value)
    assert "'n' fails unique in 2 rows" in str(error.value)
    schema = pandera.DataFrameSchema({"c0": pandera.Column(float, pandera.Check.gt(-10))})
    with pytest.raises(DataError, match=r"'c0' fails \w+ in 3 rows"):
        load_sample(data, 50, expect=schema)


def test_selection_reports_the_sample_size(tmp_path):
    selection = fsengine.select(
        {"path": write_files(tmp_path, make_frame(), 3), "sample": 800}, "y"
    )
    assert sorted(selection.features) == ["c0", "c1"]
    assert (selection.rows["read"], selection.rows["used"]) == (ROW_COUNT, 800)
    assert "12,000" in selection.source["notes"][0]


@pytest.mark.parametrize(
    ("levels", "task"),
    [
        ([0.5, 1.5], "classification"),
        ([0.5, 1.5, 2.5], "regression"),
        (range(1, 11), "classification"),
        (range(1, 12), "regression"),
    ],
)
def test_sampling_stratifies_only_inferred_classes(tmp_path, levels, task):
    target = np.resize(levels[1:], ROW_COUNT)
    target[-20:] = levels[0]
    assert infer_task(target, is_categorical=False) == task
    loaded = load_sample(write_files(tmp_path, make_frame().assign(y=target), 3))
    assert (loaded.weight is not None) == (task == "classification")


def test_few_rows_per_integer_are_inferred_as_regression():
    assert infer_task(np.arange(19) % 4, is_categorical=False) == "regression"
    assert infer_task(np.arange(20) % 4, is_categorical=False) == "classification"


def test_serialization_preserves_the_sample(tmp_path):
    class RoundTripScanner(Scanner):
        def sample_partitions(self, stream, plan):
            content = serialize_reservoir(super().sample_partitions(stream, plan))
            return deserialize_reservoir(content, plan)

    frame = make_frame()
    directory = write_files(tmp_path, frame.assign(y=frame.y > 3.5), 3)
    expected, actual = load_sample(directory), load_sample(directory, scanner=RoundTripScanner())
    pd.testing.assert_frame_equal(actual.frame, expected.frame)
    np.testing.assert_array_equal(actual.weight, expected.weight)
    with pytest.raises(DataError, match=r"'c0' fails max: -9 in 12,000 rows\n.*'y' fails unique"):
        expect = {"c0": {"max": -9}, "y": {"unique": True}}
        load_sample(directory, scanner=RoundTripScanner(), expect=expect)


@pytest.mark.parametrize("convert", [int, Decimal, lambda key: Decimal(key + 10**30)])
def test_groups_with_long_keys_are_not_merged(tmp_path, convert):
    keys = [convert(2**62 + k // 30) for k in range(ROW_COUNT)]
    directory = write_files(tmp_path, make_frame().assign(shop=keys), 3)
    sample = load_sample(directory, columns={"group": "shop"}).frame
    assert (sample.n // 30).value_counts().tolist() == [30] * 33


@pytest.mark.parametrize("kind", ["sentinel", "listed label", "marker", "weight"])
def test_unusable_rows_do_not_fill_the_sample(tmp_path, kind):
    frame = make_frame()
    is_usable, labels = frame.n % 8 == 0, (frame.y > 0).map({True: "yes", False: "no"})
    targets = {
        "sentinel": frame.y.where(is_usable, -999),
        "listed label": labels.where(is_usable, "pending"),
        "marker": labels.where(is_usable, " N/A").astype("category"),
    }
    frame = frame.assign(y=targets.get(kind, frame.y), weight=is_usable | (kind != "weight"))
    data = {"path": write_files(tmp_path, frame, 3), "sample": 1000, "missing": [-999, "pending"]}
    spec = Spec.parse({"data": data, "target": "y", "columns": {"weight": "weight"}})
    assert (load_validated(None, spec).frame.n % 8 == 0).tolist() == [True] * 1000


def test_marker_that_is_one_of_two_classes_is_sampled(tmp_path):
    frame = make_frame().assign(y=np.resize(["NA", "EU"], ROW_COUNT))
    assert set(load_sample(write_files(tmp_path, frame, 3)).frame.y) == {"NA", "EU"}

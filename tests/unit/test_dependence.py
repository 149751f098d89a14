"""Inference of groups and of serial dependence between rows."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.spatial.distance import cdist

import fsengine
from fsengine.inference.residual_model import ResidualModel
from fsengine.model_selection.splitters import get_cluster_ids, make_folds, make_unseeded_folds
from fsengine.pipeline.run import prepare_dataset
from fsengine.preprocessing.problem import Problem


def prepare_frame(frame, **fields):
    return prepare_dataset(frame, fsengine.Spec.parse({"target": "y", **fields}))


def make_iid_frame(rng, row_count=1200):
    frame = pd.DataFrame(rng.normal(size=(row_count, 5)), columns=list("abcde"))
    return frame.assign(proxy=frame.a + 0.1 * frame.b, y=frame.a + rng.normal(size=row_count))


def make_panel(rng, customer_count=150, group_size=8, within_sd=0.0):
    customer_ids = np.repeat(np.arange(customer_count), group_size)
    frame = pd.DataFrame(rng.normal(size=(customer_count, 4))[customer_ids], columns=list("abcd"))
    frame += within_sd * rng.normal(size=frame.shape)
    y = rng.normal(size=customer_count)[customer_ids] + rng.normal(size=len(customer_ids))
    return frame.assign(
        who=[f"c{k}" for k in customer_ids], usage=rng.normal(size=len(customer_ids)), y=y
    )


def make_random_walks(rng, row_count=500):
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)).cumsum(axis=0), columns=[*"abc", "y"])
    return frame.assign(y=frame.y + 3 * rng.normal(size=row_count))


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


def make_region_frame(rng, count):
    frame, region = make_iid_frame(rng), rng.integers(0, count, 1200)
    return frame.assign(
        region=[f"r{k}" for k in region], y=frame.y + rng.normal(size=count)[region]
    )


def make_age_frame(rng):
    frame, age = make_iid_frame(rng), rng.integers(18, 80, 1200)
    return frame.assign(age=age, born=2020 - age, premium=age**1.5, y=frame.y + age / 10)


def make_rating_frame(rng):
    ratings = (rng.normal(size=(1500, 1)) + rng.normal(0, 0.45, (1500, 7))).round().clip(-2, 2)
    return pd.DataFrame(ratings, columns=[*"abcdefy"])


def make_inactive_frame(rng):
    return make_iid_frame(rng).mul(rng.random(1200) < 0.5, axis=0)


def make_derived_frame(rng):
    frame = make_iid_frame(rng).eval("f = a * b").eval("g = a**2").eval("h = b**2")
    return frame.assign(y=frame.y + frame.f + np.sin(2 * frame.b))


def make_weight_frame(rng):
    frame, grams = make_iid_frame(rng), rng.integers(1000, 1200, 1200)
    return frame.assign(kg=grams / 1000, digit=grams % 7 / 7, y=frame.y + grams % 7)


INDEPENDENT_CASES = {
    "ratings": make_rating_frame,
    "rows of zeros": make_inactive_frame,
    "polynomial features": make_derived_frame,
    "a repeated measurement": make_weight_frame,
    "iid": make_iid_frame,
    "sorted by the target": lambda rng: make_iid_frame(rng).sort_values("y"),
    "sorted by class": lambda rng: (
        (f := make_iid_frame(rng)).assign(y=f.y > 0).sort_values(["y", "a"])
    ),
    "sorted by a cause": lambda rng: make_iid_frame(rng).sort_values("a"),
    "sorted by a date that is a cause": lambda rng: (
        make_iid_frame(rng).sort_values("a").assign(joined=pd.date_range("2020", periods=1200))
    ),
    "sorted by region": lambda rng: make_region_frame(rng, 8).sort_values("region"),
    "thirty regions": lambda rng: make_region_frame(rng, 30),
    "recodings of a number": make_age_frame,
    "rounded": lambda rng: make_iid_frame(rng).round(1),
}
GROUPED_CASES = {
    "with an id": (make_panel, 150),
    "shuffled, without an id": (lambda rng: shuffle_rows(make_panel(rng).drop(columns="who")), 150),
    "no column is fixed": (lambda rng: shuffle_rows(make_panel(rng, within_sd=1)), 150),
    "two rows each": (lambda rng: make_panel(rng, 400, 2), 400),
    "large shops": (lambda rng: shuffle_rows(make_panel(rng, 30, 100)), 30),
    "a tall table": (
        lambda rng: shuffle_rows(make_panel(rng, 10_000, 4).drop(columns="who")),
        10_000,
    ),
    "runs of coarse values": (lambda rng: make_panel(rng).drop(columns="who").round(0), 150),
}


@pytest.mark.parametrize("name", INDEPENDENT_CASES)
def test_no_dependence_is_inferred_for_independent_rows(name):
    for seed in range(3):
        dataset = prepare_frame(INDEPENDENT_CASES[name](np.random.default_rng(seed)))
        assert dataset.dependence == {"notes": []}
        assert dataset.table.group is None and dataset.table.sequence is None


@pytest.mark.parametrize("name", GROUPED_CASES)
def test_entities_are_held_out_unless_their_key_is_a_candidate(name):
    make_frame, count = GROUPED_CASES[name]
    dataset = prepare_frame(make_frame(np.random.default_rng(0)))
    assert dataset.dependence["entities"] == pytest.approx(count, rel=0.05)
    for train, valid in make_folds(dataset.table, 5, 0):
        shared_ids = {*dataset.table.group[train]} & {*dataset.table.group[valid]}
        assert bool(shared_ids) == ("who" in dataset.table.labels)


def test_series_is_inferred_from_row_order_or_a_date_column():
    frame = make_random_walks(np.random.default_rng(0))
    assert prepare_frame(frame).dependence["order_column"] is None
    dataset = prepare_frame(shuffle_rows(frame.assign(day=pd.date_range("2020", periods=500))))
    assert "'day'" in dataset.dependence["notes"][0]
    folds = make_folds(dataset.table, 5, 0)
    assert [np.ptp(dataset.table.sequence[fold.valid]) for fold in folds] == [99] * 5


def test_random_walks_are_a_series_and_a_sorted_grid_is_spatial():
    for seed in range(5):
        walks = np.random.default_rng(seed).normal(size=(500, 9)).cumsum(axis=0)
        assert prepare_frame(pd.DataFrame(walks, columns=[*"abcdefghy"])).dependence["serial"]
    grid = np.indices((24, 24)).reshape(2, -1).T / 24
    assert (
        "coordinates" in prepare_frame(make_field_frame(np.random.default_rng(0), grid)).dependence
    )


def test_date_that_is_fixed_for_each_group_is_no_order():
    frame = make_panel(np.random.default_rng(0))
    frame["born"] = pd.date_range("1990", periods=150).repeat(8)
    assert prepare_frame(frame, columns={"group": "who"}).table.sequence is None


def test_spec_overrides_inference():
    frame = make_panel(np.random.default_rng(0)).assign(shop=np.arange(1200) % 5)
    assert prepare_frame(frame, dependence="none").table.group is None
    assert prepare_frame(frame, columns={"group": "shop"}).table.group.max() == 4


def test_method_without_group_support_runs_on_inferred_groups():
    frame = make_panel(np.random.default_rng(0), 60, 4)
    selection = fsengine.select(frame.assign(y=frame.y + 2 * frame.usage), "y", search="forward")
    assert selection.dependence["entities"] == 60
    assert selection.features == ["usage"]


def test_composite_group_identifies_each_combination():
    frame = make_iid_frame(np.random.default_rng(0))
    frame = frame.assign(shop=np.arange(1200) % 4, item=np.array([*"uvwxy"] * 240))
    dataset = prepare_frame(frame, columns={"group": ["shop", "item"]})
    assert (pd.factorize(dataset.table.group)[0] == np.arange(1200) % 20).all()
    assert {*dataset.ignored} == {"shop", "item"}
    with pytest.raises(fsengine.DataError, match=r"\['shop', 'item'\] has missing values in 300"):
        prepare_frame(
            frame.assign(shop=frame.shop.replace(0, np.nan)), columns={"group": ["shop", "item"]}
        )


def assert_same_partition(dataset, expected_ids):
    pairs = set(zip(dataset.table.group, expected_ids[dataset.source_rows], strict=True))
    assert len(pairs) == len(set(dataset.table.group)) == len(set(expected_ids))


def test_copies_are_kept_in_one_fold_and_tested_once():
    rng = np.random.default_rng(0)
    frame, ids = make_iid_frame(rng, 200), rng.permutation(np.r_[:200, rng.integers(0, 80, 300)])
    dataset = prepare_frame(frame.iloc[ids].reset_index(drop=True))
    assert (dataset.dependence["copies"], dataset.table.row_count) == (300, 500)
    assert_same_partition(dataset, ids)
    for train, valid in make_unseeded_folds(dataset.table, 5):
        assert not {*dataset.table.group[train]} & {*dataset.table.group[valid]}
    copied, distinct = (fsengine.select(each, "y").columns for each in (frame.iloc[ids], frame))
    p_values = [each.set_index("column").p_value.sort_index() for each in (copied, distinct)]
    np.testing.assert_allclose(*np.log(p_values), rtol=1e-3)


def test_copies_are_found_in_a_table_of_few_possible_rows():
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (300, 6)), columns=[*"abcdey"])
    assert prepare_frame(frame).dependence == {"notes": []}
    assert prepare_frame(pd.concat([frame] * 3)).dependence["copies"] == 600


def test_replicates_are_clustered_whatever_the_names_and_the_order():
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(45), np.arange(45) % 5 + 3)
    frame = pd.DataFrame(rng.normal(size=(45, 20))[ids] + rng.normal(0, 0.3, (len(ids), 20)))
    frame = frame.add_prefix("m").assign(y=rng.normal(size=45)[ids])
    dataset = prepare_frame(frame)
    assert_same_partition(dataset, ids)
    renamed = frame.rename(columns=lambda name: name[::-1])
    assert (prepare_frame(shuffle_rows(renamed)).table.group == dataset.table.group).all()


def test_interpolated_rows_are_identified():
    rng = np.random.default_rng(0)
    real, (starts, ends) = rng.normal(size=(240, 6)), rng.integers([0, 20], [20, 40], (150, 2)).T
    synthetic = real[starts] + rng.uniform(0.05, 0.95, (150, 1)) * (real[ends] - real[starts])
    frame = pd.DataFrame(np.r_[real, synthetic].round(5)).add_prefix("m")
    dataset = prepare_frame(frame.assign(y=~np.isin(np.arange(390), np.arange(40, 240))))
    is_real = dataset.source_rows < 240
    assert dataset.table.is_original[is_real].all()
    assert dataset.table.is_original[~is_real].mean() < 0.1


def make_field_frame(rng, points=None):
    points = rng.random((300, 2)) if points is None else points
    weights = np.exp(-cdist(points, rng.random((150, 2)), "sqeuclidean") / 0.02)
    frame = pd.DataFrame(weights @ rng.normal(size=(150, 5)), columns=[*"abcdy"])
    return frame.assign(u=points[:, 0], v=points[:, 1], y=frame.y + rng.normal(size=len(frame)))


def test_spatial_fields_are_tested_with_their_autocorrelation():
    rejections = {"auto": 0, "none": 0}
    for seed, setting in itertools.product(range(8), rejections):
        dataset = prepare_frame(make_field_frame(np.random.default_rng(seed)), dependence=setting)
        assert setting == "none" or dataset.dependence["coordinates"] == ["u", "v"]
        tester = Problem.from_dataset(dataset).get_cached(ResidualModel).make_tester((), ())
        rejections[setting] += np.sum(tester.test_columns(np.arange(4)) < np.log(0.01))
    assert rejections["auto"] <= 2 and rejections["none"] >= 16, rejections


@pytest.mark.parametrize("autocorrelation, expected_size", [(0, 1), (0.9, 122)])
def test_batch_size_follows_the_autocorrelation(autocorrelation, expected_size):
    """For AR(1), the optimal size is (n × (2r / (1 − r²))²)^(1/3), with r the autocorrelation."""
    noise = np.random.default_rng(0).normal(size=(2, 20_000))
    frame = pd.DataFrame({"a": noise[0], "y": lfilter([1], [1, -autocorrelation], noise[1])})
    table = prepare_frame(frame.assign(day=frame.index), columns={"time": "day"}).table
    assert np.bincount(get_cluster_ids(table))[0] == pytest.approx(expected_size, rel=0.5, abs=3)

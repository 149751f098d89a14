"""The default method's invariance, frequencies and size rule, and the agreement of its outputs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fsengine
from fsengine.auto.design import Design
from fsengine.auto.ridge import RidgeState
from fsengine.auto.size import SizeRule
from fsengine.model_selection.splitters import make_unseeded_folds
from fsengine.preprocessing.table import ColumnKind, Table
from helpers import get_verdict, make_noise_frame

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_proxy_frame(seed=0, row_count=900):
    """Two causes of a class, each with five noisy proxies; a flag with tied levels; noise."""
    frame, rng = make_noise_frame(row_count, 5, seed)
    for k in range(10):
        frame[f"proxy{k}"] = (frame[f"c{k % 2}"] + 0.8 * rng.normal(size=row_count)).round()
    frame["shift"] = rng.permutation(np.resize(["early", "late", "night"], row_count))
    logit = frame.c0 - frame.c1 + (frame["shift"] == "night")
    return frame.assign(y=rng.random(row_count) < expit(logit))


@pytest.fixture(scope="module")
def proxy_selection():
    return fsengine.select(make_proxy_frame(), "y")


def test_proxies_are_not_selected_and_causes_are_frequent(proxy_selection):
    frequency = proxy_selection.columns.set_index("column").frequency
    assert set(proxy_selection.features) == {"c0", "c1", "shift"}
    assert frequency[["c0", "c1"]].min() > 0.9
    assert frequency.drop(proxy_selection.features).max() < 0.5
    assert frequency.sum() == pytest.approx(3)


@pytest.mark.parametrize("seed", range(2))
def test_names_and_order_of_columns_and_rows_change_nothing(proxy_selection, seed):
    frame, rng = make_proxy_frame(), np.random.default_rng(seed)
    names = dict(zip(frame.columns, map("v{}".format, rng.permutation(99)), strict=False))
    shuffled = frame.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    selection = fsengine.select(shuffled.rename(columns=names), names["y"])
    assert selection.ranking == [names[label] for label in proxy_selection.ranking]
    assert selection.path.score.tolist() == proxy_selection.path.score.tolist()


def test_deleting_a_row_moves_few_others_between_folds():
    def get_folds(frame):
        values = [frame[label].to_numpy() for label in ("c0", "c1")]
        table = Table(["c0", "c1"], values, [ColumnKind.NUMBER] * 2, frame.c2.to_numpy(), 0)
        folds = make_unseeded_folds(table, 5)
        return {row: k for k, fold in enumerate(folds) for row in frame.index[fold.valid]}

    frame = make_noise_frame(1000)[0]
    before, after = get_folds(frame), get_folds(frame.iloc[1:])
    assert sum(before[row] != fold for row, fold in after.items()) < 30


def test_same_near_copy_represents_its_group_in_every_sample():
    for seed in range(5):
        frame, rng = make_noise_frame(500, 2, seed)
        length, errors = 5 + rng.normal(size=500), 0.03 * rng.normal(size=(2, 500))
        frame = frame.assign(meters=length + errors[0], centimeters=100 * (length + errors[1]))
        selection = fsengine.select(frame.assign(y=length + rng.normal(size=500)), "y")
        assert selection.interchangeable == {"meters": ["centimeters"]}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"goal": "all-relevant", "size": {"max": 6}},
        {"size": 5},
        {"search": "backward", "fitness": "r2", "size": {"max": 6}},
        {"search": "forward", "fitness": "bic", "confirm": False},
    ],
)
def test_features_path_and_ranking_agree(fields):
    selection = fsengine.select(make_proxy_frame(1, 450), "y", **fields)
    size = len(selection.features)
    assert selection.features == selection.at(size) == selection.ranking[:size]
    assert selection.path.set_index("size").features[size] == selection.features


def test_at_keeps_a_together_group_whole():
    frame, rng = make_noise_frame(400)
    frame["y"] = 3 * frame.c3 + frame.c4 + rng.normal(size=400)
    selection = fsengine.select(frame, "y", columns={"together": {"xyz": ["c1", "c2", "c3"]}})
    counts = [len({"c1", "c2", "c3"}.intersection(selection.at(k))) for k in range(7)]
    assert counts == [0, 0, 0, 3, 3, 3, 3]


def test_strongest_feature_is_first_beside_its_near_copy():
    frame, rng = make_noise_frame(400)
    frame["copy"] = 2 * frame.c4 + 0.05 * rng.normal(size=400)
    frame["y"] = 4 * frame.c4 + frame.c1 + rng.normal(size=400)
    assert fsengine.select(frame, "y", goal="all-relevant").features == ["c4", "c1", "copy"]


def test_ranking_is_conditional_on_the_forced_columns():
    frame, rng = make_noise_frame(1000)
    frame = frame.assign(**{f"proxy{k}": frame.c0 + 0.4 * rng.normal(size=1000) for k in range(6)})
    frame["y"] = 4 * frame.c0 + 0.25 * frame.c1 + rng.normal(size=1000)
    assert fsengine.select(frame, "y", columns={"force": ["c0"]}).features == ["c0", "c1"]


def test_summary_of_the_causes_is_dropped_once_they_have_entered():
    frame, rng = make_noise_frame(1500, 4)
    total = frame.sum(axis=1)
    frame = frame.assign(summary=total + rng.normal(size=1500), y=total + rng.normal(size=1500))
    selection = fsengine.select(frame, "y")
    assert (selection.at(1), sorted(selection.features)) == (["summary"], ["c0", "c1", "c2", "c3"])
    assert get_verdict(selection, "summary").frequency < 0.2


def test_only_marker_of_a_rare_class_is_kept():
    frame, rng = make_noise_frame(8000, 3)
    classes = np.digitize(frame.c0 + 0.2 * rng.normal(size=8000), [-1, -0.3, 0.3, 1])
    classes[:12], frame.loc[:11, "c1"] = 9, frame.c1[:12] + 5
    assert fsengine.select(frame.assign(y=classes), "y").features == ["c0", "c1"]


@pytest.mark.parametrize(
    ("skills", "significant_size", "expected"),
    [
        ({1: 0.1, 2: 0.2, 3: 0.3, 4: 0.3, 7: 0.299, 10: 0.3}, 3, 3),
        ({1: 0.99, 2: 0.9915}, 1, 2),
        ({1: 0.3, 2: 0.305}, 1, 1),
        ({1: 0.3, 2: 0.305}, 2, 2),
    ],
    ids=["corner", "much of the remaining loss", "one lucky item", "one significant item"],
)
def test_size_rule(skills, significant_size, expected):
    assert SizeRule(0.005, 1000, False).choose_subset_size(skills, significant_size) == expected


@pytest.mark.parametrize("seed", range(3))
def test_incremental_ridge_matches_a_direct_solution(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, 12)) + 3 * rng.normal(size=(200, 1))
    y = x[:, :4] @ rng.normal(size=(4, 2)) + rng.normal(size=(200, 2))
    blocks, block_ids = [*((k,) for k in range(6)), ()], np.arange(12) // 2
    moments = x.T @ x / 200, x.T @ y / 200, (y**2).sum() / 200
    design = Design(tuple(range(6)), blocks, block_ids, np.ones(12, bool), x[0], *moments, 200)
    state = RidgeState(design)
    for item in rng.integers(6, size=30).tolist():
        if item in state.items:
            state.remove_item(item)
        else:
            state.add_items([item])
        active = x[:, np.isin(block_ids, state.items)]
        beta = np.linalg.solve(active.T @ active + np.eye(active.shape[1]), active.T @ y)
        objective = ((y - active @ beta) ** 2).sum() + (beta**2).sum()
        assert state.unexplained == pytest.approx(objective / 200)


def test_score_is_not_optimistic_on_a_wide_table():
    """One cause explains half of the variance; the other seven features only fit the noise."""
    frame, rng = make_noise_frame(100, 400)
    frame = pd.concat([frame, (frame.c0 + rng.normal(size=100)).rename("y")], axis=1)
    assert 0.2 < fsengine.select(frame, "y", size=8).score < 0.55

"""End-to-end tests on inputs that commonly break feature selectors."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import fsengine
from fsengine import DataError, Selection, SpecError
from helpers import get_verdict, make_noise_frame, make_planted_frame


def select_features(frame, **fields):
    return fsengine.select(frame, "y", **fields)


def test_category_names_do_not_affect_the_selection():
    frame, rng = make_noise_frame()
    level = rng.integers(0, 6, 600)
    frame["y"] = level % 2 * 2 + rng.normal(size=600)
    first = select_features(frame.assign(kind=np.array(list("abcdef"))[level]))
    second = select_features(frame.assign(kind=pd.Categorical(np.array(list("zqAxkm"))[level])))
    assert first.features == second.features == ["kind"]
    assert first.score == second.score


def test_informative_missingness_is_selected():
    frame, rng = make_noise_frame()
    frame.loc[rng.random(600) < 0.3, "c2"] = np.nan
    selection = select_features(frame.assign(y=frame.c2.isna() + rng.normal(size=600)))
    assert (selection.features, selection.rows["used"]) == (["c2"], 600)


def test_constant_and_empty_columns_with_very_rare_positives():
    frame = make_noise_frame(10_000, 4)[0].assign(
        constant=7, empty=np.nan, y=np.arange(10_000) % 1000 == 7
    )
    selection = select_features(frame, search="forward")
    assert [get_verdict(selection, name).reason for name in ("constant", "empty")] == [
        "constant",
        "empty",
    ]
    assert np.isfinite(selection.history.score).all()
    assert selection.features == []


@pytest.mark.parametrize("search", ["auto", "annealing"])
def test_one_of_two_duplicate_columns_is_selected_and_the_other_is_its_substitute(search):
    selection = select_features(
        make_planted_frame(2000).assign(duplicate=lambda f: f.c0), search=search
    )
    (selected,) = set(selection.features) - {"c1"}
    (omitted,) = {"c0", "duplicate"} - {selected}
    assert "c1" in selection.features
    assert get_verdict(selection, selected).stand_ins == [omitted]
    assert get_verdict(selection, omitted).redundant_with == selected


def test_ids_and_counters_are_set_aside_but_a_unique_float_is_not():
    frame = make_planted_frame(causes=1).assign(key=[f"k{n}x" for n in range(600)], row=range(600))
    selection = select_features(frame)
    assert (selection.features, selection.warnings) == (["c0"], [])
    assert {get_verdict(selection, name).verdict for name in ("key", "row")} == {"set aside"}
    drifting = select_features(frame.assign(y=frame.y + frame.row / 200))
    assert "'row' predicts the target" in drifting.warnings[0]


def test_class_label_encoding_does_not_affect_the_selection():
    frame = make_planted_frame()
    is_positive = frame.y > 0.5
    selections = [
        select_features(frame.assign(y=y))
        for y in (is_positive, is_positive * 1, np.where(is_positive, "yes", "no"))
    ]
    assert len({(tuple(each.features), each.score) for each in selections}) == 1
    assert sorted(selections[0].features) == ["c0", "c1"]


def test_duplicated_rows_do_not_make_noise_significant():
    selection = select_features(pd.concat([make_planted_frame(300, 30)] * 4))
    assert (sorted(selection.features), selection.dependence["copies"]) == (["c0", "c1"], 900)


def test_naturally_equal_rows_are_retained():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (5000, 4))).add_prefix("c")
    selection = select_features(frame.assign(y=rng.random(5000) < 0.4 + 0.1 * frame.c2))
    assert (selection.features, selection.rows["used"]) == (["c2"], 5000)


def test_rows_without_a_target_are_dropped_and_counted():
    frame = make_planted_frame()
    frame.loc[:49, "y"] = np.nan
    assert select_features(frame).rows == {"read": 600, "without_target": 50, "used": 550}


def test_a_cause_of_rare_positives_is_found():
    frame, rng = make_noise_frame(3000)
    frame["y"] = frame.c3 + rng.logistic(size=3000) > 4
    assert select_features(frame).features == ["c3"]
    fitness = {"kind": "lightgbm", "folds": 3, "params": {"n_estimators": 15, "num_leaves": 3}}
    assert select_features(frame, search="forward", fitness=fitness).features == ["c3"]


def test_insufficient_data_selects_nothing_or_raises():
    frame = make_noise_frame(200)[0].assign(y=np.arange(200) < 3)
    assert (
        select_features(frame).features
        == select_features(frame, search="forward", fitness="r2").features
        == []
    )
    with pytest.raises(DataError, match="is constant"):
        select_features(frame.assign(y=1))
    with pytest.raises(DataError, match="only 5 rows"):
        select_features(frame.head(5))


def test_labels_with_special_characters_round_trip():
    names = {"c0": "größe, [cm]", "c1": 'a:"b" {é}'}
    selection = Selection.from_json(
        select_features(make_planted_frame().rename(columns=names)).to_json()
    )
    assert set(selection.features) == set(names.values())


def test_integer_names_stay_integers():
    selection = fsengine.select(make_planted_frame().set_axis(range(10, 17), axis=1), 16)
    assert sorted(Selection.from_json(selection.to_json()).features) == [10, 11]


def test_duplicate_labels_are_rejected(tmp_path, cli):
    frame = make_planted_frame().rename(columns={"c1": "c0"})
    with pytest.raises(DataError, match="named 'c0'"):
        fsengine.select(frame, "y")
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert "'c0 (1)', 'c0 (2)'" in cli("select", tmp_path / "t.csv", "--target", "c0", status=2)[1]


def test_extension_dtypes_are_selected_and_apply_returns_the_exact_slice():
    frame = make_planted_frame(1500, 7, causes=5)
    frame["c0"] = (frame.c0 * 9).round().astype("Int64").mask(frame.c6 > 2)
    frame["c1"] = pd.qcut(frame.c1, 4, labels=list("abcd"))
    frame["c2"] = [Decimal(f"{value:.2f}") for value in frame.c2]
    frame["c3"] = pd.Timestamp("2020", tz="Europe/Oslo") + pd.to_timedelta(frame.c3 * 90, "D")
    frame["c4"] = frame.c4.mask(frame.c4.abs() > 2.5, frame.c4 * np.inf)
    frame.index = [f"row {n % 7}" for n in range(1500)]
    before, selection = frame.copy(), select_features(frame)
    assert sorted(selection.features) == ["c0", "c1", "c2", "c3", "c4"]
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(selection.apply(frame), before[selection.features])


def test_noise_that_is_fixed_for_each_customer_is_not_selected():
    rng, customer_ids = np.random.default_rng(0), np.repeat(np.arange(40), 5)
    frame = make_noise_frame(200)[0].assign(
        customer=customer_ids, fixed=rng.normal(size=40)[customer_ids]
    )
    frame["y"] = (rng.random(40) < 0.5)[customer_ids]
    assert select_features(frame.drop(columns="customer"), dependence="none").features == ["fixed"]
    assert select_features(frame, columns={"group": "customer"}).features == []


def test_spurious_trend_correlation_is_not_selected():
    frame, rng = make_noise_frame(800, 3, seed=2)
    frame = frame.cumsum().assign(week=range(800), shock=rng.normal(size=800))
    frame["y"] = rng.normal(size=800).cumsum() + frame.shock
    assert select_features(frame, dependence="none").features != ["shock"]
    shuffled = frame.sample(frac=1, random_state=0)
    assert select_features(shuffled, columns={"time": "week"}).features == ["shock"]


def test_zero_weight_rows_have_no_effect():
    frame, rng = make_noise_frame(1000)
    frame["w"] = np.arange(1000) % 2
    frame["y"] = np.where(frame.w, frame.c0, frame.c1) + rng.normal(size=1000)
    assert select_features(frame, columns={"weight": "w"}).features == ["c0"]
    unweighted = select_features(frame[frame.w > 0].drop(columns="w"))
    assert select_features(frame, columns={"weight": "w"}).features == unweighted.features


def test_leaks_are_flagged_excluded_or_rejected():
    frame = make_planted_frame().assign(y=lambda f: f.y > 1)
    dates = pd.Series(pd.date_range("2024", periods=600)).where(frame.y)
    frame = frame.assign(cancel_date=dates, copy=frame.y)
    assert set(select_features(frame).leaks) == {"cancel_date", "copy"}
    assert sorted(select_features(frame, leaks="exclude").features) == ["c0", "c1"]
    with pytest.raises(DataError, match="'cancel_date': whether it is filled"):
        select_features(frame, leaks="fail")


@pytest.mark.parametrize("fitness", ["r2", "information"])
def test_backward_search_keeps_all_parts_of_a_sum(fitness):
    frame = make_noise_frame(3000, 3)[0].assign(y=lambda f: f.sum(axis=1))
    assert sorted(select_features(frame, search="backward", fitness=fitness).features) == [
        "c0",
        "c1",
        "c2",
    ]


@pytest.mark.parametrize("search", ["auto", "annealing"])
def test_column_order_and_worker_count_do_not_affect_the_selection(search):
    frame = make_planted_frame(columns=10)
    first = fsengine.select(frame, "y", search=search, runner={"workers": 1})
    second = select_features(frame.iloc[:, ::-1], search=search, runner={"workers": 2})
    assert first.features == second.features
    pd.testing.assert_frame_equal(first.history, second.history, check_exact=True)


def test_exhaustive_search_of_76_columns_is_rejected():
    with pytest.raises(SpecError, match=f"{2**76:,} subsets.*screen"):
        select_features(make_planted_frame(columns=76), search="exhaustive")


def test_genetic_search_of_3000_columns_respects_max_size():
    selection = fsengine.select(
        make_planted_frame(400, 3000), "y", search="genetic", size={"max": 5}
    )
    assert selection.history["size"].max() == 5
    assert sorted(selection.features) == ["c0", "c1"]


def test_progress_shows_the_best_so_far_and_the_time_left(monkeypatch):
    """With a small MAX_CHUNK_SECONDS, a short search reports progress as often as a long one."""
    monkeypatch.setattr("fsengine.execution.evaluator.MAX_CHUNK_SECONDS", 0.005)
    updates, search = [], {"kind": "annealing", "steps": 3000}
    selection = select_features(
        make_planted_frame(columns=40), search=search, progress=updates.append
    )
    assert updates[0].seconds_left is None  # nothing has been timed yet
    estimates = [update for update in updates if update.seconds_left is not None]
    assert {"c0", "c1"} <= set(estimates[-1].best_features)
    assert estimates[-1].best_score <= selection.score
    assert all(update.seconds_left > 0 for update in estimates)

"""Categories with many levels, integer codes, calendar parts and consecutive numbers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr

import fsengine
from fsengine.model_selection.target_encoding import TargetEncoding
from fsengine.pipeline.run import prepare_dataset
from fsengine.preprocessing.factors import Part
from fsengine.preprocessing.problem import Problem
from fsengine.spec import Spec

ROW_COUNT = 1500


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def frame(rng):
    """`y` is `a` plus noise of variance 1."""
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "y"])
    return frame.assign(y=frame.y + frame.a)


def make_problem(frame, **columns):
    spec = Spec(target="y", columns=columns, dependence="none")
    return Problem.from_dataset(prepare_dataset(frame, spec))


def find_parts(frame, **columns):
    problem = make_problem(frame, **columns)
    return {problem.table.labels[j]: parts for j, parts in TargetEncoding(problem).parts.items()}


@pytest.mark.parametrize("dtype", ["category", "int64", "Float64"])
def test_many_small_levels_score_near_the_best_predictor(frame, rng, dtype):
    codes = rng.permutation(ROW_COUNT) // 5
    frame = frame.assign(x=pd.Series(37 * codes, dtype=dtype), y=frame.y + 3 * frame.a)
    frame["y"] += rng.normal(0, 3, 300)[codes]
    selection = fsengine.select(frame, "y")
    assert sorted(selection.features) == ["a", "x"]
    # The mean of a level's four other rows has a quarter of the noise's variance.
    best = 1 - 1.25 / frame.y.var()
    assert best - 0.025 < selection.metric["selected"] < best + 0.005
    reason = next(row["reason"] for row in selection.verdicts if row["column"] == "x")
    assert ("as categories" in reason) == (dtype != "category")
    assert selection.columns.contribution.min() > 0.25


def test_levels_separate_several_classes(frame, rng):
    codes = rng.integers(150, size=ROW_COUNT)
    classes = np.where(rng.random(ROW_COUNT) < 0.9, codes % 5, rng.integers(5, size=ROW_COUNT))
    selection = fsengine.select(frame.assign(x=pd.Categorical(codes), y=classes), "y")
    assert selection.features == ["x"]
    assert selection.metric["selected"] > 0.92  # the true classes of the levels give 0.95


@pytest.mark.parametrize(
    ("effect", "part"),
    [
        (lambda dates: dates.hour < 6, Part.HOUR),
        (lambda dates: dates.day_of_week == 0, Part.WEEKDAY),
        (lambda dates: dates.month == 12, Part.MONTH),
    ],
)
def test_date_is_selected_for_its_part_and_its_trend(frame, rng, effect, part):
    years = rng.uniform(0, 4, ROW_COUNT)
    dates = pd.Timestamp("1968") + pd.to_timedelta(365 * years, "D")
    frame = frame.assign(x=dates.where(frame.index % 99 > 0), y=frame.y + years + 4 * effect(dates))
    selection = fsengine.select(frame, "y")
    assert sorted(selection.features) == ["a", "x"]
    assert selection.metric["selected"] == pytest.approx(1 - 1 / frame.y.var(), abs=0.04)
    assert any(f"through its {part} (" in row["reason"] for row in selection.verdicts)


@pytest.mark.parametrize("effect", [np.square, np.sign, np.zeros_like])
def test_whole_numbers_with_a_smooth_effect_are_no_codes(frame, rng, effect):
    x = rng.integers(-50, 50, ROW_COUNT)
    assert not find_parts(frame.assign(x=x, y=frame.y + 3 * effect(x / 30)))


def test_levels_of_a_hazard_are_found(frame, rng):
    codes = rng.integers(100, size=ROW_COUNT)
    times = rng.exponential(np.exp(rng.normal(0, 0.6, 100)[codes]))
    frame = frame.assign(x=pd.Categorical(codes), y=times, died=frame.b < 0.5)
    assert find_parts(frame, event="died") == {"x": [Part.LEVELS]}


def test_attribute_of_groups_does_not_memorize_them(frame, rng):
    group = np.arange(ROW_COUNT) // 10
    frame = frame.assign(x=rng.permutation(150)[group], y=frame.y + rng.normal(0, 2, 150)[group])
    assert find_parts(frame) == {"x": [Part.CODES]}
    assert not find_parts(frame.assign(group=group), group="group")


def test_ordered_statistics_have_the_null_variance_of_any_column(rng):
    codes = pd.Categorical(rng.integers(100, size=400))
    problem = make_problem(pd.DataFrame({"x": codes, "y": rng.normal(size=400)}))
    z_scores = []
    for y in rng.normal(size=(200, 400)):
        encoding = TargetEncoding(replace(problem, table=replace(problem.table, target=y)))
        encoding.parts = {0: [Part.LEVELS]}
        z_scores.append(20 * pearsonr(encoding.ordered_table.values[0], y).statistic)
    assert np.mean(np.square(z_scores)) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("role", ["time", "split"])
def test_statistics_ignore_the_targets_of_the_last_held_out_rows(rng, role):
    codes, is_last = rng.integers(100, size=ROW_COUNT), np.arange(ROW_COUNT) >= 0.9 * ROW_COUNT
    frame = pd.DataFrame({"x": pd.Categorical(codes), "y": codes % 2 + rng.normal(size=ROW_COUNT)})
    frame["role"] = is_last if role == "split" else np.arange(ROW_COUNT)
    statistics = []
    for _ in range(2):
        table = TargetEncoding(make_problem(frame, **{role: "role"})).cross_fitted_table
        statistics.append(table.values[table.column_indices["x"]])
        frame.loc[is_last, "y"] = rng.permutation(frame.y[is_last])
    assert np.count_nonzero(statistics[0] % 1) > 0.95 * ROW_COUNT
    assert np.sort(statistics[0]) == pytest.approx(np.sort(statistics[1]))


@pytest.mark.parametrize(
    ("label", "start", "target", "is_candidate"),
    [
        ("year", 1901, lambda f: f.y, True),
        ("day", 0, lambda f: f.y + f.index / 300, True),
        ("day", 0, lambda f: f.y, False),
        ("user_id", 1901, lambda f: f.y + f.index / 300, False),
        ("number", 1901, lambda f: np.sort(f.y), False),
        ("number", 1, lambda f: np.sort(f.y.to_numpy().reshape(3, -1) > 0).ravel(), False),
    ],
    ids=["year", "trend", "row number", "id", "sorted", "sorted classes in three files"],
)
def test_consecutive_numbers_are_candidates_unless_they_count_rows(
    frame, label, start, target, is_candidate
):
    frame = frame.assign(y=target(frame), **{label: frame.index + start})
    assert (label in make_problem(frame).table.labels) == is_candidate

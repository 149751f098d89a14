"""Keys as candidates, and the comparison of the list with all columns."""

import numpy as np
import pytest

import fsengine.pipeline.auto
from helpers import make_noise_frame

SERIES = {"time": "week", "group": ["shop", "item"]}


def make_sales():
    """Variances: 9 for the item, 1 for c0, and 1 for the noise. The shop has no effect."""
    frame, rng = make_noise_frame(1200, 3)
    week, shop, item = np.unravel_index(np.arange(1200), (100, 3, 4))
    y = 6 * (item % 2) + frame.c0 + rng.normal(size=1200)
    return frame.assign(week=week, shop=shop, item=item, y=y)


def make_visits():
    """Variances: 4 for the patient, and 1 each for the patient's age, c0 and the noise."""
    frame, rng = make_noise_frame(1500, 3)
    ids = np.repeat(np.arange(150), 10)
    age, lucky, level = rng.normal(size=(3, 150))[:, ids]
    y = 2 * level + age + frame.c0 + rng.normal(size=1500)
    return frame.assign(patient=[f"p{k}" for k in ids], age=age, lucky=lucky, y=y)


def test_only_the_informative_part_of_a_series_key_is_selected():
    frame = make_sales()
    selection = fsengine.select(frame, "y", columns=SERIES)
    assert (set(selection.features), selection.warnings) == ({"item", "c0"}, [])
    assert selection.score == pytest.approx(10 / 11, abs=0.03)
    assert selection.dependence["score_new_entities"] < 0.2
    assert selection.at(1) == ["item"]
    assert fsengine.Selection.from_json(selection.to_json()).rules(frame) is not None
    assert fsengine.select(frame, "y", columns=SERIES, size=1).features == ["item"]


def test_ignored_series_key_is_no_candidate():
    selection = fsengine.select(make_sales(), "y", columns=SERIES | {"ignore": ["shop", "item"]})
    assert selection.features == ["c0"]


def test_inferred_key_joins_the_causes_and_both_scores_are_given():
    selection = fsengine.select(make_visits(), "y")
    assert set(selection.features) == {"patient", "age", "c0"}
    assert 5 / 7 < selection.score < 6 / 7
    assert selection.dependence["score_new_entities"] == pytest.approx(2 / 7, abs=0.1)
    (warning,) = selection.warnings
    assert "'patient'" in warning and "columns.group" in warning


@pytest.mark.parametrize("roles", [{}, {"group": "patient", "time": "visit"}])
def test_key_of_a_fixed_label_is_no_feature(roles):
    frame = make_visits().assign(visit=np.arange(1500) % 10)
    frame["y"] = frame.groupby("patient").y.transform("mean") > 0
    selection = fsengine.select(frame, "y", columns=roles, leaks="warn")
    assert "patient" not in selection.features
    assert selection.metric["all_columns"] < 0.85


def test_shortfall_is_reported_with_both_scores_and_its_columns():
    frame, rng = make_noise_frame(700, 100)
    frame["y"] = frame.iloc[:, :80].sum(axis=1) / 9 + rng.normal(size=700)
    selection = fsengine.select(frame, "y")
    (warning,) = selection.warnings
    assert f"{selection.score:.2f}" in warning and f"{selection.score_all_columns:.2f}" in warning
    named = [j for j in range(100) if f"'c{j}'" in warning]
    assert len(named) == 5 and max(named) < 80


def test_column_that_the_path_missed_is_recovered(monkeypatch):
    compute_path = fsengine.pipeline.auto.compute_selection_path

    def omit_c1(problem, evidence, eligible, *arguments, **options):
        eligible = set(eligible) - {problem.table.column_indices["c1"]}
        return compute_path(problem, evidence, eligible, *arguments, **options)

    monkeypatch.setattr(fsengine.pipeline.auto, "compute_selection_path", omit_c1)
    frame, rng = make_noise_frame()
    selection = fsengine.select(frame, frame.c0 + frame.c1 + rng.normal(size=len(frame)))
    assert (set(selection.features), selection.warnings) == ({"c0", "c1"}, [])

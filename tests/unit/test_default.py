"""The default method: its features, its selection path and its verdicts."""

import re
import time

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests

import fsengine
from fsengine.auto.size import SizeRule
from fsengine.demo import churn
from fsengine.inference import multiple_testing
from fsengine.result.tradeoff import is_honest
from fsengine.spec import defaults
from fsengine.spec.defaults import MARGINAL_ALPHA_FRACTION, MAX_ROUNDS, TOLERANCE
from helpers import ROOT, get_verdict, make_noise_frame, make_planted_frame


@pytest.fixture(scope="module")
def margin_frame():
    """The variance of `y` is 3.25: 2 from `price - cost`, which are collinear, 1 from `volume`."""
    frame, rng = make_noise_frame(1500, 3, seed=4)
    cost, margin, volume = rng.normal(size=(3, 1500))
    y = np.sqrt(2) * margin + volume + 0.5 * rng.normal(size=1500)
    return frame.assign(cost=cost, price=cost + 0.15 * margin, volume=volume, y=y)


@pytest.fixture(scope="module")
def margin_selection(margin_frame):
    return fsengine.select(margin_frame, "y")


def test_path_has_the_best_subset_and_true_score_of_each_size(margin_selection):
    assert [set(margin_selection.at(k)) for k in (1, 2)] == [{"volume"}, {"cost", "price"}]
    scores = margin_selection.path.set_index("size").score[[0, 1, 2, 3]]
    assert scores.tolist() == pytest.approx(np.array([0, 1, 2, 3]) / 3.25, abs=0.04)
    assert (
        margin_selection.score
        == scores[3]
        == pytest.approx(margin_selection.score_all_columns, abs=0.01)
    )
    assert len(margin_selection.at(5)) == 5 and len(margin_selection.at(99)) == 6


def test_fixed_size_gets_the_subset_and_score_of_the_path(margin_frame, margin_selection):
    selection = fsengine.select(margin_frame, "y", size=1)
    assert (selection.features, selection.score) == (
        ["volume"],
        pytest.approx(margin_selection.path.score[1]),
    )


def test_contribution_is_the_skill_lost_without_the_feature(margin_selection):
    contributions = margin_selection.columns.set_index("column").contribution[
        ["cost", "price", "volume"]
    ]
    assert contributions.tolist() == pytest.approx(np.array([2, 2, 1]) / 3.25, abs=0.06)


def test_path_survives_serialization(margin_selection):
    stored = fsengine.Selection.from_json(margin_selection.to_json())
    pd.testing.assert_frame_equal(stored.path, margin_selection.path)
    assert (stored.at(5), stored.score_all_columns) == (
        margin_selection.at(5),
        margin_selection.score_all_columns,
    )


def test_row_order_and_seed_do_not_change_the_selection(margin_frame, margin_selection):
    other = fsengine.select(margin_frame.sample(frac=1, random_state=0), "y", seed=5)
    assert set(other.features) == set(margin_selection.features)
    assert other.score == pytest.approx(margin_selection.score, abs=1e-3)


def test_features_selected_from_noise_score_at_chance():
    frame, rng = make_noise_frame(60, 600)
    selection = fsengine.select(frame.assign(y=rng.normal(size=60)), "y", size=8)
    assert selection.score < 0.1 and selection.score_note.startswith("honest")
    assert set(selection.columns.verdict[:8]) == {"selected, no evidence"}


def test_named_search_has_an_optimistic_path_from_its_history():
    selection = fsengine.select(make_planted_frame(), "y", search="forward", fitness="r2")
    assert selection.path.score.tolist() == selection.history.groupby("size").score.max().tolist()
    assert selection.score_note.startswith("optimistic") and set(selection.at(2)) == {"c0", "c1"}


def test_weak_columns_are_selected_unproven_unless_the_goal_is_proven():
    frame, rng = make_noise_frame(500, 60, seed=1)
    frame["y"] = 0.25 * frame.iloc[:, :40].sum(axis=1) + rng.normal(size=500)
    minimal, proven = (fsengine.select(frame, "y", goal=goal) for goal in ("minimal", "proven"))
    assert not minimal.columns.proven[: len(minimal.features)].all()
    assert (minimal.columns.q_value[: len(minimal.features)] <= 0.05).all()
    assert proven.columns.proven[: len(proven.features)].all()
    assert minimal.score > proven.score


def test_small_effect_is_selected_if_it_explains_the_residual_loss():
    frame, rng = make_noise_frame(800, 4)
    frame["y"] = 20 * frame.c0 + frame.c1 + 0.05 * rng.normal(size=800)
    assert fsengine.select(frame, "y").features == ["c0", "c1"]


def test_p_value_does_not_depend_on_the_other_columns():
    frame = make_planted_frame(400, 6, causes=3)
    together, alone = fsengine.select(frame, "y"), fsengine.select(frame[["c2", "y"]], "y")
    assert get_verdict(together, "c2").p_value == pytest.approx(
        get_verdict(alone, "c2").p_value, rel=1e-9, abs=0
    )


def test_substitutes_and_redundancy_require_high_correlation():
    frame, rng = make_noise_frame(2000, 2)
    proxies = {"close": 0.1, "fair": 0.6, "loose": 2.0}
    frame = frame.assign(**{k: frame.c0 + v * rng.normal(size=2000) for k, v in proxies.items()})
    selection = fsengine.select(
        frame.assign(y=frame.c0 + frame.c1 + 0.3 * rng.normal(size=2000)), "y"
    )
    assert [get_verdict(selection, name).stand_ins for name in ("c0", "c1")] == [["close"], []]
    assert [get_verdict(selection, name).verdict for name in proxies] == [
        "redundant",
        "redundant",
        "not chosen",
    ]
    assert get_verdict(selection, "fair").redundant_with == "c0"


def test_empty_selection_warns_of_the_minimum_detectable_effect():
    frame, rng = make_noise_frame(20, 4, seed=2)
    selection = fsengine.select(frame.assign(y=rng.normal(size=20)), "y")
    assert selection.features == [] and 0.6 < selection.weakest_effect < 0.8
    assert f"{selection.weakest_effect:.2f}" in selection.warnings[0]


def test_parity_of_three_valued_columns_is_found():
    frame = pd.DataFrame(np.random.default_rng(0).binomial(2, 0.5, (1000, 9))).add_prefix("c")
    selection = fsengine.select(frame.assign(y=frame.iloc[:, :4].sum(axis=1) % 2), "y")
    assert sorted(selection.features) == ["c0", "c1", "c2", "c3"]


@pytest.mark.parametrize(
    ("leak", "is_restatement"),
    [
        (lambda f: f.y.map({"a": 7, "b": 3, "c": 5}), True),
        (lambda f: f.c3.where(f.y == "c"), True),
        (lambda f: f.c3.where((f.y == "c") & (f.c4 < 1)), True),
        (lambda f: f.y.map({"a": 0, "b": 30, "c": 60}) + f.c3, False),
    ],
    ids=["recoded", "non-null for one class", "non-null for most of one class", "strong predictor"],
)
def test_restated_target_is_excluded_and_strong_predictor_is_selected(leak, is_restatement):
    frame = make_planted_frame(causes=1).assign(
        y=lambda f: pd.qcut(f.y, 3, labels=list("abc")).astype(str)
    )
    selection = fsengine.select(frame := frame.assign(leak=leak), "y")
    assert selection.features == (["c0"] if is_restatement else ["leak"])
    if is_restatement:
        assert selection.leaks == ["leak"]
        assert get_verdict(selection, "leak").reason.count("a likely leak") == 1
    assert "leak" in fsengine.select(frame, "y", leaks="warn").features


def test_transformed_target_is_excluded_and_its_summands_are_kept():
    frame = make_noise_frame()[0].assign(y=lambda f: f.c0 + f.c1, other=lambda f: np.exp(-f.y))
    selection = fsengine.select(frame, "y")
    assert (sorted(selection.features), selection.leaks) == (
        ["c0", "c1"],
        [*selection.features, "other"],
    )


def test_exhausted_budget_marks_untested_columns():
    columns = fsengine.select(make_planted_frame(), "y", budget={"evaluations": 1}).columns
    assert columns.verdict.tolist() == ["selected"] * 2 + ["not tested"] * 4
    assert columns.reason.str.contains("budget").all()


def test_time_budget_holds_after_an_instant_first_evaluation():
    def score_slowly(X, y):
        time.sleep(0.01)
        return 0.0

    fields = {
        "search": "exhaustive",
        "fitness": score_slowly,
        "confirm": False,
        "runner": {"workers": 1},
    }
    selection = fsengine.select(make_planted_frame(100, 10), "y", budget={"seconds": 0.2}, **fields)
    assert selection.evaluations["computed"] < 60


def test_keep_previous_drops_a_column_that_became_noise(tmp_path):
    fields = {"keep_previous": True, "output": tmp_path, "gate": False}
    assert len(fsengine.select(make_planted_frame(causes=2), "y", **fields).features) == 2
    assert fsengine.select(make_planted_frame(seed=1, causes=1), "y", **fields).features == ["c0"]


def test_drifted_columns_are_dropped_and_a_shift_is_flagged():
    frame, rng = make_noise_frame(3000, 4)
    age = np.arange(3000) / 3000
    frame["c3"] += 2 * (age > 0.85)
    y = frame.c0 + 2 * frame.c1 * (age < 0.6) + frame.c2 * np.sign(0.8 - age) + frame.c3
    frame = frame.assign(day=np.arange(3000) // 5, y=y + rng.normal(size=3000))
    selection = fsengine.select(frame, "y", columns={"time": "day"})
    assert sorted(selection.features) == ["c0", "c3"]
    assert "stopped working" in get_verdict(selection, "c1").reason
    assert "changed its sign" in get_verdict(selection, "c2").reason
    assert ["shifted" in get_verdict(selection, name).reason for name in ("c0", "c3")] == [
        False,
        True,
    ]
    assert selection.by_period.shape == (2, 5) and (selection.by_period.loc["c0"] > 0.05).all()


def test_q_values_match_statsmodels():
    p = np.random.default_rng(0).beta(0.3, 1, 50)
    assert multiple_testing.compute_q_values(np.log(p), 50) == pytest.approx(
        multipletests(p, method="fdr_bh")[1]
    )


def test_alpha_fractions_sum_to_at_most_one():
    sets = sum(map(multiple_testing.get_order_alpha_fraction, range(2, 30)))
    assert 3 * multiple_testing.FAMILY_ALPHA_FRACTION + sets <= 1
    remainder = (1 - MARGINAL_ALPHA_FRACTION) / (MAX_ROUNDS + 1)
    rounds = sum(map(multiple_testing.get_round_alpha_fraction, range(1, MAX_ROUNDS + 1)))
    assert MARGINAL_ALPHA_FRACTION + rounds + remainder == pytest.approx(1)


def test_size_is_the_elbow_of_the_curve_and_not_its_maximum():
    skills = {1: 0.3, 2: 0.5, 3: 0.6, 5: 0.598, 10: 0.606, 20: 0.597}
    assert SizeRule(TOLERANCE, 500, has_classes=False).choose_subset_size(skills) == 3


def test_docs_match_the_defaults():
    text = (ROOT / "docs/algorithm.md").read_text()
    assert set(re.findall(r"`([A-Z][A-Z_2]+)`", text)) <= vars(defaults).keys()
    stated = re.findall(r"`([A-Z_2]+)` = ([\d,.]*\d)", text)
    assert len(stated) > 5
    for name, value in stated:
        assert getattr(defaults, name) == float(value.replace(",", "")), name


def test_duplicate_is_never_selected_with_its_original():
    for seed in range(4):
        features = fsengine.select(churn(500, seed), "churned").features
        assert len({"monthly_fee", "yearly_fee"} & set(features)) == 1


def test_collinear_pair_is_selected_with_a_nonlinear_effect_and_its_proxy():
    frame, rng = make_noise_frame(2000, 2, seed=3)
    margin, error, proxy_noise = rng.normal(size=(3, 2000))
    frame = frame.assign(cost=frame.c0 - 0.2 * margin, proxy=frame.c1 + 0.6 * proxy_noise)
    selection = fsengine.select(frame.assign(y=margin + frame.c1**2 + error), "y")
    assert sorted(selection.features) == ["c0", "c1", "cost"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"goal": "all-relevant"}, False),
        ({"budget": {"evaluations": 1}}, False),
        ({"fitness": "bic"}, False),
    ],
)
def test_is_honest_agrees_with_the_score_note(fields, expected):
    frame = make_planted_frame(300, 3).assign(proxy=lambda f: f.c0 + 0.1 * f.c2)
    selection = fsengine.select(frame, "y", **fields)
    assert is_honest(selection) == selection.score_note.startswith("honest") == expected


def test_selection_holds_plain_strings_and_no_enums():
    frame = make_planted_frame(300, 4).assign(constant=1, leak=lambda f: 2 * f.y)
    selection = fsengine.select(frame, "y", columns={"ignore": ["c3"]})
    values = [row[key] for row in selection.verdicts for key in ("verdict", "reason")]
    values += [*selection.kinds, selection.metric["name"], selection.stopped_by, selection.task]
    assert {"selected", "set aside", "ignored"} <= set(values)
    assert {type(value) for value in values} == {str}

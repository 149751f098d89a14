"""The report's sentences for each kind of selection, and the estimate of the remaining time."""

from dataclasses import replace
from pathlib import Path

import pytest

from fsengine import Selection, select
from fsengine.execution.journal import Journal
from fsengine.execution.loop import Loop
from fsengine.execution.progress import estimate_progress
from fsengine.execution.steps import Step
from fsengine.report import page, terminal, wording
from fsengine.result.tradeoff import get_size_tradeoff
from fsengine.spec.sections import Budget
from helpers import make_planted_frame

FORMAT_1_SELECTION = Selection.load(Path(__file__).parent.parent / "stored" / "selection-1.json")


def make_row(column, verdict="selected", **fields):
    return {"column": column, "verdict": verdict, "reason": "because"} | fields


def make_path_row(features, score, metric):
    return {
        "size": len(features),
        "features": features,
        "score": score,
        "error": 0.01,
        "metric": metric,
    }


def make_selection(**fields):
    defaults = {
        "features": ["a", "b"], "searched": ["b", "a"],
        "verdicts": [
            make_row("a", proven=True), make_row("b", q_value=0.04), make_row("c", "no evidence")
        ],
        "score": 0.45, "score_all_columns": 0.5, "target": "y",
        "metric": {"name": "AUC", "selected": 0.88, "all_columns": 0.9},
        "sizes": [make_path_row(["a"], 0.3, 0.8), make_path_row(["b", "a"], 0.45, 0.88)],
        "changes": None, "assessment": None, "interactions": [],
    }  # fmt: skip
    return replace(FORMAT_1_SELECTION, **defaults | fields)


def test_score_is_compared_with_all_columns_in_the_metric():
    assert wording.describe_score(make_selection()) == (
        "This list keeps 90% of the predictive power of all columns: "
        "held-out AUC is 0.880, against 0.900."
    )
    assert "as well as all columns" in wording.describe_score(make_selection(score=0.52))
    assert "%" not in wording.describe_score(make_selection(score_all_columns=-0.02))
    assert "optimistic" in wording.describe_score(
        make_selection(score_all_columns=None, metric=None)
    )
    assert "optimistic" in wording.describe_score(make_selection(searched=["a"]))


def test_percent_retained_agrees_with_the_displayed_r2():
    forecast = make_selection(metric={"name": "R²", "selected": 0.4, "all_columns": 0.5})
    assert "keeps 80%" in wording.describe_score(forecast)


def test_shorter_lists_are_named_at_each_milestone():
    scores = enumerate([0.3, 0.46, 0.465, 0.51, 0.52], 1)
    sizes = [make_path_row(list("abcde"[:count]), score, 0.9) for count, score in scores]
    sentence = wording.describe_shorter_lists(make_selection(features=list("abcde"), sizes=sizes))
    assert sentence.endswith(": 92% with 2 columns and 100% with 4 columns.")
    assert wording.describe_shorter_lists(make_selection()) is None


def test_only_the_selected_subset_is_marked():
    assert get_size_tradeoff(make_selection()).selected_point.value == 0.88
    other = make_selection(
        sizes=[make_path_row(["a"], 0.3, 0.8), make_path_row(["a", "c"], 0.45, 0.88)]
    )
    assert get_size_tradeoff(other).selected_point is None
    assert 'class="point answer' not in page.render_report(other)


def test_error_control_is_claimed_only_for_qualifying_columns():
    assert wording.describe_error_control(make_selection()) == (
        "1 is proven: the chance that it is pure noise is at most 5%. "
        "1 is likely: the expected share of pure noise in the list is at most 5%."
    )
    forced = make_selection(verdicts=[make_row("a", proven=True), make_row("b", q_value=0.6)])
    assert "No promise covers b" in wording.describe_error_control(forced)
    assert "%" not in wording.describe_error_control(
        make_selection(verdicts=[make_row("a"), make_row("b")])
    )
    assert "%" not in wording.describe_error_control(make_selection(confirmed=False))


def test_empty_selection_states_its_cause():
    empty = make_selection(
        features=[], verdicts=[make_row("a", "no evidence")], weakest_effect=0.22
    )
    assert "a correlation under 0.22" in wording.describe_error_control(empty)
    # The run states a larger minimum effect in a warning.
    assert "0.42" not in wording.describe_error_control(replace(empty, weakest_effect=0.42))
    truncated = wording.describe_error_control(
        replace(empty, stopped_by="seconds", verdicts=[make_row("a", "not tested")])
    )
    assert "budget of seconds" in truncated
    assert "1 column not tested" in truncated
    assert "rows" not in truncated


def test_dropped_column_is_reported_with_its_cause():
    changes = {"since": "2026-05-01T00:00", "added": [], "dropped": ["gone", "c"]}
    sentence = wording.describe_changes(
        make_selection(changes=changes | {"kept_previous": False, "previous_target": "x"})
    )
    assert sentence == (
        "Since the run of 2026-05-01: the target changed from x to y; "
        "dropped gone (missing from the table); dropped c (no evidence)."
    )


def test_every_view_has_the_same_headline_and_warnings(capsys):
    selection = make_selection(
        warnings=["A test warning."], source={"notes": ["A sample was drawn."]}
    )
    terminal.print_selection(selection, None)
    figure = " ".join(text.get_text() for text in selection.plot().texts)
    views = [page.render_report(selection), selection._repr_html_(), capsys.readouterr().out]
    for sentence in [
        wording.format_title(selection),
        *wording.get_headline(selection),
        "A test warning.",
    ]:
        assert all(sentence in view for view in [*views, figure])
    assert all("A sample was drawn." in view for view in views)


def test_format_1_selection_renders():
    assert wording.format_title(FORMAT_1_SELECTION) in page.render_report(FORMAT_1_SELECTION)
    assert "optimistic" in FORMAT_1_SELECTION._repr_html_()


@pytest.mark.parametrize(
    ("item", "computed_count", "elapsed", "expected"),
    [
        ((1,), 2, 20, None),  # too few timings
        ((1,), 50, 5, None),  # too small a fraction
        (Step(), 500, 50, None),
        ((1,), 1200, 120, None),  # beyond the expected count
        ((1,), 500, 50, 50),
        ((1,), 500, 80, 50),  # includes 30 s of compilation
    ],
)
def test_remaining_time_requires_a_reliable_estimate(item, computed_count, elapsed, expected):
    loop = Loop(Journal(None))
    loop.computed_count, loop.pending = computed_count, {item: None}
    loop.seconds_per_item = {"score-subsets": 0.1}
    assert estimate_progress(loop, Budget(), 1000, elapsed)[1] == expected


def test_headline_discloses_a_winsorized_target():
    frame = make_planted_frame(600, 3)
    assert "winsorized" not in select(frame, "y")._repr_html_()
    frame.loc[:5, "y"] = [500, -500] * 3
    selection = select(frame, "y")
    assert 6 <= (count := selection.rows["winsorized"]) < 60
    assert f"winsorized in {count} rows" in selection._repr_html_()


def test_report_and_card_show_a_frequency_only_if_the_features_have_one():
    verdicts = [row | {"frequency": 0.37} for row in FORMAT_1_SELECTION.verdicts]
    for render in (page.render_report, page.render_card):
        assert ">37%</td>" in render(replace(FORMAT_1_SELECTION, verdicts=verdicts))
        assert "requency</th>" not in render(FORMAT_1_SELECTION)

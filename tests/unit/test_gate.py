"""The gate's rolling baseline, and the edits of a spec that explain a collapse."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import fsengine
from fsengine import Selection
from fsengine.publishing.edits import normalize_spec
from fsengine.publishing.gate import get_rejection_reasons
from helpers import ROOT, make_planted_frame


def select_from(frame, **fields):
    selection = fsengine.select(frame, "y", spec=fields)
    return replace(selection, spec=selection.spec | {"output": "output"})


def make_frame(r_squared, seed=0):
    """c0 and c1 explain `r_squared` of y, in a ratio of 4 to 1."""
    frame = make_planted_frame(1500, 4, seed)
    signal = (2 * frame.c0 + frame.c1) / np.sqrt(5)
    noise = np.random.default_rng(seed + 100).normal(size=len(frame))
    return frame.assign(y=np.sqrt(r_squared) * signal + np.sqrt(1 - r_squared) * noise)


@cache
def get_selection(r_squared):
    return select_from(make_frame(r_squared))


def make_history(*r_squared_values):
    """Distinct runs, given oldest first and returned newest first."""
    selections = map(get_selection, r_squared_values)
    return [replace(each, key=str(index)) for index, each in enumerate(selections)][::-1]


@pytest.mark.parametrize(
    ("history", "r_squared", "is_rejected"),
    [
        ((0.9,), 0.3, True),
        ((0.9, 0.9, 0.5, 0.5), 0.3, True),  # gradual decay
        ((0.3, 0.9), 0.3, False),  # one inflated run
        ((0.9, 0.3, 0.3), 0.3, False),
        ((0.9, *[0.3] * 8, 0.9), 0.3, False),
        ((0.3, 0.9), 0.0, True),
        ((0.0, 0.9), 0.3, True),  # an empty selection is no standard
        ((*[0.3] * 20, 0.9, 0.9), 0.3, True),  # a lasting improvement
        ((*[0.9] * 30, *[0.5] * 26), 0.3, False),  # beyond the baseline
    ],
)
def test_baseline_rolls(history, r_squared, is_rejected):
    reasons = get_rejection_reasons(get_selection(r_squared), make_history(*history))
    assert bool(reasons) == is_rejected


def test_baseline_ends_at_a_manual_acceptance_and_skips_other_targets():
    latest, *earlier = make_history(0.9, 0.9, 0.3)
    new, ungated = get_selection(0.3), latest.spec | {"gate": {"enabled": False}}
    assert get_rejection_reasons(new, [latest, *earlier])
    assert get_rejection_reasons(new, [replace(latest, target="z", spec=ungated), *earlier])
    assert not get_rejection_reasons(new, [replace(latest, spec=ungated), *earlier])
    assert not get_rejection_reasons(new, [replace(latest, changes={"promoted": ""}), *earlier])


@pytest.mark.parametrize(
    "edit",
    [
        {"size": 1},
        {"search": "forward"},
        {"goal": "proven"},
        {"dependence": "none"},
        {"budget": {"seconds": 900}},
        {"columns": {"ignore": ["c1"]}},
        {"data": {"sample": 1000}},
    ],
    ids=str,
)
def test_edit_does_not_excuse_a_collapse_of_the_data(edit):
    history = make_history(0.9)
    assert not get_rejection_reasons(select_from(make_frame(0.9, 1), **edit), history)
    for r_squared in (0.0, 0.1):
        assert get_rejection_reasons(select_from(make_frame(r_squared, 1), **edit), history)


@pytest.mark.parametrize(
    "edit",
    [{"size": 1}, {"columns": {"ignore": ["c0"]}}, {"data": {"columns": ["c1", "c2"]}}],
    ids=str,
)
def test_edit_that_explains_a_collapse_passes(edit):
    frame = make_planted_frame(600, 4)
    frame["y"] = np.sign(frame.c0 * frame.c1) + 0.5 * frame.c3.sample(frac=1, random_state=0).values
    old, new = select_from(frame), select_from(frame, **edit)
    assert (new.score or 0) < old.score / 4
    assert not get_rejection_reasons(new, [old])


def test_inferred_task_does_not_reset_the_baseline():
    frame = make_frame(0.1).assign(y=lambda frame: frame.y > 0)
    assert get_rejection_reasons(select_from(frame), make_history(0.9))


def test_repaired_leak_passes_unless_no_signal_remains():
    def select_with_refund(r_squared, leak_weight):
        frame = make_frame(r_squared)
        return select_from(frame.assign(c3=frame.c3 + leak_weight * frame.y))

    leaky = select_with_refund(0.3, 20)
    assert leaky.leaks == ["c3"]
    assert not get_rejection_reasons(get_selection(0.3), [leaky])
    assert get_rejection_reasons(get_selection(0.0), [leaky])


@pytest.mark.parametrize(
    ("window", "is_rejected"),
    [({"last": "1 month"}, False), ({"last": "80 days"}, True), ({"until": "2030-01-01"}, True)],
)
def test_only_a_narrower_window_explains_fewer_rows(window, is_rejected):
    def with_window(row_count, **fields):
        data = {"window": {"column": "day", "last": "90 days"} | fields}
        selection = get_selection(0.9)
        rows = {"read": row_count, "used": row_count}
        return replace(selection, spec=selection.spec | {"data": data}, rows=rows)

    reasons = get_rejection_reasons(with_window(300, **window), [with_window(900)])
    assert bool(reasons) == is_rejected


@pytest.mark.parametrize(("min_rows", "is_rejected"), [(1500, False), (1501, True)])
def test_min_rows_counts_the_source(min_rows, is_rejected):
    selection = select_from(make_frame(0.9), data={"sample": 300}, gate={"min_rows": min_rows})
    assert bool(get_rejection_reasons(selection, [])) == is_rejected


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_spec_equals_its_parsed_form(version):
    stored = Selection.load(ROOT / f"tests/stored/selection-{version}.json")
    assert normalize_spec(stored.spec) == fsengine.Spec.parse(stored.spec).plain()
    assert get_rejection_reasons(replace(get_selection(0.0), target="churned"), [stored])

"""Files that released versions wrote, from `demo.churn(1500)`. Add to them; never rewrite them."""

import json
from html import unescape

import pandas as pd
import pytest

from fsengine import Selection, Spec
from fsengine.demo import churn
from fsengine.execution.journal import Journal
from fsengine.inspection.description import describe_features
from fsengine.io.storage import Directory
from fsengine.report.page import render_report
from fsengine.result.formats import FORMAT_VERSION
from fsengine.result.tradeoff import is_honest
from helpers import ROOT

STORED_DIRECTORY = ROOT / "tests/stored"
parametrize_formats = pytest.mark.parametrize(
    "file",
    [STORED_DIRECTORY / f"selection-{n + 1}.json" for n in range(FORMAT_VERSION)],
    ids=lambda file: file.stem,
)


@parametrize_formats
def test_selection_and_spec_load_without_loss(file):
    selection = Selection.load(file)
    stored, rewritten = json.loads(file.read_text()), json.loads(selection.to_json())
    if stored["format"] == 1:  # the migration derives `proven` from `p_value`
        proven = [row.pop("proven", False) for row in rewritten["columns"]]
        assert proven == [row.get("p_value", 1) <= 0.05 for row in stored["columns"]]
    assert rewritten.items() >= (stored | {"format": rewritten["format"]}).items()
    assert Spec.parse(selection.spec).plain().items() >= selection.spec.items()


@parametrize_formats
def test_selection_applies_to_new_rows(file):
    frame, features = churn(200, seed=1), json.loads(file.read_text())["features"]
    pd.testing.assert_frame_equal(Selection.load(file).apply(frame), frame[features])


@parametrize_formats
def test_report_renders_with_and_without_values(file):
    selection, stored = Selection.load(file), json.loads(file.read_text())
    table = selection.table(churn(1500))
    description = describe_features(table, selection.target, selection.interactions)
    without_values, with_values = render_report(selection), render_report(selection, description)
    for page in (without_values, with_values):
        for row in stored["columns"]:
            assert row["column"] in page
            assert row["reason"] in unescape(page)
    assert ["two-year" in without_values, "two-year" in with_values] == [False, True]
    assert all(name in selection._repr_html_() for name in stored["features"])
    assert sorted(selection.at(len(stored["features"]))) == sorted(stored["features"])


def test_checkpoint_loads_without_loss():
    journal = Journal(Directory(str(STORED_DIRECTORY)))
    history = Selection.load(STORED_DIRECTORY / "selection-1.json").scored
    assert [journal.pop_result(tuple(subset)) for subset in history.subsets] == history.scores


@parametrize_formats
def test_is_honest_agrees_with_the_stored_note(file):
    selection = Selection.load(file)
    assert is_honest(selection) == selection.score_note.startswith("honest")

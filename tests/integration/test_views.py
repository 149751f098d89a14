"""A selection in a real Jupyter kernel, in the terminal, as a summary, and stored."""

import base64
import pickle
from dataclasses import replace
from html import unescape

import pandas as pd
import pytest
import statsmodels.formula.api as smf
lazy import nbclient
lazy from nbformat.v4 import new_code_cell, new_notebook

import fsengine
from fsengine import Selection
from fsengine.demo import churn
from fsengine.report import wording
from helpers import make_planted_frame


def test_notebook_displays_the_card_and_the_figure(tmp_path, monkeypatch):
    selection = replace(fsengine.select(make_planted_frame(), "y"), warnings=["A test warning."])
    (tmp_path / "selection.json").write_text(selection.to_json())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        "import fsengine; selection = fsengine.Selection.load('.'); selection",
        "selection.plot()",
    ]
    notebook = nbclient.execute(new_notebook(cells=list(map(new_code_cell, cells))))
    (card,), (figure,) = (cell.outputs for cell in notebook.cells)
    for sentence in [
        wording.describe_selection(selection),
        *wording.get_headline(selection),
        "A test warning.",
    ]:
        assert sentence in unescape(card.data["text/html"])
    assert base64.b64decode(figure.data["image/png"]).startswith(b"\x89PNG")


def test_terminal_output_escapes_control_sequences(tmp_path, cli):
    make_planted_frame().rename(columns={"c0": "\x1b[2J[red]"}).to_parquet(tmp_path / "t.parquet")
    assert r"\x1b[2J[red]" in cli("select", tmp_path / "t.parquet", "--target", "y")[0]


@pytest.mark.parametrize("model", [smf.ols, smf.logit])
def test_summary_matches_statsmodels_and_adds_a_caveat(model):
    frame = make_planted_frame()
    frame["y"] = frame.y if model == smf.ols else (frame.y > 1).astype(int)
    summary = fsengine.select(frame, "y").summary().as_text()
    assert f"{model('y ~ c0 + c1', frame).fit().params['c1']:.4f}" in summary
    assert "after selection" in summary


def test_serialized_selection_is_complete_but_has_no_cell_values():
    frame = churn(2000)
    selection = fsengine.select(frame, "churned")
    assert b"two-year" not in pickle.dumps(selection) + selection.to_json().encode()
    stored = Selection.from_json(selection.to_json())
    pd.testing.assert_frame_equal(stored.columns, selection.columns)
    pd.testing.assert_frame_equal(stored.history, selection.history)
    pd.testing.assert_frame_equal(stored.rules(frame), selection.rules())

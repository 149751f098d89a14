"""Every search with every fitness, the default, and the options that they share."""

import zlib

import numpy as np
import pandas as pd
import pytest

import fsengine
from fsengine.model_selection.splitters import make_folds
from fsengine.preprocessing.ingest import ingest
from fsengine.searches import SEARCHES
from helpers import get_verdict, make_noise_frame, make_planted_frame

SMALL_LIGHTGBM = {"kind": "lightgbm", "folds": 3, "params": {"n_estimators": 10, "num_leaves": 6}}
FITNESSES = {
    **{kind: kind for kind in ("information", "chi-square", "r2", "f-statistic", "p-value", "bic")},
    "lightgbm": SMALL_LIGHTGBM,
    "estimator": {"kind": "estimator", "estimator": "Ridge", "folds": 2},
}
some_methods = pytest.mark.parametrize(
    "method", [{}, {"search": "annealing"}, {"search": "floating", "fitness": "r2"}], ids=str
)


def assert_search_finds_the_cause(search, fitness):
    """Check `searched` and the scores, since confirmation can repair a wrong subset."""
    # The cause becomes c2, because c0 would win any tie.
    frame = make_planted_frame(400, 4, causes=1).rename(columns={"c0": "c2", "c2": "c0"})
    selection = fsengine.select(frame, "y", search=search, fitness=fitness)
    assert "c2" in selection.searched
    assert len(selection.searched) < 4
    assert selection.features == ["c2"]
    history, cause = selection.scored, {selection.scored.labels.index("c2")}
    scores = dict(zip(map(frozenset, history.subsets), history.scores, strict=True))
    gains = [
        scores[subset] - scores[subset - cause]
        for subset in scores
        if cause <= subset and subset - cause in scores
    ]
    assert min(gains, default=0) > 0  # for every subset scored both with and without the cause


@pytest.mark.parametrize("fitness", FITNESSES)
@pytest.mark.parametrize("search", ["auto", *SEARCHES])
def test_every_search_and_fitness_finds_the_cause(search, fitness):
    assert_search_finds_the_cause(search, FITNESSES[fitness])


UNINFORMATIVE_FITNESSES = {
    "constant": lambda X, y: 0.0,
    "column count": lambda X, y: float(X.shape[1]),
    "arbitrary": lambda X, y: float(zlib.crc32(" ".join(X).encode())),
}


@pytest.mark.parametrize("fitness", UNINFORMATIVE_FITNESSES)
@pytest.mark.parametrize("search", SEARCHES)
def test_uninformative_fitness_fails_the_same_assertion(search, fitness):
    with pytest.raises(AssertionError):
        assert_search_finds_the_cause(search, UNINFORMATIVE_FITNESSES[fitness])


def test_confirmation_keeps_all_15_causes():
    selection = fsengine.select(
        make_planted_frame(2000, 40, causes=15), "y", search="forward", fitness="r2"
    )
    assert set(selection.features) == {f"c{j}" for j in range(15)}


@pytest.mark.parametrize("task", ["number", "two classes", "three classes"])
@pytest.mark.parametrize("text", [[], ["c0"], ["c0", "c1"]], ids=["numeric", "mixed", "text"])
def test_default_finds_a_pure_interaction(task, text):
    frame, rng = make_noise_frame(2000, 25)
    y = np.sign(frame.c0 * frame.c1) + rng.normal(size=2000)
    for name in text:
        frame[name] = pd.qcut(frame[name], 4, labels=list("abcd")).astype(str)
    frame["y"] = {"number": y, "two classes": y > 0, "three classes": np.digitize(y, [-1, 1])}[task]
    selection = fsengine.select(frame, "y")
    assert sorted(selection.features) == ["c0", "c1"]
    assert selection.interactions == [["c0", "c1"]]


def test_all_relevant_keeps_the_proxies_that_minimal_drops():
    frame = make_planted_frame(3000, 12).assign(c2=lambda f: f.c0 + f.c2 / 2)
    minimal = fsengine.select(frame, "y")
    assert get_verdict(minimal, "c2").redundant_with == "c0"
    assert get_verdict(minimal, "c3").verdict == "no evidence"
    assert sorted(fsengine.select(frame, "y", goal="all-relevant").features) == ["c0", "c1", "c2"]


@some_methods
def test_exact_size_is_filled_in_rank_order(method):
    frame = make_planted_frame(3000, 10).assign(y=lambda f: f.y + f.c1 / 2)
    columns = fsengine.select(frame, "y", size=4, **method).columns
    assert columns.column[:2].tolist() == ["c1", "c0"]
    assert columns.verdict[:5].tolist() == [
        *["selected"] * 2, *["selected, no evidence"] * 2, "no evidence"
    ]  # fmt: skip
    assert fsengine.select(frame, "y", size={"max": 1}, **method).features == ["c1"]


@some_methods
def test_ignore_force_and_together(method):
    roles = {"ignore": "c1", "force": ["c5"], "together": {"location": ["c0", "c4"]}}
    selection = fsengine.select(make_planted_frame(5000), "y", columns=roles, **method)
    assert sorted(selection.features) == ["c0", "c4", "c5"]
    assert get_verdict(selection, "c1").verdict == "ignored"


def test_no_candidates_give_an_empty_selection(tmp_path):
    frame = make_planted_frame()[["y"]].assign(constant=1, blank=np.nan)
    assert fsengine.select(frame, "y", output=tmp_path).features == []
    forced = fsengine.select(frame, "y", output=tmp_path, columns={"force": "blank"})
    assert forced.features == ["blank"]


def test_screen_makes_a_wide_table_searchable():
    screen = {"by": "pearson", "top": 8}
    selection = fsengine.select(
        make_planted_frame(300, 900), "y", search="exhaustive", fitness="r2", screen=screen
    )
    assert len(selection.searched) > 2
    assert sorted(selection.features) == ["c0", "c1"]


def test_unsupported_role_error_names_the_method_and_role():
    with pytest.raises(fsengine.SpecError, match=r"'information' cannot honour columns\.group"):
        fsengine.select(make_planted_frame(), "y", search="annealing", columns={"group": "c5"})


@pytest.mark.parametrize("roles", [{"group": "g"}, {"time": "t"}, {"group": "g", "time": "t"}])
def test_folds_separate_groups_and_respect_time_order(roles):
    frame = make_planted_frame().assign(g=np.arange(600) % 30, t=np.arange(600) * 7 % 50)
    table = ingest(frame, fsengine.Spec.parse({"target": "y", "columns": roles})).table
    folds = make_folds(table, 5, 0)
    assert len(folds) == 5
    for train, valid in folds:
        if "group" in roles:  # with a time column, the groups are series that continue
            assert bool({*table.group[train]} & {*table.group[valid]}) == ("time" in roles)
        assert "time" not in roles or table.time[train].max() < table.time[valid].min()


def test_assess_reports_an_unbiased_score_and_stability():
    selection = fsengine.select(make_planted_frame(1000), "y", assess={"folds": 3})
    population_r2 = 2 / (2 + 0.7**2)
    assert population_r2 - 0.08 < selection.assessment["selected"] < population_r2 + 0.03
    assert selection.columns.frequency.tolist() == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("search", ["auto", "annealing"])
@pytest.mark.parametrize("budget", [{"evaluations": 1}, {"seconds": 1e-6}], ids=str)
def test_exhausted_budget_stops_the_search_with_a_warning(search, budget):
    selection = fsengine.select(make_planted_frame(), "y", search=search, budget=budget)
    assert [selection.stopped_by] == list(budget)
    assert selection.evaluations["computed"] <= 1
    assert "budget" in selection.warnings[0]


def test_racing_matches_the_full_search_with_fewer_fits():
    frame = make_planted_frame(columns=20, causes=3)
    fields = {"search": "forward", "fitness": SMALL_LIGHTGBM, "size": 3, "confirm": False}
    raced = fsengine.select(frame, "y", **fields)
    full = fsengine.select(frame, "y", budget={"evaluations": 99}, **fields)  # disables racing
    assert (raced.features, raced.score) == (full.features, full.score)
    assert len(raced.history) < len(full.history) / 2


def test_score_ignores_uninformative_columns_and_rejects_excluded_ones():
    frame = make_planted_frame().assign(constant=1, blank=np.nan)
    expected = fsengine.score(frame, ["c0"], "y")
    assert fsengine.score(frame, ["c0", "constant", "blank"], "y") == expected
    with pytest.raises(fsengine.DataError, match=r"'c1' is not a candidate.*columns\.ignore"):
        fsengine.score(frame, ["c0", "c1"], "y", columns={"ignore": "c1"})

"""Searches on fitness landscapes too large or too rugged to solve by chance."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest

from fsengine.searches import SEARCHES
from landscapes import STOCHASTIC_SEARCHES, make_planted_landscape, run_search


@pytest.mark.parametrize("kind", [k for k in SEARCHES if k not in ("exhaustive", "backward")])
def test_search_finds_a_planted_subset_among_3000_columns(kind):
    loop = run_search(kind, make_planted_landscape({7, 1500, 2999}), 3000, range(6))
    assert loop.best == (7, 1500, 2999)
    assert max(map(len, loop.history)) <= 5


@cache
def make_spin_glass():
    """Score every subset of 15 columns by random main effects and pairwise interactions."""
    rng = np.random.default_rng(0)
    subsets = [subset for size in range(16) for subset in combinations(range(15), size)]
    spins = np.array([[j in subset for j in range(15)] for subset in subsets]) * 2.0 - 1
    scores = ((spins @ rng.normal(size=(15, 15))) * spins).sum(axis=1) + spins @ rng.normal(size=15)
    return dict(zip(subsets, scores.tolist(), strict=True))


@pytest.mark.parametrize("kind", ["exhaustive", "forward"])
def test_spin_glass_is_solved_by_exhaustive_but_not_greedy_search(kind):
    scores = make_spin_glass()
    is_optimal = run_search(kind, scores.get, 15).best == max(scores, key=scores.get)
    assert is_optimal == (kind == "exhaustive")


@pytest.mark.parametrize("kind", STOCHASTIC_SEARCHES)
def test_stochastic_search_solves_spin_glass_in_few_evaluations(kind):
    scores = make_spin_glass()
    optimum = max(scores, key=scores.get)
    loops = [run_search(kind, scores.get, 15, seed=seed) for seed in range(10)]
    assert sum(loop.best == optimum for loop in loops) >= 9
    assert max(loop.computed_count for loop in loops) < 2**15 / 5

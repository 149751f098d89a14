"""The contract that every search meets, checked on synthetic score functions."""

import pytest

from fsengine.execution.loop import StopReason
from fsengine.searches import SEARCHES
from landscapes import STOCHASTIC_SEARCHES, compute_noisy_score, make_planted_landscape, run_search

every_search = pytest.mark.parametrize("kind", SEARCHES)


@every_search
def test_finds_a_planted_subset(kind):
    assert run_search(kind, make_planted_landscape({2, 5, 11}), 12).best == (2, 5, 11)


@every_search
@pytest.mark.parametrize("sizes", [range(2), range(3, 6), range(4, 5), range(9, 10)])
def test_best_subset_respects_the_size_limits(kind, sizes):
    loop = run_search(kind, compute_noisy_score, 9, sizes)
    assert len(loop.best) in sizes
    if kind != "backward":  # it starts from all columns
        assert max(map(len, loop.history)) <= sizes[-1]


@every_search
@pytest.mark.parametrize("column_count", [1, 2, 12])
def test_converges_on_a_constant_score(kind, column_count):
    loop = run_search(kind, lambda _: 0.0, column_count)
    assert loop.stopped_by is StopReason.CONVERGENCE
    assert 0 < loop.computed_count <= 2**column_count


@every_search
def test_resumed_search_matches_an_uninterrupted_one(kind, tmp_path):
    expected = run_search(kind, compute_noisy_score, 7)
    total = expected.computed_count
    for limit in range(1, total, 1 + total // 12):
        directory = tmp_path / str(limit)
        run_search(kind, compute_noisy_score, 7, directory=directory, evaluations=limit)
        resumed = run_search(kind, compute_noisy_score, 7, directory=directory)
        assert list(resumed.history.items()) == list(expected.history.items())
        assert (resumed.replayed_count, resumed.computed_count) == (limit, total - limit)


@pytest.mark.parametrize("kind", STOCHASTIC_SEARCHES)
def test_seed_determines_the_history(kind):
    first, repeated, reseeded = (
        list(run_search(kind, compute_noisy_score, 10, seed=seed).history) for seed in (0, 0, 1)
    )
    assert first == repeated != reseeded


def test_floating_removes_a_column_that_forward_cannot():
    scores = {(0,): 5, (0, 1): 6, (0, 1, 2): 7, (1, 2): 9}
    assert run_search("forward", lambda subset: scores.get(subset, 0), 4).best == (0, 1, 2)
    assert run_search("floating", lambda subset: scores.get(subset, 0), 4).best == (1, 2)


def test_memo_of_an_exhaustive_search_is_bounded(monkeypatch):
    monkeypatch.setattr("fsengine.execution.loop.MAX_MEMO_SIZE", 500)
    loop = run_search("exhaustive", make_planted_landscape({*range(3, 12)}), 14)
    assert (loop.computed_count, loop.best) == (2**14, tuple(range(3, 12)))
    assert len(loop.history) < 520

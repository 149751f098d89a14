"""Tables of pure noise with so many columns that a search always overfits."""

import pytest

import fsengine
from helpers import make_noise_frame, make_planted_frame


def test_wide_noise_gives_an_empty_selection_and_a_chance_level_assessment():
    frame, rng = make_noise_frame(200, 2000)
    selection = fsengine.select(frame.assign(y=rng.random(200) < 0.5), "y", assess={"folds": 2})
    assert selection.features == []
    assert selection.assessment["selected"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("fitness", ["information", "r2", "bic"])
def test_confirmation_corrects_selection_bias(fitness):
    frames = (make_planted_frame(150, 60, seed, 0) for seed in range(30))
    selections = [fsengine.select(f, "y", search="floating", fitness=fitness) for f in frames]
    assert sum(bool(selection.searched) for selection in selections) >= 20
    assert sum(bool(selection.features) for selection in selections) <= 3

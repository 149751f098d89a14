"""The default method's family-wise error rate, false discovery rate and power."""

import numpy as np
import pandas as pd
from scipy import stats

import fsengine
from helpers import make_noise_frame

# This bound accepts a true error rate of 5% and rejects one of 10%, each with probability 0.95.
RUN_COUNT, MAX_ERRORS = 300, 21


def select_serially(frame):
    return fsengine.select(frame, "y", runner={"workers": 1})


def test_global_null_rarely_selects_and_has_uniform_p_values():
    frames = (make_noise_frame(60, 3, seed) for seed in range(RUN_COUNT))
    selections = [select_serially(frame.assign(y=rng.normal(size=60))) for frame, rng in frames]
    error_count = sum(bool(selection.features) for selection in selections)
    assert 3 <= error_count <= MAX_ERRORS  # fewer would mean a conservative test
    p_values = [row["p_value"] for selection in selections for row in selection.verdicts]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_error_rates_hold_with_one_cause_and_correlated_noise():
    error_count, false_proportions = 0, []
    for seed in range(RUN_COUNT):
        frame, rng = make_noise_frame(80, 4, seed)
        frame = frame.add(rng.normal(size=80), axis=0).assign(cause=rng.normal(size=80))
        selection = select_serially(frame.assign(y=frame.cause + rng.normal(size=80)))
        assert "cause" in selection.features
        error_count += any(row["proven"] for row in selection.verdicts if row["column"] != "cause")
        false_proportions.append(1 - 1 / len(selection.features))
    assert error_count <= MAX_ERRORS
    assert np.mean(false_proportions) <= 0.05


def test_false_discovery_rate_holds_with_many_redundant_columns():
    false_proportions = []
    for seed in range(15):
        frame, rng = make_noise_frame(150, 40, seed)
        latent = rng.normal(size=(150, 1))
        proxies = pd.DataFrame(latent + 0.1 * rng.normal(size=(150, 60))).add_prefix("proxy")
        frame = frame.join(proxies).assign(y=latent[:, 0] + rng.normal(size=150))
        features = select_serially(frame).features
        false_proportions.append(np.mean([name.startswith("c") for name in features]))
    assert np.mean(false_proportions) <= 0.05


def test_strong_linear_effect_is_detected_in_12_rows():
    detection_count = 0
    for seed in range(100, 120):
        frame, rng = make_noise_frame(12, 3, seed)
        selection = select_serially(frame.assign(y=frame.c0 + 0.25 * rng.normal(size=12)))
        detection_count += "c0" in selection.features
    assert detection_count >= 19

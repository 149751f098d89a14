"""Leak detection and the sentinel warning, through preprocessing alone."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.preprocessing import TargetEncoder

from fsengine.io.exclusions import LeakReason
from fsengine.preprocessing.ingest import ingest
from fsengine.preprocessing.leaks import handle_leaks
from fsengine.spec import Spec

ROW_COUNT = 1500


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(rng.normal(size=(ROW_COUNT, 5)), columns=list("abcde"))


def check_leaks(frame, **settings):
    return handle_leaks(ingest(frame, Spec(target="y", **settings)))


@pytest.mark.parametrize(
    ("formula", "operands"),
    [
        (lambda f: (100 * (f.a + f.b - f.c)).round(), "abc"),
        (lambda f: 0.3 * f.a + 0.7 * f.b, "ab"),
        (lambda f: (f.a + f.b).mask(f.e > 2, 0), "ab"),
        (lambda f: f.a * f.b / f.c, "abc"),
    ],
    ids=["rounded sum", "weighted mean", "sum with exceptions", "product"],
)
def test_operands_of_a_formula_are_flagged_and_kept(frame, rng, formula, operands):
    frame[list("abc")] = np.exp(frame[list("abc")] / 2)
    frame["y"] = formula(frame)
    frame["proxy"] = frame.y + frame.y.std() * rng.normal(0, 0.5, ROW_COUNT)
    frame.loc[::20, "a"] = np.nan
    dataset = check_leaks(frame)
    assert dataset.leaks == dict.fromkeys(operands, LeakReason.FORMULA)
    assert not dataset.set_aside
    assert set(check_leaks(frame, leaks="exclude").set_aside) == set(operands)


@pytest.mark.parametrize(
    "target",
    [lambda f: f.a + f.b + 0.1 * np.sin(99 * f.c), lambda f: np.exp(f.a) * (f.b > 1.5)],
    ids=["little noise", "an amount that is rarely due"],
)
def test_strong_causes_are_no_formula(frame, target):
    assert not check_leaks(frame.assign(y=target(frame), amount=np.exp(frame.a))).leaks


@pytest.mark.parametrize(("error_rate", "is_leak"), [(0.02, True), (0.15, False)])
@pytest.mark.parametrize("threshold", [0, 1.2, None], ids=["balanced", "rare", "numeric"])
def test_near_copy_is_flagged_and_kept(frame, rng, threshold, error_rate, is_leak):
    y = frame.pop("a") if threshold is None else frame.pop("a") > threshold
    copy = y.mask(rng.random(ROW_COUNT) < error_rate, -y)
    dataset = check_leaks(frame.assign(y=y, copy=copy * 100))
    assert dataset.leaks == ({"copy": LeakReason.NEAR_COPY} if is_leak else {})
    assert not dataset.set_aside


@pytest.mark.parametrize("smooth", [0.0, 5.0, "auto"])
@pytest.mark.parametrize("is_binary", [True, False])
def test_only_an_in_sample_target_encoding_is_excluded(frame, rng, is_binary, smooth):
    codes = rng.integers(300, size=ROW_COUNT)
    effects = rng.normal(size=300)[codes]
    y = effects + rng.normal(size=ROW_COUNT)
    frame = frame.assign(shop=codes.astype(str).astype(object) + "s", y=y > 0 if is_binary else y)
    encoder = TargetEncoder(smooth=smooth, cv=3)
    frame["out_of_fold"] = encoder.fit_transform(frame[["shop"]], frame.y)
    frame["in_sample"] = encoder.transform(frame[["shop"]]).round(4)
    frame["true_mean"] = expit(1.7 * effects) if is_binary else effects
    dataset = check_leaks(frame)
    assert dataset.leaks == {"in_sample": LeakReason.TARGET_ENCODING}
    assert list(dataset.set_aside) == ["in_sample"]
    if not smooth:
        assert list(check_leaks(frame.drop(columns="shop")).leaks) == ["in_sample"]


def test_daily_cause_in_a_balanced_panel_is_no_target_encoding(frame, rng):
    day, store = np.divmod(np.arange(ROW_COUNT), 15)
    weather, level = rng.normal(size=100)[day], np.linspace(-4, 4, 15)[store]
    assert not check_leaks(frame.assign(weather=weather, y=weather + level + frame.a / 3)).leaks


@pytest.mark.parametrize(
    ("is_observed", "expected"),
    [
        (lambda f: f.b > 0.3, None),
        (lambda f: f.y & (f.c < 1), LeakReason.MISSINGNESS),
        (lambda f: ~f.y, LeakReason.MISSINGNESS),
        (lambda f: ~f.y & (f.c < 0.5), LeakReason.PARTIAL_MISSINGNESS),
        (lambda f: ~f.y | (f.c > 0.5), LeakReason.PARTIAL_MISSINGNESS),
    ],
    ids=["at risk", "most events", "all others", "most others", "all but most events"],
)
def test_missingness_is_excluded_only_if_it_restates_the_target(frame, is_observed, expected):
    frame["y"] = (frame.b > 0.3) & (frame.a + frame.pop("e") > 0.5)
    dataset = check_leaks(frame.assign(a=frame.a.where(is_observed(frame))))
    assert dataset.leaks.get("a") == expected
    assert ("a" in dataset.set_aside) == (expected == LeakReason.MISSINGNESS)


@pytest.mark.parametrize(
    ("target", "is_sentinel"),
    [
        (lambda f: f.a.mask(f.b > 2, -999), True),
        (lambda f: f.a.mask(f.b > 2, -99).mask(f.b < -2, -98).mask(f.c > 2, 9999), True),
        (lambda f: np.exp(5 + 2 * f.a).mask(f.b > 2, -1), True),
        (lambda f: f.a.mask(f.index == 7, 9999), True),
        (lambda f: f.a.round().clip(-2, 2).mask(f.b > 2, 99), True),
        (lambda f: (1000 + f.a).mask(f.b > 0, 0), False),
        (lambda f: np.exp(2 * f.a).clip(upper=50), False),
        (lambda f: (f.a / f.b).round(), False),
        (lambda f: np.sign(f.a.round()), False),
    ],
    ids=["low", "several", "negative", "once", "rating", "zeros", "capped", "Cauchy", "signs"],
)
def test_sentinel_in_the_target_gets_a_warning(frame, target, is_sentinel):
    warnings = ingest(frame.assign(y=target(frame)), Spec(target="y")).warnings
    assert any("data.missing" in warning for warning in warnings) == is_sentinel

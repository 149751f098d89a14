"""Bands, effects and rules. Printed conditions are parsed and evaluated on the original data."""

import json
import operator
import re
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from fsengine.inspection.bands import make_numeric_bands
from fsengine.inspection.effects import compute_effect, compute_interaction, get_displayed_outcomes
from fsengine.inspection.rules import find_rules
from fsengine.preprocessing.ingest import ingest
from fsengine.spec import Spec
from helpers import make_noise_frame

OPERATORS = {"<": operator.lt, "≥": operator.ge}


def make_table(frame, target="y", **columns):
    return ingest(frame, Spec.parse({"target": target, "columns": columns})).table


def compute_column_effect(table, label):
    return compute_effect(table, table.column_indices[label], get_displayed_outcomes(table, "y"))


def parse_value(column, text):
    if column.dtype.kind in "Mm":
        return {"M": pd.Timestamp, "m": pd.Timedelta}[column.dtype.kind](text)
    if column.dtype.kind in "fiu":
        return (float if column.dtype.kind == "f" else int)(text.replace(",", ""))
    return json.loads(text.lower() if column.dtype == bool else text) if text[0] in '"TF' else text


def evaluate_conditions(frame, conditions):
    mask = np.ones(len(frame), bool)
    for condition in re.findall(r'((?:"[^"]*"|.)+?)(?: and |$)', conditions):
        if match := re.fullmatch(r"(.+) ≤ (\w+) < (.+)", condition):
            column = frame[match[2]]
            low, high = parse_value(column, match[1]), parse_value(column, match[3])
            mask &= (column >= low) & (column < high)
            continue
        label, sign, text = condition.split(" ", 2)
        column = frame[label]
        if sign != "is":
            mask &= OPERATORS[sign](column, parse_value(column, text))
        elif text == "missing":
            mask &= column.isna()
        else:
            mask &= np.any([column == parse_value(column, v) for v in text.split(" or ")], axis=0)
    return np.asarray(mask)


def add_missing_values(values, rng):
    return pd.Series(values).mask(rng.random(len(values)) < 0.2)


COLUMN_GENERATORS = {
    "low variance": lambda z, rng: 51.5 + z / 1e5,
    "millions": lambda z, rng: 1e7 + 1e3 * z,
    "tiny": lambda z, rng: z * 1e-12,
    "float32": lambda z, rng: (z / 3).round(1).astype(np.float32),
    "nanoseconds": lambda z, rng: 1_700_000_000_000_000_000 + (z * 40).astype(np.int64),
    "zeros": lambda z, rng: np.maximum(z - 0.5, 0),
    "infinite": lambda z, rng: np.where(z > 1, np.inf, z),
    "boolean": lambda z, rng: z > 0,
    "missing": add_missing_values,
    "seconds": lambda z, rng: pd.Timestamp("2026-03-01") + pd.to_timedelta(z * 5, "s").round("ms"),
    "years": lambda z, rng: pd.Timestamp("1970-06-01") + pd.to_timedelta((z * 900).round(), "D"),
    "durations": lambda z, rng: pd.to_timedelta((z * 1e5).round(), "s"),
    "ordinal": lambda z, rng: pd.qcut(z, 12, labels=[f"g{k}" for k in range(12)]),
    "ambiguous levels": lambda z, rng: add_missing_values(
        np.array(["other", "missing", "a and b", "rest", "< 5"])[np.digitize(z, [-1, 0, 0.5, 1])],
        rng,
    ),
    "many levels": lambda z, rng: [f"level{k}" for k in (z * 20).astype(int)],
}


@pytest.mark.parametrize(
    ("kind", "task"), list(zip(COLUMN_GENERATORS, cycle(["binary", "numeric"])))
)
def test_printed_rule_selects_its_reported_rows(kind, task):
    frame, rng = make_noise_frame(900, 3)
    signal = 2 * frame.c0 + frame.c1 * frame.c2 + rng.normal(0, 0.5, 900)
    frame["c0"] = COLUMN_GENERATORS[kind](frame.c0.to_numpy(), rng)
    frame["y"] = 3e6 + 1e5 * signal if task == "numeric" else np.where(signal > 1, "go", "stay")
    rules = find_rules(make_table(frame), "y")
    assert 2 <= len(rules) <= 6
    assert rules.rule.str.contains("c0").any()
    for rule in rules.itertuples():
        pattern = r"(.+) → y is (\w+)(?: \((.+)\))?, (.+)% of (.+) rows \(usually (.+)%\)"
        conditions, name, limit, percent, rows, overall = re.fullmatch(pattern, rule.rule).groups()
        mask = evaluate_conditions(frame, conditions)
        has_outcome = evaluate_conditions(frame, f"y {limit or f'is {name}'}")
        assert mask.sum() == int(rows.replace(",", "")) == rule.rows, rule.rule
        assert has_outcome[mask].mean() == pytest.approx(rule.share)
        assert 100 * rule.share == pytest.approx(float(percent), abs=0.5)
        assert 100 * has_outcome.mean() == pytest.approx(float(overall), abs=0.5)


@given(
    st.sampled_from([16, 32, 64]).flatmap(
        lambda width: st.lists(
            st.floats(allow_infinity=False, width=width), min_size=1, max_size=80
        ).map(lambda values: np.array(values, f"float{width}"))
    )
)
def test_band_conditions_match_band_codes(values):
    bands = make_numeric_bands("x", values, 5)
    assert len(set(bands.names)) == len(bands.names) <= 5
    for k in range(bands.code_count if bands.cuts else 0):
        mask = evaluate_conditions(pd.DataFrame({"x": values}), bands.format_condition([k]))
        assert mask.any()
        assert (mask == (bands.codes == k)).all()


def test_band_bounds_are_round_numbers():
    bands = make_numeric_bands("x", np.linspace(0, 2999, 1000), 3)
    assert bands.names == ["< 1000", "1000 to < 2000", "≥ 2000"]


def test_rules_partition_a_pure_interaction():
    frame, rng = make_noise_frame(3000, 5)
    frame["y"] = (frame.c3 * frame.c4 > 0) ^ (rng.random(3000) < 0.05)
    conditions = [rule.split(" → ")[0] for rule in find_rules(make_table(frame), "y").rule]
    assert len(conditions) == 4
    cover_counts = np.sum(
        [evaluate_conditions(frame, condition) for condition in conditions], axis=0
    )
    assert cover_counts.mean() == pytest.approx(1, abs=0.15)
    assert all(set(re.findall(r"c\d", text)) == {"c3", "c4"} for text in conditions)


def test_rules_on_one_feature_do_not_overlap():
    frame, rng = make_noise_frame(5000, 1)
    rules = find_rules(
        make_table(frame.assign(y=frame.c0 + rng.logistic(size=5000) / 2 > 1.5)), "y"
    )
    covered = np.sum(
        [evaluate_conditions(frame, rule.split(" → ")[0]) for rule in rules.rule], axis=0
    )
    assert covered.max() == 1


def test_effects_and_rules_use_weights():
    rng = np.random.default_rng(0)
    x, is_heavy = rng.random(2000), rng.random(2000) < 0.25
    frame = pd.DataFrame(
        {"x": x, "y": np.where(is_heavy, x, 1 - x), "w": np.where(is_heavy, 50.0, 1)}
    )
    table = make_table(frame, weight="w")
    effect = compute_column_effect(table, "x")
    lowest = frame[evaluate_conditions(frame, f"x {effect.bands[0].name}")]
    assert effect.means[0].mean[0] == pytest.approx(np.average(lowest.y, weights=lowest.w))
    assert (np.diff(effect.means[0].mean) > 0).all()
    assert re.match(r"x ≥ .* → y is high .* by weight", find_rules(table, "y").rule[0])


def test_rate_rule_reports_events_over_exposure():
    frame, rng = make_noise_frame(3000, 2)
    frame["years"] = rng.uniform(0.1, 2, 3000)
    frame["y"] = rng.poisson(0.2 * frame.years * np.exp(frame.c0))
    rules = find_rules(make_table(frame, exposure="years"), "y")
    assert rules.outcome[:2].tolist() == ["high", "low"]
    for rule in rules.itertuples():
        rows = frame[evaluate_conditions(frame, rule.rule.split(" → ")[0])]
        assert f"is {rows.y.sum() / rows.years.sum():.3g} in {len(rows):,} rows" in rule.rule


def test_confidence_intervals_match_scipy_and_statsmodels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": ["a"] * 60 + ["b"] * 39 + ["c"], "y": rng.normal(size=100)})
    frame["id"] = rng.normal(size=100)
    for y in (frame.y, (frame.y > 0) & (frame.g != "b")):
        effect = compute_column_effect(make_table(frame.assign(y=y)), "g")
        intervals = zip(effect.means[0].low, effect.means[0].high, strict=True)
        for band, interval in zip(effect.bands, intervals, strict=True):
            rows = y[frame.g == band.name]
            if len(rows) == 1:
                assert np.isnan(interval).all()
            elif y.dtype == bool:
                wilson = proportion_confint(rows.sum(), len(rows), method="wilson")
                assert interval == pytest.approx(wilson, abs=1e-9)
            else:
                assert interval == pytest.approx(stats.ttest_1samp(rows, 0).confidence_interval())


@pytest.mark.parametrize("levels", [28, 200])
def test_extreme_levels_are_not_pooled(levels):
    rng = np.random.default_rng(0)
    names = np.r_[rng.integers(0, levels - 2, 5000).astype(str), ["high", "low"] * 8]
    y = rng.normal(size=len(names)) + 9.0 * (names == "high") - 9.0 * (names == "low")
    effect = compute_column_effect(
        make_table(pd.DataFrame({"town": np.char.add("_", names), "y": y})), "town"
    )
    assert (effect.bands[0].name, effect.bands[-1].name) == ("_high", "_low")
    assert len(effect.bands) == min(levels, 31)
    assert effect.row_counts.sum() == len(names)


def test_all_classes_are_displayed_and_sparse_cells_are_nan():
    frame, rng = make_noise_frame(900, 1)
    frame = frame.assign(c1=frame.c0 + rng.normal(0, 0.1, 900), y=rng.choice(list("abc"), 900))
    table = make_table(frame)
    assert sum(means.mean for means in compute_column_effect(table, "c0").means) == pytest.approx(1)
    interaction = compute_interaction(table, 0, 1, get_displayed_outcomes(table, "y"))
    assert (interaction.row_counts == 0).any()
    assert all((np.isnan(m.mean) == (interaction.row_counts < 5)).all() for m in interaction.means)

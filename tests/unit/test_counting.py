"""Binning and information measures against pandas, SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mutual_info_score

import fsengine
from fsengine.kernels.counting import compute_joint_entropy, make_nlogn_table
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.discretize import discretize
from fsengine.preprocessing.table import Table
from fsengine.spec.sections import Bins


def bin_values(values, **bins):
    values = np.array(values, float)
    return discretize(Table(["a"], [values], ["number"], values, 0), Bins(**bins)).codes[0]


def make_discrete_frame(seed, row_count=400):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(0, 3, (row_count, 4))).add_prefix("c")
    y = (frame.c0 + rng.integers(0, 2, row_count)) % 3
    return frame.assign(y=y, other=rng.random(row_count))


def score_information(frame, subset, **settings):
    return fsengine.score(frame, subset, "y", fitness={"kind": "information", **settings})


@given(st.lists(st.integers(-5, 40), min_size=1, max_size=200), st.integers(2, 9), st.booleans())
def test_bins_preserve_order_and_never_split_ties(values, count, equal_width):
    method = "equal-width" if equal_width else "equal-frequency"
    codes = bin_values(values, count=count, method=method)
    pairs = sorted(set(zip(values, codes.tolist(), strict=True)))
    assert len(pairs) == len(set(values))
    assert [code for _, code in pairs] == sorted(code for _, code in pairs)
    assert set(codes) == set(range(codes.max() + 1)) <= set(range(count))


def test_bins_match_pandas_on_distinct_values():
    x = np.random.default_rng(0).lognormal(size=1000) ** 0.3
    assert (bin_values(x, count=5) == pd.qcut(x, 5, labels=False)).all()
    assert (bin_values(x, count=5, method="equal-width") == pd.cut(x, 5, labels=False)).all()


def test_rare_and_missing_values_get_their_own_levels():
    assert np.bincount(bin_values([0] * 90 + [1] * 7 + [np.nan] * 3)).tolist() == [90, 7, 3]


def test_take_rows_preserves_bins_and_restandardizes_scores():
    x, rows = np.random.default_rng(0).lognormal(size=300), np.arange(0, 300, 3)
    binned = BinnedFeatures(Table(["x"], [x], ["number"], x, 0))
    sample = binned.take_rows(rows)
    assert (sample.codes == binned.codes[:, rows]).all()
    assert sample.scores[0, sample.codes[0]].std() == pytest.approx(1)


@given(st.integers(0, 999), st.integers(1, 120), st.integers(2, 250))
def test_joint_entropy_is_exact_for_subsets_of_any_size(seed, column_count, level_count):
    rng = np.random.default_rng(seed)
    distinct_rows = rng.integers(0, level_count, (column_count, 40), np.uint8)
    codes = distinct_rows.take(rng.integers(0, 40, 300), axis=1)
    actual = compute_joint_entropy(
        codes, np.full(column_count, level_count), np.arange(column_count), make_nlogn_table(300)
    )
    counts = np.unique(codes, axis=1, return_counts=True)[1]
    assert actual == pytest.approx(stats.entropy(counts), abs=1e-11)


@pytest.mark.parametrize("seed", range(4))
def test_information_and_chi_square_match_sklearn_and_scipy(seed):
    frame = make_discrete_frame(seed)
    cells = frame.c0 * 3 + frame.c1
    expected = mutual_info_score(cells, frame.y) / stats.entropy(frame.y.value_counts())
    actual = score_information(frame, ["c0", "c1"], shuffles=0, redundancy="none")
    assert actual == pytest.approx(expected)
    p = stats.chi2_contingency(pd.crosstab(cells, frame.y), correction=False).pvalue
    actual = fsengine.score(frame, ["c0", "c1"], "y", fitness="chi-square")
    assert actual == pytest.approx(-np.log(p))


def test_chance_correction_matches_the_permutation_distribution():
    frame, rng = make_discrete_frame(0), np.random.default_rng(1)
    cells, subset = (frame.c0 * 9 + frame.c1 * 3 + frame.c2).to_numpy(), ["c0", "c1", "c2"]
    cell_entropy, target_entropy = (stats.entropy(np.bincount(x)) for x in (cells, frame.y))
    tables = [np.bincount(3 * cells + rng.permutation(frame.y), minlength=81) for _ in range(500)]
    null_information = cell_entropy + target_entropy - stats.entropy(tables, axis=1)
    expected = np.quantile(null_information, 0.9) / target_entropy
    uncorrected, corrected = (
        score_information(frame, subset, shuffles=count, redundancy="none") for count in (0, 1000)
    )
    assert uncorrected - corrected == pytest.approx(expected, rel=0.05)


def test_duplicate_column_is_penalized_as_redundant():
    frame = make_discrete_frame(0, row_count=5000).assign(duplicate=lambda frame: frame.c0)
    unpenalized, corrected, published = (
        score_information(frame, ["c0", "duplicate"], redundancy=redundancy)
        for redundancy in ("none", "corrected", "published")
    )
    assert corrected == pytest.approx(unpenalized / 3, rel=0.01)  # exp(−log 3)
    assert published == pytest.approx(0, abs=0.002)

"""The tail probabilities and transforms of the score tests, against SciPy and exact sums."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from fsengine.inference.outliers import winsorize_tails
from fsengine.inference.residuals import standardize_residuals
from fsengine.inference.saddlepoint import tabulate_cumulants
from fsengine.inference.tester import ColumnTester
from fsengine.kernels.p_values import (
    combine_log_p,
    compute_bounded_log_p,
    compute_chi2_log_p,
    compute_f_log_p,
)
from fsengine.model_selection.spectral import SpectralTransform
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.table import Table


def compute_marginal_log_p(x, y, class_count=0):
    table = Table(["x"], [np.asarray(x, float)], ["number"], np.asarray(y), class_count)
    residuals = standardize_residuals(table, table.target[None] * 1.0)
    return ColumnTester(BinnedFeatures(table), residuals).test_column(0)


@given(st.floats(0.01, 1350), st.integers(1, 60))
def test_log_p_values_match_scipy(statistic, dof):
    expected = stats.chi2.logsf(statistic, dof)
    assert compute_chi2_log_p(statistic, dof)[0] == pytest.approx(expected)
    expected = stats.f.logsf(statistic / dof, dof, 5000)
    assert compute_f_log_p(statistic / dof, dof, 5000)[0] == pytest.approx(expected)


def test_log_p_values_match_closed_forms_where_p_values_underflow():
    assert compute_chi2_log_p(90_000, 1)[0] == pytest.approx(np.log(2) + stats.norm.logsf(300))
    assert compute_f_log_p(5000, 2, 4000)[0] == pytest.approx(-2000 * np.log1p(5000 / 2000))


@pytest.mark.parametrize("half_dof", [1, 3, 40, 400])
@pytest.mark.parametrize("statistic", [1400, 3000, 1e6])
def test_far_chi_square_tail_equals_a_poisson_sum(half_dof, statistic):
    expected = special.logsumexp(stats.poisson.logpmf(np.arange(half_dof), statistic / 2))
    assert compute_chi2_log_p(statistic, 2 * half_dof)[0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("half_dfn", "half_dfd"), [(1, 500), (4, 60), (30, 20_000)])
@pytest.mark.parametrize("f", [200, 1e12])
def test_far_f_tail_equals_a_binomial_sum(half_dfn, half_dfd, f):
    probability = half_dfd / (half_dfd + half_dfn * f)
    successes = np.arange(half_dfd, half_dfd + half_dfn)
    expected = special.logsumexp(stats.binom.logpmf(successes, successes[-1], probability))
    assert compute_f_log_p(f, 2 * half_dfn, 2 * half_dfd)[0] == pytest.approx(expected, rel=1e-8)


@given(st.floats(0.001, 0.99), st.integers(1, 20), st.integers(25, 400))
@settings(max_examples=30)
def test_bounded_tail_equals_a_beta_tail(fraction, dof, bound):
    actual = compute_bounded_log_p(np.array([fraction * bound]), np.array([dof]), np.array([bound]))
    expected = stats.beta.logsf(fraction, dof / 2, (bound - dof) / 2)
    if expected < -600:  # SciPy's value may underflow
        assert -np.inf < actual[0] < -599
    else:
        assert actual[0] == pytest.approx(expected, abs=1e-6)


def test_cauchy_combination_matches_its_definition_and_its_limit():
    p, weights = np.array([[0.3], [0.004], [0.8]]), np.array([[0.5], [0.3], [0.2]])
    expected = stats.cauchy.logsf((weights * stats.cauchy.isf(p)).sum())
    assert combine_log_p(np.log(p), weights)[0] == pytest.approx(expected)
    log_p = np.array([[-5000.0], [0.0], [-1.0]])
    assert combine_log_p(log_p, weights)[0] == pytest.approx(-5000 + np.log(2))


def test_cumulant_generating_function_is_exact_for_a_rare_class():
    y = (np.arange(1000) < 20) * 1.0
    y = (y - y.mean()) / y.std()
    tilts, cumulants, _ = tabulate_cumulants(y[None])[0, 0]
    expected = special.logsumexp(np.outer(tilts, y), axis=1) - np.log(1000)
    assert cumulants == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("row_count", "x_count", "y_count", "joint_count"),
    [(1000, 10, 20, 4), (5000, 3, 10, 2), (200, 100, 40, 35), (24, 12, 12, 11), (12, 6, 6, 6)],
)
def test_two_by_two_table_approximates_fishers_exact_test(row_count, x_count, y_count, joint_count):
    x, y = np.arange(row_count) < x_count, np.zeros(row_count, int)
    y[x_count - joint_count :][:y_count] = 1
    expected = stats.hypergeom.logsf(joint_count - 1, row_count, x_count, y_count)
    assert abs(compute_marginal_log_p(x, y, 2) - expected) < np.log(4)


@pytest.mark.parametrize("seed", range(5))
def test_two_samples_approximate_students_t_test(seed):
    x = np.arange(30) % 2
    y = 2 * x + np.random.default_rng(seed).uniform(-1.7, 1.7, 30)
    expected = np.log(stats.ttest_ind(y[::2], y[1::2]).pvalue)
    assert compute_marginal_log_p(x, y) == pytest.approx(expected, rel=0.25)


def test_winsorization_clips_symmetric_tails_and_preserves_the_mean():
    rng, weight = np.random.default_rng(0), np.ones(5000)
    assert np.abs(winsorize_tails(rng.standard_cauchy(5000), weight)).max() < 10
    assert winsorize_tails(np.r_[1e12, rng.normal(size=4999)], weight).max() < 4
    amounts = rng.lognormal(size=5000) * (rng.random(5000) < 0.2)
    assert winsorize_tails(amounts, weight).mean() == pytest.approx(amounts.mean(), rel=0.06)


@pytest.mark.parametrize("roles", ["group", "period", "group period"])
def test_spectral_transform_is_orthogonal_and_invertible(roles):
    period, group = np.divmod(np.random.default_rng(0).permutation(240), 6)
    spectral = SpectralTransform(
        group if "group" in roles else None, period if "period" in roles else None
    )
    values = np.random.default_rng(1).normal(size=(3, 240))
    values -= values.mean(axis=1, keepdims=True)
    components = spectral.transform(values)
    assert components @ components.T == pytest.approx(values @ values.T)
    assert spectral.inverse_transform(components) == pytest.approx(values)

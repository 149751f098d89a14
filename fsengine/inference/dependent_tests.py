"""Tests on dependent rows. Each column is tested at the level at which it varies.

A column that is independent between rows is exchangeable whatever the residuals are, so the score
tests for independent rows are valid for it; filtering the residuals only adds power. A column that
is autocorrelated, within groups or over time, is tested by GLS in `BandRegression`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fsengine.execution.threads import locked_cached_property, make_slices, parallel_map
from fsengine.inference.band_regression import BandRegression
from fsengine.inference.row_structure import RowStructure, SpectralTerms
from fsengine.inference.trend import compute_trend_log_p
from fsengine.kernels.arrays import Array
from fsengine.kernels.p_values import combine_log_p
from fsengine.model_selection.spectral import SpectralTransform
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.spec.defaults import (
    BAND_LIMITED_WEIGHT,
    GLS_TERM_WEIGHTS,
    LOW_PASS_CUTOFFS,
    MAX_DISCRETE_LEVELS,
    MIN_SAMPLE_SIZE,
    SEASONAL_CUTOFFS,
)

TERM_SLICES = (slice(0, 1), slice(1, 2), slice(2, None))  # of GLS_TERM_WEIGHTS

type BandTest = Callable[[BandRegression, Array, Array, Array], Array]


class DependentTests:
    """Tests of autocorrelated columns against `residuals`, conditional on `nuisance` terms."""

    def __init__(
        self, structure: RowStructure, residuals: Array, output_dof: Array, nuisance: Array
    ) -> None:
        self._structure, self._residuals, self._output_dof = structure, residuals, output_dof
        self._covariate_count = len(nuisance)
        if (
            structure.period is not None
        ):  # detrend: a common drift is no evidence, except for clocks
            time = structure.period - structure.period.mean()
            nuisance = np.vstack([nuisance, time, time**2])
        self._nuisance = nuisance

    def test_columns(
        self,
        binned: BinnedFeatures,
        columns: Array,
        partners: Sequence[int],
        naive_log_p: Array | None,
    ) -> Array:
        """Return each column's log p-value.

        `naive_log_p` has the results of the tests that assume independent rows. If it is None, only
        the full-spectrum test runs, which is several times faster.
        """
        structure = self._structure
        # Compute the cached properties now, or the worker threads would block on their locks.
        _ = self._full_spectrum, self._residual_skewness
        if naive_log_p is not None:
            _ = self._band_limited_tests

        def test_batch(batch: slice) -> Array:
            terms = [
                structure.make_interaction_terms(binned, [j, *partners])
                if len(partners)
                else structure.get_column_terms(binned, j)
                for j in columns[batch].tolist()
            ]
            if naive_log_p is None:
                return self._test_terms(terms, None)
            log_p = self._test_terms(terms, naive_log_p[batch])
            if (is_clock := np.array([column.is_clock for column in terms])).any():
                # The naive test must reject too, since the column need not vary with time alone.
                trend_log_p = np.maximum(self._trend_log_p, naive_log_p[batch])
                both = combine_log_p(np.array([log_p, trend_log_p]), np.ones((2, 1)))
                log_p[is_clock] = both[is_clock]
            return log_p

        cost = len(structure.sample) * (MAX_DISCRETE_LEVELS + 4 * len(self._residuals))
        return np.concatenate(parallel_map(test_batch, make_slices(len(columns), cost, 2_000_000)))

    def test_trend(self, values: Array, naive_log_p: float) -> float:
        """Return the log p-value of a linear trend in `values`."""
        terms = self._structure.transform_terms(np.tile(values[self._structure.sample], (3, 1)))
        return float(self._test_terms([terms], np.array([naive_log_p]))[0])

    def filter_residuals(self) -> Array:
        """Return the residuals with each band of above-median variance attenuated."""
        transform = self._structure.full_transform
        if transform is self._structure.sample_transform:
            gls = self._full_spectrum
        else:
            components = self._transform_rows(transform, slice(None))
            gls = BandRegression(transform, *components, transform.frequency >= 0)
        if not (nonzero := gls.weight > 0).any():
            return np.zeros_like(self._residuals)
        median, weight = np.median(gls.weight[nonzero]), np.where(nonzero, gls.weight, 1)
        gain = np.minimum(weight / median, 1) ** 2
        return transform.inverse_transform(gls.residuals / weight * gain * median)

    def estimate_efficiency(self) -> float:
        """Return the effective sample size per row, for a column in the lowest frequency band."""
        gls = self._full_spectrum
        lowest = gls.group_mean_indices if len(gls.group_mean_indices) else slice(gls.band_sizes[0])
        if not len(self._residuals) or not gls.weight[lowest].any():
            return 1.0
        return float(min(1, np.mean(gls.weight[lowest] ** 2) * np.mean(self._residuals**2)))

    def _transform_rows(
        self, transform: SpectralTransform, rows: Array | slice
    ) -> tuple[Array, Array]:
        """Return the components of the residuals and of the nuisance terms."""
        values = np.vstack([self._residuals[:, rows], self._nuisance[:, rows]])
        components = transform.transform(values - values.mean(axis=1, keepdims=True))
        components[np.abs(components) < 1e-9 * values.std(axis=1, keepdims=True)] = 0  # round-off
        return components[: len(self._residuals)], components[len(self._residuals) :]

    @locked_cached_property
    def _sample_components(self) -> tuple[Array, Array]:
        return self._transform_rows(self._structure.sample_transform, self._structure.sample)

    @locked_cached_property
    def _trend_log_p(self) -> float:
        """The log p-value of a trend in the residuals, which is evidence for every clock."""
        transform, (residuals, nuisance) = self._structure.sample_transform, self._sample_components
        indices = np.flatnonzero(transform.cluster_ids < 0)
        indices = indices[np.argsort(transform.frequency[indices])]
        return compute_trend_log_p(
            residuals[:, indices], nuisance[: self._covariate_count, indices]
        )

    @locked_cached_property
    def _full_spectrum(self) -> BandRegression:
        transform = self._structure.sample_transform
        return BandRegression(transform, *self._sample_components, transform.frequency >= 0)

    @locked_cached_property
    def _band_limited_tests(self) -> list[tuple[BandRegression, BandTest]]:
        """The low-pass score tests, and the likelihood ratio tests for seasonal period means."""
        transform = self._structure.sample_transform
        frequency, is_period = transform.frequency, transform.cluster_ids < 0
        low_pass = [frequency < limit for limit in LOW_PASS_CUTOFFS if (frequency >= limit).any()]
        seasonal = [is_period & (frequency < limit) for limit in SEASONAL_CUTOFFS]
        return [
            (BandRegression(transform, *self._sample_components, mask), test)
            for masks, test in (
                (low_pass, BandRegression.run_score_test),
                (seasonal, BandRegression.run_likelihood_ratio_test),
            )
            # The masks are nested, so equal counts mean duplicates.
            for count, mask in {np.count_nonzero(mask): mask for mask in masks}.items()
            if count >= MIN_SAMPLE_SIZE
        ]

    @locked_cached_property
    def _residual_skewness(self) -> Array:
        structure, transform = self._structure, self._structure.sample_transform
        periods = None if transform.groups else transform.periods
        unit_count = len(periods.sizes if periods else structure.sample)
        skewness = structure.compute_skewness(self._residuals[:, structure.sample])
        return np.asarray(skewness * unit_count**0.5)

    def _test_terms(self, columns: list[SpectralTerms], naive_log_p: Array | None) -> Array:
        term_count = max(len(column.components) for column in columns)
        terms = np.zeros((len(columns), term_count, columns[0].components.shape[1]), np.float32)
        for c, column in enumerate(columns):
            terms[c, : len(column.components)] = column.components
        skewness = np.abs(np.array([c.skewness for c in columns]) * self._residual_skewness)
        weights = np.array(GLS_TERM_WEIGHTS)[:, None] * [
            terms[:, s].any((1, 2)) for s in TERM_SLICES
        ]

        def run_test(gls: BandRegression, test: BandTest) -> Array:
            whitened = gls.whiten_terms(terms)
            log_p = [test(gls, whitened[:, s], self._output_dof, skewness) for s in TERM_SLICES]
            return combine_log_p(np.array(log_p), weights)

        full_log_p = run_test(self._full_spectrum, BandRegression.run_score_test)
        if naive_log_p is None or not self._band_limited_tests:
            return full_log_p
        log_p = np.array([run_test(gls, test) for gls, test in self._band_limited_tests])
        # A moving average of the target's past noise is also coherent with it at low frequencies,
        # so the naive test must reject too.
        limited_log_p = np.maximum(combine_log_p(log_p, np.ones((len(log_p), 1))), naive_log_p)
        test_weights = np.array([[1 - BAND_LIMITED_WEIGHT], [BAND_LIMITED_WEIGHT]])
        return combine_log_p(np.array([full_log_p, limited_log_p]), test_weights)

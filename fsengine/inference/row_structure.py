"""The dependence between a table's rows, and the columns' regression terms under it."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import fft
from scipy.special import ndtri

from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.model_selection.spectral import SpectralTransform
from fsengine.model_selection.splitters import get_periods
from fsengine.preprocessing.binned_features import COARSE_BINS, FINE_BINS, BinnedFeatures
from fsengine.preprocessing.table import Table
from fsengine.spec.defaults import (
    MAX_CLOCK_NOISE_RATIO,
    MAX_DISCRETE_LEVELS,
    MAX_STANDARD_DEVIATIONS,
    MAX_TEST_SAMPLE_ROWS,
    MIN_AUTOCORRELATION,
    MIN_CLOCK_R2,
    MIN_SAMPLE_SIZE,
    TREND_COMPONENT_COUNT,
)

MAX_CACHED_VALUES = 40_000_000


class SpectralTerms(NamedTuple):
    components: Array  # terms × components: two trends, then the terms of the omnibus test
    skewness: Array  # of the first term
    is_clock: bool = False


class RowStructure:
    """The part of the tests on dependent rows that does not depend on the residuals."""

    def __init__(self, table: Table) -> None:
        self._values, self._group, self.period = table.values, table.group, get_periods(table)
        keys = self._group, self.period, table.location
        self.full_transform = self.sample_transform = SpectralTransform(*keys)
        self.sample = subsample_rows(np.arange(table.row_count), MAX_TEST_SAMPLE_ROWS, 0)
        if len(self.sample) < table.row_count:
            sampled_keys = (None if key is None else key[self.sample] for key in keys)
            self.sample_transform = SpectralTransform(*sampled_keys)
        self._term_cache: dict[int, SpectralTerms] = {}
        self._autocorrelated: Array | None = None

    def get_autocorrelated_mask(self, binned: BinnedFeatures) -> Array:
        """Mark the columns whose lag-1 correlation or Cohen's kappa, within groups or over time,
        exceeds MIN_AUTOCORRELATION in magnitude."""
        if self._autocorrelated is None:
            mask = np.zeros(binned.column_count, bool)
            pair_sets = [_sample_adjacent_rows(self._group, self.period)]
            if self._group is not None and self.period is not None:
                pair_sets.append(_sample_adjacent_rows(None, self.period))
            for pairs in (pairs for pairs in pair_sets if pairs.size):
                lagged, current = (binned.codes.take(rows, axis=1) for rows in pairs)
                a, b = (np.take_along_axis(binned.scores, c, axis=1) for c in (lagged, current))
                norms = np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1))
                correlation = (a * b).sum(axis=1) / np.maximum(norms, 1e-9)
                chance = ((binned.counts / binned.row_count) ** 2).sum(axis=1)
                kappa = ((lagged == current).mean(axis=1) - chance) / np.maximum(1 - chance, 1e-9)
                mask |= np.maximum(np.abs(correlation), np.abs(kappa)) > MIN_AUTOCORRELATION
            self._autocorrelated = mask
        return self._autocorrelated

    def compute_skewness(self, values: Array) -> Array:
        """Return Σ x³ / (Σ x²)^1.5 over the rows, or over the periods if there are no groups."""
        if (periods := self.sample_transform.periods) and not self.sample_transform.groups:
            values = periods.compute_means(values)
        values = values - values.mean(axis=1, keepdims=True)
        squares = values**2
        return np.asarray((squares * values).sum(axis=1) / (squares.sum(axis=1) ** 1.5 + 1e-30))

    def make_trend_terms(self, binned: BinnedFeatures, j: int) -> Array:
        """Return the linear term and normal scores of column j, or indicators if it is nominal."""
        if not binned.ordered[j]:
            return make_indicators(binned.codes[j])[:MAX_DISCRETE_LEVELS]
        return np.array([self.make_linear_term(binned, j), binned.scores[j].take(binned.codes[j])])

    def make_linear_term(
        self, binned: BinnedFeatures, j: int, rows: Array | slice = slice(None)
    ) -> Array:
        """Standardize the raw values: binning would lose a slowly varying column's increments."""
        if not binned.ordered[j] or binned.observed_level_counts[j] <= 2:
            return np.asarray(binned.scores[j].take(binned.codes[j, rows]))
        values = self._values[j][rows].astype(float)
        observed = values[~np.isnan(values)]
        if not len(observed) or observed.min() == observed.max():
            return np.zeros(len(values))
        values = np.nan_to_num((values - observed.mean()) / np.ptp(observed))
        limit = MAX_STANDARD_DEVIATIONS
        return np.asarray(np.clip(values / values.std(), -limit, limit))

    def get_column_terms(self, binned: BinnedFeatures, j: int) -> SpectralTerms:
        if j in self._term_cache:
            return self._term_cache[j]
        linear, codes = self.make_linear_term(binned, j, self.sample), binned.codes[j, self.sample]
        level_count = binned.observed_level_counts[j]
        if binned.ordered[j] and level_count > MAX_DISCRETE_LEVELS:
            # Interpolate the ranks: jumps between bins would dominate a slow column's increments.
            counts = np.bincount(codes, minlength=binned.level_counts[j])[:level_count]
            levels = np.flatnonzero(counts)
            means = np.bincount(codes, linear)[levels] / counts[levels]
            ranks = (
                np.interp(linear, means, binned.ranks[j, levels]) if len(levels) else linear + 0.5
            )
            is_missing = codes == binned.missing_code[j]
            normal_scores = ndtri(ranks) * ~is_missing
            frequencies = np.pi * np.arange(1, COARSE_BINS + 1)
            basis = np.cos(np.outer(frequencies, ranks).astype(np.float32))
            if is_missing.any():
                basis = np.vstack([basis * ~is_missing, is_missing])
        else:
            normal_scores, basis = binned.scores[j].take(codes), make_indicators(codes)
        terms = self.transform_terms(np.vstack([linear, normal_scores, basis]))
        terms = terms._replace(is_clock=self._is_clock(linear))
        if len(self._term_cache) * terms.components.size < MAX_CACHED_VALUES:
            self._term_cache[j] = terms
        return terms

    def _is_clock(self, values: Array) -> bool:
        """Whether `values` mostly follow time, monotonically or with stationary noise.

        A random walk is no clock even with a drift: it deviates from its trend mainly at the lowest
        frequencies.
        """
        periods = self.sample_transform.periods
        if not periods or self.sample_transform.spatial_basis is not None:
            return False
        means = periods.compute_means(values)
        if np.ptp(means) < 1e-6:
            return False
        time = np.linspace(-1, 1, len(means))
        if np.corrcoef(time, means)[0, 1] ** 2 <= MIN_CLOCK_R2:
            return False
        if (steps := np.diff(means)).min() * steps.max() > -1e-9 * means.var():
            return True
        if len(means) < TREND_COMPONENT_COUNT:
            return False
        noise = means - np.polynomial.Polynomial.fit(time, means, 2)(time)
        power = fft.dct(noise)[3:TREND_COMPONENT_COUNT] ** 2  # the fit absorbs the first three
        slow, fast = power[:MIN_SAMPLE_SIZE].mean(), power[MIN_SAMPLE_SIZE:].mean()
        return bool(slow < MAX_CLOCK_NOISE_RATIO * fast)

    def make_interaction_terms(self, binned: BinnedFeatures, columns: list[int]) -> SpectralTerms:
        """Return the rank product, the first column's normal scores and the joint indicators."""
        j, rows = columns[0], self.sample
        product = binned.multiply_ranks(columns)[rows]
        normal_scores = binned.scores[j].take(binned.codes[j, rows])
        cells = binned.get_joint_codes(columns, 3 if len(columns) == 2 else 2)[0][rows]
        return self.transform_terms(np.vstack([product, normal_scores, make_indicators(cells)]))

    def transform_terms(self, terms: Array) -> SpectralTerms:
        """Center and transform `terms` (terms × sampled rows)."""
        terms = (terms - terms.mean(axis=1, keepdims=True)).astype(np.float32)
        transform = self.sample_transform
        components = transform.transform(terms)
        components[np.abs(components) < 1e-5 * terms.std(axis=1, keepdims=True)] = 0  # round-off
        is_alias = transform.frequency > self._estimate_max_frequency(terms)
        components[:, (transform.cluster_ids < 0) & is_alias] = 0
        if transform.spatial_basis is not None:  # a field's gradient persists from cell to cell
            components[:, transform.cluster_ids >= 0] = 0
        return SpectralTerms(components, self.compute_skewness(terms[:1]))

    def _estimate_max_frequency(self, terms: Array) -> float:
        """Return the Nyquist frequency of piecewise constant `terms`, like daily values on hourly
        rows. Higher frequencies are aliases of lower ones."""
        if (periods := self.sample_transform.periods) is None:
            return 1.0
        changes = np.diff(terms[:3].take(periods.order, axis=1)).any(axis=0)
        run_lengths = np.diff(periods.part_ids[periods.order[1:][changes]])
        if len(run_lengths) < MIN_SAMPLE_SIZE:
            return 1.0
        run_length = float(np.quantile(run_lengths, 0.25))
        return 1 / run_length if run_length > 2 else 1.0  # a weekend flag is still a daily variable


_structures: WeakKeyDictionary[Table, RowStructure] = WeakKeyDictionary()


def get_row_structure(table: Table) -> RowStructure | None:
    """Return the cached structure of `table`, or None if its rows are independent."""
    if table.group is None and get_periods(table) is None:
        return None
    if table not in _structures:
        _structures[table] = RowStructure(table)
    return _structures[table]


def make_indicators(codes: Array) -> Array:
    """Dummy-code the most frequent levels, leaving at least one as the reference level."""
    counts = np.bincount(codes)
    count = int(np.clip(np.count_nonzero(counts) - 1, 1, FINE_BINS))
    return np.asarray(codes == np.argsort(-counts, kind="stable")[:count, None], np.float32)


def _sample_adjacent_rows(group: Array | None, period: Array | None) -> Array:
    """Return 2 × pairs: the index of a row, and that of the next row in its series."""
    order = np.lexsort([key for key in (period, group) if key is not None])
    pairs = np.array([order[:-1], order[1:]])
    if group is not None:
        pairs = pairs[:, group[pairs[0]] == group[pairs[1]]]
    return pairs[:, subsample_rows(np.arange(pairs.shape[1]), 3000, 0)]

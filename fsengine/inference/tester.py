"""Tests of whether the residuals' mean depends on a column, marginally or given partner columns.

Every result is a log p-value without correction for multiple testing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsengine.execution.threads import make_slices, parallel_map
from fsengine.inference.dependent_tests import DependentTests
from fsengine.inference.residuals import StandardizedResiduals
from fsengine.inference.row_structure import make_indicators
from fsengine.inference.score_tests import ScoreTests
from fsengine.inference.spread import correct_for_skewness, measure_spread, stabilize_variance
from fsengine.kernels.arrays import Array
from fsengine.kernels.p_values import combine_log_p
from fsengine.kernels.score_statistics import accumulate_channels
from fsengine.preprocessing.binned_features import COARSE_BINS, FINE_BINS, BinnedFeatures
from fsengine.spec.defaults import (
    CONCLUSIVE_LOG_P,
    MIN_SAMPLE_SIZE,
    MIN_VARIANCE_FRACTION,
    PRETEST_ALPHA,
)

MIN_EFFECTIVE_SAMPLE_SIZE = 3.0  # only reported
MAX_CHECKED_P_VALUE = 0.1  # saves work: a larger p-value is not checked for a change of spread


class ColumnTester:
    """Tests of a table's columns against one set of residuals."""

    def __init__(
        self,
        binned: BinnedFeatures,
        residuals: StandardizedResiduals,
        model_columns: Sequence[int] = (),
        predictions: Array | None = None,
    ) -> None:
        """`model_columns` are the columns of the model that produced `residuals`, and
        `predictions` (outputs × rows) are its raw predictions."""
        self.binned, self.residuals, self._structure = binned, residuals, residuals.structure
        self._single_stratum = np.zeros(binned.row_count, np.uint32)
        # An orthonormal basis of the trends conditioned on, and the R² on it of each column's
        # normal scores and linear scores.
        self._basis = np.empty((0, binned.row_count))
        self._trend_r2 = np.zeros((2, binned.column_count))
        self._nuisance = np.empty((0, binned.row_count))  # the GLS covariates, on dependent rows
        fine_bins = min(FINE_BINS, binned.row_count // MIN_SAMPLE_SIZE)
        self._omnibus_bins = sorted({COARSE_BINS, max(COARSE_BINS, fine_bins)})
        self._weighted_log_p: dict[tuple[int, ...], dict[int, float]] = {}  # by strata and column
        self._cache: dict[tuple[object, ...], Any] = {}
        # On dependent rows the model's slopes have large errors, so the GLS re-estimates them.
        if self._structure:
            for j in model_columns:
                self._add_nuisance(self._structure.make_trend_terms(binned, j))
            # Its curves are overfitted too, and their errors would look like interactions.
            if predictions is not None and len(model_columns):
                self._add_nuisance(predictions)

    @property
    def effective_sample_size(self) -> float:
        """The equivalent number of independent rows, for an autocorrelated column."""
        size = self.residuals.effective_sample_size
        if self._structure is None:
            return size
        efficiency = self._get_dependent_tests().estimate_efficiency()
        return max(min(size, MIN_EFFECTIVE_SAMPLE_SIZE), size * efficiency)

    def test_columns(self, columns: Array, partners: Sequence[int] = ()) -> Array:
        """Test each of `columns`, within the coarsest strata of `partners` if there are any."""
        bin_count = self._choose_bin_counts(len(partners) + 1)[0] if len(partners) else 0
        return self._compute_log_p(np.asarray(columns, np.int64), partners, bin_count)

    def test_column(self, j: int, partners: Sequence[int] = ()) -> float:
        """Test column j given `partners`, combining coarse and fine strata."""
        bin_counts = self._choose_bin_counts(len(partners) + 1) if len(partners) else [0]
        if self._structure and self._structure.get_autocorrelated_mask(self.binned)[j]:
            bin_counts = bin_counts[:1]
        columns = np.array([j], np.int64)
        log_p = [self._compute_log_p(columns, partners, count) for count in bin_counts]
        return float(_combine_equally(log_p)[0])

    def test_trend(self, values: Array) -> float:
        """Test for a linear trend in `values`, in 61 bins over ±5 standard deviations."""
        scaled = (values - values.mean()) / max(values.std(), 1e-300) * 6
        codes = (np.clip(scaled, -30, 30) + 30.5).astype(np.uint8)[None]
        columns, trends = np.zeros(1, np.int64), [np.arange(61.0)[None]]
        tests = self._get_score_tests()[0]
        log_p = float(tests.compute_log_p(codes, columns, trends, [], np.ones((1, 1)))[0])
        return self._get_dependent_tests().test_trend(scaled, log_p) if self._structure else log_p

    def condition_on(self, j: int, columns: Array) -> None:
        """Make later tests of `columns` conditional on the trend of column j."""
        binned, columns = self.binned, np.asarray(columns, np.int64)
        if self._structure:
            self._add_nuisance(self._structure.make_trend_terms(binned, j))
        trend = binned.scores[j].take(binned.codes[j])
        trend = trend - (self._basis @ trend) @ self._basis
        if (norm := np.linalg.norm(trend)) > 0.1 * math.sqrt(binned.row_count):
            self._basis = np.vstack([self._basis, trend / norm])
            self._set_residuals(self.residuals.values)
            sums = np.zeros((len(columns), 1, 1, binned.scores.shape[1]))
            accumulate_channels(binned.codes, columns, self._basis[-1:], self._single_stratum, sums)
            for k, scores in enumerate((binned.scores, binned.linear_scores)):
                projection = np.einsum("cl,cl->c", sums[:, 0, 0], scores[columns])
                self._trend_r2[k, columns] += projection**2 / binned.row_count

    def regress_out(self, terms: Array) -> None:
        """Subtract a lightly penalized ridge fit on `terms` (terms × rows) from the residuals."""
        if self._structure:
            self._add_nuisance(terms)
        values, gram = self.residuals.values, terms @ terms.T + 0.5 * np.eye(len(terms))
        self._set_residuals(values - np.linalg.solve(gram, terms @ values.T).T @ terms)

    def regress_out_cells(self, columns: Sequence[int]) -> None:
        """Subtract the joint effect of `columns` from the residuals."""
        self.regress_out(self.binned.multiply_ranks(columns)[None])
        bin_counts = self._choose_bin_counts(len(columns))
        if self._structure:  # fine cell means of autocorrelated residuals would add noise
            cells = self.binned.get_joint_codes(columns, bin_counts[0])[0]
            self.regress_out(make_indicators(cells))
            return
        cells, cell_count = self.binned.get_joint_codes(columns, bin_counts[-1])
        sizes = np.bincount(cells, minlength=cell_count) + 2  # shrinks the means towards zero
        values = self.residuals.values
        means = [(np.bincount(cells, output, cell_count) / sizes)[cells] for output in values]
        self._set_residuals(values - np.array(means))

    def _add_nuisance(self, terms: Array) -> None:
        self._nuisance, self._cache = np.vstack([self._nuisance, terms]), {}

    def _project_out_basis(self, values: Array) -> Array:
        return np.asarray(values - (values @ self._basis.T) @ self._basis)

    def _set_residuals(self, values: Array) -> None:
        self.residuals.values, self._cache = self._project_out_basis(values), {}

    def _choose_bin_counts(self, order: int) -> list[int]:
        """Return a coarse bin count for a table of `order` columns, and a finer one if it fits."""
        coarse = 3 if order == 2 else 2
        fine = min(6, int((self.binned.row_count / 30) ** (1 / order)))
        return sorted({coarse, max(coarse, fine)})

    def _get_cached[T](self, key: tuple[object, ...], factory: Callable[[], T]) -> T:
        if (value := self._cache.get(key)) is None:
            value = factory()
            # Each entry holds copies of the residuals, so older ones are evicted.
            recent = [*self._cache.items()][-8 if self._structure else -2 :]
            self._cache = dict(recent) | {key: value}
        return value

    def _get_residuals(self, filtered: bool) -> StandardizedResiduals:
        def filter_residuals() -> StandardizedResiduals:
            values = self._get_dependent_tests().filter_residuals()
            return replace(self.residuals, values=self._project_out_basis(values))

        if filtered and self._structure:
            return self._get_cached(("filtered",), filter_residuals)
        return self.residuals

    def _get_score_tests(
        self, partners: Sequence[int] = (), bin_count: int = 0, filtered: bool = False
    ) -> list[ScoreTests]:
        return self._get_cached(
            (filtered, bin_count, *partners),
            lambda: self._make_score_tests(self._get_residuals(filtered), partners, bin_count),
        )

    def _make_score_tests(
        self, residuals: StandardizedResiduals, partners: Sequence[int], bin_count: int
    ) -> list[ScoreTests]:
        """Return the tests of `residuals` and, if they are heavy-tailed, of their Huber scores."""
        strata, slopes, variants = self._single_stratum, np.ones(1), [residuals]
        if len(partners):
            strata, count = self.binned.get_joint_codes(partners, bin_count)
            sizes = np.maximum(np.bincount(strata, minlength=count), 1)
            slopes = np.bincount(strata, self.binned.multiply_ranks(partners), count) / sizes
        elif (scores := residuals.compute_huber_scores()) is not None:
            variants.append(replace(residuals, values=self._project_out_basis(scores)))
        return [ScoreTests(variant, strata, slopes, len(self._basis)) for variant in variants]

    def _get_dependent_tests(
        self, partners: Sequence[int] = (), bin_count: int = 0
    ) -> DependentTests:
        def make_tests() -> DependentTests:
            structure, residuals, nuisance = self._structure, self.residuals, self._nuisance
            assert structure
            if len(partners):
                cells = self.binned.get_joint_codes(partners, bin_count)[0]
                linear_terms = [structure.make_linear_term(self.binned, j) for j in partners]
                nuisance = np.vstack([nuisance, make_indicators(cells), *linear_terms])
            return DependentTests(structure, residuals.values, residuals.output_dof, nuisance)

        return self._get_cached(("dependent", bin_count, *partners), make_tests)

    def _compute_log_p(self, columns: Array, partners: Sequence[int], bin_count: int) -> Array:
        log_p, mask = np.empty(len(columns)), np.zeros(len(columns), bool)
        if self._structure:
            mask = self._structure.get_autocorrelated_mask(self.binned)[columns]
        if not mask.all():
            tests = self._get_score_tests(partners, bin_count, filtered=True)
            log_p[~mask] = self._run_score_tests(tests, columns[~mask], bin_count)
        if mask.any():
            naive_log_p = None
            if not len(partners):
                naive_log_p = self._run_score_tests(self._get_score_tests(), columns[mask], 0)
            gls = self._get_dependent_tests(partners, bin_count)
            log_p[mask] = gls.test_columns(self.binned, columns[mask], partners, naive_log_p)
        if self.residuals.numeric:
            self._correct_for_spread(log_p, columns, partners, bin_count)
        return log_p

    def _correct_for_spread(
        self, log_p: Array, columns: Array, partners: Sequence[int], bin_count: int
    ) -> None:
        """Raise `log_p` to the weighted test's for the significant columns that change the spread.

        Each is checked once, and not again after `condition_on`.
        """
        bounds = self._weighted_log_p.setdefault((bin_count, *partners), {})
        # Winsorizing can create a chi-square statistic up to the sum of squares that it removed.
        min_log_p = CONCLUSIVE_LOG_P - np.square(self.residuals.excess).sum()
        is_doubtful = (log_p > min_log_p) & (log_p < math.log(MAX_CHECKED_P_VALUE))
        if new := [j for j in columns[is_doubtful].tolist() if j not in bounds]:
            spread = measure_spread(self._get_residuals(filtered=True))
            tests = [ScoreTests(spread, self._single_stratum, np.ones(1), 0)]
            spread_log_p = self._run_score_tests(tests, np.array(new), 0, conditional=False)
            for j, is_spread in zip(new, spread_log_p < math.log(PRETEST_ALPHA), strict=True):
                bounds[j] = self._test_weighted(j, partners, bin_count) if is_spread else -math.inf
        checked = [bounds[j] for j in columns[is_doubtful].tolist()]
        log_p[is_doubtful] = np.maximum(log_p[is_doubtful], checked)

    def _test_weighted(self, j: int, partners: Sequence[int], bin_count: int) -> float:
        """Test column j with each row weighted by the inverse spread in its bin."""
        binned, log_p = self.binned, math.inf
        cells = [binned.get_level_map(count)[j][binned.codes[j]] for count in self._omnibus_bins]
        # Filtering removes the slow part of an effect, and reveals the fast part.
        for filtered in (False, True) if self._structure else (False,):
            weighted = stabilize_variance(self._get_residuals(filtered), cells[-1], cells[0])
            if weighted is None:
                return -math.inf
            residuals, skewness = weighted
            residuals.values = self._project_out_basis(residuals.values)
            tests = self._make_score_tests(residuals, partners, bin_count)
            uncorrected = self._run_score_tests(tests, np.array([j]), bin_count)[0]
            log_p = min(log_p, correct_for_skewness(uncorrected, skewness))
        return log_p

    def _run_score_tests(
        self, tests: list[ScoreTests], columns: Array, bin_count: int, conditional: bool = True
    ) -> Array:
        """Combine `tests`. `bin_count` is that of their strata, or 0 if they have no partners.
        `conditional` says that the trends conditioned on are projected out of their residuals."""
        binned = self.binned
        if bin_count:
            trends, bin_counts = [binned.uniform_scores], [bin_count]
            tolerances = np.ones_like(self._trend_r2)
        else:
            trends, bin_counts = [binned.scores, binned.linear_scores], self._omnibus_bins
            tolerances = np.maximum(1 - self._trend_r2 * conditional, MIN_VARIANCE_FRACTION)
        level_maps = [binned.get_level_map(count) for count in bin_counts]

        def test_batch(batch: slice) -> Array:
            indices = columns[batch]
            scores, bins = ([array[indices] for array in arrays] for arrays in (trends, level_maps))
            arguments = binned.codes, indices, scores, bins, tolerances[:, indices]
            return _combine_equally([test.compute_log_p(*arguments) for test in tests])

        cell_count = len(tests[0].slopes) * binned.scores.shape[1]
        cost = len(tests[0].channels) * (min(binned.row_count, 50_000) + 10 * cell_count)
        return np.concatenate(parallel_map(test_batch, make_slices(len(columns), cost, 4_000_000)))


def _combine_equally(log_p: list[Array]) -> Array:
    return log_p[0] if len(log_p) == 1 else combine_log_p(np.array(log_p), np.ones((len(log_p), 1)))

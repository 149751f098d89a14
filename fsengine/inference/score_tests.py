"""Stratified score tests on independent rows, vectorized over columns.

Each p-value is a Cauchy combination of trend tests and of omnibus tests over bins. `dof` stands for
degrees of freedom.
"""

import numpy as np
from scipy.special import gammaln

from fsengine.inference.residuals import StandardizedResiduals
from fsengine.inference.saddlepoint import tabulate_cumulants
from fsengine.kernels import score_statistics as kernels
from fsengine.kernels.arrays import Array
from fsengine.kernels.p_values import combine_log_p, compute_bounded_log_p
from fsengine.spec.defaults import OMNIBUS_WEIGHT


class ScoreTests:
    """Residuals centered within strata, and the quantities that the tests of all columns share."""

    def __init__(
        self, residuals: StandardizedResiduals, strata: Array, slopes: Array, model_dof: int
    ) -> None:
        """`slopes` multiplies a trend in each stratum. `model_dof` counts terms projected out."""
        self._residuals, self._strata, self.slopes = residuals, strata, slopes
        output_count, row_count = residuals.values.shape
        variance = residuals.variance

        def sum_by_stratum(values: Array) -> Array:
            if len(slopes) == 1:
                return np.asarray(values.sum(axis=1, keepdims=True))
            return np.array([np.bincount(strata, row, len(slopes)) for row in values])

        ones = np.ones((1, row_count))
        sizes = sum_by_stratum(ones)
        hessian = ones if residuals.hessian is None else residuals.hessian[None]
        means = sum_by_stratum(residuals.values) / np.maximum(sum_by_stratum(hessian), 1e-300)
        centered = residuals.values - (means if len(slopes) == 1 else means[:, strata]) * hessian
        self._error_dof = max(row_count - np.count_nonzero(sizes) - model_dof, 1)
        squares = centered**2
        mean_square = squares.mean(axis=1, keepdims=True)
        mean_square = np.where(mean_square > 1e-14, mean_square, np.inf)
        centered /= np.sqrt(mean_square)
        squares /= mean_square

        expected = sizes if variance is None else sum_by_stratum(variance)
        observed = sum_by_stratum(squares) * sizes / np.maximum(sizes - 1, 1)
        observed *= 1 + model_dof / self._error_dof
        self._dispersion = np.where(observed > 1e-9, observed / np.maximum(expected, 1e-300), 0.0)
        self._cgf = tabulate_cumulants(centered)
        self._bound_factor = 1.0  # heteroscedasticity raises the statistic's upper bound
        if variance is not None:
            self._bound_factor = max(np.mean(squares / variance), 1) * np.mean(variance**2)
        self._rank = rank = residuals.output_dof.sum()
        self._output_kurtosis = np.einsum("ki,ki->k", squares, squares) / row_count - 3
        squared_norms = residuals.output_dof @ squares
        self._mardia_kurtosis = squared_norms @ squared_norms / row_count - rank * (rank + 2)

        # An absent quantity keeps the id of channel 0, the row count.
        blocks, self._channel_ids = [ones], np.zeros((output_count, 4), np.int64)
        for index, values in (
            (kernels.HESSIAN, residuals.hessian),
            (kernels.RESIDUAL, centered),
            (kernels.VARIANCE, variance),
            (kernels.SQUARE, squares if residuals.numeric else None),
        ):
            if values is not None:
                block = np.atleast_2d(values)
                self._channel_ids[:, index] = sum(map(len, blocks)) + np.arange(len(block))
                blocks.append(block)
        self.channels = np.vstack(blocks)

    def compute_log_p(
        self,
        codes: Array,
        columns: Array,
        trends: list[Array],
        level_maps: list[Array],
        tolerances: Array,
    ) -> Array:
        """Return the combined log p-value of each of `columns`.

        Args:
            trends: For each trend test, the scores by column and level.
            level_maps: For each omnibus test, the bins by column and level.
            tolerances: By trend and column, 1 − R² of the trend on the terms projected out.
        """
        shape = (len(columns), len(self.channels), len(self.slopes))
        tables = np.zeros((*shape, trends[0].shape[1]))
        kernels.accumulate_channels(codes, columns, self.channels, self._strata, tables)

        log_p = []
        for trend, tolerance in zip(trends, tolerances, strict=False):
            statistics = self._compute_statistics(tables, trend)
            statistics[:, :, : kernels.DOF] /= tolerance[:, None, None]
            log_p.append(self._test_all_outputs(statistics))
            if self._rank > 1.5:
                log_p.append(self._test_best_output(statistics))
            if trend is trends[0]:
                has_trend = statistics[:, :, kernels.DOF].any(axis=1)
        weights = [(1 - OMNIBUS_WEIGHT) / len(log_p) * has_trend] * len(log_p)
        for level_map in level_maps:
            merged = np.zeros((*shape, int(level_map.max(initial=0)) + 1))
            kernels.merge_levels(tables, level_map, merged)
            statistics = self._compute_statistics(merged, np.empty((0, 0)))
            log_p.append(self._test_all_outputs(statistics))
            dof = statistics[:, :, kernels.DOF].max(axis=1)
            weights.append(OMNIBUS_WEIGHT / len(level_maps) * (dof > has_trend))

        combined = combine_log_p(np.array(log_p), np.array(weights))
        if self._residuals.numeric:
            return combined
        # A permutation p-value is at least 1 / the number of distinct permutations of the column.
        counts = tables[:, 0]
        log_permutations = gammaln(counts.sum(axis=2) + 1).sum(axis=1)
        log_permutations -= gammaln(counts + 1).sum(axis=(1, 2))
        return np.asarray(np.maximum(combined, -log_permutations))

    def _compute_statistics(self, tables: Array, trends: Array) -> Array:
        return kernels.compute_score_statistics(
            tables, self._channel_ids, self._dispersion, self._cgf, trends, self.slopes
        )

    def _test_all_outputs(self, statistics: Array) -> Array:
        """Test the outputs jointly, by the smaller statistic: rare classes inflate Pearson's
        in the tail, and sparse cells inflate the deviance on average."""
        totals = np.moveaxis(statistics, 2, 0) @ self._residuals.output_dof
        (pearson, deviance, dof, kurtosis), rank = totals, self._rank
        kurtosis = kurtosis / rank * self._mardia_kurtosis
        return self._compute_tail(np.minimum(pearson, deviance), dof / rank, rank, kurtosis)

    def _test_best_output(self, statistics: Array) -> Array:
        """Test the largest statistic with Šidák's correction, for a marker of a single class."""
        column_count, output_count, _ = statistics.shape
        minima = statistics[:, :, : kernels.DOF].min(axis=2)
        columns, best = np.arange(column_count), minima.argmax(axis=1)
        kurtosis = statistics[columns, best, kernels.KURTOSIS] * self._output_kurtosis[best]
        log_p = self._compute_tail(minima[columns, best], np.ones(column_count), 1, kurtosis)
        sidak = -np.expm1(output_count * np.log1p(-np.exp(np.clip(log_p, -30, -1e-9))))
        return np.asarray(np.where(log_p < -30, log_p + np.log(output_count), np.log(sidak)))

    def _compute_tail(self, statistic: Array, dof: Array, rank: float, kurtosis: Array) -> Array:
        """Return the log p-value under a beta with the statistic's permutation mean and variance.

        `kurtosis` is the product of the column's and the residuals' excess kurtoses. At 0 this is
        the F test, and as it grows this tends to the chi-square test.
        """
        total_dof, dof_sum = dof * rank, dof + rank + 1
        normality = np.clip(1 - kurtosis / np.maximum(2 * total_dof * dof_sum, 1), 1e-6, 1)
        # A discrete statistic attains its bound and a beta never does, so widen the bound.
        slack = dof - 1 + (0 if self._residuals.numeric else 4)
        bound = (self._error_dof + slack) * self._bound_factor * (total_dof + 2) / dof_sum
        statistic = statistic * self._residuals.shrinkage
        return compute_bounded_log_p(statistic, total_dof, bound / normality)

"""Finely binned columns, with the level scores and coarser binnings that tests and scans use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from fsengine.execution.threads import locked_cached_property, make_slices, parallel_map
from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.kernels.counting import compute_adjusted_r2, encode_cells
from fsengine.preprocessing.discretize import BinnedColumns, discretize
from fsengine.preprocessing.table import Table
from fsengine.spec.sections import Bins

COARSE_BINS, FINE_BINS = 4, 32
SAMPLE_ROWS = 3000  # for level means and similarities


class BinnedFeatures:
    """`counts`, `is_missing`, `ranks` and the scores have the shape (columns, levels)."""

    def __init__(self, table: Table) -> None:
        binned = discretize(table, Bins(count=FINE_BINS))
        self._set_statistics(binned, _compute_level_means(table, binned))

    def take_rows(self, rows: Array) -> BinnedFeatures:
        """Return the features of `rows` in the same bins, of which some may then be empty."""
        subset = object.__new__(BinnedFeatures)
        binned = replace(self._binned, codes=self.codes.take(rows, axis=1))
        subset._set_statistics(binned, self._level_means)
        return subset

    def _set_statistics(self, binned: BinnedColumns, level_means: Array) -> None:
        self._binned, self._level_means = binned, level_means
        self._level_maps: dict[int, Array] = {}
        self.column_count, self.row_count = binned.codes.shape
        self.codes, self.level_counts = binned.codes, binned.level_counts
        self.missing_code = binned.missing_code
        self.counts = binned.counts.astype(np.float32)
        self.is_missing = np.arange(self.counts.shape[1]) == self.missing_code[:, None]
        self.observed_level_counts = self.level_counts - (self.missing_code >= 0)
        self.ordered = ~binned.categorical | (self.observed_level_counts <= 2)

        observed = np.where(self.is_missing, 0, self.counts)
        total = np.maximum(observed.sum(axis=1, keepdims=True), 1)
        is_ranked = self.ordered[:, None] & (observed > 0)
        # Mid-ranks in (0, 1); 0.5 for missing values and for unordered levels.
        self.ranks = np.where(is_ranked, (observed.cumsum(axis=1) - observed / 2) / total, 0.5)
        self.scores = self._standardize_scores(ndtri(self.ranks), is_ranked)  # normal scores
        self.uniform_scores = self._standardize_scores(self.ranks, is_ranked)
        self.linear_scores = self._standardize_scores(level_means, is_ranked)

    def _standardize_scores(self, scores: Array, is_ranked: Array) -> Array:
        weight = np.where(is_ranked, self.counts, 0) / np.float64(self.row_count)
        mean = (scores * weight).sum(axis=1) / np.maximum(weight.sum(axis=1), 1e-12)
        centered = np.where(is_ranked, scores - mean[:, None], 0)
        scale = np.sqrt((centered**2 * weight).sum(axis=1, keepdims=True))
        return np.asarray(centered / np.maximum(scale, 1e-6))

    def merge_levels(self, columns: Sequence[int] | Array, bin_count: int) -> Array:
        """Return the coarse level of each fine level, for each of `columns`."""
        levels = np.arange(self.counts.shape[1])
        observed_counts = self.observed_level_counts[columns][:, None]
        is_ordered = self.ordered[columns][:, None]
        max_levels = np.where(is_ordered, bin_count, 8 if bin_count <= 3 else 32)
        coarse = np.where(
            is_ordered & (observed_counts > max(bin_count, 3)),
            (self.ranks[columns] * bin_count).astype(int),
            np.minimum(levels, np.maximum(max_levels, 3) - 1),
        )
        last = np.where(levels < observed_counts, coarse, 0).max(axis=1, keepdims=True)
        return np.where(self.is_missing[columns], last + 1, coarse).astype(np.uint8)

    def get_level_map(self, bin_count: int) -> Array:
        """Cache `merge_levels` for all columns. A large `bin_count` leaves categories unmerged."""
        if bin_count not in self._level_maps:
            level_map = self.merge_levels(np.arange(self.column_count), bin_count)
            if bin_count > 2 * COARSE_BINS:
                level_map[~self.ordered] = np.arange(level_map.shape[1])
            self._level_maps[bin_count] = level_map
        return self._level_maps[bin_count]

    def get_coarse_codes(self, columns: Sequence[int], bin_count: int) -> tuple[Array, Array]:
        """Return the coarse codes of `columns` and their numbers of levels."""
        codes = np.empty((len(columns), self.row_count), np.uint8)
        for k, level_map in enumerate(self.merge_levels(list(columns), bin_count)):
            level_map.take(self.codes[columns[k]], out=codes[k], mode="clip")
        return codes, codes.max(axis=1, initial=0).astype(np.int64) + 1

    def get_joint_codes(self, columns: Sequence[int], bin_count: int) -> tuple[Array, int]:
        """Return each row's cell in the contingency table of `columns`, and an upper bound."""
        joint_codes = np.empty(self.row_count, np.uint32)
        codes, level_counts = self.get_coarse_codes(columns, bin_count)
        bound, _ = encode_cells(codes, level_counts, np.arange(len(columns)), joint_codes)
        return joint_codes, bound

    def multiply_ranks(self, columns: Sequence[int]) -> Array:
        """Return the product of the standardized ranks of `columns`: their simplest interaction."""
        product = np.ones(self.row_count)
        for j in columns:
            product *= self.uniform_scores[j].take(self.codes[j])
        return product

    @locked_cached_property
    def _sampled_codes(self) -> Array:
        return self.codes.take(subsample_rows(np.arange(self.row_count), SAMPLE_ROWS, 0), axis=1)

    def compute_similarity(self, column: int, others: Sequence[int]) -> Array:
        """Return the adjusted R² of `column` on each of `others`, clipped to [0, 1]."""
        level_count = self.level_counts[column]
        if self.ordered[column]:
            scores, is_missing = self.scores[column], self.is_missing[column]
            embedding = np.column_stack([scores[:level_count], 3.0 * is_missing[:level_count]])
        else:
            embedding = np.eye(min(level_count, 32))[np.minimum(np.arange(level_count), 31)]
        others, response = list(others), self._sampled_codes[column]
        codes, level_counts = self._sampled_codes[others], self.level_counts[others]
        if (bin_count := max(5, self.row_count // 15)) < FINE_BINS:  # sparse bins would overfit
            codes = np.take_along_axis(self.get_level_map(bin_count)[others], codes, axis=1)
        r2 = parallel_map(
            lambda chunk: compute_adjusted_r2(
                codes[chunk], level_counts[chunk], response, embedding
            ),
            make_slices(len(others), codes.shape[1], 4_000_000),
        )
        return np.asarray(np.clip(np.concatenate([[], *r2]), 0, 1))


def _compute_level_means(table: Table, binned: BinnedColumns) -> Array:
    """Return each level's mean value in a sample of the rows, min-max scaled to [0, 1]."""
    rows = subsample_rows(np.arange(table.row_count), SAMPLE_ROWS, 0)
    means: Array = np.empty(binned.counts.shape)
    for chunk in make_slices(table.column_count, len(rows), 1_000_000):
        values = table.to_matrix(range(chunk.start, chunk.stop), rows)
        values = np.nan_to_num(values - np.fmin.reduce(values, axis=1)[:, None], copy=False)
        values /= np.maximum(values.max(axis=1, keepdims=True), 1e-300)
        size = means[chunk].size
        cells = (binned.codes[chunk][:, rows] + np.arange(0, size, means.shape[1])[:, None]).ravel()
        sums, counts = np.bincount(cells, values.ravel(), size), np.bincount(cells, None, size)
        means[chunk] = (sums / counts.clip(1)).reshape(len(values), -1)
    return np.maximum.accumulate(means, axis=1)  # an unsampled level takes the previous one's mean

"""The basis expansion of the additive model: linear splines, indicators and interactions."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fsengine.execution.steps import Terms
from fsengine.kernels.arrays import Array
from fsengine.models.additive import DesignMatrix, get_float_dtype
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.table import ColumnKind, Table
from fsengine.spec.defaults import MAX_BASIS_TERMS, MAX_INTERACTION_CELLS

type RowIndex = Array | slice
ALL_ROWS = slice(None)


class Basis:
    """A block is an array of shape (terms, rows), with the linear term first."""

    def __init__(self, table: Table, binned: BinnedFeatures) -> None:
        self.table, self.binned = table, binned
        self._scalings: dict[int, tuple[float, float, float, float]] = {}
        self.get_cached_block = lru_cache(max(30, 600_000 // table.row_count))(self.expand_column)

    def get_knot_count(self, column_count: int) -> int:
        max_knots = min(MAX_BASIS_TERMS / max(column_count, 1) - 1, 9)
        return int(min(0.6 * self.table.row_count ** (1 / 3) + 1, max_knots))

    def standardize_column(self, j: int, rows: RowIndex = ALL_ROWS) -> Array:
        """Column `j`, clipped and standardized, with missing values imputed by the mean."""
        if j not in self._scalings:
            sample = self.table.values[j][:: max(1, self.table.row_count // 20_000)].astype(float)
            sample = np.zeros(1) if np.isnan(sample).all() else np.sort(sample[~np.isnan(sample)])
            # Clipping bounds an outlier's leverage on the fit and on held-out predictions.
            low, high = sample[len(sample) // 100], sample[-1 - len(sample) // 100]
            margin = (high - low) / 2 or np.inf
            if self.table.kinds[j] == ColumnKind.STATISTIC:  # its extremes are effects, not errors
                margin = np.inf
            sample = sample.clip(low - margin, high + margin)
            self._scalings[j] = low - margin, high + margin, sample.mean(), sample.std() or 1.0
        low, high, mean, scale = self._scalings[j]
        values: Array = (self.table.values[j][rows].astype(float).clip(low, high) - mean) / scale
        values[np.isnan(values)] = 0
        return values

    def expand_column(self, j: int, knot_count: int, rows: RowIndex = ALL_ROWS) -> Array:
        """The block of column `j`: its linear term, then hat functions at quantile knots or a
        category's indicators, then an indicator of missing values."""
        binned = self.binned
        codes, level_count = binned.codes[j, rows], int(binned.observed_level_counts[j])
        linear = self.standardize_column(j, rows) if binned.ordered[j] else np.zeros(len(codes))
        terms = [linear[None]]
        if not binned.ordered[j]:
            terms.append(codes == np.arange(min(level_count, 8 * max(knot_count, 1)))[:, None])
        elif level_count > 2 and knot_count > 2:
            knots = self._compute_knots(j, min(knot_count, level_count))
            position = np.interp(linear, knots, np.arange(len(knots)))
            terms.append(np.maximum(0, 1 - np.abs(position - np.arange(len(knots))[:, None])))
        if binned.missing_code[j] >= 0:
            terms.append((codes == binned.missing_code[j])[None])
        return np.concatenate(terms, dtype=get_float_dtype(self.table.row_count))

    def _compute_knots(self, j: int, count: int) -> Array:
        stride = max(1, self.table.row_count // 2000)
        values = np.sort(self.standardize_column(j, slice(None, None, stride)))
        return np.unique(values[(np.linspace(0.005, 0.995, count) * len(values)).astype(int)])

    def cross_columns(
        self, columns: Sequence[int], rows: Sequence[RowIndex]
    ) -> tuple[Array, Array, int]:
        """The product of the columns' ranks, each row's cell in their coarse contingency table,
        and the cell count. `rows` has a separate index for each column."""
        binned = self.binned
        product, cells, cell_count = np.ones(1), np.zeros(1, np.intp), 1
        level_maps = binned.merge_levels(list(columns), 2)
        for j, level_map, index in zip(columns, level_maps, rows, strict=True):
            codes = binned.codes[j, index]
            level_count = int(level_map[: binned.level_counts[j]].max()) + 1
            product = product * binned.uniform_scores[j].take(codes)
            cells = cells * level_count + level_map.take(codes)
            cell_count *= level_count
        return product, cells, cell_count

    def expand_interaction(self, columns: Sequence[int], rows: Sequence[RowIndex]) -> Array:
        """The block of an interaction: the product of the ranks, then the cells' indicators."""
        product, cells, cell_count = self.cross_columns(columns, rows)
        indicator_count = cell_count if cell_count <= MAX_INTERACTION_CELLS else 0
        return np.vstack([product, cells == np.arange(indicator_count)[:, None]])

    def make_design_matrix(
        self, columns: Sequence[int], terms: Terms, rows: RowIndex = ALL_ROWS
    ) -> DesignMatrix:
        """Without `rows`, the columns' blocks are cached."""
        knot_count = self.get_knot_count(len(columns))
        if rows is ALL_ROWS:
            blocks = [self.get_cached_block(j, knot_count) for j in columns]
        else:
            blocks = [self.expand_column(j, knot_count, rows) for j in columns]
        blocks += [self.expand_interaction(term, [rows] * len(term)) for term in terms]
        row_count = len(self.table.target[rows])
        blocks.insert(0, np.ones((1, row_count)))
        matrix: Array = np.concatenate(blocks, dtype=get_float_dtype(row_count))
        return DesignMatrix(matrix, np.cumsum([*map(len, blocks)])[:-1])

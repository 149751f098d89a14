"""The row sample that the default method's models are fitted on, and its encoding for trees."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fsengine.execution.steps import Terms
from fsengine.kernels.arrays import Array
from fsengine.models.basis import ALL_ROWS, Basis, RowIndex
from fsengine.models.losses import make_loss
from fsengine.models.trees import compute_level_effects
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.sampling import sample_stratified
from fsengine.preprocessing.table import Table
from fsengine.spec.defaults import MAX_MODEL_ROWS, MIN_CLASS_WEIGHT, MIN_RARE_FRACTION

PRODUCT_BIN_EDGES = np.linspace(-2, 2, 21)  # for a product of standardized ranks
MAX_TREE_LEVELS = 255


def sample_model_rows(table: Table) -> tuple[Array, Array]:
    """Row indices and weights. Above MAX_MODEL_ROWS, a stratified sample that oversamples rare
    classes, events and nonzero amounts, with inverse-probability weights."""
    weight = np.ones(table.row_count) if table.weight is None else table.weight.copy()
    if table.row_count <= MAX_MODEL_ROWS:
        return np.arange(table.row_count), weight
    strata = table.target if table.class_count else table.target > table.target.min()
    strata = strata if table.event is None else table.event
    fractions = np.bincount(strata, minlength=max(table.class_count, 2)) / table.row_count
    fractions = np.maximum(fractions, MIN_RARE_FRACTION / (len(fractions) - 1))
    quotas = [int(MAX_MODEL_ROWS * fraction) for fraction in fractions]
    rows, inverse_probability = sample_stratified(strata, quotas)
    weight = weight[rows] * inverse_probability
    return rows, weight / weight.mean()


def _upweight_rare_classes(table: Table, weight: Array) -> Array | float:
    """Row factors for comparing subsets. Among many classes, a rare one holds so little of the loss
    that the tolerance would give up its only marker."""
    if table.class_count <= 2:
        return 1.0
    fractions = np.bincount(table.target, weight)[table.target] / weight.sum()
    return np.asarray(np.maximum(min(MIN_CLASS_WEIGHT, 1 / table.class_count) / fractions, 1))


class Sample:
    def __init__(self, table: Table, binned: BinnedFeatures | None, encoded: Table) -> None:
        """Models read the columns of `encoded`, which is `table` or has its target statistics.
        `binned` covers all rows of `table`; it is reused if there are no statistics."""
        self.rows, self.weight = sample_model_rows(table)
        self.loss = make_loss(table).take_rows(self.rows)
        binned = binned if encoded is table else None
        if len(self.rows) < table.row_count:
            is_encoded = encoded is not table
            table = replace(table.take_rows(self.rows), weight=self.weight)
            encoded = encoded.take_rows(self.rows) if is_encoded else table
            binned = binned and binned.take_rows(self.rows)
        self.table, self.binned = table, binned or BinnedFeatures(encoded)
        is_training = np.ones(table.row_count) if table.train_mask is None else table.train_mask
        self.training_rows = np.flatnonzero(is_training)
        self.comparison_weight = self.weight * _upweight_rare_classes(table, self.weight)
        self.basis = Basis(encoded, self.binned)
        baseline = self.loss.predict_baseline(self.weight, table.row_count)
        self.residuals = self.loss.compute_gradients(baseline)[0]


class TreeInputs:
    """The bin codes of `columns`, then two derived columns per interaction: its rank product and
    its cell. Categories and cells are recoded in the order of their effects on the `train` rows."""

    def __init__(self, sample: Sample, columns: Sequence[int], terms: Terms, train: Array) -> None:
        self.sample, self.columns, self.terms = sample, list(columns), terms
        self.codes = sample.binned.codes[self.columns]
        level_counts = sample.binned.level_counts[self.columns].tolist()
        residuals, weight = sample.residuals[train], sample.weight[train]

        def rank_levels(codes: Array, count: int) -> Array:
            effects = compute_level_effects(codes[train], count, residuals, weight)
            ranks = np.argsort(np.argsort(effects, kind="stable"))
            return np.asarray(ranks * min(count, MAX_TREE_LEVELS) // count, np.uint8)

        for k in np.flatnonzero(~sample.binned.ordered[self.columns]):
            self.codes[k] = rank_levels(self.codes[k], level_counts[k])[self.codes[k]]
        self._cell_ranks, derived = [], []
        for index, term in enumerate(terms):
            _, cells, cell_count = sample.basis.cross_columns(term, [ALL_ROWS] * len(term))
            self._cell_ranks.append(rank_levels(cells, cell_count))
            derived.append(self.encode_interaction(index, [ALL_ROWS] * len(term)))
            level_counts += [len(PRODUCT_BIN_EDGES) + 1, min(cell_count, MAX_TREE_LEVELS)]
        self.codes = np.concatenate([self.codes, *derived]) if terms else self.codes
        self.level_counts = np.array(level_counts, np.uint64)

    def encode_interaction(self, index: int, rows: Sequence[RowIndex]) -> Array:
        """The two derived columns of `terms[index]`. `rows` has an index for each member."""
        product, cells, _ = self.sample.basis.cross_columns(self.terms[index], rows)
        product_codes = np.searchsorted(PRODUCT_BIN_EDGES, product)
        return np.array([product_codes, self._cell_ranks[index][cells]], np.uint8)

    def take_rows(self, rows: Array, column_indices: Array | slice = slice(None)) -> Array:
        """The codes in row-major order, as `Booster` reads them."""
        return np.ascontiguousarray(self.codes[column_indices].take(rows, axis=1).T)

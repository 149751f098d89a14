"""The null model of the score tests: an additive ridge model of the columns accepted so far."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fsengine.execution.steps import Subset, Terms
from fsengine.execution.threads import make_slices, parallel_map
from fsengine.inference.residuals import standardize_residuals
from fsengine.inference.tester import ColumnTester
from fsengine.kernels.arrays import Array
from fsengine.model_selection.crossfit import bin_training_rows
from fsengine.model_selection.sample import sample_model_rows
from fsengine.model_selection.splitters import keep_original_rows
from fsengine.model_selection.target_encoding import TargetEncoding
from fsengine.models.additive import Ridge, multiply_matrices
from fsengine.models.basis import Basis
from fsengine.models.losses import make_loss
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.problem import Problem
from fsengine.preprocessing.table import Table
from fsengine.spec.defaults import NULL_MODEL_PENALTY


class ResidualModel:
    """Create one per problem, with `problem.get_cached(ResidualModel)`."""

    def __init__(self, problem: Problem) -> None:
        encoding = problem.get_cached(TargetEncoding)
        self.table = encoding.ordered_table  # tests never use a split's validation rows
        self.binned = problem.get_cached(bin_training_rows)
        model_table = encoding.cross_fitted_table.training_table
        if self.table.is_original is not None:
            self.table, model_table = map(keep_original_rows, (self.table, model_table))
            self.binned = BinnedFeatures(self.table)
        self.table = _remove_class_weights(self.table)
        self.basis, self.loss = Basis(model_table, self.binned), make_loss(self.table)
        self.seed = problem.spec.seed
        self.hypothesis_count = self.table.column_count + self.table.screened_out_count
        self._get_predictions = lru_cache(3)(self._compute_predictions)
        is_clipped = any(single.target_limits for single in self.table.split_by_target())
        self._unclipped_loss = make_loss(self.table, winsorize=False) if is_clipped else None

    def get_gradients(self, columns: Subset, terms: Terms) -> tuple[Array, Array]:
        """Return the residuals and Hessians of the model of `columns` and interaction `terms`."""
        return self.loss.compute_gradients(self._get_predictions(columns, terms))

    def make_tester(self, columns: Subset, terms: Terms) -> ColumnTester:
        """Return a tester for the residuals of the model of `columns` and interaction `terms`."""
        residuals, hessians = self.get_gradients(columns, terms)
        raw, loss = self._get_predictions(columns, terms), self._unclipped_loss
        unclipped = None if loss is None else loss.compute_gradients(raw)[0].T
        standardized = standardize_residuals(self.table, residuals.T, hessians.T, unclipped)
        return ColumnTester(self.binned, standardized, columns, raw.T)

    def _compute_predictions(self, columns: Subset, terms: Terms) -> Array:
        """Fit on a sample of the rows, and return the raw predictions for all rows."""
        rows, weight = sample_model_rows(self.table)
        design = self.basis.make_design_matrix(columns, terms, rows)
        ridge = Ridge(design.terms, self.loss.take_rows(rows), weight)
        beta = ridge.solve(design.get_penalties(NULL_MODEL_PENALTY), 30, 1e-4)
        if len(rows) == self.table.row_count:
            return multiply_matrices(design.terms.T, beta)

        def predict_batch(batch: slice) -> Array:
            batch_design = self.basis.make_design_matrix(columns, terms, batch)
            return multiply_matrices(batch_design.terms.T, beta)

        batches = make_slices(self.table.row_count, 1, 10_000)
        return np.concatenate(parallel_map(predict_batch, batches))


def _remove_class_weights(table: Table) -> Table:
    """Give each class a mean weight of 1. The tests' variance assumes that weights do not depend on
    the class, and rescaling a class changes only the intercept."""
    if table.weight is None or not table.class_count:
        return table
    counts = np.maximum(np.bincount(table.target), 1)
    weight = table.weight / (np.bincount(table.target, table.weight) / counts)[table.target]
    return replace(table, weight=None if np.allclose(weight, 1) else weight)

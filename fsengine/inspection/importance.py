"""Conditional permutation importance: the loss added by dropping a column, without a refit.

The column's values are exchanged between rows for which the other columns predict similar values.
That preserves the information that those columns carry about it, as a refit would.
"""

import numpy as np

from fsengine.kernels.arrays import Array, make_rng, subsample_rows
from fsengine.model_selection.crossfit import CrossFit, CrossValidator
from fsengine.models.trees import compute_level_effects

# A row takes values from the donor rows at these offsets, with rows sorted by predicted value.
DONOR_OFFSETS = np.array([-2, -1, 1, 2])
MAX_ROWS = 8000


class PermutationImportance:
    def __init__(self, validator: CrossValidator, fit: CrossFit) -> None:
        """`fit` must have the same columns in every fold."""
        self.validator, self.fit, self.sample = validator, fit, validator.sample
        self.columns = fit.folds[0].inputs.columns
        # The sampled positions in `validator.held_out`: all together, and by fold.
        self.indices = indices = subsample_rows(np.arange(len(validator.held_out)), MAX_ROWS, 0)
        self.fold_indices = np.split(indices, indices.searchsorted(validator.fold_offsets[1:-1]))
        self._loss, self._raw = validator.loss.take_rows(indices), fit.raw[indices]
        self._curvature = self._loss.compute_gradients(self._raw)[1]
        self._losses = self._loss.compute_losses(self._raw)
        self._encoded = np.array([self._encode_column(j) for j in self.columns])
        self._gram = self._encoded @ self._encoded.T
        self._tie_order = make_rng(0, "importance").permutation(self.sample.table.row_count)
        self._rows = [validator.held_out[positions] for positions in self.fold_indices]
        self._codes = [f.inputs.take_rows(r) for f, r in zip(fit.folds, self._rows, strict=True)]

    def _encode_column(self, j: int) -> Array:
        """Column `j` as one standardized vector; a category is target-encoded."""
        sample, binned = self.sample, self.sample.binned
        if binned.ordered[j] and binned.observed_level_counts[j] > 1:
            return sample.basis.standardize_column(j)
        codes, count = binned.codes[j], binned.level_counts[j]
        values = compute_level_effects(codes, count, sample.residuals, sample.weight)[codes]
        return np.asarray((values - values.mean()) / (values.std() or 1))

    def compute_prediction_change(self, j: int, substitute: int | None = None) -> Array:
        """The change in the sampled predictions if column `j` is dropped or substituted."""
        index = self.columns.index(j)
        donors = self._find_donors(index, substitute)
        changes = [self._compute_fold_change(k, index, donors) for k in range(len(self._rows))]
        return np.concatenate(changes)

    def compute_loss_increase(self, change: Array) -> Array:
        """The loss that `change` adds to each held-out row; 0 for unsampled rows."""
        increase = np.zeros(len(self.validator.held_out))
        losses = self._loss.compute_losses(self._raw + change)
        # The mean of a few donors has sampling variance that a refit would not add.
        increase[self.indices] = (losses - self._losses) / (1 + 1 / len(DONOR_OFFSETS))
        return increase

    def compute_expected_loss(self, change: Array) -> float:
        """The second-order loss of `change`, which has less variance than the observed increase."""
        weight = self.validator.normalized_weight[self.indices]
        return float(weight @ (self._curvature * change**2).sum(axis=1))

    def compute_sign_agreement(self, change: Array) -> Array:
        """Per held-out row: positive if the effect removed by `change` has the residual's sign."""
        agreement = np.zeros(len(self.validator.held_out))
        residuals = self._loss.compute_gradients(self._raw + change)[0]
        agreement[self.indices] = -(residuals * (change - change.mean(axis=0))).sum(axis=1)
        return agreement

    def _find_donors(self, index: int, substitute: int | None) -> Array:
        """Each row's donors: its neighbors in a ridge prediction of `columns[index]` from the
        other columns and `substitute`."""
        values, others = self._encoded[index], np.arange(len(self.columns)) != index
        extra = np.empty((0, len(values)))
        if substitute is not None:
            codes = self.sample.binned.codes[substitute]
            means = np.bincount(codes, values) / np.maximum(np.bincount(codes), 1)
            extra = np.array([self._encode_column(substitute), means[codes]])
        cross = (extra @ self._encoded.T)[:, others]
        gram = np.block([[self._gram[others][:, others], cross.T], [cross, extra @ extra.T]])
        # The penalty grows with the ratio of columns to rows, to prevent interpolation.
        penalty = (1e-3 + 10 * len(gram) ** 2 / len(values)) * np.eye(len(gram))
        beta = np.linalg.solve(gram + penalty, np.r_[self._gram[others, index], extra @ values])
        coefficients = np.insert(beta[: others.sum()], index, 0)
        predicted = coefficients @ self._encoded + beta[others.sum() :] @ extra
        order = self._tie_order[np.argsort(predicted[self._tie_order], kind="stable")]
        ranks = np.arange(len(order)) + DONOR_OFFSETS[:, None]
        out_of_range = (ranks < 0) | (ranks >= len(order))
        donors: Array = np.empty_like(ranks)
        donors[:, order] = order[np.where(out_of_range, ranks - 2 * DONOR_OFFSETS[:, None], ranks)]
        return donors

    def _compute_fold_change(self, k: int, index: int, donors: Array) -> Array:
        fold, rows, basis = self.fit.folds[k], self._rows[k], self.sample.basis
        j, column_count, blend = self.columns[index], len(self.columns), self.fit.blend
        shape = len(donors), len(rows), self.fit.raw.shape[1]
        donor_rows, own_rows = donors[:, rows].ravel(), np.tile(rows, len(donors))
        codes, changed_columns = np.tile(self._codes[k], (len(donors), 1)), [index]
        codes[:, index] = fold.inputs.codes[index, donor_rows]
        additive_change = np.zeros((len(donor_rows), shape[2]))
        if blend:
            block = basis.get_cached_block(j, basis.get_knot_count(column_count))
            effect = block.T @ fold.coefficients[index]
            additive_change += effect[donor_rows] - effect[own_rows]
        for t, term in enumerate(fold.inputs.terms):
            if j not in term:
                continue
            member_rows = [donor_rows if member == j else own_rows for member in term]
            changed_columns += [column_count + 2 * t, column_count + 2 * t + 1]
            codes[:, changed_columns[-2:]] = fold.inputs.encode_interaction(t, member_rows).T
            if blend:
                original = basis.expand_interaction(term, [own_rows] * len(term))
                difference = basis.expand_interaction(term, member_rows) - original
                additive_change += difference.T @ fold.coefficients[column_count + t]
        change = blend * additive_change.reshape(shape).mean(axis=0)
        if blend < 1:
            trees = fold.trees.filter_by_columns(changed_columns)
            permuted = trees.predict(codes).reshape(shape).mean(axis=0)
            change += (1 - blend) * (permuted - trees.predict(self._codes[k]))
        return np.asarray(change)

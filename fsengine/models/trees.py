"""Gradient boosting on pre-binned columns, for the default method's many small fits.

One tree predicts all outputs, and its splits are chosen on a random projection of their residuals,
so many classes cost little more than two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fsengine.kernels import trees as kernels
from fsengine.kernels.arrays import Array, make_rng
from fsengine.models.losses import Loss
from fsengine.spec.defaults import LEARNING_RATE, MAX_UNSAMPLED_COLUMNS, MIN_LEAF_ROWS, PRIOR_ROWS

SKETCH_SIZE = 3  # the dimension of the residuals' random projection, which the kernel unrolls


class Booster:
    """`codes` has shape (rows, columns): first the training rows, which `loss` and `weight`
    describe, then any held-out rows."""

    def __init__(self, codes: Array, level_counts: Array, loss: Loss, weight: Array) -> None:
        self.codes, self.level_counts, self.loss = codes, level_counts, loss
        self.rng = make_rng(0, "trees")  # a fixed seed: the same input gives the same trees
        self.weight, self.intercept = weight[:, None], loss.fit_intercept(weight)
        self.raw = np.tile(self.intercept, (len(codes), 1))
        self.gains = np.zeros(codes.shape[1])
        self.splits: list[Array] = []
        self.values: list[Array] = []
        row_count = len(weight)
        # The leaf count grows with the square root of the row count, from 4 to 32.
        depth = round(math.log2(row_count * min(loss.output_count, 8)) / 2 - 1.2)
        self._leaf_count = 2 ** min(max(depth, 2), 5)
        self._min_leaf_fraction = min(max(row_count / 30, 2), MIN_LEAF_ROWS) / row_count
        # Per row: the curvature, then the projected residuals.
        self._sketch = np.zeros(
            (row_count, 2 if loss.output_count == 1 else 1 + SKETCH_SIZE), np.float32
        )
        self._row_nodes = np.empty(len(codes), np.uint32)
        self._pending_columns: list[Array] = []

    @property
    def held_out_raw(self) -> Array:
        return self.raw[len(self.weight) :]

    def add_tree(self) -> None:
        residuals, curvature = self._compute_weighted_gradients()
        outputs, sketch, nodes = residuals.shape[1], self._sketch, self._row_nodes
        sketch[:, 0] = (
            curvature[:, 0] if outputs == 1 else curvature @ np.full(outputs, 1 / outputs)
        )
        sketch[:, 1 : 1 + outputs] = self._project_residuals(residuals)
        splits = np.zeros((self._leaf_count, 2), np.uint32)
        values = np.zeros((self._leaf_count, outputs))
        min_curvature = self._min_leaf_fraction * float(sketch[:, 0].sum())
        columns = self._sample_columns()
        kernels.grow_tree(
            self.codes, columns, self.level_counts, sketch, min_curvature, splits, self.gains, nodes
        )
        kernels.apply_newton_step(nodes, residuals, curvature, LEARNING_RATE, values, self.raw)
        self.splits.append(splits)
        self.values.append(values)

    def _compute_weighted_gradients(self) -> tuple[Array, Array]:
        # Exponentials are several times faster in single precision.
        raw = self.raw[: len(self.weight)].astype(np.float32)
        residuals, curvature = self.loss.compute_gradients(raw)
        return residuals * self.weight, curvature * self.weight

    def _project_residuals(self, residuals: Array) -> Array:
        if residuals.shape[1] <= SKETCH_SIZE:
            return residuals
        projection = self.rng.standard_normal((residuals.shape[1], SKETCH_SIZE))
        return np.asarray(residuals @ (projection / math.sqrt(SKETCH_SIZE)))

    def _sample_columns(self) -> Array:
        """A random half of the columns, and its complement for the next tree. This is faster, and
        lets both of two correlated columns be split on."""
        if len(self.gains) <= MAX_UNSAMPLED_COLUMNS:
            return np.arange(len(self.gains), dtype=np.uint32)
        if not self._pending_columns:
            order = self.rng.permutation(len(self.gains)).astype(np.uint32)
            self._pending_columns = [np.sort(order[::2]), np.sort(order[1::2])]
        return self._pending_columns.pop()


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    intercept: Array
    splits: Array
    values: Array

    @classmethod
    def from_booster(cls, booster: Booster, tree_count: int) -> Self:
        splits, values = booster.splits[:tree_count], booster.values[:tree_count]
        return cls(booster.intercept, np.array(splits), np.array(values))

    def filter_by_columns(self, columns: Sequence[int]) -> TreeEnsemble:
        """The trees that split on any of `columns`, without the intercept."""
        is_split = self.splits[:, 1:, 1] != kernels.NO_SPLIT
        mask = (np.isin(self.splits[:, 1:, 0], columns) & is_split).any(axis=1)
        return TreeEnsemble(np.zeros_like(self.intercept), self.splits[mask], self.values[mask])

    def predict(self, codes: Array) -> Array:
        raw = np.tile(self.intercept, (len(codes), 1))
        kernels.add_predictions(codes, self.splits, self.values, raw)
        return raw


def compute_level_effects(codes: Array, level_count: int, residuals: Array, weight: Array) -> Array:
    """Each level's shrunk mean residual; with several outputs, projected on the first principal
    component of those means. Trees split a category in this order."""
    sizes = np.bincount(codes, weight, level_count)
    sums = np.column_stack([np.bincount(codes, weight * r, level_count) for r in residuals.T])
    means = sums / (sizes[:, None] + PRIOR_ROWS)
    if means.shape[1] == 1:
        return np.asarray(means[:, 0])
    return np.asarray(means @ np.linalg.eigh(means.T @ sums)[1][:, -1])

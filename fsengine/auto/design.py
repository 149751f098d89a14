"""The least-squares problem that the stepwise search solves: a few orthonormal terms per column."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from fsengine.execution.steps import Subset, Terms
from fsengine.kernels.arrays import Array
from fsengine.model_selection.crossfit import CrossValidator
from fsengine.models.additive import get_float_dtype
from fsengine.models.trees import compute_level_effects
from fsengine.preprocessing.binned_features import FINE_BINS
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import MIN_TERM_NORM, NONLINEAR_PENALTY


class Block(NamedTuple):
    """Terms that are in the model exactly when all of `items` are."""

    items: Subset  # empty for the forced columns
    values: Array  # of shape (terms, rows)
    is_linear: Array  # for each term; the others get a larger ridge penalty


@dataclass(frozen=True)
class Design:
    """The moments of some blocks' terms and of the responses, on some rows."""

    items: Subset  # those of the first blocks, which have one each
    block_items: list[Subset]
    block_ids: Array  # for each term
    is_linear: Array
    means: Array
    gram: Array  # the terms' covariance
    links: Array  # their covariance with the responses
    total_variance: float  # of the responses
    row_count: float  # Kish's effective sample size

    def get_penalties(self, linear_penalty: float = 1) -> Array:
        """Each term's ridge penalty. A penalty of 1 has the weight of one row."""
        nonlinear_penalty = NONLINEAR_PENALTY + linear_penalty
        return np.where(self.is_linear, linear_penalty, nonlinear_penalty) / self.row_count


class DesignBuilder:
    """One instance per problem: use `problem.get_cached(DesignBuilder)`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.sample = problem, problem.get_cached(CrossValidator).sample
        sample = self.sample
        baseline = sample.loss.predict_baseline(sample.weight, sample.table.row_count)
        # In these units, squared error is the second-order approximation of the loss.
        self.response_scales = np.sqrt(
            sample.loss.compute_gradients(baseline)[1].mean(axis=0) + 1e-300
        )
        self.responses = sample.residuals / self.response_scales
        self._dtype = get_float_dtype(sample.table.row_count)
        self._forced_block = self._make_block((), problem.forced)
        self.get_item_block = cache(lambda item: self._make_block((item,), problem.items[item]))
        self._get_interaction_block = cache(self._make_interaction_block)

    def make_blocks(self, items: Sequence[int], terms: Terms) -> list[Block]:
        """One block for each of `items`, in order, then the forced columns and the interactions."""
        blocks = [*map(self.get_item_block, items), self._forced_block]
        for term in terms:
            if set(self.problem.get_subset(term)) <= set(items):
                blocks.append(self._get_interaction_block(term))
        return blocks

    def make_design(self, items: Sequence[int], terms: Terms, rows: Array) -> Design:
        blocks = self.make_blocks(items, terms)
        weight = self.sample.weight[rows] / self.sample.weight[rows].sum()
        root = np.sqrt(weight).astype(self._dtype)
        values = np.concatenate([block.values for block in blocks]).take(rows, axis=1)
        means = values @ weight.astype(self._dtype)
        values -= means[:, None]
        values *= root
        responses = (self.responses[rows] - weight @ self.responses[rows]) * root[:, None]
        return Design(
            tuple(items),
            [block.items for block in blocks],
            np.repeat(np.arange(len(blocks)), [len(block.values) for block in blocks]),
            np.concatenate([block.is_linear for block in blocks]),
            means,
            (values @ values.T).astype(float),
            (values @ responses.astype(self._dtype)).astype(float),
            float(np.vdot(responses, responses)) + 1e-300,
            float(1 / (weight @ weight)),
        )

    def compute_marginal_statistics(self, items: Sequence[int], row_sets: list[Array]) -> Array:
        """Each item's score statistic plus its null mean, of shape (row sets, items)."""
        blocks = list(map(self.get_item_block, items))
        sizes = np.array([len(block.values) for block in blocks])
        values = np.concatenate([block.values for block in blocks])
        statistics = []
        for rows in row_sets:
            weight = np.zeros(len(self.responses))
            weight[rows] = self.sample.weight[rows]
            scores = (self.responses - np.average(self.responses, 0, weight)) * weight[:, None]
            scores /= np.linalg.norm(scores) + 1e-300
            gains = ((values @ scores.astype(self._dtype)) ** 2).sum(axis=1)
            statistics.append(
                np.bincount(np.repeat(np.arange(len(sizes)), sizes), gains, len(sizes))
            )
        return np.asarray(statistics + np.maximum(sizes, 1) / self.responses.shape[1])

    def _make_interaction_block(self, term: Subset) -> Block:
        """The mean residual in each cell of the members' table, and the product of their ranks."""
        sample = self.sample
        cells, cell_count = sample.binned.get_joint_codes(term, 3 if len(term) == 2 else 2)
        effects = compute_level_effects(cells, cell_count, sample.residuals, sample.weight)
        terms = [effects[cells], sample.binned.multiply_ranks(term)]
        return Block(self.problem.get_subset(term), *self._orthonormalize(terms))

    def _make_block(self, items: Subset, columns: Sequence[int]) -> Block:
        parts = [self._orthonormalize(self._expand_column(j)) for j in columns]
        empty: tuple[Array, Array] = (
            np.empty((0, len(self.responses)), self._dtype),
            np.empty(0, bool),
        )
        return Block(items, *map(np.concatenate, zip(empty, *parts, strict=True)))

    def _expand_column(self, j: int) -> list[Array]:
        """A category's indicators; or a number, its rank, the rank's square and a missing flag."""
        binned, codes = self.sample.binned, self.sample.binned.codes[j]
        level_count = binned.observed_level_counts[j]
        if not binned.ordered[j]:
            terms = list(codes == np.arange(min(level_count, FINE_BINS))[:, None])
        else:
            ranks = binned.uniform_scores[j].take(codes)
            terms = [self.sample.basis.standardize_column(j), ranks, ranks**2][: level_count - 1]
        return [*terms, codes == binned.missing_code[j]] if binned.missing_code[j] >= 0 else terms

    def _orthonormalize(self, terms: list[Array]) -> tuple[Array, Array]:
        """Gram-Schmidt, without the terms that the earlier ones nearly span."""
        weight = self.sample.weight / self.sample.weight.sum()
        values = np.array(terms, float).reshape(len(terms), len(weight))
        values -= (values @ weight)[:, None]
        gram, transform = (values * weight) @ values.T, np.empty((0, len(values)))
        for k, direction in enumerate(np.eye(len(values))):
            direction = direction - (transform @ gram[k]) @ transform
            if (variance := direction @ gram @ direction) > MIN_TERM_NORM**2 * gram[k, k] + 1e-20:
                transform = np.vstack([transform, direction / np.sqrt(variance)])
        return (transform @ values).astype(self._dtype), np.arange(len(transform)) == 0

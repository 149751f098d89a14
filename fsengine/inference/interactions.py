"""Screening for column sets with a joint effect but no marginal one.

The results are only candidates: `ForwardStep` tests them.
"""

import math
import random
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fsengine.execution.evaluator import Evaluator
from fsengine.execution.journal import Journal
from fsengine.execution.loop import Loop
from fsengine.execution.threads import make_slices, parallel_map
from fsengine.fitness.counting import BinnedInformation
from fsengine.kernels.arrays import Array, make_rng, subsample_rows
from fsengine.kernels.products import find_best_products
from fsengine.preprocessing.binned_features import BinnedFeatures
from fsengine.preprocessing.discretize import BinnedColumns
from fsengine.preprocessing.table import Table
from fsengine.searches import Space, Subset
from fsengine.searches.annealing import run_annealing
from fsengine.spec.defaults import (
    ANNEALING_STEPS,
    ENTRY_OVERHEAD,
    MATMUL_OVERHEAD,
    MAX_ANNEALING_COLUMNS,
    MAX_CORRELATED_PAIRS,
    MAX_SCAN_CANDIDATES,
    MIN_PAIR_CORRELATION,
    SCAN_BUDGET_FRACTIONS,
    SCAN_OPERATION_BUDGET,
)
from fsengine.spec.methods import Information


@dataclass
class ScanPlan:
    """The coverage of one interaction scan."""

    order: int
    columns: Array
    degree: int  # of the polynomial contrasts
    row_count: int

    def describe_coverage(self, column_count: int, row_count: int) -> str:
        shape = "straight trends" if self.degree == 1 else f"curves up to degree {self.degree}"
        return (
            f"sets of {self.order} whose effect is a product of {shape}, among "
            f"{len(self.columns):,} of {column_count:,} columns, "
            f"on {self.row_count:,} of {row_count:,} rows"
        )


def plan_scan(
    binned: BinnedFeatures, columns: Array, order: int, output_count: int, budget_factor: float
) -> ScanPlan | None:
    """Return the largest scan within the budget. If only some `columns` fit, it takes the first."""
    budget = SCAN_OPERATION_BUDGET * SCAN_BUDGET_FRACTIONS[order] * budget_factor
    row_count = binned.row_count
    if len(columns) < order or row_count < 5 * 2**order:
        return None
    if math.comb(len(columns) - 2, order - 2) * MATMUL_OVERHEAD > 2 * budget:
        return None
    for degree, min_rows in ((4, 50_000), (3, 20_000), (2, 3000), (1, 1500)):
        if degree > 1 and (degree + 1) ** order * 5 > row_count:
            continue
        contrast_count = _count_contrasts(binned, columns, degree)[0].mean()
        product_count = math.comb(len(columns), order) * contrast_count**order * output_count
        product_cost = min(row_count, min_rows) + ENTRY_OVERHEAD
        if product_count * product_cost <= (budget if degree <= 2 else budget / 8):
            max_rows = min(budget / product_count, 5e6 / (contrast_count * len(columns)), 200_000)
            sample_size = int(min(row_count, max(max_rows, min_rows)))
            return ScanPlan(order, np.sort(columns), degree, sample_size)
    if order > 2:
        return None
    column_count = int(len(columns) * math.sqrt(budget / product_count / product_cost))
    return ScanPlan(order, np.sort(columns[:column_count]), 1, min(row_count, min_rows))


def _count_contrasts(binned: BinnedFeatures, columns: Array, degree: int) -> tuple[Array, Array]:
    """Return each column's number of contrasts, and whether the last is a missingness indicator."""
    level_counts = binned.observed_level_counts[columns]
    limit = np.where(binned.ordered[columns], degree, 3 if degree == 1 else 7)
    has_indicator = (binned.missing_code[columns] >= 0) & ((degree > 1) | (level_counts < 2))
    return np.minimum(level_counts - 1, limit) + has_indicator, has_indicator


def _make_contrasts(binned: BinnedFeatures, plan: ScanPlan, rows: Array) -> tuple[Array, Array]:
    """Return orthonormal contrasts (contrasts × rows), and each one's index in `plan.columns`."""
    contrast_counts, has_indicator = _count_contrasts(binned, plan.columns, plan.degree)
    blocks = []
    for batch in make_slices(len(plan.columns), 8 * binned.counts.shape[1] + len(rows)):
        columns, counts = plan.columns[batch], contrast_counts[batch]
        weight = binned.counts[columns] / binned.row_count
        level = np.arange(weight.shape[1])
        basis = [np.ones_like(weight)]
        for d in range(counts.max()):  # Gram-Schmidt, weighted by the level frequencies
            polynomial = binned.uniform_scores[columns] ** (d + 1)
            vector = np.where(binned.ordered[columns, None], polynomial, level == d)
            is_indicator = (d == counts - 1) & has_indicator[batch]
            vector = np.where(is_indicator[:, None], binned.is_missing[columns], vector)
            for previous in basis:
                vector = vector - previous * (vector * previous * weight).sum(axis=1, keepdims=True)
            basis.append(vector / np.sqrt((vector**2 * weight).sum(axis=1, keepdims=True) + 1e-9))
        # Without clipping, two rare levels that coincide in one row would rank first.
        tables = np.clip(np.stack(basis, axis=1)[:, 1:], -3, 3).astype(np.float32)
        codes = binned.codes[columns].take(rows, axis=1)
        blocks += [t[:n].take(c, axis=1) for t, n, c in zip(tables, counts, codes, strict=True)]
    return np.concatenate(blocks), np.repeat(np.arange(len(contrast_counts)), contrast_counts)


def _sample_by_residual(residuals: Array, count: int, seed: int) -> tuple[Array, Array]:
    """Sample about `count` rows with probability proportional to the residual's norm. Return them
    and their residuals, weighted by inverse probability and normalized."""
    rows = np.arange(residuals.shape[1])
    if count < len(rows):
        norms = np.sqrt((residuals**2).sum(axis=0)) + 1e-9
        probability = np.minimum(1, norms * count / norms.sum())
        rows = np.flatnonzero(make_rng(seed, "scan").random(len(rows)) < probability)
        residuals = residuals[:, rows] / probability[rows]
    scale = np.sqrt((residuals**2).sum(axis=1, keepdims=True)) + 1e-12
    return rows, (residuals / scale).astype(np.float32)


def scan_sets(binned: BinnedFeatures, residuals: Array, plan: ScanPlan, seed: int) -> list[Subset]:
    """Return the sets whose highest-order contrast products correlate most with `residuals`.

    All pairs take one matrix product. For higher orders, the contrasts of the leading columns (the
    prefix) are multiplied into the residuals first.
    """
    rows, residuals = _sample_by_residual(residuals, plan.row_count, seed)
    contrasts, column_ids = _make_contrasts(binned, plan, rows)
    column_count = len(plan.columns)
    offsets = np.searchsorted(column_ids, np.arange(column_count + 1))
    block_size = int(np.clip(column_count // 4, 48, 256))

    def scan_block(prefix: Subset, start: int) -> list[tuple[float, Subset]]:
        responses = residuals
        for k in prefix:
            factors = contrasts[offsets[k] : offsets[k + 1]]
            responses = (responses[:, None] * factors).reshape(-1, len(rows))
        a, b = offsets[start], offsets[min(start + block_size, column_count)]
        if a == b or not len(responses):
            return []
        left = (responses[:, None] * contrasts[a:b]).reshape(-1, len(rows))
        products = (left @ contrasts[a:].T).reshape(len(responses), b - a, -1)
        z, partners = find_best_products(products, column_ids, a)
        top = np.argsort(-z, kind="stable")[: MAX_SCAN_CANDIDATES if plan.order == 2 else 2]
        return [(z[k], (*prefix, column_ids[a] + k, partners[k])) for k in top if partners[k] >= 0]

    blocks = [
        (prefix, start)
        for prefix in combinations(range(column_count - 2), plan.order - 2)
        for start in range(prefix[-1] + 1 if prefix else 0, column_count - 1, block_size)
    ]
    shards = [blocks[k::8] for k in range(8)]
    hits = parallel_map(lambda shard: [hit for b in shard for hit in scan_block(*b)], shards)
    best = sorted((hit for shard in hits for hit in shard), reverse=True)[:MAX_SCAN_CANDIDATES]
    return [tuple(plan.columns[list(indices)].tolist()) for _, indices in best]


def anneal_set(binned: BinnedFeatures, residuals: Array, columns: Array, seed: int) -> Subset:
    """Maximize mutual information with the dichotomized residuals by simulated annealing.

    This can find a high-order interaction because each of its supersets is informative too.
    """
    rows = subsample_rows(np.arange(binned.row_count), 3000, seed)
    max_size = min(len(columns), int(math.log2(len(rows) / 6)))
    if max_size < 4 or len(columns) > MAX_ANNEALING_COLUMNS:
        return ()
    level_map = binned.merge_levels(columns, 2)
    codes = np.take_along_axis(level_map, binned.codes[columns].take(rows, axis=1), axis=1)
    levels = codes.max(axis=1).astype(np.int64) + 1
    coarse = BinnedColumns(codes, levels, np.full(len(columns), -1), np.zeros(len(columns), bool))
    values = residuals[-1, rows]
    if not (labels := values > np.median(values)).any():
        labels = values < values.max()
    if not labels.any():
        return ()
    settings = Information(shuffles=4, redundancy="none")
    fitness = BinnedInformation(coarse, labels.astype(np.uint16), 2, settings, seed)
    space = Space(len(columns), 4, max_size, max_size, random.Random(seed))
    loop = Loop(Journal())
    steps = int(min(ANNEALING_STEPS, 2 ** len(columns) / 16 + 1))
    with Evaluator(fitness, 1) as evaluator:  # type: ignore[arg-type]
        evaluator.run_plan(loop, run_annealing(space, steps=steps))
    return tuple(columns[list(loop.best or ())].tolist())


def find_correlated_pairs(table: Table, columns: Array, seed: int) -> list[tuple[int, int]]:
    """Return pairs of numeric columns so correlated that they may mask their difference."""
    columns = columns[~table.categorical[columns]][: 3 * MAX_CORRELATED_PAIRS]
    if table.row_count < 30 or len(columns) < 2:
        return []
    values = table.to_matrix(columns, subsample_rows(np.arange(table.row_count), 300, seed))
    values = np.nan_to_num(values - np.nan_to_num(values).mean(axis=1, keepdims=True))
    values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-300
    values = values.astype(np.float32)
    correlation = np.abs(values @ values.T)
    np.fill_diagonal(correlation, 0)
    nearest = correlation.argmax(axis=1)
    mask = correlation.max(axis=1) > MIN_PAIR_CORRELATION
    pairs = zip(columns[mask].tolist(), columns[nearest[mask]].tolist(), strict=True)
    return sorted({(min(pair), max(pair)) for pair in pairs})[:MAX_CORRELATED_PAIRS]

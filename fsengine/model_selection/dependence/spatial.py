"""Find two columns that are spatial coordinates, and divide the area into small cells.

The target and several other columns must be smooth fields over them: near neighbors agree even
after a quadratic trend surface is removed, which explains sums, products and ratios of the two.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from fsengine.kernels.arrays import Array
from fsengine.model_selection.dependence.probe import (
    Probe,
    encode_ranks,
    is_continuous,
    standardize_values,
)
from fsengine.preprocessing.table import ColumnKind

MAX_CELLS = 500  # the tests decompose a matrix of this order
MIN_ROWS, SCREENING_ROWS, SAMPLE_ROWS = 100, 400, 1500
MAX_TIED_FRACTION = 0.1  # of the rows of a coordinate or a field, with one value or none
MAX_COORDINATES = 48  # the columns whose pairs are screened
MAX_PAIRS = 4  # tested in full
SCREENING_BITS, CURVE_BITS = 5, 12  # the resolution of the space-filling curve, in each coordinate
COSINE_TERM_COUNT = 6  # for the effect of a single column on the target
LAG_COUNT = 4  # the neighbors along the curve that count as near
MIN_TARGET_Z_SCORE = 1.645  # a level of 0.05, as the fields are the main evidence
MIN_FIELD_COUNT = 2
MIN_FIELD_CORRELATION = 0.4  # between neighbors, about the trend surface
MIN_FIELD_VARIANCE = 0.2  # the fraction of a field's variance that the trend surface must leave
SORTED_CORRELATION = 0.99  # of a coordinate with an order that is sorted by it
EXACT_FIT = 1e-6  # a cubic leaves less variance only of a column computed from the coordinates


class Cells(NamedTuple):
    ranks: Array  # each row's cell, numbered along a space-filling curve
    location: Array  # rows × 2, standardized
    columns: tuple[int, ...]


def find_spatial_cells(probe: Probe, order: Array | None = None) -> Cells | None:
    """If the rows are a series in `order`, neighbors in space must agree more than those in it."""
    table, rows = probe.table, probe.rows[:SAMPLE_ROWS]
    order = None if order is None else order[rows]
    columns = [*probe.numeric_columns.tolist(), *probe.all_columns[probe.feature_count :]]
    columns = [j for j in columns if table.kinds[j] == ColumnKind.NUMBER]
    values = table.to_matrix(columns, rows)
    indices = np.flatnonzero(is_continuous(values, MAX_TIED_FRACTION))
    if len(rows) < MIN_ROWS or len(indices) < 2 + MIN_FIELD_COUNT:
        return None
    quantiles, target = _compute_quantiles(values[indices]), probe.targets[0, rows]
    frequencies = np.pi * np.arange(1, COSINE_TERM_COUNT + 1, dtype=np.float32)[:, None]
    bases = np.cos(frequencies * quantiles[:, None].astype(np.float32))
    strongest = np.argsort(-((bases @ target) ** 2).sum(axis=1), kind="stable")[:MAX_COORDINATES]
    # A target that is a function of one column is no field.
    basis = bases[strongest[0]].T
    target = target - basis @ np.linalg.lstsq(basis, target)[0]
    variables = standardize_values(np.vstack([quantiles[strongest], target]))
    pairs = _screen_pairs(quantiles[strongest, :SCREENING_ROWS], variables[:, :SCREENING_ROWS])
    if not _find_fields(variables, quantiles[strongest[pairs[0]]], order).any():
        return None
    raw = standardize_values(values[indices[strongest]], np.inf)
    is_derived = np.array(
        [_remove_trend(raw, raw[pair], 3).var(axis=1) < EXACT_FIT for pair in pairs]
    )
    # Polynomial features are exact functions of their inputs, but look like fields otherwise.
    for k in np.flatnonzero(is_derived.sum(axis=1) == is_derived.sum(axis=1).max()):
        is_field = _find_fields(variables, quantiles[strongest[pairs[k]]], order)
        if np.sum(is_field & ~is_derived[k]) >= MIN_FIELD_COUNT:
            best = tuple(columns[index] for index in indices[np.sort(strongest[pairs[k]])])
            return _make_cells(table.to_matrix(best), best)
    return None


def _make_cells(coordinates: Array, columns: tuple[int, ...]) -> Cells:
    positions = _compute_hilbert_index(_compute_quantiles(coordinates), CURVE_BITS)
    cell_size = -(-len(positions) // MAX_CELLS)
    ranks = encode_ranks(np.searchsorted(np.sort(positions), positions) // cell_size)
    return Cells(ranks, standardize_values(coordinates).T, columns)


def _compute_quantiles(values: Array) -> Array:
    """For each value, the fraction of its row of `values` that is lower. NaN is the highest."""
    ranks = pd.DataFrame(values.T).rank(method="min", na_option="bottom").to_numpy().T
    return np.asarray((ranks - 1) / values.shape[1])


def _screen_pairs(quantiles: Array, variables: Array) -> Array:
    """The pairs of columns whose near neighbors are most alike in all whitened `variables`."""
    _, scales, whitened = np.linalg.svd(variables, full_matrices=False)
    whitened = whitened[scales > 0.01 * scales[0]].astype(np.float32)
    pairs = np.transpose(np.triu_indices(len(quantiles), 1))
    cells = (quantiles * 2**SCREENING_BITS).astype(np.intp)
    positions = _make_hilbert_grid()[cells[pairs[:, 0]], cells[pairs[:, 1]]]
    order = np.argsort(positions, kind="stable")
    similarity = (whitened.T @ whitened)[order[:, 1:], order[:, :-1]].sum(axis=1)
    return np.asarray(pairs[np.argsort(-similarity, kind="stable")[:MAX_PAIRS]])


def _find_fields(variables: Array, coordinates: Array, order: Array | None) -> Array:
    """A mask of the `variables` that are fields. The last is the target: it is not in the mask, and
    unless it is spatially autocorrelated, the mask is empty."""
    residuals = _remove_trend(variables, coordinates, 2)
    variance = np.maximum(residuals.var(axis=1), 1e-12)

    def compute_correlation(positions: Array) -> Array:
        ordered = residuals[:, np.argsort(positions, kind="stable")]
        products = (ordered[:, k:] * ordered[:, :-k] for k in range(1, LAG_COUNT + 1))
        return np.asarray(np.mean([each.mean(axis=1) for each in products], axis=0) / variance)

    correlation = compute_correlation(_compute_hilbert_index(coordinates, CURVE_BITS))
    is_field = (correlation > MIN_FIELD_CORRELATION) & (variance > MIN_FIELD_VARIANCE)
    is_field &= correlation[-1] * (LAG_COUNT * variables.shape[1]) ** 0.5 > MIN_TARGET_Z_SCORE
    # A series is smooth along a single axis. A grid that is listed line by line is no series.
    axes = list(coordinates)
    if (
        order is not None
        and np.abs(np.corrcoef(order, coordinates)[0, 1:]).max() < SORTED_CORRELATION
    ):
        axes.append(order)
        # Sensors that measure related quantities are smooth over each other as well. What decides
        # is whether space or the order explains more of the target's dependence.
        is_field &= correlation[-1] > compute_correlation(order)[-1]
    for axis in axes if is_field.any() else ():
        is_field &= correlation > compute_correlation(axis)
    return is_field[:-1]


def _remove_trend(variables: Array, coordinates: Array, degree: int) -> Array:
    """The residuals of a regression on a polynomial of `degree` in the two `coordinates`."""
    u, v = coordinates
    terms = [u**k * v ** (total - k) for total in range(degree + 1) for k in range(total + 1)]
    basis = np.linalg.qr(np.transpose(terms)).Q
    return np.asarray(variables - variables @ basis @ basis.T)


@cache
def _make_hilbert_grid() -> Array:
    points = np.indices((2**SCREENING_BITS,) * 2) / 2**SCREENING_BITS
    return _compute_hilbert_index(points, SCREENING_BITS).astype(np.int16)


def _compute_hilbert_index(points: Array, bit_count: int) -> Array:
    """The position along the Hilbert curve of `points` (2 × ...) in the unit square."""
    x, y = (points * 2**bit_count).astype(np.int64)
    index = np.zeros_like(x)
    for bit in reversed(range(bit_count)):
        right, upper = x >> bit & 1, y >> bit & 1
        index = 4 * index + (3 * right ^ upper)
        flip = (2**bit_count - 1) * (right > upper)
        x, y = np.where(upper, x, y ^ flip), np.where(upper, y, x ^ flip)
    return np.asarray(index)

"""The mean outcome in each band of one feature or a pair. Descriptive statistics, not tests."""

from itertools import islice
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri, stdtrit

from fsengine.inspection.bands import MIN_BAND_ROWS, Bands, make_bands
from fsengine.inspection.outcomes import Outcome, make_outcomes
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.table import Table

MAX_BANDS = 8
MAX_LEVELS = 31
MIN_UNPOOLED_FRACTION = 0.15  # a level with this fraction of the rows is never pooled
MAX_OUTCOMES = 4  # per plot
HEAT_MAP_BANDS, HEAT_MAP_LEVELS = 5, 7
ROWS_PER_BAND = 30
UPPER_QUANTILE = 0.975  # of a 95% confidence interval


class Band(NamedTuple):
    name: str
    is_value: bool  # False for missing values and for pooled levels


class BandMeans(NamedTuple):
    """An outcome's weighted mean per band. `low` and `high` are NaN in bands with too few rows."""

    outcome: Outcome
    overall_mean: float
    mean: Array
    low: Array
    high: Array


class Effect(NamedTuple):
    label: str
    bands: list[Band]
    row_counts: Array
    means: list[BandMeans]


class Interaction(NamedTuple):
    """`row_counts` and `means` are in row-major order. A cell with too few rows has a NaN mean."""

    labels: tuple[str, str]
    row_bands: list[Band]
    column_bands: list[Band]
    row_counts: Array
    means: list[BandMeans]


def get_displayed_outcomes(table: Table, target: object) -> list[Outcome]:
    """All outcomes except the negative class of a binary target, which is redundant."""
    outcomes, displayed = iter(make_outcomes(table, target)), []
    for single in table.split_by_target():
        group = list(islice(outcomes, max(single.class_count, 1)))
        displayed += [group[single.positive_class]] if single.class_count == 2 else group
    return displayed


def compute_effect(table: Table, j: int, outcomes: list[Outcome]) -> Effect:
    """The outcomes by band of column `j`. A category's levels are sorted by descending mean."""
    bands = make_bands(table, j, int(np.clip(table.row_count // ROWS_PER_BAND, 3, MAX_BANDS)))
    outcomes = _select_outcomes(bands.codes, outcomes)
    codes, displayed = _arrange_bands(bands, outcomes[0], MAX_LEVELS)
    means = [_compute_band_means(codes, len(displayed), outcome) for outcome in outcomes]
    return Effect(bands.label, displayed, np.bincount(codes), means)


def compute_interaction(table: Table, a: int, b: int, outcomes: list[Outcome]) -> Interaction:
    """The outcomes in the cells of columns `a` and `b`. The one with more bands is the row axis."""
    band_count = int(np.clip(np.sqrt(table.row_count / ROWS_PER_BAND), 2, HEAT_MAP_BANDS))
    axes = []
    for bands in (make_bands(table, j, band_count) for j in (a, b)):
        outcome = _select_outcomes(bands.codes, outcomes)[0]
        axes.append((bands.label, *_arrange_bands(bands, outcome, HEAT_MAP_LEVELS)))
    axes.sort(key=lambda axis: -len(axis[2]))
    (row_label, y, row_bands), (column_label, x, column_bands) = axes
    cells, cell_count = y * len(column_bands) + x, len(row_bands) * len(column_bands)
    row_counts = np.bincount(cells, minlength=cell_count)
    means = [_compute_band_means(cells, cell_count, o) for o in _select_outcomes(cells, outcomes)]
    for band_means in means:
        band_means.mean[row_counts < MIN_BAND_ROWS] = np.nan
    return Interaction((row_label, column_label), row_bands, column_bands, row_counts, means)


def compute_shrunk_deviations(codes: Array, outcome: Outcome) -> Array:
    """Each band's mean minus the overall mean, shrunk so that small bands are not extreme."""
    weight = outcome.get_weights()
    centered = outcome.values - np.average(outcome.values, weights=weight)
    totals: Array = np.bincount(codes, weight) + MIN_BAND_ROWS * weight.mean()
    return np.bincount(codes, weight * centered) / totals


def _compute_band_means(codes: Array, band_count: int, outcome: Outcome) -> BandMeans:
    """Wilson's interval for a proportion or Student's for a mean, on Kish's effective size."""
    values, weight = outcome.values, outcome.get_weights()
    total = np.bincount(codes, weight, band_count)
    with np.errstate(all="ignore"):  # an empty band gives NaN
        mean = np.bincount(codes, weight * values, band_count) / total
        size = total**2 / np.bincount(codes, weight**2, band_count)
        if outcome.is_proportion:
            shrinkage = ndtri(UPPER_QUANTILE) ** 2 / size
            center = (mean + shrinkage / 2) / (1 + shrinkage)
            margin = np.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4) / (1 + shrinkage)
        else:
            squares = np.bincount(codes, (weight * (values - mean[codes])) ** 2, band_count)
            error = np.sqrt(squares * size / (size - 1)) / total
            center, margin = mean, stdtrit(size - 1, UPPER_QUANTILE) * error
    margin[~(size > MIN_BAND_ROWS - 0.5)] = np.nan
    overall_mean = float(np.average(values, weights=weight))
    return BandMeans(outcome, overall_mean, mean, center - margin, center + margin)


def _select_outcomes(codes: Array, outcomes: list[Outcome]) -> list[Outcome]:
    """The MAX_OUTCOMES outcomes with the largest fraction of variance between the bands."""
    if len(outcomes) <= MAX_OUTCOMES:
        return outcomes
    row_counts = np.bincount(codes)
    explained = [
        row_counts @ compute_shrunk_deviations(codes, outcome) ** 2 / (outcome.values.var() or 1)
        for outcome in outcomes
    ]
    return [outcomes[k] for k in sorted(np.argsort(explained)[-MAX_OUTCOMES:])]


def _arrange_bands(bands: Bands, outcome: Outcome, max_levels: int) -> tuple[Array, list[Band]]:
    """Each row's new code, and the nonempty bands in display order. Above `max_levels`, the levels
    with middling `outcome` are pooled, so that high and low levels never cancel."""
    row_counts = np.bincount(bands.codes, minlength=bands.code_count)
    nonempty = np.flatnonzero(row_counts[: len(bands.names)])
    groups = [[k] for k in nonempty]
    if bands.cuts is None:
        if len(nonempty) > max_levels:
            deviations = compute_shrunk_deviations(bands.codes, outcome)[nonempty]
            tail_size = max_levels // 2
            pooled = nonempty[np.argsort(deviations, kind="stable")][tail_size:-tail_size]
            pooled = pooled[row_counts[pooled] < MIN_UNPOOLED_FRACTION * row_counts.sum()].tolist()
            groups = [[k] for k in np.setdiff1d(nonempty, pooled)] + [pooled] * bool(pooled)
        weight = outcome.get_weights()
        totals, sums = (np.bincount(bands.codes, w) for w in (weight, weight * outcome.values))
        groups.sort(key=lambda group: -sums[group].sum() / (totals[group].sum() or 1))
    displayed, new_codes = [], np.full(bands.code_count, len(groups))
    for k, group in enumerate(groups):
        new_codes[group] = k
        name = bands.names[group[0]] if len(group) == 1 else f"{len(group):,} levels in between"
        displayed.append(Band(name, len(group) == 1))
    return new_codes[bands.codes], displayed + [Band("missing", False)] * bands.has_missing

"""Find the column whose values identify entities, such as customers.

The means of the target and of other columns must be rough from one value to the next. A plain
category fails this, because no other column varies with it. So does a measurement, whose effect is
smooth or is explained by the regression on the strongest columns.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fsengine.execution.threads import make_slices
from fsengine.kernels.arrays import Array
from fsengine.model_selection.dependence.probe import (
    ALPHA,
    MAX_RELATIVE_CLUSTER_SIZE,
    MAX_ROWS,
    MIN_CLUSTERS,
    MIN_DESIGN_EFFECT,
    MIN_Z_SCORE,
    SMALL_SAMPLE_ROWS,
    Probe,
    encode_ranks,
    standardize_values,
)
from fsengine.model_selection.dependence.roughness import measure_roughness
from fsengine.model_selection.spectral import Partition
from fsengine.preprocessing.table import ColumnKind

MAX_CANDIDATES = 12  # tested in full
MIN_REPEATED_FRACTION = 0.3  # of the rows, that share their value with another row
MIN_INTRACLASS_CORRELATION = 0.15  # of a column that varies with the entity
MAX_WITHIN_VARIANCE = 0.05  # of a column that is fixed for each entity, relative to its variance
MIN_TOTAL_CORRELATION = 0.8  # the intraclass correlations must sum to about one column
# Unless a column is fixed, their mean must reach this. A whole number is usually a measurement.
MIN_MEAN_CORRELATION = frozendict(category=0.02, number=0.1)
MAX_SMALL_ENTITY_ROWS = 30  # above it, a discrete attribute may be just a coarser category
# With less of the residuals' variance, a category of large levels is an ordinary column: a model
# that has it leaves no dependence.
MIN_LARGE_ENTITY_CORRELATION = 0.3
MIN_RUN_COLUMNS = 3  # that must change together for runs of rows to be entities


class Entities(NamedTuple):
    ids: Array
    column: int | None  # None for runs of consecutive rows
    is_key: bool  # the column is an id, and not a measurement that is fixed for each entity


def find_entities(probe: Probe) -> Entities | None:
    """Of the groupings that the target varies with, the one that most other columns vary with."""
    columns, tested_count = _screen_columns(probe)
    min_z_score, best, best_score = -ndtri(ALPHA / (tested_count + 1)), None, 0.0
    for j in [*columns, None]:
        values = _find_runs(probe) if j is None else probe.table.values[j]
        if values is None or (rows := _sample_repeated_rows(probe, values)) is None:
            continue
        cells = Partition(values[rows])
        is_nominal = j is None or j >= probe.feature_count or probe.table.categorical[j]
        targets = np.vstack([probe.residuals, probe.targets]) if is_nominal else probe.residuals
        correlation, _, z_score = measure_roughness(standardize_values(targets[:, rows]), cells)
        design_effect = 1 + ((cells.sizes**2).sum() / len(rows) - 1) * correlation
        if not np.any((z_score > min_z_score) & (design_effect > MIN_DESIGN_EFFECT)):
            continue
        if _is_nested_in_periods(probe.table.time, rows, cells):
            continue
        is_key = j is not None and bool(is_nominal or not (values[rows] % 1).any())
        # A grouping with more columns wins; between equal ones, an id does.
        score = _score_grouping(probe, j, is_key, rows, cells, correlation[0])
        if score and (score := score + 0.5 * is_key + 0.25 * is_nominal) > best_score:
            best, best_score = Entities(values, j, is_key), score
    return best and best._replace(ids=encode_ranks(best.ids))


def _screen_columns(probe: Probe) -> tuple[list[int], int]:
    """The columns whose tied rows agree most on the target, and the number with enough ties."""
    table, rows = probe.table, probe.rows
    columns = [j for j in probe.shuffled_columns.tolist() if table.kinds[j] != ColumnKind.DATE]
    sampled_fraction, agreement = len(rows) / table.row_count, dict[int, float]()
    min_tie_count = max(MIN_REPEATED_FRACTION / 2 * len(rows) * sampled_fraction, 3)
    target = probe.targets[0, rows] + probe.residuals[0, rows]
    for batch in make_slices(len(columns), len(rows), 1_000_000):
        values = table.to_matrix(columns[batch], rows)
        steps = np.diff(np.sort(values))
        is_eligible = (steps == 0).sum(axis=1) >= min_tie_count
        is_eligible &= (steps > 0).sum(axis=1) + 1 >= MIN_CLUSTERS
        ordered, is_tie = target[np.argsort(values[is_eligible])], steps[is_eligible] == 0
        means = np.mean(ordered[:, 1:] * ordered[:, :-1], axis=1, where=is_tie)
        agreement |= zip(np.compress(is_eligible, columns[batch]).tolist(), means, strict=True)
    # Ids come first: the attributes of an entity have the same ties.
    ranked = sorted(agreement, key=lambda j: (j < probe.feature_count, -agreement[j]))
    nominal = [j for j in ranked if j >= probe.feature_count or table.categorical[j]]
    return list(dict.fromkeys(nominal[:MAX_CANDIDATES] + ranked[:MAX_CANDIDATES])), len(agreement)


def _score_grouping(
    probe: Probe,
    j: int | None,
    is_key: bool,
    rows: Array,
    cells: Partition,
    residual_correlation: float,
) -> float:
    """The summed intraclass correlation of the columns other than j; 0 if it is too small."""
    values = probe.table.to_matrix(probe.columns[probe.columns != j], rows)
    correlation, within_variance, z_score = measure_roughness(standardize_values(values), cells)
    is_clustered = (correlation > MIN_INTRACLASS_CORRELATION) & (z_score > MIN_Z_SCORE)
    is_fixed = is_clustered & (within_variance < MAX_WITHIN_VARIANCE)
    scores = np.where(is_fixed, 1, np.minimum(correlation, 1) * is_clustered * is_key)
    if j is None:  # runs are defined by their fixed columns, so any key is preferred
        return 0.01 * (is_fixed.sum() >= MIN_RUN_COLUMNS)
    if j >= probe.feature_count:  # the user does not offer it, so it is no cause
        return float(scores.sum() + scores.any())
    if cells.sizes.mean() > MAX_SMALL_ENTITY_ROWS:
        if not is_fixed.any() and residual_correlation < MIN_LARGE_ENTITY_CORRELATION:
            return 0.0
        scores[~(values % 1 > 0).any(axis=1)] /= 2
    min_mean = MIN_MEAN_CORRELATION["category" if probe.table.categorical[j] else "number"]
    is_enough = scores.sum() > MIN_TOTAL_CORRELATION and (
        is_fixed.any() or scores.mean() > min_mean
    )
    return float(scores.sum() + 1) if is_enough else 0.0


def _find_runs(probe: Probe) -> Array | None:
    """Ids of the runs of consecutive rows that are equal in every slowly changing column."""
    table, rows = probe.table, probe.rows[probe.rows > 0][:SMALL_SAMPLE_ROWS]
    current, previous = (np.nan_to_num(table.to_matrix(probe.columns, k)) for k in (rows, rows - 1))
    change_rate, null_rate = ((current != k).mean(axis=1) for k in (previous, previous[:, ::-1]))
    is_slow = (change_rate < 0.6 * null_rate) & (null_rate > 0.1)
    if is_slow.sum() < MIN_RUN_COLUMNS:
        return None
    is_end = np.any(
        [np.diff(np.nan_to_num(table.values[j])) for j in probe.columns[is_slow]], axis=0
    )
    # Between entities every column is drawn anew, whereas in a sorted table only a few change.
    if change_rate[is_slow].mean() < 0.6 * is_end.mean() * null_rate[is_slow].mean():
        return None
    return np.asarray(np.r_[0, is_end.cumsum()], float)


def _sample_repeated_rows(probe: Probe, values: Array) -> Array | None:
    """A sample of the rows that share their value; None if there are too few."""
    rows = probe.rows[~np.isnan(values[probe.rows])]
    if len(probe.rows) < len(values) and len(pd.unique(values[rows])) > 0.7 * len(rows):
        # A random sample splits such small entities, so take a range of them whole.
        low, high = np.quantile(values[rows], 0.5 + np.array([-0.5, 0.5]) * MAX_ROWS / len(values))
        rows = np.flatnonzero((values >= low) & (values <= high))
    _, ids, sizes = np.unique(values[rows], return_inverse=True, return_counts=True)
    if np.count_nonzero(sizes > 1) < MIN_CLUSTERS:
        return None
    is_entity = (sizes > 1) & (sizes <= MAX_RELATIVE_CLUSTER_SIZE * np.median(sizes[sizes > 1]))
    if is_entity.sum() < MIN_CLUSTERS or is_entity[ids].mean() < MIN_REPEATED_FRACTION:
        return None
    return np.asarray(rows[is_entity[ids]])


def _is_nested_in_periods(time: Array | None, rows: Array, cells: Partition) -> bool:
    """Whether the cells lie within the declared periods, which the tests already allow for."""
    if time is None:
        return False
    is_same_cell = np.diff(cells.part_ids[cells.order]) == 0
    return bool(np.mean(np.diff(time[rows][cells.order])[is_same_cell] == 0) > 0.5)

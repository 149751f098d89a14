"""Screening of a SciPy sparse matrix, so that only a bounded number of columns is made dense.

The screen must not bias later held-out scores. A column is therefore kept either without using
the target (the densest columns), or if it is significant after a correction for all columns.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import sparse, special, stats

from fsengine.errors import DataError, SpecError
from fsengine.io.column_names import ColumnResolver
from fsengine.io.exclusions import ExclusionReason
from fsengine.io.limits import MAX_CLASSES, MAX_COLUMNS, check_memory, check_shape
from fsengine.io.loaded import LoadedTable
from fsengine.kernels.arrays import Array
from fsengine.spec import Spec

MAX_UNSUPERVISED_CELLS = 20_000_000  # in columns kept for their density
MAX_SUPERVISED_CELLS = 50_000_000  # in columns kept for significance; 280 MB in all as float32
MIN_COLUMNS = 100  # in each of the two sets, whatever the row count
FALSE_DISCOVERY_RATE = 0.05
TARGET_BINS = 4
MIN_EXPECTED_COUNT = 10  # non-zero values in the smallest class, for the normal approximation


def is_sparse(data: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sparse.issparse(data))


@dataclass(frozen=True, repr=False, eq=False)
class SparseTable:
    matrix: Any  # its column labels are the column indices
    role_columns: pd.DataFrame  # the target and the roles, aligned by position


def screen_sparse_table(data: SparseTable, spec: Spec) -> LoadedTable:
    source = spec.data
    if source and (source.window or source.columns or source.sample not in (None, "all")):
        raise SpecError("Bad spec: a sparse matrix takes no window, columns or sample; slice it")
    (row_count, column_count), roles = data.matrix.shape, data.role_columns.reset_index(drop=True)
    check_shape(row_count, 0)
    if len(roles) != row_count:
        raise DataError(f"X has {row_count:,} rows, but the target has {len(roles):,}")
    matrix = data.matrix.tocsc(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    nonzero_counts, find_label = (
        np.diff(matrix.indptr),
        ColumnResolver(range(column_count)).find_label,
    )
    check_shape(row_count, nonempty_count := int(np.count_nonzero(nonzero_counts)))
    grouped = [name for names in spec.columns.together.values() for name in names]
    checked = list(spec.expect) if isinstance(spec.expect, dict) else []
    required: set[Any] = set(map(find_label, (*spec.columns.force, *grouped, *checked))) - {None}
    ignored = set(map(find_label, spec.columns.ignore)) - {None} - required
    candidates = np.setdiff1d(np.flatnonzero(nonzero_counts), list(required | ignored))

    def split_at_budget(indices: Array, max_cells: int) -> list[Array]:
        return np.split(indices, [max(MIN_COLUMNS, max_cells // max(row_count, 1))])

    by_density = candidates[np.argsort(-nonzero_counts[candidates], kind="stable")]
    kept, rest = split_at_budget(by_density, MAX_UNSUPERVISED_CELLS)
    excluded: dict[Any, str] = {}
    notes = []
    if column_count <= MAX_COLUMNS:
        empty = np.flatnonzero(nonzero_counts == 0)
        excluded |= dict.fromkeys(empty.tolist(), ExclusionReason.CONSTANT)
    else:  # such as hashed features, where a verdict for each empty column would be most of the run
        notes.append(f"{column_count - nonempty_count:,} empty columns are not listed.")
    if len(rest):
        significant = rest[_find_significant_columns(matrix[:, rest], roles, spec)]
        strongest, over_budget = split_at_budget(significant, MAX_SUPERVISED_CELLS)
        kept = np.concatenate([kept, strongest])
        reason = "screened out: a sparse column that shows no link to the target by itself"
        excluded |= dict.fromkeys(np.setdiff1d(rest, significant).tolist(), reason)
        reason = f"{len(strongest):,} sparse columns have a stronger link to the target"
        excluded |= dict.fromkeys(over_budget.tolist(), f"screened out: {reason}")
    screened_count = len(candidates) - len(kept)
    labels = sorted({*kept.tolist(), *required} or {0})
    is_lossless = np.array_equal(matrix.data.astype(np.float32), matrix.data, equal_nan=True)
    dtype = np.dtype(np.float32 if is_lossless else np.float64)
    check_memory(2 * row_count * len(labels) * dtype.itemsize)
    columns = dict(zip(labels, matrix[:, labels].astype(dtype).toarray(order="F").T, strict=True))
    columns |= dict.fromkeys(ignored, np.zeros(row_count, np.float32))
    frame = pd.DataFrame(columns | dict(roles.items()), copy=False)
    note = (
        f"Of {column_count:,} sparse columns, {screened_count:,} were screened out. The fullest "
        "ones were kept, and those with a link to the target by themselves."
    )
    excluded = {label: reason for label, reason in sorted(excluded.items()) if label not in columns}
    metadata = {"kind": "sparse", "notes": [note, *notes] if screened_count else notes}
    return LoadedTable(frame, row_count, None, excluded, screened_count, metadata)


def _find_significant_columns(matrix: Any, roles: pd.DataFrame, spec: Spec) -> Array:
    """Return the indices of the Benjamini-Hochberg discoveries, in order of p-value."""
    events = [name for role, name in spec.columns.roles.items() if role == "event"]
    log_p = [np.zeros(matrix.shape[1])]
    for label in set(map(ColumnResolver(roles).find_label, [*spec.targets, *events])) - {None}:
        if len(rows := np.flatnonzero(roles[label].notna())):
            log_p += _compute_log_p_values(matrix[rows], roles[label].iloc[rows], spec.task)
    min_log_p, test_count = np.min(log_p, axis=0), max(len(log_p) - 1, 1)
    q_values = stats.false_discovery_control(np.minimum(np.exp(min_log_p) * test_count, 1))
    order = np.argsort(min_log_p, kind="stable")
    return np.asarray(order[q_values[order] <= FALSE_DISCOVERY_RATE])


def _compute_log_p_values(matrix: Any, target: pd.Series, task: str | None) -> list[Array]:
    """Test each column's sparsity pattern, and its values, for association with `target`."""
    row_count, max_levels = (
        len(target),
        MAX_CLASSES if task == "classification" else 2 * TARGET_BINS,
    )
    is_binned = target.dtype.kind in "iufmM" and target.nunique() > max_levels
    ranks = target.rank().to_numpy(float) / (row_count + 1) if is_binned else None
    codes = pd.factorize(target if ranks is None else (ranks * TARGET_BINS).astype(int))[0]
    if not codes.any():
        return []
    one_hot = sparse.csr_array((np.ones(row_count), (np.arange(row_count), codes)))
    class_sizes = np.bincount(codes)
    pattern = sparse.csr_array((matrix != 0).T, dtype=float)
    nonzero_counts = np.diff(pattern.indptr)

    # A G-test, summed over the non-zero cells of each contingency table so that it stays sparse.
    joint, density = (pattern @ one_hot).tocoo(), nonzero_counts / row_count
    count, size, xlogy = joint.data, class_sizes[joint.col], special.xlogy
    terms = xlogy(count, count / size) + xlogy(size - count, 1 - count / size)
    log_ratio = np.bincount(joint.row, terms, len(density))
    log_ratio -= xlogy(nonzero_counts, density) + xlogy(row_count - nonzero_counts, 1 - density)
    pattern_log_p = _compute_log_tail(2 * log_ratio, len(class_sizes) - 1)

    values = sparse.csr_array(matrix.T, dtype=float)
    values.data = np.arcsinh(np.nan_to_num(values.data))  # limits the leverage of large counts
    correction = values.sum(axis=1) ** 2 / row_count
    variance = np.maximum(values.power(2).sum(axis=1) - correction, 1e-12) / row_count
    is_normal = nonzero_counts * class_sizes.min() / row_count >= MIN_EXPECTED_COUNT
    if ranks is None:
        between_squares = (values @ one_hot).power(2) @ (1 / class_sizes) - correction
        log_p = _compute_log_tail(between_squares / variance, len(class_sizes) - 1)
    else:
        scores = stats.zscore(stats.norm.ppf(ranks))
        log_p = _compute_log_tail((values @ scores) ** 2 / row_count / variance, 1)
        is_normal |= class_sizes.min() > row_count / TARGET_BINS / 2  # few ties: normal scores
    return [pattern_log_p, np.where(is_normal, log_p, 0)]


def _compute_log_tail(statistic: Array, degrees_of_freedom: int) -> Array:
    log_p = stats.chi2.logsf(statistic, degrees_of_freedom)
    return np.where(np.isfinite(log_p), log_p, -statistic)  # preserves the order on underflow

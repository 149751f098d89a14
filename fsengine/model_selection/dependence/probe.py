"""The sample of rows and columns on which dependence is tested, and the target's residuals."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from fsengine.kernels.arrays import Array
from fsengine.preprocessing.canonical import compute_row_keys
from fsengine.preprocessing.encode import EncodedColumn
from fsengine.preprocessing.table import Table

MAX_ROWS, MAX_COLUMNS = 6000, 300  # these bound the cost on a large table
SMALL_SAMPLE_ROWS = 1500  # enough to rank the columns by their association with the target
MAX_COVARIATES = 5  # regressed out of the target, since strong causes can mask its dependence
MIN_CLUSTERS = 20  # a cluster-robust test needs this many; a column with fewer values is a category
MIN_DESIGN_EFFECT = 1.2  # a smaller inflation of a test's variance is harmless
MAX_RELATIVE_CLUSTER_SIZE = 20  # times the median; a larger one is a default value, such as "other"
ALPHA = 0.01  # for the target, over all candidates of one kind
MIN_Z_SCORE = 4.5  # for a column: a level of 0.001 over MAX_COLUMNS columns


class Probe:
    """Samples are drawn by content, so they depend on neither the names nor the order of the input.

    Attributes:
        table: The features, followed by the `identifiers`, which are not candidates.
        shuffled_rows: All row indices in a pseudorandom order. `rows` is its prefix.
        columns: A sample of the features' indices.
        targets: Standardized, variables × all rows: each numeric target, and the indicators of a
            multiclass target's three most frequent classes.
        residuals: The same, after a linear regression on the strongest columns.
    """

    def __init__(self, table: Table, identifiers: Mapping[Hashable, EncodedColumn]) -> None:
        self.feature_count = table.column_count
        self.shuffled_rows = np.argsort(compute_row_keys(table))
        self.rows = self.shuffled_rows[:MAX_ROWS]
        self.table = replace(
            table,
            labels=[*table.labels, *identifiers],
            values=[*table.values, *(column.values for column in identifiers.values())],
            kinds=[*table.kinds, *(column.kind for column in identifiers.values())],
        )
        digests = list(
            map(xxh3_64_intdigest, self.table.to_matrix(self.all_columns, self.rows[:99]))
        )
        self.shuffled_columns = np.argsort(np.array(digests, np.uint64), kind="stable")
        self.columns = self.shuffled_columns[self.shuffled_columns < table.column_count][
            :MAX_COLUMNS
        ]
        self.numeric_columns = self.columns[~self.table.categorical[self.columns]]
        self.targets = standardize_values(_stack_targets(table))
        self.residuals = self._regress_out_covariates()

    @property
    def all_columns(self) -> range:
        return range(self.table.column_count)

    def read_standardized(self, columns: Array, rows: Array | slice = slice(None)) -> Array:
        return standardize_values(self.table.to_matrix(columns, rows))

    def _regress_out_covariates(self) -> Array:
        rows, columns = self.rows[:SMALL_SAMPLE_ROWS], self.numeric_columns
        strength = np.abs(self.read_standardized(columns, rows) @ self.targets[:, rows].T).max(
            axis=1
        )
        strongest = np.argsort(-strength, kind="stable")[: min(MAX_COVARIATES, len(rows) // 10)]
        covariates = self.read_standardized(columns[strongest])
        slopes = np.linalg.lstsq(covariates[:, self.rows].T, self.targets[:, self.rows].T)[0]
        return standardize_values(self.targets - slopes.T @ covariates)


def standardize_values(values: Array, limit: float = 3) -> Array:
    """Scale each row of `values`, winsorized at `limit` standard deviations. NaN becomes 0."""
    is_missing = np.isnan(values)
    values = np.where(is_missing, 0, values)
    values /= np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-300)
    counts = np.maximum((~is_missing).sum(axis=1, keepdims=True), 1)
    values = np.where(is_missing, 0, values - values.sum(axis=1, keepdims=True) / counts)
    for _ in range(2 * np.isfinite(limit)):
        bound = limit * values.std(axis=1, keepdims=True)
        values = np.clip(values, -bound, bound)
        values -= values.mean(axis=1, keepdims=True)
    return np.asarray(values / np.maximum(values.std(axis=1, keepdims=True), 1e-14))


def is_continuous(values: Array, max_tied_fraction: float) -> Array:
    """Whether each row of `values` has many distinct values, and neither one of them nor NaN fills
    over `max_tied_fraction` of it."""
    ordered = np.sort(np.where(np.isnan(values), np.inf, values))
    lag = int(max_tied_fraction * values.shape[1]) + 1
    has_many_values = (ordered[:, 1:] > ordered[:, :-1]).sum(axis=1) + 1 >= MIN_CLUSTERS
    return np.asarray(has_many_values & (ordered[:, lag:] > ordered[:, :-lag]).all(axis=1))


def encode_ranks(values: Array) -> Array:
    """Dense ranks from 0. Each NaN gets a rank of its own."""
    return np.unique(values, return_inverse=True, equal_nan=False)[1]


def _stack_targets(table: Table) -> Array:
    targets = []
    for each in table.split_by_target():
        if each.class_count > 2:
            targets += [each.target == k for k in range(3)]
        else:
            targets.append(each.target if each.exposure is None else each.target / each.exposure)
    return np.array(targets, float)

"""The folds of `cv`. They are resolved once and stored in the table, so they follow its rows into
samples, outer folds and worker processes, and are part of its fingerprint."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fsengine.errors import SpecError
from fsengine.kernels.arrays import Array
from fsengine.model_selection.splitters import Fold, make_folds, make_unseeded_folds
from fsengine.models.estimator import uses_groups
from fsengine.preprocessing.decode import decode_features, decode_target
from fsengine.preprocessing.encode import EncodedColumn
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.table import ColumnKind, Table
from fsengine.spec.defaults import FOLD_COUNT
from fsengine.spec.methods import HeldOut
from fsengine.spec.validation import Span, parse_span

TRAIN, VALID = 1, 2  # in `Table.fold_roles`; 0 is neither
MAX_FOLD_CELLS = 10**9  # rows × folds, at one byte each


def attach_user_inputs(dataset: Dataset) -> Dataset:
    """Add what the user's estimator and splitter need: the input's layout, and the folds."""
    table, spec = replace(dataset.table, input_labels=tuple(dataset.labels)), dataset.spec
    if spec.has_user_metric:
        table = replace(table, input_rows=dataset.source_rows)
    if cv := spec.effective_cv:
        is_indexed = isinstance(cv.folds, list) or hasattr(cv.folds, "test_fold")
        if is_indexed and "sampled" in dataset.source:
            raise SpecError(
                "Bad spec: cv indexes the input's rows, but they were sampled; raise data.sample, "
                "or use a splitter or columns.split"
            )
        if isinstance(cv.folds, int):
            folds: Iterable[Fold] = make_unseeded_folds(table, cv.folds)
        elif isinstance(cv.folds, list):
            folds = _map_index_pairs(dataset, cv.folds)
        else:
            folds = _run_splitter(dataset, cv.folds)
        if cv.gap:
            assert dataset.times
            folds = _apply_gap(folds, dataset.times, cv.gap)
        table = replace(table, fold_roles=_encode_folds(folds, table.row_count))
        if not get_user_folds(table):
            raise SpecError("Bad spec: cv leaves no fold with both training and validation rows")
    return replace(dataset, table=table)


def get_user_folds(table: Table) -> list[Fold]:
    """The folds of `cv` that have training and validation rows in `table`; empty without `cv`."""
    folds = (
        Fold(np.flatnonzero(roles == TRAIN), np.flatnonzero(roles == VALID))
        for roles in (() if table.fold_roles is None else table.fold_roles.T)
    )
    return [fold for fold in folds if len(fold.train) > 1 and len(fold.valid)]


def make_fitness_folds(table: Table, settings: HeldOut, seed: int) -> list[Fold]:
    count = settings.folds if isinstance(settings.folds, int) else FOLD_COUNT
    return get_user_folds(table) or make_folds(table, count, seed, settings.holdout)


def _encode_folds(folds: Iterable[Fold], row_count: int) -> Array:
    columns: list[Array] = []
    for train, valid in folds:
        columns.append(roles := np.zeros(row_count, np.int8))
        roles[train] = TRAIN
        if roles[valid].any():
            raise SpecError(f"Bad spec: fold {len(columns)} of cv validates on training rows")
        roles[valid] = VALID
        if len(columns) * row_count > MAX_FOLD_CELLS:
            raise SpecError(f"Bad spec: cv has too many folds for {row_count:,} rows")
    return np.array(columns, np.int8).reshape(-1, row_count).T


def _run_splitter(dataset: Dataset, splitter: Any) -> list[Fold]:
    """The splitter sees each used row once, in the input's order."""
    source_rows, rows = np.unique(dataset.source_rows, return_index=True)
    table = dataset.table.take_rows(rows)
    # An inferred group is not the user's, and scikit-learn warns of groups that it ignores.
    needs_groups = uses_groups(splitter)
    groups = table.group if needs_groups and dataset.spec.columns.group is not None else None
    indices = table.column_indices
    inputs = table.select_columns([indices[k] for k in dataset.labels if k in indices])
    # PredefinedSplit ignores its arguments, and indexes all rows of the input.
    if hasattr(splitter, "test_fold"):
        return _map_index_pairs(dataset, splitter.split())
    try:
        pairs = list(splitter.split(decode_features(inputs), decode_target(table), groups))
    except ValueError as error:
        hint = "; set columns.group" if needs_groups and groups is None else ""
        raise SpecError(f"Bad spec: cv cannot split the rows{hint}: {error}") from None
    return _map_index_pairs(dataset, ((source_rows[a], source_rows[b]) for a, b in pairs))


def _map_index_pairs(dataset: Dataset, pairs: Iterable[tuple[Array, Array]]) -> list[Fold]:
    """Convert indices or masks of the input's rows to those of the table, which may omit rows."""
    row_count = dataset.row_counts["read"]

    def map_indices(indices: Array) -> Array:
        mask = np.zeros(row_count, bool)
        try:
            mask[indices if len(indices) else []] = True
        except IndexError:
            raise SpecError(
                f"Bad spec: cv must hold indices or masks of the input's {row_count:,} rows"
            ) from None
        return np.flatnonzero(mask[dataset.source_rows])

    return [Fold(map_indices(train), map_indices(valid)) for train, valid in pairs]


def _apply_gap(folds: Iterable[Fold], times: EncodedColumn, gap: Span) -> list[Fold]:
    """Drop the training rows that are within `gap` of the validation period, on either side."""
    span: Any = parse_span(gap)
    if bool(span) != (times.kind in (ColumnKind.DATE, ColumnKind.DURATION)):
        raise SpecError(
            "Bad spec: cv.gap must be a span such as `7 days` if columns.time holds dates, and a "
            "number if it holds numbers"
        )

    def shift_time(time: float, sign: int) -> float:
        if not span:
            return time + sign * float(gap)
        return float((pd.Timestamp(time, unit="s") + sign * pd.DateOffset(**span)).timestamp())

    def trim_fold(train: Array, valid: Array) -> Fold:
        start, stop = float(times.values[valid].min()), float(times.values[valid].max())
        train_times = times.values[train]
        is_distant = (train_times < shift_time(start, -1)) | (train_times > shift_time(stop, 1))
        return Fold(train[is_distant], valid)

    return [trim_fold(*fold) for fold in folds if len(fold.valid)]

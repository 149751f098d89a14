"""All splitting of rows into folds: by a predefined split, by time, by group or by class."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fsengine.errors import DataError
from fsengine.kernels.arrays import Array, make_rng
from fsengine.kernels.hashing import mix_bits
from fsengine.preprocessing.canonical import compute_row_keys
from fsengine.preprocessing.table import Table

MIN_BATCH_COUNT = 15  # with fewer, a standard error from batch means is off by a quarter or more


class Fold(NamedTuple):
    train: Array
    valid: Array


def make_folds(table: Table, count: int, seed: int, holdout: float | None = None) -> list[Fold]:
    """Up to `count` folds, limited by the number of groups, periods and minority-class rows.
    With `holdout`, one fold that validates on that fraction."""
    if table.train_mask is not None:
        return [Fold(np.flatnonzero(table.train_mask), np.flatnonzero(~table.train_mask))]
    group = _get_held_out_groups(table)
    if table.time is not None:
        return _split_by_time(table.time, group, count, holdout)
    if group is None and table.sequence is not None:
        # An inferred order need not be temporal, so the rows on both sides of a block train.
        quantile = _count_preceding_rows(table.sequence) / table.row_count
        if holdout:
            return _split_by_masks([quantile >= 1 - holdout])
        return _split_by_masks(quantile * count // 1 == k for k in range(count))

    unit = np.arange(table.row_count) if group is None else _compute_dense_ranks(group)
    unit_count = int(unit.max()) + 1
    order = make_rng(seed, "folds").permutation(unit_count)
    count = min(count, unit_count)
    if table.class_count:
        # Stratify: sort the units by their rarest class before assigning them round-robin.
        rarity = np.argsort(np.argsort(-np.bincount(table.target), kind="stable"))
        stratum = np.zeros(unit_count, np.int16)
        np.maximum.at(stratum, unit, rarity[table.target].astype(np.int16))
        order = order[np.argsort(stratum[order], kind="stable")]
        count = min(count, max(2, int(np.count_nonzero(stratum))))
    unit_rank = np.empty(unit_count, np.intp)
    unit_rank[order] = np.arange(unit_count)
    rank = unit_rank[unit]
    if holdout:
        return _split_by_masks([np.ceil((rank + 1) * holdout) > np.ceil(rank * holdout)])
    return _split_by_masks(rank % count == k for k in range(count))


def make_unseeded_folds(table: Table, count: int, repeat_count: int = 1) -> list[Fold]:
    """The default method's folds, for each repetition in turn. Ordered rows get one repetition.

    Independent rows are stratified by the target and assigned by their content, so that adding or
    deleting a few rows moves only a few others.
    """
    if table.train_mask is not None or table.time is not None:
        return make_folds(table, count, 0)
    if (group := _get_held_out_groups(table)) is not None:
        if table.is_original is not None and (originals := keep_original_rows(table)).group is None:
            folds, ids = (
                make_unseeded_folds(originals, count, repeat_count),
                group[table.is_original],
            )
            return _split_by_masks(np.isin(group, ids[fold.valid]) for fold in folds)
        return [fold for seed in range(repeat_count) for fold in make_folds(table, count, seed)]
    if table.sequence is not None:
        # An inferred order may be spatial, where a few long blocks would force the model to
        # extrapolate to unseen regions. So use √n blocks of √n rows.
        fold_ids = _count_preceding_rows(table.sequence) // math.isqrt(table.row_count) % count
        return _split_by_masks(fold_ids == k for k in range(count))
    strata = table.target
    if not table.class_count:
        strata = _count_preceding_rows(table.target) * count // table.row_count
    strata = strata if table.event is None else 2 * strata + table.event
    sizes, keys, folds = np.bincount(strata), compute_row_keys(table), []
    for _ in range(repeat_count):
        keys = mix_bits(keys)
        ranks = np.argsort(np.lexsort((keys, strata))) - (sizes.cumsum() - sizes)[strata]
        # Each stratum starts at another fold, or the first fold would get every remainder.
        fold_ids = (ranks * count // sizes[strata] + strata) % count
        folds += _split_by_masks(fold_ids == k for k in range(count))
    return folds


def get_cluster_ids(table: Table) -> Array | None:
    """The clusters for a held-out score's standard error: the groups that folds hold out, or else
    batches of consecutive periods. None if the held-out rows are independent."""
    if (group := _get_held_out_groups(table)) is not None:
        return _compute_dense_ranks(group)
    if (periods := get_periods(table)) is None:
        return None
    ranks = _compute_dense_ranks(periods)
    if table.group is not None and ranks.max() < MIN_BATCH_COUNT:
        return _compute_dense_ranks(table.group)
    responses = table.get_response_matrix()[:, 0]
    return np.asarray(
        ranks // _choose_batch_size(np.bincount(ranks, responses) / np.bincount(ranks))
    )


def get_periods(table: Table) -> Array | None:
    """Each row's declared period, or else its inferred one."""
    return table.sequence if table.time is None else table.time


def keep_original_rows(table: Table) -> Table:
    """The table without copied or interpolated rows, and without the groups that only they made."""
    assert table.is_original is not None
    table = table.take_rows(np.flatnonzero(table.is_original))
    has_groups = table.group is not None and np.bincount(table.group).max() > 1
    return replace(table, group=table.group if has_groups else None, is_original=None)


def _get_held_out_groups(table: Table) -> Array | None:
    """None also where a key is a candidate, since a key can only be judged on known groups."""
    return None if table.key_labels else table.group


def _choose_batch_size(series: Array) -> int:
    """The size with the least mean squared error for the method of batch means, from the
    autocovariances up to the first that is not positive (Flegal and Jones, 2010)."""
    spectrum = np.abs(np.fft.rfft(series - series.mean(), 2 * len(series))) ** 2
    covariances = np.fft.irfft(spectrum)[: len(series)]
    lags = np.arange(1, np.argmax(covariances <= 0))
    variance = max(covariances[0] + 2 * covariances[lags].sum(), 1e-300)
    size = ((2 * lags @ covariances[lags] / variance) ** 2 * len(series)) ** (1 / 3)
    return max(1, int(min(size, len(series) / MIN_BATCH_COUNT)))


def _split_by_time(
    time: Array, group: Array | None, count: int, holdout: float | None
) -> list[Fold]:
    """Expanding windows. A group validates in the window where it starts, and only its rows from
    before a window train for that window."""
    starts = time
    if group is not None:
        group_starts = np.full(int(group.max()) + 1, time[-1])
        np.minimum.at(group_starts, group, time)
        starts = group_starts[group]
        if np.mean(starts > np.median(time)) < 0.05:
            return _split_panel(time, group, count, holdout)
    return _filter_folds(
        Fold(np.flatnonzero(time < low), np.flatnonzero((starts >= low) & (starts < high)))
        for low, high in _compute_time_windows(np.sort(starts), count, holdout)
    )


def _split_panel(time: Array, group: Array, count: int, holdout: float | None) -> list[Fold]:
    """For concurrent groups: validate on the later rows of groups unseen in training."""
    windows = _compute_time_windows(time, count, holdout)
    partition = _compute_dense_ranks(group) % max(2, min(len(windows), 3))
    folds = []
    for k, (low, high) in enumerate(windows):
        is_held_out = partition == k % (partition.max() + 1)
        train, valid = (time < low) & ~is_held_out, (time >= low) & (time < high) & is_held_out
        folds.append(Fold(np.flatnonzero(train), np.flatnonzero(valid)))
    return _filter_folds(folds)


def _compute_time_windows(
    time: Array, count: int, holdout: float | None
) -> list[tuple[float, float]]:
    quantiles = np.array([1 - holdout]) if holdout else np.arange(1, count + 1) / (count + 1)
    lows = np.unique(np.maximum(time[(quantiles * len(time)).astype(int)], time[0] + 1)).tolist()
    return list(zip(lows, [*lows[1:], np.inf], strict=True))


def _compute_dense_ranks(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def _count_preceding_rows(sequence: Array) -> Array:
    return np.searchsorted(np.sort(sequence), sequence)


def _split_by_masks(valid_masks: Iterable[Array]) -> list[Fold]:
    return _filter_folds(Fold(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in valid_masks)


def _filter_folds(folds: Iterable[Fold]) -> list[Fold]:
    folds = [fold for fold in folds if len(fold.train) > 1 and len(fold.valid)]
    if not folds:
        raise DataError("There are too few rows, groups or periods to hold any out")
    return folds

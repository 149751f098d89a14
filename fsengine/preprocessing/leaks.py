"""Detect target leakage."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fsengine.errors import DataError, format_errors
from fsengine.io.exclusions import LEAK_EXCLUSIONS, LeakReason
from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.preprocessing.counters import restore_counters
from fsengine.preprocessing.derived_leaks import (
    MAX_EXCEPTION_RATE,
    MIN_ENCODED_LEVELS,
    find_formula,
    is_target_encoding,
)
from fsengine.preprocessing.discretize import compute_explained_variance
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.sampling import sample_stratified
from fsengine.preprocessing.table import Table

MAX_EXPLAINED_VARIANCE = 0.97
MAX_ERROR_RATE = 0.005  # of the rows of a recoded target; every real export has some errors
MAX_MISSINGNESS_LOG_P = -20
MAX_DISCRETE_VALUES = 12
SAMPLE_SIZE = 2_000
# The searches for formulas and encodings read the columns that explain the most of the target.
MAX_SEARCHED_COLUMNS, MAX_ENCODING_CANDIDATES, MAX_FORMULAS = 500, 20, 5
FORMULA_SAMPLE_SIZE = 500
MAX_MEAN_DIFFERENCE = (
    0.25  # between an encoding and the target, in the target's standard deviations
)
# These restate the target. Any other leak may be a strong cause, so `leaks: auto` keeps it.
CERTAIN_LEAKS = {LeakReason.MISSINGNESS, LeakReason.RECODING, LeakReason.TARGET_ENCODING}


def handle_leaks(dataset: Dataset) -> Dataset:
    """Flag likely leaks, and exclude them or raise DataError according to `spec.leaks`."""
    dataset = restore_counters(dataset)
    table = dataset.table
    extended = table.append_numbers(dataset.leak_candidates)
    leaks: dict[Hashable, LeakReason] = {}
    warnings = list(dataset.warnings)
    for outcome in _iter_outcomes(extended):
        rows = _sample_rows(outcome)
        sample = outcome.take_rows(rows) if len(rows) < table.row_count else outcome
        r2 = compute_explained_variance(sample)
        reasons: dict[int, LeakReason] = {}
        for j in np.flatnonzero(r2 > min(0.2, 30 / sample.row_count)).tolist():
            if reason := _detect_leak(outcome, sample, j, r2[j]):
                reasons[j] = reason
        ranked = np.argsort(-r2[: table.column_count], kind="stable").tolist()
        numeric = [
            j for j in ranked if not table.categorical[j] and reasons.get(j) not in CERTAIN_LEAKS
        ][:MAX_SEARCHED_COLUMNS]
        encodings = _find_encodings(outcome, numeric)
        reasons = _find_formulas(outcome, [j for j in numeric if j not in encodings]) | reasons
        for j, reason in sorted((reasons | encodings).items()):
            if leaks.get(outcome.labels[j]) not in CERTAIN_LEAKS:
                leaks[outcome.labels[j]] = reason

    policy = dataset.spec.leaks
    if leaks and policy == "fail":
        raise DataError(format_errors("Likely leak", [f"{k!r}: {v}" for k, v in leaks.items()]))
    excluded = {
        label: LEAK_EXCLUSIONS[reason]
        for label, reason in leaks.items()
        if policy == "exclude" or (policy == "auto" and reason in CERTAIN_LEAKS)
        if label not in dataset.forced
    }
    for label, reason in leaks.items():
        advice = "Is it known before the target is?"
        if label in excluded:
            advice = "It was excluded; columns.force or leaks: warn keeps it."
        warnings.append(f"Likely leak: {label!r}: {reason}. {advice}")
    if excluded:
        table = table.select_columns([j for j, k in enumerate(table.labels) if k not in excluded])
    return replace(
        dataset,
        table=table,
        set_aside={**dataset.set_aside, **excluded},
        leaks=leaks,
        warnings=list(dict.fromkeys(warnings)),
        leak_candidates={},
    )


def _iter_outcomes(table: Table) -> Iterator[Table]:
    """Yield a single-target table for each target, and for the event indicator."""
    yield from table.split_by_target()
    if table.event is not None and table.event.any() and not table.event.all():
        yield replace(table, target=table.event.astype(np.intp), class_count=2)


def _sample_rows(table: Table) -> Array:
    if not table.class_count:
        return subsample_rows(np.arange(table.row_count), SAMPLE_SIZE, 0)
    quota = max(20, SAMPLE_SIZE // table.class_count)
    return sample_stratified(table.target, [quota] * table.class_count)[0]


def _get_numeric_target(table: Table) -> Array | None:
    """The target's values, unless it is binary or its classes are not numbers."""
    if not table.class_count:
        return table.target
    if table.class_count > 2 and pd.api.types.is_numeric_dtype(table.class_names):
        return np.asarray(table.class_names, float)[table.target]
    return None


def _find_formulas(table: Table, columns: list[int]) -> dict[int, LeakReason]:
    if (target := _get_numeric_target(table)) is None:
        return {}
    rows = subsample_rows(np.arange(table.row_count), FORMULA_SAMPLE_SIZE, 0)
    reasons: dict[int, LeakReason] = {}
    for _ in range(MAX_FORMULAS):
        columns = [j for j in columns if j not in reasons]
        if not (operands := find_formula(table.to_matrix(columns, rows), target[rows])):
            break
        reason = LeakReason.FORMULA if len(operands) > 1 else LeakReason.NEAR_COPY
        reasons |= {columns[k]: reason for k in operands}
    return reasons


def _find_encodings(table: Table, columns: list[int]) -> dict[int, LeakReason]:
    """Test the fractional columns that have the range and the mean of the target or of a class."""
    rows = subsample_rows(np.arange(table.row_count), SAMPLE_SIZE, 0)
    columns = [j for j in columns if table.values[j].dtype.kind == "f"]
    values = table.to_matrix(columns, rows)
    low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    means = np.nansum(values, axis=1) / np.isfinite(values).sum(axis=1).clip(1)
    is_fractional = (values > np.floor(values)).any(axis=1)
    keys = [
        column
        for column, is_categorical in zip(table.values, table.categorical, strict=True)
        if is_categorical or column.dtype.kind in "iu"
    ]
    reasons = {}
    for response in _iter_responses(table):
        margin = MAX_MEAN_DIFFERENCE * response.std()
        is_plausible = is_fractional & (np.abs(means - response.mean()) < margin)
        is_plausible &= (low > response.min() - margin) & (high < response.max() + margin)
        for k in np.flatnonzero(is_plausible)[:MAX_ENCODING_CANDIDATES]:
            has_repeats = MIN_ENCODED_LEVELS <= len(np.unique(values[k])) < len(rows)
            if has_repeats and is_target_encoding(table.values[columns[k]], response, keys, rows):
                reasons[columns[k]] = LeakReason.TARGET_ENCODING
    return reasons


def _iter_responses(table: Table) -> Iterator[Array]:
    """Yield what an encoder may have averaged: the target, or a frequent class's indicator."""
    if (target := _get_numeric_target(table)) is not None:
        yield target
    for code in range(min(table.class_count, MAX_DISCRETE_VALUES)):
        yield (table.target == code).astype(float)


def _detect_leak(table: Table, sample: Table, index: int, r2: float) -> LeakReason | None:
    values = sample.values[index].astype(float)
    observed = ~np.isnan(values)
    missingness = None if observed.all() else _detect_missingness_leak(table, sample, observed)
    if missingness == LeakReason.MISSINGNESS or r2 <= 0.5:
        return missingness
    if _is_target_recoding(values[observed], sample.target[observed], sample.class_count):
        return LeakReason.RECODING
    if r2 > MAX_EXPLAINED_VARIANCE or _is_separable(sample, index):
        return LeakReason.NEAR_PERFECT_FIT
    return LeakReason.NEAR_COPY if _is_near_copy(table, index) else missingness


def _get_outcomes(table: Table) -> Array:
    """A numeric target's outcome is whether it exceeds its minimum, as a paid claim does."""
    return table.target if table.class_count else (table.target > table.target.min()).astype(int)


def _detect_missingness_leak(table: Table, sample: Table, observed: Array) -> LeakReason | None:
    """Test whether the observed or the missing rows share one outcome, and are most of its rows.

    A value that exists only after a rare outcome, such as a cancellation date, is a certain leak.
    One that is missing only where nothing can happen, such as the debt ratio of a customer without
    a loan, is none, provided that the usual outcome also occurs in the observed rows.
    """
    outcomes = _get_outcomes(sample)
    totals, reason = np.bincount(outcomes), None
    for mask in (observed, ~observed):
        counts = np.bincount(outcomes[mask], minlength=len(totals))
        k = int(counts.argmax())
        is_pure = counts[k] >= (1 - MAX_ERROR_RATE) * mask.sum() and counts[k] > totals[k] / 2
        if not is_pure or counts[k] * math.log(totals[k] / len(outcomes)) >= MAX_MISSINGNESS_LOG_P:
            continue
        is_rare = np.mean(_get_outcomes(table) == k) <= 0.5  # `sample` oversamples rare classes
        if counts[k] >= (1 - MAX_ERROR_RATE) * totals[k] or (is_rare and mask is observed):
            return LeakReason.MISSINGNESS
        if is_rare or mask is observed:
            reason = LeakReason.PARTIAL_MISSINGNESS
    return reason


def _is_near_copy(table: Table, index: int) -> bool:
    """Whether the few values of a column give the class, up to MAX_EXCEPTION_RATE of each class."""
    codes, levels = pd.factorize(table.values[index], use_na_sentinel=False)
    class_count = table.class_count
    if not class_count or len(levels) > max(MAX_DISCRETE_VALUES, 2 * class_count):
        return False
    cells = np.bincount(codes * class_count + table.target, minlength=len(levels) * class_count)
    predicted = cells.reshape(-1, class_count).argmax(axis=1)[codes]
    error_rates = np.bincount(table.target, predicted != table.target) / np.bincount(
        table.target
    ).clip(1)
    # By the rule of three, a small table cannot show that the error rate is low.
    return bool(error_rates.mean() + 3 / table.row_count <= MAX_EXCEPTION_RATE)


def _is_target_recoding(values: Array, target: Array, class_count: int) -> bool:
    """Whether `values` and `target` map one to one, up to MAX_ERROR_RATE."""
    x, y = (np.unique(array, return_inverse=True)[1] for array in (values, target))
    low, high = sorted((x.max(), y.max()))
    if high > max(2 * class_count, min(MAX_DISCRETE_VALUES, len(values) / 3)):
        # Any two high-cardinality columns map one to one, so the mapping must also be monotonic.
        ascending, descending = y[np.lexsort((y, x))], y[np.lexsort((-y, x))]
        error_rate = min(np.mean(np.diff(ascending) < 0), np.mean(np.diff(descending) > 0))
        return bool(error_rate <= MAX_ERROR_RATE and low > max(0.9 * high, MAX_DISCRETE_VALUES))
    contingency = np.zeros((x.max() + 1, y.max() + 1))
    np.add.at(contingency, (x, y), 1)
    match_count = min(contingency.max(axis=0).sum(), contingency.max(axis=1).sum())
    return bool(y.max() and match_count >= (1 - MAX_ERROR_RATE) * len(values))


def _is_separable(table: Table, index: int) -> bool:
    """Whether a threshold separates two classes. Binning hides a threshold inside a bin."""
    if table.class_count != 2 or table.categorical[index] or np.isnan(table.values[index]).any():
        return False
    values = table.values[index].astype(float)
    (a_low, a_high), (b_low, b_high) = (
        np.quantile(values[table.target == k], [MAX_ERROR_RATE, 1 - MAX_ERROR_RATE]) for k in (0, 1)
    )
    return bool((a_high < b_low or b_high < a_low) and np.bincount(table.target).min() >= 5)

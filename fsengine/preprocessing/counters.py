"""Tell row counters from consecutive numbers that have a meaning, such as years."""

from dataclasses import replace

import numpy as np

from fsengine.io.exclusions import ExclusionReason
from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.preprocessing.discretize import compute_explained_variance
from fsengine.preprocessing.encode import has_identifier_name
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.table import ColumnKind, Table

SAMPLE_SIZE = 2_000
MIN_CHI_SQUARE = 30  # the adjusted R² times the row count, from which a counter predicts
# In a table sorted by its target, or by pieces, at most this fraction of the numeric target's steps
# go the other way, or this fraction of the expected changes of class remain.
MAX_UNSORTED_FRACTION = 0.1


def restore_counters(dataset: Dataset) -> Dataset:
    """Make a set-aside counter a candidate if it predicts the target or starts above 1, unless it
    is named like an id or the rows are sorted by the target. Warn of a row number that predicts."""
    table, warnings, restored = dataset.table, list(dataset.warnings), {}
    for label, values in dataset.leak_candidates.items():
        if dataset.set_aside[label] != ExclusionReason.ROW_COUNTER:
            continue
        counter = replace(table, labels=[label], values=[values], kinds=[ColumnKind.NUMBER])
        outcomes = counter.take_rows(np.argsort(values, kind="stable")).split_by_target()
        is_predictive, is_row_number = any(map(_is_predictive, outcomes)), values.min() <= 1
        is_excluded = has_identifier_name(label) or any(map(_is_sorted, outcomes))
        if not is_excluded and (is_predictive or not is_row_number):
            restored[label] = values
        if is_predictive and (is_excluded or is_row_number) and table.time is None:
            advice = "columns.ignore excludes it" if label in restored else "columns.force keeps it"
            warnings.append(
                f"The row counter {label!r} predicts the target: the rows are sorted by it or "
                f"drift. If their order is time, set columns.time; {advice}."
            )
    if restored:
        table = table.append_numbers(restored)
        keys = [(str(label), repr(label)) for label in table.labels]
        table = table.select_columns(sorted(range(len(keys)), key=keys.__getitem__))
    return replace(
        dataset,
        table=table,
        warnings=warnings,
        set_aside={k: v for k, v in dataset.set_aside.items() if k not in restored},
        identifiers={k: v for k, v in dataset.identifiers.items() if k not in restored},
        leak_candidates={
            k: v
            for k, v in dataset.leak_candidates.items()
            if dataset.set_aside[k] != ExclusionReason.ROW_COUNTER
        },
    )


def _is_predictive(table: Table) -> bool:
    rows = subsample_rows(np.arange(table.row_count), SAMPLE_SIZE, 0)
    r2 = compute_explained_variance(table.take_rows(rows))[0]
    return bool(r2 > min(0.5, MIN_CHI_SQUARE / len(rows)))


def _is_sorted(table: Table) -> bool:
    steps: Array = np.diff(table.target)
    if not table.class_count:
        rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
        return bool(min(rises, falls) <= MAX_UNSORTED_FRACTION * (rises + falls))
    change_rate = 1 - ((np.bincount(table.target) / table.row_count) ** 2).sum()
    max_changes = max(MAX_UNSORTED_FRACTION * change_rate * len(steps), 2 * table.class_count - 1)
    return bool(np.count_nonzero(steps) <= max_changes)

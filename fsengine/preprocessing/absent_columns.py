"""Columns that some of a source's files lack, whose missingness only identifies those files.

If the target drifts between the files, that missingness predicts it, although it will never vary
in new data. Random hot-deck imputation makes the column independent of the file. It also dilutes
the column's own effect, so it is omitted where there is an effect and no drift.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
lazy from scipy import stats

from fsengine.io.exclusions import ExclusionReason, LeakReason
from fsengine.io.limits import MIN_ROWS
from fsengine.kernels.arrays import Array, make_rng
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.leaks import handle_leaks

LEVEL_COUNT = 5  # per variable in a test of independence
EFFECT_ALPHA = 0.001  # strict, and DRIFT_ALPHA lenient, so that a doubtful column is imputed
DRIFT_ALPHA = 0.05


def handle_absences_and_leaks(dataset: Dataset) -> Dataset:
    """Like `handle_leaks`, but a column is judged only by the rows of the files that have it."""
    masks = {label: mask for label, mask in dataset.absent_rows.items() if mask.any()}
    if not masks:
        return handle_leaks(dataset)
    labels_by_mask: dict[bytes, list[Hashable]] = {}
    for label, mask in masks.items():
        labels_by_mask.setdefault(mask.tobytes(), []).append(label)
    leaks: dict[Hashable, LeakReason] = {}
    for labels in labels_by_mask.values():
        rows, table = np.flatnonzero(~masks[labels[0]]), dataset.table
        if len(rows) < MIN_ROWS or np.ptp(table.target[rows]) == 0:
            continue
        subset = table.select_columns([j for j, k in enumerate(table.labels) if k in labels])
        candidates = {k: v[rows] for k, v in dataset.leak_candidates.items() if k in labels}
        if subset.labels or candidates:
            subset = subset.take_rows(rows)
            checked = handle_leaks(replace(dataset, table=subset, leak_candidates=candidates))
            leaks |= checked.leaks
            dataset = replace(dataset, set_aside=checked.set_aside, warnings=checked.warnings)
    dataset = handle_leaks(_impute_absent_cells(dataset, masks))
    return replace(dataset, leaks=leaks | dataset.leaks)


def _impute_absent_cells(dataset: Dataset, masks: dict[Hashable, Array]) -> Dataset:
    table, set_aside, imputed = dataset.table, dict(dataset.set_aside), []
    outcomes = [target.target for target in table.split_by_target()]
    outcomes += [] if table.event is None else [table.event]
    values = list(table.values)
    for j, label in enumerate(table.labels):
        if (is_absent := masks.get(label)) is None or label in set_aside:
            continue
        present = values[j][~is_absent]
        if len(np.unique(present)) < 2 and label not in dataset.forced:
            set_aside[label] = ExclusionReason.CONSTANT
        elif len(present) and not (
            min(_test_independence(present, k[~is_absent]) for k in outcomes) < EFFECT_ALPHA
            and min(_test_independence(is_absent, k) for k in outcomes) > DRIFT_ALPHA
        ):
            rng = make_rng(dataset.spec.seed, f"absent {label}")
            values[j] = values[j].copy()
            values[j][is_absent] = rng.choice(present, np.count_nonzero(is_absent))
            imputed.append(label)
    warnings = list(dataset.warnings)
    if imputed:
        warnings.append(
            "So that a file's age is not taken for signal, the absent cells of these columns were "
            f"imputed at random, which understates their effects: {', '.join(map(repr, imputed))}. "
            "A data.window inside the newer files avoids that."
        )
    kept = [
        j for j, label in enumerate(table.labels) if label not in masks or label not in set_aside
    ]
    return replace(
        dataset,
        table=replace(table, values=values).select_columns(kept),
        set_aside=set_aside,
        warnings=warnings,
        leak_candidates={k: v for k, v in dataset.leak_candidates.items() if k not in masks},
    )


def _test_independence(first: Array, second: Array) -> float:
    """Return the p-value of a chi-squared test on quantile bins, with NaN as a level."""

    def compute_bins(values: Array) -> Array:
        ranks = stats.rankdata(values.astype(float), nan_policy="omit") / (len(values) + 1)
        return np.asarray(np.nan_to_num(np.floor(ranks * LEVEL_COUNT), nan=-1))

    counts = stats.contingency.crosstab(compute_bins(first), compute_bins(second)).count
    return float(stats.chi2_contingency(counts).pvalue)

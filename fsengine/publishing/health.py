"""Data health: shifts in the type, missing rate or distribution of the stored features.

A summary must allow a PSI against later data without holding a cell value. So its bins are a
category's levels or the intervals of a grid anchored at zero, never quantiles, and each is named by
a keyed hash. The key stays in the output directory. Rare bins, which include the extremes, are
pooled, so even the key's holder can only confirm a guess about a bin that many rows share.
"""

import hmac
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsengine.inspection.stability import measure_shift
from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.preprocessing.table import Table
from fsengine.result.selection import Selection

MAX_SUMMARY_ROWS = 50_000  # the sampling noise of a PSI is then under 0.005
MIN_BIN_ROWS = 10  # the usual minimum cell size in statistical disclosure control
MIN_BIN_FRACTION = 0.01  # limits a summary to 100 bins
HASH_BYTES = 6  # no collision is likely among the bins of MAX_SUMMARY_ROWS rows
MIN_BINS_PER_IQR = 2  # up to twice as many; a normal distribution then has about ten bins
MIN_MISSING_RATE_CHANGE = 0.05  # a smaller change affects too few rows to report
MIN_MISSING_RATE_Z_SCORE = 4.0  # one false alarm in 300 runs of 50 features

type Summary = dict[str, Any]  # an element of `Selection.summaries`


def summarize_columns(table: Table, labels: Sequence[Any], key: bytes) -> list[Summary]:
    """One summary for each of `labels`."""
    rows, summaries = _sample_rows(table), []
    for label in labels:
        values = table.values[table.column_indices[label]][rows].astype(float)
        is_category = table.categorical[table.column_indices[label]]
        exponent = None if is_category else _choose_grid_exponent(values)
        summary = _summarize_column(table, label, rows, exponent, key)
        summary["bins"] = dict(sorted(summary["bins"].items()))  # hides the order of the values
        summaries.append(summary)
    return summaries


def find_shifts(stored: Selection, table: Table, key: bytes) -> list[dict[str, Any]]:
    """The rows of `changes["health"]`: each feature of `stored` that has shifted in `table`."""
    rows, shifts = _sample_rows(table), []
    summaries = {summary["column"]: summary for summary in stored.summaries}
    for label, old_kind in zip(stored.features, stored.kinds, strict=False):  # format 1 has none
        if label not in table.column_indices:
            continue  # `changes["dropped"]` lists it
        shift: dict[str, Any] = {}
        if (kind := str(table.kinds[table.column_indices[label]])) != old_kind:
            shift["kind"] = [old_kind, kind]
        if old := summaries.get(label):
            new = _summarize_column(table, label, rows, old["grid"], key, old["bins"])
            if _has_missing_rate_changed(old, new):
                shift["missing_rate"] = [old["missing_rate"], new["missing_rate"]]
            is_comparable = kind == old_kind and new["key_id"] == old["key_id"]
            if is_comparable and (psi := measure_shift(_get_counts(old), _get_counts(new))):
                shift["psi"] = round(psi, 3)
        if shift:
            shifts.append({"column": label, **shift})
    return shifts


def _sample_rows(table: Table) -> Array:
    return subsample_rows(np.arange(table.row_count), MAX_SUMMARY_ROWS, 0)


def _choose_grid_exponent(values: Array) -> int:
    """The base-2 logarithm of the bin width. Distinct values have a spread even if most are 0."""
    distinct = np.unique(values[np.isfinite(values)])
    if len(distinct) < 2:
        return 0
    low, high = np.quantile(distinct / MIN_BINS_PER_IQR, [0.25, 0.75])
    return math.frexp(high - low)[1] - 1


def _summarize_column(
    table: Table,
    label: Any,
    rows: Array,
    exponent: int | None,
    key: bytes,
    bin_names: Sequence[str] | None = None,
) -> Summary:
    """Count the observed rows in `bin_names`, or by default in each frequent bin."""

    def hash_value(value: object) -> str:
        message = f"{label}\0{value}".encode(errors="backslashreplace")
        return hmac.digest(key, message, "sha256")[:HASH_BYTES].hex()

    index = table.column_indices[label]
    values = table.values[index][rows].astype(float)
    # The weights undo a stratified sample, whose proportions depend on the source's size.
    weights = np.ones(len(rows)) if table.weight is None else table.weight[rows]
    weights = weights / weights.mean()
    is_observed = ~np.isnan(values)
    values = values[is_observed]
    if not table.categorical[index]:
        with np.errstate(over="ignore"):
            values = np.floor(np.ldexp(values, -(exponent or 0))) + 0.0  # converts -0.0 to 0.0
    bins, bin_indices, row_counts = np.unique(values, return_inverse=True, return_counts=True)
    counts = np.bincount(bin_indices, weights[is_observed], len(bins))
    if table.categorical[index]:
        bins = np.asarray(table.level_names[label], object)[bins.astype(int)]
    counts_by_name = dict.fromkeys(bin_names or (), 0)
    min_row_count = max(MIN_BIN_ROWS, MIN_BIN_FRACTION * len(values))
    for value, count, row_count in zip(bins.tolist(), counts, row_counts, strict=True):
        name = hash_value(value)
        if name in counts_by_name or (bin_names is None and row_count >= min_row_count):
            counts_by_name[name] = round(count)
    return {
        "column": label,
        "rows": len(rows),
        "missing_rate": round(float(np.average(~is_observed, weights=weights)), 4),
        "key_id": hmac.digest(key, b"", "sha256")[:HASH_BYTES].hex(),
        "grid": exponent,
        "bins": counts_by_name,
        "other": max(0, round(counts.sum()) - sum(counts_by_name.values())),
    }


def _get_counts(summary: Summary) -> Array:
    return np.array([*summary["bins"].values(), summary["other"]])


def _has_missing_rate_changed(old: Summary, new: Summary) -> bool:
    """A pooled two-proportion z-test, and a minimum size of the change."""
    rates, row_counts = np.array([[each["missing_rate"], each["rows"]] for each in (old, new)]).T
    pooled = np.average(rates, weights=row_counts)
    error = math.sqrt(pooled * (1 - pooled) * (1 / row_counts).sum())
    return bool(np.ptp(rates) > max(MIN_MISSING_RATE_CHANGE, MIN_MISSING_RATE_Z_SCORE * error))

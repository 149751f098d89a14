"""Validate a frame against the spec and encode it as a Table. One DataError lists all errors."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from fsengine.errors import DataError, format_errors
from fsengine.io.exclusions import ExclusionReason, LeakReason
from fsengine.io.frames import get_index_columns
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.encode import EncodedColumn, encode_column, inspect_column
from fsengine.preprocessing.loading import load_validated
from fsengine.preprocessing.parsing import get_parsing_warnings, parse_text
from fsengine.preprocessing.roles import ResolvedColumns, resolve_columns
from fsengine.preprocessing.rows import select_rows
from fsengine.preprocessing.table import ColumnKind, Table
from fsengine.preprocessing.target import (
    InvalidColumnError,
    encode_nonnegative_target,
    encode_role,
    encode_target,
    normalize_classes,
)
from fsengine.preprocessing.winsorizing import set_target_limits
from fsengine.spec import Spec
lazy from fsengine.preprocessing.contract import apply_schema, find_violations

# For the set-aside and the ignored columns each. Tables have few ids, and each costs a full pass.
MAX_IDENTIFIERS = 20
# A target is fixed for each group if it changes within groups this often, relative to chance.
MAX_LABEL_NOISE = 0.05
_UNINFORMATIVE_REASONS = {ExclusionReason.CONSTANT, ExclusionReason.EMPTY, ExclusionReason.NESTED}
_IDENTIFIER_REASONS = {
    ExclusionReason.ROW_COUNTER,
    ExclusionReason.INTEGER_ID,
    ExclusionReason.TEXT_ID,
    ExclusionReason.UNPARSED_DIGITS,
}

type Columns = dict[Hashable, pd.Series]


@dataclass(repr=False, kw_only=True)
class Dataset:
    """The encoded table, with a record of every input row and column that it omits."""

    spec: Spec
    table: Table
    target: Any  # a label, or a list of labels
    labels: list[Hashable]  # all input columns except the targets, in input order
    forced: list[Hashable]
    together: list[list[Hashable]]
    # An ExclusionReason, or the sparse loader's sentence for a column that it screened out.
    set_aside: dict[Hashable, str]
    ignored: dict[Hashable, ExclusionReason]
    source_rows: Array  # each row's index in the input
    row_counts: dict[str, int]
    warnings: list[str]
    # Set-aside columns that can still leak: row counters, and the missingness of the others.
    leak_candidates: dict[Hashable, Array]
    identifiers: dict[Hashable, EncodedColumn]  # non-features that may reveal groups of rows
    source: dict[str, Any]  # metadata of the load and of any sampling
    started: datetime  # before the data was read
    # Masks of the rows whose file lacks the column, until `infer_dependence` reorders the rows.
    absent_rows: dict[Hashable, Array] = field(default_factory=dict)
    times: EncodedColumn | None = None  # `columns.time` in sorted order, for `cv.gap`
    leaks: dict[Hashable, LeakReason] = field(default_factory=dict)
    dependence: dict[str, Any] = field(default_factory=lambda: {"notes": []})  # inferred, of rows


def ingest(data: Any, spec: Spec, options: dict[str, Any] | None = None) -> Dataset:
    started = datetime.now(UTC)
    loaded = load_validated(data, spec, options)
    if loaded.frame.empty:
        dimension = "columns" if len(loaded.frame) else "rows"
        raise DataError(f"The table is empty: it has no {dimension}")
    loaded_row_count, valid_rows = len(loaded.frame), None
    if not isinstance(spec.expect, dict):
        loaded, valid_rows = apply_schema(loaded, spec.expect)
    counts = {"read": len(loaded.frame)}
    if valid_rows is not None:
        counts["invalid"] = loaded_row_count - len(valid_rows)

    errors: list[str] = []
    columns, resolved, warnings = _parse_columns(loaded.frame, spec, errors)
    targets, roles = resolved.targets, resolved.roles
    rows, case_weight = select_rows(columns, targets, roles, counts, errors, spec.seed)
    table, set_aside, leak_candidates = _build_table(
        columns, rows, resolved, spec.effective_task, errors
    )
    warnings += loaded.warnings
    warnings += get_parsing_warnings(table, set_aside, resolved.declared_text | {*resolved.group})
    ignored = resolved.ignored
    keys = tuple(label for label in resolved.group if label in table.column_indices)
    if keys and set(keys).isdisjoint(resolved.forced) and is_target_fixed(table):
        ignored = ignored | dict.fromkeys(keys, ExclusionReason.GROUP)
        table = table.select_columns([j for j, k in enumerate(table.labels) if k not in keys])
    else:
        table = replace(table, key_labels=keys)
    counts.setdefault("used", table.row_count)

    rows = np.arange(table.row_count) if rows is None else rows
    for sampling_weight in (case_weight, None if loaded.weight is None else loaded.weight[rows]):
        if sampling_weight is not None:
            weight = sampling_weight * (1 if table.weight is None else table.weight)
            table = replace(table, weight=weight / weight.mean())

    if counts.get("cases", 0) > table.row_count:
        warnings.append(
            f"The table counts {counts['cases']:,} cases; a sample of {table.row_count:,} was used."
        )
    identifiers, source_rows = {}, rows if valid_rows is None else valid_rows[rows]
    if spec.dependence == "auto":
        identifiers = _encode_identifiers(columns, rows, resolved, set_aside)
    return Dataset(
        spec=spec,
        table=set_target_limits(replace(table, screened_out_count=loaded.screened_out_count)),
        target=targets if len(targets) > 1 else targets[0],
        labels=[*(label for label in columns if label not in targets), *loaded.excluded_columns],
        forced=resolved.forced,
        together=resolved.together,
        set_aside={**set_aside, **loaded.excluded_columns},
        ignored=ignored,
        source_rows=source_rows,
        absent_rows={label: mask[source_rows] for label, mask in loaded.absent_rows.items()},
        row_counts=counts | {"read": loaded.rows_read},
        warnings=warnings,
        leak_candidates=leak_candidates,
        identifiers=identifiers,
        source=loaded.metadata,
        started=started,
        times=encode_column(columns[roles["time"]].iloc[rows]) if "time" in roles else None,
    )


def is_target_fixed(table: Table) -> bool:
    """Whether each group has one value of the target, like a subject's diagnosis."""
    assert table.group is not None
    target = table.target[np.argsort(table.group, kind="stable")]
    is_same_group = np.diff(np.sort(table.group)) == 0
    fractions = np.unique_counts(target).counts / len(target)
    null_count = (1 - fractions @ fractions) * is_same_group.sum()
    return bool(np.count_nonzero(np.diff(target)[is_same_group]) <= MAX_LABEL_NOISE * null_count)


def _parse_columns(
    frame: pd.DataFrame, spec: Spec, errors: list[str]
) -> tuple[Columns, ResolvedColumns, list[str]]:
    """Return the parsed columns and index levels, their purposes, and warnings.

    Append unknown names and contract violations to `errors`; raise if a target or role is unknown.
    """
    numbered = frame.set_axis(range(frame.shape[1]), axis=1)  # string labels are slow to look up
    columns = dict(zip(frame.columns.tolist(), (each for _, each in numbered.items()), strict=True))
    columns |= (index := get_index_columns(frame))
    resolved = resolve_columns(spec, columns, index, errors)

    skipped = resolved.declared_text | {
        label
        for label, reason in resolved.ignored.items()
        if reason in (ExclusionReason.IGNORED, ExclusionReason.INDEX)
    }
    parsed, warnings = parse_text({k: v for k, v in columns.items() if k not in skipped}, spec)
    columns |= parsed
    if isinstance(spec.expect, dict) and spec.expect:
        parsed_frame = pd.DataFrame(columns, copy=False) if parsed or index else frame
        errors += map(str, find_violations(parsed_frame, spec.expect))
    if None in (*resolved.targets, *resolved.group, *resolved.roles.values()):
        raise DataError(format_errors("Bad data", errors))
    for label in resolved.targets:
        columns[label], class_warnings = normalize_classes(label, columns[label])
        warnings += class_warnings
    return columns, resolved, warnings


def _build_table(
    columns: Columns,
    rows: Array | None,
    resolved: ResolvedColumns,
    task: str | None,
    errors: list[str],
) -> tuple[Table, dict[Hashable, ExclusionReason], dict[Hashable, Array]]:
    """Return the table of `rows`, the set-aside columns, and the leak candidates among those."""

    def get_column(label: Hashable) -> pd.Series:
        return columns[label] if rows is None else columns[label].iloc[rows]

    roles, targets = resolved.roles, []
    role_arrays: dict[str, Any] = {}
    for role, label in [*(("target", label) for label in resolved.targets), *roles.items()]:
        try:
            if role == "target" and roles.keys() & {"exposure", "event"}:
                targets.append(encode_nonnegative_target(get_column(label)))
            elif role == "target":
                implied_task = "classification" if label in resolved.declared_text else None
                targets.append(encode_target(get_column(label), task or implied_task))
            elif role == "group":
                role_arrays[role] = encode_role(
                    role, _combine_keys([*map(get_column, resolved.group)])
                )
            elif role != "frequency":
                array = encode_role(role, get_column(label).rename(label))
                role_arrays["train_mask" if role == "split" else role] = array
        except InvalidColumnError as error:
            is_composite = role == "group" and len(resolved.group) > 1
            errors.append(f"the {role} {resolved.group if is_composite else label!r} {error}")
    candidates = [k for k in columns if k not in resolved.targets and k not in resolved.ignored]
    if not candidates:
        errors.append("there is no column to choose from, besides the target")
    if errors:
        raise DataError(format_errors("Bad data", errors))
    train_mask = role_arrays.get("train_mask")
    if train_mask is not None and any(np.ptp(each.target[train_mask]) == 0 for each in targets):
        raise DataError("Bad data: the target is constant on the training side of columns.split")
    if "weight" in role_arrays:
        role_arrays["weight"] /= role_arrays["weight"].mean()

    features: dict[Hashable, EncodedColumn] = {}
    set_aside, leak_candidates, forced = {}, {}, set(resolved.forced)
    for label in sorted(candidates, key=lambda label: (str(label), repr(label))):
        is_text = label in resolved.declared_text or label in resolved.group
        column, reason = inspect_column(label, encode_column(get_column(label), is_text))
        if reason is None and "frequency" in roles:  # an id is unique only before the expansion
            _, unexpanded_reason = inspect_column(label, encode_column(columns[label], is_text))
            reason = unexpanded_reason if unexpanded_reason in _IDENTIFIER_REASONS else None
        if reason is None or label in forced:
            is_nested = column.kind == ColumnKind.NESTED
            features[label] = column._replace(kind=ColumnKind.NUMBER) if is_nested else column
            continue
        set_aside[label] = reason
        if reason == ExclusionReason.ROW_COUNTER:
            leak_candidates[label] = column.values
        elif reason != ExclusionReason.EMPTY and (is_missing := np.isnan(column.values)).any():
            leak_candidates[label] = np.where(is_missing, np.nan, 0)
    table = Table(
        labels=list(features),
        values=[column.values for column in features.values()],
        kinds=[column.kind for column in features.values()],
        level_names={
            k: column.levels for k, column in features.items() if column.levels is not None
        },
        extra_targets=tuple(targets[1:]),
        role_labels=roles,
        **targets[0]._asdict(),
        **role_arrays,
    )
    return table, set_aside, leak_candidates


def _combine_keys(columns: list[pd.Series]) -> pd.Series:
    """One id for each combination of values; missing where any of `columns` is."""
    if len(columns) == 1:
        return columns[0]
    codes = pd.DataFrame(dict(enumerate(encode_column(each, True).values for each in columns)))
    return codes.groupby(list(codes)).ngroup()


def _encode_identifiers(
    columns: Columns,
    rows: Array,
    resolved: ResolvedColumns,
    set_aside: dict[Hashable, ExclusionReason],
) -> dict[Hashable, EncodedColumn]:
    excluded = [k for k, reason in set_aside.items() if reason not in _UNINFORMATIVE_REASONS]
    role_labels = {*resolved.roles.values(), *resolved.group}
    ignored = [k for k in resolved.ignored if k not in role_labels and columns[k].notna().any()]
    encoded = {
        label: encode_column(columns[label].iloc[rows], label in resolved.declared_text)
        for label in (*excluded[:MAX_IDENTIFIERS], *ignored[:MAX_IDENTIFIERS])
    }
    return {label: column for label, column in encoded.items() if column.kind != ColumnKind.NESTED}

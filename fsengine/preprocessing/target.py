"""Encode the target and the role columns as arrays."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from fsengine.errors import format_message
from fsengine.io.column_names import normalize_name
from fsengine.io.limits import MAX_CLASSES
from fsengine.io.missing_values import MISSING_MARKERS
from fsengine.io.task_inference import infer_task
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.encode import encode_column, is_mostly_numeric
from fsengine.preprocessing.table import FALSE_STRINGS, TRUE_STRINGS, ColumnKind, Target

_CODE_PATTERN = re.compile(r"[A-Z]*\d[\dA-Z.]*")  # such as the diagnosis codes 250.1 and V57
_TRAIN_PATTERN = re.compile(r"train|learn|^(fit|dev|development|build|modell?ing|estimation|in)$")
_TEST_PATTERN = re.compile(r"^(test|val|eval|hold|held|out|oo[st]$|not?$|non|untrain)")
MAX_SENTINELS = 3  # at each end of the range, such as -997, -998 and -999
MIN_SENTINEL_ROWS = 3  # fewer are plain outliers, unless they are written with nines
# A sentinel is this many times as far from the median as any measurement on its side. Among a few
# distinct values, which may be class codes, it takes the larger ratio.
SENTINEL_DISTANCE_RATIOS, MIN_MEASURED_VALUES = (3, 20), 12


class InvalidColumnError(Exception):
    """The message follows the column's name in the list of the table's errors."""


def normalize_classes(label: Hashable, column: pd.Series) -> tuple[pd.Series, list[str]]:
    """Mask the missing-value tokens of a text target and merge the spellings of each class.

    Return the column, and a warning for each change or for the sentinels of a numeric target.
    """
    values, kind, names = encode_column(column)
    if kind == ColumnKind.NUMBER and (row_count := _count_sentinel_rows(values)):
        return column, [
            f"In {row_count:,} rows, the target {label!r} has an extreme value that is isolated "
            "from all others. If it is a code for a missing value, list it in data.missing."
        ]
    if kind != ColumnKind.CATEGORY:
        return column, []
    warnings: list[str] = []
    tokens = [name for name in names if str(name).strip().lower() in MISSING_MARKERS]
    if tokens and len(names) - len(tokens) >= 2:
        is_missing = column.isin(tokens)
        column, names = column.mask(is_missing), names.drop(tokens)
        quoted = " or ".join(map(repr, tokens))
        warnings.append(
            format_message(
                t"The target {label!r} reads {quoted:private} in {is_missing.sum():,} "
                t"rows, which were left out as missing. If that is a class, rename it."
            )
        )
    if spellings := _get_canonical_spellings(names):
        column = column.astype(object).map(spellings)
        merged = [f"{old!r} as {new!r}" for old, new in spellings.items() if old != new]
        suffix = f", and {len(merged) - 5} more" if len(merged) > 5 else ""
        warnings.append(
            format_message(
                t"Spellings of a class of the target {label!r} were merged: "
                t"{', '.join(merged[:5]):private}{suffix}."
            )
        )
    return column, warnings


def _count_sentinel_rows(values: Array) -> int:
    """Count the rows whose value looks like a missing-value code, such as -999. Zero never does."""
    distinct, counts = np.unique(values[np.isfinite(values)].astype(float), return_counts=True)
    if len(distinct) < 3:
        return 0
    is_sentinel = np.zeros(len(distinct), bool)
    ratio = SENTINEL_DISTANCE_RATIOS[len(distinct) <= MIN_MEASURED_VALUES]
    for end in (slice(None), slice(None, None, -1)):
        for k in range(1, min(MAX_SENTINELS, len(distinct) - 2) + 1):
            extremes, others = distinct[end][:k], distinct[end][k:]
            median = np.median(others)
            is_repeated = counts[end][:k].min() >= MIN_SENTINEL_ROWS
            is_code = is_repeated or all(re.fullmatch(r"-?99+", f"{v:.15g}") for v in extremes)
            is_isolated = abs(extremes[-1] - median) > ratio * abs(others[0] - median)
            is_sentinel[end][:k] |= is_code and is_isolated and extremes.all()
    # The only negative value of a nonnegative quantity need not be far from the others.
    if len(distinct) > MIN_MEASURED_VALUES and distinct[0] < 0 <= distinct[1]:
        is_detached = distinct[1] - distinct[0] > ratio * (distinct[2] - distinct[1])
        is_sentinel[0] |= counts[0] >= MIN_SENTINEL_ROWS and (
            is_detached or counts[0] > counts[1:3].sum()
        )
    return int(counts[is_sentinel].sum())


def _get_canonical_spellings(names: Any) -> dict[Any, Any] | None:
    """Map "yes" and "yes." to the more frequent "Yes". Return None if there is nothing to merge."""
    first_names: dict[Any, Any] = {}
    spellings = {}
    for name in names:
        key = normalize_name(name).rstrip(".") if len(str(name)) > 1 else name
        spellings[name] = first_names.setdefault(key, name)
    # If only letter case distinguishes the classes, as in AA, Aa and aa, it is significant.
    return spellings if 1 < len(first_names) < len(spellings) else None


def encode_target(column: pd.Series, task: str | None) -> Target:
    """`column` must have no missing values. If `task` is None, it is inferred."""
    values, kind, names = encode_column(column)
    is_categorical = kind == ColumnKind.CATEGORY
    if kind == ColumnKind.NESTED:
        raise InvalidColumnError("holds nested values")
    if is_categorical and task is None and _are_measurements(names):
        raise InvalidColumnError(
            "holds numbers mixed with other text; replace that text, list it in data.missing, or "
            "set task: classification"
        )
    if infinite_count := np.count_nonzero(np.isinf(values)):
        raise InvalidColumnError(f"is infinite in {infinite_count:,} rows")
    if values.min() == values.max():
        raise InvalidColumnError("is constant, so no column can predict it")
    if task == "regression" and is_categorical:
        raise InvalidColumnError("holds text, where the task needs numbers")
    if (task or infer_task(values, is_categorical)) == "regression":
        return Target(values.astype(float), 0)

    # Codes are ordered by frequency, so yes/no, booleans and 0/1 all encode to the same target.
    values, _, names = encode_column(column, as_category=True)
    codes = values.astype(np.intp)
    if len(names) > MAX_CLASSES:
        raise InvalidColumnError(f"has {len(names):,} classes, over the limit of {MAX_CLASSES:,}")
    if np.bincount(codes)[1] < 2:
        raise InvalidColumnError("needs two classes of at least 2 rows each")
    return Target(codes, len(names), names)


def _are_measurements(names: Any) -> bool:
    """Whether `names` are numbers mixed with text such as "<0.1" or "too low", and not codes."""
    return is_mostly_numeric(names) and not all(_CODE_PATTERN.fullmatch(str(k)) for k in names)


def encode_nonnegative_target(column: pd.Series) -> Target:
    """Encode a count, an amount or a time: the target of `columns.exposure` or `columns.event`."""
    if encode_column(column).kind == ColumnKind.DATE:
        raise InvalidColumnError("holds dates; give the elapsed time, as a number or a duration")
    encoded = encode_target(column, "regression")
    if negative_count := np.count_nonzero(encoded.target < 0):
        raise InvalidColumnError(
            f"is below zero in {negative_count:,} rows; a count, amount or time cannot be negative"
        )
    return encoded


def encode_role(role: str, column: pd.Series) -> Array:
    if missing_count := int(column.isna().sum()):
        raise InvalidColumnError(f"has missing values in {missing_count:,} rows")
    if role == "event":
        return _encode_events(column)
    if role == "split":
        return _get_train_mask(column)
    values, kind, _ = encode_column(column, as_category=role == "group")
    if role in ("weight", "exposure", "frequency"):
        is_numeric = kind == ColumnKind.NUMBER or (role, kind) == ("exposure", ColumnKind.DURATION)
        if not is_numeric or not np.isfinite(values).all() or values.min() < 0:
            raise InvalidColumnError("must hold finite numbers, none below zero")
        if role == "frequency" and (values % 1).any():
            raise InvalidColumnError("must hold whole numbers; other weights go in columns.weight")
        return values.astype(float)
    if role == "time" and kind in (ColumnKind.CATEGORY, ColumnKind.NESTED):
        raise InvalidColumnError("must hold dates or numbers")
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) < 3:
        raise InvalidColumnError(f"must have at least 3 values, and has {len(distinct)}")
    return codes


def _parse_flag(value: Any) -> bool | None:
    """Return None if `value` spells neither true nor false."""
    text = str(value).strip().lower().removesuffix(".0")
    return text in TRUE_STRINGS if text in (*TRUE_STRINGS, *FALSE_STRINGS) else None


def _encode_events(column: pd.Series) -> Array:
    if encode_column(column).kind == ColumnKind.NESTED or None in map(_parse_flag, column.unique()):
        raise InvalidColumnError(
            "must be true, yes or 1 where the event was observed, and false, no or 0 where the "
            "time is censored"
        )
    is_observed = np.asarray(column.isin(list(filter(_parse_flag, column.unique()))))
    if is_observed.sum() < 2:
        raise InvalidColumnError("must be true in at least 2 rows")
    return is_observed


def _get_train_mask(column: pd.Series) -> Array:
    """The lower value marks the training rows, unless the values or the name indicate the other."""
    values = column.unique().tolist()
    if len(values) != 2:
        raise InvalidColumnError(f"must have two values, and has {len(values):,}")
    values.sort(key=str if any(isinstance(value, str) for value in values) else None)
    name = str(column.name).lower()
    is_train_flag = "train" in name and not re.search("test|val|not", name)  # such as `is_train`
    if is_train_flag and set(map(_parse_flag, values)) == {True, False}:
        return np.asarray(column == next(filter(_parse_flag, values)))
    return np.asarray(column == max(values, key=_score_split_value))


def _score_split_value(value: Any) -> int:
    """Return 1 if `value` names a training set, -1 if it names a test set, and otherwise 0."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(value)).lower())
    if any(map(_TEST_PATTERN.search, words)):
        return -1
    return int(any(map(_TRAIN_PATTERN.search, words)))

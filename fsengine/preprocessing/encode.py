"""Encode a column as numbers, and decide whether it can be a feature."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fsengine.errors import DataError
from fsengine.io.exclusions import ExclusionReason
from fsengine.io.limits import MAX_CATEGORIES
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.discretize import count_frequent_levels
from fsengine.preprocessing.table import ColumnKind

MIN_KEY_DIGITS = 10  # digit strings of one length, at least this, are account or card numbers
MAX_COMPARED_LEVELS = 10_000  # with more levels, each is too rare for its spelling to matter
NUMERIC_DTYPES = {"integer", "floating", "mixed-integer-float", "decimal"}  # of `infer_dtype`
_ID_NAME = re.compile(r"(^|[\W_])(id|ID|Id|key|uuid)$|([a-z]|^[A-Z])(ID|Id)$")
# The names under which tools export row numbers. A shuffle or a split leaves those in any order.
_ROW_NUMBER_NAME = re.compile(
    r"(?i)unnamed: \d+|_*(index(_level)?|level|row|idx)([ _.]?(\d+|n[or]|num(ber)?|names?))?_*"
)
# Matches a key in which each run of digits is replaced by 0, such as "ORD-0-0" or "Customer 0".
_KEY_TEMPLATE = re.compile(r"(?!.*0[.,:]0)([^\W\d]|#)\S*|[^\W\d]{4,}[ #]+0")


class EncodedColumn(NamedTuple):
    values: Array  # NaN where missing
    kind: ColumnKind
    levels: Any = None  # the name of each category, or of each rank of an ordered categorical


def encode_column(column: pd.Series, as_category: bool = False) -> EncodedColumn:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and not as_category:
        ranks = column.cat.codes.where(column.notna()).to_numpy(np.float32)
        return EncodedColumn(ranks, ColumnKind.NUMBER, dtype.categories)
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_nested(dtype.pyarrow_dtype):
        return _encode_nested(column)
    if as_category:
        return _encode_categories(column)
    inferred = pd.api.types.infer_dtype(column) if dtype.kind == "O" else dtype.kind
    if inferred in ("i", "u", "f", "b") and isinstance(dtype, np.dtype):
        return EncodedColumn(column.to_numpy(), ColumnKind.NUMBER)
    if inferred in ("i", "u", "f", "b", "boolean") or inferred in NUMERIC_DTYPES:
        return EncodedColumn(column.to_numpy(np.float64, na_value=np.nan), ColumnKind.NUMBER)
    if inferred in ("M", "date", "datetime", "datetime64", "period"):
        timestamps = column.dt.to_timestamp() if inferred == "period" else column
        since_epoch = pd.to_datetime(timestamps, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
        return EncodedColumn(_to_seconds(since_epoch), ColumnKind.DATE)
    if inferred in ("m", "timedelta", "timedelta64", "time"):
        durations = column.map(str, na_action="ignore") if inferred == "time" else column
        return EncodedColumn(_to_seconds(pd.to_timedelta(durations)), ColumnKind.DURATION)
    return _encode_categories(column)


def _to_seconds(durations: pd.Series) -> Array:
    return np.asarray(durations.dt.total_seconds().to_numpy(np.float64, na_value=np.nan))


def _encode_nested(column: pd.Series) -> EncodedColumn:
    return EncodedColumn(np.where(column.isna(), np.nan, 0), ColumnKind.NESTED)


def _encode_categories(column: pd.Series) -> EncodedColumn:
    """Order the codes by frequency, then by name, so that the row order does not affect them."""
    try:
        codes, levels = pd.factorize(column)
    except TypeError, NotImplementedError:  # lists, dicts and arrays are unhashable
        return _encode_nested(column)
    if (normalized := _normalize_unicode(levels)) is not None:
        merged_codes, levels = pd.factorize(normalized)
        codes = np.append(merged_codes, -1)[codes]
    counts, by_name = (
        np.bincount(codes[codes >= 0], minlength=len(levels)),
        levels.astype(str).argsort(),
    )
    order = by_name[np.argsort(-counts[by_name], kind="stable")]
    ranks = np.append(np.argsort(order), np.nan).astype(np.float32)  # code -1 selects the NaN
    return EncodedColumn(ranks[codes], ColumnKind.CATEGORY, levels[order])


def _normalize_unicode(levels: Any) -> Any:
    """Return `levels` in NFC, or None if there is nothing to change. macOS writes é in NFD."""
    if levels.dtype.kind != "O" or len(levels) > MAX_COMPARED_LEVELS:
        return None
    names = levels.tolist()
    if all(not isinstance(name, str) or unicodedata.is_normalized("NFC", name) for name in names):
        return None
    normalized = [unicodedata.normalize("NFC", k) if isinstance(k, str) else k for k in names]
    return pd.Index(normalized, dtype=object)


def inspect_column(
    label: Hashable, column: EncodedColumn
) -> tuple[EncodedColumn, ExclusionReason | None]:
    """Return the column with infinities clipped, and the reason to set it aside, if any."""
    values = column.values
    if column.kind == ColumnKind.NESTED:
        return column, ExclusionReason.NESTED
    low, high = values.min(), values.max()
    has_missing = low != low  # min() propagates NaN
    if has_missing:
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if low != low:
        return column, ExclusionReason.EMPTY
    if low == high and not has_missing:
        return column, ExclusionReason.CONSTANT
    if column.kind == ColumnKind.CATEGORY:
        reason = _check_cardinality(label, column)
        is_unparsed = reason and is_measurement_text(label, column.levels)
        return column, ExclusionReason.UNPARSED_DIGITS if is_unparsed else reason
    if low == -np.inf or high == np.inf:
        finite = values[np.isfinite(values)].astype(float)
        low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
        margin = (high - low) / 10 or 1.0  # preserves the order, and keeps sums finite
        clipped = np.clip(values.astype(float), low - margin, high + margin)
        return column._replace(values=clipped), None
    span = float(high) - float(low)
    if column.kind == ColumnKind.NUMBER and not has_missing and span >= len(values) - 1 >= 19:
        return column, _detect_identifier(label, values, span)
    return column, None


def _detect_identifier(label: Hashable, values: Array, span: float) -> ExclusionReason | None:
    if (values[:20] % 1).any() or (values % 1).any():  # the prefix rejects most floats cheaply
        return None
    steps = np.diff(values.astype(float))
    if (steps > 0).all() and np.median(steps) == steps.min() == 1:  # allows for filtered rows
        return ExclusionReason.ROW_COUNTER
    # In unsorted rows, only the label distinguishes an id from a ranking.
    if has_identifier_name(label) and len(np.unique(values)) == len(values):
        is_counter = _ROW_NUMBER_NAME.fullmatch(str(label)) or span == len(values) - 1
        return ExclusionReason.ROW_COUNTER if is_counter else ExclusionReason.INTEGER_ID
    return None


def has_identifier_name(label: Hashable) -> bool:
    return bool(_ROW_NUMBER_NAME.fullmatch(str(label)) or _ID_NAME.search(str(label)))


def is_mostly_numeric(levels: Any) -> bool:
    """Whether there are over 10 `levels`, of which most but not all parse as numbers."""
    if len(levels) <= 10:
        return False
    cells = pd.Series([str(level).replace(",", ".") for level in levels[:500]], dtype=object)
    return bool(0.5 < pd.to_numeric(cells, errors="coerce").notna().mean() < 1)


def is_measurement_text(label: Hashable, levels: Any) -> bool:
    """Whether most `levels` fit a few templates with digits, like amounts or times but not keys."""
    if _ID_NAME.search(str(label)):
        return False
    cells = [str(level) for level in levels[:200]]
    if "".join(cells).isdigit() and min(map(len, cells)) == max(map(len, cells)) >= MIN_KEY_DIGITS:
        return False
    templates = Counter(re.sub(r"\d+", "0", cell) for cell in cells)
    measurement_count = sum(
        count
        for template, count in templates.most_common(20)
        if count > 1 and "0" in template and not _KEY_TEMPLATE.fullmatch(template)
        # The limit on words rejects sentences that mention a number.
        if len(re.findall(r"[^\W\d]+", template)) <= template.count("0") + 2
    )
    return measurement_count > templates.total() / 2


def _check_cardinality(label: Hashable, column: EncodedColumn) -> ExclusionReason | None:
    observed_count = np.count_nonzero(~np.isnan(column.values))
    level_count = len(column.levels)
    if level_count > max(8, 0.5 * observed_count):
        if np.mean([len(str(level).split()) for level in column.levels[:100]]) >= 4:
            return ExclusionReason.FREE_TEXT
        if level_count > 0.9 * observed_count:
            return ExclusionReason.TEXT_ID
    if level_count > MAX_CATEGORIES:
        raise DataError(
            f"Column {label!r} has {level_count:,} categories, over the limit of "
            f"{MAX_CATEGORIES:,}; list it in columns.ignore"
        )
    # Target statistics can learn from two rows per level.
    if 2 * level_count > observed_count == len(column.values) and not count_frequent_levels(
        column.values
    ):
        return ExclusionReason.RARE_CATEGORIES
    return None

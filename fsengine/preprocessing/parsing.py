"""Parse the numbers, dates and missing values that a frame stores as text."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fsengine.io.column_names import ColumnResolver, normalize_name
from fsengine.io.exclusions import ExclusionReason
from fsengine.io.formats.cells import CellParser, trim_cells
from fsengine.io.formats.tokens import MAX_LOW_CARDINALITY
from fsengine.io.frames import cast_to_string, convert_to_series
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.encode import (
    MAX_COMPARED_LEVELS,
    is_measurement_text,
    is_mostly_numeric,
)
from fsengine.preprocessing.table import Table
from fsengine.spec import Spec

MAX_TYPO_RATIO = 0.2  # of a spelling's count to that of the most frequent equivalent spelling
_LABEL_ROLES = ("group", "split", "event")  # the roles whose values are not quantities


def parse_frame(frame: pd.DataFrame, spec: Spec) -> dict[Hashable, pd.Series]:
    columns = dict(frame.items())
    return columns | parse_text(columns, spec)[0]


def parse_text(
    columns: dict[Hashable, pd.Series], spec: Spec
) -> tuple[dict[Hashable, pd.Series], list[str]]:
    """Return the columns that parsing changes, and a warning for each that stays text because its
    format is ambiguous."""
    texts = {k: text for k, column in columns.items() if (text := extract_text(column)) is not None}
    contract = spec.expect if isinstance(spec.expect, dict) else {}
    # A column with a bound, or used as a weight or a time, is numeric even if it resembles codes.
    numeric_names: list[Any] = [
        name
        for name, each in contract.items()
        if each.type in ("number", "integer") or each.min is not None or each.max is not None
    ]
    numeric_names += [name for role, name in spec.columns.roles.items() if role not in _LABEL_ROLES]
    numeric_names += spec.targets if spec.task == "regression" else []
    find_label = ColumnResolver(columns).find_label
    numeric = set(map(find_label, numeric_names))
    targets = set() if spec.task else set(map(find_label, spec.targets))
    parser = CellParser(spec.data, typed=True, numeric=numeric, targets=targets)
    arrays = texts | parser.parse_columns(texts)
    parsed = {k: convert_to_series(array).set_axis(columns[k].index) for k, array in arrays.items()}
    if spec.data and (missing := spec.data.missing):
        missing_numbers = pd.to_numeric(pd.Series(missing), errors="coerce").dropna().tolist()
        for label, column in (columns | parsed).items():
            is_numeric = column.dtype.kind in "iuf"
            sentinels = missing_numbers if is_numeric else list(map(str, missing))
            if (is_numeric or label in texts) and (is_missing := column.isin(sentinels)).any():
                if column.dtype.kind in "iu":  # `mask` would convert long keys to floats
                    array = pa.array(column.convert_dtypes().mask(is_missing))
                    parsed[label] = convert_to_series(array).set_axis(column.index)
                else:
                    parsed[label] = column.mask(is_missing)
    return parsed, [f"{label!r} stays text: it {error}." for label, error in parser.errors.items()]


def extract_text(column: pd.Series) -> Any:
    """Return text, or text mixed with other scalars, as trimmed Arrow strings; otherwise None."""
    dtype = column.dtype
    if dtype.kind not in "OU" or isinstance(dtype, pd.CategoricalDtype):
        return None
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_nested(dtype.pyarrow_dtype):
        return None
    inferred = pd.api.types.infer_dtype(column)
    if inferred == "string":
        return trim_cells(pa.array(column, from_pandas=True).cast(pa.large_string()))
    if inferred in ("mixed", "mixed-integer") and all(map(pd.api.types.is_scalar, column)):
        return trim_cells(cast_to_string(column))
    return None


def get_parsing_warnings(
    table: Table, set_aside: Mapping[Hashable, ExclusionReason], declared_text: Collection[Hashable]
) -> list[str]:
    """Warn of text columns, other than `declared_text`, whose encoding may lose a signal."""
    advice = "If it is a quantity or a time, convert it; if not, "
    warnings = [
        f"{label!r} was set aside: it {reason}. {advice}list it in columns.ignore."
        for label, reason in set_aside.items()
        if reason == ExclusionReason.UNPARSED_DIGITS and label not in declared_text
    ]
    for label, levels in table.level_names.items():
        index = table.column_indices[label]
        if label in declared_text or not table.categorical[index]:
            continue
        if pd.api.types.infer_dtype(levels) != "string":
            continue
        names = levels[:MAX_COMPARED_LEVELS].tolist()
        if _has_typos(names, table.values[index]):
            warnings.append(
                f"{label!r} has rare categories that differ from common ones only in letter case, "
                "width or a full stop. They were kept apart; if they are slips, mend them."
            )
        # Leading zeros indicate codes, such as postcodes.
        is_padded = any(name[0] == "0" and name[1:].isdigit() for name in names[:200] if name)
        may_be_measurement = len(names) > MAX_LOW_CARDINALITY and not is_padded
        if is_mostly_numeric(names) or (may_be_measurement and is_measurement_text(label, names)):
            warnings.append(
                f"{label!r} was read as categories, though most of its values look like numbers. "
                f"{advice}give it the type category under expect."
            )
    return warnings


def _has_typos(names: list[str], codes: Array) -> bool:
    """`names` are by descending frequency. Similarly frequent spellings (AA, Aa) are not typos."""
    first_codes: dict[str, int] = {}
    canonical_codes = [
        first_codes.setdefault(normalize_name(name).rstrip("."), k) for k, name in enumerate(names)
    ]
    if len(first_codes) in (1, len(names)):
        return False
    counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=len(names))
    return bool((counts[: len(names)] < MAX_TYPO_RATIO * counts[canonical_codes]).any())

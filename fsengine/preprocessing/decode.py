"""Convert a Table's columns back to pandas, for user code and for the report."""

from typing import Any

import numpy as np
import pandas as pd

from fsengine.preprocessing.table import ColumnKind, Table


def decode_features(table: Table, as_given: bool = False) -> pd.DataFrame:
    """Return text as categoricals and ordered categoricals as ranks, unless `as_given` is true."""
    columns: dict[Any, Any] = {}
    for label, values, kind in zip(table.labels, table.values, table.kinds, strict=True):
        is_nominal = kind == ColumnKind.CATEGORY
        if is_nominal or (as_given and label in table.level_names):
            codes, levels = np.nan_to_num(values, nan=-1).astype(np.intp), table.level_names[label]
            column = pd.Categorical.from_codes(codes, list(levels), ordered=not is_nominal)
            is_text = is_nominal and not isinstance(levels, pd.CategoricalIndex)
            columns[label] = np.asarray(column, object) if as_given and is_text else column
        elif kind == ColumnKind.DATE:
            columns[label] = pd.to_datetime(values, unit="s")
        elif kind == ColumnKind.DURATION:
            columns[label] = pd.to_timedelta(values, unit="s")
        else:
            columns[label] = values
    return pd.DataFrame(columns, index=pd.RangeIndex(table.row_count))


def decode_target(table: Table) -> pd.Series:
    if table.class_count:
        return pd.Series(np.asarray(table.class_names)[table.target])
    return pd.Series(table.target)

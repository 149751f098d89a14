"""The input and output containers of a scikit-learn transformer: frames of any library, arrays."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
lazy import polars

from fsengine.io.frames import convert_pandas_to_arrow, convert_to_frame
from fsengine.kernels.arrays import Array


def is_frame(data: Any) -> bool:
    return isinstance(data, pd.DataFrame) or hasattr(data, "__arrow_c_stream__")


def get_header(data: Any) -> Any:
    """Return a frame's names in pandas, since scikit-learn finds none in some other frames."""
    if isinstance(data, pd.DataFrame) or not is_frame(data):
        return data
    return pd.DataFrame(columns=data.column_names if isinstance(data, pa.Table) else data.columns)


def take_columns(frame: Any, indices: list[int]) -> Any:
    """Select columns by position. The row count is kept even if `indices` is empty."""
    if isinstance(frame, pd.DataFrame):
        return frame.iloc[:, indices]
    if not indices:
        return pd.DataFrame(index=range(len(frame)))
    return frame.select(indices) if isinstance(frame, pa.Table) else frame[:, indices]


def convert_container(frame: Any, container: str) -> Any:
    """Convert a frame to the `container` that `set_output` names; "default" is an array."""
    if not frame.shape[1]:  # Arrow would lose the row count
        frame = pd.DataFrame(index=getattr(frame, "index", range(len(frame))))
    if container == "polars":
        if frame.shape[1] == 0:
            return polars.DataFrame(height=len(frame))
        is_pandas = isinstance(frame, pd.DataFrame)
        return polars.DataFrame(convert_pandas_to_arrow(frame) if is_pandas else frame)
    frame = convert_to_frame(frame)
    return _convert_to_array(frame) if container == "default" else frame


def _convert_to_array(frame: pd.DataFrame) -> Array:
    """As `to_numpy`, but numeric if all columns are, and with NaN where estimators reject pd.NA."""
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes]
    if all(dtype.kind in "iufb" and isinstance(dtype, np.dtype) for dtype in dtypes):
        has_missing = frame.isna().any(axis=None)
        dtype = np.result_type(*dtypes, *[np.float32] * bool(has_missing or not dtypes))
        return np.asarray(frame.to_numpy(dtype, **{"na_value": np.nan} if has_missing else {}))
    if (array := frame.to_numpy()).dtype != object:  # such as dates
        return np.asarray(array)
    return np.where(frame.isna(), np.nan, array)

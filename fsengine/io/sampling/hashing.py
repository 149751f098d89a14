"""64-bit hashes of Arrow rows that depend only on values, not on physical types or chunking."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from fsengine.io.frames import MAX_EXACT_INTEGER
from fsengine.io.sources.schemas import is_text_type
from fsengine.kernels.arrays import Array
from fsengine.kernels.hashing import hash_numbers, hash_strings

_BINARY_TYPES = (pa.binary(), pa.large_binary())
_TICKS_PER_SECOND = frozendict(s=1, ms=1e3, us=1e6, ns=1e9)


def hash_rows(columns: Mapping[str, Any], row_count: int, seed: int = 0) -> Array:
    """Hash each row independently of the column order. An all-null row hashes to 0."""
    hashes = np.zeros(row_count, np.uint64)
    for label, column in columns.items():
        salt, start = np.uint64(xxhash.xxh3_64_intdigest(label.encode(), seed % 2**64)), 0
        for chunk in column.chunks:
            if chunk.null_count < len(chunk):
                _add_hashes(hashes[start : start + len(chunk)], chunk, salt)
            start += len(chunk)
    return hashes


def hash_column(column: Any, seed: int = 0) -> Array:
    return hash_rows({"": column}, len(column), seed)


def get_value_ids(column: Any) -> Array:
    """Return an int64 that identifies each non-null value. As floats, long keys would collide."""
    column = column.drop_null()
    if pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type):
        return np.array(column.cast(pa.int64(), safe=False))
    if pa.types.is_decimal(column.type) or pa.types.is_time(column.type):
        column = column.cast(pa.string())
    return hash_column(column).view(np.int64)


def _add_hashes(hashes: Array, chunk: Any, salt: np.uint64) -> None:
    if pa.types.is_dictionary(chunk.type):
        chunk = chunk.dictionary_decode()
    chunk = getattr(chunk, "storage", chunk)  # unwraps extension types such as UUID and period
    dtype = chunk.type
    if (values := to_float_array(chunk)) is not None:
        if pa.types.is_decimal(dtype) or (pa.types.is_integer(dtype) and dtype.bit_width == 64):
            is_rounded = np.abs(values) >= MAX_EXACT_INTEGER
            if is_rounded.any():  # long keys are equal as floats, so their digits are hashed
                _add_hashes(hashes, pc.if_else(is_rounded, chunk, None).cast(pa.string()), salt)
                values = np.where(is_rounded, np.nan, values)
        values.flags.writeable = False  # like Arrow's buffers, so numba compiles one signature
        hash_numbers(hashes, values, salt)
    elif is_text_type(dtype) or dtype in _BINARY_TYPES or pa.types.is_fixed_size_binary(dtype):
        chunk = chunk.cast(pa.large_binary()).fill_null(b"")
        _, offsets, content = chunk.buffers()
        starts = np.frombuffer(offsets, np.int64)[chunk.offset :]
        hash_strings(hashes, starts, np.frombuffer(content or b"", np.uint8), salt)


def to_float_array(column: Any) -> Array | None:
    """Convert to floats, with times in seconds and NaN for null; None for text and nested types."""
    dtype = column.type
    if pa.types.is_floating(dtype) or pa.types.is_integer(dtype):
        values = np.asarray(column.to_numpy(zero_copy_only=False))
        return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    if pa.types.is_boolean(dtype) or pa.types.is_decimal(dtype):
        return to_float_array(column.cast(pa.float64(), safe=False))
    if pa.types.is_date(dtype):
        column = column.cast(dtype := pa.timestamp("s"), safe=False)
    if pa.types.is_timestamp(dtype) or pa.types.is_duration(dtype):
        ticks = column.cast(pa.int64()).to_numpy(zero_copy_only=False)
        return np.asarray(ticks / _TICKS_PER_SECOND[dtype.unit])
    return None

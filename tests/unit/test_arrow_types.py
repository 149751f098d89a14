"""Every Arrow type can be filtered and converted to pandas after normalization, with its values."""

import uuid
from datetime import date, datetime, timedelta
from decimal import Decimal

import pandas as pd
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from fsengine.io.arrow_types import convert_to_arrow, normalize_column, normalize_type
from fsengine.io.frames import convert_to_frame

WORDS = ["a", None, "b"]
VIEWS = pa.array(WORDS, pa.string_view())
OPAQUE = pa.ExtensionArray.from_storage(pa.opaque(pa.string(), "numeric", "pg"), pa.array(WORDS))
OFFSETS = pa.array([0, 1, 2, 3], pa.int32())
KEYS = [uuid.UUID(int=1), None, uuid.UUID(int=2)]
DECIMALS = [Decimal("1.25"), None, Decimal("-3.50")]
COLUMNS = {
    "string view": (VIEWS, WORDS),
    "dictionary of views": (pa.DictionaryArray.from_arrays([0, None, 2], VIEWS), WORDS),
    "binary view": (pa.array([b"a", None, b"b"], pa.binary_view()), [b"a", None, b"b"]),
    "run-end encoded": (pc.run_end_encode(pa.array(WORDS)), WORDS),
    "opaque": (OPAQUE, WORDS),
    "json": (pa.array(WORDS, pa.json_()), WORDS),
    "uuid": (pa.array([k and k.bytes for k in KEYS], pa.uuid()), KEYS),
    "bool8": (pa.array([0, None, 2], pa.int8()).cast(pa.bool8()), [False, None, True]),
    "float16": (pa.array([0.5, None, 2.0]).cast(pa.float16()), [0.5, None, 2.0]),
    "decimal32": (pa.array(DECIMALS, pa.decimal32(5, 2)), DECIMALS),
    "list of opaque": (pa.ListArray.from_arrays(OFFSETS, OPAQUE), [[k] for k in WORDS]),
    "list view": (pa.array([[1], None, [2]], pa.list_view(pa.int8())), [[1], None, [2]]),
    "struct of views": (pa.StructArray.from_arrays([VIEWS], ["k"]), [{"k": k} for k in WORDS]),
    "map of views": (
        pa.MapArray.from_arrays(OFFSETS, pa.array([1, 1, 1]), VIEWS),
        [[(1, k)] for k in WORDS],
    ),
    "interval": (
        pa.array([(9, 9, 9), (1, 2, 3000), None, (0, -1, 0)], pa.month_day_nano_interval())[1:],
        [timedelta(32, microseconds=3), None, timedelta(-1)],
    ),
    "infinite date": (
        pa.array([2**31 - 1, 1, -(2**31)], pa.date32()),
        [None, date(1970, 1, 2), None],
    ),
    "infinite timestamp": (
        pa.array([2**63 - 1, None, datetime.max], pa.timestamp("us")),
        [None, None, datetime.max],
    ),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_normalized_column_keeps_its_values(name):
    column, expected = COLUMNS[name]
    actual = normalize_column(column)
    assert actual.type == normalize_type(column.type)
    assert actual.filter([True] * 3).take([2, 1, 0]).to_pylist() == expected[::-1]
    is_missing = convert_to_frame(pa.table({"x": column})).x.isna().tolist()
    assert is_missing == [value is None for value in expected]


@pytest.mark.parametrize("dtype", [pa.int64(), pa.uint64()])
def test_long_keys_with_nulls_stay_distinct(dtype):
    keys = [2**62 + 1, None, 2**62 + 2]
    column = convert_to_frame(pa.record_batch({"key": pa.array(keys, dtype)})).key
    assert [None if pd.isna(key) else key for key in column] == keys


def test_polars_128_bit_integers_are_exact():
    signed, unsigned = [-(2**127), None, 1], [2**128 - 1, None, 1]
    frame = polars.DataFrame(
        {"signed": signed, "unsigned": unsigned, "nested": [[1], None, [2]]},
        {"signed": polars.Int128, "unsigned": polars.UInt128, "nested": polars.List(polars.Int128)},
    )
    table = convert_to_arrow(frame)
    assert (table["signed"].to_pylist(), table["unsigned"].to_pylist()) == (signed, unsigned)
    assert convert_to_arrow(frame.clear()).schema == table.schema

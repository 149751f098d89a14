"""An order of rows and columns that depends on their content alone.

Every sample, fold and tie in the default method follows the table's order. In canonical order, the
answer is therefore invariant to renaming or reordering columns and to shuffling independent rows.
"""

import numpy as np
import pandas as pd
from xxhash import xxh3_64_intdigest

from fsengine.kernels.arrays import Array
from fsengine.kernels.hashing import hash_numbers, mix_bits
from fsengine.preprocessing.table import Table


def canonicalize_table(table: Table) -> Table:
    """Sort independent rows by their keys, and the columns by missing count and magnitude.

    Of two interchangeable columns the earlier is selected. Unlike a hash, these two statistics
    order them the same way in every sample from the same source.
    """
    if table.group is None and table.time is None and table.sequence is None:
        table = table.take_rows(np.argsort(compute_row_keys(table)))
    keys = list(map(_compute_column_key, table.values))
    return table.select_columns(sorted(range(table.column_count), key=keys.__getitem__))


def compute_row_keys(table: Table) -> Array:
    """A pseudorandom uint64 for each row, which deleting or adding other rows leaves unchanged.

    The key hashes the multiset of the row's values, since columns have no identity but their
    content. Rows with equal multisets are numbered by a second hash, salted by each column's
    content; only their keys depend on other rows.
    """
    roles = (table.weight, table.exposure, table.event, table.train_mask)
    targets = [each.target for each in table.split_by_target()]
    columns = [*table.values, *targets, *(role for role in roles if role is not None)]
    keys = np.zeros(table.row_count, np.uint64)
    salts, total = [], 0
    for column in columns:
        hash_numbers(keys, column, np.uint64(1))
        previous, total = total, int(keys.sum())
        salts.append(np.uint64((total - previous) % 2**64))
    if len(pd.unique(keys)) < len(keys):
        tiebreakers = np.zeros_like(keys)
        for column, salt in zip(columns, salts, strict=True):
            hash_numbers(tiebreakers, column, salt)
        order = np.lexsort((tiebreakers, keys))
        sorted_keys = keys[order]
        keys[order] += (np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)).view("u8")
    return mix_bits(keys)


def _compute_column_key(values: Array) -> tuple[int, float, int]:
    numbers = values.astype(float) + 0.0  # normalizes -0.0
    missing = np.isnan(numbers)
    numbers[missing] = 0
    return int(missing.sum()), float(np.abs(numbers).mean()), xxh3_64_intdigest(numbers.data)

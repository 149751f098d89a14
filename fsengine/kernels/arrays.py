"""The array type and seeded random number generators."""

from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


def make_rng(seed: int, purpose: str) -> np.random.Generator:
    """Return an independent generator per `purpose`, so that a new draw never shifts another."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[crc32(purpose.encode())]))


def subsample_rows(rows: Array, count: int, seed: int) -> Array:
    """Return a sorted random sample of `count` of `rows`, or `rows` if it has no more."""
    if len(rows) <= count:
        return rows
    return np.sort(make_rng(seed, "sample").choice(rows, count, replace=False))

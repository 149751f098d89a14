"""Shared by the number and date parsers. A token is one distinct cell value of a column."""

from typing import Any

import pyarrow.compute as pc

from fsengine.kernels.arrays import Array

MAX_LOW_CARDINALITY = 20  # so few tokens lose little as categories, so unclear ones stay text
MAX_INVALID_FRACTION = 0.1  # of the cells of a column that still counts as numbers or dates


class ColumnParseError(Exception):
    """A column has no single interpretation. The message follows its name and quotes no cell."""

    def __init__(self, message: str, invalid_mask: Array | None = None) -> None:
        super().__init__(message)
        self.invalid_mask = invalid_mask


class AmbiguousFormatError(ColumnParseError):
    """An ambiguity that an option or the table's other columns may resolve."""


def match_regex(tokens: Any, pattern: str) -> Array:
    mask: Array = pc.match_substring_regex(tokens, pattern).to_numpy(zero_copy_only=False)
    return mask


def replace_regex(tokens: Any, pattern: str, replacement: str = "") -> Any:
    return pc.replace_substring_regex(tokens, pattern, replacement)

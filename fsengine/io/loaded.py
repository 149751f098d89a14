"""The result of loading: a whole table, or a sample of its rows or a subset of its columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from fsengine.kernels.arrays import Array


@dataclass(frozen=True, repr=False, eq=False)
class LoadedTable:
    frame: pd.DataFrame
    rows_read: int  # exceeds len(frame) if the frame is a sample
    weight: Array | None = None  # inverse inclusion probabilities, if they differ between rows
    excluded_columns: dict[Any, str] = field(default_factory=dict)  # reasons, by label
    screened_out_count: int = 0  # how many of them a test against the target excluded
    metadata: dict[str, Any] = field(default_factory=dict)  # stored: no cell values or credentials
    warnings: list[str] = field(default_factory=list)
    # By label, a mask of the rows whose file lacks the column.
    absent_rows: dict[Any, Array] = field(default_factory=dict)

    def take_rows(self, rows: Array) -> LoadedTable:
        """Select rows by index, in the frame and in everything that is aligned with it."""
        return replace(
            self,
            frame=self.frame.iloc[rows],
            weight=None if self.weight is None else self.weight[rows],
            absent_rows={label: mask[rows] for label, mask in self.absent_rows.items()},
        )

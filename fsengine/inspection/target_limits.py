"""How many rows the winsorizing of a heavy-tailed target changed."""

import numpy as np

from fsengine.preprocessing.table import Table


def count_winsorized_rows(table: Table) -> dict[str, int]:
    """The entry `winsorized` of `Selection.rows`, or no entry if no target value was clipped."""
    is_clipped = np.zeros(table.row_count, bool)
    for single in table.split_by_target():
        if single.target_limits:
            is_clipped |= single.target != np.clip(single.target, *single.target_limits)
    return {"winsorized": int(is_clipped.sum())} if is_clipped.any() else {}

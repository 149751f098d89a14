"""Select the rows of a frame that a run uses, with their multiplicity and order."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fsengine.errors import DataError, format_errors
from fsengine.io.limits import MIN_ROWS
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.encode import encode_column
from fsengine.preprocessing.sampling import expand_frequencies
from fsengine.preprocessing.target import InvalidColumnError, encode_role


def select_rows(
    columns: dict[Hashable, pd.Series],
    targets: list[Hashable],
    roles: dict[str, Hashable],
    counts: dict[str, int],
    errors: list[str],
    seed: int,
) -> tuple[Array | None, Array | None]:
    """Return the indices of the rows with all targets and a non-zero weight, sorted by time.

    None means all rows in input order. With `columns.frequency` an index is repeated once per case,
    and the second result has the cases' weights if they were sampled. `counts` gains the numbers of
    dropped rows, and a DataError also lists the earlier `errors`.
    """
    rows = np.flatnonzero(np.all([columns[label].notna() for label in targets], axis=0))
    if dropped_count := counts["read"] - len(rows):
        counts["without_target"] = dropped_count
    hint, weight = "", None
    for role in ("weight", "exposure", "frequency"):
        if role in roles and columns[roles[role]].dtype.kind in "iufbm":
            nonzero = rows[encode_column(columns[roles[role]]).values[rows] != 0]
            if len(nonzero) < len(rows):
                counts[f"without_{role}"], rows = len(rows) - len(nonzero), nonzero
                hint = f" ({'an' if role == 'exposure' else 'a'} {role} of zero excludes a row)"
    if "frequency" in roles and len(rows):
        try:
            frequencies = encode_role("frequency", columns[roles["frequency"]].iloc[rows])
        except InvalidColumnError as error:
            errors.append(f"the frequency {roles['frequency']!r} {error}")
            raise DataError(format_errors("Bad data", errors)) from None
        counts |= {"used": len(rows), "cases": int(frequencies.sum())}
        outcome = encode_column(columns[roles.get("event", targets[0])]).values[rows]
        cases, weight = expand_frequencies(frequencies, outcome, len(columns), seed)
        rows = rows[cases]
    if len(rows) < MIN_ROWS:
        errors.append(
            f"only {len(rows)} rows can be used{hint}, and at least {MIN_ROWS} are needed"
        )
        raise DataError(format_errors("Bad data", errors))
    if "time" in roles:
        order = np.argsort(encode_column(columns[roles["time"]]).values[rows], kind="stable")
        return rows[order], None if weight is None else weight[order]
    return (rows if len(rows) < counts["read"] or "frequency" in roles else None), weight

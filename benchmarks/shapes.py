"""Synthetic tables of typical shapes. `target` depends on the first columns."""

import numpy as np
import pandas as pd
import scipy.sparse


def make_numeric_frame(
    row_count: int, column_count: int, causes: int = 5, seed: int = 0
) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((column_count, row_count))
    transforms = [lambda v: v, np.abs, np.tanh, lambda v: np.sin(2 * v), lambda v: v > 0]
    target = sum(transforms[j % 5](x[j]) for j in range(causes)) + 0.5 * rng.standard_normal(
        row_count
    )
    return pd.DataFrame(x.T, copy=False).add_prefix("c").assign(target=target)


def make_text_frame(row_count: int, column_count: int) -> pd.DataFrame:
    frame = make_numeric_frame(row_count, column_count)
    for j in range(column_count):
        levels = np.array([f"level {k} of {j}" for k in range(4 + 3 * j)])
        ranks = frame[f"c{j}"].rank(pct=True).to_numpy() * (len(levels) - 0.01)
        frame[f"c{j}"] = levels[ranks.astype(int)]
    return frame.assign(target=np.where(frame["target"] > 2, "yes", "no"))


def make_multiclass_frame(row_count: int, column_count: int, class_count: int) -> pd.DataFrame:
    frame = make_numeric_frame(row_count, column_count)
    return frame.assign(
        target=pd.qcut(frame["target"], class_count, labels=False).map("k{}".format)
    )


def make_sparse_counts(
    row_count: int, column_count: int, causes: list[int]
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Return a sparse matrix with 50 counts per row, and a binary target driven by `causes`."""
    rng, entry_count = np.random.default_rng(0), row_count * 50
    coordinates = (
        rng.integers(row_count, size=entry_count),
        rng.integers(column_count, size=entry_count),
    )
    matrix = scipy.sparse.csr_array(
        (1 + rng.poisson(1, entry_count), coordinates), (row_count, column_count)
    )
    return matrix, rng.logistic(size=row_count) < 3 * (matrix[:, causes] > 0).sum(axis=1) - 1

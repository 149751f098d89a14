"""Tables whose rows are dependent, though nothing declares it.

The columns `x0`, `x1`, ... are as dependent as the target `y`. Only `x0` affects it, by `effect`.
"""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.spatial.distance import cdist


def make_frame(x, y, **columns):
    return pd.DataFrame(x).add_prefix("x").assign(**columns, y=y)


def make_entities(rng, effect=0.0, entity_count=80):
    ids = np.repeat(np.arange(entity_count), rng.integers(3, 10, entity_count))
    x = rng.normal(size=(entity_count, 8))[ids]
    x[:, 4:] += rng.normal(size=(len(ids), 4))
    y = effect * x[:, 0] + rng.normal(size=entity_count)[ids] + rng.normal(size=len(ids))
    return make_frame(x, y, customer=[f"c{k}" for k in ids])


def make_walks(rng, effect=0.0, autocorrelation=0.95, row_count=400):
    x = lfilter([1], [1, -autocorrelation], rng.normal(size=(row_count, 7)), axis=0)
    return make_frame(x[:, 1:], effect * x[:, 1] + x[:, 0])


def make_copies(rng, effect=0.0, row_count=150):
    x = rng.normal(size=(row_count, 8))
    frame = make_frame(x, effect * x[:, 0] + rng.normal(size=row_count))
    return frame.loc[rng.permutation(frame.index.repeat(rng.integers(1, 6, row_count)))]


def make_replicates(rng, effect=0.0, specimen_count=50, size=6, noise=0.3, column_count=15):
    ids = rng.permutation(np.repeat(np.arange(specimen_count), size))
    x = rng.normal(size=(specimen_count, column_count))
    y = effect * x[:, 0] + rng.normal(size=specimen_count) > 0
    return make_frame(x[ids] + noise * rng.normal(size=(len(ids), column_count)), y[ids])


def make_smote(rng, effect=0.0, class_sizes=(250, 40), column_count=10):
    """The minority class is oversampled to the majority's size (Chawla et al., 2002)."""
    majority, minority = (rng.normal(size=(size, column_count)) for size in class_sizes)
    minority[:, 0] += effect
    count = len(majority) - len(minority)
    starts = rng.integers(len(minority), size=count)
    ends = cdist(minority, minority).argsort()[starts, rng.integers(1, 6, count)]
    weights = rng.random((count, 1))
    synthetic = (1 - weights) * minority[starts] + weights * minority[ends]
    return make_frame(np.r_[majority, minority, synthetic], np.repeat([0, 1], len(majority)))


def make_fields(rng, effect=0.0, length_scale=0.15, noise=0.6, row_count=400):
    """Gaussian processes with a squared exponential kernel, at uniformly random locations."""
    points = rng.random((row_count, 2))
    kernel = np.exp(-cdist(points, points, "sqeuclidean") / (2 * length_scale**2))
    x = np.linalg.cholesky(kernel + 1e-6 * np.eye(row_count)) @ rng.normal(size=(row_count, 7))
    y = effect * x[:, 1] + x[:, 0] + noise * rng.normal(size=row_count)
    return make_frame(x[:, 1:], y, east=points[:, 0], north=points[:, 1])

"""The design matrix of linear models: standardized numbers and dummy-coded categories."""

from functools import cached_property

import numpy as np
lazy from scipy import sparse

from fsengine.kernels.arrays import Array
from fsengine.preprocessing.discretize import pool_rare_levels
from fsengine.preprocessing.table import Table

MAX_INDICATORS = 50
SPARSE_TERMS_PER_COLUMN = 5  # above this mean, a sparse product is faster than a dense one


class TermBlock:
    """One column's standardized terms, of shape (terms, rows), with their means and scales."""

    def __init__(self, terms: Array, mean: Array, scale: Array) -> None:
        self._terms, self.mean, self.scale = terms, mean, scale

    @property
    def terms(self) -> Array:
        return self._terms

    def get_raw_terms(self) -> Array:
        return np.asarray(self.terms * self.scale[:, None] + self.mean[:, None])


class IndicatorBlock(TermBlock):
    """A category's indicators, one for each code from 1. They are materialized lazily."""

    def __init__(self, codes: Array, count: int) -> None:
        self.codes = codes
        self.mean = np.bincount(codes, minlength=count + 1)[1:] / len(codes)
        self.scale = np.where(self.mean % 1, np.sqrt(self.mean * (1 - self.mean)), 1.0)

    @cached_property
    def terms(self) -> Array:
        return np.asarray((self.get_raw_terms() - self.mean[:, None]) / self.scale[:, None])

    def get_raw_terms(self) -> Array:
        return np.asarray(self.codes == np.arange(1, len(self.mean) + 1)[:, None], float)


def encode_column(table: Table, j: int) -> TermBlock:
    """A category gets an indicator for each level but the most frequent. A numeric column with
    missing values gets an indicator of them, so the imputed value does not affect the fit."""
    if table.categorical[j]:
        codes, level_count, missing_code = pool_rare_levels(table.values[j])
        last_code = min(level_count - 1 - (missing_code >= 0), MAX_INDICATORS)
        codes = np.where(codes == missing_code, last_code + 1, np.minimum(codes, last_code))
        return IndicatorBlock(codes, last_code + (missing_code >= 0))
    raw = table.to_matrix([j])
    if (is_missing := np.isnan(raw[0])).any():
        raw[0, is_missing] = 0 if is_missing.all() else raw[0, ~is_missing].mean()
        raw = np.vstack([raw, is_missing])
    return standardize_terms(raw)


def make_named_terms(table: Table, j: int) -> dict[str, Array]:
    """A column's unstandardized terms, keyed by names such as `plan[basic]` and `age[missing]`."""
    label, raw = table.labels[j], encode_column(table, j).get_raw_terms()
    if not table.categorical[j]:
        return dict(zip([str(label), f"{label}[missing]"], raw, strict=False))
    terms = {}
    for indicator in raw > 0.5:
        codes = table.values[j][indicator]
        if not len(codes) or np.isnan(codes[0]):
            level = "missing"
        else:
            level = table.level_names[label][int(codes[0])] if np.ptp(codes) == 0 else "other"
        name = f"{label}[{level}]"
        terms[name + "*" * (name in terms)] = indicator.astype(float)  # "other" may be a real level
    return terms


def standardize_terms(raw: Array) -> TermBlock:
    """Standardize each row of `raw` in place."""
    mean = raw.mean(axis=1)
    raw -= mean[:, None]
    scale = np.sqrt(np.einsum("ij,ij->i", raw, raw) / raw.shape[1])
    scale[scale <= 1e-14 * np.abs(mean)] = 1.0
    raw /= scale[:, None]
    return TermBlock(raw, mean, scale)


def is_sparse_faster(blocks: list[TermBlock]) -> bool:
    return sum(len(block.mean) for block in blocks) > SPARSE_TERMS_PER_COLUMN * len(blocks)


def compute_sparse_gram(blocks: list[TermBlock], rows: Array, weight: Array | None = None) -> Array:
    """The Gram matrix of [1, terms] on `rows`. Indicators stay sparse, so the cost of a category
    does not depend on its number of levels."""
    weight = np.ones(len(rows)) if weight is None else weight[rows]
    sparse_blocks = [block for block in blocks if isinstance(block, IndicatorBlock)]
    dense_terms = [b.terms[:, rows] for b in blocks if not isinstance(b, IndicatorBlock)]
    dense = np.vstack([np.ones((1, len(rows))), *dense_terms]).T
    starts = np.cumsum([0, *(len(block.mean) for block in sparse_blocks)])
    codes = np.array([b.codes[rows] for b in sparse_blocks], np.intp).reshape(-1, len(rows)).T
    indices = (codes + starts[:-1] - 1)[codes > 0]
    indptr = np.r_[0, (codes > 0).sum(axis=1).cumsum()]
    ones, weighted = (
        sparse.csr_array((data, indices, indptr), shape=(len(rows), starts[-1]))
        for data in (np.ones(len(indices)), np.repeat(weight, np.diff(indptr)))
    )
    cross = weighted.T @ dense
    cooccurrences = (weighted.T @ ones).toarray()
    gram = np.block([[(dense.T * weight) @ dense, cross.T], [cross, cooccurrences]])
    # Standardize the indicators along one axis, then along the other.
    mean = np.concatenate([np.zeros(dense.shape[1]), *(block.mean for block in sparse_blocks)])
    scale = np.concatenate([np.ones(dense.shape[1]), *(block.scale for block in sparse_blocks)])
    for _ in range(2):
        gram = (gram - gram[:, :1] * mean).T / scale[:, None]
    is_sparse = [False, *(isinstance(b, IndicatorBlock) for b in blocks for _ in b.mean)]
    order = np.argsort(np.argsort(is_sparse, kind="stable"))
    return gram[np.ix_(order, order)]


def make_design_matrix(table: Table) -> tuple[Array, Array]:
    """The matrix of shape (rows, terms), and each term's column index in `table`."""
    blocks = [encode_column(table, j).terms for j in range(table.column_count)]
    return np.vstack(blocks).T, np.repeat(np.arange(table.column_count), [len(b) for b in blocks])

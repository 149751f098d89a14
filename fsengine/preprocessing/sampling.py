"""Stratified sampling of an in-memory table, with inverse-probability weights."""

from collections.abc import Sequence

import numpy as np

from fsengine.kernels.arrays import Array, make_rng, subsample_rows

# Above either limit a frequency table is sampled: a census has more cases than fit in memory.
MAX_CASES = 1_000_000
MAX_CELLS = 50_000_000
MAX_STRATA = 100  # an outcome with more distinct values is sampled as one stratum


def sample_stratified(strata: Array, quotas: Sequence[int]) -> tuple[Array, Array]:
    """Draw up to `quotas[k]` of the rows where `strata == k`, without replacement.

    Return the sorted row indices and the inverse of each one's inclusion probability.
    """
    weight = np.zeros(len(strata))
    for stratum, quota in enumerate(quotas):
        members = np.flatnonzero(strata == stratum)
        sampled = subsample_rows(members, quota, 0)
        weight[sampled] = len(members) / max(len(sampled), 1)
    rows = np.flatnonzero(weight)
    return rows, weight[rows]


def expand_frequencies(
    frequencies: Array, outcome: Array, column_count: int, seed: int
) -> tuple[Array, Array | None]:
    """Repeat each row index once per case, so that folds and tests need no frequency weights.

    Return the shuffled indices, and their weights where the inclusion probabilities differ. Cases
    too numerous to enumerate are thinned binomially, with an equal quota for each outcome, which
    retains all cases of the rare outcomes: they carry most of the evidence.
    """
    rng, weight = make_rng(seed, "cases"), None
    max_cases = max(len(frequencies), min(MAX_CASES, MAX_CELLS // column_count))
    if frequencies.sum() > max_cases:
        outcomes, strata = np.unique(outcome, return_inverse=True)
        strata *= len(outcomes) <= MAX_STRATA
        totals = np.bincount(strata, frequencies)
        probability = np.minimum(1, max_cases / len(totals) / totals)[strata]
        frequencies = rng.binomial(frequencies.astype(np.int64), probability)
        weight = 1 / probability if len(totals) > 1 else None
    rows = rng.permutation(np.repeat(np.arange(len(frequencies)), frequencies.astype(np.intp)))
    return rows, None if weight is None else weight[rows]

"""The optimized kernels against naive reference computations."""

import numpy as np
import pytest
from scipy.stats import entropy

from fsengine.fitness.counting import BinnedInformation
from fsengine.kernels import counting
from fsengine.kernels.shuffling import permute_rows
from fsengine.preprocessing.discretize import BinnedColumns
from fsengine.spec import methods


@pytest.mark.parametrize("shape", [(3, 1), (5, 2), (9, 3), (40, 257), (3, 70_000)])
def test_permute_rows_matches_numpy(shape):
    values = np.random.default_rng(0).integers(0, 250, shape, np.uint8)
    expected = np.random.default_rng(1).permuted(values, axis=1)
    assert np.array_equal(permute_rows(values, np.random.default_rng(1)), expected)


@pytest.mark.parametrize("stride_count", [1, 7, 100, 502])
def test_null_entropies_match_a_direct_count_at_any_stride(stride_count):
    rng, row_count = np.random.default_rng(stride_count), 501
    codes = rng.integers(0, 5, (3, row_count), np.uint8)
    shuffled = rng.integers(0, 3, (row_count, 4), np.uint16)
    cumulative = counting.compute_cumulative_counts(shuffled, 3, stride_count)
    target, nlogn = shuffled[:, 0].copy(), counting.make_nlogn_table(row_count)
    _, _, actual, _ = counting.compute_subset_entropies(
        codes, np.full(3, 5), np.arange(3), target, 3, shuffled, cumulative, nlogn
    )
    cells = np.sort(np.ravel_multi_index(codes, (5, 5, 5)))
    assert actual == pytest.approx([entropy(np.bincount(3 * cells + y)) for y in shuffled.T])


@pytest.mark.parametrize("shuffles", [0, 5])
def test_score_is_independent_of_previously_scored_subsets(shuffles):
    rng, count = np.random.default_rng(0), 40
    codes = rng.integers(0, 4, (count, 200), np.uint8)
    binned = BinnedColumns(codes, np.full(count, 4), np.full(count, -1), np.zeros(count, bool))
    arguments = binned, codes[0].astype(np.uint16), 4, methods.Information(shuffles=shuffles), 0
    subsets = [sorted(rng.permutation(count)[:size].tolist()) for size in range(count, 0, -1)]
    expected = [BinnedInformation(*arguments)([subset])[0] for subset in subsets]
    assert BinnedInformation(*arguments)(subsets) == expected

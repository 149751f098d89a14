"""A branchless Fisher-Yates shuffle. NumPy's mispredicts a branch on every third draw."""

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import kernel

DRAW_BATCH_SIZE = 32_768  # fits in the CPU cache


def permute_rows(values: Array, rng: np.random.Generator) -> Array:
    """Return `rng.permuted(values, axis=1)`. It draws ahead, so `rng` must have no other use."""
    shuffled, draws = values.copy(), np.empty(0, np.uint32)
    for row in shuffled:
        last = len(row) - 1
        while last > 0:
            if not len(draws):
                draws = rng.bit_generator.random_raw(DRAW_BATCH_SIZE).view(np.uint32)
            last, draw_count = _shuffle_row(row, last, (1 << last.bit_length()) - 1, draws)
            draws = draws[draw_count:]
    return shuffled


@kernel
def _shuffle_row(row: Array, last: int, mask: int, draws: Array) -> tuple[int, int]:
    """Shuffle from index `last` down. Return the next index and the number of draws consumed."""
    for k in range(len(draws)):
        candidate = draws[k] & mask
        accepted = candidate <= last
        i, j = np.uint64(last), np.uint64(candidate if accepted else last)
        row[i], row[j] = row[j], row[i]
        last -= accepted
        if last <= mask >> 1:
            mask >>= 1
            if last == 0:
                return 0, k + 1
    return last, len(draws)

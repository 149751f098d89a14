"""Platform-independent row hashes. Each column adds to `hashes`; a missing value adds zero."""

import numpy as np

from fsengine.kernels.arrays import Array
from fsengine.kernels.compiling import inner_kernel, kernel

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplication is a bijection
_SHIFT = np.uint64(32)


@kernel
def hash_numbers(hashes: Array, values: Array, salt: np.uint64) -> None:
    """Add the hash of each value to `hashes`. Equal numbers hash equally in every dtype."""
    for i in range(len(values)):
        value = np.float64(values[i] + 0.0)  # normalizes -0.0
        bits = value.view(np.uint64) ^ salt
        bits = (bits ^ (bits >> _SHIFT)) * _MULTIPLIER
        hashes[i] += bits ^ (bits >> _SHIFT) if value == value else np.uint64(0)


@kernel
def hash_strings(hashes: Array, offsets: Array, content: Array, salt: np.uint64) -> None:
    """Add the hash of each string in an Arrow offsets buffer and data buffer to `hashes`."""
    for i in range(len(hashes)):
        bits = salt
        for k in range(offsets[i], offsets[i + 1]):
            bits = (bits ^ np.uint64(content[k])) * _MULTIPLIER
            bits ^= bits >> _SHIFT
        if offsets[i] < offsets[i + 1]:
            hashes[i] += bits


def mix_bits(bits: Array) -> Array:
    """Apply the SplitMix64 finalizer, after which every output bit depends on every input bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = bits ^ (bits >> np.uint64(31))
    return mixed


_mix_scalar = inner_kernel(mix_bits)


@kernel
def fill_keys(keys: Array, histogram: Array, hashes: Array, is_usable: Array) -> None:
    """Mix `hashes` in place, map them to `keys` in [0, 1), and count their low bits.

    An unusable row gets an infinite key and is not counted. `len(histogram)` is a power of 2.
    """
    for i in range(len(hashes)):
        hashes[i] = _mix_scalar(hashes[i])
        keys[i] = np.int64(hashes[i] >> np.uint64(11)) * 2.0**-53 if is_usable[i] else np.inf
        histogram[np.int64(hashes[i]) & (len(histogram) - 1)] += is_usable[i]

"""Limits on the size of the input, and memory checks."""

import ctypes
import platform
from collections.abc import Iterable, Iterator, Sized

import psutil
import pyarrow as pa

from fsengine.errors import DataError
from fsengine.execution.cgroups import get_memory_limit

MAX_ROWS = 10_000_000  # of the sample; with 251 levels per column, joint codes fit in 32 bits
MAX_COLUMNS = 100_000
MAX_CATEGORIES = 1_000_000
MAX_CLASSES = 1_000
MAX_LINE_LENGTH = 1 << 25  # characters; over 300 for each of MAX_COLUMNS
MIN_ROWS = 8
REDUCE_MEMORY_HINT = "ask for fewer rows with data.sample, or leave columns out with columns.ignore"


def check_shape(row_count: int, column_count: int) -> None:
    for count, limit, unit in (row_count, MAX_ROWS, "rows"), (column_count, MAX_COLUMNS, "columns"):
        if count > limit:
            raise DataError(f"The table has {count:,} {unit}, over the limit of {limit:,}")


def check_memory(needed: float) -> None:
    """Raise DataError if allocating `needed` more bytes would exceed the memory limit."""
    limit, used = get_memory_status()
    if needed > limit - used:
        raise DataError(
            f"The table needs about {(used + needed) / 1e9:,.1f} GB of memory and this process may "
            f"use {limit / 1e9:,.1f} GB; {REDUCE_MEMORY_HINT}"
        )


def iter_within_memory[T: Sized](blocks: Iterable[T], factor: float) -> Iterator[T]:
    """Check that `factor` times the total length fits, as a compressed file can expand hugely."""
    length = 0
    for block in blocks:
        check_memory(factor * (length := length + len(block)))
        yield block


def release_memory() -> None:
    """Return freed pages to the OS: Arrow's allocator and malloc cannot reuse each other's."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_memory_status() -> tuple[float, float]:
    """Return (limit, used) in bytes for the tightest of RAM, the cgroup and `ulimit -v`."""
    process = psutil.Process()
    usage = process.memory_info()
    limits = [(min(psutil.virtual_memory().total, get_memory_limit()), usage.rss)]
    if hasattr(process, "rlimit") and (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append((address_limit, usage.vms))
    return min(limits, key=lambda pair: pair[0] - pair[1])

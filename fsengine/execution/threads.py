"""Thread limits that prevent nested parallelism: one level of the program is parallel at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

lazy from joblib import cpu_count
lazy from scipy import linalg
lazy from threadpoolctl import OpenBLASController, ThreadpoolController

# A new thread starts with the default, so a worker never starts workers of its own.
_thread_limit = ContextVar("thread_limit", default=1)
_blas_lock = threading.Lock()
_blas_reference_count = 0
_blas_limiter: Any = None


def get_cpu_count() -> int:
    """Return the number of usable CPUs, given the affinity mask and a container's CPU quota."""
    return int(cpu_count())


@cache
def _get_blas_controller() -> Any:
    # threadpoolctl finds only loaded libraries. This resolves the import that loads SciPy's BLAS.
    _ = linalg
    return ThreadpoolController().select(user_api="blas")


def _release_blas_control() -> None:
    """threadpoolctl ignores every thread but the last one that set OpenBLAS's limit, until this."""
    OpenBLASController.clear_controlling_thread(force=True)


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Give `parallel_map` `thread_count` threads, and BLAS one so that sums are reproducible."""
    global _blas_reference_count, _blas_limiter
    with _blas_lock:  # the BLAS limit is process-wide, so only the last exit restores it
        if not _blas_reference_count:
            _release_blas_control()
            _blas_limiter = _get_blas_controller().limit(limits=1)
        _blas_reference_count += 1
    token = _thread_limit.set(thread_count)
    try:
        yield
    except SystemError as error:
        # numba wraps a KeyboardInterrupt or SystemExit in a kernel in one or more SystemErrors.
        cause: BaseException = error
        while isinstance(cause, SystemError) and cause.__cause__:
            cause = cause.__cause__
        raise (error if isinstance(cause, Exception) else cause) from None
    finally:
        _thread_limit.reset(token)
        with _blas_lock:
            _blas_reference_count -= 1
            if not _blas_reference_count:
                _release_blas_control()
                _blas_limiter.restore_original_limits()
                _release_blas_control()


def get_thread_limit() -> int:
    return _thread_limit.get()


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map within the current thread limit. `function` should release the GIL."""
    thread_count = min(get_thread_limit(), len(items))
    if thread_count < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))


def make_slices(item_count: int, item_cells: int, slice_cells: int = 1_000_000) -> list[slice]:
    """Split `item_count` items of `item_cells` cells each into slices of about `slice_cells`."""
    step = max(1, slice_cells // max(item_cells, 1))
    return [slice(start, min(start + step, item_count)) for start in range(0, item_count, step)]


class locked_cached_property[R]:
    """A `cached_property` that concurrent threads compute once, under a per-instance lock."""

    def __init__(self, compute: Callable[[Any], R]) -> None:
        self.compute = compute
        self.name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> R:
        attributes = instance.__dict__
        with attributes.setdefault(f"_{self.name}_lock", threading.Lock()):
            if self.name not in attributes:
                attributes[self.name] = self.compute(instance)
        value: R = attributes[self.name]
        return value

"""Decorators that compile a function with numba, cache it on disk and release the GIL.

The first run pays the compile time, most of which goes to array reference counting (NRT) and to
NumPy functions, which numba recompiles for each signature. Kernels are therefore plain loops, and
those of the default method take their scratch buffers from the caller.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that neither allocates nor returns an array."""
    return _compile_function(function, _nrt=False)


def inner_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, without a CPython wrapper: only other kernels may call the result."""
    return _compile_function(function, _nrt=False, no_cpython_wrapper=True)


def allocating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that allocates arrays."""
    return _compile_function(function, _nrt=True)


def _compile_function[F: Callable[..., Any]](function: F, **options: bool) -> F:
    jit = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    compiled = jit(function)
    with suppress(RuntimeError):  # neither site-packages nor the user's cache is writable
        compiled._cache = _PackageCache(function)
    return cast(F, compiled)


class _PackageCache(FunctionCache):  # type: ignore[misc]
    """numba's own key covers only a kernel's file, and not the kernels and constants that it
    inlines from other files, or its compiler options. This one covers the kernel's package."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._digest = _hash_sources(Path(function.__code__.co_filename).parent)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return super()._index_key(sig, codegen), self._digest


@cache
def _hash_sources(directory: Path) -> str:
    sources = (path.read_bytes() for path in sorted(directory.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()

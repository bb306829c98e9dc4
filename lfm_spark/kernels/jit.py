"""The decorators that compile kernels, aligned allocation, and the BLAS thread limit."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

from lfm_spark import compat
from lfm_spark.kernels.cache import KernelCache
from lfm_spark.kernels.compiler import KernelCompiler, register_inline_function

F = TypeVar("F", bound=Callable[..., Any])

# The flags that let loops vectorize, without those that let LLVM remove checks for NaN and infinity.
FAST_MATH = ("reassoc", "contract", "nsz", "arcp")
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": set(FAST_MATH),
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def compile_kernel(function: F, fast_math: tuple[str, ...] = FAST_MATH, allocates: bool = True) -> F:
    """Compile `function` on first use, and cache the machine code if a cache directory is writable."""
    for constant in function.__closure__ or ():  # cached variants must not share a symbol name
        function.__qualname__ += f"_{constant.cell_contents}"
    options = _OPTIONS | {"fastmath": set(fast_math), "_nrt": allocates}
    compiled = numba.njit(pipeline_class=KernelCompiler, **options)(function)
    compiled._cache = KernelCache(function)
    return cast(F, compiled)


def compile_in_place_kernel(function: F) -> F:
    """Compile `function` without reference counting. It compiles faster, but cannot create or return arrays."""
    return compile_kernel(function, allocates=False)


def compile_ordered_kernel(function: F) -> F:
    """Compile `function` like `compile_kernel`, but keep the order of its floating-point operations."""
    return compile_kernel(function, ("contract",))


def compile_inline(function: F) -> F:
    """Inline `function`, which must not create or return arrays, into the kernels that call it."""
    register_inline_function(function, _OPTIONS | {"_nrt": False})
    return function


def allocate_aligned(row_count: int, column_count: int) -> np.ndarray:
    """Return a float32 matrix of zeros that starts on a cache line."""
    buffer = np.zeros(row_count * column_count + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    import scipy.linalg.cython_blas  # noqa: F401  (loads the BLAS that Numba calls, so that it is detected)

    return ThreadpoolController().select(user_api="blas")


def _set_thread_counts(counts: list[int]) -> None:
    for library, count in zip(_get_blas_controller().lib_controllers, counts, strict=True):
        compat.set_thread_count(library, count)


_BLAS_LOCK = threading.Lock()
_saved_thread_counts: list[list[int]] = []  # one entry for each active limit; all have the original counts


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since tasks and tiles already occupy the cores.

    The limit is process-wide, so it lasts from the first thread that enters until the last one exits.
    """
    with _BLAS_LOCK:
        if _saved_thread_counts:
            counts = _saved_thread_counts[0]
        else:
            counts = [library.num_threads or 1 for library in _get_blas_controller().lib_controllers]
        _set_thread_counts([1] * len(counts))  # on every entry: a BLAS built on OpenMP has a limit for each thread
        _saved_thread_counts.append(counts)
    try:
        yield
    finally:
        with _BLAS_LOCK:
            _saved_thread_counts.pop()
            if not _saved_thread_counts:
                _set_thread_counts(counts)

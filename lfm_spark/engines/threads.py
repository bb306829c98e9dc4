"""Applying a function to several values at once, in this process."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from lfm_spark.engines.base import T, U
from lfm_spark.engines.resources import get_machine_cores


def map_in_threads(function: Callable[[T], U], values: Sequence[T], thread_count: int | None = None) -> list[U]:
    """Return the results in the order of `values`. By default, there is a thread for each core."""
    if len(values) == 1:
        return [function(values[0])]
    with ThreadPoolExecutor(get_machine_cores() if thread_count is None else max(thread_count, 1)) as pool:
        return list(pool.map(function, values))


def map_with_serial_blas(function: Callable[[T], U], values: Sequence[T], thread_count: int | None = None) -> list[U]:
    """Like `map_in_threads`, with BLAS limited to the calling thread, so that rounding does not depend on the cores."""
    from lfm_spark.kernels.jit import limit_blas_threads

    def apply_function(value: T) -> U:
        with limit_blas_threads():
            return function(value)

    return map_in_threads(apply_function, values, thread_count)

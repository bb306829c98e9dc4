"""The process-wide limit on BLAS threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_info

from lfm_spark.kernels.jit import limit_blas_threads


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_limit_lasts_until_last_thread_exits():
    with limit_blas_threads():  # loads every BLAS, and must leave no limit on this long-lived thread
        pass
    original_counts = get_thread_counts()
    if original_counts == {1}:
        pytest.skip("BLAS has one thread even without the limit")
    first_stack = ExitStack()
    second_stack = ExitStack()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first_stack.enter_context, limit_blas_threads()).result()
        assert first_thread.submit(get_thread_counts).result() == {1}
        second_thread.submit(second_stack.enter_context, limit_blas_threads()).result()
        first_thread.submit(first_stack.close).result()
        assert second_thread.submit(get_thread_counts).result() == {1}
        second_thread.submit(second_stack.close).result()
    assert get_thread_counts() == original_counts

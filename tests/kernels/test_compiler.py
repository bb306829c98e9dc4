"""The kernel compiler gives the results and types of Numba's default pipeline."""

import numba
import numpy as np
import pytest

from lfm_spark.kernels.jit import compile_inline, compile_kernel


def select_and_truncate(first, second):
    return min(first, second), max(first, second), int(second)


def allocate_arrays(size):
    uninitialized = np.empty((size, 2), np.uint8)
    uninitialized[:] = 7
    filled = (np.full(size, np.nan), np.full((2, size), -1, np.int32), np.ones((size, 1, 2), np.float32))
    return uninitialized, np.zeros(size), np.zeros(size, np.bool_), filled[0], filled[1], filled[2]


def copy_elements(matrix, row, column):
    matrix[0, 0] = matrix[row, column]
    matrix[column, row] = matrix[row][1]
    matrix[1, 1] = 2.75


def assert_identical(actual_values, expected_values):
    for actual, expected in zip(actual_values, expected_values, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_min_max_and_int_match_numba():
    kernel = compile_kernel(select_and_truncate)
    reference = numba.njit(select_and_truncate)
    for arguments in [(3, -2), (-2, 3), (np.nan, 1.5), (np.float32(1), -2.75), (np.uint32(2**32 - 1), np.uint32(1))]:
        assert_identical(kernel(*arguments), reference(*arguments))


def test_allocations_match_numpy():
    kernel = compile_kernel(allocate_arrays)
    for size in (0, 37):
        assert_identical(kernel(size), allocate_arrays(size))
    with pytest.raises(ValueError, match="negative dimensions"):
        kernel(-1)


@pytest.mark.parametrize(("dtype", "order", "step"), [(np.int32, "C", 1), (np.bool_, "F", 1), (np.float32, "C", 2)])
def test_element_access_matches_numpy(dtype, order, step):
    kernel = compile_kernel(copy_elements)
    for indices in [(-1, -2), (np.uint8(2), np.int32(-1))]:
        actual, expected = (np.array(np.arange(48).reshape(6, 8) % 5, dtype, order=order) for _ in range(2))
        kernel(actual[::step], *indices)
        copy_elements(expected[::step], *indices)
        np.testing.assert_array_equal(actual, expected)


@compile_inline
def add_one(value):
    return value + 1


def test_inline_function_is_compiled_for_each_type_and_callable_from_python():
    kernel = compile_kernel(lambda: (add_one(2**60), add_one(0.5)))
    assert kernel() == (2**60 + 1, 1.5) == (add_one(2**60), add_one(0.5))

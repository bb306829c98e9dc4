"""Search, addition and transposition of CSR matrices, given as (indptr, items, values)."""

import numpy as np

from lfm_spark.kernels.jit import compile_inline, compile_kernel


@compile_inline
def find_sorted(values: np.ndarray, start: int, stop: int, target: int) -> int:
    """Return the index of `target` in the ascending `values[start:stop]`, or -1."""
    low = start
    high = stop
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle
    return low if low < stop and values[low] == target else -1


@compile_kernel
def search_entries(indptr: np.ndarray, items: np.ndarray, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the entry index of each (`rows[k]`, `targets[k]`), or -1. Each row's items must ascend."""
    entries = np.empty(len(rows), np.int64)
    for k in range(len(rows)):
        entries[k] = find_sorted(items, indptr[rows[k]], indptr[rows[k] + 1], targets[k])
    return entries


@compile_kernel
def match_entries(
    indptr: np.ndarray, items: np.ndarray, target_indptr: np.ndarray, targets: np.ndarray, item_count: int
) -> np.ndarray:
    """Return, for each entry of a second CSR pattern, the first one's entry with the same row and item, or -1."""
    entries = np.empty(len(targets), np.int64)
    latest_entry = np.full(item_count, -1, np.int64)  # by item; one before the row's start is of an earlier row
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            latest_entry[items[entry]] = entry
        for k in range(target_indptr[row], target_indptr[row + 1]):
            entry = latest_entry[targets[k]]
            entries[k] = entry if entry >= indptr[row] else -1
    return entries


@compile_kernel
def add_matrices(
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    other_indptr: np.ndarray,
    other_items: np.ndarray,
    other_values: np.ndarray,
    item_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sum of two matrices. The items of a row are in no particular order."""
    sum_indptr = np.zeros(len(indptr), np.int64)
    sum_items = np.empty(len(items) + len(other_items), np.int32)
    sum_values = np.empty(len(sum_items), np.float32)
    latest_entry = np.full(item_count, -1, np.int64)  # by item; one before the row's start is of an earlier row
    end = 0
    for row in range(len(indptr) - 1):
        for entry in range(other_indptr[row], other_indptr[row + 1]):
            latest_entry[other_items[entry]] = end
            sum_items[end] = other_items[entry]
            sum_values[end] = other_values[entry]
            end += 1
        for entry in range(indptr[row], indptr[row + 1]):
            item = items[np.uint64(entry)]
            existing = latest_entry[np.uint64(item)]
            if existing >= sum_indptr[row]:
                sum_values[existing] += values[np.uint64(entry)]
            else:
                sum_items[np.uint64(end)] = item
                sum_values[np.uint64(end)] = values[np.uint64(entry)]
                end += 1
        sum_indptr[row + 1] = end
    return sum_indptr, sum_items[:end], sum_values[:end]


@compile_kernel
def transpose_sparse(
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    item_indptr: np.ndarray,
    rows: np.ndarray,
    transposed_values: np.ndarray,
) -> None:
    """Fill the CSC form: item i gets `rows` and `transposed_values` from `item_indptr[i]` to `item_indptr[i + 1]`.

    `item_indptr` must be passed as zeros, two more than there are items.
    """
    for entry in range(len(items)):
        item_indptr[items[entry] + 2] += 1
    for item in range(2, len(item_indptr)):
        item_indptr[item] += item_indptr[item - 1]
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            target = item_indptr[items[entry] + 1]
            rows[target] = row
            transposed_values[target] = values[entry]
            item_indptr[items[entry] + 1] = target + 1


@compile_kernel
def add_columns(
    scores: np.ndarray, items: np.ndarray, item_indptr: np.ndarray, rows: np.ndarray, values: np.ndarray
) -> None:
    """Add a CSC matrix to the dense (rows, len(items)) `scores`, whose columns are `items`."""
    for column in range(len(items)):
        for entry in range(item_indptr[items[column]], item_indptr[items[column] + 1]):
            scores[rows[entry], column] += values[entry]

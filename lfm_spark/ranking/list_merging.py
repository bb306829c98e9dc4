"""Combining lists that have a CSR row for each user, with the best item first."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.data.ids import compute_offsets
from lfm_spark.data.sparse import CsrMatrix

if TYPE_CHECKING:
    from lfm_spark.kernels.top_k import TopKHeap

_MAX_SCORE = np.finfo(np.float32).max


def interleave_groups(group_lists: list[CsrMatrix]) -> tuple[CsrMatrix, np.ndarray]:
    """Concatenate each user's rows of all `group_lists`. Also return the int32 group index of each entry."""
    group_count = len(group_lists)
    lengths = np.column_stack([np.diff(lists.indptr) for lists in group_lists])  # (users, groups)
    offsets = compute_offsets(lengths.ravel())
    items = np.empty(offsets[-1], np.int32)
    scores = np.empty(offsets[-1], np.float32)
    for group, lists in enumerate(group_lists):
        shifts = offsets[group:-1:group_count] - lists.indptr[:-1]
        destinations = np.repeat(shifts, lengths[:, group]) + np.arange(lists.indptr[-1])
        items[destinations] = lists.indices
        scores[destinations] = lists.values
    group_indices = np.repeat(np.tile(np.arange(group_count, dtype=np.int32), len(lengths)), lengths.ravel())
    return CsrMatrix(offsets[::group_count], items, scores), group_indices


def _get_users(lists: CsrMatrix) -> np.ndarray:
    return np.repeat(np.arange(len(lists.indptr) - 1), np.diff(lists.indptr))


def _encode_entries(lists: CsrMatrix) -> np.ndarray:
    """Return an int64 key of each entry's user and item."""
    return _get_users(lists) << 32 | lists.indices


def merge_reserved_rows(heap: TopKHeap, reserved: CsrMatrix, best: CsrMatrix) -> CsrMatrix:
    """Return all of `reserved` with as many of `best` as the empty `heap` has room for, ordered by score."""
    merged, parts = interleave_groups([reserved, best])
    keys = _encode_entries(merged)
    is_distinct = (parts == 0) | ~np.isin(keys, _encode_entries(reserved))
    users = _get_users(merged)
    positions = np.arange(len(users)) - merged.indptr[users]
    shape = (len(merged.indptr) - 1, positions.max(initial=0) + 1)
    items = np.zeros(shape, np.int32)
    items[users, positions] = merged.indices
    priorities = np.full(shape, -np.inf, np.float32)
    priorities[users, positions] = np.where(parts == 0, _MAX_SCORE, np.where(is_distinct, merged.values, -np.inf))
    heap.push(0, priorities, items)
    selected = CsrMatrix(*heap.get_sorted())
    entries = np.flatnonzero(is_distinct & np.isin(keys, _encode_entries(selected)))
    entries = entries[np.lexsort((merged.indices[entries], -merged.values[entries], users[entries]))]
    return CsrMatrix(selected.indptr, merged.indices[entries], merged.values[entries])

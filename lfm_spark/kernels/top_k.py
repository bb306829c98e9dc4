"""Streaming top-k selection over batches of scores.

A heap entry is an int64 key that is larger for a better entry: the score's bits in the high half, and the inverted item
in the low half. One integer comparison thus orders by score and breaks ties, without a branch.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from lfm_spark.kernels.jit import compile_in_place_kernel, compile_inline
from lfm_spark.kernels.sparse import find_sorted

NO_ITEM = int(np.iinfo(np.int32).max)  # marks an empty heap position
_SCAN_WIDTH = 64  # scores that are compared with the threshold at once; most such groups contain no candidate
_SIGN_BIT = 1 << 31
_EMPTY_KEY = -0x7F800000 << 32  # of the score -inf and `NO_ITEM`
_SENTINEL_KEY = int(np.iinfo(np.int64).max)  # follows each heap, so that every parent has two children

HeapArrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]  # see `TopKHeap.get_arrays`


@compile_inline
def encode_key(score: np.float32, item: int) -> int:
    bits = np.int64(np.float32(score).view(np.int32))
    return int((bits if bits >= 0 else -(bits & NO_ITEM)) << 32 | NO_ITEM - item)


@compile_inline
def _decode_score(key: int) -> np.float32:
    bits = key >> 32
    return np.uint32(bits if bits >= 0 else -bits | _SIGN_BIT).view(np.float32)


@compile_inline
def _find_eviction_position(keys: np.ndarray, cap_group_ids: np.ndarray, cap_group: int, cap: int) -> int:
    """Return the heap position of the worst entry of `cap_group` if that group is full, or else the root."""
    count = 0
    worst = 0
    for position in range(len(keys) - 1):
        if keys[position] != _EMPTY_KEY and cap_group_ids[NO_ITEM - (keys[position] & NO_ITEM)] == cap_group:
            if count == 0 or keys[position] < keys[worst]:
                worst = position
            count += 1
    return worst if count >= cap else 0


@compile_inline
def _mark_candidates(scores: np.ndarray, row: int, start: int, threshold: np.float32) -> np.uint64:
    """Return a bit for each of up to `_SCAN_WIDTH` scores from the column `start` on that reach `threshold`."""
    mask = np.uint64(0)
    if start + _SCAN_WIDTH > scores.shape[1]:
        for offset in range(scores.shape[1] - start):
            mask |= np.uint64(scores[row, np.uint64(start + offset)] >= threshold) << np.uint64(offset)
        return mask
    has_candidate = np.int32(0)
    for offset in range(_SCAN_WIDTH):
        has_candidate |= np.int32(scores[row, np.uint64(start + offset)] >= threshold)
    if has_candidate:
        for offset in range(_SCAN_WIDTH):
            mask |= np.uint64(scores[row, np.uint64(start + offset)] >= threshold) << np.uint64(offset)
    return mask


@compile_inline
def get_threshold(heap: HeapArrays, row: int) -> np.float32:
    """Return the score that an entry must reach to enter the heap of `row`."""
    return _decode_score(heap[0][row, 0])


@compile_inline
def push_entry(heap: HeapArrays, row: int, score: np.float32, item: int) -> None:
    """Push one entry onto the heap of `row`, whose root is its worst entry, unless a rule or its score keeps it out."""
    keys, excluded_indptr, excluded_items, allowed, cap_group_ids, cap = heap
    key = encode_key(score, item)
    if key <= keys[row, 0] or score == -np.inf:
        return
    if len(allowed) and not allowed[row, item >> 3] >> (item & 7) & 1:
        return
    position = 0
    if cap and cap_group_ids[item] >= 0:
        position = _find_eviction_position(keys[row], cap_group_ids, cap_group_ids[item], cap)
        if key <= keys[row, position]:
            return
    if find_sorted(excluded_items, excluded_indptr[row], excluded_indptr[row + 1], item) >= 0:
        return
    while 2 * position + 2 < keys.shape[1]:  # sift down
        child = 2 * position + 1
        child += keys[row, np.uint64(child + 1)] < keys[row, np.uint64(child)]
        if key < keys[row, np.uint64(child)]:
            break
        keys[row, np.uint64(position)] = keys[row, np.uint64(child)]
        position = child
    keys[row, np.uint64(position)] = key


@compile_in_place_kernel
def _push_scores(scores: np.ndarray, items: np.ndarray, heap: HeapArrays) -> None:
    """Push each row of `scores` onto that row's heap. `items` may have one shared row.

    Exclusions are looked up only for scores that reach the threshold, so a long history does not slow other rows.
    """
    for row in range(len(scores)):
        item_row = row if len(items) > 1 else 0
        for start in range(0, scores.shape[1], _SCAN_WIDTH):
            mask = _mark_candidates(scores, row, start, get_threshold(heap, row))
            while mask:
                column = np.uint64(start) + trailing_zeros(mask)
                mask &= mask - np.uint64(1)
                push_entry(heap, row, scores[row, column], items[item_row, column])


def _decode_items(keys: np.ndarray) -> np.ndarray:
    return np.asarray(NO_ITEM - keys.astype(np.int32))


def _decode_scores(keys: np.ndarray) -> np.ndarray:
    bits = keys >> 32
    return np.where(bits >= 0, bits, -bits | _SIGN_BIT).astype(np.uint32).view(np.float32)


class TopKHeap:
    """The `k` best items of each row so far. Ties go to the lower item index, whatever the order of the pushes.

    Row r may not have the ascending `excluded_items[indptr[r]:indptr[r + 1]]`. With a `cap`, at most that many items
    of a row have the same value in the int32 (items,) `cap_group_ids`, unless it is -1. With the uint8
    (rows, items / 8) bitsets `allowed`, a row may have only the items whose bit is set.
    """

    def __init__(
        self,
        k: int,
        indptr: np.ndarray,
        excluded_items: np.ndarray,
        cap_group_ids: np.ndarray | None = None,
        cap: int = 0,
        allowed: np.ndarray | None = None,
    ) -> None:
        self.allowed = np.zeros((0, 0), np.uint8) if allowed is None else allowed
        self.indptr = np.asarray(indptr, np.int64)
        self.excluded_items = np.require(excluded_items, np.int32, "W")
        self.cap_group_ids = np.zeros(0, np.int32) if cap_group_ids is None else cap_group_ids
        self.cap = cap
        self._keys = np.full((len(indptr) - 1, k + 1), _EMPTY_KEY, np.int64)
        self._keys[:, -1] = _SENTINEL_KEY

    def push(self, first_row: int, scores: np.ndarray, items: np.ndarray) -> None:
        """Add float32 (rows, columns) `scores` to the rows from `first_row` on. A score of -inf is ignored.

        `items` is int32 (columns,), or (rows, columns).
        """
        _push_scores(scores, np.atleast_2d(items), self.get_arrays(first_row))

    def get_arrays(self, first_row: int = 0) -> HeapArrays:
        """Return the rows from `first_row` on, for a kernel that calls `push_entry`."""
        excluded = (self.indptr[first_row:], self.excluded_items)
        return self._keys[first_row:], *excluded, self.allowed[first_row:], self.cap_group_ids, self.cap

    def get_items(self) -> np.ndarray:
        """Return the int32 (rows, k) items in no particular order, with `NO_ITEM` in empty positions."""
        return _decode_items(self._keys[:, :-1])

    def get_items_within_gap(self, rank: int, score_gap: float) -> np.ndarray:
        """Return `get_items()` without those that are more than `score_gap` below their row's `rank`-th best score."""
        keys = np.sort(self._keys[:, :-1], axis=1)
        scores = _decode_scores(keys)
        floors = scores[:, -min(rank, scores.shape[1]), None] - np.float32(score_gap)
        return np.where(scores >= floors, _decode_items(keys), NO_ITEM)

    def get_sorted(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the CSR (indptr, items, scores), with each row's best item first and without padding."""
        keys = np.sort(self._keys[:, :-1], axis=1)[:, ::-1]
        is_filled = keys != _EMPTY_KEY
        keys = keys[is_filled]
        return np.concatenate([[0], np.cumsum(is_filled.sum(axis=1))]), _decode_items(keys), _decode_scores(keys)

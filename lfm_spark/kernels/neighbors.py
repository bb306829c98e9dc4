"""Loops that compare each user's candidates with the user's recent items."""

import math

import numpy as np

from lfm_spark.kernels.features import RECENT_ITEM_COUNT
from lfm_spark.kernels.jit import compile_kernel
from lfm_spark.kernels.simd import compute_dot_product, prefetch

_MIN_NEIGHBOR_WEIGHT = np.float32(0.2)  # of the newest item's recency weight, which leaves about ten neighbors
_PREFETCH_DISTANCE = 3  # candidates


@compile_kernel
def compute_profile_cosines(
    history: tuple[np.ndarray, ...],
    matrix: tuple[np.ndarray, ...],
    column_count: int,
    candidate_indptr: np.ndarray,
    candidates: np.ndarray,
) -> np.ndarray:
    """Return the float32 (2, candidates) cosine of each candidate's row of `matrix` with its user's two profiles.

    `history` is the CSR (indptr, items, (pairs, 2) weights) by user, and `matrix` is CSR by item. A profile is the
    weighted sum of the rows of a user's items.
    """
    indptr, items, weights = history
    row_indptr, columns, values = matrix
    cosines = np.zeros((2, len(candidates)), np.float32)
    profiles = np.zeros(column_count, np.complex64)  # one load gets both profiles
    for user in range(len(indptr) - 1):
        for pair in range(indptr[user], indptr[user + 1]):
            fast = weights[pair, 0]
            slow = weights[pair, 1]
            if slow:
                for entry in range(np.uint64(row_indptr[items[pair]]), np.uint64(row_indptr[items[pair] + 1])):
                    profiles[np.uint64(columns[entry])] += complex(fast * values[entry], slow * values[entry])
        for k in range(candidate_indptr[user], candidate_indptr[user + 1]):
            prefetch(row_indptr, candidates[min(k + 2 * _PREFETCH_DISTANCE, len(candidates) - 1)], 1)
            upcoming_entry = row_indptr[candidates[min(k + _PREFETCH_DISTANCE, len(candidates) - 1)]]
            prefetch(columns, upcoming_entry, 96)
            prefetch(values, upcoming_entry, 96)
            fast = np.float32(0)
            slow = np.float32(0)
            squared_norm = np.float32(1e-20)
            for entry in range(np.uint64(row_indptr[candidates[k]]), np.uint64(row_indptr[candidates[k] + 1])):
                profile = profiles[np.uint64(columns[entry])]
                fast += profile.real * values[entry]
                slow += profile.imag * values[entry]
                squared_norm += values[entry] * values[entry]
            cosines[0, k] = fast / math.sqrt(squared_norm)
            cosines[1, k] = slow / math.sqrt(squared_norm)
        fast = np.float32(1e-20)
        slow = np.float32(1e-20)
        for pair in range(indptr[user], indptr[user + 1]):
            if weights[pair, 1]:
                for entry in range(np.uint64(row_indptr[items[pair]]), np.uint64(row_indptr[items[pair] + 1])):
                    profile = profiles[np.uint64(columns[entry])]
                    fast += profile.real * profile.real
                    slow += profile.imag * profile.imag
                    profiles[np.uint64(columns[entry])] = 0
        for k in range(candidate_indptr[user], candidate_indptr[user + 1]):
            cosines[0, k] /= math.sqrt(fast)
            cosines[1, k] /= math.sqrt(slow)
    return cosines


@compile_kernel
def compute_neighbor_scores(
    history: tuple[np.ndarray, ...], vectors: np.ndarray, candidate_indptr: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Compare each candidate with its user's most recent items, and return float32 (3, candidates).

    The rows are the cosine with the newest item, the largest cosine, and the recency-weighted sum of cosine^8.
    `history` is the CSR (indptr, items, recency weights) by user. An item is not its own neighbor.
    """
    indptr, items, weights = history
    scores = np.zeros((3, len(candidates)), np.float32)
    cosines = np.empty(len(candidates), np.float32)
    for user in range(len(indptr) - 1):
        max_weight = np.float32(0)
        for pair in range(indptr[user], indptr[user + 1]):
            max_weight = max(max_weight, weights[pair])
        neighbor_count = 0
        newest_count = 0
        for pair in range(indptr[user], indptr[user + 1]):
            if weights[pair] > _MIN_NEIGHBOR_WEIGHT * max_weight and neighbor_count < RECENT_ITEM_COUNT:
                neighbor_count += 1
                is_newest = weights[pair] == max_weight
                newest_count += is_newest
                item = items[pair]
                weight = weights[pair]
                newest_share = np.float32(is_newest / max(newest_count, 1))
                user_candidates = range(np.uint64(candidate_indptr[user]), np.uint64(candidate_indptr[user + 1]))
                for k in user_candidates:
                    cosines[k] = compute_dot_product(vectors, item, vectors, candidates[k])
                for k in user_candidates:  # a separate loop, which vectorizes
                    cosine = max(cosines[k], np.float32(0)) * np.float32(candidates[k] != item)
                    scores[0, k] += (cosine - scores[0, k]) * newest_share
                    scores[1, k] = max(scores[1, k], cosine)
                    fourth_power = (cosine * cosine) * (cosine * cosine)
                    scores[2, k] += weight * (fourth_power * fourth_power)
    return scores

"""Top-k selection that scores each user against only a few clusters of the catalog."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lfm_spark.kernels.jit import compile_in_place_kernel, compile_inline
from lfm_spark.kernels.simd import dot, load_vector, prefetch
from lfm_spark.kernels.top_k import NO_ITEM, HeapArrays, encode_key, get_threshold, push_entry

_PREFETCH_DISTANCE = 8  # items
_LEADING_CLUSTER_COUNT = 3  # these are scanned in the order of their estimates, which raises the threshold early


@compile_inline
def _find_maximum(matrix: np.ndarray, row: int) -> int:
    """Return the column of the largest entry of a row."""
    best = encode_key(matrix[row, 0], 0)
    for column in range(matrix.shape[1]):  # unlike a comparison of floats, this vectorizes
        best = max(best, encode_key(matrix[row, np.uint64(column)], column))
    return int(NO_ITEM - (best & NO_ITEM))


@functools.cache
def get_cluster_kernel(factor_count: int) -> Callable[..., int]:
    """Return the kernel specialized for `factor_count`."""

    def search_clusters(
        queries: np.ndarray,
        estimates: np.ndarray,
        sparse_scores: tuple[np.ndarray, ...],
        clusters: tuple[np.ndarray, ...],
        buffers: tuple[np.ndarray, ...],
        heap: HeapArrays,
        leader_heap: HeapArrays,
        score_gap: np.float32,
    ) -> int:
        """Push each user's entries of the CSR `sparse_scores`, and then the clusters that may improve `heap`.

        `estimates` is the (users, clusters) best score to expect, and is overwritten. `clusters` has the arrays of
        `ItemClusters` from `indptr` on. `buffers` are float32 (sparse entries,) and (positions,) of false. Scores more
        than `score_gap` below the sparse entries that fill `leader_heap` are skipped. Returns the items scanned.
        """
        indptr, item_by_position, position_by_item, factors, offsets = clusters
        sparse_indptr, sparse_items, sparse_values = sparse_scores
        entry_scores, is_sparse = buffers
        scanned_count = 0
        for user in range(len(queries)):
            query = load_vector(queries, user, 0, factor_count)
            offset_row = np.uint64(queries[user, factor_count + 1] != 0)
            entries = range(np.uint64(sparse_indptr[user]), np.uint64(sparse_indptr[user + 1]))
            for entry in entries:
                upcoming_item = sparse_items[min(entry + _PREFETCH_DISTANCE, len(sparse_items) - 1)]
                prefetch(factors, max(position_by_item[upcoming_item], 0), factor_count)
                row = position_by_item[sparse_items[entry]]
                entry_scores[entry] = -np.inf
                if row >= 0:
                    is_sparse[row] = True
                    score = dot(query, load_vector(factors, row, 0, factor_count)) + offsets[offset_row, row]
                    entry_scores[entry] = score + sparse_values[entry]
            floor = np.float32(-np.inf)
            if score_gap < np.inf:
                for entry in entries:
                    push_entry(leader_heap, user, entry_scores[entry], sparse_items[entry])
                floor = get_threshold(leader_heap, user) - score_gap
            for entry in entries:
                if entry_scores[entry] >= floor:
                    push_entry(heap, user, entry_scores[entry], sparse_items[entry])
            threshold = max(get_threshold(heap, user), floor)
            for step in range(-_LEADING_CLUSTER_COUNT, estimates.shape[1]):
                cluster: Any = np.uint64(_find_maximum(estimates, user) if step < 0 else step)
                if not estimates[user, cluster] >= threshold or estimates[user, cluster] == -np.inf:
                    continue
                estimates[user, cluster] = -np.inf
                scanned_count += indptr[cluster + np.uint64(1)] - indptr[cluster]
                for position in range(np.uint64(indptr[cluster]), np.uint64(indptr[cluster + np.uint64(1)])):
                    score = dot(query, load_vector(factors, position, 0, factor_count)) + offsets[offset_row, position]
                    if score >= threshold and not is_sparse[position]:
                        push_entry(heap, user, score, item_by_position[position])
                        threshold = max(get_threshold(heap, user), floor)
            for entry in entries:
                is_sparse[max(position_by_item[sparse_items[entry]], 0)] = False
        return scanned_count

    return compile_in_place_kernel(search_clusters)

"""Top-k selection over score matrices that are too large to hold at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lfm_spark.data.interactions import USER_BATCH_SIZE
from lfm_spark.data.sparse import CsrMatrix

_CACHED_SCORE_COUNT = USER_BATCH_SIZE * 1024  # fits in one core's cache
_DENSE_SCORE_COUNT = 1 << 22

# (first row, int32 (columns,) column indices, float32 (rows, columns) scores); minus infinity is no candidate
ScoreBlock = tuple[int, np.ndarray, np.ndarray]


def normalize_rows(matrix: np.ndarray) -> np.ndarray:
    """Scale each nonzero row to length 1."""
    return np.asarray(matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), np.float32(1e-20)))


def iterate_product_blocks(queries: np.ndarray, vectors: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield `queries @ vectors.T` in ranges of columns. Each block overwrites the previous one."""
    width = max(min(_CACHED_SCORE_COUNT // max(len(queries), 1), len(vectors)), 1)
    buffer = np.empty(len(queries) * width, np.float32)
    for first in range(0, len(vectors), width):
        columns = vectors[first : first + width]
        block = buffer[: len(queries) * len(columns)].reshape(len(queries), len(columns))
        yield slice(first, first + len(columns)), np.matmul(queries, columns.T, out=block)


def score_by_inner_product(queries: np.ndarray, vectors: np.ndarray, columns: np.ndarray) -> Iterator[ScoreBlock]:
    """Yield the blocks of `queries @ vectors.T`. `columns` has the index to report for each of `vectors`."""
    for first in range(0, len(queries), USER_BATCH_SIZE):
        for column_range, scores in iterate_product_blocks(queries[first : first + USER_BATCH_SIZE], vectors):
            yield first, columns[column_range], scores


def score_by_rows(
    compute_scores: Callable[[slice], np.ndarray], row_count: int, columns: np.ndarray
) -> Iterator[ScoreBlock]:
    """Yield the blocks of a matrix that `compute_scores(rows)` returns. Only positive scores are candidates."""
    step = max(_DENSE_SCORE_COUNT // len(columns), 1)
    for first in range(0, row_count, step):
        scores = compute_scores(slice(first, first + step)).astype(np.float32, copy=False)
        scores[scores <= 0] = -np.inf
        yield first, columns, scores


def select_top_k(
    blocks: Iterable[ScoreBlock], row_count: int, k: int, excluded: tuple[np.ndarray, np.ndarray] | None = None
) -> CsrMatrix:
    """Return each row's `k` best columns with their scores, best first. Ties go to the lower column.

    `excluded` is the (indptr, ascending columns) that each row may not have.
    """
    from lfm_spark.kernels.jit import limit_blas_threads
    from lfm_spark.kernels.top_k import TopKHeap

    heap = TopKHeap(max(k, 1), *(excluded or (np.zeros(row_count + 1, np.int64), np.zeros(0, np.int32))))
    with limit_blas_threads():
        for first, columns, scores in blocks:
            heap.push(first, scores, columns)
    return CsrMatrix(*heap.get_sorted())

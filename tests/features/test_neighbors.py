"""The similarities between candidates and a history, against brute force."""

import numpy as np
from scipy import sparse

from lfm_spark.kernels.neighbors import compute_neighbor_scores, compute_profile_cosines

INDPTR = np.array([0, 3, 3, 5])
ITEMS = np.array([0, 2, 5, 1, 2], np.int32)
WEIGHTS = np.array([[0.1, 0.3], [0.7, 0.4], [0.2, 0.3], [0.5, 0.5], [0.5, 0.5]], np.float32)
CANDIDATE_INDPTR = np.array([0, 6, 12, 18])
CANDIDATES = np.tile(np.arange(6, dtype=np.int32), 3)


def normalize_rows(matrix):
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-9)


def test_profile_cosines_equal_dense_computation():
    rng = np.random.default_rng(0)
    dense = (rng.random((6, 9)) * (rng.random((6, 9)) < 0.5) * (np.arange(6) != 4)[:, None]).astype(np.float32)
    matrix = sparse.csr_array(dense)
    arrays = (matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data)
    actual = compute_profile_cosines((INDPTR, ITEMS, WEIGHTS), arrays, 9, CANDIDATE_INDPTR, CANDIDATES)
    for decay in range(2):
        profiles = sparse.csr_array((WEIGHTS[:, decay], ITEMS, INDPTR), (3, 6)) @ dense
        np.testing.assert_allclose(
            actual[decay], (normalize_rows(profiles) @ normalize_rows(dense).T).ravel(), atol=1e-6
        )


def test_neighbor_scores_equal_dense_computation():
    vectors = normalize_rows(np.random.default_rng(0).normal(0.3, 1, (6, 4))).astype(np.float32)
    cosines = np.maximum(vectors @ vectors.T, 0) * (1 - np.eye(6))
    weights = np.ascontiguousarray(WEIGHTS[:, 1])
    actual = compute_neighbor_scores((INDPTR, ITEMS, weights), vectors, CANDIDATE_INDPTR, CANDIDATES)
    first = [cosines[2], cosines[[0, 2, 5]].max(axis=0), weights[:3] @ cosines[[0, 2, 5]] ** 8]
    tied = [cosines[1:3].mean(axis=0), cosines[1:3].max(axis=0), weights[3:] @ cosines[1:3] ** 8]
    np.testing.assert_allclose(actual, np.hstack([first, np.zeros((3, 6)), tied]), atol=1e-6)

"""Two-level k-means, whose cost is far below points x clusters."""

import math

import numpy as np

from lfm_spark.data.ids import group_rows
from lfm_spark.engines.threads import map_with_serial_blas

_ITERATIONS = 4
_TRAINING_POINTS_PER_CLUSTER = 64
_CACHED_PRODUCT_COUNT = 1 << 18
_MAX_REFINEMENT_PRODUCTS = 200_000_000


def _assign_points(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index of each point's nearest centroid."""
    half_squared_norms = (centroids**2).sum(axis=1) / 2
    labels = []
    for batch in np.array_split(points, math.ceil(len(points) * len(centroids) / _CACHED_PRODUCT_COUNT)):
        products = batch @ centroids.T
        products -= half_squared_norms
        labels.append(products.argmax(axis=1))
    return np.concatenate(labels)


def _assign_points_in_threads(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, math.isqrt(len(centroids)))
    return np.concatenate(map_with_serial_blas(lambda part: _assign_points(part, centroids), parts))


def compute_centroids(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean of the points of each label that occurs."""
    from scipy import sparse

    sizes = np.bincount(labels)
    weights = (1 / sizes[labels]).astype(np.float32)
    return np.asarray(sparse.csc_array((weights, labels, np.arange(len(points) + 1))) @ points)[sizes > 0]


def _fit_centroids(points: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return up to `cluster_count` centroids of a sample of the float32 `points`."""
    order = np.random.default_rng(0).permutation(len(points))
    sample = points[order[: cluster_count * _TRAINING_POINTS_PER_CLUSTER]]
    centroids = sample[:cluster_count]
    for _ in range(_ITERATIONS):
        centroids = compute_centroids(sample, _assign_points(sample, centroids))
    return centroids


def cluster_points(points: np.ndarray, cluster_count: int) -> list[np.ndarray]:
    """Return the ascending row indices of each of about `cluster_count` clusters of the float32 `points`."""
    from lfm_spark.kernels.jit import limit_blas_threads

    branch_count = math.isqrt(cluster_count)
    with limit_blas_threads():
        branch_labels = _assign_points_in_threads(points, _fit_centroids(points, branch_count))

    def split_branch(rows: np.ndarray) -> list[np.ndarray]:
        branch = points[rows]
        centroids = _fit_centroids(branch, math.ceil(cluster_count * len(rows) / len(points)))
        return [rows[leaf] for leaf in group_rows(_assign_points(branch, centroids), len(centroids)) if len(leaf)]

    branches = map_with_serial_blas(split_branch, list(filter(len, group_rows(branch_labels, branch_count))))
    clusters = [leaf for branch in branches for leaf in branch]
    if len(points) * len(clusters) > _MAX_REFINEMENT_PRODUCTS:
        return clusters
    centroids = np.array([points[rows].mean(axis=0) for rows in clusters])
    labels = _assign_points_in_threads(points, centroids)  # rejoins the clusters that the first level has cut
    return list(filter(len, group_rows(labels, len(clusters))))

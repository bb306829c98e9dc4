"""An inverted file index: the catalog in clusters, of which a user is scored against only the most promising."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import compute_offsets, search_sorted_ids
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.retrieval.k_means import cluster_points, compute_centroids
from lfm_spark.retrieval.scorer import QueryBatch

if TYPE_CHECKING:
    from lfm_spark.kernels.top_k import TopKHeap

_ITEMS_PER_CLUSTER = 48
_MAX_CLUSTER_COUNT = 16_384
_MIN_RELATIVE_RADIUS = 0.1  # of the factors' norm, since a cluster's best item can be far outside its radius


class ItemClusters(NamedTuple):
    """Cluster c has the *positions* `indptr[c]:indptr[c + 1]`. Create it with `build_item_clusters`."""

    centroids: np.ndarray  # float32 (clusters, factors + 3): the mean factors, the largest offsets, and the radius
    indptr: np.ndarray  # int64 (clusters + 1,)
    item_by_position: np.ndarray  # int32 catalog indices
    position_by_item: np.ndarray  # int32 (items,), or -1 for an item that is in no cluster
    factors: np.ndarray  # float32 (positions, factors)
    offsets: np.ndarray  # float32 (2, positions): the biases, and the fallback scores

    def push_best_items(
        self, heap: TopKHeap, batch: QueryBatch, margin: float, cutoff: tuple[TopKHeap, float] | None = None
    ) -> int:
        """Push the sparse entries of `batch`, and each cluster whose estimate reaches the threshold of the heap.

        An estimate is the centroid's score plus `margin` x the query's norm x the radius. For a user without an
        embedding it is an exact bound. A heap that is not full has no threshold. `cutoff` is an empty heap and a
        gap: scores that are further below the best entries that fit in it may be skipped. Returns the items scanned.
        """
        from lfm_spark.kernels.clusters import get_cluster_kernel

        queries = batch.queries
        margins = np.linalg.norm(queries[:, :-2], axis=1) * np.float32(margin)
        estimates = np.column_stack([queries, margins]) @ self.centroids.T
        sparse_scores = batch.sparse_scores or CsrMatrix(
            np.zeros(len(queries) + 1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32)
        )
        buffers = (np.empty(len(sparse_scores.indices), np.float32), np.zeros(len(self.factors), bool))
        leader_heap, score_gap = cutoff or (heap, np.inf)
        heaps = (heap.get_arrays(), leader_heap.get_arrays())
        kernel = get_cluster_kernel(self.factors.shape[1])
        return kernel(queries, estimates, tuple(sparse_scores), tuple(self[1:]), buffers, *heaps, np.float32(score_gap))


class _ClusterLayout(NamedTuple):
    """The part of `ItemClusters` that stays valid when the biases change."""

    sizes: np.ndarray  # (clusters,)
    means: np.ndarray  # float32 (clusters, factors)
    radii: np.ndarray  # (clusters,)
    item_by_position: np.ndarray
    factors: np.ndarray

    def attach_offsets(self, vectors: np.ndarray) -> ItemClusters:
        """Return the clusters with the biases and the fallback scores of a scorer's `vectors`."""
        indptr = compute_offsets(self.sizes)
        position_by_item = np.full(len(vectors), -1, np.int32)
        position_by_item[self.item_by_position] = np.arange(len(self.item_by_position))
        offsets = np.ascontiguousarray(vectors[:, -2:].T).take(self.item_by_position, axis=1)
        max_offsets = np.maximum.reduceat(offsets, indptr[:-1], axis=1).T
        centroids = np.column_stack([self.means, max_offsets, self.radii]).astype(np.float32)
        return ItemClusters(centroids, indptr, self.item_by_position, position_by_item, self.factors, offsets)


def _build_layout(vectors: np.ndarray, item_indices: np.ndarray, bias_scale: float) -> _ClusterLayout:
    points = vectors[item_indices, :-1]
    points[:, -1] *= np.float32(bias_scale)
    members = cluster_points(points, min(math.ceil(len(points) / _ITEMS_PER_CLUSTER), _MAX_CLUSTER_COUNT))
    del points
    sizes = np.array([len(rows) for rows in members])
    item_by_position = item_indices[np.concatenate(members)]
    factors = vectors[item_by_position, :-2]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    means = compute_centroids(factors, labels)
    squared_norms = np.einsum("ij,ij->i", factors, factors)
    variances = np.maximum(np.bincount(labels, squared_norms) / sizes - (means**2).sum(axis=1), 0)
    radii = np.sqrt(variances) + _MIN_RELATIVE_RADIUS * np.sqrt(squared_norms.mean())
    return _ClusterLayout(sizes, means, radii, item_by_position, factors)


def build_item_clusters(vectors: np.ndarray, item_indices: np.ndarray, bias_scale: float) -> ItemClusters:
    """Cluster the rows `item_indices` of a scorer's `vectors` by their factors and their bias times `bias_scale`."""
    return _build_layout(vectors, item_indices, bias_scale).attach_offsets(vectors)


@dataclass
class ClusterCache:
    """Clusters a catalog once, for scorers that differ only in their biases and in added items."""

    _entry: tuple[pa.Array, _ClusterLayout] | None = None

    def get_clusters(self, ids: pa.Array, vectors: np.ndarray, bias_scale: float) -> ItemClusters:
        """Return clusters of all of the ascending `ids`, which include those of the first call."""
        if self._entry is None:
            self._entry = (ids, _build_layout(vectors, np.arange(len(ids), dtype=np.int32), bias_scale))
        cached_ids, layout = self._entry
        if len(ids) > len(cached_ids):
            item_indices = search_sorted_ids(cached_ids, ids)
            added = _build_layout(vectors, np.delete(np.arange(len(ids), dtype=np.int32), item_indices), bias_scale)
            layout = layout._replace(item_by_position=item_indices[layout.item_by_position])
            layout = _ClusterLayout(*map(np.concatenate, zip(layout, added, strict=True)))
        return layout.attach_offsets(vectors)

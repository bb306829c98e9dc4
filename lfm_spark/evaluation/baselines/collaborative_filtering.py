"""Distributed UserCF and ItemCF. Every task holds all the pairs, hence the size limit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import Dataset
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.evaluation.baselines.cosine_neighbors import find_nearest_rows, select_top_items, to_binary_matrix

_MAX_PAIRS = 20_000_000
_MAX_VECTORS = 200_000  # users for UserCF, and items for ItemCF


def find_size_violation(train: Dataset, by_item: bool) -> str | None:
    """Return the reason why `train` is too large for ItemCF (`by_item`) or UserCF, or None if it is not."""
    vector_count = len(train.summary.catalog) if by_item else train.summary.user_count
    if train.summary.pair_count <= _MAX_PAIRS and vector_count <= _MAX_VECTORS:
        return None
    return f"the data exceed its limit of {_MAX_PAIRS:,} pairs or {_MAX_VECTORS:,} {'items' if by_item else 'users'}"


class _GatheredMatrices(NamedTuple):
    partition: int
    matrices: list[sparse.csr_array]  # the binary (users, items) matrix of every partition


def _all_gather_matrices(train: Dataset) -> PartitionedCollection[_GatheredMatrices]:
    """Send each partition's matrix to every partition. The caller releases the result."""
    catalog = train.engine.broadcast(train.summary.catalog.ids)
    partition_count = train.partition_count

    def send_matrix(pairs: Interactions) -> list[tuple[int, sparse.csr_array]]:
        matrix = to_binary_matrix(pairs, catalog.value)
        return [(partition, matrix) for partition in range(partition_count)]

    return train.pairs.shuffle(send_matrix, _GatheredMatrices, partition_count)


@dataclass(frozen=True)
class ItemCF:
    """Scores an item by its summed similarity to the user's items that have it among their k nearest neighbors."""

    train: Dataset
    similarities: sparse.csr_array  # (items, items), with at most k entries in a row
    size_bytes: int

    def recommend_items(
        self, excluded_items: PartitionedCollection[Interactions], n: int
    ) -> PartitionedCollection[Interactions]:
        broadcast = self.train.engine.broadcast((self.train.summary.catalog.ids, self.similarities))

        def rank_partition(pairs: Interactions, excluded: Interactions) -> Interactions:
            catalog, similarities = broadcast.value
            matrix = to_binary_matrix(pairs, catalog)
            return select_top_items(matrix, similarities, excluded.select_users(pairs.users), catalog, n)

        return self.train.pairs.zip_with(excluded_items, rank_partition)


@contextmanager
def open_item_cf(train: Dataset, k: int) -> Iterator[ItemCF]:
    """Find each item's `k` nearest neighbors. Each task computes one slice of the items."""

    def find_neighbors(gathered: _GatheredMatrices) -> sparse.csr_array:
        items = sparse.vstack(gathered.matrices, format="csr").T.tocsr()
        rows = np.array_split(np.arange(items.shape[0]), len(gathered.matrices))[gathered.partition]
        return find_nearest_rows(items, rows, k)

    with _all_gather_matrices(train) as matrices:
        similarities = sparse.vstack(matrices.map(find_neighbors).collect(), format="csr")
    yield ItemCF(train, similarities, size_bytes=len(train.summary.catalog) * k * 8)


class _UserNeighbors(NamedTuple):
    similarities: sparse.csr_array  # (the partition's users, all users), with at most k entries in a row
    matrices: list[sparse.csr_array]  # as in `_GatheredMatrices`


@dataclass(frozen=True)
class UserCF:
    """Scores an item by the summed similarity of those of the user's k nearest neighbors who have it."""

    train: Dataset
    neighbors: PartitionedCollection[_UserNeighbors]
    size_bytes: int

    def recommend_items(
        self, excluded_items: PartitionedCollection[Interactions], n: int
    ) -> PartitionedCollection[Interactions]:
        catalog = self.train.engine.broadcast(self.train.summary.catalog.ids)

        def rank_partition(neighbors: _UserNeighbors, excluded: Interactions) -> Interactions:
            matrix = sparse.vstack(neighbors.matrices, format="csr")
            return select_top_items(neighbors.similarities, matrix, excluded, catalog.value, n)

        aligned = self.train.pairs.zip_with(excluded_items, lambda pairs, excluded: excluded.select_users(pairs.users))
        return self.neighbors.zip_with(aligned, rank_partition)


@contextmanager
def open_user_cf(train: Dataset, k: int) -> Iterator[UserCF]:
    """Find each user's `k` nearest neighbors, and keep them cached until exit."""

    def find_neighbors(gathered: _GatheredMatrices) -> _UserNeighbors:
        partition, matrices = gathered
        offsets = np.cumsum([0, *(matrix.shape[0] for matrix in matrices)])
        rows = np.arange(offsets[partition], offsets[partition + 1])
        return _UserNeighbors(find_nearest_rows(sparse.vstack(matrices, format="csr"), rows, k), matrices)

    with _all_gather_matrices(train) as matrices:
        neighbors = matrices.map(find_neighbors).cache("neighbors")
    with neighbors:
        yield UserCF(train, neighbors, size_bytes=train.summary.user_count * k * 8 + train.summary.pair_count * 4)

"""Splitting interactions into the cells of a grid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lfm_spark.data.id_index import IdIndex, build_id_index
from lfm_spark.data.ids import group_rows, hash_ids, narrow_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import ItemCatalog
from lfm_spark.errors import LFMError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.grid import Grid

NONDETERMINISTIC_INPUT_MESSAGE = (
    "The input returned different rows when Spark read it again after losing an executor. "
    "Write it to storage first, and run again."
)


@dataclass(frozen=True)
class Cell:
    """The pairs of one user partition and one item slice, sorted by user and then by item."""

    partition: int
    item_slice: int
    user_checksum: np.uint64  # of the partition's user ids
    users: np.ndarray  # (pairs,) rows in the partition, in the narrowest unsigned type
    items: np.ndarray  # (pairs,) rows in the slice, likewise
    values: np.ndarray | None  # float32 ratings or labels
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class ItemLayout:
    """The assignment of a catalog's items to the slices of a grid."""

    grid: Grid
    catalog: ItemCatalog
    ranks: np.ndarray  # int32 (items,), by descending popularity

    @staticmethod
    def from_catalog(grid: Grid, catalog: ItemCatalog) -> ItemLayout:
        return ItemLayout(grid, catalog, grid.rank_items(catalog.popularity))

    def get_slice_items(self, item_slice: int) -> Embeddings:
        """Return uninitialized embeddings for the items of a slice."""
        indices = self.slice_indices[item_slice]
        return Embeddings.create_for_items(item_slice, self.catalog.ids.take(indices), self.catalog.popularity[indices])

    @cached_property
    def slice_indices(self) -> list[np.ndarray]:
        """The catalog indices of each slice, ascending."""
        return group_rows(self.ranks % self.grid.slices, self.grid.slices)

    @cached_property
    def _id_index(self) -> IdIndex:
        return build_id_index(self.catalog.ids)

    @cached_property
    def _slice_rows(self) -> np.ndarray:
        """Each item's row in its slice. Rows ascend by id, as a user's pairs do."""
        rows = np.empty(len(self.ranks), np.int32)
        for indices in self.slice_indices:
            rows[indices] = np.arange(len(indices))
        return rows

    def split_into_cells(self, pairs: Interactions) -> Iterator[Cell]:
        """Yield one cell for each slice, including empty ones."""
        slice_count = self.grid.slices
        catalog_indices = self._id_index.find_indices(pairs.items)
        is_unknown = catalog_indices < 0
        if is_unknown.any() and is_unknown[pairs.item_indices].any():
            raise LFMError(NONDETERMINISTIC_INPUT_MESSAGE)
        user_checksum = hash_ids(pairs.users).sum()
        slices = narrow_indices(self.ranks[catalog_indices] % slice_count, slice_count)[pairs.item_indices]
        max_slice_size = len(self.ranks) // slice_count + 1
        items = narrow_indices(self._slice_rows[catalog_indices], max_slice_size)[pairs.item_indices]
        users = narrow_indices(pairs.user_indices, len(pairs.users))
        for item_slice, rows in enumerate(group_rows(slices, slice_count)):
            values = None if pairs.values is None else pairs.values[rows]
            weights = None if pairs.weights is None else pairs.weights[rows]
            yield Cell(pairs.partition, item_slice, user_checksum, users[rows], items[rows], values, weights)

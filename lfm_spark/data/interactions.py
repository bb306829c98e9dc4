"""The user-item pairs of one user partition, as a CSR matrix."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import compute_offsets, drop_unused_ids, find_indices, hash_ids, search_sorted_ids
from lfm_spark.kernels.hashing import mix_bits

NULL_TIMESTAMP = np.iinfo(np.int64).min  # a missing timestamp is older than any other
USER_BATCH_SIZE = 256  # users who are scored together


@dataclass(frozen=True)
class Interactions:
    """User k has the items `items[item_indices[indptr[k]:indptr[k + 1]]]`, which may be none.

    `users` and `items` ascend, and so do each user's item indices, except in ranked lists, where the best is first.
    The order thus depends on the ids alone, never on the files.
    """

    partition: int
    users: pa.Array
    items: pa.Array
    indptr: np.ndarray  # int64 (users + 1,)
    item_indices: np.ndarray  # (entries,) of any integer dtype
    values: np.ndarray | None = None  # float32: ratings, labels or scores
    timestamps: np.ndarray | None = None  # int64 microseconds since 1970
    weights: np.ndarray | None = None  # float32: None if all entries have the same weight

    ARRAYS: ClassVar[tuple[str, ...]] = ("values", "timestamps", "weights")  # optional, each of shape (entries,)

    @classmethod
    def create_empty(cls, partition: int, users: pa.Array, catalog: pa.Array) -> Self:
        """Return `users` without items. Only the type of `catalog` is used."""
        no_items = pa.array([], catalog.type)
        return cls(partition, users, no_items, np.zeros(len(users) + 1, np.int64), np.zeros(0, np.uint8))

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the optional arrays that are present, by name."""
        return {name: array for name in self.ARRAYS if (array := getattr(self, name)) is not None}

    @property
    def counts(self) -> np.ndarray:
        return self.indptr[1:] - self.indptr[:-1]

    @property
    def user_indices(self) -> np.ndarray:
        """The uint32 (entries,) user index of each pair."""
        return np.repeat(np.arange(len(self.users), dtype=np.uint32), self.counts)

    @property
    def positions(self) -> np.ndarray:
        """Each pair's position among its user's, from 0."""
        return np.arange(len(self.item_indices)) - np.repeat(self.indptr[:-1], self.counts)

    def find_item_indices(self, catalog: pa.Array) -> np.ndarray:
        """Return the index of each pair's item in `catalog`, or -1."""
        if self.items is catalog:
            return self.item_indices
        return np.asarray(find_indices(self.items, catalog)[self.item_indices])

    def reindex_items(self, catalog: pa.Array) -> Self:
        """Return the pairs whose item is in the ascending `catalog`, with int32 indices into it."""
        if self.items is catalog:
            return self
        if 2 * len(self.item_indices) < len(self.items):  # look up only the items in use
            item_indices = search_sorted_ids(self.items.take(self.item_indices), catalog)
        else:
            item_indices = search_sorted_ids(self.items, catalog)[self.item_indices]
        reindexed = replace(self, items=catalog, item_indices=item_indices)
        return reindexed.filter_rows(reindexed.item_indices >= 0)

    def drop_unused_items(self) -> Self:
        """Return the same pairs, with `items` reduced to those that occur."""
        items, item_indices = drop_unused_ids(self.items, self.item_indices)
        return replace(self, items=items, item_indices=item_indices)

    def sum_by_user(self, values: np.ndarray) -> np.ndarray:
        """Sum the (entries,) `values` of each user, giving (users,)."""
        cumulative_sums = np.cumsum(values)
        return np.diff(np.concatenate([np.zeros(1, cumulative_sums.dtype), cumulative_sums])[self.indptr])

    def filter_rows(self, is_kept: np.ndarray) -> Self:
        """Return the pairs where the boolean (entries,) mask is true, keeping every user."""
        if is_kept.all():
            return self
        return self._take_entries(self.users, self.sum_by_user(is_kept), is_kept)

    def select_users(self, users: pa.Array) -> Self:
        """Return the pairs of exactly `users`. An unknown user has no items."""
        return self if users is self.users else self.take_users(find_indices(users, self.users), users)

    def take_users(self, user_rows: np.ndarray, users: pa.Array | None = None) -> Self:
        """Return the pairs of the users at `user_rows`. If `users` gives their ids, -1 means an unknown user."""
        counts = np.where(user_rows >= 0, self.indptr[user_rows + 1] - self.indptr[user_rows], 0)
        users = self.users.take(user_rows) if users is None else users
        shift = np.repeat(self.indptr[user_rows] - compute_offsets(counts)[:-1], counts)
        return self._take_entries(users, counts, np.arange(len(shift)) + shift)

    def drop_empty_users(self) -> Self:
        """Return the same pairs, without the users who have no items."""
        has_items = self.counts > 0
        if has_items.all():
            return self
        return replace(
            self, users=self.users.filter(pa.array(has_items)), indptr=compute_offsets(self.counts[has_items])
        )

    def select_positive_labels(self) -> Self:
        """Return the labelled samples whose label is 1, without their values."""
        assert self.values is not None
        return replace(self.filter_rows(self.values > 0), values=None)

    def filter_items(self, catalog: pa.Array) -> Self:
        """Return the pairs whose item is in `catalog`, keeping their item indices."""
        if self.items is catalog:
            return self
        is_known = find_indices(self.items, catalog) >= 0
        return self if is_known.all() else self.filter_rows(is_known[self.item_indices])

    def iterate_batches(self, batch_size: int = USER_BATCH_SIZE) -> Iterator[tuple[slice, Self]]:
        """Yield the slice of user indices and the pairs of each batch of `batch_size` users."""
        if 0 < len(self.users) <= batch_size:
            yield slice(0, len(self.users)), self
            return
        for start in range(0, len(self.users), batch_size):
            user_slice = slice(start, min(start + batch_size, len(self.users)))
            indptr = self.indptr[start : user_slice.stop + 1]
            yield user_slice, self._take_entries(self.users[user_slice], np.diff(indptr), slice(indptr[0], indptr[-1]))

    def _take_entries(self, users: pa.Array, counts: np.ndarray, entries: np.ndarray | slice) -> Self:
        arrays: dict[str, Any] = {name: array[entries] for name, array in self.get_arrays().items()}
        item_indices = self.item_indices[entries]
        return replace(self, users=users, indptr=compute_offsets(counts), item_indices=item_indices, **arrays)

    def hash_histories(self) -> np.ndarray:
        """Return an int64 (users,) hash of each user's items, values and weights."""
        if len(self.item_indices) < len(self.items):
            hashes = hash_ids(self.items.take(self.item_indices))
        else:
            hashes = hash_ids(self.items)[self.item_indices]
        for array in (self.values, self.weights):
            if array is not None:
                hashes = mix_bits(hashes ^ array.view(np.uint32))
        return self.sum_by_user(hashes).view(np.int64)

    def contains_pairs(self, other: Interactions) -> np.ndarray:
        """Return a boolean mask of the entries of `other` that this matrix has too."""
        user_indices = other.user_indices
        if other.users is not self.users:
            user_indices = find_indices(other.users, self.users)[user_indices]
        item_indices = other.find_item_indices(self.items)
        keys = self.user_indices.astype(np.int64) * len(self.items) + self.item_indices
        keys = np.append(keys, np.iinfo(np.int64).max)  # a sentinel for queries above the last key
        queries = user_indices.astype(np.int64) * len(self.items) + item_indices
        is_match = keys[np.searchsorted(keys, queries)] == queries
        return np.asarray((user_indices >= 0) & (item_indices >= 0) & is_match)

    def get_timestamp_array(self) -> pa.Array | None:
        if self.timestamps is None:
            return None
        return pa.array(self.timestamps, pa.timestamp("us", "UTC"), self.timestamps == NULL_TIMESTAMP)

    def get_id_columns(self) -> list[pa.Array]:
        """Return the user key and the item key of each pair."""
        return [self.users.take(self.user_indices), self.items.take(self.item_indices)]

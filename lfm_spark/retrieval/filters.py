"""The items that single users may and may not be shown, in the form that top-k selection reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import USER_BATCH_SIZE, Interactions

if TYPE_CHECKING:
    from lfm_spark.kernels.top_k import TopKHeap


def create_bitsets(rows: np.ndarray, item_indices: np.ndarray, row_count: int, item_count: int) -> np.ndarray:
    """Return uint8 (row_count, item_count / 8), in which each of `rows` has the bit of its item, lowest bit first."""
    bitsets = np.zeros((row_count, -(-item_count // 8)), np.uint8)
    np.bitwise_or.at(bitsets, (rows, item_indices >> 3), (1 << (item_indices & 7)).astype(np.uint8))
    return bitsets


def merge_pairs(events: Events, catalog: pa.Array, pair_sets: Sequence[Interactions]) -> Interactions:
    """Return the union of `pair_sets`, which all have the users of `events` and are indexed by `catalog`."""
    user_offsets = np.arange(len(events.users) + 1) * len(catalog)
    key_runs = [
        user_offsets[:-1].repeat(pairs.indptr[1:] - pairs.indptr[:-1]) + pairs.item_indices for pairs in pair_sets
    ]
    keys = np.concatenate([np.zeros(0, np.int64), *key_runs])
    keys.sort(kind="stable")  # merges the sorted runs in linear time
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    keys = keys[is_first]
    item_indices = (keys % len(catalog)).astype(np.int32)
    return Interactions(events.partition, events.users, catalog, keys.searchsorted(user_offsets), item_indices)


class AllowedItems(NamedTuple):
    """The only items that each user may be shown.

    Without `item_sets`, `pairs` has those items, indexed by the catalog. With it, `pairs` has rows of `item_sets`, so
    that users share them, and a user may be shown the items of any of those rows.
    """

    pairs: Interactions
    item_sets: np.ndarray | None = None  # as `create_bitsets` returns

    def to_bitsets(self) -> np.ndarray:
        """Return a row of `create_bitsets` for each user."""
        pairs = self.pairs
        if self.item_sets is None:
            return create_bitsets(pairs.user_indices, pairs.item_indices, len(pairs.users), len(pairs.items))
        bitsets = np.zeros((len(pairs.users), self.item_sets.shape[1]), np.uint8)
        for user, row in zip(pairs.user_indices.tolist(), pairs.item_indices.tolist(), strict=True):
            bitsets[user] |= self.item_sets[row]
        return bitsets


# From users' events, which are indexed by the catalog, and their rows of a rule's table, if it has one.
ItemSelector = Callable[[Events, Interactions | None], AllowedItems]


@dataclass(frozen=True)
class CandidateFilters:
    """A user's candidates are in every one of `allowed`, and not in `excluded`. All have the same users."""

    excluded: Interactions  # indexed by the catalog
    allowed: Sequence[AllowedItems] = ()

    @functools.cached_property
    def bitsets(self) -> np.ndarray | None:
        """The intersection of `allowed`, if there is any. It has a bit for each user and item: read it on batches."""
        if not self.allowed:
            return None
        return functools.reduce(np.bitwise_and, (items.to_bitsets() for items in self.allowed))

    def iterate_batches(self, batch_size: int = USER_BATCH_SIZE) -> Iterator[CandidateFilters]:
        """Yield the filters of consecutive batches of users."""
        pair_sets = [self.excluded, *(items.pairs for items in self.allowed)]
        for (_, excluded), *batches in zip(*(pairs.iterate_batches(batch_size) for pairs in pair_sets), strict=True):
            allowed = [items._replace(pairs=pairs) for items, (_, pairs) in zip(self.allowed, batches, strict=True)]
            yield CandidateFilters(excluded, allowed)

    def create_heap(self, k: int, cap_group_ids: np.ndarray | None = None, cap: int = 0) -> TopKHeap:
        """Return a heap with a row for each user, which accepts only that user's candidates."""
        from lfm_spark.kernels.top_k import TopKHeap

        return TopKHeap(max(k, 1), self.excluded.indptr, self.excluded.item_indices, cap_group_ids, cap, self.bitsets)

    def mark_candidates(self, item_indices: np.ndarray) -> np.ndarray:
        """Return a boolean (users, item_indices) mask of the candidates."""
        excluded = self.excluded
        is_candidate = np.ones((len(excluded.users), len(item_indices)), bool)
        if self.bitsets is not None:
            is_candidate &= (self.bitsets[:, item_indices >> 3] >> (item_indices & 7) & 1) == 1
        column_by_item = np.full(len(excluded.items), -1)
        column_by_item[item_indices] = np.arange(len(item_indices))
        columns = column_by_item[excluded.item_indices]
        is_candidate[excluded.user_indices[columns >= 0], columns[columns >= 0]] = False
        return is_candidate

"""Dictionary-encoded input rows, and their conversion to sorted events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import (
    assign_partitions,
    compute_offsets,
    drop_unused_ids,
    find_indices,
    group_rows,
    merge_sorted_ids,
    narrow_indices,
)
from lfm_spark.data.interactions import Interactions


@dataclass(frozen=True)
class EncodedRows:
    """Rows in any order, with their ids dictionary-encoded. `arrays` are named as the fields of `Events` are."""

    users: pa.Array
    items: pa.Array
    user_indices: np.ndarray
    item_indices: np.ndarray
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def from_keys(users: pa.Array, items: pa.Array, **arrays: np.ndarray) -> EncodedRows:
        """Encode a user key and an item key for each row. No key may be null."""
        user_ids, user_indices = _encode_ids(users)
        item_ids, item_indices = _encode_ids(items)
        return EncodedRows(user_ids, item_ids, user_indices, item_indices, arrays)

    @staticmethod
    def from_interactions(pairs: Interactions) -> EncodedRows:
        """Return one row for each entry of `pairs`."""
        return EncodedRows(pairs.users, pairs.items, pairs.user_indices, pairs.item_indices, pairs.get_arrays())

    def __len__(self) -> int:
        return len(self.user_indices)

    def take_rows(self, row_indices: np.ndarray) -> EncodedRows:
        """Return the rows at `row_indices`, with only the ids that they use."""
        users, user_indices = drop_unused_ids(self.users, self.user_indices[row_indices])
        items, item_indices = drop_unused_ids(self.items, self.item_indices[row_indices])
        arrays = {name: array[row_indices] for name, array in self.arrays.items()}
        return EncodedRows(users, items, user_indices, item_indices, arrays)

    def split_by_partition(self, partition_count: int) -> Iterator[tuple[int, EncodedRows]]:
        """Yield the index and the rows of each non-empty user partition."""
        row_partitions = assign_partitions(self.users, partition_count)[self.user_indices]
        for partition, row_indices in enumerate(group_rows(row_partitions, partition_count)):
            if len(row_indices):
                yield partition, self.take_rows(row_indices)


def _encode_ids(ids: pa.Array) -> tuple[pa.Array, np.ndarray]:
    encoded = ids.dictionary_encode()
    return encoded.dictionary, narrow_indices(encoded.indices.to_numpy(), len(encoded.dictionary))


def _merge_dictionaries(dictionaries: list[pa.Array], index_arrays: list[np.ndarray]) -> tuple[pa.Array, np.ndarray]:
    """Return the sorted union of `dictionaries`, and `index_arrays` remapped to it and concatenated."""
    ids = merge_sorted_ids(dictionaries)
    merged_indices = find_indices(pa.concat_arrays(dictionaries), ids)
    starts = compute_offsets(np.array([len(dictionary) for dictionary in dictionaries]))
    remapped = [merged_indices[start:][indices] for start, indices in zip(starts, index_arrays, strict=False)]
    return ids, np.concatenate(remapped)


def build_events(partition: int, chunks: Sequence[EncodedRows]) -> Events:
    """Sort one partition's rows by user, item and time. A chunk's missing `is_positive` or `is_seen` is all true."""
    users, user_indices = _merge_dictionaries([rows.users for rows in chunks], [rows.user_indices for rows in chunks])
    items, item_indices = _merge_dictionaries([rows.items for rows in chunks], [rows.item_indices for rows in chunks])
    arrays: dict[str, Any] = {
        name: np.concatenate([rows.arrays.get(name, np.ones(len(rows), bool)) for rows in chunks])
        for name in Events.ARRAYS
        if any(name in rows.arrays for rows in chunks)
    }
    keys = user_indices.astype(np.int64) * len(items) + item_indices
    order = np.argsort(keys)
    keys = keys[order]
    is_repeat = keys[1:] == keys[:-1]
    if arrays and is_repeat.any():  # order a pair's rows by their values, never by their order in the files
        tied_rows = np.flatnonzero(np.append(is_repeat, False) | np.append(False, is_repeat))
        sort_keys = [arrays[name][order[tied_rows]] for name in sorted(arrays, key=lambda name: name == "timestamps")]
        order[tied_rows] = order[tied_rows][np.lexsort([*sort_keys, keys[tied_rows]])]
    indptr = np.searchsorted(keys, np.arange(len(users) + 1) * len(items))
    item_indices = narrow_indices(item_indices, len(items))[order]
    sorted_arrays = {name: array[order] for name, array in arrays.items()}
    return Events(partition, users, items, indptr, item_indices, **sorted_arrays)


def union_interactions(first: Interactions, second: Interactions) -> Interactions:
    """Return the pairs that are in either argument, without their values."""
    chunks = [
        EncodedRows(pairs.users, pairs.items, pairs.user_indices, pairs.item_indices) for pairs in (first, second)
    ]
    return build_events(first.partition, chunks).merge_duplicates()

"""Finding one user's rows in collected user partitions."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import assign_partitions
from lfm_spark.data.interactions import Interactions
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.models.embeddings import Embeddings

PairsT = TypeVar("PairsT", bound=Interactions)

_NO_ROWS = np.zeros(0, np.int64)


@lru_cache(maxsize=1)  # a request looks its user up in several tables
def _assign_partition(key: int | str | bytes, key_type: pa.DataType, partition_count: int) -> int:
    return int(assign_partitions(pa.array([key], key_type), partition_count)[0])


def _get_partition_index(user_key: pa.Array, partition_count: int) -> int:
    return _assign_partition(user_key[0].as_py(), user_key.type, partition_count) if partition_count > 1 else 0


def _search_key(sorted_keys: pa.Array, user_key: pa.Array) -> int | None:
    """Return the index of the only entry of `user_key` in `sorted_keys`, by binary search, or None."""
    key = user_key[0].as_py()
    index = bisect_left(sorted_keys, key, key=lambda value: value.as_py())
    return index if index < len(sorted_keys) and sorted_keys[index].as_py() == key else None


def find_user_embedding(partitions: list[Embeddings], user_key: pa.Array | None) -> Embeddings:
    """Return the user's row, or no rows for an unknown or anonymous user."""
    if user_key is None:
        return partitions[0].take_rows(_NO_ROWS)
    embeddings = partitions[_get_partition_index(user_key, len(partitions))]
    if (index := _search_key(embeddings.ids, user_key)) is None:
        return embeddings.take_rows(_NO_ROWS)
    return embeddings.take_rows(np.array([index]), ids=user_key)


@dataclass(frozen=True)
class PairsByUser(Generic[PairsT]):
    """All partitions of a table of pairs or events, indexed by the catalog. Create it with `collect_pairs`."""

    partitions: list[PairsT]

    def find_pairs(self, user_key: pa.Array | None) -> PairsT | None:
        """Return a view of the user's rows, or None for an unknown or anonymous user."""
        if user_key is None:
            return None
        pairs = self.partitions[_get_partition_index(user_key, len(self.partitions))]
        if (index := _search_key(pairs.users, user_key)) is None:
            return None
        start, stop = pairs.indptr[index : index + 2]
        arrays: dict[str, Any] = {name: array[start:stop] for name, array in pairs.get_arrays().items()}
        indptr = np.array([0, stop - start])
        return replace(pairs, users=user_key, indptr=indptr, item_indices=pairs.item_indices[start:stop], **arrays)


def collect_pairs(partitions: PartitionedCollection[PairsT], catalog: pa.Array) -> PairsByUser[PairsT]:
    """Collect the pairs whose item is in `catalog`. Every user is kept."""
    return PairsByUser(partitions.map(lambda pairs: pairs.reindex_items(catalog)).collect())

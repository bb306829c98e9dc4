"""An index for looking up a few ids at a time among many."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.ids import find_indices, hash_ids


@dataclass(frozen=True)
class IdIndex:
    """Distinct ids with their sorted hashes, so that a lookup is a binary search. Create it with `build_id_index`."""

    ids: pa.Array
    sorted_hashes: np.ndarray  # uint64 (ids,)
    hash_order: np.ndarray  # the index into `ids` of each of `sorted_hashes`
    has_collisions: bool

    def find_indices(self, query_ids: pa.Array) -> np.ndarray:
        """Return the index in `ids` of each of `query_ids`, or -1."""
        if 4 * len(query_ids) >= len(self.ids) or self.has_collisions:  # for a large query, a hash table is faster
            return find_indices(query_ids, self.ids)
        positions = np.minimum(np.searchsorted(self.sorted_hashes, hash_ids(query_ids)), len(self.ids) - 1)
        indices = self.hash_order[positions]
        is_match = pc.equal(self.ids.take(indices), query_ids).cast(pa.uint8()).to_numpy()
        return np.where(is_match, indices, -1)


def build_id_index(ids: pa.Array) -> IdIndex:
    """Hash and sort the distinct `ids`."""
    hashes = hash_ids(ids)
    hash_order = np.argsort(hashes)
    sorted_hashes = hashes[hash_order]
    return IdIndex(ids, sorted_hashes, hash_order, bool((sorted_hashes[1:] == sorted_hashes[:-1]).any()))

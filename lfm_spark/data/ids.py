"""Operations on Arrow arrays of ids (int64, string or binary), and on indices into them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.kernels.hashing import mix_bits


def hash_ids(ids: pa.Array) -> np.ndarray:
    """Return a uint64 hash of each id, which is the same in every process."""
    if pa.types.is_integer(ids.type):
        return np.asarray(mix_bits(ids.to_numpy().astype(np.uint64)))
    from lfm_spark.kernels.string_hashing import hash_bytes

    ids = ids.cast(pa.large_binary())
    hashes = np.empty(len(ids), np.uint64)
    if len(ids):
        _, offsets, data = ids.buffers()
        starts = np.frombuffer(offsets, np.int64)[ids.offset :].copy()
        hash_bytes(starts, np.frombuffer(data or b"", np.uint8).copy(), hashes)
    return np.asarray(mix_bits(hashes))


def assign_partitions(ids: pa.Array, partition_count: int) -> np.ndarray:
    """Return the partition index of each user id."""
    return narrow_indices(hash_ids(ids) % np.uint64(partition_count), partition_count)


def merge_sorted_ids(arrays: Sequence[pa.Array]) -> pa.Array:
    """Return the distinct ids of `arrays`, ascending."""
    return pc.unique(pa.concat_arrays(arrays)).sort()


def find_indices(ids: pa.Array, known_ids: pa.Array) -> np.ndarray:
    """Return the index of each id in `known_ids`, or -1."""
    if ids is known_ids and len(ids) == 1:  # a single request's user
        return np.zeros(1, np.int32)
    return np.asarray(pc.index_in(ids, value_set=known_ids).fill_null(-1).to_numpy())


def search_sorted_ids(ids: pa.Array, sorted_ids: pa.Array) -> np.ndarray:
    """Return what `find_indices` does, for ascending `sorted_ids`. For integers, it builds no hash table."""
    if ids.type != pa.int64() or sorted_ids.type != pa.int64() or ids.null_count or not len(sorted_ids):
        return find_indices(ids, sorted_ids)
    keys = ids.to_numpy()
    sorted_keys = sorted_ids.to_numpy()
    indices = np.searchsorted(sorted_keys[:-1], keys).astype(np.int32)
    return np.where(sorted_keys[indices] == keys, indices, np.int32(-1))


def narrow_indices(indices: np.ndarray, limit: int) -> np.ndarray:
    """Cast indices below `limit` to the narrowest unsigned dtype, which is the fastest to copy and sort."""
    return indices.astype(np.min_scalar_type(max(limit - 1, 0)), copy=False)


def drop_unused_ids(ids: pa.Array, indices: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Return the ids that `indices` refer to, and `indices` remapped to them."""
    is_used = np.zeros(len(ids), bool)
    is_used[indices] = True
    new_indices = narrow_indices(np.maximum(np.cumsum(is_used) - 1, 0), int(is_used.sum()))
    return ids.filter(pa.array(is_used)), new_indices[indices]


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the int64 (len(counts) + 1,) boundaries of consecutive runs with the lengths `counts`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def group_rows(labels: np.ndarray, limit: int) -> list[np.ndarray]:
    """Return, for each label below `limit`, the ascending indices of the rows that have it."""
    order = np.argsort(narrow_indices(labels, limit), kind="stable")
    return np.split(order, np.cumsum(np.bincount(labels, minlength=limit))[:-1])


def group_rows_by_partition(ids: pa.Array, partition_count: int) -> list[np.ndarray]:
    """Return, for each partition, the ascending indices of the `ids` that belong to it."""
    return group_rows(assign_partitions(ids, partition_count), partition_count)

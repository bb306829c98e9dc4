"""The erased users of one output directory, as salted hashes of their ids."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.ids import find_indices, hash_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP

ERASED = "an erased user"  # a key of `LoadStatistics.row_counts`
_HASH_BYTES = 16
HASH_DTYPE = np.dtype(f"S{_HASH_BYTES}")

# Takes the user key and the optional timestamp of each row, and returns a boolean mask of the rows to drop.
ErasureFilter = Callable[[pa.Array, np.ndarray | None], np.ndarray]


def convert_keys_to_bytes(keys: pa.Array) -> pa.Array:
    """Return the keys as binary values, which are equal for the integer 7 and the text "7"."""
    return (keys.cast(pa.string()) if pa.types.is_integer(keys.type) else keys).cast(pa.binary())


def _compute_hashes(values: pa.Array) -> np.ndarray:
    digests = [hashlib.blake2b(value, digest_size=_HASH_BYTES).digest() for value in values.to_pylist()]
    return np.frombuffer(b"".join(digests), HASH_DTYPE)


def _compute_checksums(values: pa.Array) -> np.ndarray:
    return hash_ids(values).astype(np.int32)


@dataclass(frozen=True)
class ErasedUsers:
    """The time at which each user was last erased."""

    salt: bytes
    hashes: np.ndarray  # `HASH_DTYPE` (users,), ascending
    checksums: np.ndarray  # int32 (users,): a vectorized hash, which rules out most other ids
    timestamps: np.ndarray  # int64 (users,) microseconds since 1970

    @staticmethod
    def create_empty() -> ErasedUsers:
        salt = secrets.token_bytes(_HASH_BYTES)
        return ErasedUsers(salt, np.zeros(0, HASH_DTYPE), np.zeros(0, np.int32), np.zeros(0, np.int64))

    def _prepend_salt(self, keys: pa.Array) -> pa.Array:
        return pc.binary_replace_slice(convert_keys_to_bytes(keys), 0, 0, self.salt)

    def add_users(self, keys: pa.Array, timestamp: int) -> ErasedUsers:
        """Return a copy in which the users `keys` were erased at `timestamp`."""
        salted_keys = self._prepend_salt(keys)
        hashes, rows = np.unique(np.concatenate([_compute_hashes(salted_keys), self.hashes]), return_index=True)
        checksums = np.concatenate([_compute_checksums(salted_keys), self.checksums])
        timestamps = np.concatenate([np.full(len(keys), timestamp), self.timestamps])
        return ErasedUsers(self.salt, hashes, checksums[rows], timestamps[rows])

    def find_timestamps(self, keys: pa.Array) -> np.ndarray:
        """Return the time of each key's erasure, or `NULL_TIMESTAMP` for a null key or one that was not erased."""
        encoded = keys.dictionary_encode()
        salted_keys = self._prepend_salt(encoded.dictionary)
        checksums = pa.array(_compute_checksums(salted_keys))
        candidates = np.flatnonzero(find_indices(checksums, pa.array(self.checksums)) >= 0)
        hashes = _compute_hashes(salted_keys.take(candidates))
        indices = np.searchsorted(self.hashes, hashes)
        is_erased = indices < np.searchsorted(self.hashes, hashes, side="right")
        timestamps = np.full(len(salted_keys) + 1, NULL_TIMESTAMP)
        timestamps[candidates[is_erased]] = self.timestamps[indices[is_erased]]
        return timestamps[encoded.indices.fill_null(-1).to_numpy()]

    def mark_erased_rows(self, keys: pa.Array, timestamps: np.ndarray | None) -> np.ndarray:
        """Return a boolean mask of the erased users' rows that have no time, or none after the erasure."""
        erased_at = self.find_timestamps(keys)
        return (erased_at != NULL_TIMESTAMP) & ((NULL_TIMESTAMP if timestamps is None else timestamps) <= erased_at)

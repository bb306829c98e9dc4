"""Hashing of string and binary ids, directly from Arrow's buffers."""

import numpy as np

from lfm_spark.kernels.jit import compile_kernel


@compile_kernel
def hash_bytes(offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray) -> None:
    """Set the uint64 `hashes[k]` to the FNV-1a hash of `data[offsets[k]:offsets[k + 1]]`."""
    for k in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for offset in range(offsets[k], offsets[k + 1]):
            state = (state ^ np.uint64(data[offset])) * np.uint64(0x100000001B3)
        hashes[k] = state

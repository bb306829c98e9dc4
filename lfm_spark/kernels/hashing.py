"""Stable 64-bit hashes. They assign users to partitions, draw splits and seed every random choice.

Stored models contain history hashes from this module, so these functions are part of the model format.
"""

from typing import Any

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(x: Any) -> Any:
    """Apply SplitMix64's output function (Steele, Lea and Flood, 2014) to uint64 scalars or arrays."""
    x = x + GOLDEN_GAMMA
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def derive_seed(*parts: int) -> np.uint64:
    """Return one seed for several integers, such as (seed, epoch, cell)."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = mix_bits(state ^ np.uint64(int(part) % 2**64))
    return np.uint64(state[0])


def to_uniform(hashes: np.ndarray) -> np.ndarray:
    """Convert uint64 hashes to float64 values in [0, 1)."""
    return (hashes >> np.uint64(11)) * 2.0**-53

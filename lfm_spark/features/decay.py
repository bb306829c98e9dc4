"""Event counts with exponential decay."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

FIXED_POINT_SCALE = 2.0**16  # sums of integers do not depend on their order


def count_with_decay(
    indices: np.ndarray,
    ages: np.ndarray,
    half_lives: Sequence[float],
    index_count: int,
    *,
    weights: np.ndarray | None = None,
    fixed_point: bool = False,
) -> np.ndarray:
    """Return float64 (half_lives, index_count): for each index, the sum of `weight * 2^(-age / half_life)`.

    `indices`, `ages` and `weights` have one entry for each event, and `ages` have the unit of `half_lives`. With
    `fixed_point`, `ages` are float32 and each term is rounded, so that the counts of partitions add up exactly.
    """
    counts = np.empty((len(half_lives), index_count))
    for row, half_life in enumerate(half_lives):
        if fixed_point:
            terms = np.exp2(np.maximum(ages * np.float32(-1 / half_life), -30)) * np.float32(FIXED_POINT_SCALE)
        else:
            terms = np.exp2(-ages / half_life)
        if weights is not None:
            terms = terms * weights
        counts[row] = np.bincount(indices, np.rint(terms) if fixed_point else terms, index_count)
    return counts / FIXED_POINT_SCALE if fixed_point else counts

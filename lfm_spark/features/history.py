"""The recency and frequency of each item in a user's history, which several features share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.features.item_statistics import ItemStatistics

RECENCY_DECAYS = np.array([0.4, 0.85])  # fast and slow: the k-th newest item has the weight decay^k
COUNT_HALF_LIVES = np.array([np.inf, 1 / 6])  # as fractions of the log's time span
HORIZON_COUNT_HALF_LIVES = np.array([2, 8, 32])  # in horizons


class HistoryFeatures(NamedTuple):
    """The distinct items of a batch of users: user u has `items[indptr[u]:indptr[u + 1]]`, ascending."""

    indptr: np.ndarray  # int64 (users + 1,)
    items: np.ndarray  # int32 (pairs,)
    recency_weights: np.ndarray  # float32 (pairs, RECENCY_DECAYS); each column sums to 1 for each user
    decayed_counts: np.ndarray  # float32 (pairs, COUNT_HALF_LIVES + HORIZON_COUNT_HALF_LIVES): the pair's events
    ages: np.ndarray  # float32 (pairs, 2): the horizons since the pair's first and last event

    def iterate_batches(self, user_count: int) -> Iterator[HistoryFeatures]:
        """Yield at least one batch, each of up to `user_count` consecutive users."""
        for first in range(0, max(len(self.indptr) - 1, 1), user_count):
            indptr = self.indptr[first : first + user_count + 1]
            pairs = slice(indptr[0], indptr[-1])
            yield HistoryFeatures(indptr - indptr[0], *(array[pairs] for array in self[1:]))


def compute_history_features(positives: Events, statistics: ItemStatistics) -> HistoryFeatures:
    """Merge each pair's positive events, which are indexed by the catalog of `statistics`."""
    from lfm_spark.kernels.features import compute_recency_weights, merge_rows

    now, span = statistics.time_range
    if statistics.uses_timestamps and positives.timestamps is not None:
        timestamps = np.array(positives.timestamps)
    else:
        timestamps = np.full(len(positives.item_indices), now, np.int64)
    user_times = np.full(len(positives.users), now, np.int64)
    if statistics.split == "last":  # the next item follows the user's last, however long ago that was
        has_rows = positives.counts > 0
        user_times[has_rows] = np.maximum.reduceat(timestamps, positives.indptr[:-1][has_rows])
    weights = np.zeros(0, np.float32) if positives.weights is None else positives.weights.astype(np.float32)
    indptr, items, last_timestamps, pair_weights, decayed_counts, ages = merge_rows(
        positives.indptr.astype(np.int64),
        positives.item_indices.astype(np.int32),
        timestamps,
        weights,
        now,
        COUNT_HALF_LIVES * span,
        user_times,
        HORIZON_COUNT_HALF_LIVES * statistics.horizon,
    )
    recency_weights = compute_recency_weights(indptr, last_timestamps, pair_weights, RECENCY_DECAYS)
    horizons = np.minimum(ages, np.float32(2 * span)) / np.float32(statistics.horizon)  # a null timestamp is very old
    return HistoryFeatures(indptr, items, recency_weights, decayed_counts, horizons)

"""When a history's rows, items and newest users occur. One pass computes it for all checks of the newest rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import merge_sorted_ids, search_sorted_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.splits import get_timestamps
from lfm_spark.features.time_range import HourlyHistogram

NEWEST_USER_COUNT = 50
_MAX_TIMESTAMP = np.iinfo(np.int64).max


def compute_first_timestamps(indices: np.ndarray, timestamps: np.ndarray, id_count: int) -> np.ndarray:
    """Return the (id_count,) minimum of the `timestamps` at each of `indices`."""
    first_timestamps = np.full(id_count, _MAX_TIMESTAMP)
    np.minimum.at(first_timestamps, indices, timestamps)
    return first_timestamps


def _select_newest(timestamps: np.ndarray) -> np.ndarray:
    return np.sort(timestamps[timestamps != NULL_TIMESTAMP])[::-1][:NEWEST_USER_COUNT]


@dataclass(frozen=True)
class InputOverview:
    """`+` merges the overviews of disjoint sets of users."""

    histogram: HourlyHistogram  # of the positive rows
    items: pa.Array  # ascending keys
    item_first_timestamps: np.ndarray
    user_count: int
    newest_user_timestamps: np.ndarray  # the last timestamp of each of the most recently active users, descending

    @staticmethod
    def from_events(events: Events) -> InputOverview:
        timestamps = get_timestamps(events)
        last_timestamps = np.maximum.reduceat(timestamps, events.indptr[:-1][events.counts > 0])
        return InputOverview(
            HourlyHistogram.from_timestamps(get_timestamps(events.select_positives())),
            events.items,
            compute_first_timestamps(events.item_indices, timestamps, len(events.items)),
            len(last_timestamps),
            _select_newest(last_timestamps),
        )

    def __add__(self, other: InputOverview) -> InputOverview:
        items = merge_sorted_ids([self.items, other.items])
        indices = search_sorted_ids(pa.concat_arrays([self.items, other.items]), items)
        first_timestamps = np.append(self.item_first_timestamps, other.item_first_timestamps)
        return InputOverview(
            self.histogram + other.histogram,
            items,
            compute_first_timestamps(indices, first_timestamps, len(items)),
            self.user_count + other.user_count,
            _select_newest(np.append(self.newest_user_timestamps, other.newest_user_timestamps)),
        )

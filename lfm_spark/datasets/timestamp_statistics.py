"""The extent and the exact quantiles of a history's timestamps, computed in a few passes with small results."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.splits import get_timestamps
from lfm_spark.datasets.history import History

_BIN_COUNT = 1 << 14
_MAX_COLLECTED_ROWS = 200_000  # the maximum number of timestamps that the driver collects
_MAX_TIMESTAMP = int(np.iinfo(np.int64).max)


class TimestampExtent(NamedTuple):
    """The count of trainable rows that have a timestamp, and their first and last, in microseconds since 1970."""

    row_count: int
    first: int
    last: int


def _select_timestamps(events: Events, low: int, high: int) -> np.ndarray:
    """Return the timestamps in [low, high] of the positive events."""
    timestamps = get_timestamps(events)
    is_in_range = (low <= timestamps) & (timestamps <= high)
    return np.asarray(timestamps[is_in_range if events.is_positive is None else is_in_range & events.is_positive])


def get_timestamp_extent(history: History) -> TimestampExtent:
    """Return the extent of the trainable rows in the window. If there are none, `last` is NULL_TIMESTAMP."""
    start = int(NULL_TIMESTAMP) + 1 if history.window_start is None else history.window_start

    def compute_extent(events: Events) -> TimestampExtent:
        timestamps = _select_timestamps(events, start, _MAX_TIMESTAMP)
        first = int(timestamps.min(initial=_MAX_TIMESTAMP))
        return TimestampExtent(len(timestamps), first, int(timestamps.max(initial=NULL_TIMESTAMP)))

    def merge_extents(left: TimestampExtent, right: TimestampExtent) -> TimestampExtent:
        row_count = left.row_count + right.row_count
        return TimestampExtent(row_count, min(left.first, right.first), max(left.last, right.last))

    return history.events.map(compute_extent).reduce(merge_extents)


def _compute_histogram(history: History, low: int, high: int, bin_width: int) -> np.ndarray:
    def count_bins(events: Events) -> np.ndarray:
        return np.bincount((_select_timestamps(events, low, high) - low) // bin_width, minlength=_BIN_COUNT)

    return history.events.map(count_bins).sum()


def get_timestamp_quantile(history: History, fraction: float) -> int:
    """Return the `fraction` quantile of the rows that `get_timestamp_extent` counts, rounding the rank down."""
    row_count, low, high = get_timestamp_extent(history)
    rank = int(fraction * (row_count - 1))
    while row_count > _MAX_COLLECTED_ROWS and low < high:  # narrow the range to the bin that holds the row
        bin_width = (high - low) // _BIN_COUNT + 1
        counts = _compute_histogram(history, low, high, bin_width)
        bin_index = int(np.searchsorted(np.cumsum(counts), rank, side="right"))
        rank -= int(counts[:bin_index].sum())
        row_count = int(counts[bin_index])
        low += bin_index * bin_width
        high = min(low + bin_width - 1, high)
    if low >= high:
        return high
    timestamps = np.concatenate(history.events.map(lambda events: _select_timestamps(events, low, high)).collect())
    return int(np.partition(timestamps, rank)[rank])

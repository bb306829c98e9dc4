"""The time range of a log, estimated so that a few outlying timestamps do not affect it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lfm_spark.data.interactions import NULL_TIMESTAMP

_HOUR = 3_600_000_000  # in microseconds
_RATE_WINDOW = 14 * 24 * _HOUR
_OUTLIER_FRACTION = 0.0005  # of the rows; this many are ignored at each end


class TimeRange(NamedTuple):
    """The end and the length of a log, in microseconds. A later event counts as happening at `now`."""

    now: int = 0
    span: int = 1


@dataclass(frozen=True)
class HourlyHistogram:
    """Each array is int64, with one entry for each hour that has rows, ascending."""

    row_counts: np.ndarray
    first: np.ndarray  # the hour's earliest timestamp, in microseconds
    last: np.ndarray  # the hour's latest timestamp

    @staticmethod
    def from_timestamps(timestamps: np.ndarray) -> HourlyHistogram:
        """Count the `timestamps` that are not null."""
        timestamps = np.sort(timestamps[timestamps != NULL_TIMESTAMP])
        return _merge_bins(np.ones(len(timestamps), np.int64), timestamps, timestamps)

    def __add__(self, other: HourlyHistogram) -> HourlyHistogram:
        row_counts = np.append(self.row_counts, other.row_counts)
        first = np.append(self.first, other.first)
        last = np.append(self.last, other.last)
        order = np.argsort(first)
        return _merge_bins(row_counts[order], first[order], last[order])

    def get_time_range(self) -> TimeRange:
        """Return the range without the outermost rows, and without the rows beyond a long gap."""
        if not len(self.row_counts):
            return TimeRange()
        cumulative_counts = np.cumsum(self.row_counts)
        total = cumulative_counts[-1]
        outlier_count = int(total * _OUTLIER_FRACTION)
        first_inlier_bin, last_inlier_bin = np.searchsorted(
            cumulative_counts, [outlier_count + 1, total - outlier_count]
        )
        # The quartiles are of the bins, not the rows, so that a bulk import with one timestamp counts as one hour.
        lower_quartile = (len(self.row_counts) + 1) // 4
        upper_quartile = len(self.row_counts) - 1 - lower_quartile
        max_gap = max((self.last[upper_quartile] - self.first[lower_quartile]) // 2, 24 * _HOUR)
        gaps = np.flatnonzero(self.first[1:] - self.last[:-1] > max_gap)  # the bin before each long gap
        start_bins = gaps[gaps < lower_quartile] + 1
        end_bins = gaps[(gaps >= upper_quartile) & (cumulative_counts[gaps] >= 0.9 * total)]
        newest = int(end_bins.min(initial=last_inlier_bin))
        oldest = min(int(start_bins.max(initial=first_inlier_bin)), newest)
        return TimeRange(int(self.last[newest]), max(int(self.last[newest] - self.first[oldest]), 1))

    def compute_ages(self, timestamps: np.ndarray) -> np.ndarray:
        """Return the float32 fraction of all rows between each timestamp and `now`, interpolated within an hour."""
        if not len(self.row_counts):
            return np.zeros(len(timestamps), np.float32)
        cumulative_counts = np.cumsum(self.row_counts)
        knots = np.column_stack([self.first, self.last]).ravel()
        knot_ranks = np.column_stack([cumulative_counts - self.row_counts + 1, cumulative_counts]).ravel()
        knot_quantiles = knot_ranks / cumulative_counts[-1]
        now_quantile = np.interp(self.get_time_range().now, knots, knot_quantiles, left=0)
        order = np.argsort(timestamps)  # `interp` is much faster on sorted values
        ages = np.empty(len(timestamps), np.float32)
        ages[order] = np.maximum(now_quantile - np.interp(timestamps[order], knots, knot_quantiles, left=0), 0)
        return ages

    def estimate_rows_per_period(self, duration: int) -> float:
        """Return the mean row count of `duration` microseconds, over the newest weeks or at least four periods."""
        now, span = self.get_time_range()
        window = min(max(4 * duration, _RATE_WINDOW), span)
        return max(float(self.row_counts[self.last >= now - window].sum()) * duration / window, 1.0)

    def find_start_of_newest(self, row_count: int) -> int:
        """Return the latest entry of `first` with at least `row_count` rows at or after it, or else the earliest."""
        if not len(self.row_counts):
            return int(NULL_TIMESTAMP)
        suffix_counts = np.cumsum(self.row_counts[::-1])
        return int(self.first[::-1][min(int(np.searchsorted(suffix_counts, row_count)), len(suffix_counts) - 1)])


def _merge_bins(row_counts: np.ndarray, first: np.ndarray, last: np.ndarray) -> HourlyHistogram:
    """Merge the bins of each hour. They must ascend by `first`."""
    hours = first // _HOUR
    starts = np.flatnonzero(np.diff(hours, prepend=hours[:1] - 1))
    return HourlyHistogram(np.add.reduceat(row_counts, starts), first[starts], np.maximum.reduceat(last, starts))

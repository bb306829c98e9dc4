"""Counts of a history's positive rows in each of its newest days, and in each hour of those days."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import search_sorted_ids
from lfm_spark.data.splits import get_timestamps
from lfm_spark.data.timestamps import DAY, SECOND, get_window_bounds
from lfm_spark.datasets.history import History
from lfm_spark.monitoring.input_overview import InputOverview, compute_first_timestamps
from lfm_spark.temporal.zones import load_zone

if TYPE_CHECKING:
    from scipy import sparse

Role = Literal["item", "user"]

REFERENCE_DAY_COUNT = 28
WHOLE_DAY = 24  # the index of a day's last period. The periods before it are the day's hours.
_HOUR = DAY // 24
_MIN_ITEM_SHARE = 0.01  # of a partition's rows in a period. Rarer items are not sent to the driver.


class Days(NamedTuple):
    """The newest calendar days that have rows, ascending: reference days, and then the days to check."""

    dates: list[date]
    starts: np.ndarray  # int64 microseconds since 1970
    first_checked: int  # an index; at least 1

    def get_bounds(self, day: int, period: int) -> tuple[int, int]:
        """Return the [start, end) timestamps of a period."""
        start = int(self.starts[day]) + period % WHOLE_DAY * _HOUR
        return start, start + (DAY if period == WHOLE_DAY else _HOUR)


def list_days(overview: InputOverview, checked_from: int, timezone: str) -> Days:
    """Return the days with a row from the timestamp `checked_from` on, and up to `REFERENCE_DAY_COUNT` before them."""
    timestamps = np.column_stack([overview.histogram.first, overview.histogram.last]).ravel()
    dates: list[date] = []
    starts: list[int] = []
    reference_count = 0
    while len(timestamps) and reference_count < REFERENCE_DAY_COUNT and timestamps[-1] >= 0:
        reference_count += int(timestamps[-1] < checked_from)
        dates.append(datetime.fromtimestamp(timestamps[-1] // SECOND, load_zone(timezone)).date())
        starts.append(get_window_bounds(dates[-1], 1, timezone)[0] or 0)
        timestamps = timestamps[: np.searchsorted(timestamps, starts[-1])]
    return Days(dates[::-1], np.array(starts[::-1], np.int64), max(reference_count, 1))


@dataclass(frozen=True)
class PeriodCounts:
    """Arrays are int64 (days, periods), and matrices (days * periods, items). `+` merges disjoint sets of users.

    A visit is a user's rows in one hour. An id is new on the day of its first row.
    """

    rows: np.ndarray
    elapsed_rows: np.ndarray  # those up to the time of day of the newest row
    repeated_rows: np.ndarray  # those whose pair has an earlier row on the same day
    new_item_rows: np.ndarray
    new_user_rows: np.ndarray
    users: np.ndarray
    visits: np.ndarray
    top_user_rows: np.ndarray
    top_user_visits: np.ndarray
    item_rows: sparse.csr_array
    item_repeated_rows: sparse.csr_array

    def __add__(self, other: PeriodCounts) -> PeriodCounts:
        return PeriodCounts(
            *(
                np.maximum(value, vars(other)[name]) if name.startswith("top_") else value + vars(other)[name]
                for name, value in vars(self).items()
            )
        )


def _get_id_first_timestamps(events: Events, overview: InputOverview, role: Role) -> np.ndarray:
    """Return the first timestamp in the whole history of each of `events.items` or `events.users`."""
    if role == "item":
        return np.asarray(overview.item_first_timestamps[search_sorted_ids(events.items, overview.items)])
    return compute_first_timestamps(events.user_indices, get_timestamps(events), len(events.users))


def _count_partition(events: Events, overview: InputOverview, days: Days) -> PeriodCounts:
    from scipy import sparse

    item_first_timestamps = _get_id_first_timestamps(events, overview, "item")
    user_first_timestamps = _get_id_first_timestamps(events, overview, "user")
    events = events.select_positives(int(days.starts[0]))
    users = events.user_indices
    items = search_sorted_ids(events.items, overview.items)[events.item_indices]
    day_indices = np.searchsorted(days.starts, get_timestamps(events), side="right") - 1
    day_starts = days.starts[day_indices]
    times_of_day = get_timestamps(events) - day_starts
    shape = (len(days.starts), WHOLE_DAY + 1)
    periods = np.arange(np.prod(shape))
    hours = day_indices * shape[1] + np.minimum(times_of_day // _HOUR, WHOLE_DAY - 1)
    is_repeated = ~events.mark_pair_starts() & (day_indices == np.roll(day_indices, 1))
    # Multiplying by this fills each day's last period, which no row has, with the sum of its hours.
    day_sums = sparse.csr_array((np.ones_like(periods), (periods // shape[1] * shape[1] + WHOLE_DAY, periods)))
    add_day_sums = day_sums + sparse.identity(len(periods), np.int64)

    def count_rows(is_counted: np.ndarray | slice) -> np.ndarray:
        return np.asarray(add_day_sums @ np.bincount(hours[is_counted], minlength=len(periods))).reshape(shape)

    def count_by_hour(weights: np.ndarray, indices: np.ndarray, id_count: int) -> sparse.csr_array:
        return sparse.csr_array((weights.astype(np.int64), (hours, indices)), (len(periods), max(id_count, 1)))

    rows = count_rows(slice(None))
    hourly_user_rows = count_by_hour(np.ones_like(hours), users, len(events.users))
    user_visits = add_day_sums @ hourly_user_rows.sign()
    item_rows = add_day_sums @ count_by_hour(np.ones_like(hours), items, len(overview.items))
    item_rows.data *= item_rows.data >= np.repeat(_MIN_ITEM_SHARE * rows.ravel(), np.diff(item_rows.indptr))
    item_rows.eliminate_zeros()
    item_repeated_rows = add_day_sums @ count_by_hour(is_repeated, items, len(overview.items))
    return PeriodCounts(
        rows=rows,
        elapsed_rows=count_rows(times_of_day <= overview.histogram.last[-1] - days.starts[-1]),
        repeated_rows=count_rows(is_repeated),
        new_item_rows=count_rows(item_first_timestamps[events.item_indices] >= day_starts),
        new_user_rows=count_rows(user_first_timestamps[users] >= day_starts),
        users=np.diff(user_visits.indptr).astype(np.int64).reshape(shape),
        visits=user_visits.sum(axis=1).reshape(shape),
        top_user_rows=(add_day_sums @ hourly_user_rows).max(axis=1).toarray().reshape(shape),
        top_user_visits=user_visits.max(axis=1).toarray().reshape(shape),
        item_rows=item_rows,
        item_repeated_rows=item_repeated_rows.multiply(item_rows.sign()),
    )


def count_periods(history: History, overview: InputOverview, days: Days) -> PeriodCounts:
    broadcast = history.engine.broadcast(overview)
    counts = history.events.map(lambda events: _count_partition(events, broadcast.value, days)).sum()
    broadcast.destroy()
    return counts


def find_frequent_keys(
    history: History, overview: InputOverview, role: Role, bounds: tuple[int, int], new_from: int | None, count: int
) -> list[Any]:
    """Return `count` keys with many rows in the [start, end) `bounds`. With `new_from`, they have no row before it."""
    broadcast = history.engine.broadcast(overview)

    def count_rows(events: Events) -> Counter[Any]:
        first_timestamps = _get_id_first_timestamps(events, broadcast.value, role)
        events = events.select_positives(bounds[0])
        keys, indices = (events.items, events.item_indices) if role == "item" else (events.users, events.user_indices)
        row_counts = np.bincount(indices[get_timestamps(events) < bounds[1]], minlength=len(keys))
        if new_from is not None:
            row_counts *= first_timestamps >= new_from
        top = np.argsort(-row_counts, kind="stable")[:count]
        return +Counter(dict(zip(keys.take(top).to_pylist(), row_counts[top].tolist(), strict=True)))

    row_counts = history.events.map(count_rows).sum()
    broadcast.destroy()
    return sorted(row_counts, key=lambda key: (-row_counts[key], key))[:count]

"""The per-item counts that newer rows advance. Ages are in rows, so that a quiet night or a holiday ages nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.splits import get_timestamps
from lfm_spark.features.decay import count_with_decay
from lfm_spark.features.time_range import HourlyHistogram

TREND_HALF_LIVES = (1 / 256, 1 / 48, 1 / 10)  # as fractions of the rows that the model was trained on
HORIZON_HALF_LIVES = (1 / 8, 1 / 2, 2, 8, 32)  # as multiples of the rows in one horizon

# The class of the account that a pair comes from, from the most established to the least.
_RETURNING, _FIRST_VISIT, _SINGLE_ITEM = range(3)
_CLASS_COUNT = 3
_RETURNING_AGE = 86_400 * 10**6  # microseconds from an account's first row
_BURST_TOLERANCE = 4  # an item may have this multiple of a class's usual share


class TrendScale(NamedTuple):
    """The constants of a model's decayed counts. They are fixed by its training rows."""

    horizon: int  # microseconds for which a list is in use
    row_count: int
    rows_per_horizon: float
    # For the classes after the first: the usual ratio of its pairs to those of the classes before it. None is no limit.
    class_ratios: tuple[float | None, ...] = (None, None)

    @property
    def half_lives(self) -> np.ndarray:
        """The half-life in rows of each decayed count: `TREND_HALF_LIVES`, and then `HORIZON_HALF_LIVES`."""
        trend = np.multiply(TREND_HALF_LIVES, max(self.row_count, 1))
        return np.concatenate([trend, np.multiply(HORIZON_HALF_LIVES, self.rows_per_horizon)])


@dataclass(frozen=True)
class ItemActivity:
    """Each array is float32, with a row for each item."""

    scale: TrendScale
    newest_timestamp: int  # rows up to this one are counted
    horizon_trend: np.ndarray  # (items, HORIZON_HALF_LIVES): users, decayed since their first event on the item
    first_ages: np.ndarray  # rows since the item's first
    last_ages: np.ndarray  # rows since the item's last
    repeat_counts: np.ndarray  # rows that repeat a pair
    sequence_counts: np.ndarray  # the summed weight of the pairs that transitions were counted on

    ARRAYS = ("horizon_trend", "first_ages", "last_ages", "repeat_counts", "sequence_counts")

    @cached_property
    def trend_ranks(self) -> np.ndarray:
        """Each item's int32 rank by its three fastest decayed counts, from 0. Ties go to the lower index."""
        scores = sum(np.log(counts + 0.1) for counts in self.horizon_trend.T[:3])
        ranks = np.empty(len(self.horizon_trend), np.int32)
        ranks[np.argsort(-scores, kind="stable")] = np.arange(len(ranks))
        return ranks


class ActivityCounts(NamedTuple):
    """The contribution of some users' new rows. Sums are exact, so that their order has no effect."""

    decayed_counts: np.ndarray  # float64 (half-lives, items, account classes)
    class_counts: np.ndarray  # (account classes,) pairs
    first_ages: np.ndarray  # float32 (items,); -inf for an item without a new row
    last_ages: np.ndarray  # float32 (items,); inf for an item without a new row
    repeat_counts: np.ndarray  # (items,)

    def split_by_item(
        self, item_indices: np.ndarray, starts: range
    ) -> Iterator[tuple[int, tuple[np.ndarray, ActivityCounts]]]:
        """Yield the index of each range of the catalog, and the offsets and counts of its items.

        These counts are of the ascending `item_indices`. The ranges begin at `starts`.
        """
        boundaries = np.searchsorted(item_indices, [*starts, starts.stop])
        for index, start in enumerate(starts):
            rows = slice(*boundaries[index : index + 2])
            item_arrays = (self.first_ages[rows], self.last_ages[rows], self.repeat_counts[rows])
            counts = ActivityCounts(self.decayed_counts[:, rows], self.class_counts, *item_arrays)
            yield index, (item_indices[rows] - start, counts)

    @staticmethod
    def sum_parts(parts: Sequence[tuple[np.ndarray, ActivityCounts]], item_count: int) -> ActivityCounts:
        """Sum the counts of `item_count` items. Each part has the indices of its items, and their counts."""
        total = ActivityCounts(
            np.zeros((len(parts[0][1].decayed_counts), item_count, _CLASS_COUNT)),
            np.sum([part.class_counts for _, part in parts], axis=0),
            np.full(item_count, -np.inf, np.float32),
            np.full(item_count, np.inf, np.float32),
            np.zeros(item_count, np.int64),
        )
        for items, part in parts:
            total.decayed_counts[:, items] += part.decayed_counts
            total.first_ages[items] = np.maximum(total.first_ages[items], part.first_ages)
            total.last_ages[items] = np.minimum(total.last_ages[items], part.last_ages)
            total.repeat_counts[items] += part.repeat_counts
        return total


def _classify_accounts(events: Events) -> np.ndarray:
    """Return the (rows,) class of each row's account at the time of that row."""
    timestamps = get_timestamps(events)
    known_timestamps = np.where(timestamps == NULL_TIMESTAMP, np.iinfo(np.int64).max - _RETURNING_AGE, timestamps)
    has_rows = events.counts > 0
    first_timestamps = np.minimum.reduceat(known_timestamps, events.indptr[:-1][has_rows])
    is_returning = timestamps >= np.repeat(first_timestamps + _RETURNING_AGE, events.counts[has_rows])
    new_account_classes = np.where(
        events.sum_by_user(events.mark_pair_starts()) > 1, _FIRST_VISIT, _SINGLE_ITEM
    ).astype(np.int8)
    return np.where(is_returning, np.int8(_RETURNING), np.repeat(new_account_classes, events.counts))


def count_activity(
    events: Events, catalog: pa.Array, histogram: HourlyHistogram, half_lives: np.ndarray, newer_than: int | None
) -> tuple[np.ndarray, ActivityCounts]:
    """Count the positive `events` that are `newer_than` a timestamp, or all. `histogram` is of all such rows.

    Returns the ascending indices in `catalog` of the items of those rows, and their counts.
    """
    classes = _classify_accounts(events)
    classes = classes[events.find_item_indices(catalog) >= 0] if newer_than is not None else classes
    events = events.reindex_items(catalog)
    pair_weights = None if events.weights is None else events.merge_duplicates().weights
    timestamps = get_timestamps(events)
    is_new = np.ones(len(timestamps), bool) if newer_than is None else timestamps > newer_than
    is_counted_item = np.bincount(events.item_indices[is_new], minlength=len(catalog)) > 0
    counted_items = np.flatnonzero(is_counted_item)
    item_count = len(counted_items)
    item_indices = np.cumsum(is_counted_item, dtype=np.int32)[events.item_indices] - 1  # valid for the new rows
    ages = np.zeros(len(timestamps), np.float32)
    ages[is_new] = histogram.compute_ages(timestamps[is_new]) * np.float32(max(histogram.row_counts.sum(), 1))
    is_first = events.mark_pair_starts()

    def count_pairs(is_counted_row: np.ndarray, row_half_lives: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(is_counted_row)
        is_new_pair = is_new[rows]
        rows = rows[is_new_pair]
        indices = item_indices[rows].astype(np.int64) * _CLASS_COUNT + classes[rows]
        weights = None if pair_weights is None else pair_weights[is_new_pair]
        counts = count_with_decay(
            indices, ages[rows], row_half_lives.tolist(), item_count * _CLASS_COUNT, weights=weights, fixed_point=True
        )
        return counts.reshape(len(row_half_lives), item_count, _CLASS_COUNT)

    trend_half_lives, horizon_half_lives = np.split(half_lives, [len(TREND_HALF_LIVES)])
    decayed_counts = [count_pairs(np.roll(is_first, -1), trend_half_lives), count_pairs(is_first, horizon_half_lives)]
    first_ages = np.full(item_count, -np.inf, np.float32)
    last_ages = np.full(item_count, np.inf, np.float32)
    np.maximum.at(first_ages, item_indices[is_new], ages[is_new])
    np.minimum.at(last_ages, item_indices[is_new], ages[is_new])
    return counted_items, ActivityCounts(
        np.concatenate(decayed_counts),
        np.bincount(classes[is_first & is_new], minlength=_CLASS_COUNT),
        first_ages,
        last_ages,
        np.bincount(item_indices[is_new & ~is_first], minlength=item_count),
    )


def compute_class_ratios(class_counts: np.ndarray) -> tuple[float | None, ...]:
    """Return `TrendScale.class_ratios` for a log with the (account classes,) pair counts."""
    earlier_counts = np.cumsum(class_counts)[:-1].tolist()
    return tuple(
        count / earlier if earlier else None
        for count, earlier in zip(class_counts[1:].tolist(), earlier_counts, strict=True)
    )


def add_limited_counts(base: np.ndarray, decayed_counts: np.ndarray, scale: TrendScale) -> np.ndarray:
    """Add the (half-lives, items, account classes) `decayed_counts` to the (half-lives, items) `base`.

    A class adds at most a multiple of what the more established classes predict, so a burst of new accounts cannot
    make a trend by itself. Where nearly all accounts are new, as in a session log, that limit is never reached.
    """
    total = base + decayed_counts[..., _RETURNING]
    for account_class, ratio in enumerate(scale.class_ratios, _FIRST_VISIT):
        counts = decayed_counts[..., account_class]
        total += counts if ratio is None else np.minimum(counts, _BURST_TOLERANCE * ratio * (total + 1))
    return np.asarray(total)

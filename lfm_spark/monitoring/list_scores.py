"""Scoring of published lists, and of the baselines as of their cutoff, on the rows that came after."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import merge_sorted_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.splits import get_timestamps, mark_targets
from lfm_spark.data.timestamps import DAY
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import PartitionedCollection, T
from lfm_spark.evaluation.baselines.popularity import compute_decayed_counts, recommend_fixed_order, recommend_own_items
from lfm_spark.evaluation.holdout import select_target_pairs
from lfm_spark.evaluation.metrics import compute_ranking_sums
from lfm_spark.evaluation.published_lists import PublishedLists, mark_control_users, select_arm
from lfm_spark.monitoring.experiment import UserOutcomes

_TRENDING_HALF_LIVES = [DAY / 4, 2 * DAY, 16 * DAY]
_SCORE_DECIMALS = 9  # so that rounding errors, which depend on the partitioning, break no ties


@dataclass(frozen=True)
class MethodSums:
    """One method's sums over users. `+` merges disjoint sets of users."""

    user_count: int  # of the users with a target
    hit_user_count: float
    ndcg: float
    hit_value: float

    def __add__(self, other: MethodSums) -> MethodSums:
        return MethodSums(*map(operator.add, astuple(self), astuple(other)))


def _select_period(events: Events, start: int, end: int) -> Events:
    timestamps = get_timestamps(events)
    return events.filter_rows((start < timestamps) & (timestamps <= end))


def rank_trending_items(history: History, cutoff: int) -> pa.Array:
    """Return the items with a positive row up to `cutoff`, by descending trend and then by key."""
    item_ids = history.events.map(lambda events: events.items).reduce(lambda a, b: merge_sorted_ids([a, b]))
    broadcast = history.engine.broadcast(item_ids)

    def count_pairs(events: Events) -> np.ndarray:
        pairs = _select_period(events, int(NULL_TIMESTAMP), cutoff).get_training_pairs()
        return compute_decayed_counts(pairs, broadcast.value, cutoff, [np.inf, *_TRENDING_HALF_LIVES])

    pair_counts, *decayed_counts = history.events.map(count_pairs).sum()
    order = np.argsort(-np.log1p(decayed_counts).sum(axis=0).round(_SCORE_DECIMALS), kind="stable")
    return item_ids.take(order[pair_counts[order] > 0])


@dataclass(frozen=True)
class ScoredInput:
    """The rows to score on. `values` has those with a value, and is None without `columns.value`."""

    history: History
    values: PartitionedCollection[Events] | None
    only_seen: bool  # whether only the types in `events.seen` are targets

    def map_lists(
        self, lists: PublishedLists, function: Callable[[Events, Events, Events], T]
    ) -> PartitionedCollection[T]:
        """Apply `function` to each partition's list rows, events and rows with a value."""
        events = self.history.events
        rows = events.zip(self.values) if self.values else events.map(lambda part: (part, _create_empty_values(part)))
        return lists.rows.zip_with(rows, lambda listed, pair: function(listed, *pair))


def _create_empty_values(events: Events) -> Events:
    empty = Events.create_empty(events.partition, events.users[:0], events.items)
    return replace(empty, values=np.zeros(0, np.float32), timestamps=np.zeros(0, np.int64))


def _sum_values(rows: Events) -> np.ndarray:
    return np.bincount(rows.user_indices, rows.values, len(rows.users))


def _sort_lists(lists: Interactions, keys: np.ndarray | None) -> Interactions:
    """Sort each user's items by the (entries,) `keys`, keeping the order of ties."""
    assert keys is not None
    order = np.lexsort((keys, lists.user_indices))
    return Interactions(lists.partition, lists.users, lists.items, lists.indptr, lists.item_indices[order])


def _sum_hits(lists: Interactions, targets: Interactions, values: Events, n: int) -> MethodSums:
    """Return the sums of `compute_ranking_sums` for the users of `lists`, and the value of the listed pairs."""
    totals = compute_ranking_sums(targets.select_users(lists.users), lists, n, None)[0].totals
    is_listed = _sort_lists(lists, lists.item_indices).contains_pairs(values)
    hit_value = float(_sum_values(values.filter_rows(is_listed)).sum())
    return MethodSums(int(totals["test_users"]), totals["hit_rate"], totals["ndcg"], hit_value)


def score_methods(
    lists: PublishedLists, scored: ScoredInput, start: int, end: int, ranked_items: pa.Array
) -> dict[str, MethodSums]:
    """Return the sums of each method on the rows with `start` < timestamp <= `end`.

    The baselines know the rows up to `start`, follow `ranked_items`, and are scored outside the control group.
    """
    exclude_seen = lists.exclude_seen
    only_seen = scored.only_seen
    n = lists.rows.map(lambda rows: int(rows.counts.max(initial=1))).reduce(max)
    broadcast = scored.history.engine.broadcast(ranked_items)

    def score_partition(rows: Events, events: Events, values: Events) -> dict[str, MethodSums]:
        period = _select_period(events, start, end).drop_empty_users()
        values = _select_period(values, start, end)
        rows = rows.select_users(period.users).drop_empty_users()  # the other users add nothing to any sum
        past = events.select_users(rows.users)
        past = past.filter_rows(get_timestamps(past) <= start)
        treated = select_arm(rows, is_control=False)
        control = select_arm(rows, is_control=True)

        no_items = Interactions.create_empty(rows.partition, treated.users, rows.items)
        excluded = past.get_seen_pairs() if exclude_seen else no_items
        trending = recommend_fixed_order(broadcast.value, excluded.select_users(treated.users), n)
        own_items = recommend_own_items(past, True, broadcast.value, no_items, n)
        targets_with_repeats = select_target_pairs(period, only_seen)
        targets = targets_with_repeats.filter_rows(~excluded.contains_pairs(targets_with_repeats))
        return {
            "lfm": _sum_hits(_sort_lists(treated, treated.values), targets, values, n),
            "control": _sum_hits(_sort_lists(control, control.values), targets, values, n),
            "trending": _sum_hits(trending, targets, values, n),
            "buy_again": _sum_hits(own_items, targets_with_repeats, values, n),
        }

    return scored.map_lists(lists, score_partition).reduce(lambda a, b: {method: a[method] + b[method] for method in a})


def compute_outcomes(
    lists: PublishedLists, scored: ScoredInput, start: int, end: int
) -> PartitionedCollection[UserOutcomes]:
    """Count the conversions and sum the values of every user with a list, for `start` < timestamp <= `end`."""
    only_seen = scored.only_seen

    def sum_partition(rows: Events, events: Events, values: Events) -> UserOutcomes:
        period = _select_period(events, start, end).select_users(rows.users)
        conversions = period.sum_by_user(mark_targets(period, only_seen)).astype(np.float64)
        totals = _sum_values(_select_period(values, start, end).select_users(rows.users))
        return UserOutcomes(rows.users, mark_control_users(rows), conversions, totals)

    return scored.map_lists(lists, sum_partition)

"""Computing a history's item statistics on an engine, and advancing them by newer rows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import merge_sorted_ids, search_sorted_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.data.splits import get_timestamps, sample_user_mask
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import Engine, PartitionedCollection
from lfm_spark.features.blend import Blend, create_default_blend
from lfm_spark.features.counting import ItemSequences, compute_transition_rows, merge_transitions
from lfm_spark.features.item_activity import (
    HORIZON_HALF_LIVES,
    TREND_HALF_LIVES,
    ActivityCounts,
    ItemActivity,
    TrendScale,
    add_limited_counts,
    compute_class_ratios,
    count_activity,
)
from lfm_spark.features.item_statistics import DEFAULT_HORIZON, ItemStatistics
from lfm_spark.features.time_range import HourlyHistogram, TimeRange

log = logging.getLogger("lfm")

# Transitions are counted on about the larger of these numbers of pairs, so that a task's memory grows only with items.
_TRANSITION_PAIRS = 1_500_000
_TRANSITION_PAIRS_PER_ITEM = 50
_MAX_TRANSITION_TASKS = 16  # each receives all of those pairs
_ACTIVITY_RANGE_SIZE = 16_384  # items summed by one task, so that the driver receives each item's counts only once


def _get_pair_limit(item_count: int) -> int:
    return max(_TRANSITION_PAIRS, _TRANSITION_PAIRS_PER_ITEM * item_count)


def _count_transitions(
    engine: Engine,
    pairs: PartitionedCollection[Interactions],
    pair_count: int,
    catalog: pa.Array,
    earlier: ItemActivity | None = None,
) -> tuple[CsrMatrix, np.ndarray]:
    """Return the transition matrix of a sample of the users, and `ItemActivity.sequence_counts`.

    With `earlier`, only the transitions from or to a newer pair are counted, and the item counts include its own.
    """
    item_count = len(catalog)
    earlier_counts = earlier.sequence_counts if earlier else np.zeros(item_count, np.float32)
    newer_than = earlier.newest_timestamp if earlier else None
    broadcast = engine.broadcast((catalog, earlier_counts))
    user_fraction = _get_pair_limit(item_count) / max(pair_count, 1)
    resources = engine.get_resources()
    core_count = resources.executor_count * resources.executor_cores
    task_count = min(core_count, _MAX_TRANSITION_TASKS, item_count, 1 + pair_count // 100_000)

    def send_sequences(partition: Interactions) -> list[tuple[int, ItemSequences]]:
        if user_fraction < 1:
            partition = partition.take_users(np.flatnonzero(sample_user_mask(partition, user_fraction)))
        sequences = ItemSequences.from_interactions(partition.reindex_items(broadcast.value[0]), newer_than)
        return [(task, sequences) for task in range(task_count)]

    def count_rows(task: int, sequences: list[ItemSequences]) -> tuple[CsrMatrix, np.ndarray]:
        joined = ItemSequences.concatenate(sequences)
        item_counts = broadcast.value[1] + joined.count_new_steps(item_count)
        return compute_transition_rows(joined, item_counts, task, task_count), item_counts[task::task_count]

    with pairs.shuffle(send_sequences, count_rows, task_count) as results:
        matrices, item_counts = zip(*results.collect(), strict=True)
    order = np.argsort(np.argsort(np.arange(item_count) % task_count, kind="stable"))
    return CsrMatrix.stack_rows(matrices).take_rows(order), np.concatenate(item_counts)[order].astype(np.float32)


def _select_newest_pairs(history: History) -> tuple[PartitionedCollection[Interactions], int]:
    """Return the training pairs, or of a large log only the newest, with their count."""
    dataset = history.training_data
    pair_limit = 2 * _get_pair_limit(len(dataset.summary.catalog))
    if dataset.summary.pair_count <= pair_limit:
        return dataset.pairs, dataset.summary.pair_count
    histogram = dataset.pairs.map(lambda pairs: HourlyHistogram.from_timestamps(get_timestamps(pairs))).sum()
    start = histogram.find_start_of_newest(pair_limit)
    newest_pairs = dataset.pairs.map(lambda pairs: pairs.filter_rows(get_timestamps(pairs) >= start))
    return newest_pairs, int(histogram.row_counts[histogram.first >= start].sum())


def _sum_activity(
    engine: Engine,
    positives: PartitionedCollection[Events],
    catalog: pa.Array,
    histogram: HourlyHistogram,
    scale: TrendScale,
    newer_than: int | None = None,
) -> ActivityCounts:
    broadcast = engine.broadcast((catalog, histogram, scale.half_lives, newer_than))
    item_count = len(catalog)
    starts = range(0, max(item_count, 1), _ACTIVITY_RANGE_SIZE)

    def send_counts(events: Events) -> Iterator[tuple[int, tuple[np.ndarray, ActivityCounts]]]:
        item_indices, counts = count_activity(events, *broadcast.value)
        return counts.split_by_item(item_indices, starts)

    with positives.shuffle(
        send_counts,
        lambda index, parts: ActivityCounts.sum_parts(parts, min(starts.step, item_count - starts[index])),
        len(starts),
    ) as sums:
        ranges = sums.collect()
    parts = [(start + np.arange(len(part.first_ages)), part) for start, part in zip(starts, ranges, strict=True)]
    class_counts = ranges[0].class_counts  # every range has those of all items
    return ActivityCounts.sum_parts(parts, item_count)._replace(class_counts=class_counts)


def _split_trend(counts: np.ndarray) -> list[np.ndarray]:
    """Return the float32 (items, half-lives) trend and horizon trend of the (half-lives, items) `counts`."""
    return [np.ascontiguousarray(part.T, np.float32) for part in np.split(counts, [len(TREND_HALF_LIVES)])]


def compute_item_statistics(
    history: History, split: str, horizon: int = DEFAULT_HORIZON, limits_bursts: bool = True
) -> ItemStatistics:
    """Return the statistics of the items that `history` trains, for lists that are used for `horizon` microseconds."""
    engine = history.engine
    dataset = history.training_data
    catalog = dataset.summary.catalog
    if split == "random":
        trend = np.repeat(catalog.popularity[:, None], len(TREND_HALF_LIVES), axis=1).astype(np.float32)
        tied_pairs = dataset.pairs.map(lambda pairs: replace(pairs, timestamps=None))
        transitions, _ = _count_transitions(engine, tied_pairs, dataset.summary.pair_count, catalog.ids)
        return ItemStatistics(catalog.ids, split, TimeRange(), trend, transitions)

    start = history.window_start
    positives = history.events.map(lambda events: events.select_positives(start))
    histogram = positives.map(lambda events: HourlyHistogram.from_timestamps(get_timestamps(events))).sum()
    scale = TrendScale(horizon, int(histogram.row_counts.sum()), histogram.estimate_rows_per_period(horizon))
    counts = _sum_activity(engine, positives, catalog.ids, histogram, scale)
    limited_scale = scale._replace(class_ratios=compute_class_ratios(counts.class_counts))
    zeros = np.zeros((len(TREND_HALF_LIVES) + len(HORIZON_HALF_LIVES), len(catalog)))
    trend, horizon_trend = _split_trend(
        add_limited_counts(zeros, counts.decayed_counts, limited_scale if limits_bursts else scale)
    )
    transitions, sequence_counts = _count_transitions(engine, *_select_newest_pairs(history), catalog.ids)
    newest_timestamp = int(histogram.last.max(initial=NULL_TIMESTAMP))
    item_arrays = (counts.first_ages, counts.last_ages, counts.repeat_counts.astype(np.float32), sequence_counts)
    activity = ItemActivity(limited_scale, newest_timestamp, horizon_trend, *item_arrays)
    return ItemStatistics(catalog.ids, split, histogram.get_time_range(), trend, transitions, activity)


def advance_item_statistics(
    engine: Engine, statistics: ItemStatistics, positives: PartitionedCollection[Events], active_ids: pa.Array
) -> ItemStatistics:
    """Add the rows that are newer than `statistics`, and their items.

    `positives` has all positive events of the users with such a row.
    `active_ids` are the ascending items of those rows.
    """
    earlier_ids = statistics.ids
    statistics = statistics.extend_catalog(merge_sorted_ids([earlier_ids, active_ids]))
    earlier = statistics.activity
    assert earlier
    newer_than = earlier.newest_timestamp
    histogram = positives.map(
        lambda events: HourlyHistogram.from_timestamps(get_timestamps(events)[get_timestamps(events) > newer_than])
    ).sum()
    row_count = int(histogram.row_counts.sum())
    counts = _sum_activity(engine, positives, active_ids, histogram, earlier.scale, newer_than)
    active = search_sorted_ids(active_ids, statistics.ids)
    decays = np.exp2(-row_count / earlier.scale.half_lives)
    totals = np.vstack([statistics.trend.T, earlier.horizon_trend.T]) * decays[:, None]
    totals[:, active] = add_limited_counts(totals[:, active], counts.decayed_counts, earlier.scale)
    trend, horizon_trend = _split_trend(totals)
    pairs = positives.map(Events.merge_duplicates)
    new_transitions, sequence_counts = _count_transitions(engine, pairs, row_count, statistics.ids, earlier)
    first_ages = earlier.first_ages + np.float32(row_count)
    is_new_item = search_sorted_ids(active_ids, earlier_ids) < 0
    first_ages[active[is_new_item]] = counts.first_ages[is_new_item]
    last_ages = earlier.last_ages + np.float32(row_count)
    last_ages[active] = counts.last_ages
    repeat_counts = earlier.repeat_counts.copy()
    repeat_counts[active] += counts.repeat_counts
    item_arrays = (horizon_trend, first_ages, last_ages, repeat_counts, sequence_counts)
    activity = ItemActivity(earlier.scale, int(histogram.last[-1]), *item_arrays)
    transitions = merge_transitions(statistics.transitions, earlier.sequence_counts, new_transitions, sequence_counts)
    time_range = statistics.time_range._replace(now=histogram.get_time_range().now)
    return replace(statistics, time_range=time_range, trend=trend, transitions=transitions, activity=activity)


def upgrade_item_statistics(stored: ItemStatistics, history: History) -> ItemStatistics:
    """Add the activity that format 2 lacks, from the training `history`. Rebuild the rest if its rows are scrambled."""
    computed = compute_item_statistics(history, stored.split, limits_bursts=False)
    stored = replace(stored, activity=computed.activity)
    has_same_trend = np.allclose(computed.trend, stored.trend, atol=1e-3)
    if has_same_trend and np.array_equal(computed.transitions.indices, stored.transitions.indices):
        return stored
    log.warning("rebuilt the model's blend table from its history, because its rows were out of order")
    return replace(stored, trend=computed.trend, transitions=computed.transitions)


def _has_repeats(positives: Events) -> bool:
    return not positives.mark_pair_starts().all()


def _has_views(positives: Events) -> bool:
    return positives.is_seen is not None and not positives.is_seen.all()


def build_blend(history: History, split: str, horizon: int = DEFAULT_HORIZON) -> Blend:
    """Return a blend with the statistics of `history` and the default weights."""

    def is_true_anywhere(predicate: Callable[[Events], bool]) -> bool:
        return any(history.events.map(lambda events: predicate(events.select_positives())).collect())

    return create_default_blend(
        compute_item_statistics(history, split, horizon),
        has_repeats=is_true_anywhere(_has_repeats),
        has_views=is_true_anywhere(_has_views),
    )

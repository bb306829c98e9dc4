"""Loading of tables as histories and datasets, validated and cleaned as the settings describe."""

from __future__ import annotations

import difflib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lfm_spark.data.cleaning import (
    READ,
    REPEATED,
    EventColumn,
    LoadStatistics,
    RowCleaner,
    TimestampColumn,
    ValueColumn,
)
from lfm_spark.data.column_resolver import ColumnResolver
from lfm_spark.data.columns import find_field, get_column, get_top_level_names, get_value_type, require_field
from lfm_spark.data.erased_users import ErasureFilter
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import RESERVED_NAMES, IdColumn, IdColumns
from lfm_spark.data.ids import merge_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.profile import InputProfile
from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.data.values import check_numeric_column
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.partitioning import choose_partition_count
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.errors import InputError

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")

PartitionLayout = tuple[IdColumns, int]  # the id columns and the partition count to match


def format_row_counts(row_counts: Counter[str]) -> str:
    """Format `History.row_counts` for a message."""
    reasons = [f"{count:,} with {reason}" for reason, count in row_counts.items() if reason != READ]
    return ", ".join([f"{row_counts[READ]:,} rows read", *reasons])


def load_history(
    engine: Engine,
    table: InputTable,
    settings: Settings,
    *,
    run_date: date | None = None,
    layout: PartitionLayout | None = None,
    require_timestamps: bool = False,
    keep_timestamps: bool = False,
    window_start: int | None = None,
    profile: InputProfile | None = None,
    table_name: str = "The input",
    reserved_names: Sequence[str] = RESERVED_NAMES,
    erasure_filter: ErasureFilter | None = None,
) -> History:
    """Load every row of `table` up to `run_date`. The table is scanned once, unless its timestamps were misparsed.

    `window_start`, in microseconds since 1970, overrides `input.window_days`. With `require_timestamps`, the table must
    have timestamps. With `keep_timestamps`, any that it has are read, even if training would not use them.
    A history with the `layout` of another is only scored, so it needs no trainable row.
    `profile` is that of the training input, and decides what a smaller table cannot.
    """
    ids = IdColumns.from_schema(table.schema, settings.columns.user, settings.columns.item, table_name, reserved_names)
    ids = ids.match_types(layout[0], table_name) if layout else ids
    splits_by_time = not {settings.validation.split, settings.blend.split}.isdisjoint({"time", "last"})
    require_timestamps = require_timestamps or (not layout and splits_by_time)
    resolver = ColumnResolver(table.schema, settings, table_name, profile)
    resolver.reject_label_column()
    time_column = resolver.resolve_timestamp(
        run_date, window_start, require_timestamps=require_timestamps, keep_timestamps=keep_timestamps
    )
    is_time_for_erasure_only = bool(erasure_filter) and time_column is None
    if is_time_for_erasure_only:  # only a row's time shows that an erased user has returned
        time_column = resolver.resolve_timestamp(None, None, require_timestamps=False, keep_timestamps=True)
    rating = resolver.resolve_rating()
    event = resolver.resolve_event()
    weight = resolver.resolve_weight()
    cleaner = RowCleaner(ids.user, ids.item, rating, time_column, event, weight, resolver.resolve_basket())
    cleaner = replace(cleaner, erasure_filter=erasure_filter)
    partition_count = layout[1] if layout else _create_partition_counter(engine, settings)
    events, statistics = load_events(table, cleaner, partition_count, "interactions")
    with ExitStack() as on_failure:
        on_failure.enter_context(events)
        _require_rows(statistics.kept_count if layout else statistics.trainable_count, statistics, table_name)
        has_timestamps = False
        if time_column and not is_time_for_erasure_only:
            has_timestamps = _check_time_usage(time_column, statistics, table_name)
        if time_column and not has_timestamps:
            if require_timestamps:
                raise InputError(
                    f"Column {time_column.name!r} holds no usable times. Name another in columns.timestamp."
                )
            with events:
                events = on_failure.enter_context(events.map(_drop_timestamps).cache("interactions"))
        weighted = _resolve_weighted(cleaner, statistics, profile)
        if weighted is False:
            with events:
                events = on_failure.enter_context(events.map(_drop_weights).cache("interactions"))
        if cleaner.events:
            _check_event_names(cleaner.events, statistics.event_types, is_strict=not layout)
        start = None
        profile = InputProfile(weighted=weighted)
        if time_column and has_timestamps:
            start = time_column.start
            day_first = statistics.date_order.resolve_day_first(time_column.name, time_column.day_first)
            profile = InputProfile(time_column.name, day_first, weighted)
        versions = dict(table.versions)
        history = History(engine, ids, events, has_timestamps, start, statistics.row_counts, versions, profile)
        summary = None if layout else history.training_data.summary  # a pass over every row, which only training needs
        on_failure.pop_all()
    if not summary:
        log.info(f"{table_name}: {format_row_counts(history.row_counts)}")
        return history
    if repeated_count := statistics.trainable_count - summary.pair_count:
        history.row_counts[REPEATED] = repeated_count
    size = f"{summary.pair_count:,} pairs of {summary.user_count:,} users and {len(summary.catalog):,} items"
    log.info(f"{table_name}: {format_row_counts(history.row_counts)}; {size}")
    return history


def load_pairs(
    engine: Engine,
    table: InputTable,
    layout: PartitionLayout,
    table_name: str,
    value_column: str | None = None,
    may_be_empty: bool = True,
) -> Dataset:
    """Load a table of (user, item) with the column names of `layout`. A repeated pair keeps its largest value."""
    reference_ids, partition_count = layout
    ids = IdColumns.from_schema(table.schema, reference_ids.user.name, reference_ids.item.name, table_name)
    ids = ids.match_types(reference_ids, table_name)
    column = None if value_column is None else require_field(table.schema, value_column, "columns.rating", table_name)
    if column is not None:
        check_numeric_column(column, "numbers", "columns.rating")
    cleaner = RowCleaner(ids.user, ids.item, None if column is None else ValueColumn(column.name, "number"))
    events, statistics = load_events(table, cleaner, partition_count, table_name)
    with events:
        if not may_be_empty:
            _require_rows(statistics.trainable_count, statistics, table_name)
        return Dataset.from_pairs(engine, ids, events.map(_keep_max_values).cache(table_name))


def load_samples(
    engine: Engine, table: InputTable, settings: Settings, erasure_filter: ErasureFilter | None = None
) -> Dataset:
    """Load a table of (user, item, label), with the labels as values."""
    table_name = "The samples table"
    ids = IdColumns.from_schema(table.schema, settings.columns.user, settings.columns.item, table_name)
    if (label := find_field(table.schema, "label")) is None:
        raise InputError(f"{table_name} has no column 'label'. Make it with `lfm negatives`, or give it as --input.")
    check_numeric_column(label, "labels", "columns.rating")
    cleaner = RowCleaner(ids.user, ids.item, ValueColumn(label.name, "label"), erasure_filter=erasure_filter)
    events, statistics = load_events(table, cleaner, _create_partition_counter(engine, settings), "samples")
    with events:
        _require_rows(statistics.kept_count, statistics, table_name)
        log.info(f"{table_name}: {format_row_counts(statistics.row_counts)}")
        return Dataset.from_pairs(engine, ids, events.map(_keep_max_values).cache("samples"))


def load_users(engine: Engine, table: InputTable, layout: PartitionLayout, table_name: str) -> Dataset:
    """Load a table of users, as a dataset in which no user has an item."""
    ids, partition_count = layout
    user = IdColumn.from_schema(table.schema, ids.user.name, "columns.user", table_name)
    user = user.match_type(ids.user, table_name)
    no_items = pa.array([], ids.item.key_type)
    events, statistics = load_events(table, RowCleaner(user, None), partition_count, table_name)
    with events:
        _require_rows(statistics.kept_count, statistics, table_name)
        users = events.map(lambda rows: Interactions.create_empty(rows.partition, rows.users, no_items))
        users = users.cache(table_name)
    return Dataset.from_pairs(engine, ids._replace(user=user), users)


def collect_item_keys(table: InputTable, reference: IdColumn, table_name: str) -> pa.Array:
    """Collect the distinct item keys of a table on the driver, ascending, in the key type of `reference`."""
    item = IdColumn.from_schema(table.schema, reference.name, "columns.item", table_name)
    item = item.match_type(reference, table_name)

    def collect_distinct_keys(batches: Iterator[pa.RecordBatch]) -> pa.Array:
        batch_keys = [item.encode_ids(get_column(batch, item.name)).drop_null().unique() for batch in batches]
        return merge_sorted_ids([pa.array([], item.key_type), *batch_keys])

    split_keys = table.scan(get_top_level_names(table.schema, [item.name]), collect_distinct_keys)
    return split_keys.reduce(lambda left, right: merge_sorted_ids([left, right]))


def collect_table(table: InputTable, names: Sequence[str]) -> pa.Table:
    """Collect the columns `names` of a small table on the driver, under the names that `find_field` gives them."""
    fields = [require_field(table.schema, name, "the setting", "The table") for name in dict.fromkeys(names)]
    schema = pa.schema([column.with_type(get_value_type(column.type)).with_nullable(True) for column in fields])

    def select_columns(batches: Iterator[pa.RecordBatch]) -> list[pa.Table]:
        return [pa.table([get_column(batch, name) for name in schema.names], schema=schema) for batch in batches]

    split_tables = table.scan(get_top_level_names(table.schema, schema.names), select_columns).collect()
    return pa.concat_tables([schema.empty_table(), *itertools.chain.from_iterable(split_tables)]).combine_chunks()


def _create_partition_counter(engine: Engine, settings: Settings) -> Callable[[int], int]:
    """Return a function from a row count to a partition count."""
    return lambda row_count: choose_partition_count(row_count, engine.get_resources(), settings.train)


def load_events(
    table: InputTable, cleaner: RowCleaner, partition_count: int | Callable[[int], int], cache_name: str
) -> tuple[PartitionedCollection[Events], LoadStatistics]:
    """Clean the rows, shuffle them by user and cache them. `partition_count` may be a function of the row count."""
    empty_rows = cleaner.create_empty_rows()

    def receive_rows(partition: int, messages: list[EncodedRows | LoadStatistics]) -> tuple[Events, LoadStatistics]:
        statistics = sum((message for message in messages if isinstance(message, LoadStatistics)), LoadStatistics())
        chunks = [message for message in messages if isinstance(message, EncodedRows)]
        return build_events(partition, [empty_rows, *chunks]), statistics

    with ExitStack() as exit_stack:
        column_names = get_top_level_names(table.schema, cleaner.columns)
        cleaned: PartitionedCollection[Any] = exit_stack.enter_context(table.scan(column_names, cleaner))
        if isinstance(partition_count, int):
            count = partition_count
        else:
            rows, split_statistics = cleaned.cache_columns(2, f"{cache_name}, as read")
            exit_stack.enter_context(rows)
            count = partition_count(split_statistics.sum().kept_count)
            cleaned = exit_stack.enter_context(rows.zip(split_statistics))
        shuffled: PartitionedCollection[Any] = cleaned.shuffle(
            lambda split: _send_rows(split, count), receive_rows, count
        )
        exit_stack.enter_context(shuffled)
        events, partition_statistics = shuffled.cache_columns(2, cache_name)
    with ExitStack() as exit_stack:
        exit_stack.enter_context(events)
        statistics = partition_statistics.sum()
        if not (corrected_cleaner := cleaner.correct_timestamp_column(statistics)):
            exit_stack.pop_all()
            _warn_about_padded_ids(statistics)
            return events, statistics
    # A second pass is needed only for a counter in the time column, or for month-first dates.
    return load_events(table, corrected_cleaner, partition_count, cache_name)


def _send_rows(
    split: tuple[list[EncodedRows], LoadStatistics], partition_count: int
) -> Iterator[tuple[int, EncodedRows | LoadStatistics]]:
    """Yield a split's shuffle messages: its rows to their user partitions, and its statistics to partition 0."""
    chunks, statistics = split
    for rows in chunks:
        yield from rows.split_by_partition(partition_count)
    yield 0, statistics


def _check_time_usage(time_column: TimestampColumn, statistics: LoadStatistics, table_name: str) -> bool:
    """Return whether `time_column` has usable timestamps, and log the outcome for an inferred column."""
    if not time_column.is_inferred:
        return statistics.timestamped_count > 0
    name = time_column.name
    if statistics.has_calendar_times:
        log.info(f'{table_name}: times are read from column {name!r}. To use none, set columns.timestamp to "".')
    else:
        log.warning(f"{table_name}: column {name!r} holds no dates. To use it anyway, name it in columns.timestamp.")
    return statistics.has_calendar_times


def _resolve_weighted(cleaner: RowCleaner, statistics: LoadStatistics, profile: InputProfile | None) -> bool | None:
    """Return whether the rows' weights apply, or None if the settings name none.

    Weights make a pair's repeats add up, so weights that are all 1 must be dropped to change nothing. A later input
    follows the training input, or else every user's history hash would differ from the trained one.
    """
    if not (cleaner.weight or (cleaner.events and cleaner.events.weights)):
        return None
    return profile.weighted if profile and profile.weighted is not None else statistics.has_weights


def _drop_weights(events: Events) -> Events:
    return replace(events, weights=None)


def _drop_timestamps(events: Events) -> Events:
    return replace(events, timestamps=None)


def _keep_max_values(events: Events) -> Interactions:
    """Return one entry for each pair, with its largest value, which `build_events` has sorted last."""
    events = events.select_positives()
    is_last = events.mark_pair_starts()
    is_last[:-1] = is_last[1:]
    is_last[-1:] = True
    return events.filter_rows(is_last).merge_duplicates().drop_empty_users()


def _require_rows(usable_count: int, statistics: LoadStatistics, table_name: str) -> None:
    if not usable_count:
        raise InputError(
            f"{table_name} has no usable rows ({format_row_counts(statistics.row_counts)}). "
            "Check the path, input.where and the date window."
        )


def _warn_about_padded_ids(statistics: LoadStatistics) -> None:
    for name, count in statistics.padded_counts.items():
        example = statistics.padded_examples[name]
        log.warning(
            f"Column {name!r} has whitespace around the id in {count:,} rows, such as {example!r}, which is a "
            f"different id from {example.strip()!r}. Trim the column if they are meant to be the same."
        )


def _check_event_names(column: EventColumn, actual_types: frozenset[str], is_strict: bool) -> None:
    """Detect a typo: a configured event type that never occurs, while other types occur that are not configured.

    Raise if `is_strict` and one of those is a close match. Otherwise log a warning.
    """
    configured_types = {*column.weights, *(column.seen or ())}
    other_types = {name.lower(): name for name in sorted(actual_types - configured_types)}
    if not other_types:
        return
    for name in sorted(configured_types - actual_types):
        setting = "events.weights" if name in column.weights else "events.seen"
        cause = f"{setting} names the event {name!r}, which column {column.name!r} never holds."
        close_matches = [
            other_types[match] for match in difflib.get_close_matches(name.lower(), other_types, n=1, cutoff=0.8)
        ]
        if close_matches and is_strict:
            raise InputError(f"{cause} Did you mean {close_matches[0]!r}? If both are real, give that a weight too.")
        examples = ", ".join(list(other_types.values())[:20])
        log.warning(f"{cause} It holds these, which no setting names: {examples}.")

"""Conversion of record batches to encoded rows, with a count of the excluded rows for each reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.baskets import hash_basket_ids
from lfm_spark.data.columns import WHITESPACE, get_column, is_text, reject_values, to_mask
from lfm_spark.data.date_order import DateOrderEvidence
from lfm_spark.data.erased_users import ERASED, ErasureFilter
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.rows import EncodedRows
from lfm_spark.data.timestamps import YEAR_1980, DigitDateCounts, TimestampParser
from lfm_spark.data.values import MAX_RATING, RATING_RANGE, parse_numbers
from lfm_spark.errors import InputError

# Keys of `LoadStatistics.row_counts`, which model.json stores.
READ = "read"
REPEATED = "repeated pair"
IN_THE_FUTURE = "a time in the future, taken as none"
AFTER_RUN_DATE = "a time after the run date"
BEFORE_WINDOW = "a time before the window"

_CHUNK_ROWS = 1 << 21
_CHUNK_BYTES = 1 << 28
_MAX_EVENT_TYPES = 1000  # that `LoadStatistics` keeps
_MAX_WEIGHT = 1e30  # keeps sums of weights finite in float32


@dataclass
class LoadStatistics:
    """Statistics of cleaned rows, which `+` merges. Their size does not grow with the row count."""

    row_counts: Counter[str] = field(default_factory=Counter)  # rows read, and rows excluded by reason
    kept_count: int = 0
    trainable_count: int = 0
    timestamped_count: int = 0  # kept rows that have a time
    has_calendar_times: bool = False  # whether any time is too large for a duration or a counter
    has_weights: bool = False  # whether a trainable row has a weight other than 1
    digit_dates: DigitDateCounts = field(default_factory=DigitDateCounts)
    date_order: DateOrderEvidence = field(default_factory=DateOrderEvidence)
    event_types: frozenset[str] = frozenset()
    padded_counts: Counter[str] = field(default_factory=Counter)  # rows whose id has surrounding whitespace, by column
    padded_examples: dict[str, str] = field(default_factory=dict)

    def __add__(self, other: LoadStatistics) -> LoadStatistics:
        return LoadStatistics(
            row_counts=self.row_counts + other.row_counts,
            kept_count=self.kept_count + other.kept_count,
            trainable_count=self.trainable_count + other.trainable_count,
            timestamped_count=self.timestamped_count + other.timestamped_count,
            has_calendar_times=self.has_calendar_times or other.has_calendar_times,
            has_weights=self.has_weights or other.has_weights,
            digit_dates=self.digit_dates + other.digit_dates,
            date_order=self.date_order + other.date_order,
            event_types=frozenset(sorted(self.event_types | other.event_types)[:_MAX_EVENT_TYPES]),
            padded_counts=self.padded_counts + other.padded_counts,
            padded_examples=other.padded_examples | self.padded_examples,
        )

    def exclude_rows(self, reason: str, is_excluded: np.ndarray, is_included: np.ndarray) -> None:
        """Count under `reason` the rows that are in both boolean masks, and clear them in `is_included`, in place."""
        if count := int(np.count_nonzero(is_excluded & is_included)):
            self.row_counts[reason] += count
            is_included &= ~is_excluded


class ValueColumn(NamedTuple):
    """A numeric column and its interpretation."""

    name: str
    # Only a "rating" is limited to `MAX_RATING`. Of a "sign", only whether it is above 0 is used.
    role: Literal["rating", "number", "sign", "label"]


@dataclass(frozen=True)
class TimestampColumn:
    """The time column and its bounds, in microseconds since 1970."""

    name: str
    zone: str
    max_timestamp: int  # later values are in the future, and become null
    start: int | None = None  # earlier rows are not trained on
    end: int | None = None  # of the run date: rows from this timestamp on are dropped, and every row needs one
    is_inferred: bool = False  # whether the column was chosen by its name alone
    # Options of `TimestampParser`:
    requires_calendar: bool = False
    parses_digit_dates: bool = True
    time_format: str | None = None
    day_first: bool | None = None


@dataclass(frozen=True)
class EventColumn:
    """The column of event types, with the settings `events.weights` and `events.seen`."""

    name: str
    weights: dict[str, float]
    seen: list[str] | None


@dataclass(frozen=True)
class RowCleaner:
    """Converts one split of a table to encoded rows. Without `item`, every row has the item 0."""

    user: IdColumn
    item: IdColumn | None
    value: ValueColumn | None = None
    timestamp: TimestampColumn | None = None
    events: EventColumn | None = None
    weight: str | None = None
    basket: str | None = None
    erasure_filter: ErasureFilter | None = None

    @property
    def columns(self) -> list[str]:
        names = [column.name for column in (self.user, self.item, self.value, self.timestamp, self.events) if column]
        return [*names, *filter(None, (self.weight, self.basket))]

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> tuple[list[EncodedRows], LoadStatistics]:
        statistics = LoadStatistics()
        return [self._clean_table(table, statistics) for table in _coalesce_batches(batches)], statistics

    def create_empty_rows(self) -> EncodedRows:
        """Return zero rows, with the arrays that every partition must have."""
        return self._clean_table(pa.table({name: pa.nulls(0) for name in self.columns}), LoadStatistics())

    def correct_timestamp_column(self, statistics: LoadStatistics) -> RowCleaner | None:
        """Return the cleaner to reread the table with, if its `statistics` show that timestamps were misparsed."""
        if not (column := self.timestamp):
            return None
        if statistics.digit_dates.is_coincidental(column.name):
            column = replace(column, parses_digit_dates=False)
        day_first = statistics.date_order.resolve_day_first(column.name, column.day_first)
        if statistics.date_order.ambiguous and day_first != (column.day_first is not False):
            column = replace(column, day_first=day_first)
        return None if column == self.timestamp else replace(self, timestamp=column)

    def _clean_table(self, table: pa.Table, statistics: LoadStatistics) -> EncodedRows:
        statistics.row_counts[READ] += len(table)
        users = self.user.encode_ids(get_column(table, self.user.name))
        items = self.item.encode_ids(get_column(table, self.item.name)) if self.item else pa.repeat(0, len(table))
        is_kept = np.ones(len(table), bool)
        for reason, keys in (("no user id", users), ("no item id", items)):
            if keys.null_count:
                statistics.exclude_rows(reason, to_mask(keys.is_null()), is_kept)

        def filter_values(values: pa.Array) -> pa.Array:
            return values if is_kept.all() else values.filter(pa.array(is_kept))

        def get_kept_values(name: str) -> pa.Array:
            return filter_values(get_column(table, name))

        def drop_rows(reason: str, is_dropped: np.ndarray) -> None:
            """Drop the rows of a mask over those that are kept so far."""
            is_remaining = np.ones(len(is_dropped), bool)
            statistics.exclude_rows(reason, is_dropped, is_remaining)
            is_kept[is_kept.copy()] = is_remaining
            arrays.update({name: array[is_remaining] for name, array in arrays.items()})

        arrays: dict[str, np.ndarray] = {}
        if self.timestamp:
            arrays["timestamps"] = _parse_timestamps(self.timestamp, get_kept_values(self.timestamp.name), statistics)
            if self.timestamp.end is not None:
                drop_rows(AFTER_RUN_DATE, arrays["timestamps"] >= self.timestamp.end)
        if self.erasure_filter:
            drop_rows(ERASED, self.erasure_filter(filter_values(users), arrays.get("timestamps")))
        if (timestamps := arrays.get("timestamps")) is not None:
            statistics.timestamped_count += int(np.count_nonzero(timestamps != NULL_TIMESTAMP))
            statistics.has_calendar_times |= bool(timestamps.max(initial=0) >= YEAR_1980)
        users = filter_values(users)
        items = filter_values(items)
        is_positive = np.ones(len(users), bool)
        if self.value:
            arrays |= _parse_values(self.value, get_kept_values(self.value.name), is_positive, statistics)
        if self.events:
            arrays |= _parse_event_types(self.events, get_kept_values(self.events.name), is_positive, statistics)
        if self.weight:
            amounts = _parse_amounts(self.weight, get_kept_values(self.weight), is_positive, statistics)
            arrays["weights"] = np.minimum(amounts * arrays.get("weights", 1), _MAX_WEIGHT).astype(np.float32)
        if self.basket:
            arrays["basket_hashes"] = hash_basket_ids(get_kept_values(self.basket))
        if "weights" in arrays:
            statistics.has_weights |= bool((is_positive & (arrays["weights"] != 1)).any())
        if not is_positive.all():
            arrays["is_positive"] = is_positive.copy()
        if self.timestamp and self.timestamp.start is not None:
            statistics.exclude_rows(BEFORE_WINDOW, arrays["timestamps"] < self.timestamp.start, is_positive)
        statistics.kept_count += len(users)
        statistics.trainable_count += int(np.count_nonzero(is_positive))
        rows = EncodedRows.from_keys(users, items, **arrays)
        _count_padded_ids(self.user.name, rows.users, rows.user_indices, statistics)
        if self.item:
            _count_padded_ids(self.item.name, rows.items, rows.item_indices, statistics)
        return rows


def _coalesce_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yield the batches as tables that are large enough to share an id dictionary, and small enough to copy."""
    pending: list[pa.RecordBatch] = []
    row_count = 0
    byte_count = 0
    for batch in batches:
        for start in range(0, len(batch), _CHUNK_ROWS):
            pending.append(batch.slice(start, _CHUNK_ROWS))
            row_count += len(pending[-1])
            byte_count += pending[-1].nbytes
            if row_count >= _CHUNK_ROWS or byte_count >= _CHUNK_BYTES:
                yield pa.Table.from_batches(pending)
                pending = []
                row_count = 0
                byte_count = 0
    if pending:
        yield pa.Table.from_batches(pending)


def _parse_timestamps(column: TimestampColumn, values: pa.Array, statistics: LoadStatistics) -> np.ndarray:
    parser = TimestampParser(
        column.name,
        column.zone,
        parses_digit_dates=column.parses_digit_dates,
        requires_calendar=column.requires_calendar,
        time_format=column.time_format,
        day_first=column.day_first,
    )
    timestamps = parser.parse_values(values)
    statistics.digit_dates += parser.digit_date_counts
    statistics.date_order += parser.date_order
    if column.end is not None:
        if (timestamps == NULL_TIMESTAMP).any():
            raise InputError(
                f"Column {column.name!r} has rows without a time, which may lie after the run date. Fill them in, "
                'leave them out with input.where, or set columns.timestamp to "" to use every row.'
            )
    elif future_count := int(np.count_nonzero(timestamps > column.max_timestamp)):
        statistics.row_counts[IN_THE_FUTURE] += future_count
        timestamps = np.where(timestamps > column.max_timestamp, NULL_TIMESTAMP, timestamps)
    return timestamps


def _parse_values(
    column: ValueColumn, values: pa.Array, is_positive: np.ndarray, statistics: LoadStatistics
) -> dict[str, np.ndarray]:
    numbers = parse_numbers(column.name, values)
    if column.role == "sign":
        statistics.exclude_rows("rating at or below 0", numbers <= 0, is_positive)
        return {}
    if column.role == "label":
        reject_values(column.name, values, (numbers != 0) & (numbers != 1), "but a label is 0 or 1. Correct it")
    is_finite = np.isfinite(numbers)
    if column.role == "rating":
        reason = f"but a rating is a number {RATING_RANGE}. Correct it, or leave it out with input.where"
        reject_values(column.name, values, is_finite & (np.abs(numbers) > MAX_RATING), reason)
    statistics.exclude_rows("no finite rating", ~is_finite, is_positive)
    return {"values": numbers}


def _parse_event_types(
    column: EventColumn, values: pa.Array, is_positive: np.ndarray, statistics: LoadStatistics
) -> dict[str, np.ndarray]:
    encoded = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("").dictionary_encode()
    event_types = encoded.dictionary.to_pylist()
    type_indices = encoded.indices.to_numpy()
    statistics.event_types = frozenset(sorted(statistics.event_types.union(event_types) - {""})[:_MAX_EVENT_TYPES])
    arrays = {}
    if column.weights:
        arrays["weights"] = np.array([column.weights.get(name, 1) for name in event_types], np.float32)[type_indices]
        statistics.exclude_rows("event weight 0", arrays["weights"] == 0, is_positive)
    if column.seen is not None and not set(event_types) <= set(column.seen):
        arrays["is_seen"] = np.array([name in column.seen for name in event_types])[type_indices]
    return arrays


def _parse_amounts(
    column_name: str, values: pa.Array, is_positive: np.ndarray, statistics: LoadStatistics
) -> np.ndarray:
    """Return the float64 amounts. A missing amount, such as that of a view among purchases, is 1."""
    amounts = parse_numbers(column_name, values).astype(np.float64)
    reason = "which is not a finite amount. Correct it, or leave it out with input.where"
    reject_values(column_name, values, np.isinf(amounts), reason)
    statistics.exclude_rows("amount at or below 0", amounts <= 0, is_positive)
    return np.where(np.isnan(amounts), 1, np.maximum(amounts, 0))


def _count_padded_ids(column_name: str, keys: pa.Array, indices: np.ndarray, statistics: LoadStatistics) -> None:
    if is_text(keys.type) and (is_padded := to_mask(pc.not_equal(keys, pc.ascii_trim(keys, WHITESPACE)))).any():
        statistics.padded_counts[column_name] += int(np.count_nonzero(is_padded[indices]))
        statistics.padded_examples.setdefault(column_name, keys[int(is_padded.argmax())].as_py())

"""Loading of `columns.value`, which a history does not hold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lfm_spark.data.cleaning import LoadStatistics, RowCleaner, ValueColumn
from lfm_spark.data.column_resolver import ColumnResolver
from lfm_spark.data.columns import require_field
from lfm_spark.data.events import Events
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.rows import EncodedRows
from lfm_spark.data.values import check_numeric_column
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import load_events
from lfm_spark.engines.base import InputTable, PartitionedCollection

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings


@dataclass(frozen=True)
class _ValueCleaner(RowCleaner):
    """Keeps only the rows that have a value and are later than `after`, so that the others are never shuffled."""

    after: int = NULL_TIMESTAMP

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> tuple[list[EncodedRows], LoadStatistics]:
        chunks, statistics = super().__call__(batches)
        return [rows.take_rows(np.flatnonzero(self._mark_rows(rows.arrays))) for rows in chunks], statistics

    def _mark_rows(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        # The price on a view is no revenue, but a refund counts whatever its event type.
        is_revenue = arrays.get("is_seen", True) | (arrays["values"] < 0)
        return np.asarray(is_revenue & np.isfinite(arrays["values"]) & (arrays["timestamps"] > self.after))


def load_row_values(
    table: InputTable, history: History, settings: Settings, run_date: date | None, after: int = NULL_TIMESTAMP
) -> PartitionedCollection[Events]:
    """Cache the rows of `table` later than `after`, with `columns.value` as values. `history` was loaded from it."""
    column = require_field(table.schema, str(settings.columns.value), "columns.value", "The input")
    check_numeric_column(column, "values", "columns.value")
    resolver = ColumnResolver(table.schema, settings, "The input", history.profile)
    timestamp = resolver.resolve_timestamp(
        run_date, history.window_start, require_timestamps=True, keep_timestamps=True
    )
    cleaner = _ValueCleaner(
        *history.ids, ValueColumn(column.name, "number"), timestamp, resolver.resolve_event(), after=after
    )
    return load_events(table, cleaner, history.partition_count, "row values")[0]

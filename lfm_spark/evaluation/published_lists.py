"""The lists that an output directory has published, a run date at a time, in either format and layout."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

import numpy as np

from lfm_spark.data.cleaning import EventColumn, RowCleaner, ValueColumn
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import load_events
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.engines.releasable import Releasable
from lfm_spark.evaluation.list_metadata import resolve_list_metadata
from lfm_spark.retrieval.list_tables import LIST_TABLE_NAME, flatten_lists
from lfm_spark.retrieval.lists import CONTROL, SOURCES
from lfm_spark.storage.delta import DeltaWriter
from lfm_spark.storage.delta_log import find_live_run, has_commits
from lfm_spark.storage.markers import TableMetadata, read_metadata_markers, read_run_id
from lfm_spark.storage.output import read_published
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import format_partition_name, list_complete_dates
from lfm_spark.storage.sources.options import ReadOptions


@dataclass(frozen=True)
class PublishedLists(Releasable):
    """One date's lists. In `rows`, each user's items ascend, and `values` are their ranks."""

    run_date: date | None
    rows: PartitionedCollection[Events]
    cutoff: int | None  # the newest timestamp that the lists were generated from, if it is known
    exclude_seen: bool
    table_metadata: TableMetadata

    def release(self) -> None:
        self.rows.release()


def mark_control_users(rows: Events) -> np.ndarray:
    """Return a boolean (users,) mask of the control group, for a partition of `PublishedLists.rows`."""
    return np.ones(len(rows.users), bool) if rows.is_seen is None else rows.sum_by_user(rows.is_seen) > 0


def select_arm(rows: Events, is_control: bool) -> Events:
    """Return the list rows of the control group, or of the other users."""
    return rows.take_users(np.flatnonzero(mark_control_users(rows) == is_control))


@dataclass(frozen=True)
class ListStore:
    """The table of lists at `table`. A Delta table needs `delta_writer`."""

    table: StoragePath
    delta_writer: DeltaWriter | None

    def list_dates(self) -> list[date | None]:
        """Return the run dates, ascending. An undated table has the one date None."""
        if self.delta_writer:
            return sorted(self.delta_writer.list_files(self.table), key=str) if has_commits(self.table) else []
        return [None] if read_run_id(self.table) else [*list_complete_dates(self.table)]

    def find_previous_date(self, run_date: date) -> date | None:
        return max((other for other in self.list_dates() if other and other < run_date), default=None)

    def load_lists(self, run_date: date | None, history: History) -> PublishedLists:
        """Cache the lists of `run_date`, partitioned as `history`. No other date's files are opened."""

        def read_snapshot(_: object) -> PublishedLists:
            if self.delta_writer:
                # The metadata is read last, so that a concurrent refresh can only make the cutoff later.
                options = ReadOptions(delta_run_dates=(run_date,) if run_date else ())
                table = history.engine.read_table([str(self.table)], None, options)
                run = find_live_run(self.table, run_date, self.delta_writer.list_files(self.table)[run_date]) or {}
                run_id = run.get("run_id")
                table_metadata = run.get("facts", {})
            else:
                directory = self.table / format_partition_name(run_date) if run_date else self.table
                table = history.engine.read_table([str(directory)])
                run_id = read_run_id(directory)
                table_metadata = read_metadata_markers(directory)
            metadata = resolve_list_metadata(self.table, run_date, run_id, table_metadata)
            rows = _load_rows(table, history)
            exclude_seen = metadata.exclude_seen is not False
            return PublishedLists(run_date, rows, metadata.newest_timestamp, exclude_seen, table_metadata)

        return read_published(self.table, run_date, read_snapshot)


def _load_rows(table: InputTable, history: History) -> PartitionedCollection[Events]:
    table = flatten_lists(table, history.ids)
    ids = IdColumns.from_schema(table.schema, history.ids.user.name, history.ids.item.name, LIST_TABLE_NAME)
    ids = ids.match_types(history.ids, LIST_TABLE_NAME)
    # As an event type, `source` becomes the mask `is_seen`, which `mark_control_users` reads.
    sources = EventColumn("source", weights={}, seen=[SOURCES[CONTROL]])
    cleaner = RowCleaner(ids.user, ids.item, ValueColumn("rank", "number"), events=sources)
    return load_events(table, cleaner, history.partition_count, "published lists")[0]

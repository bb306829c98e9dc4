"""`output.keep_runs` for the tables and documents that a run does not write. docs/publishing.md has the rules."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from lfm_spark.errors import LFMError
from lfm_spark.storage.delta import DeltaWriter, find_local_writer, format_date_predicate, is_managed_delta_table
from lfm_spark.storage.delta_log import find_newest_run, has_commits
from lfm_spark.storage.markers import RUN_ID_PATTERN, has_signature, is_deletable_table, read_run_id
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.permissions import restrict_new_files
from lfm_spark.storage.run_dates import format_partition_name, list_complete_dates, list_partition_dates

log = logging.getLogger("lfm")

REPORTS_DIRECTORY = "reports"  # holds a dated run's report and metrics
REFUSED_DIRECTORY = "refused"  # holds the figures of each run that the gate rejected
# A run that publishes one of these applies retention to the whole directory. Their newest date never expires.
_PRIMARY_TABLES = ("recommendations", "model")
TABLE_NAMES = (
    *_PRIMARY_TABLES,
    "changed_recommendations",
    "explanations",
    "predictions",
    "audiences",
    "similar_items",
    "user_vectors",
    "item_vectors",
    "samples",
)


@dataclass(frozen=True)
class Retention:
    """What is older than the oldest run that an output directory retains. Create it with `plan_retention`."""

    root: StoragePath
    tables: list[StoragePath]  # those that the run does not write
    run_date: date
    oldest_date: date
    oldest_run_id: str | None  # decides for undated tables and documents. If it is None, they are kept.
    input_paths: Sequence[StoragePath]  # without symbolic links

    def _select_expired_dates(self, table: StoragePath, dates: list[date]) -> list[date]:
        candidates = dates[:-1] if table.name in _PRIMARY_TABLES else dates
        return [candidate for candidate in candidates if candidate < self.oldest_date and candidate != self.run_date]

    def _is_expired_run(self, run_id: str | None) -> bool:
        """Return whether a run started no later than the oldest retained one. A run id starts with its UTC time."""
        if not (self.oldest_run_id and run_id and RUN_ID_PATTERN.fullmatch(run_id)):
            return False
        return run_id.partition("-")[0] <= self.oldest_run_id.partition("-")[0]

    def _is_input(self, path: StoragePath) -> bool:
        path = path.resolve_links()
        return any(path.contains_path(source) or source.contains_path(path) for source in self.input_paths)

    def list_expired_paths(self) -> list[str]:
        """Return the expired Parquet tables and dates, relative to the output directory."""
        paths = []
        for table in self.tables:
            expired_dates = self._select_expired_dates(table, list_complete_dates(table))
            paths += [f"{table.name}/{format_partition_name(expired_date)}" for expired_date in expired_dates]
            if table.name not in _PRIMARY_TABLES and self._is_expired_run(read_run_id(table)):
                paths.append(table.name)
        return [path for path in paths if is_deletable_table(self.root / path) and not self._is_input(self.root / path)]

    def finish_expiry(self, writer: DeltaWriter | None, max_mode: int) -> None:
        """Delete what the journal does not cover. The run is published by now, so an error is only logged."""
        try:
            self._delete_documents()
            for table in self.tables:
                table.delete_if_empty()
                if is_managed_delta_table(table) and has_commits(table) and not self._is_input(table):
                    with restrict_new_files(table, max_mode):
                        self._delete_delta_rows(table, writer or find_local_writer(table))
        except (OSError, LFMError) as error:
            log.warning(f"output.keep_runs is not fully applied, and the next run tries again: {error}")

    def _delete_documents(self) -> None:
        reports = self.root / REPORTS_DIRECTORY
        for expired_date in self._select_expired_dates(reports, list_partition_dates(reports)):
            directory = reports / format_partition_name(expired_date)
            files = directory.list_children()
            if files and not directory.is_link() and all(map(has_signature, files)):
                directory.delete()
        for file in (self.root / REFUSED_DIRECTORY).list_children():
            if self._is_expired_run(file.name.removesuffix(".json")) and has_signature(file):
                file.delete()

    def _delete_delta_rows(self, table: StoragePath, writer: DeltaWriter | None) -> None:
        if not writer:
            log.warning(f"output.keep_runs skips {table}, which needs deltalake or a run with output.format=delta")
        elif (dates := writer.list_dates(table)) is not None:
            if expired_dates := self._select_expired_dates(table, dates):
                writer.delete_rows(table, format_date_predicate(expired_dates))
        elif table.name not in _PRIMARY_TABLES and writer.list_files(table):
            run = find_newest_run(table, None)
            if run and self._is_expired_run(run["run_id"]):
                writer.delete_rows(table, None)


def plan_retention(
    root: StoragePath,
    dates_by_table: Mapping[str, list[date]],
    run_date: date | None,
    run_id: str,
    keep_runs: int | None,
    input_paths: Sequence[StoragePath],
) -> Retention | None:
    """Return the retention of a run, or None if nothing but its own tables' dates can expire.

    `dates_by_table` has the ascending dates of each table that the run writes, including `run_date`.
    """
    dates = next((dates_by_table[name] for name in _PRIMARY_TABLES if name in dates_by_table), [])
    if not (run_date and keep_runs and len(dates) >= keep_runs):
        return None
    oldest_date = dates[-keep_runs]
    # A refresh replaces the run id of the lists, so those of the models come first.
    name = "model" if "model" in dates_by_table or (root / "model").exists() else "recommendations"
    retained_dates = [retained for retained in list_complete_dates(root / name) if retained >= oldest_date]
    run_ids = [read_run_id(root / name / format_partition_name(retained)) for retained in retained_dates]
    if name in dates_by_table and run_date == oldest_date:
        run_ids.append(run_id)
    tables = [root / name for name in TABLE_NAMES if name not in dates_by_table and not (root / name).is_link()]
    oldest_run_id = min(filter(None, run_ids), default=None)
    return Retention(root, tables, run_date, oldest_date, oldest_run_id, [path.resolve_links() for path in input_paths])

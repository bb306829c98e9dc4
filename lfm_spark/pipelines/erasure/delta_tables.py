"""Erasing users from a Delta table: from its current version, its earlier files and its log."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from lfm_spark.data.columns import get_top_level_names
from lfm_spark.errors import LFMError
from lfm_spark.pipelines.erasure.gate_counts import lower_list_counts
from lfm_spark.pipelines.erasure.inventory import list_delta_files
from lfm_spark.pipelines.erasure.user_files import UserFile, merge_request_indices
from lfm_spark.storage.delta import DeltaWriter
from lfm_spark.storage.delta_log import archive_runs, find_live_run, format_updated_archive, has_commits
from lfm_spark.storage.delta_scrubbing import scrub_log
from lfm_spark.storage.file_changes import FileChanges
from lfm_spark.storage.paths import StoragePath


def list_live_names(table: StoragePath, writer: DeltaWriter) -> set[str]:
    """Return the base names of the data files of the table's current version."""
    return {name for names in writer.list_files(table).values() for name in names} if has_commits(table) else set()


def stage_delta_counts(
    table: StoragePath, files: Sequence[UserFile], writer: DeltaWriter, changes: FileChanges
) -> None:
    """Stage the record of each live run without the requested users in its counts."""
    with changes.output.restrict_new_files(table):
        archive_runs(table)
    files_by_name = {file.path.name: file for file in files if file.erased_row_count}
    for run_date, names in writer.list_files(table).items() if has_commits(table) else ():
        date_files = [files_by_name[name] for name in names if name in files_by_name]
        if date_files and (run := find_live_run(table, run_date, names)):
            record, text = format_updated_archive(table, run | {"facts": lower_list_counts(run["facts"], date_files)})
            changes.get_staging_path(record).write_text(text)


def _delete_live_rows(table: StoragePath, files: Sequence[UserFile], requested: pa.Array, writer: DeltaWriter) -> None:
    column = files[0].column
    keys = requested.take(merge_request_indices(files))
    if column.key_type != pa.binary():
        keys = keys.cast(pa.string()).cast(column.key_type)
    is_nested = get_top_level_names(files[0].table.schema, [column.name]) != [column.name]
    writer.delete_ids(table, column.name.split(".") if is_nested else [column.name], column.decode_keys(keys))


def erase_from_delta_table(
    table: StoragePath, files: Sequence[UserFile], requested: pa.Array, writer: DeltaWriter, changes: FileChanges
) -> None:
    """Commit a version without the `requested` users. Stage the deletion of their `files`, and the scrubbed log."""
    old_live_names = list_live_names(table, writer)
    if live_files := [file for file in files if file.erased_row_count and file.path.name in old_live_names]:
        with changes.output.restrict_new_files(table):
            _delete_live_rows(table, live_files, requested, writer)
    live_names = list_live_names(table, writer)
    if remaining := [file.path for file in live_files if file.path.name in live_names]:
        raise LFMError(f"The Delta commit left erased users in {remaining[0]}. Compact the table, and erase again.")
    # This includes the unreadable files that a killed write left, and the change data that the commit added.
    clean_files = {file.path for file in files if not file.erased_row_count}
    stored_files = list_delta_files(table)
    changes.delete_paths(file for file in stored_files if file not in clean_files and file.name not in live_names)
    scrub_log(table, live_names, changes)

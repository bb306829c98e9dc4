"""The steps of `lfm erase`. It holds the publishing lock throughout, so no table changes after it is searched."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lfm_spark.config.loading import get_explicit_settings, override_settings
from lfm_spark.data.erased_users import ErasedUsers
from lfm_spark.datasets.erasure_store import read_erasures, write_erasures
from lfm_spark.engines.selection import require_spark
from lfm_spark.errors import InputError
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.pipelines.context import CommandContext
from lfm_spark.pipelines.erasure.delta_tables import erase_from_delta_table, list_live_names, stage_delta_counts
from lfm_spark.pipelines.erasure.documents import stage_documents
from lfm_spark.pipelines.erasure.gate_counts import stage_list_counts, stage_model_counts
from lfm_spark.pipelines.erasure.inventory import Inventory, UserTable, is_output_directory, list_inventory
from lfm_spark.pipelines.erasure.request import ErasureRequest, check_request, load_request
from lfm_spark.pipelines.erasure.user_files import (
    UserFile,
    find_user_column,
    map_concurrently,
    merge_request_indices,
    search_file,
    stage_rewritten_file,
)
from lfm_spark.pipelines.publishing import create_delta_writer
from lfm_spark.ranking.model_store import read_metadata, write_upgraded_blend
from lfm_spark.storage.delta import DeltaWriter
from lfm_spark.storage.delta_scrubbing import require_scrubbable_log
from lfm_spark.storage.file_changes import FileChanges
from lfm_spark.storage.locks import Lease
from lfm_spark.storage.markers import list_committer_files
from lfm_spark.storage.output import ERASURES, OutputTransaction
from lfm_spark.storage.paths import StoragePath

log = logging.getLogger("lfm")

_INHERITED_KEYS = ("columns.user", "input.encoding", "input.null_values")  # with which --users is read
_MAX_LOGGED_PATHS = 10

FilesByTable = dict[UserTable, list[UserFile]]


@dataclass(frozen=True)
class _Erasure:
    """One request on one output directory, whose publishing `lock` is held."""

    context: CommandContext
    output: OutputTransaction
    lock: Lease
    inventory: Inventory
    models: dict[StoragePath, ModelMetadata]  # newest first
    request: ErasureRequest

    @cached_property
    def _delta_writer(self) -> DeltaWriter:
        return create_delta_writer(self.context.engine, self.context.settings.output, self.output.root)

    def _search_file(self, table: UserTable, path: StoragePath) -> UserFile | None:
        """Return None for a file that has no user column, or that a killed write left in a Delta table."""
        try:
            rows = self.context.engine.read_parquet_file(path)
        except InputError:
            if table.is_delta and path.name not in list_live_names(table.directory, self._delta_writer):
                return None
            raise
        names = [*(metadata.user.name for metadata in self.models.values()), self.context.settings.columns.user]
        if column := find_user_column(rows.schema, table.column_index, names):
            return search_file(path, rows, column, self.request.requested)
        if table.name == "predictions" or table.is_delta:
            raise InputError(f"{path} has no column {names[-1]!r}. Name its user column in columns.user.")
        self.inventory.unmanaged_paths.append(table.directory)
        return None

    def search_tables(self) -> FilesByTable:
        tasks = [(table, path) for table in self.inventory.tables for path in table.files]
        results = map_concurrently(self.context.engine, lambda task: self._search_file(*task), tasks)
        files_by_table: FilesByTable = {table: [] for table in self.inventory.tables}
        for (table, _), file in zip(tasks, results, strict=True):
            files_by_table[table] += [file] if file else []
        return files_by_table

    def _stage_parquet_tables(self, files_by_table: FilesByTable, changes: FileChanges) -> None:
        engine = self.context.engine
        requested = self.request.requested
        affected_files = [file for files in files_by_table.values() for file in files if file.erased_row_count]
        map_concurrently(engine, lambda file: stage_rewritten_file(engine, file, requested, changes), affected_files)
        affected_directories = {file.path.parent for file in affected_files}
        for table, files in files_by_table.items():
            if table.directory in affected_directories:
                changes.delete_paths(list_committer_files(table.directory))
                stage_list_counts(table.directory, files, changes)
        for model, model_metadata in self.models.items():
            has_unkeyed_blend = model_metadata.format_version == 2 and model_metadata.blend
            if has_unkeyed_blend and model / "history" in affected_directories:
                write_upgraded_blend(engine, model, changes.get_staging_path(model))
                changes.delete_paths((model / "blend").list_children())
            tables = [table for table in files_by_table if table.directory.parent == model]
            files = [file for table in tables for file in files_by_table[table]]
            stage_model_counts(engine, model, files, requested, changes)

    def commit_erasure(self, files_by_table: FilesByTable, erased: ErasedUsers) -> None:
        """Commit the Parquet files and the documents with the hashes, and then each Delta table."""
        output = self.output
        delta_files = {table.directory: files for table, files in files_by_table.items() if table.is_delta}
        changes = FileChanges(output, self.lock)
        for table, files in delta_files.items():
            require_scrubbable_log(table)
            stage_delta_counts(table, files, self._delta_writer, changes)
        self._stage_parquet_tables({key: files for key, files in files_by_table.items() if not key.is_delta}, changes)
        stage_documents(self.inventory.documents, self.request.keys, changes)
        erased = erased.add_users(self.request.keys, time.time_ns() // 1000)
        write_erasures(self.context.engine, erased, output.get_staging_path(ERASURES), output.run_id)
        if not output.list_other_runs("training"):  # a run that is training deletes its checkpoints when it restarts
            output.clear_checkpoints()
        changes.commit_changes([ERASURES])
        for table, files in delta_files.items():
            changes = FileChanges(output, self.lock)
            erase_from_delta_table(table, files, self.request.requested.value, self._delta_writer, changes)
            changes.commit_changes()


def _inherit_input_settings(context: CommandContext, models: Sequence[ModelMetadata]) -> None:
    """Have `context` read --users as the newest of `models` reads its tables, except for the given settings."""
    given_keys = get_explicit_settings(context.given_settings)
    trained = models[0].settings if models else {}
    inherited = {key: trained[key] for key in _INHERITED_KEYS if key in trained and key not in given_keys}
    context.settings = override_settings(context.settings, inherited)


def _log_result(output: OutputTransaction, inventory: Inventory, files: Sequence[UserFile]) -> None:
    row_counts = [file.erased_row_count for file in files if file.erased_row_count]
    log.info(
        f"erased {len(merge_request_indices(files)):,} users from {output.root}: "
        f"{sum(row_counts):,} rows in {len(row_counts):,} of {len(files):,} data files"
    )
    if paths := sorted(set(map(str, inventory.unmanaged_paths))):
        examples = ", ".join(paths[:_MAX_LOGGED_PATHS])
        log.warning(f"{len(paths):,} paths are not lfm-spark's tables of users, and were left unchanged: {examples}")
    if run_ids := output.list_other_runs():
        log.warning(
            f"run {run_ids[0]} is in progress. It will delete its files in _work and restart; if it is killed "
            "first, repeat this erasure."
        )


def _erase_from_output(context: CommandContext, root: StoragePath) -> None:
    engine = context.engine
    wait_seconds = context.settings.output.wait_minutes * 60
    with (
        OutputTransaction(root, [ERASURES], wait_seconds=wait_seconds) as output,
        output.hold_publishing_lock() as lock,
    ):
        with context.time_stage("search"):
            inventory = list_inventory(root)
            models = {model: read_metadata(model) for model in inventory.models}
            models = dict(sorted(models.items(), key=lambda entry: entry[1].run_id, reverse=True))
            _inherit_input_settings(context, list(models.values()))
            request = load_request(engine, context.open_table(str(context.users)), context.settings.columns.user)
            erasure = _Erasure(context, output, lock, inventory, models, request)
            files_by_table = erasure.search_tables()
            files = [file for table_files in files_by_table.values() for file in table_files]
            erased = read_erasures(engine, root).users or ErasedUsers.create_empty()
            check_request(engine, request, files, erased)
        with context.time_stage("erase"):
            erasure.commit_erasure(files_by_table, erased)
        _log_result(output, inventory, files)
    if engine.name == "spark":  # the session caches the sizes of a catalog table's files
        catalog = require_spark(engine, "A catalog").spark.catalog
        names = {
            context.settings.output.table,
            *(metadata.settings.get("output.table") for metadata in models.values()),
        }
        for name in filter(catalog.tableExists, filter(None, names)):
            catalog.refreshTable(name)
    for nested_output in inventory.nested_outputs:
        _erase_from_output(context, nested_output)


def run_erase(context: CommandContext) -> None:
    """`lfm erase`: remove the users of --users from everything that lfm-spark stores in --output."""
    root = context.engine.resolve_path(str(context.output))
    if not is_output_directory(root):
        raise InputError(f"{root} is not an output directory of lfm-spark. Give the --output of the runs.")
    _erase_from_output(context, root)

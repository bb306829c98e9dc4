"""The published table that a run writes to, in either format: whether it may be replaced, and which dates it has."""

import fnmatch
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from lfm_spark.errors import InputError
from lfm_spark.storage.delta import DeltaWriter, is_managed_delta_table
from lfm_spark.storage.delta_log import DELTA_LOG, has_commits
from lfm_spark.storage.markers import is_deletable_table, read_run_id, require_managed_table
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import (
    find_latest_table,
    format_partition_name,
    get_max_run_date,
    is_dated,
    list_complete_dates,
    list_partition_dates,
)

log = logging.getLogger("lfm")


def _create_mixed_runs_error(table: StoragePath, run_date: date | None) -> InputError:
    kind = "undated" if run_date else "dated"
    remedy = "Leave out" if run_date else "Give"
    return InputError(f"{table} holds {kind} runs. {remedy} --run-date, or choose another output directory.")


@dataclass(frozen=True)
class ParquetTarget:
    """A directory of Parquet files, or of one partition for each run date."""

    table: StoragePath

    def check_replaceable(self, run_date: date | None) -> None:
        """Raise `InputError` if the run would mix formats, mix dated and undated runs, or delete unmanaged files."""
        table = self.table
        if is_managed_delta_table(table):
            raise InputError(f"{table} is a Delta table. Set output.format=delta, or move it away.")
        if read_run_id(table) if run_date else is_dated(table):
            raise _create_mixed_runs_error(table, run_date)
        takes_partitions = table.is_directory() and not (table / DELTA_LOG).exists()
        require_managed_table(table / format_partition_name(run_date) if run_date and takes_partitions else table)

    def list_dates_including(self, run_date: date | None) -> list[date]:
        """Return the run dates including `run_date`, ascending. An undated run has none."""
        if not run_date:
            return []
        for partition_date in list_partition_dates(self.table):
            if partition_date > get_max_run_date():
                partition = self.table / format_partition_name(partition_date)
                log.warning(f"{partition} has a date in the future and is ignored: delete it")
        return sorted({*list_complete_dates(self.table), run_date})

    def can_expire(self, partition_date: date) -> bool:
        return is_deletable_table(self.table / format_partition_name(partition_date))


@dataclass(frozen=True)
class DeltaTarget:
    """A Delta table, with the methods of `ParquetTarget`."""

    table: StoragePath
    writer: DeltaWriter

    def check_replaceable(self, run_date: date | None) -> None:
        table = self.table
        if not is_managed_delta_table(table):
            if (parquet := find_latest_table(table)) and read_run_id(parquet):
                raise InputError(f"{table} is a Parquet table. Set output.format=parquet, or move it away.")
            require_managed_table(table)
        elif has_commits(table) and (self.writer.list_dates(table) is None) != (run_date is None):
            raise _create_mixed_runs_error(table, run_date)

    def list_dates_including(self, run_date: date | None) -> list[date]:
        if not run_date:
            return []
        published_dates = self.writer.list_dates(self.table) if has_commits(self.table) else None
        return sorted({*(published_dates or ()), run_date})

    def can_expire(self, partition_date: date) -> bool:
        return True


def _is_inside_glob(path: StoragePath, pattern: StoragePath) -> bool:
    """Return whether `pattern` matches `path` or one of its ancestors."""
    globs = pattern.uri.rstrip("/").split("/")
    names = path.uri.split("/")
    pairs = zip(globs, names, strict=False)
    return len(globs) <= len(names) and all(name == glob or fnmatch.fnmatchcase(name, glob) for glob, name in pairs)


def reject_overlapping_paths(inputs: Sequence[StoragePath], output: StoragePath, replaced: Sequence[str]) -> None:
    """Raise `InputError` if `output` is inside an input, or an input is inside one of the tables named in `replaced`.

    An input may be a glob. Symbolic links are resolved.
    """
    for path in inputs:
        for source, root in itertools.product({path, path.resolve_links()}, {output, output.resolve_links()}):
            if _is_inside_glob(root, source):
                raise InputError(
                    f"The output {output} is inside the input {path}. Choose an output directory outside it."
                )
            if any((root / table).contains_path(source) for table in replaced):
                raise InputError(f"The input {path} would be replaced by this run. Choose another output directory.")

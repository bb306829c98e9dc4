"""Lists as a Delta table: the metadata of each commit, and the writer that needs no Spark.

A run stages its lists as Parquet, and a `DeltaWriter` copies them into the table in one commit. That commit's
`userMetadata` holds the run's id, date and table metadata. `delta_log` reads it with no Delta library, so that any
command can recover an interrupted commit.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from lfm_spark.errors import InputError, LFMError
from lfm_spark.storage.delta_log import METADATA_KEY, find_live_run, find_newest_run, get_base_name, has_commits
from lfm_spark.storage.markers import TableMetadata
from lfm_spark.storage.paths import StoragePath

if TYPE_CHECKING:
    import pyarrow as pa

DELTA_MARKER = "_LFM_DELTA"  # marks the table as managed by lfm-spark, also after log cleanup


def format_date_predicate(dates: Sequence[date]) -> str:
    return " OR ".join(f"run_date = '{run_date.isoformat()}'" for run_date in dates)


@dataclass(frozen=True)
class DeltaCommit:
    """A commit that replaces the whole table if `run_date` is None, or else that date and the expired ones."""

    files: Sequence[StoragePath]
    run_id: str
    run_date: date | None
    newest_date: date | None  # of the table's dates, including `run_date`
    expired_dates: Sequence[date]
    table_metadata: TableMetadata

    @property
    def predicate(self) -> str | None:
        """The SQL condition that selects the replaced rows."""
        return format_date_predicate([self.run_date, *self.expired_dates]) if self.run_date else None

    @property
    def user_metadata(self) -> str:
        metadata = {
            "run_id": self.run_id,
            "run_date": self.run_date,
            "newest": self.newest_date,
            "facts": self.table_metadata,
        }
        return json.dumps({METADATA_KEY: metadata}, default=str)


class DeltaWriter(Protocol):
    """Access to a Delta table through one library."""

    def list_dates(self, table: StoragePath) -> list[date] | None:
        """Return the ascending run dates of an existing table, or None if it is not partitioned by them."""

    def list_files(self, table: StoragePath) -> dict[date | None, list[str]]:
        """Return the base names of the live data files by run date. The key is None in an undated table."""

    def read_schema(self, table: StoragePath) -> pa.Schema: ...

    def commit_files(self, table: StoragePath, commit: DeltaCommit) -> None: ...

    def delete_rows(self, table: StoragePath, predicate: str | None) -> None:
        """Commit the deletion of the rows that meet the SQL `predicate`, or of all rows if it is None."""

    def delete_ids(self, table: StoragePath, field_path: Sequence[str], ids: pa.Array) -> None:
        """Commit new data files without the rows that have one of `ids` in the column or nested field `field_path`."""


def is_managed_delta_table(table: StoragePath) -> bool:
    return (table / DELTA_MARKER).exists()


def find_local_writer(table: StoragePath) -> DeltaWriter | None:
    """Return the writer that needs no Spark, if it is installed and can access `table`."""
    return create_deltalake_writer(table) if table.is_local and find_spec("deltalake") else None


def read_delta_metadata(table: StoragePath, up_to: date | None, writer: DeltaWriter | None) -> TableMetadata:
    """Return the table metadata of the live rows of the newest run date up to `up_to`.

    Without a `writer` or the deltalake package, the live rows are assumed to be those of the last recorded runs.
    """
    if not has_commits(table):
        return {}
    if not (writer := writer or find_local_writer(table)):
        run = find_newest_run(table, up_to)
        return run["facts"] if run else {}
    live_files = writer.list_files(table)
    max_date = up_to or date.max
    run_date = max((live_date for live_date in live_files if live_date and live_date <= max_date), default=None)
    if run := find_live_run(table, run_date, live_files.get(run_date, ())):
        return run["facts"]
    # A table from an earlier release has no archive. Rows of unknown scope are protected as the lists of all users.
    return {"scope": "all", "users": 0} if run_date in live_files else {}


def create_schema_change_error(table: StoragePath) -> InputError:
    return InputError(
        f"The lists' columns or their types are not those of the other dates in the Delta table {table}. "
        "Keep the id columns and output.layout as they were, or choose another output directory."
    )


def _get_column_types(schema: Any) -> dict[str, str]:
    return {field.name: field.type.to_json() for field in schema.fields}


@contextlib.contextmanager
def _translate_commit_errors(table: StoragePath) -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except DeltaError as error:
        raise LFMError(f"The commit to the Delta table {table} failed: {str(error).splitlines()[0]}") from None


class DeltalakeWriter:
    """Commits through the `deltalake` package, from the driver, a batch at a time."""

    def _read_snapshot(self, table: StoragePath) -> tuple[Any, pa.Table]:
        from lfm_spark.storage.sources.delta import read_snapshot

        return read_snapshot(str(table))

    def list_files(self, table: StoragePath) -> dict[date | None, list[str]]:
        files: dict[date | None, list[str]] = {}
        for action in self._read_snapshot(table)[1].to_pylist():
            files.setdefault(action.get("partition.run_date"), []).append(get_base_name(action["path"]))
        return files

    def read_schema(self, table: StoragePath) -> pa.Schema:
        import pyarrow as pa

        return pa.schema(self._read_snapshot(table)[0].schema().to_arrow())

    def list_dates(self, table: StoragePath) -> list[date] | None:
        snapshot = self._read_snapshot(table)[0]
        if "run_date" not in snapshot.metadata().partition_columns:
            return None
        return sorted({date.fromisoformat(values["run_date"]) for values in snapshot.partitions()})

    def commit_files(self, table: StoragePath, commit: DeltaCommit) -> None:
        import deltalake
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pq.read_schema(str(commit.files[0])).remove_metadata()
        if commit.run_date:
            schema = schema.append(pa.field("run_date", pa.date32()))
            if has_commits(table):  # the library would cast, and turn the id "007" into 7
                table_schema = deltalake.DeltaTable(str(table)).schema()
                if _get_column_types(table_schema) != _get_column_types(deltalake.Schema.from_arrow(schema)):
                    raise create_schema_change_error(table)

        def read_batches() -> Iterator[pa.RecordBatch]:
            for file in commit.files:
                for batch in pq.ParquetFile(str(file)).iter_batches():
                    date_columns = [pa.repeat(commit.run_date, len(batch))] if commit.run_date else []
                    yield pa.record_batch([*batch.columns, *date_columns], schema=schema)

        with _translate_commit_errors(table):
            deltalake.write_deltalake(
                str(table),
                pa.RecordBatchReader.from_batches(schema, read_batches()),
                mode="overwrite",
                partition_by=["run_date"] if commit.run_date else None,
                predicate=commit.predicate if has_commits(table) else None,
                schema_mode=None if commit.run_date else "overwrite",
                commit_properties=deltalake.CommitProperties(custom_metadata={"userMetadata": commit.user_metadata}),
            )

    def delete_rows(self, table: StoragePath, predicate: str | None) -> None:
        with _translate_commit_errors(table):
            self._read_snapshot(table)[0].delete(predicate)

    def delete_ids(self, table: StoragePath, field_path: Sequence[str], ids: pa.Array) -> None:
        import pyarrow as pa

        column = ".".join('"' + name.replace('"', '""') + '"' for name in field_path)
        with _translate_commit_errors(table):
            merger = self._read_snapshot(table)[0].merge(
                pa.table({"id": ids}), f"target.{column} = source.id", source_alias="source", target_alias="target"
            )
            merger.when_matched_delete().execute()


def create_deltalake_writer(root: StoragePath) -> DeltalakeWriter:
    """Return the writer, or raise `InputError` if `root` is remote or `deltalake` cannot be imported."""
    if not root.is_local:
        raise InputError(
            f"output.format=delta needs Spark's Delta connector to write to {root}. "
            "Add it to the session, or use output.format=parquet."
        )
    try:
        import deltalake  # noqa: F401
    except ImportError:
        raise InputError("output.format=delta needs deltalake. Install lfm-spark's `delta` extra.") from None
    return DeltalakeWriter()

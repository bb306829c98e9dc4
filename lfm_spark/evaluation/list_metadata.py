"""The metadata of a recommendations table: the rules and the cutoff that its lists were generated with."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

from lfm_spark.errors import InputError
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.ranking.model_store import read_metadata
from lfm_spark.storage.delta import is_managed_delta_table, read_delta_metadata
from lfm_spark.storage.markers import TableMetadata, read_metadata_markers, read_run_id
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import RUN_DATE_PATTERN, find_latest_table


@dataclass(frozen=True)
class ListMetadata:
    """A field is None if the table does not record it."""

    newest_timestamp: int | None = None  # of the history behind the lists, in microseconds since 1970
    exclude_seen: bool | None = None
    is_user_subset: bool | None = None  # whether lists were requested for a subset of the users
    model_directory: StoragePath | None = None  # a model whose history the lists were generated from


def _find_sibling_model(table: StoragePath, run_date: date | None) -> tuple[StoragePath, ModelMetadata] | None:
    """Return the directory and metadata of the newest model up to `run_date` in the table's output directory."""
    try:
        directory = find_latest_table(table.parent / "model", run_date)
        return (directory, read_metadata(directory)) if directory else None
    except (InputError, OSError):  # a reader of the lists may have no access to the model
        return None


def resolve_list_metadata(
    table: StoragePath, run_date: date | None, run_id: str | None, table_metadata: TableMetadata
) -> ListMetadata:
    """Complete the `table_metadata` that the run `run_id` wrote for `run_date` from the model beside `table`."""
    if "scope" not in table_metadata:
        return ListMetadata()
    newest_timestamp = int(table_metadata["newest_timestamp"]) if "newest_timestamp" in table_metadata else None
    exclude_seen = bool(table_metadata["exclude_seen"]) if "exclude_seen" in table_metadata else None
    model_directory = None
    if sibling := _find_sibling_model(table, run_date):
        sibling_directory, metadata = sibling
        if metadata.run_id == run_id:
            model_directory = sibling_directory
            newest_timestamp = metadata.newest_timestamp
            if exclude_seen is None:
                exclude_seen = metadata.settings.get("recommend.exclude_seen", True)
        elif newest_timestamp and metadata.newest_timestamp and metadata.newest_timestamp <= newest_timestamp:
            model_directory = sibling_directory
    return ListMetadata(newest_timestamp, exclude_seen, table_metadata["scope"] == "some", model_directory)


def read_list_metadata(path: StoragePath) -> ListMetadata:
    """Read the metadata of a published table, or of one partition. Another system's table has none."""
    directory = find_latest_table(path) if path.is_directory() else None
    if directory is None:
        return ListMetadata()
    is_delta = is_managed_delta_table(path)
    if is_delta:
        table_metadata = read_delta_metadata(path, up_to=None, writer=None)
    else:
        table_metadata = read_metadata_markers(directory)
    partition = RUN_DATE_PATTERN.fullmatch(directory.name)
    table = directory.parent if partition and not is_delta else path
    run_date = date.fromisoformat(partition[1]) if partition else None
    return resolve_list_metadata(table, run_date, read_run_id(directory), table_metadata)

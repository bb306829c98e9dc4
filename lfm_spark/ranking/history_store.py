"""Writing and reading the table `history` of a stored model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.datasets.history import History
from lfm_spark.engines.writing import write_table
from lfm_spark.models.factors import Factors, read_model_table
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.storage.paths import StoragePath

# The stored column of each optional array of `Events`.
_COLUMN_BY_ARRAY = {
    "values": "rating",
    "timestamps": "timestamp",
    "weights": "weight",
    "is_positive": "liked",
    "is_seen": "seen",
    "basket_hashes": "basket",
}


def _convert_events_to_table(ids: IdColumns, array_names: list[str], events: Events) -> pa.Table:
    """Return a row for each event. A mask that only other partitions have is all true in this one."""
    columns = {
        "user": ids.user.decode_keys(events.users).take(events.user_indices),
        "item": ids.item.decode_keys(events.items).take(events.item_indices),
    }
    for name in array_names:
        array = events.get_timestamp_array() if name == "timestamps" else getattr(events, name)
        columns[_COLUMN_BY_ARRAY[name]] = np.ones(len(events.item_indices), bool) if array is None else array
    return pa.table(columns)


def _get_array_dtypes(events: Events) -> dict[str, np.dtype]:
    return {name: array.dtype for name, array in events.get_arrays().items()}


def write_history(history: History, model_directory: StoragePath, run_id: str) -> list[str]:
    """Write the table, and return the names of its files."""
    dtypes = history.events.map(_get_array_dtypes).reduce(dict.__or__)
    array_names = [name for name in _COLUMN_BY_ARRAY if name in dtypes]
    column_types = {"user": history.ids.user.stored_type, "item": history.ids.item.stored_type}
    for name in array_names:
        column_type = pa.timestamp("us", "UTC") if name == "timestamps" else pa.from_numpy_dtype(dtypes[name])
        column_types[_COLUMN_BY_ARRAY[name]] = column_type
    tables = history.events.map(partial(_convert_events_to_table, history.ids, array_names))
    return write_table(history.engine, tables, pa.schema(column_types), model_directory / "history", run_id)


def _encode_rows(ids: IdColumns, table: pa.Table) -> EncodedRows:
    columns = {name: table[name].combine_chunks() for name in table.schema.names}
    if "timestamp" in columns:
        columns["timestamp"] = columns["timestamp"].cast(pa.int64()).fill_null(NULL_TIMESTAMP)
    arrays = {
        array_name: columns[column_name].to_numpy(zero_copy_only=False)
        for array_name, column_name in _COLUMN_BY_ARRAY.items()
        if column_name in columns
    }
    return EncodedRows.from_keys(ids.user.encode_ids(columns["user"]), ids.item.encode_ids(columns["item"]), **arrays)


def read_history(
    factors: Factors, model_directory: StoragePath, metadata: ModelMetadata, columns: Collection[str] | None = None
) -> History:
    """Read and cache the given `columns` of the table, or all, partitioned as the users of `factors`."""
    engine = factors.engine
    ids = factors.ids
    partition_count = factors.users.partition_count
    table = read_model_table(engine, model_directory, metadata.files, "history")
    names = [name for name in table.schema.names if columns is None or name in columns]
    no_rows = _encode_rows(ids, table.schema.empty_table().select(names))

    def partition_rows(batches: Iterator[pa.RecordBatch]) -> list[tuple[int, EncodedRows]]:
        if not (batch_list := list(batches)):
            return []
        return list(_encode_rows(ids, pa.Table.from_batches(batch_list)).split_by_partition(partition_count))

    def merge_rows(partition: int, rows: list[EncodedRows]) -> Events:
        return build_events(partition, [no_rows, *rows])

    with table.scan(names, partition_rows).shuffle(iter, merge_rows, partition_count) as shuffled:
        events = shuffled.cache("history")
    has_timestamps = "timestamps" in no_rows.arrays
    row_counts = Counter(metadata.rows)
    return History(
        engine, ids, events, has_timestamps, metadata.window_start, row_counts, profile=metadata.input_profile
    )

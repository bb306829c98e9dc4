"""Finding users in data files, and rewriting a file without them. Each file is one job, and several run at once."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import find_field, get_column, get_top_level_names
from lfm_spark.data.erased_users import convert_keys_to_bytes
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.ids import find_indices
from lfm_spark.engines.base import Broadcast, Engine, InputTable, T, U
from lfm_spark.engines.threads import map_in_threads
from lfm_spark.storage.file_changes import FileChanges
from lfm_spark.storage.paths import StoragePath

_MAX_CONCURRENT_JOBS = 64


class UserFile(NamedTuple):
    """A data file, with the rows of the requested users in it."""

    path: StoragePath
    table: InputTable
    column: IdColumn
    row_count: int
    erased_row_count: int
    request_indices: np.ndarray  # of the requested ids that it holds


def map_concurrently(engine: Engine, function: Callable[[T], U], values: Sequence[T]) -> list[U]:
    """Call `function`, which runs a job of about one task, for as many `values` at once as there are cores."""
    resources = engine.get_resources()
    core_count = resources.executor_count * resources.executor_cores
    return map_in_threads(function, values, min(core_count, _MAX_CONCURRENT_JOBS))


def find_user_column(schema: pa.Schema, index: int | None, names: Sequence[str]) -> IdColumn | None:
    """Return the column at `index`, or if that is None the first of `names` that `schema` has."""
    candidates = names if index is None else [schema.names[index]]
    name = next((name for name in candidates if find_field(schema, name) is not None), None)
    return IdColumn.from_schema(schema, name, "columns.user") if name else None


def find_request_indices(batch: pa.RecordBatch, column: IdColumn, requested: pa.Array) -> np.ndarray:
    """Return the index in `requested`, which `convert_keys_to_bytes` made, of each row's user, or -1."""
    encoded = column.encode_ids(get_column(batch, column.name)).dictionary_encode()
    indices = np.append(find_indices(convert_keys_to_bytes(encoded.dictionary), requested), -1)
    return indices[encoded.indices.fill_null(-1).to_numpy()]


def scan_user_column(table: InputTable, column: IdColumn, function: Callable[[pa.RecordBatch], T]) -> list[T]:
    """Return the result of `function` for each batch of a file, of which only `column` is read."""
    results = table.scan(get_top_level_names(table.schema, [column.name]), lambda batches: list(map(function, batches)))
    return [result for split_results in results.collect() for result in split_results]


def search_file(path: StoragePath, table: InputTable, column: IdColumn, requested: Broadcast[pa.Array]) -> UserFile:
    def search_batch(batch: pa.RecordBatch) -> tuple[int, int, np.ndarray]:
        indices = find_request_indices(batch, column, requested.value)
        return len(indices), int((indices >= 0).sum()), np.unique(indices[indices >= 0])

    no_rows = (0, 0, np.zeros(0, np.int64))
    row_counts, erased_row_counts, indices = zip(no_rows, *scan_user_column(table, column, search_batch), strict=True)
    return UserFile(path, table, column, sum(row_counts), sum(erased_row_counts), np.concatenate(indices))


def merge_request_indices(files: Sequence[UserFile]) -> np.ndarray:
    """Return the distinct indices of the requested ids that any of `files` holds."""
    return np.unique(np.concatenate([np.zeros(0, np.int64), *(file.request_indices for file in files)]))


def stage_rewritten_file(engine: Engine, file: UserFile, requested: Broadcast[pa.Array], changes: FileChanges) -> None:
    """Stage the other users' rows of `file`, in their order and with every column, under the file's name."""
    schema = file.table.schema
    column = file.column

    def filter_batches(batches: Iterator[pa.RecordBatch]) -> list[tuple[int, pa.RecordBatch]]:
        return [(0, batch.filter(find_request_indices(batch, column, requested.value) < 0)) for batch in batches]

    def merge_batches(_: int, batches: list[pa.RecordBatch]) -> pa.Table:
        return pa.Table.from_batches(batches)

    directory = changes.output.staging_directory / uuid.uuid4().hex
    with file.table.scan(schema.names, filter_batches).shuffle(iter, merge_batches, 1) as rows:
        (name,) = engine.write_parquet(rows, schema, directory)
    target = changes.get_staging_path(file.path)
    target.parent.make_directory()
    (directory / name).rename(target)

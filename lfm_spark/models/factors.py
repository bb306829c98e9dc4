"""All the embeddings of a model, and their conversion to and from tables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.ids import group_rows_by_partition
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.engines.releasable import Releasable
from lfm_spark.engines.writing import write_table
from lfm_spark.errors import InputError
from lfm_spark.kernels.optimizer_state import ACCUMULATOR, BIAS, BIAS_ACCUMULATOR
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.grid import Grid
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.storage.paths import StoragePath

FileManifest = dict[str, list[str]]  # the names of the data files of each table in a directory

_STATE_COLUMNS = {"bias": BIAS, "accumulator": ACCUMULATOR, "bias_accumulator": BIAS_ACCUMULATOR}
_ITEMS_PER_PARTITION = 1 << 17


@dataclass(frozen=True)
class Factors(Releasable):
    """The result of training. As a context manager, it releases `users` on exit."""

    engine: Engine
    ids: IdColumns
    users: PartitionedCollection[Embeddings]  # by user partition
    items: Embeddings  # the whole catalog, ascending by id
    hyperparameters: Hyperparameters
    grid: Grid
    losses: list[float]  # the mean training loss of each epoch

    def get_user_table(self) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
        """Return the rows and the schema of a stored model's `users/` table."""
        return self.users.map(partial(_to_table, self.ids.user)), _create_schema(self.ids.user, is_item=False)

    def get_item_table(self) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
        """Return the rows and the schema of a stored model's `items/` table."""
        return parallelize_table(self.engine, _to_table(self.ids.item, self.items))

    def release(self) -> None:
        self.users.release()


def parallelize_table(engine: Engine, table: pa.Table) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
    """Split a table with one row for each item into partitions, and return them with its schema."""
    if len(table) <= _ITEMS_PER_PARTITION:
        return engine.parallelize([table]), table.schema
    row_ranges = np.array_split(np.arange(len(table)), -(-len(table) // _ITEMS_PER_PARTITION))
    partitions = [table.take(rows) for rows in row_ranges]  # a slice would pickle the whole table
    return engine.parallelize(partitions), table.schema


def to_list_array(matrix: np.ndarray) -> pa.Array:
    """Convert each row of `matrix` to an Arrow list."""
    return pa.ListArray.from_arrays(np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1], matrix.ravel())


def _create_schema(id_column: IdColumn, is_item: bool) -> pa.Schema:
    integer_columns = ["popularity"] if is_item else ["history_count", "history_hash"]
    fields = {"id": id_column.stored_type, "factors": pa.list_(pa.float32())}
    return pa.schema(fields | dict.fromkeys(_STATE_COLUMNS, pa.float32()) | dict.fromkeys(integer_columns, pa.int64()))


def _to_table(id_column: IdColumn, embeddings: Embeddings) -> pa.Table:
    state = [np.ascontiguousarray(embeddings.state[:, column]) for column in _STATE_COLUMNS.values()]
    integers = [embeddings.counts] if embeddings.is_item else [embeddings.counts, embeddings.history_hashes]
    columns = [id_column.decode_keys(embeddings.ids), to_list_array(embeddings.matrix), *state, *integers]
    return pa.Table.from_arrays(columns, schema=_create_schema(id_column, embeddings.is_item))


def _from_batch(id_column: IdColumn, is_item: bool, batch: pa.RecordBatch) -> Embeddings:
    counts = batch["popularity" if is_item else "history_count"].to_numpy()
    history_hashes = np.zeros_like(counts) if is_item else batch["history_hash"].to_numpy()
    embeddings = Embeddings.create_uninitialized(is_item, 0, id_column.encode_ids(batch["id"]), counts, history_hashes)
    for name, column in _STATE_COLUMNS.items():
        embeddings.state[:, column] = batch[name].to_numpy()
    return replace(embeddings, matrix=batch["factors"].flatten().to_numpy().reshape(len(counts), -1))


def _from_batches(id_column: IdColumn, is_item: bool, batches: Iterator[pa.RecordBatch]) -> list[Embeddings]:
    """Return a list with the embeddings of all `batches`, or an empty list if they have no rows."""
    parts = [_from_batch(id_column, is_item, batch) for batch in batches if batch.num_rows]
    return [Embeddings.concatenate(parts)] if parts else []


def write_factors(factors: Factors, directory: StoragePath, run_id: str) -> FileManifest:
    """Write the tables `users` and `items` in `directory`."""
    tables = {"users": factors.get_user_table(), "items": factors.get_item_table()}
    return {name: write_table(factors.engine, *table, directory / name, run_id) for name, table in tables.items()}


def create_incomplete_model_error(directory: StoragePath, reason: str) -> InputError:
    """Return the error for a stored model with missing or corrupt files."""
    return InputError(f"The model {directory} is partial: {reason}. Copy it whole, or train again.")


def read_model_table(engine: Engine, directory: StoragePath, files: FileManifest, name: str) -> InputTable:
    """Open one table of a stored model. Raise `InputError` if a file of the manifest is missing."""
    if missing := set(files[name]) - set((directory / name).list_names()):
        raise create_incomplete_model_error(directory, f"{name}/{min(missing)} is missing")
    return engine.read_table([str(directory / name / file) for file in files[name]])


def _scan_embeddings(
    engine: Engine, directory: StoragePath, files: FileManifest, name: str, id_column: IdColumn
) -> PartitionedCollection[list[Embeddings]]:
    table = read_model_table(engine, directory, files, name)
    return table.scan(table.schema.names, partial(_from_batches, id_column, name == "items"))


def read_item_embeddings(engine: Engine, directory: StoragePath, files: FileManifest, item: IdColumn) -> Embeddings:
    """Read the table `items`, ascending by id."""
    item_parts = [
        part for parts in _scan_embeddings(engine, directory, files, "items", item).collect() for part in parts
    ]
    if not item_parts:
        raise create_incomplete_model_error(directory, "its items table has no rows")
    return Embeddings.concatenate(item_parts)


def partition_users(
    user_parts: PartitionedCollection[list[Embeddings]], items: Embeddings, user: IdColumn, partition_count: int
) -> PartitionedCollection[Embeddings]:
    """Shuffle user embeddings into `partition_count` user partitions, and cache them."""

    def split_by_partition(parts: list[Embeddings]) -> Iterator[tuple[int, Embeddings]]:
        for part in parts:
            for partition, rows in enumerate(group_rows_by_partition(part.ids, partition_count)):
                if len(rows):
                    yield partition, part.take_rows(rows, partition)

    empty_users = replace(items.take_rows(np.zeros(0, int)), is_item=False, ids=pa.array([], user.key_type))

    def concatenate_parts(partition: int, parts: list[Embeddings]) -> Embeddings:
        return Embeddings.concatenate(parts) if parts else replace(empty_users, partition=partition)

    with user_parts.shuffle(split_by_partition, concatenate_parts, partition_count) as users:
        return users.cache("user factors")


def read_embeddings(
    engine: Engine, directory: StoragePath, files: FileManifest, ids: IdColumns, partition_count: int
) -> tuple[PartitionedCollection[Embeddings], Embeddings]:
    """Read the users and items that `write_factors` wrote. The users are cached, so the files may then be replaced."""
    items = read_item_embeddings(engine, directory, files, ids.item)
    user_parts = _scan_embeddings(engine, directory, files, "users", ids.user)
    return partition_users(user_parts, items, ids.user, partition_count), items

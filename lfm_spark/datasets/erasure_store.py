"""The table `_erasures` of an output directory, which keeps erased users' earlier rows out of later runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.erased_users import HASH_DTYPE, ErasedUsers, ErasureFilter
from lfm_spark.datasets.loading import collect_table
from lfm_spark.engines.base import Engine
from lfm_spark.engines.writing import write_table
from lfm_spark.errors import InputError
from lfm_spark.storage.markers import list_data_files, read_metadata_markers, read_run_id, write_metadata_markers
from lfm_spark.storage.output import ERASURES, read_published
from lfm_spark.storage.paths import StoragePath

_COLUMNS = ["hash", "checksum", "erased_at"]


class StoredErasures(NamedTuple):
    """Both fields are None in an output directory without an erasure."""

    run_id: str | None = None
    users: ErasedUsers | None = None


def write_erasures(engine: Engine, users: ErasedUsers, directory: StoragePath, run_id: str) -> None:
    buffers = [None, pa.py_buffer(users.hashes.tobytes())]
    hashes = pa.Array.from_buffers(pa.binary(HASH_DTYPE.itemsize), len(users.hashes), buffers).cast(pa.binary())
    table = pa.table([hashes, users.checksums, pa.array(users.timestamps, pa.timestamp("us", "UTC"))], _COLUMNS)
    write_table(engine, engine.parallelize([table]), table.schema, directory, run_id)
    write_metadata_markers(directory, {"salt": users.salt.hex(), "hashes": len(table)})


def read_erasures(engine: Engine, root: StoragePath) -> StoredErasures:
    """Read the erasures of the output directory `root`. Raise InputError if a file of their table is missing."""

    def read_directory(directory: StoragePath | None) -> StoredErasures:
        if not directory:
            return StoredErasures()
        metadata = read_metadata_markers(directory)
        files = list_data_files(directory)
        tables = [collect_table(engine.read_parquet_file(file), _COLUMNS) for file in files]
        if "salt" not in metadata or sum(map(len, tables)) != metadata.get("hashes"):
            raise InputError(
                f"{directory} is incomplete, or was not written by lfm-spark, so erased users could be published "
                "again. Restore it from a backup, or move it away and repeat every erasure."
            )
        table = pa.concat_tables(tables).sort_by("hash")
        hashes = np.array(table["hash"].to_pylist(), HASH_DTYPE)
        timestamps = table["erased_at"].cast(pa.int64()).to_numpy()
        users = ErasedUsers(bytes.fromhex(str(metadata["salt"])), hashes, table["checksum"].to_numpy(), timestamps)
        return StoredErasures(read_run_id(directory), users)

    return read_published(root / ERASURES, None, read_directory)


def create_erasure_filter(engine: Engine, erasures: Iterable[StoredErasures]) -> ErasureFilter | None:
    """Return a filter for use in tasks that applies all `erasures`, or None if they have no users."""
    if not (erased_users := [users for _, users in erasures if users]):
        return None
    broadcast = engine.broadcast(erased_users)
    return lambda keys, timestamps: np.any([users.mark_erased_rows(keys, timestamps) for users in broadcast.value], 0)

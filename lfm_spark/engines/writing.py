"""Writing a partitioned collection as a Parquet table."""

from __future__ import annotations

import json
import os
import uuid
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from lfm_spark.data.id_columns import IdColumn
from lfm_spark.errors import InputError
from lfm_spark.storage.markers import mark_complete, mark_data_files

if TYPE_CHECKING:
    from lfm_spark.engines.base import Engine, PartitionedCollection
    from lfm_spark.storage.paths import StoragePath

_TEMPORARY_DIRECTORY = "_temporary"
# Dictionaries halve the size of text. On numbers they take two thirds more time, to save an eighth.
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _create_unshared_directory_error(directory: StoragePath | str) -> InputError:
    return InputError(
        f"The executors and the driver do not see the same files at {directory}. "
        "Write to a file system that they share, such as HDFS, S3 or a mount that every machine has."
    )


def _cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to `schema`. A dictionary column with the right value type is kept: the file is identical."""
    fields = []
    for field, column in zip(schema, table.columns, strict=True):
        is_dictionary = pa.types.is_dictionary(column.type) and column.type.value_type == field.type
        fields.append(field.with_type(column.type) if is_dictionary else field)
    return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))


def _attach_column_metadata(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return a table of ids and numbers with its column metadata in both Arrow's and Spark's footer keys."""
    fields = [
        {
            "name": field.name,
            "type": IdColumn(field.name, field.type).type_name,
            "nullable": True,
            "metadata": {key.decode(): value.decode() for key, value in (field.metadata or {}).items()},
        }
        for field in schema
    ]
    spark_metadata = {"org.apache.spark.sql.parquet.row.metadata": json.dumps({"type": "struct", "fields": fields})}
    return pa.Table.from_arrays(table.columns, schema=schema.with_metadata(spark_metadata))


def _write_partition(table: pa.Table, name: str, *, schema: pa.Schema, directory: str) -> str:
    """Write one data file. Each attempt writes its own temporary file and renames it, so none is left partial."""
    import pyarrow.parquet as pq

    if not os.path.isdir(os.path.join(directory, _TEMPORARY_DIRECTORY)):
        raise _create_unshared_directory_error(directory)
    flat_fields = [field for field in schema if not pa.types.is_nested(field.type)]
    # The label column of a samples table has such metadata.
    has_column_metadata = any(b"lfm" in (field.metadata or {}) for field in schema)
    temporary_path = os.path.join(directory, _TEMPORARY_DIRECTORY, uuid.uuid4().hex)
    with pa.OSFile(temporary_path, "wb") as file:
        pq.write_table(
            _attach_column_metadata(table, schema) if has_column_metadata else _cast_table(table, schema),
            file,
            compression="snappy",
            use_dictionary=[field.name for field in flat_fields if field.type in _TEXT_TYPES],
            write_statistics=[field.name for field in flat_fields],
            coerce_timestamps="us",  # Spark reads no nanoseconds
            allow_truncated_timestamps=True,
            store_schema=has_column_metadata,  # without it, readers find the same types as in a file that Spark wrote
        )
    os.replace(temporary_path, os.path.join(directory, name))
    return name


def write_local_parquet(
    engine: Engine, tables: PartitionedCollection[pa.Table], schema: pa.Schema, directory: StoragePath
) -> list[str]:
    """Write one file for each partition with pyarrow, inside the tasks. Return the names in partition order."""
    write_id = uuid.uuid4()
    names = [f"part-{index:05}-{write_id}.snappy.parquet" for index in range(max(tables.partition_count, 1))]
    write = partial(_write_partition, schema=schema, directory=str(directory))
    (directory / _TEMPORARY_DIRECTORY).make_directory()
    try:
        if not tables.partition_count:
            return [write(schema.empty_table(), names[0])]
        with engine.parallelize(names) as name_partitions:
            return tables.zip_with(name_partitions, write).collect()
    finally:
        (directory / _TEMPORARY_DIRECTORY).delete()


def write_table(
    engine: Engine, tables: PartitionedCollection[pa.Table], schema: pa.Schema, directory: StoragePath, run_id: str
) -> list[str]:
    """Write a table to a staging directory and mark it as managed and complete. Return the data files' names."""
    files = engine.write_parquet(tables, schema, directory)
    if not files or not set(files) <= set(directory.list_names()):
        raise _create_unshared_directory_error(directory)
    mark_data_files(directory, files)
    mark_complete(directory, run_id)
    return files

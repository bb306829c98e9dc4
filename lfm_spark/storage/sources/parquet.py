"""Parquet files, read a row group at a time."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.fragment import DataFile, Fragment
from lfm_spark.storage.sources.read_errors import create_invalid_parquet_error, create_unreadable_path_error
from lfm_spark.storage.sources.source import BATCH_ROWS

_FRAGMENT_ROWS = 1 << 19  # smaller row groups are read together, since each read parses the whole footer


@contextlib.contextmanager
def _open_file(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with pa.OSFile(path) as handle:
            yield pq.ParquetFile(handle, coerce_int96_timestamp_unit="us")
    except (FileNotFoundError, PermissionError) as error:
        raise create_unreadable_path_error(path, error) from None
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"{path} uses a part of Parquet that pyarrow cannot read: {error}. Rewrite it.") from None
    except (OSError, pa.ArrowInvalid):
        raise create_invalid_parquet_error(path) from None


def _read_row_groups(path: str, row_groups: list[int], names: list[str]) -> Iterator[pa.RecordBatch]:
    with _open_file(path) as file:
        yield from file.iter_batches(BATCH_ROWS, row_groups, names, use_threads=False)


def _override_types(column: pa.Field, types: dict[str, pa.DataType], prefix: str = "") -> pa.Field:
    name = prefix + column.name
    if pa.types.is_struct(column.type):
        return column.with_type(pa.struct([_override_types(field, types, f"{name}.") for field in column.type]))
    return column.with_type(types.get(name, column.type))


def _read_schema(file: pq.ParquetFile) -> pa.Schema:
    """Return Arrow's schema with two corrections: Spark's INT96 timestamps are in UTC, and a UUID is a string."""
    types = {}
    for leaf in map(file.schema.column, range(len(file.schema))):
        if leaf.physical_type == "INT96":
            types[leaf.path] = pa.timestamp("us", "UTC")
        elif leaf.logical_type.type == "UUID":
            types[leaf.path] = pa.string()
    schema = file.schema_arrow
    metadata = _parse_spark_metadata(schema)
    columns = [_override_types(column, types) for column in schema]
    columns = [column.with_metadata(metadata[column.name]) if column.name in metadata else column for column in columns]
    return pa.schema(columns, schema.metadata)


def _parse_spark_metadata(schema: pa.Schema) -> dict[str, dict[str, str]]:
    """Return the metadata of each column that has the key `lfm`, from the schema that Spark's writer stores."""
    spark_schema = json.loads((schema.metadata or {}).get(b"org.apache.spark.sql.parquet.row.metadata", "{}"))
    columns = [column for column in spark_schema.get("fields", ()) if "lfm" in column.get("metadata", ())]
    return {column["name"]: {key: str(value) for key, value in column["metadata"].items()} for column in columns}


def open_parquet(path: str) -> DataFile:
    """Read a file's footer, and group its row groups into fragments."""
    with _open_file(path) as file:
        schema = _read_schema(file)
        footer = file.metadata
    fragments = []
    row_groups = []
    row_count = 0
    for index in range(footer.num_row_groups):
        row_groups.append(index)
        row_count += footer.row_group(index).num_rows
        if row_count >= _FRAGMENT_ROWS or (row_count and index == footer.num_row_groups - 1):
            fragments.append(Fragment(row_count, partial(_read_row_groups, path, row_groups)))
            row_groups = []
            row_count = 0
    return DataFile(path, schema, fragments)

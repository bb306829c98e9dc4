"""One snapshot of a Delta table: the live files of its transaction log."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.fragment import DataFile
from lfm_spark.storage.sources.listing import DELTA_LOG
from lfm_spark.storage.sources.parquet import open_parquet

# With these reader features, the live files can be read as plain Parquet. With others, such as column mapping, not.
_SUPPORTED_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"}
_DELETION_VECTOR_COLUMN = "deletion_vector.storageType"  # null for a file that has no deletion vector
_CONNECTOR_REMEDY = "Read it with engine=spark, in a SparkSession that has Delta's connector."


def is_delta(path: str) -> bool:
    return os.path.isdir(os.path.join(path, DELTA_LOG))


def _resolve_file_path(table_path: str, name: str) -> str:
    """Return the path of a file that the log names. Some versions of deltalake leave the name percent-encoded."""
    path = os.path.join(table_path, name)
    return path if os.path.exists(path) else os.path.join(table_path, re.sub("^file:/*", "/", unquote(name)))


def _create_unreadable_error(path: str, reason: str) -> InputError:
    return InputError(
        f"The Delta table {path} cannot be read: {reason}. If its {DELTA_LOG} is truncated or damaged, restore it from "
        "a backup or write the table again. Otherwise use engine=spark, in a SparkSession that has Delta's connector."
    )


def read_snapshot(path: str) -> tuple[Any, pa.Table]:
    """Return the newest snapshot as a `deltalake.DeltaTable`, and a row for each of its live files."""
    try:
        from deltalake import DeltaTable
    except ImportError:
        raise InputError(
            f"{path} is a Delta table, and the deltalake package is missing. Install lfm-spark's `delta` extra."
        ) from None
    try:
        table = DeltaTable(path)
        add_actions = pa.table(table.get_add_actions(flatten=True))
        empty_commits = [file.name for file in Path(path, DELTA_LOG).glob("[0-9]*.json") if not file.stat().st_size]
    except Exception as error:  # deltalake has no common base class for its errors
        raise _create_unreadable_error(path, str(error).strip().splitlines()[0][:300].rstrip(".")) from None
    if empty_commits:  # deltalake reads an empty file as a commit without changes
        raise _create_unreadable_error(path, f"the commit {min(empty_commits)} is empty")
    return table, add_actions


def open_delta(path: str, run_dates: tuple[date, ...] = ()) -> tuple[list[DataFile], int]:
    """Return the live files of the newest snapshot, after an empty one with the table's schema, and its version."""
    table, add_actions = read_snapshot(path)
    features = set(table.protocol().reader_features or ())
    metadata = table.metadata()
    schema = pa.schema(table.schema().to_arrow())
    has_vector_column = _DELETION_VECTOR_COLUMN in add_actions.schema.names
    if has_vector_column and add_actions[_DELETION_VECTOR_COLUMN].null_count == len(add_actions):
        features.discard("deletionVectors")
    features.discard("columnMapping")
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if unsupported := sorted(features - _SUPPORTED_FEATURES):
        raise InputError(f"The Delta table {path} uses {', '.join(unsupported)}. {_CONNECTOR_REMEDY}")
    if run_dates and "run_date" in metadata.partition_columns and len(add_actions):
        add_actions = add_actions.filter(pc.is_in(add_actions["partition.run_date"], pa.array(run_dates)))
    files = [DataFile(path, schema, [])]
    column_names = {name.lower() for name in schema.names}
    for index, name in enumerate(add_actions["path"].to_pylist() if len(add_actions) else []):
        file = open_parquet(_resolve_file_path(path, name))
        file_schema = pa.schema([column for column in file.schema if column.name.lower() in column_names])
        partition = {key: add_actions[f"partition.{key}"][index] for key in metadata.partition_columns}
        files.append(replace(file, schema=file_schema, partition=partition))
    return files, table.version()

"""Files that only Hadoop can access. Spark lists them and reads the Parquet ones, with the checks of local files."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from lfm_spark.data.columns import UNTYPED, find_field
from lfm_spark.engines.spark.engine import quote_identifier
from lfm_spark.engines.spark.types import to_arrow_schema, to_spark_type
from lfm_spark.errors import InputError
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.sources.files import parse_partition_values
from lfm_spark.storage.sources.formats import PARQUET, get_input_format
from lfm_spark.storage.sources.listing import (
    DELTA_LOG,
    TABLE_FORMAT_DIRECTORIES,
    create_empty_path_error,
    create_missing_path_error,
    is_hidden,
    parse_partitions,
    reject_table_format,
)
from lfm_spark.storage.sources.options import ReadOptions
from lfm_spark.storage.sources.schemas import reject_missing_ids

_UNTYPED = {key.decode(): value.decode() for key, value in UNTYPED.items()}


class RemoteFile(NamedTuple):
    path: StoragePath
    partition: dict[str, str | None]


def normalize_uri(uri: str) -> str:
    """Return a URI that Spark reports in the form that a `StoragePath` has."""
    return re.sub(r"^(\w+:)///", r"\1/", unquote(uri))


def read_delta(spark: SparkSession, table: StoragePath) -> tuple[DataFrame, int]:
    """Return the newest snapshot, pinned to its version, and that version. Requires Delta's connector."""
    version = spark.sql(f"DESCRIBE HISTORY delta.{quote_identifier(table.uri)} LIMIT 1").collect()[0]["version"]
    return spark.read.format("delta").option("versionAsOf", version).load(table.uri), version


def read_files(
    spark: SparkSession, path: StoragePath, options: ReadOptions
) -> tuple[list[DataFrame], list[RemoteFile]]:
    """Return a DataFrame for each set of Parquet files that Spark can read together, and the other files."""
    ids = options.id_names
    if (path / DELTA_LOG).exists():
        raise InputError(
            f"{path} is a Delta table, which on this file system needs Delta's connector. Add it to the "
            "SparkSession, with spark.sql.extensions=io.delta.sql.DeltaSparkSessionExtension."
        )
    exists = path.exists()
    pattern = path.escaped_glob if exists else path.uri
    root = path if exists else replace(path, uri=re.split(r"[*?\[{]", path.uri)[0] + "_").parent
    files = _list_files(spark, path, pattern, root)
    _reject_table_formats(root, files)
    partitions = [parse_partitions(file.uri, root.uri) for file in files]
    keys = dict.fromkeys(key for partition in partitions for key in partition)
    partition_values = {
        key: parse_partition_values([partition.get(key) for partition in partitions], key.lower() in ids)
        for key in keys
    }
    is_parquet = [get_input_format(file.uri, options) is PARQUET for file in files]
    if all(is_parquet):
        if not any(partitions):
            return [_read_parquet(spark, [pattern] if exists else [file.escaped_glob for file in files], path, ids)], []
        # Spark's own partition discovery lets input.where skip files.
        if (base := _find_hive_base(files, partitions)) is not None:
            return [_read_parquet(spark, [pattern], path, ids, base, partition_values)], []
    file_groups: dict[tuple[tuple[str, object], ...], list[str]] = defaultdict(list)
    text_files = []
    for index, (file, partition) in enumerate(zip(files, partitions, strict=True)):
        if is_parquet[index]:
            values = tuple((key, partition_values[key][index].as_py()) for key in partition)
            file_groups[values].append(file.escaped_glob)
        else:
            text_files.append(RemoteFile(file, partition))
    frames = []
    for values, patterns in file_groups.items():
        df = _read_parquet(spark, patterns, path, ids)
        constants = [(key, value) for key, value in values if key.lower() not in map(str.lower, df.columns)]
        frames.append(df.select("*", *(F.lit(value).alias(key, metadata=_UNTYPED) for key, value in constants)))
    return frames, text_files


def _list_files(spark: SparkSession, path: StoragePath, pattern: str, root: StoragePath) -> list[StoragePath]:
    try:
        reported_uris = spark.read.format("binaryFile").option("recursiveFileLookup", True).load(pattern).inputFiles()
    except AnalysisException as error:
        if "PATH_NOT_FOUND" in str(error):
            raise create_missing_path_error(str(path)) from None
        raise
    depth = len(PurePosixPath(root.uri).parts)
    uris = sorted(map(normalize_uri, reported_uris))
    visible = [uri for uri in uris if not any(map(is_hidden, PurePosixPath(uri).parts[depth:]))]
    if not visible:
        raise create_empty_path_error(str(path))
    return [replace(path, uri=uri) for uri in visible]


def _reject_table_formats(root: StoragePath, files: list[StoragePath]) -> None:
    """Check each ancestor directory of `files`, except the partitions below `root`, which may be thousands."""
    directories: dict[str, StoragePath] = {}
    for file in files:
        directory = file
        while (directory := directory.parent).uri not in directories:
            directories[directory.uri] = directory
    for uri, directory in sorted(directories.items()):
        if "=" in uri[len(root.uri) :]:
            continue
        with contextlib.suppress(OSError):  # the user may lack access above the input
            marker_names = [name for name in TABLE_FORMAT_DIRECTORIES if (directory / name).exists()]
            reject_table_format(uri, marker_names, lambda child_uri: replace(root, uri=child_uri).list_names())


def _find_hive_base(files: list[StoragePath], partitions: list[dict[str, str | None]]) -> str | None:
    """Return the URI below which every file is in `key=value` directories with the same keys, or None."""
    bases = set()
    for file, partition in zip(files, partitions, strict=True):
        base, *directories, _ = file.uri.rsplit("/", len(partition) + 1)
        if list(partition) != list(partitions[0]) or not all("=" in directory for directory in directories):
            return None
        bases.add(base)
    return bases.pop() if len(bases) == 1 else None


def _read_parquet(
    spark: SparkSession,
    patterns: list[str],
    path: StoragePath,
    ids: set[str],
    base: str | None = None,
    partitions: dict[str, pa.Array] | None = None,
) -> DataFrame:
    options = {"basePath": base} if base else {"recursiveFileLookup": "true"}
    df = spark.read.options(mergeSchema="true", **options).parquet(*patterns)
    partition_ids = {key: values for key, values in (partitions or {}).items() if key.lower() in ids}
    id_types = {key: to_spark_type(values.type, key) for key, values in partition_ids.items()}
    if id_types:
        fields = [
            StructField(field.name, id_types[field.name], metadata=_UNTYPED) if field.name in id_types else field
            for field in df.schema
        ]
        df = spark.read.options(**options).schema(StructType(fields)).parquet(*patterns)
    _reject_renamed_ids(df, path, ids - {key.lower() for key in id_types})
    return df


def _reject_renamed_ids(df: DataFrame, path: StoragePath, ids: set[str]) -> None:
    """Raise `InputError` if a file lacks an id column, which Spark would read as nulls.

    If no id is null, the check reads only the footers.
    """
    schema = to_arrow_schema(df.schema)
    id_columns = [column.name for name in ids if (column := find_field(schema, name)) is not None]
    columns = [F.col(quote_identifier(name) if name in df.columns else name) for name in id_columns]
    if not any(df.where(column.isNull()).select(F.lit(1)).take(1) for column in columns):
        return
    counts = df.groupBy(F.input_file_name().alias("file")).agg(F.least(F.lit(1), *map(F.count, columns)).alias("ids"))
    for row in counts.where("ids = 0").take(20):
        file = replace(path, uri=unquote(row["file"]))
        file_schema = to_arrow_schema(df.sparkSession.read.parquet(file.escaped_glob).schema)
        reject_missing_ids([(str(path), schema), (str(file), file_schema)], ids)

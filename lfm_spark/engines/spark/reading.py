"""Paths and catalog tables as one input on Spark, and the diagnosis of input errors that Spark reports."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lfm_spark.data.columns import find_field
from lfm_spark.engines.base import InputTable, PartitionedCollection, T
from lfm_spark.engines.spark.conditions import filter_dataframe
from lfm_spark.engines.spark.delta import has_delta_connector
from lfm_spark.engines.spark.engine import SparkEngine, quote_identifier
from lfm_spark.engines.spark.local_files import read_local_files
from lfm_spark.engines.spark.remote_files import RemoteFile, read_delta, read_files
from lfm_spark.engines.spark.remote_text import read_text_files
from lfm_spark.engines.spark.types import to_arrow_schema, to_spark_schema
from lfm_spark.errors import InputError
from lfm_spark.storage.sources.files import select_columns
from lfm_spark.storage.sources.listing import DELTA_LOG, create_missing_path_error, is_catalog_name
from lfm_spark.storage.sources.options import ReadOptions
from lfm_spark.storage.sources.read_errors import create_invalid_parquet_error, create_unreadable_path_error
from lfm_spark.storage.sources.schemas import reject_missing_ids, unify_schemas

# Patterns in Spark's error messages.
_UNSUPPORTED_TYPE = r"(?:Illegal Parquet type|Parquet type not (?:yet )?supported): ([^\n]*?)\.?( SQL|$)"
_CONDITION_ERROR = r"\[(CAST_INVALID_INPUT|DIVIDE_BY_ZERO|CANNOT_PARSE_TIMESTAMP)\][^\n]*?\.(?= |$)"
_NON_PARQUET_FILE = r"(\w+:/[^\n]*?) is not a Parquet file"
_UNREADABLE_FILE = r"(?:Could not read footer for file|error while reading file)[^\n]*?(\w+:/[^\n;]*?)(?:;|\. |\.$)"


@dataclass
class _CombinedInput(InputTable):
    """The union of files and DataFrames, filtered by `where`. Only the columns in use pass through Spark SQL."""

    engine: SparkEngine
    schema: pa.Schema
    versions: dict[str, int]
    file_tables: list[InputTable]
    frames: list[DataFrame]
    where: str | None
    condition_columns: list[str]  # those that `where` may use

    def scan(
        self, columns: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], T]
    ) -> PartitionedCollection[T]:
        schema = select_columns(self.schema, list(dict.fromkeys([*columns, *self.condition_columns])))
        frames = list(self.frames)
        for table in self.file_tables:
            fields = [field for name in schema.names if (field := find_field(table.schema, name)) is not None]
            file_schema = pa.schema(fields or [table.schema[0]])
            tables = table.scan(file_schema.names, partial(pa.Table.from_batches, schema=file_schema))
            frames.append(self.engine.to_dataframe(tables, file_schema))
        df = reduce(DataFrame.union, (_cast_dataframe(frame, schema) for frame in frames))
        return self.engine.from_dataframe(df.where(self.where) if self.where else df).scan(columns, function)


def _unify_input_schemas(named_schemas: list[tuple[str, pa.Schema]], ids: set[str]) -> pa.Schema:
    """Return the schema of the inputs' union. Raise `InputError` if they disagree on the id columns `ids`."""
    schemas = [schema for _, schema in named_schemas]
    unified_schema = pa.schema(unify_schemas(schemas, ids))
    reject_missing_ids(named_schemas, ids)
    for name in ids:
        id_types = [field.type for schema in schemas if (field := find_field(schema, name)) is not None]
        if len(set(map(pa.types.is_floating, id_types))) > 1:
            raise InputError(
                f"Column {name!r} holds floats in one input and not in another, and ids must not be rounded. "
                "Rewrite one of them with the other's type."
            )
    return unified_schema


def _combine_inputs(
    engine: SparkEngine,
    files: list[tuple[str, InputTable]],
    frames: list[tuple[str, DataFrame]],
    where: str | None,
    ids: set[str],
) -> InputTable:
    """Validate the inputs and `where`, and return their union. Each input has a name for error messages."""
    named_schemas = [(name, to_arrow_schema(df.schema)) for name, df in frames]
    named_schemas += [(name, table.schema) for name, table in files]
    schema = _unify_input_schemas(named_schemas, ids)
    condition_columns = [name for name in schema.names if where and mentions_column(where, name)]
    if where:
        fields = to_spark_schema(select_columns(schema, condition_columns))
        nulls = [F.lit(None).cast(field.dataType).alias(field.name) for field in fields]
        filter_dataframe(engine.spark.range(0).select(*nulls), where, column_names=schema.names)
    file_tables = [table for _, table in files]
    versions = {path: version for table in file_tables for path, version in table.versions.items()}
    return _CombinedInput(engine, schema, versions, file_tables, [df for _, df in frames], where, condition_columns)


def mentions_column(condition: str, name: str) -> bool:
    """Return whether a SQL condition may use the column `name`."""
    return bool(re.search(rf"(?<!\w){re.escape(name.replace('`', '``'))}(?!\w)", condition, re.IGNORECASE))


def _cast_dataframe(df: DataFrame, schema: pa.Schema) -> DataFrame:
    """Return exactly the columns of `schema`, with nulls for those that `df` lacks."""
    source_fields = {field.name.lower(): field for field in df.schema}
    columns = []
    for field in to_spark_schema(schema):
        source = source_fields.get(field.name.lower())
        column = F.col(quote_identifier(source.name)) if source else F.lit(None)
        if not source or source.dataType != field.dataType:
            column = column.cast(field.dataType)
        columns.append(column.alias(field.name))
    return df.select(*columns)


def read_input(engine: SparkEngine, paths: Sequence[str], where: str | None, options: ReadOptions) -> InputTable:
    """Read files, directories, globs, Delta tables and `db.table` names as one table."""
    spark = engine.spark
    local_paths: list[str] = []
    remote_text: list[RemoteFile] = []
    frames: list[tuple[str, DataFrame]] = []
    versions: dict[str, int] = {}
    for text in dict.fromkeys(paths):
        path = engine.resolve_path(text)
        try:
            if is_catalog_name(text) and not path.exists():
                if not spark.catalog.tableExists(text):
                    raise create_missing_path_error(text)
                frames.append((text, spark.table(text)))
            elif has_delta_connector(spark) and (path / DELTA_LOG).exists():
                df, versions[str(path)] = read_delta(spark, path)
                if options.delta_run_dates and "run_date" in df.columns:
                    df = df.where(F.col("run_date").isin(list(options.delta_run_dates)))
                frames.append((text, df))
            elif path.is_local:
                local_paths.append(str(path))
            else:
                parquet_frames, text_files = read_files(spark, path, options)
                frames += [(text, df) for df in parquet_frames]
                remote_text += text_files
        except OSError as error:
            raise create_unreadable_path_error(text, error) from None
    files = [("A local file", read_local_files(engine, local_paths, options))] if local_paths else []
    if remote_text:
        files.append((str(remote_text[0].path), read_text_files(engine, remote_text, options)))
    if len(files) == 1 and not frames and not where:
        return files[0][1]
    combined = _combine_inputs(engine, files, frames, where, options.id_names)
    combined.versions |= versions
    return combined


def diagnose_input_error(error: BaseException) -> InputError | None:
    """Return an `InputError` if Spark's `error` was caused by the input, or else None."""
    text = str(error)
    if mismatch := re.search(r"[Cc]olumn: \[(.+?)\], (?:physicalType: (\w+), logicalType: ([\w(),]*\w\)?))", text):
        return InputError(
            f"Column {mismatch[1]!r} is {mismatch[3]} in some files and {mismatch[2]} in others. Rewrite the files "
            "with one type, or give each set of files as an --input of its own."
        )
    if "CANNOT_MERGE_SCHEMAS" in text:
        return InputError(
            f"The input's files disagree on the type of {_describe_type_conflict(text)}. Rewrite the files with one "
            "type, or give each set of files as an --input of its own."
        )
    if type_match := re.search(_UNSUPPORTED_TYPE, text, re.M):
        nanos_remedy = ", or set spark.sql.legacy.parquet.nanosAsLong=true" if "NANOS" in type_match[1] else ""
        return InputError(f"Spark cannot read the Parquet type {type_match[1]}. Rewrite that column{nanos_remedy}.")
    file_match = re.search(_NON_PARQUET_FILE, text) or re.search(_UNREADABLE_FILE, text, re.M)
    file = unquote(file_match[1]).removeprefix("file://").removeprefix("file:") if file_match else "A file of the input"
    if file_match and re.search("not a Parquet file|(?i:footer)|parquet.io.ParquetDecodingException|PageHeader", text):
        return create_invalid_parquet_error(file)
    if row_error := re.search(_CONDITION_ERROR, text, re.M):
        return InputError(f"input.where fails on some rows: {row_error[0]} Correct the condition.")
    return None


def _describe_type_conflict(text: str) -> str:
    """Describe the first column whose type differs between the two schemas in a CANNOT_MERGE_SCHEMAS message."""
    structs = re.findall('"STRUCT<(.*)>"', text)
    schemas = [dict(re.findall(r"(\w+): ([A-Z]\w*(?:\([\d,]+\))?)", struct)) for struct in structs]
    for name, type_name in schemas[0].items() if len(schemas) > 1 else ():
        if (other_type := schemas[1].get(name, type_name)) != type_name:
            return f"column {name!r}: {type_name.lower()} in some and {other_type.lower()} in others"
    return "a column"

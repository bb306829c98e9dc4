"""The Spark engine, and conversion between its collections and DataFrames."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

import pyarrow as pa
import pyspark
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from lfm_spark.engines.base import Accumulator, Broadcast, Engine, InputTable, PartitionedCollection, T
from lfm_spark.engines.embedded import SourceTable
from lfm_spark.engines.resources import Resources
from lfm_spark.engines.spark import cluster, jvm
from lfm_spark.engines.spark.collection import SparkCollection
from lfm_spark.engines.spark.failures import translate_spark_errors
from lfm_spark.engines.spark.types import to_arrow_schema, to_spark_schema
from lfm_spark.storage.sources.options import DEFAULT_READ_OPTIONS, ReadOptions

if TYPE_CHECKING:
    from lfm_spark.storage.paths import StoragePath
    from lfm_spark.storage.sources.source import Source

_BATCH_ROWS = 1 << 16


def quote_identifier(name: str) -> str:
    """Quote an identifier for Spark SQL, whatever characters it contains."""
    return "`" + name.replace("`", "``") + "`"


class _DictAccumulatorParam(pyspark.AccumulatorParam[dict[Any, Any]]):
    def zero(self, value: dict[Any, Any]) -> dict[Any, Any]:
        return {}

    def addInPlace(self, value1: dict[Any, Any], value2: dict[Any, Any]) -> dict[Any, Any]:
        value1.update(value2)
        return value1


@dataclass(frozen=True)
class _SparkAccumulator(Generic[T]):
    accumulator: pyspark.Accumulator[dict[Any, T]]

    def add(self, key: Hashable, value: T) -> None:
        self.accumulator.add({key: value})

    def get_values(self) -> list[T]:
        return [self.accumulator.value[key] for key in sorted(self.accumulator.value)]


class DataFrameTable(InputTable):
    """A DataFrame, whose partitions reach Python as Arrow batches."""

    def __init__(self, engine: SparkEngine, df: DataFrame, versions: dict[str, int] | None = None) -> None:
        self.engine = engine
        self.df = df
        self.schema = to_arrow_schema(df.schema)
        self.versions = versions or {}

    def scan(
        self, columns: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], T]
    ) -> PartitionedCollection[T]:
        df = self.df.select(*map(quote_identifier, columns))
        schema = to_arrow_schema(df.schema)
        with translate_spark_errors():
            blobs = jvm.to_arrow_batches(df, _BATCH_ROWS)
            if not blobs.getNumPartitions():
                return self.engine.parallelize([None]).map(lambda _: function(iter(())))

        def process_partition(partition_blobs: Iterator[bytes]) -> T:
            return function(pa.ipc.read_record_batch(pa.py_buffer(blob), schema) for blob in partition_blobs)

        return SparkCollection.from_stream(df.sparkSession, blobs, process_partition)


class SparkEngine(Engine):
    """Runs on a classic SparkSession, and leaves its settings unchanged."""

    name = "spark"

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark
        self.context = jvm.get_context(spark)

    def get_resources(self) -> Resources:
        return cluster.get_resources(self.spark)

    def broadcast(self, value: T) -> Broadcast[T]:
        return self.context.broadcast(value)

    def create_accumulator(self) -> Accumulator[T]:
        return _SparkAccumulator(self.context.accumulator(dict[Any, T](), _DictAccumulatorParam()))

    def parallelize(self, values: Sequence[T]) -> PartitionedCollection[T]:
        broadcast = self.broadcast(list(values))
        return SparkCollection(self.spark, len(values), lambda index, _: broadcast.value[index])

    def resolve_path(self, path: str) -> StoragePath:
        from lfm_spark.engines.spark.hadoop import resolve_hadoop_path

        return resolve_hadoop_path(self.spark, path)

    def open_source(self, source: Source) -> InputTable:
        return SourceTable(self, source)

    def read_table(
        self, paths: Sequence[str], where: str | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
    ) -> InputTable:
        from lfm_spark.engines.spark.reading import read_input

        with translate_spark_errors():
            return read_input(self, paths, where, options)

    def read_parquet_file(self, file: StoragePath) -> InputTable:
        if file.is_local:
            return super().read_parquet_file(file)
        with translate_spark_errors():
            return self.from_dataframe(self.spark.read.parquet(file.escaped_glob))

    def write_parquet(
        self, tables: PartitionedCollection[pa.Table], schema: pa.Schema, directory: StoragePath
    ) -> list[str]:
        from lfm_spark.engines.writing import write_local_parquet

        if directory.is_local:
            return write_local_parquet(self, tables, schema, directory)
        with translate_spark_errors():
            self.to_dataframe(tables, schema).write.parquet(directory.uri)
        return [name for name in directory.list_names() if name.startswith("part-")]

    def from_dataframe(self, df: DataFrame, versions: dict[str, int] | None = None) -> InputTable:
        """Read a DataFrame. `versions` are those of the Delta tables behind it."""
        return DataFrameTable(self, df, versions)

    def to_dataframe(self, tables: PartitionedCollection[pa.Table], schema: pa.Schema | StructType) -> DataFrame:
        """Return a DataFrame that computes the partitions whenever it is read. Columns are matched by position."""
        assert isinstance(tables, SparkCollection)
        spark_schema = schema if isinstance(schema, StructType) else to_spark_schema(schema)
        arrow_schema = to_arrow_schema(spark_schema)

        def serialize_table(_: int, table: pa.Table) -> Iterator[bytes]:
            for batch in (
                table.rename_columns(arrow_schema.names).cast(arrow_schema, safe=False).to_batches(_BATCH_ROWS)
            ):
                if batch.num_rows:
                    yield batch.serialize().to_pybytes()

        return jvm.from_arrow_batches(self.spark, tables.to_blobs(serialize_table), spark_schema)

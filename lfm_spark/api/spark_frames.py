"""Adapters for classic and Spark Connect DataFrames."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from lfm_spark import compat
from lfm_spark.api.frames import (
    ROW_INDEX_COLUMN,
    WHERE_REMEDY,
    Frame,
    FrameAdapter,
    IdType,
    collect_columns,
    copy_input_to_engine,
)
from lfm_spark.api.local_frames import ArrowFrame
from lfm_spark.data.columns import decode_array
from lfm_spark.engines import selection
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.spark.conditions import filter_dataframe
from lfm_spark.engines.spark.engine import SparkEngine, quote_identifier
from lfm_spark.engines.spark.types import to_arrow_schema, to_spark_schema
from lfm_spark.errors import InputError
from lfm_spark.storage.sources.options import ReadOptions


class SparkFrame(FrameAdapter):
    @classmethod
    def from_dataframe(cls, df: DataFrame) -> Self:
        if df.isStreaming:
            raise InputError("A streaming DataFrame is unbounded. Use the model inside foreachBatch.")
        return cls(df, to_arrow_schema(df.schema))

    def read_table(self, engine: Engine, where: str | None = None) -> InputTable:
        adapter = self.from_dataframe(filter_dataframe(self.frame, where, remedy=WHERE_REMEDY)) if where else self
        return adapter._read_all_rows(engine)

    def _read_all_rows(self, engine: Engine) -> InputTable:
        return super().read_table(engine)

    def get_engine(self, engine_name: str) -> Engine:
        return SparkEngine(self.frame.sparkSession) if engine_name == "spark" else EmbeddedEngine()

    def _create_empty_frame(self) -> Frame:
        return self.frame.sparkSession.range(0)


class ClassicSparkFrame(SparkFrame):
    """A DataFrame that runs on its own session by default, so that its rows stay on the executors."""

    def get_engine(self, engine_name: str) -> Engine:
        return super().get_engine("spark" if engine_name == "auto" else engine_name)

    @property
    def _spark_engine(self) -> SparkEngine:
        return SparkEngine(self.frame.sparkSession)

    def _read_all_rows(self, engine: Engine) -> InputTable:
        table = self._spark_engine.from_dataframe(self.frame)
        return table if engine.name == "spark" else copy_input_to_engine(table, engine)

    def fetch_columns(self, columns: Sequence[str]) -> pa.Table:
        return collect_columns(self._spark_engine.from_dataframe(self.frame), columns)

    def from_arrow(self, table: pa.Table, id_types: Mapping[str, IdType]) -> Frame:
        engine = self._spark_engine
        return engine.to_dataframe(engine.parallelize([table]), table.schema)

    def convert_result(
        self,
        engine: Engine,
        tables: PartitionedCollection[pa.Table],
        schema: pa.Schema,
        id_types: Mapping[str, IdType],
        cached: PartitionedCollection[Any] | None = None,
    ) -> Frame:
        """Return a DataFrame of cached rows. Spark evicts them once no DataFrame refers to them."""
        if engine.name != "spark":
            return super().convert_result(engine, tables, schema, id_types, cached)
        return self._spark_engine.to_dataframe(tables if cached else tables.cache("result"), schema)


class ConnectSparkFrame(SparkFrame):
    """A Spark Connect DataFrame. It has no RDDs, so the required columns are collected to the client."""

    def fetch_columns(self, columns: Sequence[str]) -> pa.Table:
        df = self.frame.select(*map(quote_identifier, columns))
        return compat.collect_arrow_table(df).cast(to_arrow_schema(df.schema))

    def from_arrow(self, table: pa.Table, id_types: Mapping[str, IdType]) -> Frame:
        accepts_arrow = compat.supports_arrow_tables(self.frame)
        rows = table if accepts_arrow and len(table) else [tuple(row.values()) for row in table.to_pylist()]
        return self.frame.sparkSession.createDataFrame(rows, to_spark_schema(table.schema))

    def _open_remote_path(self, engine: Engine, path: str, options: ReadOptions) -> InputTable:
        spark = self.frame.sparkSession
        try:
            df = spark.table(path) if selection.is_catalog_table(path) else spark.read.parquet(path)
            return ConnectSparkFrame.from_dataframe(df).read_table(engine)
        except AnalysisException as error:
            raise InputError(f"Cannot read {path}: {str(error).splitlines()[0]}") from None


def wrap_spark_frame(df: DataFrame) -> SparkFrame:
    """Return the adapter for `df`, without importing the Spark Connect client, whose dependencies are optional."""
    connect_module = sys.modules.get("pyspark.sql.connect.dataframe")
    is_connect = connect_module is not None and isinstance(df, connect_module.DataFrame)
    return (ConnectSparkFrame if is_connect else ClassicSparkFrame).from_dataframe(df)


def get_session_frame(spark: SparkSession | None = None) -> FrameAdapter:
    """Return an empty adapter for `spark` or the active session. Without either, its results are Arrow tables."""
    try:
        spark = spark or SparkSession.active()
    except RuntimeError:
        return ArrowFrame.from_table(pa.table({}))
    return wrap_spark_frame(spark.range(0))


def find_matching_rows(rows: pa.Table, columns: Sequence[str], where: str) -> pa.Array:
    """Return the indices of the rows that satisfy a Spark SQL condition on `columns`. Start Spark if necessary."""
    session_frame = get_session_frame()
    if not isinstance(session_frame, SparkFrame):
        if not selection.has_java():
            raise InputError(
                f"input.where={where!r} needs Spark, and there is no Java to run it. Filter the rows yourself, "
                'and pass where="".'
            )
        session_frame = get_session_frame(selection.start_spark("lfm").spark)
    arrays = {name: decode_array(rows[name]) for name in columns} | {ROW_INDEX_COLUMN: np.arange(len(rows))}
    matching_rows = filter_dataframe(session_frame.from_arrow(pa.table(arrays), {}), where, remedy=WHERE_REMEDY)
    return wrap_spark_frame(matching_rows).fetch_columns([ROW_INDEX_COLUMN])[ROW_INDEX_COLUMN]

"""The adapter interface for the caller's tables: read the required columns, and return results of the same type."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import find_field
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection, T
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.errors import SparkRequiredError
from lfm_spark.storage.sources.options import ReadOptions
from lfm_spark.storage.sources.source import create_memory_source

Frame: TypeAlias = Any  # a Spark, Spark Connect, pandas or Polars DataFrame, a Polars LazyFrame or an Arrow table

ROW_INDEX_COLUMN = "lfm row index"  # a temporary column that maps results back to the caller's rows
WHERE_REMEDY = 'If the rows are already filtered, pass where="".'


class IdType(NamedTuple):
    """The type of an id column in the caller's table."""

    arrow: pa.DataType
    native: Any = None  # the pandas or Polars dtype


class _LazyInputTable(InputTable):
    """A table whose columns are fetched into this process only when they are scanned."""

    def __init__(self, engine: Engine, schema: pa.Schema, fetch_columns: Callable[[Sequence[str]], pa.Table]) -> None:
        self.engine = engine
        self.schema = schema
        self.fetch_columns = fetch_columns
        self.versions = {}

    def scan(
        self, columns: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], T]
    ) -> PartitionedCollection[T]:
        return self.engine.open_source(create_memory_source(self.fetch_columns(columns))).scan(columns, function)


def collect_columns(table: InputTable, columns: Sequence[str]) -> pa.Table:
    """Collect `columns` of any engine's table into this process."""
    batches = [batch for partition in table.scan(columns, list).collect() for batch in partition]
    return pa.Table.from_batches(batches) if batches else table.schema.empty_table().select(list(columns))


def copy_input_to_engine(table: InputTable, engine: Engine) -> InputTable:
    """Return another engine's table as an input of `engine`. Each scan copies its columns through this process."""
    return _LazyInputTable(engine, table.schema, lambda columns: collect_columns(table, columns))


@dataclass(frozen=True, eq=False)
class FrameAdapter(ABC):
    """One of the caller's tables. A column that Arrow cannot represent has the null type in `schema`."""

    frame: Frame
    schema: pa.Schema

    @abstractmethod
    def fetch_columns(self, columns: Sequence[str]) -> pa.Table:
        """Return `columns` as an Arrow table in this process."""

    @abstractmethod
    def from_arrow(self, table: pa.Table, id_types: Mapping[str, IdType]) -> Frame:
        """Convert `table` to this frame type, casting the columns that `id_types` names."""

    def _create_empty_frame(self) -> Frame:
        """Return what `copy_without_rows` keeps in place of `frame`."""
        return None

    def copy_without_rows(self) -> Self:
        """Return an adapter that converts results as this one does, but holds no reference to its rows."""
        return replace(self, frame=self._create_empty_frame())

    def get_id_type(self, name: str) -> IdType | None:
        """Return the type of the column `name`, or None if there is no such column."""
        return None if (field := find_field(self.schema, name)) is None else IdType(field.type)

    def get_engine(self, engine_name: str) -> Engine:
        """Return the engine that a value of the setting `engine` selects for this table."""
        from lfm_spark.engines.selection import start_spark

        return start_spark("lfm") if engine_name == "spark" else EmbeddedEngine()

    def read_table(self, engine: Engine, where: str | None = None) -> InputTable:
        """Return the rows that satisfy the Spark SQL condition `where`, as an input of `engine`."""
        if not where:
            return _LazyInputTable(engine, self.schema, self.fetch_columns)
        return _LazyInputTable(engine, self.schema, lambda columns: self._fetch_matching_rows(columns, where))

    def _fetch_matching_rows(self, columns: Sequence[str], where: str) -> pa.Table:
        """Evaluate `where` with Arrow if possible, unless a session is active, since its settings affect the result."""
        from lfm_spark.api.spark_frames import SparkFrame, find_matching_rows, get_session_frame
        from lfm_spark.data.conditions.row_filter import compile_row_filter
        from lfm_spark.engines.spark.reading import mentions_column

        condition_columns = [name for name in self.schema.names if mentions_column(where, name)]
        rows = self.fetch_columns(list(dict.fromkeys([*columns, *condition_columns])))
        if not isinstance(get_session_frame(), SparkFrame):
            with contextlib.suppress(SparkRequiredError):
                row_filter = compile_row_filter(where, self.schema, WHERE_REMEDY)
                return rows.filter(row_filter.compute_mask(rows))
        return rows.take(find_matching_rows(rows, condition_columns, where))

    def open_path(self, engine: Engine, path: str, options: ReadOptions) -> InputTable:
        """Open a stored table that a request on this table needs, such as a model's block list."""
        from lfm_spark.engines.selection import describe_remote_path

        if engine.name == "spark" or not describe_remote_path([path]):
            return engine.read_table([path], options=options)
        return self._open_remote_path(engine, path, options)

    def _open_remote_path(self, engine: Engine, path: str, options: ReadOptions) -> InputTable:
        return copy_input_to_engine(self.get_engine("spark").read_table([path], options=options), engine)

    def convert_result(
        self,
        engine: Engine,
        tables: PartitionedCollection[pa.Table],
        schema: pa.Schema,
        id_types: Mapping[str, IdType],
        cached: PartitionedCollection[Any] | None = None,
    ) -> Frame:
        """Convert `tables` to a frame of this type that stays valid after the model is released.

        If `tables` derive from one cached collection alone, pass it as `cached`: this method takes ownership of it.
        """
        with cached or contextlib.nullcontext():
            result = pa.concat_tables([schema.empty_table(), *(table.cast(schema) for table in tables.collect())])
        if tables.partition_count > 1:  # order by id, not by partition
            result = result.take(pc.sort_indices(result.column(0)))
        return self.from_arrow(result, id_types)

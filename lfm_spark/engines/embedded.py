"""The embedded engine: a thread pool over lists, in the caller's process."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

import pyarrow as pa

from lfm_spark.engines.base import (
    Accumulator,
    Broadcast,
    Engine,
    InputTable,
    PartitionedCollection,
    T,
    U,
    V,
    reduce_pairwise,
)
from lfm_spark.engines.resources import Resources, get_local_resources, get_machine_cores
from lfm_spark.engines.threads import map_in_threads
from lfm_spark.errors import SparkRequiredError
from lfm_spark.storage.sources.options import DEFAULT_READ_OPTIONS, ReadOptions
from lfm_spark.storage.sources.source import Source, filter_source

if TYPE_CHECKING:
    from lfm_spark.storage.paths import StoragePath

USABLE_MEMORY_FRACTION = 0.8


class ListCollection(PartitionedCollection[T]):
    """Partitions that are computed eagerly and held in a list."""

    def __init__(self, values: Sequence[T]) -> None:
        self.values = list(values)
        self.partition_count = len(values)

    def map(self, function: Callable[[T], U]) -> PartitionedCollection[U]:
        return ListCollection(map_in_threads(function, self.values))

    def zip(self, other: PartitionedCollection[U]) -> PartitionedCollection[tuple[T, U]]:
        return ListCollection(list(zip(self.values, other.collect(), strict=True)))

    def shuffle(
        self,
        send: Callable[[T], Iterable[tuple[int, U]]],
        receive: Callable[[int, list[U]], V],
        partition_count: int,
        *,
        one_task_each: bool = False,
        cores: int = 1,
    ) -> PartitionedCollection[V]:
        outboxes = map_in_threads(lambda value: list(send(value)), self.values, get_machine_cores() // cores)
        inboxes: dict[int, list[U]] = {index: [] for index in range(partition_count)}
        for outbox in outboxes:
            for index, message in outbox:
                inboxes[index].append(message)
            outbox.clear()  # so that each message is freed as soon as it has been received
        return ListCollection(range(partition_count)).map(lambda index: receive(index, inboxes.pop(index)))

    def cache(self, name: str) -> PartitionedCollection[T]:
        return ListCollection(self.values)

    def cache_columns(
        self: ListCollection[Sequence[U]], column_count: int, name: str
    ) -> list[PartitionedCollection[U]]:
        return [ListCollection([value[column] for value in self.values]) for column in range(column_count)]

    def truncate_lineage(self, name: str) -> PartitionedCollection[T]:
        return self.cache(name)

    def collect(self) -> list[T]:
        return list(self.values)

    def reduce(self, function: Callable[[T, T], T]) -> T:
        return reduce_pairwise(self.values, function)

    def release(self) -> None:
        self.__dict__.pop("values", None)  # so that a later read raises instead of returning nothing


@dataclass
class _LocalBroadcast(Generic[T]):
    value: T

    def destroy(self) -> None:
        del self.value


class _LocalAccumulator(Generic[T]):
    def __init__(self) -> None:
        self._values_by_key: dict[Any, T] = {}

    def add(self, key: Hashable, value: T) -> None:
        self._values_by_key[key] = value

    def get_values(self) -> list[T]:
        return [self._values_by_key[key] for key in sorted(self._values_by_key)]


class SourceTable(InputTable):
    """A source whose splits are read by pyarrow, inside the tasks of either engine."""

    def __init__(self, engine: Engine, source: Source) -> None:
        self.engine = engine
        self.source = source
        self.schema = source.schema
        self.versions = source.versions

    def scan(
        self, columns: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], T]
    ) -> PartitionedCollection[T]:
        resources = self.engine.get_resources()
        splits = self.source.create_splits(columns, resources.executor_count * resources.executor_cores)
        return self.engine.parallelize(splits).map(lambda read_split: function(read_split()))


class EmbeddedEngine(Engine):
    """Runs on this machine's cores and reads its disks, with no JVM."""

    name = "embedded"

    def __init__(self) -> None:
        self._opened_sources: dict[tuple[str | ReadOptions, ...], Source] = {}

    def get_resources(self) -> Resources:
        return get_local_resources(USABLE_MEMORY_FRACTION)

    def broadcast(self, value: T) -> Broadcast[T]:
        return _LocalBroadcast(value)

    def create_accumulator(self) -> Accumulator[T]:
        return _LocalAccumulator()

    def parallelize(self, values: Sequence[T]) -> PartitionedCollection[T]:
        return ListCollection(values)

    def resolve_path(self, path: str) -> StoragePath:
        from lfm_spark.storage.paths import parse_local_path

        if local_path := parse_local_path(path):
            return local_path
        raise SparkRequiredError(f"The path {path}")

    def open_source(self, source: Source) -> InputTable:
        return SourceTable(self, source)

    def read_table(
        self, paths: Sequence[str], where: str | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
    ) -> InputTable:
        source = self._opened_sources.pop((*paths, options), None) or self._open_local_files(paths, options)
        return self.open_source(filter_source(source, where) if where else source)

    def preload_source(self, paths: Sequence[str], options: ReadOptions) -> Source:
        """Open local files. The next `read_table` of them reuses their listing and metadata."""
        source = self._open_local_files(paths, options)
        self._opened_sources[*paths, options] = source
        return source

    def _open_local_files(self, paths: Sequence[str], options: ReadOptions) -> Source:
        from lfm_spark.engines.selection import describe_remote_path
        from lfm_spark.storage.sources.files import open_files

        if description := describe_remote_path(paths):
            raise SparkRequiredError(description)
        return open_files([str(self.resolve_path(path)) for path in paths], options)

    def write_parquet(
        self, tables: PartitionedCollection[pa.Table], schema: pa.Schema, directory: StoragePath
    ) -> list[str]:
        from lfm_spark.engines.writing import write_local_parquet

        return write_local_parquet(self, tables, schema, directory)

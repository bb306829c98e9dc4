"""The engine interface. `tests/engines/test_contract.py` tests both engines against it.

An engine holds values in indexed partitions, and runs functions on them. Such a function may run in another process,
later, or more than once. It must therefore be picklable, capture large values only through `Engine.broadcast`, and
leave its argument unchanged.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import pyarrow as pa

from lfm_spark.engines.releasable import Releasable
from lfm_spark.storage.sources.options import DEFAULT_READ_OPTIONS, ReadOptions

if TYPE_CHECKING:
    from lfm_spark.engines.resources import Resources
    from lfm_spark.storage.paths import StoragePath
    from lfm_spark.storage.sources.source import Source

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
T_co = TypeVar("T_co", covariant=True)


class Broadcast(Protocol[T_co]):
    """A read-only value that is available to every task."""

    @property
    def value(self) -> T_co: ...

    def destroy(self) -> None:
        """Free the value, which Spark keeps until a garbage collection.

        No collection that was derived with it may be read afterwards, even a cached one.
        """


class Accumulator(Protocol[T]):
    """Small values that tasks send to the driver, by key. A retried task overwrites its own value."""

    def add(self, key: Hashable, value: T) -> None: ...

    def get_values(self) -> list[T]:
        """Return the values of all finished tasks, ordered by key."""


class PartitionedCollection(Releasable, Generic[T]):
    """One value for each index below `partition_count`. As a context manager, it is released on exit."""

    partition_count: int

    @abstractmethod
    def map(self, function: Callable[[T], U]) -> PartitionedCollection[U]:
        """Apply `function` to each partition. On Spark it runs whenever the result is read, unless that is cached."""

    @abstractmethod
    def zip(self, other: PartitionedCollection[U]) -> PartitionedCollection[tuple[T, U]]:
        """Pair each partition with that of `other` at the same index. The partition counts must be equal."""

    @abstractmethod
    def shuffle(
        self,
        send: Callable[[T], Iterable[tuple[int, U]]],
        receive: Callable[[int, list[U]], V],
        partition_count: int,
        *,
        one_task_each: bool = False,
        cores: int = 1,
    ) -> PartitionedCollection[V]:
        """Run `send` on each partition now, and deliver its (index, message) pairs to `partition_count` new partitions.

        A new partition is `receive(index, messages)`, with the messages ordered by sending partition. `one_task_each`
        gives each new partition its own task. `cores` is the number of threads that `send` uses.
        """

    @abstractmethod
    def cache(self, name: str) -> PartitionedCollection[T]:
        """Compute the partitions now, and keep them until the result is released."""

    @abstractmethod
    def cache_columns(
        self: PartitionedCollection[Sequence[U]], column_count: int, name: str
    ) -> list[PartitionedCollection[U]]:
        """Cache partitions that are sequences of `column_count` values, so that each column can be read separately.

        Releasing one of the results releases them all.
        """

    @abstractmethod
    def truncate_lineage(self, name: str) -> PartitionedCollection[T]:
        """Cache the partitions, and drop their lineage unless executor loss could need it. Long chains require this."""

    @abstractmethod
    def collect(self) -> list[T]:
        """Return every partition's value to the driver, in index order."""

    @abstractmethod
    def reduce(self, function: Callable[[T, T], T]) -> T:
        """Combine the partitions in the order of `reduce_pairwise`, so that rounding is identical on every engine.

        Only a few partitions reach the driver.
        """

    @abstractmethod
    def release(self) -> None:
        """Free the storage of `shuffle`, `cache` or `truncate_lineage`. Do not read this collection afterwards.

        Collections that were shuffled or cached from it stay valid. On the result of `map` or `zip`, this does not
        free the storage of its sources.
        """

    def sum(self) -> T:
        return self.reduce(operator.add)

    def zip_with(self, other: PartitionedCollection[U], function: Callable[[T, U], V]) -> PartitionedCollection[V]:
        """Apply `function` to each partition and that of `other` at the same index."""
        return self.zip(other).map(lambda pair: function(*pair))


class InputTable(ABC):
    """A table that the engine can read: files, a table in memory, a DataFrame or a catalog table."""

    schema: pa.Schema
    versions: dict[str, int]  # the snapshot of each Delta table in it, by path

    @abstractmethod
    def scan(
        self, columns: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], T]
    ) -> PartitionedCollection[T]:
        """Apply `function` to the batches of each split of the table, with only `columns`. There is at least one."""


class Engine(ABC):
    """Holds partitions and runs functions on them, and reads and writes tables."""

    name: str

    @abstractmethod
    def get_resources(self) -> Resources:
        """Return the executors, cores and memory that are available to training."""

    @abstractmethod
    def broadcast(self, value: T) -> Broadcast[T]:
        """Send a value to the tasks once, however many of them use it."""

    @abstractmethod
    def create_accumulator(self) -> Accumulator[T]:
        """Create an accumulator, through which tasks send values to the driver."""

    @abstractmethod
    def parallelize(self, values: Sequence[T]) -> PartitionedCollection[T]:
        """Return a collection with one partition for each value."""

    @abstractmethod
    def resolve_path(self, path: str) -> StoragePath:
        """Resolve `path` on the file systems that this engine can access."""

    @abstractmethod
    def open_source(self, source: Source) -> InputTable:
        """Return a table whose tasks read `source` with pyarrow."""

    @abstractmethod
    def read_table(
        self, paths: Sequence[str], where: str | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
    ) -> InputTable:
        """Read files, directories, globs and catalog tables as one table, keeping the rows that meet `where`."""

    def read_parquet_file(self, file: StoragePath) -> InputTable:
        """Read one Parquet file by itself, also if it belongs to a Delta table."""
        from lfm_spark.storage.sources.files import create_file_source
        from lfm_spark.storage.sources.parquet import open_parquet

        return self.open_source(create_file_source([open_parquet(str(file))], set(), {}))

    @abstractmethod
    def write_parquet(
        self, tables: PartitionedCollection[pa.Table], schema: pa.Schema, directory: StoragePath
    ) -> list[str]:
        """Write the partitions as Parquet files in a new directory, and return their names. There is at least one."""


def reduce_pairwise(values: Sequence[T], function: Callable[[T, T], T]) -> T:
    """Combine adjacent values, then adjacent results, until one remains."""
    while len(values) > 1:
        paired = [function(a, b) for a, b in zip(values[::2], values[1::2], strict=False)]
        values = [*paired, *values[2 * len(paired) :]]
    return values[0]

"""The interface of a source, and its implementations for a table in memory and for a filtered source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

if TYPE_CHECKING:
    from lfm_spark.data.conditions.row_filter import RowFilter

SplitReader = Callable[[], Iterator[pa.RecordBatch]]

BATCH_ROWS = 1 << 18
_MIN_SPLIT_ROWS = 1 << 17
_MAX_SPLIT_ROWS = 1 << 23


class Source(Protocol):
    """A table that is read in splits, each of which can be sent to another process."""

    schema: pa.Schema
    versions: dict[str, int]  # the snapshot of each Delta table in it, by path
    row_count: int

    def create_splits(self, columns: Sequence[str], target_count: int) -> list[SplitReader]:
        """Return at least one split with only `columns`: about `target_count`, as `choose_split_count` decides."""


def choose_split_count(row_count: int, target_count: int) -> int:
    """Return a multiple of `target_count` that bounds the split size, or fewer if the splits would be too small."""
    round_count = -(-row_count // (_MAX_SPLIT_ROWS * target_count))
    return max(1, min(round_count * target_count, row_count // _MIN_SPLIT_ROWS))


@dataclass(frozen=True)
class _MemorySplit:
    table: pa.Table

    def __call__(self) -> Iterator[pa.RecordBatch]:
        return iter(self.table.to_batches(BATCH_ROWS))

    def __reduce__(self) -> tuple[Callable[[pa.Buffer], _MemorySplit], tuple[pa.Buffer]]:
        """Serialize only the slice's rows. Arrow would pickle the whole underlying table."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write_table(self.table)
        return _deserialize_split, (sink.getvalue(),)


def _deserialize_split(stream: pa.Buffer) -> _MemorySplit:
    return _MemorySplit(pa.ipc.open_stream(stream).read_all())


@dataclass(eq=False)
class _MemorySource:
    table: pa.Table
    schema: pa.Schema
    row_count: int
    versions: dict[str, int]

    def create_splits(self, columns: Sequence[str], target_count: int) -> list[SplitReader]:
        table = self.table.select(list(columns))
        split_count = choose_split_count(self.row_count, target_count)
        split_size = -(-self.row_count // split_count)
        return [_MemorySplit(table.slice(index * split_size, split_size)) for index in range(split_count)]


def create_memory_source(table: pa.Table) -> Source:
    """Return a source of the rows of `table`."""
    return _MemorySource(table, table.schema, len(table), versions={})


@dataclass(eq=False)
class _FilteredSource:
    source: Source
    row_filter: RowFilter
    schema: pa.Schema
    row_count: int  # before filtering
    versions: dict[str, int]

    def create_splits(self, columns: Sequence[str], target_count: int) -> list[SplitReader]:
        def read_matching_rows(read_split: SplitReader) -> Iterator[pa.RecordBatch]:
            for batch in read_split():
                if matching_rows := batch.select(list(columns)).filter(self.row_filter.compute_mask(batch)):
                    yield matching_rows

        splits = self.source.create_splits(list(dict.fromkeys([*columns, *self.row_filter.columns])), target_count)
        return [partial(read_matching_rows, split) for split in splits]


def filter_source(source: Source, where: str) -> Source:
    """Return the rows that satisfy the Spark SQL condition `where`, or raise `SparkRequiredError`.

    The splits of the result must be read in this process.
    """
    from lfm_spark.data.conditions.row_filter import compile_row_filter

    row_filter = compile_row_filter(where, source.schema)
    return _FilteredSource(source, row_filter, source.schema, source.row_count, source.versions)

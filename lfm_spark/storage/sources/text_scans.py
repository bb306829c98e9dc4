"""Reading the rows of opened text files: one file at a time, or many small files in one query."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark import compat
from lfm_spark.data.columns import UNTYPED
from lfm_spark.errors import InputError
from lfm_spark.storage.sources.decoding import get_compression
from lfm_spark.storage.sources.fragment import DataFile, Fragment
from lfm_spark.storage.sources.source import BATCH_ROWS
from lfm_spark.storage.sources.text import FILE_INDEX, ParseError

if TYPE_CHECKING:
    import duckdb

_SQL_TYPES = {pa.int64(): "BIGINT", pa.float64(): "DOUBLE", pa.bool_(): "BOOLEAN"}


class TextColumn(NamedTuple):
    """A column of a file, and the SQL expression for its values."""

    name: str
    type: pa.DataType
    expression: str


class Dialect(Protocol):
    """How to parse a file. It is hashable, and one query reads files with equal dialects."""

    def open_relation(self, paths: Sequence[str]) -> AbstractContextManager[duckdb.DuckDBPyRelation]:
        """Yield the rows of `paths`. With several paths, the relation has the column `file_index`."""


class _TextScan(NamedTuple):
    """SQL expressions on files that have one dialect and one codec."""

    dialect: Dialect
    compression: str | None
    expressions: tuple[str, ...]

    def read_batches(self, paths: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `paths`, in columns that are named by their expressions."""
        try:
            with self.dialect.open_relation(paths) as relation:
                for batch in compat.open_arrow_reader(relation.project(", ".join(self.expressions)), BATCH_ROWS):
                    yield pa.RecordBatch.from_arrays(batch.columns, self.expressions)
        except ParseError as error:
            raise InputError(
                f"{paths[0]} changed while it was read: {error}. Check that nothing is rewriting it."
            ) from None

    def read_each_file(self, paths: Sequence[str]) -> list[list[pa.RecordBatch]]:
        """Return the batches of each of several `paths`. DuckDB's threads return the files in any order."""
        file_batches: list[list[pa.RecordBatch]] = [[] for _ in paths]
        for batch in self._replace(expressions=(*self.expressions, FILE_INDEX)).read_batches(paths):
            runs = pc.run_end_encode(batch.column(FILE_INDEX))
            bounds = itertools.pairwise([0, *runs.run_ends.to_pylist()])
            for index, (start, end) in zip(runs.values.to_pylist(), bounds, strict=True):
                file_batches[index].append(batch[start:end])
        return file_batches


@dataclass(frozen=True)
class _TextReader:
    path: str
    dialect: Dialect
    expressions: dict[str, str]  # by column name

    def plan_scan(self, names: list[str]) -> _TextScan:
        """Return a scan that is independent of the names and order of the columns, so that more files share it."""
        expressions = sorted({self.expressions[name] for name in names})
        return _TextScan(self.dialect, get_compression(self.path), tuple(expressions))

    def select_columns(self, batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([batch.column(self.expressions[name]) for name in names], names)

    def __call__(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in self.plan_scan(names).read_batches([self.path]):
            yield self.select_columns(batch, names)


def create_data_file(path: str, dialect: Dialect, columns: list[TextColumn], row_count: int) -> DataFile:
    """Return a file of one fragment, which reads `columns` from the relation that `dialect` opens."""
    schema = pa.schema([pa.field(column.name, column.type, metadata=UNTYPED) for column in columns])
    expressions = {
        name: f"CAST({expression} AS {_SQL_TYPES[data_type]})" if data_type in _SQL_TYPES else expression
        for name, data_type, expression in columns
    }
    return DataFile(path, schema, [Fragment(row_count, _TextReader(path, dialect, expressions))] if row_count else [])


def share_text_scans(requests: Sequence[tuple[Fragment, list[str]]]) -> dict[int, list[pa.RecordBatch]]:
    """Read the text files among (fragment, column names) pairs that can share a query. Return their batches by index.

    The files of a query that fails are omitted. The caller reads each alone, so that the error names the right one.
    """
    groups: dict[_TextScan, dict[int, _TextReader]] = defaultdict(dict)
    for index, (fragment, names) in enumerate(requests):
        reader = fragment.read
        if isinstance(reader, _TextReader) and FILE_INDEX not in map(str.lower, reader.expressions):
            groups[reader.plan_scan(names)][index] = reader
    batches_by_index = {}
    for scan, readers in groups.items():
        if len(readers) == 1:
            continue
        with contextlib.suppress(InputError):
            file_batches = scan.read_each_file([reader.path for reader in readers.values()])
            for (index, reader), batches in zip(readers.items(), file_batches, strict=True):
                batches_by_index[index] = [reader.select_columns(batch, requests[index][1]) for batch in batches]
    return batches_by_index

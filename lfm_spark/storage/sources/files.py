"""Local files, directories, globs and Delta tables as one source."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from lfm_spark.data.columns import UNTYPED
from lfm_spark.storage.sources.delta import is_delta, open_delta
from lfm_spark.storage.sources.fragment import DataFile, Fragment
from lfm_spark.storage.sources.listing import list_files
from lfm_spark.storage.sources.options import DEFAULT_READ_OPTIONS, ReadOptions
from lfm_spark.storage.sources.schemas import cast_to_field, reject_missing_ids, reject_type_conflicts, unify_schemas
from lfm_spark.storage.sources.small_files import open_data_files, split_into_batches
from lfm_spark.storage.sources.source import BATCH_ROWS, Source, SplitReader, choose_split_count
from lfm_spark.storage.sources.text_scans import share_text_scans

_ID_TYPES = {pa.int64(): r"0|-?[1-9][0-9]*"}
_PARTITION_TYPES = {
    pa.int64(): r"-?\d+",
    pa.float64(): r"-?\d{1,15}(\.\d+)?",
    pa.date32(): r"\d{4}-\d\d-\d\d",
    pa.bool_(): r"true|false",
}


@dataclass(frozen=True)
class _FragmentScan:
    """A fragment, and the origin of each requested column: a column of the file, a constant, or None for nulls."""

    fragment: Fragment
    origins: list[str | pa.Scalar | None]
    fallback_column: str  # read for the row count if no origin is a column

    @property
    def file_columns(self) -> list[str]:
        return [origin for origin in self.origins if isinstance(origin, str)] or [self.fallback_column]

    def read_batches(
        self, schema: pa.Schema, preloaded_batches: list[pa.RecordBatch] | None = None
    ) -> Iterator[pa.RecordBatch]:
        for batch in preloaded_batches or self.fragment.read(self.file_columns):
            arrays = []
            for origin, column in zip(self.origins, schema, strict=True):
                values = batch.column(origin) if isinstance(origin, str) else pa.repeat(origin, len(batch))
                arrays.append(cast_to_field(values, column))
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)


@dataclass(frozen=True)
class _FileSplit:
    schema: pa.Schema
    scans: list[_FragmentScan]

    def __call__(self) -> Iterator[pa.RecordBatch]:
        for scans in split_into_batches(self.scans, lambda scan: scan.fragment.row_count, BATCH_ROWS):
            yield from scans[0].read_batches(self.schema) if len(scans) == 1 else self._read_small_fragments(scans)

    def _read_small_fragments(self, scans: list[_FragmentScan]) -> list[pa.RecordBatch]:
        """Return the rows of `scans` in order, in as few batches as possible."""
        preloaded = share_text_scans([(scan.fragment, scan.file_columns) for scan in scans])
        batches = (scan.read_batches(self.schema, preloaded.get(index)) for index, scan in enumerate(scans))
        return pa.Table.from_batches(itertools.chain.from_iterable(batches), self.schema).combine_chunks().to_batches()


@dataclass(eq=False)
class _FileSource:
    files: list[DataFile]  # those that have rows
    schema: pa.Schema
    row_count: int
    versions: dict[str, int]

    def create_splits(self, columns: Sequence[str], target_count: int) -> list[SplitReader]:
        schema = select_columns(self.schema, columns)
        splits = [_FileSplit(schema, []) for _ in range(choose_split_count(self.row_count, target_count))]
        row_offset = 0
        for file in self.files:
            for scan in _plan_scans(file, columns):
                middle_row = row_offset + scan.fragment.row_count // 2
                splits[middle_row * len(splits) // self.row_count].scans.append(scan)
                row_offset += scan.fragment.row_count
        return [split for split in splits if split.scans] or [splits[0]]


def unify_file_schemas(files: list[DataFile], id_names: set[str], versions: dict[str, int]) -> pa.Schema:
    """Return the schema of `files` as one table."""
    # Files without rows are ignored, since their writers guess the types.
    relevant_files = [file for file in files if file.fragments or file.path in versions] or files
    schemas: list[tuple[str, pa.Schema]] = []
    for file in relevant_files:
        schema = _get_full_schema(file)
        if not schemas or not schema.equals(schemas[-1][1], check_metadata=True):
            schemas.append((file.path, schema))
    reject_missing_ids(schemas, id_names)
    fields = unify_schemas((schema for _, schema in schemas), id_names)
    return pa.schema(fields, schemas[0][1].metadata if schemas else None)


def select_columns(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    """Return the columns `names` of a unified schema, rejecting one whose types conflict between files."""
    selected = pa.schema([schema.field(name) for name in names])
    for column in selected:
        reject_type_conflicts(column)
    return selected


def _plan_scans(file: DataFile, columns: Sequence[str]) -> list[_FragmentScan]:
    origins = {key.lower(): value for key, value in file.partition.items()}
    origins |= {name.lower(): name for name in file.schema.names}
    column_origins = [origins.get(name.lower()) for name in columns]
    return [_FragmentScan(fragment, column_origins, file.schema.names[0]) for fragment in file.fragments]


def read_file(file: DataFile, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Return the rows of `file`, converted to columns of a unified schema."""
    return _FileSplit(schema, _plan_scans(file, schema.names))()


def _get_full_schema(file: DataFile) -> pa.Schema:
    """Return a file's columns and its partition keys. For a name in both, the file's type takes precedence."""
    file_names = {name.lower() for name in file.schema.names}
    partition_fields = [
        pa.field(key, value.type, metadata=UNTYPED)
        for key, value in file.partition.items()
        if key.lower() not in file_names
    ]
    return pa.schema([*file.schema, *partition_fields], file.schema.metadata)


def parse_partition_values(texts: list[str | None], is_id: bool) -> pa.Array:
    """Parse a partition column to the first type that fits all values. Ids are integers or text: 7 is not 007."""
    values = pa.array(texts, pa.string())
    for data_type, pattern in (_ID_TYPES if is_id else _PARTITION_TYPES).items():
        if all(text is None or re.fullmatch(pattern, text) for text in texts):
            with contextlib.suppress(pa.ArrowInvalid):
                return values.cast(data_type)
    return values


def add_partitions(
    files: list[DataFile], partitions: list[dict[str, str | None]], id_names: set[str]
) -> list[DataFile]:
    """Return `files` with their partition values, in one type for each key."""
    keys = dict.fromkeys(key for partition in partitions for key in partition)
    typed_values = {
        key: parse_partition_values([partition.get(key) for partition in partitions], key.lower() in id_names)
        for key in keys
    }
    return [
        replace(file, partition={key: typed_values[key][index] for key in partitions[index]})
        for index, file in enumerate(files)
    ]


def open_files(paths: Sequence[str], options: ReadOptions = DEFAULT_READ_OPTIONS) -> Source:
    """Open local files, directories, globs and Delta tables as one source."""
    id_names = options.id_names
    files: list[DataFile] = []
    versions: dict[str, int] = {}
    # Keyed by real path, so that no file is read twice.
    listed_files: dict[str, tuple[str, dict[str, str | None]]] = {}
    for path in paths:
        if not is_delta(path):
            for file, partition in list_files(path).items():
                listed_files.setdefault(os.path.realpath(file), (file, partition))
        elif (path := os.path.realpath(path)) not in versions:
            delta_files, versions[path] = open_delta(path, options.delta_run_dates)
            files += delta_files
    opened_files = list(open_data_files([path for path, _ in listed_files.values()], options))
    files += add_partitions(opened_files, [partition for _, partition in listed_files.values()], id_names)
    return create_file_source(files, id_names, versions)


def create_file_source(files: list[DataFile], id_names: set[str], versions: dict[str, int]) -> Source:
    """Return the opened `files` as one source."""
    row_count = sum(fragment.row_count for file in files for fragment in file.fragments)
    schema = unify_file_schemas(files, id_names, versions)
    return _FileSource([file for file in files if file.fragments], schema, row_count, versions)

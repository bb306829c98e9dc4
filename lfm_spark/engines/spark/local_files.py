"""Files on the driver's disk, which the executors of a cluster may not have."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from lfm_spark.engines.base import InputTable
from lfm_spark.engines.spark import jvm
from lfm_spark.engines.spark.engine import SparkEngine
from lfm_spark.errors import InputError
from lfm_spark.storage.sources.files import open_files
from lfm_spark.storage.sources.options import ReadOptions
from lfm_spark.storage.sources.source import Source, SplitReader

MAX_DRIVER_ROWS = 1 << 18  # a table of at most this many rows is read by the driver


def _read_shared_split(read_split: SplitReader, paths: list[str]) -> Iterator[pa.RecordBatch]:
    """Read a split in a task. If that fails because this host lacks one of `paths`, the error says so."""
    try:
        yield from read_split()
    except (InputError, OSError):
        if missing_path := next((path for path in paths if not os.path.exists(path)), None):
            raise InputError(
                f"The driver sees {missing_path}, and an executor does not. Put a table of more than "
                f"{MAX_DRIVER_ROWS:,} rows on a file system that they share, such as HDFS, S3 or a mount that every "
                "machine has."
            ) from None
        raise


@dataclass(eq=False)
class _ClusterSource:
    """The splits of `source` for other hosts: with their rows if it is small, and otherwise with its paths."""

    source: Source
    paths: list[str]  # those of the table that exist on the driver, and so are not globs
    schema: pa.Schema
    row_count: int
    versions: dict[str, int]

    def create_splits(self, columns: Sequence[str], target_count: int) -> list[SplitReader]:
        splits = self.source.create_splits(columns, target_count)
        if self.row_count <= MAX_DRIVER_ROWS:
            return [partial(iter, list(read_split())) for read_split in splits]
        return [partial(_read_shared_split, read_split, self.paths) for read_split in splits]


def read_local_files(engine: SparkEngine, paths: list[str], options: ReadOptions) -> InputTable:
    """Read local files, directories, globs and Delta tables as one table."""
    source = open_files(paths, options)
    if not jvm.is_local(engine.spark):
        existing_paths = list(filter(os.path.exists, paths))
        source = _ClusterSource(source, existing_paths, source.schema, source.row_count, source.versions)
    return engine.open_source(source)

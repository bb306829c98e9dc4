"""Text files that only Hadoop can access. A task copies each file to its disk, and reads it as a local file."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from lfm_spark.engines.base import InputTable, PartitionedCollection, T
from lfm_spark.engines.spark.engine import SparkEngine
from lfm_spark.engines.spark.remote_files import RemoteFile, normalize_uri
from lfm_spark.errors import InputError
from lfm_spark.storage.sources.decoding import get_compression
from lfm_spark.storage.sources.files import add_partitions, read_file, select_columns, unify_file_schemas
from lfm_spark.storage.sources.formats import get_input_format
from lfm_spark.storage.sources.fragment import DataFile
from lfm_spark.storage.sources.options import ReadOptions

MAX_WHOLE_FILE_BYTES = 1 << 27  # a larger file is streamed in lines, so that the JVM never holds it
_CHUNK_COLUMNS = ["uri", "offset", "content"]


@dataclass(frozen=True)
class _Downloader:
    """Runs in a task, and opens the files whose chunks it gets. A streamed file's chunks name it by its index."""

    streamed_files: list[tuple[str, int]]  # URI and size in bytes
    options: ReadOptions

    def open_files(self, chunks: Iterator[pa.RecordBatch]) -> Iterator[tuple[str, DataFile]]:
        """Yield each file's URI and its local copy, which lasts until the iteration ends."""
        with tempfile.TemporaryDirectory(prefix="lfm-") as directory:
            for key, block_paths in _write_blocks(chunks, Path(directory)).items():
                uri, size = self.streamed_files[int(key)] if key.isdigit() else (normalize_uri(key), None)
                is_decompressed = size is not None and get_compression(uri) is not None  # by Spark's text source
                name = PurePosixPath(uri).stem if is_decompressed else PurePosixPath(uri).name
                path = Path(tempfile.mkdtemp(dir=directory), name)
                _concatenate_blocks(block_paths, path)
                if size is not None and not is_decompressed and path.stat().st_size > size:
                    os.truncate(path, size)  # the last line had no line feed
                with _replace_path_in_errors(str(path), uri):
                    file = get_input_format(uri, self.options).open_file(str(path), self.options)
                yield uri, file


@contextlib.contextmanager
def _replace_path_in_errors(path: str, uri: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(path, uri)) from None


def _write_blocks(chunks: Iterator[pa.RecordBatch], directory: Path) -> dict[str, list[Path]]:
    """Write each block of each file, and return the paths in the file's order. Blocks arrive in any order."""
    paths: dict[tuple[str, int], Path] = {}
    for batch in chunks:
        blocks = pa.table(batch).group_by(["uri", "offset"], use_threads=False).aggregate([("content", "list")])
        contents = pc.binary_join(blocks["content_list"], b"")
        for key, offset, content in zip(blocks["uri"].to_pylist(), blocks["offset"].to_pylist(), contents, strict=True):
            with paths.setdefault((key, offset), directory / str(len(paths))).open("ab") as block:
                block.write(content.as_buffer())
    paths_by_file = defaultdict(list)
    for (key, _), path in sorted(paths.items()):
        paths_by_file[key].append(path)
    return paths_by_file


def _concatenate_blocks(block_paths: list[Path], path: Path) -> None:
    block_paths[0].rename(path)
    with path.open("ab") as target:
        for block_path in block_paths[1:]:
            with block_path.open("rb") as block:
                shutil.copyfileobj(block, target)
            block_path.unlink()


def _stream_lines(spark: SparkSession, pattern: str, index: int) -> DataFrame:
    """Return one file's lines as undecoded chunks, in one partition."""
    lines = spark.read.text(pattern, lineSep="\n", recursiveFileLookup=True)
    content = F.concat(F.col("value").cast("binary"), F.lit(b"\n"))
    return lines.select(F.lit(str(index)), F.col("_metadata.file_block_start"), content).coalesce(1)


@dataclass
class _RemoteTextInput(InputTable):
    schema: pa.Schema
    versions: dict[str, int]
    chunks: InputTable
    downloader: _Downloader
    partitions: dict[str, dict[str, pa.Scalar]]  # by URI

    def scan(
        self, columns: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], T]
    ) -> PartitionedCollection[T]:
        schema = select_columns(self.schema, columns)
        downloader = self.downloader
        partitions = self.partitions

        def read_rows(chunks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for uri, file in downloader.open_files(chunks):
                yield from read_file(replace(file, partition=partitions[uri]), schema)

        return self.chunks.scan(_CHUNK_COLUMNS, lambda chunks: function(read_rows(chunks)))


def read_text_files(engine: SparkEngine, files: list[RemoteFile], options: ReadOptions) -> InputTable:
    """Return text files as one table. Only their schemas reach the driver."""
    files_by_uri = {file.path.uri: file for file in files}
    patterns = {uri: file.path.escaped_glob for uri, file in files_by_uri.items()}
    binary_files = engine.spark.read.format("binaryFile").load(list(patterns.values()), recursiveFileLookup=True)
    is_large = F.col("length") > MAX_WHOLE_FILE_BYTES
    large_files = binary_files.where(is_large).select("_metadata.file_path", "length").collect()
    streamed_files = [(normalize_uri(path), size) for path, size in large_files]
    frames = [binary_files.where(~is_large).select("_metadata.file_path", F.lit(0).cast("long"), "content")]
    frames += [_stream_lines(engine.spark, patterns[uri], index) for index, (uri, _) in enumerate(streamed_files)]
    chunks = engine.from_dataframe(reduce(DataFrame.union, frames).toDF(*_CHUNK_COLUMNS))
    downloader = _Downloader(streamed_files, options)

    def describe_files(batches: Iterator[pa.RecordBatch]) -> list[DataFile]:
        return [replace(file, path=uri) for uri, file in downloader.open_files(batches)]

    file_lists = chunks.scan(_CHUNK_COLUMNS, describe_files).collect()
    data_files = sorted(itertools.chain.from_iterable(file_lists), key=lambda file: file.path)
    data_files = add_partitions(
        data_files, [files_by_uri[file.path].partition for file in data_files], options.id_names
    )
    schema = unify_file_schemas(data_files, options.id_names, {})
    return _RemoteTextInput(schema, {}, chunks, downloader, {file.path: file.partition for file in data_files})

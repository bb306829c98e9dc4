"""Batching of small files, for which planning a query or cleaning a record batch costs more than their rows do."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.formats import get_input_format
from lfm_spark.storage.sources.fragment import DataFile
from lfm_spark.storage.sources.options import ReadOptions

T = TypeVar("T")

_MAX_BATCH_BYTES = 1 << 25  # of the files that are opened together, which may need temporary copies


def split_into_batches(values: Iterable[T], get_size: Callable[[T], int], max_size: int) -> Iterator[list[T]]:
    """Yield runs of consecutive values whose sizes sum to at most `max_size`. A larger value is a run by itself."""
    batch: list[T] = []
    batch_size = 0
    for value in values:
        size = get_size(value)
        if batch and batch_size + size > max_size:
            yield batch
            batch = []
            batch_size = 0
        batch.append(value)
        batch_size += size
    if batch:
        yield batch


def _get_file_size(path: str) -> int:
    with contextlib.suppress(OSError):  # opening the file reports the error
        return os.path.getsize(path)
    return 0


def open_data_files(paths: Sequence[str], options: ReadOptions) -> Iterator[DataFile]:
    """Yield each of the local files `paths` in order, and raise `InputError` on reaching an invalid one."""
    for batch in split_into_batches(paths, _get_file_size, _MAX_BATCH_BYTES):
        paths_by_opener = defaultdict(list)
        for path in batch:
            with contextlib.suppress(InputError):
                paths_by_opener[get_input_format(path, options).open_batch].append(path)
        opened_files: dict[str, DataFile] = {}
        for open_batch, format_paths in paths_by_opener.items():
            if open_batch and len(format_paths) > 1:
                opened_files |= {file.path: file for file in open_batch(format_paths, options)}
        for path in batch:
            yield opened_files.get(path) or get_input_format(path, options).open_file(path, options)

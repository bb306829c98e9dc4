"""One data file of any format, and its independently readable fragments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa


class Fragment(NamedTuple):
    """Rows that can be read without the rest of their file. `read` takes the names of the file's columns."""

    row_count: int
    read: Callable[[list[str]], Iterator[pa.RecordBatch]]


@dataclass(frozen=True)
class DataFile:
    """An opened file. One without rows has no fragments."""

    path: str
    schema: pa.Schema
    fragments: list[Fragment]
    partition: dict[str, pa.Scalar] = field(default_factory=dict)  # additional columns, each with a constant value

"""Tables whose rows are derived from another table's, batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lfm_spark.engines.base import InputTable, PartitionedCollection, T


@dataclass
class TableView(InputTable):
    """`convert_batch` turns the `source_columns` of `table` into batches of `schema`. It must be picklable."""

    table: InputTable
    schema: pa.Schema
    source_columns: Sequence[str]
    convert_batch: Callable[[pa.RecordBatch], pa.RecordBatch]

    def __post_init__(self) -> None:
        self.versions = self.table.versions

    def scan(
        self, columns: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], T]
    ) -> PartitionedCollection[T]:
        convert_batch = self.convert_batch  # the task must not capture `self`, whose table may not be picklable
        return self.table.scan(self.source_columns, lambda batches: function(map(convert_batch, batches)))

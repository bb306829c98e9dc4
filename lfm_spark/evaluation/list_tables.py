"""Reading of any system's recommendations table, in the flat or the nested layout."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import find_field, get_column
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.loading import load_pairs
from lfm_spark.datasets.views import TableView
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.retrieval.list_tables import LIST_TABLE_NAME, flatten_lists, has_sources
from lfm_spark.retrieval.lists import REPEAT, SOURCES


def _select_repeats(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.filter(pc.equal(get_column(batch, "source").cast(pa.string()), SOURCES[REPEAT]))


def load_marked_repeats(table: InputTable, test_rows: History) -> Dataset | None:
    """Load the listed pairs whose `source` is "repeat". Return None if the table has no `source` column."""
    ids = test_rows.ids
    table = flatten_lists(table, ids)
    if not has_sources(table.schema) or "source" in (ids.user.name, ids.item.name):
        return None
    repeat_rows = TableView(table, table.schema, table.schema.names, _select_repeats)
    return load_pairs(test_rows.engine, repeat_rows, (ids, test_rows.partition_count), LIST_TABLE_NAME)


def read_run_date(table: InputTable) -> date | None:
    """Return the table's `run_date`, or None if it has none in ISO format. Reject a table with several."""
    if (field := find_field(table.schema, "run_date")) is None:
        return None
    name = field.name

    def collect_dates(batches: Iterator[pa.RecordBatch]) -> set[object]:
        return {value for batch in batches for value in get_column(batch, name).unique().to_pylist()}

    run_dates = table.scan([name], collect_dates).reduce(set.union)
    if len(run_dates) > 1:
        raise InputError(f"{LIST_TABLE_NAME} contains several run dates. Give one of its run_date=... directories.")
    try:
        return date.fromisoformat(str(next(iter(run_dates), None))[:10])
    except ValueError:
        return None


def load_lists(table: InputTable, test_rows: History, n: int) -> PartitionedCollection[Interactions]:
    """Cache each user's top `n` items, partitioned as `test_rows`. A flat table needs a rank or a score column."""
    table = flatten_lists(table, test_rows.ids)
    fields = (find_field(table.schema, name) for name in ("rank", "score", "prediction"))
    if (order_field := next((field for field in fields if field is not None), None)) is None:
        names = ", ".join(table.schema.names)
        raise InputError(f"{LIST_TABLE_NAME} needs a column 'rank' or 'score'. Its columns are: {names}.")
    sign = 1 if order_field.name.lower() == "rank" else -1

    def select_top_n(pairs: Interactions) -> Interactions:
        assert pairs.values is not None
        item_indices = pairs.item_indices[np.lexsort((sign * pairs.values, pairs.user_indices))]
        lists = Interactions(pairs.partition, pairs.users, pairs.items, pairs.indptr, item_indices)
        return lists.filter_rows(pairs.positions < n)

    layout = (test_rows.ids, test_rows.partition_count)
    with load_pairs(test_rows.engine, table, layout, LIST_TABLE_NAME, order_field.name, may_be_empty=False) as dataset:
        return dataset.pairs.map(select_top_n).cache("given lists")

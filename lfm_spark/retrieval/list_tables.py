"""Opening stored lists as a table with a row for each listed item."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import find_field, get_column, get_top_level_names, require_field
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.datasets.views import TableView
from lfm_spark.engines.base import Engine, InputTable
from lfm_spark.retrieval.lists import NESTED_COLUMN
from lfm_spark.storage.delta import is_managed_delta_table
from lfm_spark.storage.delta_log import has_commits
from lfm_spark.storage.output import recover_enclosing_output
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import format_partition_name, list_complete_dates
from lfm_spark.storage.sources.options import ReadOptions

LIST_TABLE_NAME = "The recommendations table"


def has_sources(schema: pa.Schema) -> bool:
    """Return whether `schema` has the columns that lfm-spark writes for each listed item."""
    return {"rank", "source"} <= set(schema.names)


def _flatten_batch(source_names: Sequence[str], names: Sequence[str], batch: pa.RecordBatch) -> pa.RecordBatch:
    """`source_names` are those of the user column, the list column and the item field of its structs."""
    user_column, list_column, item_field = source_names
    lengths = pc.list_value_length(batch[list_column]).fill_null(0).to_numpy()
    row_indices = np.repeat(np.arange(len(lengths)), lengths)
    entries = batch[list_column].flatten()
    if "source" in names[3:]:  # with `recommend.per`, a row has several lists, so a position is no rank
        ranks = pc.struct_field(entries, "rank").cast(pa.int64())
    else:
        ranks = pa.array(np.arange(len(row_indices)) - (np.cumsum(lengths) - lengths)[row_indices])
    arrays = [get_column(batch, user_column).take(row_indices), pc.struct_field(entries, item_field), ranks]
    arrays += [pc.struct_field(entries, name) for name in names[len(arrays) :]]
    return pa.RecordBatch.from_arrays(arrays, names)


def flatten_lists(table: InputTable, ids: IdColumns) -> InputTable:
    """Return a (user, item, rank) view of a nested table, as MLlib and `output.layout` write it, or else `table`."""
    list_field = find_field(table.schema, NESTED_COLUMN)
    if list_field is None or not pa.types.is_struct(getattr(list_field.type, "value_type", pa.null())):
        return table
    entry_schema = pa.schema(list(list_field.type.value_type))
    item_field = find_field(entry_schema, ids.item.name) or entry_schema.field(0)
    user_field = require_field(table.schema, ids.user.name, "columns.user", LIST_TABLE_NAME)
    schema = pa.schema({ids.user.name: user_field.type, ids.item.name: item_field.type, "rank": pa.int64()})
    if has_sources(entry_schema):
        schema = schema.append(entry_schema.field("source"))
    source_columns = get_top_level_names(table.schema, [user_field.name, list_field.name])
    flatten_batch = partial(_flatten_batch, [user_field.name, list_field.name, item_field.name], schema.names)
    return TableView(table, schema, source_columns, flatten_batch)


def open_published_lists(engine: Engine, path: StoragePath, dates: Collection[date]) -> InputTable | None:
    """Open the rows of `dates` in the published table at `path`. Return None if it cannot have any."""
    recover_enclosing_output(path)
    if not is_managed_delta_table(path):
        published_dates = sorted(set(list_complete_dates(path)).intersection(dates))
        paths = [str(path / format_partition_name(run_date)) for run_date in published_dates]
        return engine.read_table(paths) if paths else None
    if not has_commits(path):
        return None
    table = engine.read_table([str(path)], None, ReadOptions(delta_run_dates=tuple(dates)))
    return table if "run_date" in table.schema.names else None

"""Checks that all dates of a table have one schema, without which readers cannot scan the table as a whole."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pyarrow as pa

from lfm_spark.data.columns import describe_type, is_list
from lfm_spark.errors import InputError
from lfm_spark.storage.delta_log import has_commits
from lfm_spark.storage.markers import list_data_files
from lfm_spark.storage.output import read_published
from lfm_spark.storage.run_dates import format_partition_name

if TYPE_CHECKING:
    from lfm_spark.engines.base import Engine
    from lfm_spark.storage.output import OutputTransaction
    from lfm_spark.storage.paths import StoragePath

ColumnTypes = dict[str, str]  # the SQL type of each column. A nested field has a dotted name.


def get_column_types(fields: Iterable[pa.Field], prefix: str = "") -> ColumnTypes:
    """Flatten a schema, without the partition column and whatever differs between Parquet writers."""
    types: ColumnTypes = {}
    for field in fields:
        name = prefix + field.name
        if pa.types.is_struct(field.type):
            types |= get_column_types(field.type, f"{name}.")
        elif is_list(field.type):
            types |= get_column_types([field.type.value_field.with_name("[]")], name)
        elif pa.types.is_map(field.type):
            types |= get_column_types([field.type.key_field, field.type.item_field], f"{name}.")
        elif name != "run_date":
            types[name] = describe_type(field.type)
    return types


def read_column_types(engine: Engine, directory: StoragePath) -> ColumnTypes:
    """Read the schema of one data file in `directory`. The result is empty if there is none."""
    files = list(map(str, list_data_files(directory)))
    return get_column_types(engine.read_table(files[:1]).schema) if files else {}


def read_retained_types(engine: Engine, output: OutputTransaction, name: str, keep_runs: int | None) -> ColumnTypes:
    """Read the schema of the newest other date that table `name` keeps after this run. Empty if there is none."""
    table = output.root / name
    if not output.run_date:
        return {}
    if output.delta_writer and name == output.table_names[0]:
        return get_column_types(output.delta_writer.read_schema(table)) if has_commits(table) else {}

    def read_newest_types(_: object) -> ColumnTypes:
        dates = output.list_retained_dates(name, keep_runs)
        return read_column_types(engine, table / format_partition_name(dates[-1])) if dates else {}

    return read_published(table, None, read_newest_types)


def require_same_types(table: StoragePath, new: ColumnTypes, retained: ColumnTypes) -> None:
    """Raise InputError if there are `retained` dates, and this run's columns differ from theirs."""
    if not retained or new == retained:
        return
    name = next(name for name in new | retained if new.get(name) != retained.get(name))
    raise InputError(
        f"Column {name!r} is {new.get(name, 'absent')} in this run and {retained.get(name, 'absent')} in the other "
        f"dates of {table}, so the table could not be read as a whole. Keep the input's columns and their types, "
        "output.layout and recommend.per as they were, or choose another output directory."
    )

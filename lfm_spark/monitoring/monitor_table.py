"""The table `monitor`: its rows and its storage. docs/monitoring.md defines the columns.

The table is not partitioned, so that one small file holds the whole trend and outlives `output.keep_runs`.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from typing import Any

import pyarrow as pa

from lfm_spark.datasets.loading import collect_table
from lfm_spark.engines.base import Engine
from lfm_spark.engines.writing import write_table
from lfm_spark.storage.output import OutputTransaction, read_published
from lfm_spark.storage.paths import StoragePath

MONITOR_TABLE = "monitor"
MonitorRow = dict[str, Any]  # by column name; timestamps are microseconds since 1970

LIFT_COLUMNS = {  # by outcome, in the order of the fields of `Lift`
    "conversion": ("conversion_lift", "conversion_lift_low", "conversion_lift_high"),
    "value": ("value_lift", "value_lift_low", "value_lift_high"),
}
_FIGURE_COLUMNS = (
    *("hit_rate", "ndcg", "hit_value", "coverage", "turnover", "conversions_per_user", "value_per_user"),
    *LIFT_COLUMNS["conversion"],
    *LIFT_COLUMNS["value"],
)


def _create_schema(timestamp_type: pa.DataType) -> pa.Schema:
    return pa.schema(
        {"run_date": pa.date32(), "period_start": timestamp_type, "period_end": timestamp_type}
        | {"method": pa.string(), "with_repeats": pa.bool_(), "users": pa.int64(), "active_users": pa.int64()}
        | dict.fromkeys(_FIGURE_COLUMNS, pa.float64())
    )


_STORED_SCHEMA = _create_schema(pa.timestamp("us", "UTC"))
_ROW_SCHEMA = _create_schema(pa.int64())


def create_monitor_row(**columns: Any) -> MonitorRow:
    """Return a row in which all other columns are null."""
    return dict.fromkeys(_ROW_SCHEMA.names) | columns


def read_monitor_rows(engine: Engine, root: StoragePath) -> list[MonitorRow]:
    """Return the rows of the output directory `root`, oldest first."""

    def read_directory(directory: StoragePath | None) -> list[MonitorRow]:
        if not directory:
            return []
        table = collect_table(engine.read_table([str(directory)]), _STORED_SCHEMA.names)
        return list(table.cast(_STORED_SCHEMA).cast(_ROW_SCHEMA).to_pylist())

    return read_published(root / MONITOR_TABLE, None, read_directory)


def merge_rows(stored: Sequence[MonitorRow], new: Sequence[MonitorRow]) -> list[MonitorRow]:
    """Add `new`, which has one period for each of its dates. Of those dates, only the earlier periods are kept."""
    starts = {row["run_date"]: row["period_start"] for row in new}

    def is_kept(row: MonitorRow) -> bool:
        if row["run_date"] not in starts:
            return True
        start = starts[row["run_date"]]
        return None not in (start, row["period_start"]) and row["period_start"] < start and row["period_end"] <= start

    return sorted([*filter(is_kept, stored), *new], key=lambda row: row["run_date"] or date.min)


def publish_monitor_rows(engine: Engine, output: OutputTransaction, rows: Sequence[MonitorRow]) -> None:
    """Merge `rows` into the table, under the lock of the undated transaction `output`, so that none is lost."""

    def stage_merged_table() -> None:
        merged = merge_rows(read_monitor_rows(engine, output.root), rows)
        table = pa.Table.from_pylist(merged, _ROW_SCHEMA).cast(_STORED_SCHEMA)
        with engine.parallelize([table]) as tables:
            write_table(engine, tables, _STORED_SCHEMA, output.get_staging_path(MONITOR_TABLE), output.run_id)

    output.publish(check_before_commit=stage_merged_table)

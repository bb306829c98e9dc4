"""The `run_date=YYYY-MM-DD` partitions of a published table."""

import contextlib
import re
from datetime import UTC, date, datetime, timedelta

from lfm_spark.storage.paths import StoragePath

RUN_DATE_PATTERN = re.compile(r"run_date=(\d{4}-\d\d-\d\d)")
MAX_DAYS_AHEAD = 2  # tomorrow, in a time zone that is already a day ahead


def format_partition_name(run_date: date) -> str:
    return f"run_date={run_date.isoformat()}"


def get_max_run_date() -> date:
    """Return the latest valid run date. A later one is taken to be a typing error."""
    return datetime.now(UTC).date() + timedelta(MAX_DAYS_AHEAD)


def is_dated(table: StoragePath) -> bool:
    return any(map(RUN_DATE_PATTERN.fullmatch, table.list_names()))


def list_partition_dates(table: StoragePath) -> list[date]:
    """Return the dates of all the table's partitions, ascending."""
    dates = []
    for match in filter(None, map(RUN_DATE_PATTERN.fullmatch, table.list_names())):
        with contextlib.suppress(ValueError):
            dates.append(date.fromisoformat(match[1]))
    return dates


def _is_published(table: StoragePath, run_date: date) -> bool:
    return run_date <= get_max_run_date() and (table / format_partition_name(run_date) / "_SUCCESS").exists()


def list_complete_dates(table: StoragePath) -> list[date]:
    """Return the dates of the table's complete partitions, ascending, without future dates."""
    return [run_date for run_date in list_partition_dates(table) if _is_published(table, run_date)]


def find_latest_table(table: StoragePath, up_to: date | None = None) -> StoragePath | None:
    """Return an undated table itself, or its latest complete partition up to the date `up_to`, or else None."""
    if not is_dated(table):
        return table if table.list_names() else None
    for run_date in reversed(list_partition_dates(table)):
        if (up_to is None or run_date <= up_to) and _is_published(table, run_date):
            return table / format_partition_name(run_date)
    return None

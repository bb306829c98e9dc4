"""`_LATEST`: the newest date of the lists. In a directory without lists, it is the newest date of any table."""

import contextlib
from collections.abc import Mapping
from datetime import date

from lfm_spark.storage.commit import LATEST_POINTER
from lfm_spark.storage.markers import reject_symlink, require_managed_table
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.permissions import get_all_permissions, restrict_permissions
from lfm_spark.storage.run_dates import get_max_run_date, list_complete_dates

_LIST_TABLE = "recommendations"


def _read_pointer(root: StoragePath) -> date | None:
    file = root / LATEST_POINTER
    with contextlib.suppress(ValueError):
        if file.exists() and not file.is_directory():
            return date.fromisoformat(file.read_text().strip())
    return None


def check_latest_pointer(root: StoragePath) -> None:
    """Raise `InputError` if `_LATEST` exists and was not written by lfm-spark."""
    reject_symlink(root / LATEST_POINTER)
    if not _read_pointer(root):
        require_managed_table(root / LATEST_POINTER)


def stage_latest_pointer(
    root: StoragePath, dates_by_table: Mapping[str, list[date]], staging_directory: StoragePath
) -> None:
    """Stage the new pointer if it changes. `dates_by_table` has the dates that remain after the run's commit."""
    previous_date = _read_pointer(root)
    if _LIST_TABLE in dates_by_table:
        candidates = dates_by_table[_LIST_TABLE]
    elif (root / _LIST_TABLE).exists():
        candidates = list_complete_dates(root / _LIST_TABLE)
    else:
        candidates = [run_date for dates in dates_by_table.values() for run_date in dates]
        if previous_date and previous_date <= get_max_run_date():
            candidates.append(previous_date)
    if candidates and max(candidates) != previous_date:
        (staging_directory / LATEST_POINTER).write_text(f"{max(candidates)}\n")
        restrict_permissions(staging_directory / LATEST_POINTER, get_all_permissions([root / LATEST_POINTER]))

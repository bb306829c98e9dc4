"""Where and for which date lists are published, for the rules that depend on earlier dates or on the calendar."""

from __future__ import annotations

from datetime import date
from typing import NamedTuple

from lfm_spark.rules.refresh_rules import find_output_root
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import get_max_run_date, list_partition_dates


class Publication(NamedTuple):
    lists_path: str | None = None  # the table `recommendations`, which may not exist yet; None if there is no output
    run_date: date | None = None


def find_newest_date(root: StoragePath) -> date | None:
    """Return the newest date that has lists or a model in the output directory `root`."""
    dates = [*list_partition_dates(root / "recommendations"), *list_partition_dates(root / "model")]
    return max((run_date for run_date in dates if run_date <= get_max_run_date()), default=None)


def locate_publication(model_path: StoragePath, trained_date: str | None, run_date: date | None = None) -> Publication:
    """Return the publication that a request to a stored model reproduces: the newest in its output directory."""
    root, model_date = find_output_root(model_path)
    run_date = run_date or model_date or (find_newest_date(root) if root else None)
    lists_path = str(root / "recommendations") if root and (root / "recommendations").exists() else None
    return Publication(lists_path, run_date or (date.fromisoformat(trained_date) if trained_date else None))

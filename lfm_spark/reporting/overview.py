"""The first part of a run's report: what earlier lists achieved, what the new ones hold, and what changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.monitoring.list_changes import ListChanges, ListSummary
from lfm_spark.monitoring.monitor_table import MonitorRow
from lfm_spark.reporting.trend import Chart, build_charts, build_trend, describe_latest_hits, describe_lifts, get_lifts
from lfm_spark.retrieval.lists import RankedLists

_TOP_ITEM_COUNT = 10
_CHANGED_ITEM_COUNT = 4  # in each direction
_MIN_SHARE_CHANGE = 0.001


class ItemShare(NamedTuple):
    """The fraction of the users whose list has an item."""

    item: Any
    share: float
    previous_share: float


@dataclass(frozen=True)
class Overview:
    is_dated: bool
    headline: str | None
    lift_sentences: list[str]
    charts: list[Chart]
    summary: ListSummary
    changes: ListChanges | None
    top_items: list[ItemShare]
    changed_items: list[ItemShare]  # the largest rises, and then the largest falls


def build_overview(
    lists: PartitionedCollection[RankedLists],
    changes: ListChanges | None,
    monitor_rows: Sequence[MonitorRow],
    run_date: date | None,
) -> Overview:
    """Summarize `lists`, with the `monitor_rows` of the dates before `run_date`."""
    trend = build_trend([row for row in monitor_rows if run_date and row["run_date"] and row["run_date"] < run_date])
    headline = describe_latest_hits(trend)
    summary = lists.map(ListSummary.from_lists).sum()
    previous = changes.previous if changes else summary
    item_ids = (summary.items + previous.items).ids
    shares, previous_shares = (
        part.items.get_popularity(item_ids) / max(part.user_count, 1) for part in (summary, previous)
    )

    def select_largest(values: np.ndarray, count: int, minimum: float) -> list[ItemShare]:
        indices = np.argsort(-values, kind="stable")[:count]
        return [ItemShare(item_ids[i].as_py(), shares[i], previous_shares[i]) for i in indices if values[i] > minimum]

    return Overview(
        is_dated=run_date is not None,
        headline=headline,
        lift_sentences=describe_lifts(get_lifts([*trend.values()][-1])) if headline else [],
        charts=build_charts(trend),
        summary=summary,
        changes=changes,
        top_items=select_largest(shares, _TOP_ITEM_COUNT, 0),
        changed_items=select_largest(shares - previous_shares, _CHANGED_ITEM_COUNT, _MIN_SHARE_CHANGE)
        + select_largest(previous_shares - shares, _CHANGED_ITEM_COUNT, _MIN_SHARE_CHANGE),
    )

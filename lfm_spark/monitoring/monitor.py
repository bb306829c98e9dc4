"""The monitor's figures for one date's published lists."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

import numpy as np

from lfm_spark.data.ids import find_indices
from lfm_spark.data.timestamps import get_window_bounds
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.evaluation.published_lists import PublishedLists, select_arm
from lfm_spark.monitoring.experiment import UserOutcomes, estimate_lifts, sum_arms
from lfm_spark.monitoring.list_changes import ListSummary
from lfm_spark.monitoring.list_scores import ScoredInput, compute_outcomes, rank_trending_items, score_methods
from lfm_spark.monitoring.monitor_table import LIFT_COLUMNS, MonitorRow, create_monitor_row


@dataclass(frozen=True)
class MonitorResult:
    rows: list[MonitorRow]  # one for each method
    outcomes: PartitionedCollection[UserOutcomes] | None = None  # valid as long as the lists and the input


def get_last_timestamp(run_date: date, timezone: str) -> int:
    return get_window_bounds(run_date, None, timezone)[1] - 1


def get_outcome_start(run_date: date | None, cutoff: int, timezone: str) -> int:
    """Return the timestamp after which conversions count. They do not depend on the lists, so no refresh moves it."""
    return min(cutoff, get_last_timestamp(run_date, timezone)) if run_date else cutoff


def _summarize_arm(lists: PublishedLists, is_control: bool) -> ListSummary:
    return lists.rows.map(lambda rows: ListSummary.from_lists(select_arm(rows, is_control))).sum()


def describe_unscored_lists(lists: PublishedLists, turnover: float | None) -> MonitorResult:
    """Return the figures that need no timestamps."""
    user_count = _summarize_arm(lists, is_control=False).user_count
    row = create_monitor_row(
        run_date=lists.run_date, method="lfm", with_repeats=not lists.exclude_seen, users=user_count, turnover=turnover
    )
    return MonitorResult([row])


def score_published_lists(
    lists: PublishedLists, scored: ScoredInput, end: int, timezone: str, turnover: float | None
) -> MonitorResult:
    """Score `lists` on the rows after their cutoff, up to the timestamp `end`.

    The result has no rows if the input has no positive row up to the cutoff, since repeats would then count as new.
    """
    cutoff = lists.cutoff
    assert cutoff is not None
    ranked_items = rank_trending_items(scored.history, cutoff)
    if not len(ranked_items):
        return MonitorResult([])
    has_values = scored.values is not None
    outcomes = compute_outcomes(lists, scored, get_outcome_start(lists.run_date, cutoff, timezone), end)
    treated, control = sum_arms(outcomes)

    rows = []
    for method, sums in score_methods(lists, scored, cutoff, end, ranked_items).items():
        arm = control if method == "control" else treated
        if not arm.conversions.user_count:
            continue
        row = create_monitor_row(
            run_date=lists.run_date,
            period_start=cutoff,
            period_end=max(end, cutoff),
            method=method,
            with_repeats=method == "buy_again" or not lists.exclude_seen,
            users=arm.conversions.user_count,
            active_users=sums.user_count,
            hit_rate=sums.hit_user_count / sums.user_count if sums.user_count else None,
            ndcg=sums.ndcg / sums.user_count if sums.user_count else None,
            hit_value=sums.hit_value if has_values else None,
        )
        rows.append(row)
        if method in ("lfm", "control"):
            listed_items = _summarize_arm(lists, method == "control").items.ids
            row["coverage"] = float(np.mean(find_indices(ranked_items, listed_items) >= 0))
            row["conversions_per_user"] = arm.conversions.mean
            row["value_per_user"] = arm.values.mean if has_values else None
        if method == "lfm":
            row["turnover"] = turnover
            for outcome, lift in estimate_lifts(treated, control, has_values).items():
                row |= dict(zip(LIFT_COLUMNS[outcome], lift, strict=True))
    return MonitorResult(rows, outcomes)

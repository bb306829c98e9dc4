"""The past periods, each one horizon long, that the second stage is fitted on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.splits import get_timestamps, mark_targets, sample_user_mask
from lfm_spark.datasets.history import History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_quantile
from lfm_spark.evaluation.holdout import select_target_pairs
from lfm_spark.evaluation.validation_split import MAX_SECOND_STAGE_USERS
from lfm_spark.ranking.advancing import select_active_users
from lfm_spark.ranking.second_stage_fitting import FittingPeriod

_MIN_PERIOD_COUNT = 3
_MAX_PERIOD_COUNT = 16
_MAX_PAIR_VISITS = 3_000_000  # each period reads the histories of its users, so a large log gets fewer
_MIN_USERS = 1_500  # summed over the periods. With fewer, the horizon is doubled if that reaches more rows.
_PREFERRED_USERS = 5_000  # no further period is added beyond this
_END_QUANTILE = 0.9995  # of the timestamps, so that an outlier does not start a period of its own


@dataclass(frozen=True)
class PeriodPlan:
    """Consecutive periods after a trial's last training row. All times are in microseconds."""

    horizon: int
    bounds: list[tuple[int, int]]  # each period has the timestamps in (start, end]
    user_fraction: float


def _count_users(events: Events, cutoff: int, end: int, horizons: list[int], only_seen: bool) -> np.ndarray:
    """Return (horizons, _MAX_PERIOD_COUNT), newest period first: the users with a target in it and a row before it."""
    events = select_active_users(events, cutoff)
    timestamps = get_timestamps(events)
    is_target = mark_targets(events, only_seen) & (timestamps > cutoff)
    users = events.user_indices[is_target].astype(np.int64)
    first_timestamps = np.minimum.reduceat(timestamps, events.indptr[:-1])[users]
    counts = []
    for horizon in horizons:
        periods = np.maximum(end - timestamps[is_target], 0) // horizon
        is_scored = (periods < _MAX_PERIOD_COUNT) & (
            first_timestamps <= np.maximum(end - (periods + 1) * horizon, cutoff)
        )
        keys = np.unique((users * _MAX_PERIOD_COUNT + periods)[is_scored])
        counts.append(np.bincount(keys % _MAX_PERIOD_COUNT, minlength=_MAX_PERIOD_COUNT))
    return np.array(counts)


def plan_periods(history: History, cutoff: int, horizon: int, only_seen: bool) -> PeriodPlan:
    """Divide the newest rows after `cutoff` into periods. `horizon` is doubled while too few users can be scored."""
    end = max(get_timestamp_quantile(history, _END_QUANTILE), cutoff + 1)
    affordable_count = _MAX_PAIR_VISITS // max(history.training_data.summary.pair_count, 1)
    period_count = min(max(affordable_count, _MIN_PERIOD_COUNT), _MAX_PERIOD_COUNT)
    horizons = [horizon]
    while horizons[-1] * period_count < end - cutoff:
        horizons.append(2 * horizons[-1])
    counts = history.events.map(lambda events: _count_users(events, cutoff, end, horizons, only_seen)).sum()[
        :, :period_count
    ]
    totals = counts.sum(axis=1)
    index = int(np.minimum(totals, _MIN_USERS).argmax())
    horizon = horizons[index]
    periods = np.flatnonzero(counts[index])
    cumulative_counts = np.cumsum(counts[index][periods])
    periods = periods[: max(np.searchsorted(cumulative_counts, _PREFERRED_USERS) + 1, _MIN_PERIOD_COUNT)]
    bounds = [
        (max(end - (period + 1) * horizon, cutoff), end - period * horizon if period else int(np.iinfo(np.int64).max))
        for period in periods.tolist()
    ]
    return PeriodPlan(horizon, bounds, MAX_SECOND_STAGE_USERS / max(int(counts[index][periods].sum()), 1))


def iterate_periods(history: History, cutoff: int, plan: PeriodPlan, only_seen: bool) -> Iterator[FittingPeriod]:
    """Yield each period with the rows up to its start. Its collections are released when the next is requested."""
    user_fraction = plan.user_fraction
    with history.events.map(lambda events: select_active_users(events, cutoff)).cache("active users") as active_users:
        for start, end in plan.bounds:

            def split_events(events: Events, start: int = start, end: int = end) -> Sequence[Events]:
                timestamps = get_timestamps(events)
                past = events.filter_rows(timestamps <= start)
                is_scored = (past.counts > 0) & sample_user_mask(events, user_fraction)
                return past, events.filter_rows(
                    (start < timestamps) & (timestamps <= end) & np.repeat(is_scored, events.counts)
                )

            past, later = active_users.map(split_events).cache_columns(2, "period")
            with past:
                yield FittingPeriod(
                    replace(history, events=past), later.map(lambda events: select_target_pairs(events, only_seen))
                )

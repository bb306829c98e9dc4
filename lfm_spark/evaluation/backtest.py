"""The folds that the `evaluate` settings define. Timestamps are in microseconds since 1970."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from typing import TYPE_CHECKING

from lfm_spark.data.events import Events
from lfm_spark.data.splits import create_time_split, get_timestamps
from lfm_spark.datasets.history import History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_extent, get_timestamp_quantile
from lfm_spark.errors import InputError
from lfm_spark.evaluation.holdout import Holdout, create_split_rules, split_history
from lfm_spark.temporal.zones import load_zone

if TYPE_CHECKING:
    import numpy as np

    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")

_MICROSECOND = timedelta(microseconds=1)
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class BacktestPeriod:
    """A test period: the rows with `cutoff` < timestamp <= `end`."""

    cutoff: int
    end: int

    def mark_rows_until_end(self, events: Events) -> np.ndarray:
        return get_timestamps(events) <= self.end

    def format_bounds(self) -> dict[str, str]:
        """Return both bounds as ISO 8601 text, under their keys in metrics.json."""
        bounds = {"cut": self.cutoff, "end": self.end}
        return {key: (_UNIX_EPOCH + timestamp * _MICROSECOND).isoformat() for key, timestamp in bounds.items()}


@dataclass(frozen=True)
class BacktestPlan:
    """The split of a history into folds."""

    kind: str  # a value of `evaluate.split`, or "test" for a separate test table
    description: str  # a sentence for the terminal and the report
    periods: tuple[BacktestPeriod, ...] = ()  # of a time split

    @property
    def ignores_time(self) -> bool:
        """Whether test rows are of any age, so that recency features would be misleading."""
        return self.kind in ("random", "kfold")

    @property
    def blend_split(self) -> str | None:
        """The value of `blend.split` that matches this split, or None if the default does."""
        if self.ignores_time:
            return "none"
        return "last" if self.kind == "last" else None


def requires_timestamps(settings: Settings) -> bool:
    """Return whether the `evaluate` settings request a split that needs timestamps."""
    config = settings.evaluate
    return config.split in ("time", "last") or bool(config.cuts) or config.horizon_days is not None


def _to_timestamp(value: date | datetime, timezone: str) -> int:
    """Convert `value`, which is in `timezone` if it is naive. A date means the end of that day."""
    local = value if isinstance(value, datetime) else datetime.combine(value, time.max)
    return (local.replace(tzinfo=local.tzinfo or load_zone(timezone)) - _UNIX_EPOCH) // _MICROSECOND


def _to_local_datetime(timestamp: int, timezone: str) -> datetime:
    return (_UNIX_EPOCH + timestamp * _MICROSECOND).astimezone(load_zone(timezone))


def _add_days(timestamp: int, days: float, timezone: str) -> int:
    """Add wall-clock days, so that whole days stay whole across a daylight saving transition."""
    return _to_timestamp(_to_local_datetime(timestamp, timezone) + timedelta(days), timezone)


def _format_timestamp(timestamp: int, timezone: str) -> str:
    """Format `timestamp` to the minute, or as a date if it is the end of a day."""
    local = _to_local_datetime(timestamp, timezone)
    return f"{local:%Y-%m-%d}" if local.time() == time.max else f"{local:%Y-%m-%d %H:%M}"


def _plan_periods(history: History, settings: Settings) -> tuple[BacktestPeriod, ...]:
    config = settings.evaluate
    timezone = settings.input.timezone
    row_count, first, last = get_timestamp_extent(replace(history, window_start=None))
    if not row_count:
        raise InputError("No row has a timestamp to split by. Check columns.timestamp, or set evaluate.split=random.")
    if config.cuts:
        cutoffs = sorted({_to_timestamp(cut, timezone) for cut in config.cuts})
    elif config.horizon_days and "fraction" not in config.model_fields_set:
        cutoffs = [_add_days(last, -config.horizon_days, timezone)]
    else:
        cutoffs = [get_timestamp_quantile(history, 1 - config.fraction)]
    if not first <= cutoffs[0] <= cutoffs[-1] < last:
        remedy = "Cut between them with evaluate.cuts" if first < last else "Set evaluate.split=random"
        raise InputError(
            f"The rows run from {_format_timestamp(first, timezone)} to {_format_timestamp(last, timezone)}, so the "
            f"split by time leaves no rows to {'train' if cutoffs[0] < first else 'test'} on. {remedy}."
        )
    ends = [_add_days(cutoff, config.horizon_days, timezone) if config.horizon_days else last for cutoff in cutoffs]
    return tuple(BacktestPeriod(cutoff, min(end, last)) for cutoff, end in zip(cutoffs, ends, strict=True))


def _select_split_kind(history: History, settings: Settings) -> str:
    """Resolve `evaluate.split`. Ratings default to a random split, as in published RMSE figures."""
    config = settings.evaluate
    if config.split or requires_timestamps(settings):
        return config.split or "time"
    if not history.has_timestamps or settings.explicit:
        return "random"
    if get_timestamp_quantile(history, 1 - config.fraction) < get_timestamp_extent(history).last:
        return "time"
    log.warning("too many rows share the newest timestamp for a split by time, so the split is random")
    return "random"


def plan_backtest(history: History, settings: Settings) -> BacktestPlan:
    """Select the kind of split and, for a time split, its periods."""
    config = settings.evaluate
    timezone = settings.input.timezone
    kind = _select_split_kind(history, settings)
    if kind == "random":
        return BacktestPlan(kind, f"Random split: {config.fraction * 100:g}% of the pairs are tested.")
    if kind == "kfold":
        description = f"Random split into {config.folds} folds, each tested in turn; figures are their means."
        return BacktestPlan(kind, description)
    if kind == "last":
        subject = "pair is" if config.last_n == 1 else f"{config.last_n} pairs are"
        return BacktestPlan(kind, f"Split by user: each user's last {subject} tested.")
    periods = _plan_periods(history, settings)
    bounds = "; ".join(
        f"trained up to {_format_timestamp(period.cutoff, timezone)}, "
        f"tested up to {_format_timestamp(period.end, timezone)}"
        for period in periods
    )
    prefix = "Split by time" if len(periods) == 1 else f"Split by time, as the mean of {len(periods)} cuts"
    return BacktestPlan(kind, f"{prefix}: {bounds} ({timezone}).", periods)


def _split_at_period(history: History, period: BacktestPeriod, settings: Settings) -> Holdout:
    if window_days := settings.input.window_days:  # the window ends at the cutoff, as in a run on that date
        history = replace(history, window_start=_add_days(period.cutoff, -window_days, settings.input.timezone) + 1)
    return split_history(history, create_time_split(period.cutoff), settings, test_filter=period.mark_rows_until_end)


def iterate_holdouts(history: History, plan: BacktestPlan, settings: Settings) -> Iterator[Holdout]:
    """Yield a holdout for each fold or period. The caller releases them."""
    if plan.periods:
        holdouts = (_split_at_period(history, period, settings) for period in plan.periods)
    else:
        rules = create_split_rules(history, settings.evaluate.model_copy(update={"split": plan.kind}), settings.seed)
        holdouts = (split_history(history, rule, settings) for rule in rules)
    for index, holdout in enumerate(holdouts):
        if not holdout.test.summary.pair_count:
            holdout.release()
            if not plan.periods:
                raise InputError("The split leaves no rows to test on. Raise evaluate.fraction, or give more data.")
            cutoff = _format_timestamp(plan.periods[index].cutoff, settings.input.timezone)
            raise InputError(
                f"The cut at {cutoff} leaves no rows to test on, as only new pairs count unless "
                "recommend.exclude_seen=false. Cut earlier, or raise evaluate.horizon_days."
            )
        yield holdout

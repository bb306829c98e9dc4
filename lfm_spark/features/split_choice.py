"""Choosing the kind of held-out rows that a blend is fitted on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.splits import get_timestamps
from lfm_spark.datasets.history import History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_extent
from lfm_spark.errors import InputError

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

_MAX_SESSION_DURATION = 86_400 * 10**6  # microseconds
_MAX_SESSION_FRACTION = 0.1  # of the log's time span
_MIN_SESSION_USER_FRACTION = 0.97


def is_session_log(history: History) -> bool:
    """Return whether nearly all users with several timestamps have them within one short visit."""
    extent = get_timestamp_extent(history)
    max_duration = min(_MAX_SESSION_DURATION, (extent.last - extent.first) * _MAX_SESSION_FRACTION)

    def count_users(events: Events) -> np.ndarray:
        events = events.filter_rows(get_timestamps(events) != NULL_TIMESTAMP)
        starts = events.indptr[:-1][events.counts > 0]
        timestamps = get_timestamps(events)
        durations = np.maximum.reduceat(timestamps, starts) - np.minimum.reduceat(timestamps, starts)
        return np.array([np.count_nonzero(durations), np.count_nonzero(durations > max_duration)])

    user_count, returning_count = history.events.map(count_users).sum()
    return bool(returning_count < (1 - _MIN_SESSION_USER_FRACTION) * user_count)


def resolve_blend_split(settings: Settings, history: History, from_samples: bool = False) -> str | None:
    """Return the split that the blend's weights are fitted on, or None if the model has no blend."""
    split = settings.blend.split
    if split is None:
        if not settings.allows_blend or not history.has_timestamps or from_samples:
            return None
        return "last" if is_session_log(history) else "time"
    if split != "none" and from_samples:
        raise InputError(f"blend.split={split} needs interactions, not samples. Use --input, or remove the setting.")
    if split in ("time", "last") and not history.has_timestamps:
        raise InputError(
            f"blend.split={split} needs timestamps. Name their column in columns.timestamp, or remove the setting."
        )
    return None if split == "none" else split

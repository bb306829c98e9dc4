"""Selecting the part of a model's stored history that stays excluded when a command is given another history."""

from __future__ import annotations

from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING

from lfm_spark.data.timestamps import get_window_bounds
from lfm_spark.ranking.model import TrainedModel

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.models.metadata import ModelMetadata


def get_seen_columns(settings: Settings, metadata: ModelMetadata, run_date: date | None) -> list[str] | None:
    """Return the stored history columns that identify the seen pairs, or None if those pairs do not apply.

    The stored history has no event types, so it does not apply under a narrower `events.seen` than the model's.
    """
    seen_types = settings.events.seen
    trained_types = metadata.settings.get("events.seen")
    is_narrower = seen_types is not None and (trained_types is None or not set(trained_types) <= set(seen_types))
    if is_narrower or not settings.recommend.exclude_seen:
        return None
    return ["user", "item", "seen", "timestamp"] if run_date else ["user", "item", "seen"]


def drop_future_history(model: TrainedModel, settings: Settings, run_date: date | None) -> TrainedModel:
    """Return the model without the stored history rows that may be later than `run_date`.

    Rows without timestamps count as of the model's run date, or else of the date that starts its run id.
    """
    if not (model.history and run_date and settings.columns.timestamp):
        return model
    if not model.history.has_timestamps:
        trained_date = date.fromisoformat(model.metadata.run_date or model.metadata.run_id[:8])
        return model if trained_date <= run_date else replace(model, history=None)
    _, end = get_window_bounds(run_date, None, settings.input.timezone)
    history = model.history.map_events(
        lambda events: events if events.timestamps is None else events.filter_rows(events.timestamps < end)
    )
    return replace(model, history=history)

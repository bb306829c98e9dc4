"""Resolution of the `columns` settings against a table's schema: ratings, times, event types, weights and baskets."""

from __future__ import annotations

import logging
import re
import time
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

import pyarrow as pa

from lfm_spark.data.cleaning import EventColumn, TimestampColumn, ValueColumn
from lfm_spark.data.columns import (
    find_field,
    get_value_type,
    has_metadata,
    is_number,
    is_temporal,
    is_text,
    require_field,
)
from lfm_spark.data.profile import InputProfile
from lfm_spark.data.timestamps import DAY, SECOND, check_timestamp_column, get_window_bounds
from lfm_spark.data.values import check_numeric_column, create_type_error
from lfm_spark.errors import InputError

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")

SAMPLES_METADATA = {b"lfm": b"samples"}  # field metadata of the labels that `lfm negatives` writes
# The usual names of an event's time, in lower case and without separators.
_TIME_NAME = re.compile(
    "((event|interaction|action|activity|click|order|purchase|transaction|invoice|rating|review)?"
    "(ts|time|timestamp|date|datetime)|(created|occurred|clicked|viewed|ordered|purchased|rated)at|unixtime)(utc|ms)?"
)


@dataclass(frozen=True)
class ColumnResolver:
    """Finds each column, and rejects one that is missing or has the wrong type. Errors cite `table_name`."""

    schema: pa.Schema
    settings: Settings
    table_name: str
    profile: InputProfile | None = None  # of the training input, if this table is a later one

    def _find_column(self, role: str, required: bool = False) -> pa.Field | None:
        """Return the field that `columns.<role>` names. Under its default name it is optional, unless `required`."""
        columns = self.settings.columns
        name = getattr(columns, role)
        if required or (name and (name != role or role in ("event", "weight", "basket"))):
            return require_field(self.schema, name or role, f"columns.{role}", self.table_name)
        is_id = name and name.lower() in (columns.user.lower(), columns.item.lower())
        return find_field(self.schema, name) if name and not is_id else None

    def _resolve_numeric_column(self, role: str, content_name: str, required: bool = False) -> str | None:
        if (column := self._find_column(role, required)) is None:
            return None
        check_numeric_column(column, content_name, f"columns.{role}")
        return str(column.name)

    def resolve_rating(self) -> ValueColumn | None:
        name = self._resolve_numeric_column("rating", "ratings", required=self.settings.explicit)
        return ValueColumn(name, "rating" if self.settings.explicit else "sign") if name else None

    def resolve_event(self) -> EventColumn | None:
        name = self._resolve_numeric_column("event", "event types")
        return EventColumn(name, dict(self.settings.events.weights), self.settings.events.seen) if name else None

    def resolve_weight(self) -> str | None:
        return self._resolve_numeric_column("weight", "amounts")

    def resolve_basket(self) -> str | None:
        if (column := self._find_column("basket")) is None:
            return None
        if pa.types.is_nested(get_value_type(column.type)):
            raise create_type_error(column, "basket ids", "columns.basket")
        return str(column.name)

    def resolve_timestamp(
        self, run_date: date | None, window_start: int | None, *, require_timestamps: bool, keep_timestamps: bool
    ) -> TimestampColumn | None:
        """Return how to parse the time column, or None if the table has none or nothing would use it."""
        settings = self.settings
        days = settings.input.window_days
        zone = settings.input.timezone
        if days and not run_date and window_start is None:
            raise InputError("input.window_days counts back from --run-date. Give a run date, or remove the setting.")
        is_used_in_training = settings.allows_blend or settings.explicit or settings.train.warm_start
        keep_timestamps = keep_timestamps or (settings.similar.by == "basket" and not settings.columns.basket)
        if not (is_used_in_training or require_timestamps or keep_timestamps or run_date or window_start is not None):
            self._find_column("timestamp")  # rejects a misspelled columns.timestamp
            return None
        trained_column = self.find_trained_time_column()
        inferred_column = None if trained_column or run_date else self._infer_time_column(require_timestamps)
        is_required = require_timestamps or bool(run_date and days)
        column = trained_column or inferred_column or self._find_time_column(bool(run_date), is_required)
        if column is None:
            return None
        check_timestamp_column(column, zone)
        start, end = get_window_bounds(run_date, days, zone) if run_date else (None, None)
        return TimestampColumn(
            column.name,
            zone,
            max_timestamp=int(time.time()) * SECOND + DAY,
            start=start if window_start is None else window_start,
            end=end,
            requires_calendar=run_date is not None and run_date.year >= 1990,
            time_format=settings.input.time_format,
            day_first=self.profile.day_first if self.profile else None,
            is_inferred=inferred_column is not None,
        )

    def _lacks_time_column(self) -> bool:
        """Return whether columns.timestamp has its default value, and the table has no such column."""
        return self.settings.columns.timestamp == "timestamp" and find_field(self.schema, "timestamp") is None

    def find_trained_time_column(self) -> pa.Field | None:
        """Return the column that training took its times from, if it replaces a missing `timestamp`."""
        name = self.profile.time_column if self.profile else None
        return find_field(self.schema, name) if name and self._lacks_time_column() else None

    def _infer_time_column(self, required: bool) -> pa.Field | None:
        """Return the only column with a usual name for an event's time, or else log the candidates.

        For a model that was trained without times, a column is inferred only if times are `required`.
        """
        if not self._lacks_time_column() or (self.profile and not self.profile.time_column and not required):
            return None
        roles = self.settings.columns.model_dump(exclude={"basket"})  # an order's time may also identify it
        assigned_names = {name.lower() for name in roles.values() if name}
        types = {
            column.name: get_value_type(column.type)
            for column in self.schema
            if column.name.lower() not in assigned_names
        }
        names = [
            name
            for name, data_type in types.items()
            if _TIME_NAME.fullmatch(re.sub(r"[ _-]", "", name.lower()))
            and (is_temporal(data_type) or is_number(data_type) or is_text(data_type))
        ]
        if len(names) == 1:
            return find_field(self.schema, names[0])
        if candidates := [name for name, data_type in types.items() if name in names or is_temporal(data_type)]:
            log.warning(
                f"{self.table_name} has no column 'timestamp', so no times are used. If one of {candidates} is "
                'the time of the event, name it in columns.timestamp; otherwise set columns.timestamp to "".'
            )
        return None

    def _find_time_column(self, has_run_date: bool, require_timestamps: bool) -> pa.Field | None:
        """Return the field of columns.timestamp. A run date requires it, unless that setting is empty."""
        name = self.settings.columns.timestamp
        if require_timestamps and not name:
            raise InputError(
                "A split by time and input.window_days need times, but columns.timestamp is empty. Name their column."
            )
        try:
            return self._find_column("timestamp", required=require_timestamps or bool(name and has_run_date))
        except InputError as error:
            if require_timestamps or not has_run_date:
                raise
            remedy = 'A run date needs the time of each row; set columns.timestamp to "" to use every row instead.'
            raise InputError(f"{error} {remedy}") from None

    def reject_label_column(self) -> None:
        """Raise if a `label` column is not configured, since its rows with label 0 would train as positives."""
        columns = self.settings.columns
        label = find_field(self.schema, "label")
        if label is None:
            return
        is_configured = "rating" in columns.model_fields_set or find_field(self.schema, "rating") is not None
        is_configured = is_configured or "label" in (str(columns.event).lower(), str(columns.weight).lower())
        is_numeric = is_number(label.type) or label.type == pa.bool_()
        if has_metadata(label, SAMPLES_METADATA) or (is_numeric and not is_configured):
            raise InputError(
                f"{self.table_name} has a column 'label', and rows with label 0 must not train as positives. "
                "Give a table from `lfm negatives` to `lfm train --samples`. For labels of your own, "
                "--set columns.rating=label keeps the rows above 0, and --set columns.rating= keeps them all."
            )

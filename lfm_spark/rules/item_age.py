"""The rules on `items.published`: `recommend.max_item_age_days` and `recommend.new_item_slots`."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from lfm_spark.data.columns import is_number, is_temporal, is_text
from lfm_spark.data.ids import find_indices, merge_sorted_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.timestamps import DAY, SECOND, TimestampParser, get_window_bounds
from lfm_spark.data.values import create_type_error
from lfm_spark.errors import InputError
from lfm_spark.rules.base import CandidateGroups, ItemFilter, ListConstraint, ReservedRows, RuleContext, TableOpener

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")

_SETTING = "items.published"


@dataclass(frozen=True)
class _PublishedColumn:
    """The item table's column of publication times, and how to parse it."""

    name: str
    zone: str
    time_format: str | None

    @staticmethod
    def from_settings(settings: Settings) -> _PublishedColumn | None:
        name = settings.items.published
        return _PublishedColumn(name, settings.input.timezone, settings.input.time_format) if name else None

    def _parse_times(self, context: RuleContext) -> np.ndarray:
        """Return the int64 (items,) microseconds, with NULL_TIMESTAMP for an item without a value."""
        assert context.item_table
        field, values = context.item_table.get_column(self.name, _SETTING)
        if not (is_number(values.type) or is_text(values.type) or is_temporal(values.type)):
            raise create_type_error(field, "times", _SETTING)
        parser = TimestampParser(self.name, self.zone, time_format=self.time_format)
        times = parser.parse_values(values)
        if parser.date_order.resolve_day_first(self.name, None) is False:
            times = replace(parser, day_first=False).parse_values(values)
        return context.align_item_values(times, NULL_TIMESTAMP)

    def compute_ages(self, context: RuleContext) -> np.ndarray:
        """Return the (items,) ages in days: NaN without a value, and negative if the item is not published yet.

        Ages count from the end of the run date or from the history's newest row, whichever is later. Without a run
        date, an item that is newer than that row but already published has the age 0.
        """
        times = self._parse_times(context)
        current_time = int(time.time()) * SECOND
        if run_date := context.publication.run_date:
            _, date_end = get_window_bounds(run_date, None, self.zone)
            now = max(date_end, min(context.newest_timestamp or 0, current_time))
            is_published = times < now
        else:
            now = min(context.newest_timestamp or current_time, current_time)
            is_published = times <= current_time
        ages = np.where(is_published, np.maximum(now - times.astype(np.float64), 0) / DAY, -1)
        return np.where(times == NULL_TIMESTAMP, np.nan, ages)


@dataclass(frozen=True)
class MaxItemAgeRule(ItemFilter):
    """Removes the items that are too old, are not published yet, or have no publication time."""

    published: _PublishedColumn
    max_age_days: float

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        if not (max_age_days := settings.recommend.max_item_age_days):
            return None
        if not (published := _PublishedColumn.from_settings(settings)):
            raise InputError(f"recommend.max_item_age_days needs {_SETTING}, a time column of items.path. Set it.")
        return cls(published, max_age_days)

    @property
    def item_columns(self) -> dict[str, str]:
        return {_SETTING: self.published.name}

    def filter_items(self, context: RuleContext, is_candidate: np.ndarray) -> np.ndarray:
        ages = self.published.compute_ages(context)
        if undated_count := int(np.isnan(ages).sum()):
            log.warning(f"{undated_count:,} items are not listed, since they have no value in {_SETTING}")
        is_candidate = is_candidate & (ages >= 0) & (ages <= self.max_age_days)
        if not is_candidate.any():
            raise InputError(
                f"recommend.max_item_age_days={self.max_age_days:g} leaves no item to recommend. Check column "
                f"{self.published.name!r} of items.path, or raise the setting."
            )
        return is_candidate


@dataclass(frozen=True)
class NewItemSlotsRule(ListConstraint):
    """Reserves rows for the items that no row of the history has.

    With `items.attributes`, each user gets those that score best. Without, the most recently published come first.
    """

    slot_count: int
    published: _PublishedColumn | None
    has_attributes: bool

    adds_untrained_items = True

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        if not (slot_count := settings.recommend.new_item_slots):
            return None
        published = _PublishedColumn.from_settings(settings)
        if not (published or settings.items.attributes):
            raise InputError(f"recommend.new_item_slots needs items.attributes or {_SETTING} to rank new items by.")
        return cls(slot_count, published, bool(settings.items.attributes))

    @property
    def item_columns(self) -> dict[str, str]:
        return {_SETTING: self.published.name} if self.published else {}

    def constrain_lists(self, context: RuleContext, groups: CandidateGroups) -> CandidateGroups:
        is_new = context.popularity == 0
        if context.history:  # an item has no popularity if its rows are negative, or older than the training window
            item_ids = context.history.events.map(lambda events: events.drop_unused_items().items)
            touched_ids = item_ids.reduce(lambda left, right: merge_sorted_ids([left, right]))
            is_new &= find_indices(context.catalog, touched_ids) < 0
        adjustments = None
        if self.published:
            ages = self.published.compute_ages(context)
            is_pending = is_new & (ages < 0)
            groups = replace(groups, item_indices=[indices[~is_pending[indices]] for indices in groups.item_indices])
            if not self.has_attributes:
                oldest_age = np.nanmax(ages, initial=0)
                adjustments = -np.log1p(np.maximum(np.nan_to_num(ages, nan=oldest_age + 1), 0))
        log.info(f"{is_new.sum():,} new items for the {self.slot_count} reserved row(s) of each list")
        return replace(groups, reserved=ReservedRows(is_new, self.slot_count, adjustments))

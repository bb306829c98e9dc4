"""`recommend.only_seen`: "buy it again"."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import Interactions
from lfm_spark.errors import InputError
from lfm_spark.retrieval.filters import AllowedItems, ItemSelector
from lfm_spark.rules.base import RuleContext, TableOpener, UserFilter

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings


def _select_seen_items(events: Events, _: Interactions | None) -> AllowedItems:
    return AllowedItems(events.select_positives().get_seen_pairs())


class OnlySeenRule(UserFilter):
    """Allows the items of a user's rows that are both seen and positive, so that a disliked item is not offered."""

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        return cls() if settings.recommend.only_seen else None

    def create_selector(self, context: RuleContext) -> ItemSelector:
        if not context.history:
            raise InputError("recommend.only_seen needs the history, which this model does not store. Give one.")
        return _select_seen_items

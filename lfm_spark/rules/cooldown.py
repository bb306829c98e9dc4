"""`recommend.cooldown_days`: an item that was listed for a user is not listed again for some days."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.loading import load_pairs
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.retrieval.list_tables import flatten_lists, open_published_lists
from lfm_spark.rules.base import PairFilter, RuleContext, TableOpener

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings


@dataclass(frozen=True)
class CooldownRule(PairFilter):
    """Excludes the lists of the `days` before the run date. Those of the date itself would change on a rerun."""

    days: int

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        return cls(settings.recommend.cooldown_days) if settings.recommend.cooldown_days else None

    def load_excluded_pairs(self, context: RuleContext) -> PartitionedCollection[Interactions]:
        lists_path, run_date = context.publication
        if not run_date:
            raise InputError("recommend.cooldown_days counts run dates. Give --run-date, or set it to 0.")
        if not lists_path:
            raise InputError(
                "recommend.cooldown_days needs the earlier lists: the table `recommendations` beside the model. "
                "Copy it there, or set cooldown_days to 0."
            )
        dates = [run_date - timedelta(age) for age in range(1, self.days + 1)]
        if table := open_published_lists(context.engine, context.engine.resolve_path(lists_path), dates):
            layout = (context.ids, context.known_users.partition_count)
            return load_pairs(context.engine, flatten_lists(table, context.ids), layout, "The earlier lists").pairs
        no_items = context.catalog[:0]
        return context.known_users.map(lambda users: Interactions.create_empty(0, users[:0], no_items))

"""`recommend.exclusions`: pairs of a user and an item that may not be listed."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.loading import load_pairs
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.rules.base import PairFilter, RuleContext, TableOpener
from lfm_spark.rules.validation import check_item_spelling, check_user_spelling

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

_SETTING = "recommend.exclusions"


@dataclass(frozen=True)
class ExclusionsRule(PairFilter):
    table: InputTable

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        table = open_table(_SETTING)
        return cls(table) if table else None

    def load_excluded_pairs(self, context: RuleContext) -> PartitionedCollection[Interactions]:
        layout = (context.ids, context.known_users.partition_count)
        with ExitStack() as on_failure:
            dataset = on_failure.enter_context(load_pairs(context.engine, self.table, layout, "The exclusions table"))
            item_ids = dataset.summary.catalog.ids
            check_item_spelling(_SETTING, item_ids, context.catalog, is_id_list=False)
            user_counts = check_user_spelling(_SETTING, dataset, context.known_users, is_id_list=False)
            match_count = int((find_indices(item_ids, context.catalog) >= 0).sum())
            context.match_counts.check_and_record_counts(_SETTING, "item", len(item_ids), match_count)
            context.match_counts.check_and_record_counts(_SETTING, "user", *user_counts.tolist())
            on_failure.pop_all()
        return dataset.pairs

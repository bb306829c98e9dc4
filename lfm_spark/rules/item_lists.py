"""`recommend.allowed_items` and `recommend.blocked_items`: tables of the items that may, or may not, be listed."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from lfm_spark.data.ids import find_indices
from lfm_spark.datasets.loading import collect_item_keys
from lfm_spark.engines.base import InputTable
from lfm_spark.errors import InputError
from lfm_spark.rules.base import ItemFilter, RuleContext, TableOpener
from lfm_spark.rules.validation import check_item_list_columns, check_item_spelling

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")

_ROW_INDEX_COLUMN = re.compile(r"__index_level_\d+__|Unnamed: 0|column0+|_c0|")  # as pandas saves its index
_SCOPE_COLUMN = re.compile(r"user|customer|store|shop|branch|site|region|country|market|plan|tenant", re.IGNORECASE)


@dataclass(frozen=True)
class _ItemListRule(ItemFilter):
    table: InputTable

    kind: ClassVar[str]  # "allowed" or "blocked"

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        table = open_table(f"recommend.{cls.kind}_items")
        return cls(table) if table else None

    def _is_scope_column(self, name: str) -> bool:
        """Return whether an item with several values in column `name` may be meant to apply to only some users."""
        return not _ROW_INDEX_COLUMN.fullmatch(name)

    def filter_items(self, context: RuleContext, is_candidate: np.ndarray) -> np.ndarray:
        setting = f"recommend.{self.kind}_items"
        item_ids = collect_item_keys(self.table, context.ids.item, f"The table of {self.kind} items")
        is_in_table = find_indices(context.catalog, item_ids) >= 0
        log.info(f"{len(item_ids):,} {self.kind} items, of which the model knows {is_in_table.sum():,}")
        check_item_list_columns(setting, self.table, context.ids.item, self._is_scope_column)
        check_item_spelling(setting, item_ids, context.catalog)
        is_candidate = is_candidate & (is_in_table if self.kind == "allowed" else ~is_in_table)
        if not is_candidate.any():
            example = f", such as {item_ids[0].as_py()!r}" if len(item_ids) else ""
            raise InputError(
                f"{setting} leaves no item to recommend: it has {len(item_ids):,} ids{example}, and the model has ids "
                f"such as {context.catalog[0].as_py()!r}. Check that it is fully loaded, with those ids."
            )
        context.match_counts.check_and_record_counts(setting, "item", len(item_ids), int(is_in_table.sum()))
        return is_candidate


class AllowListRule(_ItemListRule):
    kind = "allowed"


class BlockListRule(_ItemListRule):
    kind = "blocked"

    def _is_scope_column(self, name: str) -> bool:
        """Match by name, since a block list often has an item once for each reason or date and applies to all users."""
        return bool(_SCOPE_COLUMN.search(name))

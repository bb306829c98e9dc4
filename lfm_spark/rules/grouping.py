"""`recommend.per`: one list for each user and each value of an item column."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import find_indices, group_rows, merge_sorted_ids
from lfm_spark.errors import InputError
from lfm_spark.rules.base import CandidateGroups, ListConstraint, RuleContext, TableOpener

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

MAX_ROWS_PER_USER = 10_000  # over all groups
_SETTING = "recommend.per"
_LIST_COLUMNS = ("rank", "score", "source")


@dataclass(frozen=True)
class GroupingRule(ListConstraint):
    """An item is in one group for each of its values in `column`, and in none if it has no value."""

    column: str

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        return cls(settings.recommend.per) if settings.recommend.per else None

    @property
    def item_columns(self) -> dict[str, str]:
        return {_SETTING: self.column}

    def constrain_lists(self, context: RuleContext, groups: CandidateGroups) -> CandidateGroups:
        assert context.item_table
        if self.column.lower() in (*_LIST_COLUMNS, *(column.name.lower() for column in context.ids)):
            raise InputError(f"{_SETTING} cannot be {self.column!r}, as another column of the lists is. Rename it.")
        rows, values = context.item_table.get_values(self.column, _SETTING)
        item_indices = find_indices(context.item_table.ids, context.catalog)[rows]
        is_candidate = np.isin(item_indices, groups.item_indices[0])
        if not is_candidate.any():
            raise InputError(
                f"No item that may be listed has a value in column {self.column!r} of {_SETTING}. "
                "Check that the item table has the model's ids, and the allow and block lists."
            )
        item_indices = item_indices[is_candidate]
        values = values.filter(pa.array(is_candidate))
        group_values = merge_sorted_ids([values])
        rows_by_group = group_rows(find_indices(values, group_values), len(group_values))
        members = [np.unique(item_indices[rows]) for rows in rows_by_group]
        row_count = sum(min(len(indices), context.n) for indices in members)
        if row_count > MAX_ROWS_PER_USER:
            raise InputError(
                f"{_SETTING}={self.column} has {len(members):,} values, which makes {row_count:,} rows for each user; "
                f"the limit is {MAX_ROWS_PER_USER:,}. Choose a coarser column, or lower recommend.n."
            )
        return replace(groups, item_indices=members, column=self.column, values=group_values)

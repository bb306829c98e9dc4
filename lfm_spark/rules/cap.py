"""`recommend.cap` and `recommend.cap_by`: a limit on the rows of a list that share a value, such as a brand."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow.compute as pc

from lfm_spark.data.ids import find_indices
from lfm_spark.errors import InputError
from lfm_spark.rules.base import CandidateGroups, ListConstraint, RuleContext, TableOpener

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

_SETTING = "recommend.cap_by"


@dataclass(frozen=True)
class CapRule(ListConstraint):
    """Items without a value in `column` are not limited."""

    column: str
    cap: int

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        column = settings.recommend.cap_by
        cap = settings.recommend.cap
        if column != "" and bool(column) != bool(cap):
            raise InputError("recommend.cap and recommend.cap_by go together: how many rows may share which column.")
        return cls(column, cap) if column and cap else None

    @property
    def item_columns(self) -> dict[str, str]:
        return {_SETTING: self.column}

    def constrain_lists(self, context: RuleContext, groups: CandidateGroups) -> CandidateGroups:
        table = context.item_table
        assert table
        rows, values = table.get_values(self.column, _SETTING, allows_lists=False)
        group_id_by_row = np.full(len(table.ids), -1, np.int32)
        group_id_by_row[rows] = find_indices(values, pc.unique(values))
        cap_group_ids = context.align_item_values(group_id_by_row, -1)
        if (cap_group_ids < 0).all():
            raise InputError(
                f"No item of the model has a value in column {self.column!r} of {_SETTING}. "
                "Check that the item table has the model's ids."
            )
        return replace(groups, cap_group_ids=cap_group_ids, cap=self.cap)

"""`recommend.boost`: a column of the item table that multiplies each item's odds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from lfm_spark.data.columns import reject_values
from lfm_spark.data.values import check_numeric_column, parse_numbers
from lfm_spark.rules.base import RuleContext, ScoreAdjustment, TableOpener

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

MAX_BOOST = 1e30  # keeps a boosted score finite in float32
_SETTING = "recommend.boost"


@dataclass(frozen=True)
class BoostRule(ScoreAdjustment):
    """An item without a value has the boost 1."""

    column: str

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        return cls(settings.recommend.boost) if settings.recommend.boost else None

    @property
    def item_columns(self) -> dict[str, str]:
        return {_SETTING: self.column}

    def compute_adjustments(self, context: RuleContext) -> np.ndarray:
        assert context.item_table
        field, values = context.item_table.get_column(self.column, _SETTING)
        check_numeric_column(field, "boosts", _SETTING)
        boosts = parse_numbers(self.column, values)
        reason = (
            f"but a value of {_SETTING} must be above 0 and at most {MAX_BOOST:g}; 1 changes nothing. "
            "To remove an item from the lists, use recommend.blocked_items"
        )
        reject_values(self.column, values, (boosts <= 0) | (boosts > MAX_BOOST), reason)
        return np.log(context.align_item_values(np.nan_to_num(boosts, nan=1), 1))

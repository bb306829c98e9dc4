"""`recommend.novelty`: trading accuracy for less popular items."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from lfm_spark.rules.base import RuleContext, ScoreAdjustment, TableOpener

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings


@dataclass(frozen=True)
class NoveltyRule(ScoreAdjustment):
    """Divides each item's odds by its popularity to the power `novelty`."""

    novelty: float

    applies_to_fallback = False  # popularity is all that such a list is ranked by

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        return cls(settings.recommend.novelty) if settings.recommend.novelty else None

    def compute_adjustments(self, context: RuleContext) -> np.ndarray:
        return -self.novelty * np.log(np.maximum(context.popularity, 1))

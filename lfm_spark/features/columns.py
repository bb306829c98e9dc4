"""The values of chosen feature columns for given pairs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lfm_spark.data.interactions import Interactions
from lfm_spark.features.base import FeatureContext, ItemFeature, RankingFeature, UserBatch


@dataclass(frozen=True)
class FeatureColumns:
    """Its cost for each call does not grow with the catalog. Create it with `build_feature_columns`."""

    context: FeatureContext
    features: Sequence[RankingFeature]
    item_values: Sequence[np.ndarray | None]  # float32 (columns, items) for each `ItemFeature`

    @property
    def names(self) -> list[str]:
        return [name for feature in self.features for name in feature.weight_names]

    def evaluate_pairs(self, users: UserBatch, pairs: Interactions) -> np.ndarray:
        """Return the float32 (names, pairs) values of `pairs`, which have `users` and are indexed by the catalog."""
        values = np.empty((len(self.names), len(pairs.item_indices)), np.float32)
        item_indices = pairs.item_indices.astype(np.intp)
        start = 0
        for feature, item_values in zip(self.features, self.item_values, strict=True):
            rows = values[start : start + len(feature.weight_names)]
            if item_values is None:
                rows[:] = feature.evaluate_pairs(self.context, users, pairs)
            else:
                np.take(item_values, item_indices, axis=1, out=rows, mode="clip")  # "raise" would buffer the result
            start += len(rows)
        return values


def build_feature_columns(context: FeatureContext, features: Sequence[RankingFeature]) -> FeatureColumns:
    """Compute the values that depend only on the items."""
    item_values = [
        np.ascontiguousarray(feature.compute_values(context), np.float32) if isinstance(feature, ItemFeature) else None
        for feature in features
    ]
    return FeatureColumns(context, features, item_values)

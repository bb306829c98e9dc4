"""All-time item popularity."""

from __future__ import annotations

import numpy as np

from lfm_spark.features.base import FeatureContext, ItemFeature, SplitWeights


class PopularityFeature(ItemFeature):
    """The natural logarithm of the item's number of users."""

    weight_names = ("popularity",)
    default_weights = SplitWeights(time=(-1.0,), last=(0.3,), random=(1.0,))
    weights_with_views = (-0.4,)

    def compute_values(self, context: FeatureContext) -> np.ndarray:
        return np.log(np.maximum(context.items.counts, 1)).astype(np.float32)[None]

"""The score of the factor model itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lfm_spark.features.base import FeatureContext, QueryFeature, SplitWeights, UserBatch

USER_FACTORS_WEIGHT = "taste"


class UserFactorsFeature(QueryFeature):
    """The inner product of the user's and the item's factors. Explanations attribute it by the loss's gradient."""

    weight_names = (USER_FACTORS_WEIGHT,)
    default_weights = SplitWeights(time=(1.3,), last=(0.8,), random=(2.5,))

    def compute_query(self, context: FeatureContext, users: UserBatch, weights: Sequence[float]) -> np.ndarray:
        return users.factors * np.float32(weights[0])

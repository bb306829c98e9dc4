"""Similarity to the user's most recent items."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lfm_spark.data.sparse import compute_pair_products
from lfm_spark.features.base import (
    FeatureContext,
    HistoryLinks,
    QueryFeature,
    SplitWeights,
    UserBatch,
    sum_weighted_columns,
)
from lfm_spark.features.history import HistoryFeatures


class RecentItemsFeature(QueryFeature):
    """The inner product with the recency-weighted mean of the history's item factors, for each recency decay."""

    weight_names = ("recent_fast", "recent_slow")
    default_weights = SplitWeights(time=(0.2, 0.4), last=(0.1, 0.9), random=(0.0, -0.4))

    def compute_query(self, context: FeatureContext, users: UserBatch, weights: Sequence[float]) -> np.ndarray:
        from lfm_spark.kernels.features import sum_weighted_vectors

        history = users.history
        coefficients = _compute_coefficients(history, weights)
        return sum_weighted_vectors(history.indptr, history.items, coefficients, context.items.matrix)

    def attribute_to_history(
        self, context: FeatureContext, history: HistoryFeatures, links: HistoryLinks, weights: Sequence[float]
    ) -> np.ndarray:
        factors = context.items.matrix
        products = compute_pair_products(factors, history.items[links.history_pairs], factors, links.listed_items)
        return products / np.float32(context.temperature) * _compute_coefficients(history, weights)[links.history_pairs]


def _compute_coefficients(history: HistoryFeatures, weights: Sequence[float]) -> np.ndarray:
    """Return the (pairs,) multiple of each history item's factors in its user's query."""
    return sum_weighted_columns(history.recency_weights.T, weights)

"""Recent item popularity."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lfm_spark.features.base import FeatureContext, ItemFeature, SplitWeights
from lfm_spark.features.item_statistics import ItemStatistics

_COUNT_SMOOTHING = np.float32(0.3)


def compute_log_counts(counts: np.ndarray) -> np.ndarray:
    return np.asarray(np.log1p(counts / _COUNT_SMOOTHING))


class TrendFeature(ItemFeature):
    """The logarithm of the item's decayed number of users, for each half-life. It is 0 without recent users."""

    weight_names = ("trend_fast", "trend_medium", "trend_slow")
    default_weights = SplitWeights(time=(1.1, 1.3, 0.3), last=(0.0, 0.1, 0.5))
    reason = "trending"

    def compute_values(self, context: FeatureContext) -> np.ndarray:
        return compute_log_counts(context.statistics.trend.T)

    def compute_supports(self, context: FeatureContext, weights: Sequence[float]) -> np.ndarray:
        """Return the score's excess over that of equally popular items.

        It is 0 unless a decayed count is significantly above twice the count that the item's popularity predicts.
        """
        scores = super().compute_supports(context, weights)
        popularity = context.items.counts
        trend = context.statistics.trend
        regressors = np.column_stack([np.log1p(popularity), np.ones(len(popularity))])
        residuals = scores - regressors @ np.linalg.lstsq(regressors, scores, rcond=None)[0]
        expected = np.outer(popularity / popularity.sum(), trend.sum(axis=0))
        is_significant = (trend > 2 * expected + 3 * np.sqrt(expected) + 2).any(axis=1)
        return np.where(is_significant, residuals, 0).astype(np.float32)


def compute_trending_scores(statistics: ItemStatistics) -> np.ndarray:
    """Return a float32 score in (0, 1] for each item, which ranks for users without a history."""
    geometric_mean = np.exp(np.log(statistics.trend + _COUNT_SMOOTHING).mean(axis=1))
    return np.asarray(geometric_mean / geometric_mean.max(), np.float32)

"""Item features on the time scale of `blend.horizon`, for the second stage."""

import numpy as np

from lfm_spark.features.base import FeatureContext, ItemFeature
from lfm_spark.features.item_activity import HORIZON_HALF_LIVES
from lfm_spark.features.trend import TrendFeature, compute_log_counts


class HorizonTrendFeature(ItemFeature):
    """The logarithm of the item's decayed number of first-time users, for each half-life."""

    weight_names = tuple(f"trend_{half_life:g}" for half_life in HORIZON_HALF_LIVES)
    is_in_first_stage = False
    reason = TrendFeature.reason

    def compute_values(self, context: FeatureContext) -> np.ndarray:
        assert context.statistics.activity
        return compute_log_counts(context.statistics.activity.horizon_trend.T)


class ItemAgeFeature(ItemFeature):
    """The logarithms of the horizons since the item's first and last row, and the fraction of its rows that repeat."""

    weight_names = ("item_age", "item_idle", "item_repeat_rate")
    is_in_first_stage = False

    def compute_values(self, context: FeatureContext) -> np.ndarray:
        activity = context.statistics.activity
        assert activity
        ages = np.stack([activity.first_ages, activity.last_ages]) / activity.scale.rows_per_horizon
        repeat_rates = activity.repeat_counts / (activity.repeat_counts + context.items.counts + 3)
        return np.vstack([np.log(ages + 0.1), repeat_rates]).astype(np.float32)

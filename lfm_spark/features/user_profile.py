"""Properties of a user, which let the second stage weigh the other features differently for each."""

import numpy as np

from lfm_spark.data.interactions import Interactions
from lfm_spark.features.base import FeatureContext, RankingFeature, UserBatch


class UserProfileFeature(RankingFeature):
    """Logarithms of the item count, the rows per item, the horizons since the last and first row, and popularity."""

    weight_names = ("user_items", "user_repeats", "user_idle", "user_age", "user_popularity")
    is_in_first_stage = False

    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        history = users.history
        item_counts = np.diff(history.indptr)
        has_items = item_counts > 0
        starts = history.indptr[:-1][has_items]
        item_counts = item_counts[has_items]
        log_popularity = np.log1p(context.items.counts[history.items])
        values = np.zeros((len(self.weight_names), len(has_items)), np.float32)
        values[:, has_items] = (
            np.log(item_counts),
            np.log(users.positives.counts[has_items] / item_counts),
            np.log(np.minimum.reduceat(history.ages[:, 1], starts) + 0.1),
            np.log(np.maximum.reduceat(history.ages[:, 0], starts) + 0.1),
            np.add.reduceat(log_popularity, starts) / item_counts,
        )
        return np.repeat(values, pairs.counts, axis=1)

"""Similarities between a candidate and the items of the history, for the second stage."""

import numpy as np

from lfm_spark.data.interactions import Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.base import FeatureContext, RankingFeature, UserBatch


class NeighborFeature(RankingFeature):
    """The cosine of the factors with the newest item's, the largest with a recent item's, and a sharpened mean."""

    weight_names = ("nearest_newest", "nearest_max", "nearest_mean")
    is_in_first_stage = False

    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        from lfm_spark.kernels.neighbors import compute_neighbor_scores

        history = users.history
        recent = (history.indptr, history.items, np.ascontiguousarray(history.recency_weights[:, -1]))
        scores = compute_neighbor_scores(recent, context.items.matrix, *_get_csr_pattern(pairs))
        scores[2] = np.log(scores[2] + np.float32(1e-4))
        return scores


class SharedFollowersFeature(RankingFeature):
    """The square root of the cosine between an item's transitions and the history's, for each recency decay.

    Items that lead to the same items are alike, even if one never follows the other.
    """

    weight_names = ("shared_followers_fast", "shared_followers_slow")
    is_in_first_stage = False

    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        return np.sqrt(_compare_with_history(context.statistics.transitions, len(context.items.ids), users, pairs))


class AttributeSimilarityFeature(RankingFeature):
    """The TF-IDF cosine between an item's attributes and the history's, for each recency decay, or 0 without any."""

    weight_names = ("attributes_fast", "attributes_slow")
    is_in_first_stage = False

    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        if context.attributes is None:
            return np.zeros((len(self.weight_names), len(pairs.item_indices)), np.float32)
        return _compare_with_history(context.attributes.matrix, context.attributes.column_count, users, pairs)


def _get_csr_pattern(pairs: Interactions) -> tuple[np.ndarray, np.ndarray]:
    return pairs.indptr.astype(np.int64), pairs.item_indices.astype(np.int32)


def _compare_with_history(matrix: CsrMatrix, column_count: int, users: UserBatch, pairs: Interactions) -> np.ndarray:
    """Return the (recency decays, pairs) cosine of each pair's row of `matrix` with the user's weighted rows."""
    from lfm_spark.kernels.neighbors import compute_profile_cosines

    history = users.history
    recent = (history.indptr, history.items, history.recency_weights)
    return compute_profile_cosines(recent, tuple(matrix), column_count, *_get_csr_pattern(pairs))

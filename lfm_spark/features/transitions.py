"""How often an item follows the user's most recent items."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.base import FeatureContext, HistoryLinks, PairFeature, SplitWeights
from lfm_spark.features.history import HistoryFeatures

_GAIN = np.float32(200)
_TIMED_GAIN = np.float32(50)
# By `blend.split`. A history item with a smaller slow recency weight is no source, which bounds the work for a user.
_MIN_SOURCE_WEIGHT = {"time": 0.008, "last": 0.008, "random": 0.003}


class TransitionFeature(PairFeature):
    """ln(1 + the weighted sum of the transition scores from the history's items), for each recency decay."""

    weight_names = ("followers_fast", "followers_slow")
    default_weights = SplitWeights(time=(1.0, 0.4), last=(3.5, 0.7), random=(4.0, 4.0))
    weights_with_views = (1.5, 0.8)

    def compute_values(self, context: FeatureContext, history: HistoryFeatures) -> CsrMatrix:
        return _sum_transitions(context, history, _compute_source_weights(context, history))

    def attribute_to_history(
        self, context: FeatureContext, history: HistoryFeatures, links: HistoryLinks, weights: Sequence[float]
    ) -> np.ndarray:
        """Divide each column's value among the history items in proportion to their terms of its sum."""
        scores = context.statistics.transitions.get_values(history.items[links.history_pairs], links.listed_items)
        source_weights = _compute_source_weights(context, history)[links.history_pairs]
        attributions = np.zeros(len(scores))
        for terms, weight in zip(scores * source_weights.T, weights, strict=True):
            sums = np.bincount(links.rows, terms)
            attributions += terms * (weight * _saturate_in_place(sums.copy()) / np.maximum(sums, 1e-30))[links.rows]
        return attributions


class TimedTransitionFeature(PairFeature):
    """The same, with each recent item's events decayed at a half-life of 2 horizons, and of 32."""

    weight_names = ("followers_2", "followers_32")
    is_in_first_stage = False

    def compute_values(self, context: FeatureContext, history: HistoryFeatures) -> CsrMatrix:
        is_source = _mark_sources(context, history)
        return _sum_transitions(context, history, history.decayed_counts[:, [-3, -1]] * is_source * _TIMED_GAIN)


def _sum_transitions(context: FeatureContext, history: HistoryFeatures, source_weights: np.ndarray) -> CsrMatrix:
    from lfm_spark.kernels.features import sum_transitions

    source_weights = np.ascontiguousarray(source_weights)
    indptr, items, sums = sum_transitions(
        history.indptr, history.items, source_weights, *context.statistics.transitions
    )
    return CsrMatrix(indptr, items, _saturate_in_place(sums))


def _mark_sources(context: FeatureContext, history: HistoryFeatures) -> np.ndarray:
    return history.recency_weights[:, -1:] >= _MIN_SOURCE_WEIGHT[context.statistics.split]


def _compute_source_weights(context: FeatureContext, history: HistoryFeatures) -> np.ndarray:
    """Return float32 (pairs, recency decays): the weight of each history item's row of the transition matrix."""
    return np.asarray(history.recency_weights * _mark_sources(context, history) * _GAIN)


def _saturate_in_place(sums: np.ndarray) -> np.ndarray:
    sums += 1
    return np.log(sums, out=sums)

"""How often and how recently the user has had the item itself."""

from __future__ import annotations

import numpy as np

from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.base import FeatureContext, LogProfile, PairFeature
from lfm_spark.features.history import COUNT_HALF_LIVES, HORIZON_COUNT_HALF_LIVES, HistoryFeatures

_GAINS = np.array([1, 3, 20], np.float32)  # of the two decayed counts, and of the slow recency weight


class RepeatFeature(PairFeature):
    """For an item of the history: 1, and the logarithms of its event count, decayed count and recency weight."""

    weight_names = ("had", "had_often", "had_lately", "had_last")
    decayed_count_names = ("had_often", "had_lately")
    is_for_repeats = True
    reason = "often"

    def get_default_weights(self, profile: LogProfile) -> tuple[float, ...]:
        return (0.7, 2.3, 2.0, 0.7) if profile.has_repeats or profile.has_views else (0.0, 0.0, 0.0, 0.0)

    def compute_values(self, context: FeatureContext, history: HistoryFeatures) -> CsrMatrix:
        magnitudes = np.column_stack(
            [history.decayed_counts[:, : len(COUNT_HALF_LIVES)], history.recency_weights[:, -1]]
        )
        values = np.column_stack([np.ones(len(history.items), np.float32), np.log(1 + magnitudes * _GAINS)])
        return CsrMatrix(history.indptr, history.items, values.T)


class RepeatTimingFeature(PairFeature):
    """For an item of the history: its decayed counts, its ages, the interval of its events, and its recency weight."""

    decayed_count_names = tuple(f"had_{half_life}" for half_life in HORIZON_COUNT_HALF_LIVES)
    weight_names = (*decayed_count_names, "had_first_age", "had_last_age", "had_interval", "had_due", "had_newest")
    is_in_first_stage = False
    is_for_repeats = True
    reason = RepeatFeature.reason

    def compute_values(self, context: FeatureContext, history: HistoryFeatures) -> CsrMatrix:
        first_ages, last_ages = history.ages.T
        intervals = first_ages / np.maximum(history.decayed_counts[:, 0], 1)
        decayed_counts = history.decayed_counts[:, len(COUNT_HALF_LIVES) :].T * _GAINS[1]
        magnitudes = [first_ages, last_ages, intervals, last_ages / (intervals + 1), history.recency_weights[:, 0] * 5]
        return CsrMatrix(history.indptr, history.items, np.log(1 + np.vstack([decayed_counts, *magnitudes])))

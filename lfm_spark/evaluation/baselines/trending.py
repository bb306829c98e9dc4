"""The baselines that use recency or repeats: trending items, and each user's own items."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.splits import create_time_split
from lfm_spark.datasets.timestamp_statistics import get_timestamp_extent, get_timestamp_quantile
from lfm_spark.errors import InputError
from lfm_spark.evaluation.baselines.popularity import compute_decayed_counts, recommend_fixed_order, recommend_own_items
from lfm_spark.evaluation.holdout import Holdout, split_history
from lfm_spark.evaluation.metrics import compute_ranking_sums
from lfm_spark.evaluation.scoring import MethodScore

# Fractions of the training set's time span. A tie selects the first.
_HALF_LIFE_FRACTIONS = (1 / 30, 1 / 1000, 1 / 300, 1 / 100, 1 / 10, 1 / 3)
_VALIDATION_FRACTION = 0.06  # of the training rows, the newest, select the half-life


def _rank_by_decayed_counts(holdout: Holdout, half_lives: list[float]) -> list[pa.Array]:
    """Return the training item ids by descending decayed count, for each half-life in microseconds."""
    train = holdout.train
    catalog = train.engine.broadcast(train.training_data.summary.catalog.ids)
    now = get_timestamp_extent(train).last
    window_start = train.window_start

    def count_partition(events: Events) -> np.ndarray:
        return compute_decayed_counts(events.get_training_pairs(window_start), catalog.value, now, half_lives)

    return [holdout.rank_catalog(counts) for counts in train.events.map(count_partition).sum()]


def _select_half_life(holdout: Holdout) -> float:
    """Return the half-life in microseconds with the best NDCG on the newest training rows. No test row is used."""
    train = holdout.train
    extent = get_timestamp_extent(train)
    half_lives = [max(extent.last - extent.first, 1) * fraction for fraction in _HALF_LIFE_FRACTIONS]
    held_out = create_time_split(get_timestamp_quantile(train, 1 - _VALIDATION_FRACTION))
    try:
        validation = split_history(train, held_out, holdout.settings, lists_all_users=False)
    except InputError:  # too few rows to split
        return half_lives[0]
    with validation:
        rankings = train.engine.broadcast(_rank_by_decayed_counts(validation, half_lives))
        n = holdout.settings.recommend.n

        def sum_ndcg(targets: Interactions, excluded: Interactions, events: Events) -> np.ndarray:
            targets = targets.select_users(events.users)
            candidates = (recommend_fixed_order(ranked_items, excluded, n) for ranked_items in rankings.value)
            return np.array([compute_ranking_sums(targets, lists, n, None)[1].values.sum() for lists in candidates])

        inputs = validation.test.pairs.zip(validation.get_excluded_items())
        ndcg_sums = inputs.zip_with(validation.train.events, lambda zipped, events: sum_ndcg(*zipped, events)).sum()
    return half_lives[int(np.argmax(ndcg_sums))]


def rank_trending_items(holdout: Holdout) -> pa.Array:
    """Return the training item ids by descending recent popularity. The training set must have timestamps."""
    return _rank_by_decayed_counts(holdout, [_select_half_life(holdout)])[0]


def evaluate_own_items(holdout: Holdout, ranked_items: pa.Array, *, by_count: bool) -> MethodScore:
    """Score each user's most frequent (`by_count`) or newest items. `ranked_items` fill the short lists."""
    broadcast = holdout.train.engine.broadcast(ranked_items)
    n = holdout.settings.recommend.n

    def rank_partition(events: Events, excluded: Interactions) -> Interactions:
        return recommend_own_items(events, by_count, broadcast.value, excluded, n)

    return holdout.evaluate_lists(holdout.train.events.zip_with(holdout.get_excluded_items(), rank_partition))

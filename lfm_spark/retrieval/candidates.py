"""The candidates of the second stage, as int32 (users, candidates) matrices that are padded with `NO_ITEM`."""

from collections.abc import Sequence

import numpy as np

from lfm_spark.data.ids import compute_offsets
from lfm_spark.data.interactions import USER_BATCH_SIZE, Interactions
from lfm_spark.features.item_statistics import ItemStatistics
from lfm_spark.retrieval.filters import CandidateFilters

TOP_COUNT = 100  # of the first stage's best items, for each list
TRENDING_COUNT = 30
_FULL_GROUP_COUNT = 4  # with more lists for each user, each list gets fewer candidates
_MIN_CANDIDATES_PER_ROW = 4
_MAX_TRENDING_ITEMS = 1024  # a user who has seen nearly all of these gets fewer trending candidates
_PAIRS_PER_BATCH = 1 << 16


def count_candidates(n: int, group_count: int) -> tuple[int, int]:
    """Return the numbers of best and of trending candidates for each of a user's `group_count` lists of `n` items."""
    budget = max(TOP_COUNT * _FULL_GROUP_COUNT // group_count, _MIN_CANDIDATES_PER_ROW * n)
    top_count = min(budget, TOP_COUNT)
    return max(top_count, n), max(top_count * TRENDING_COUNT // TOP_COUNT, 1)


def choose_batch_size(n: int, group_count: int) -> int:
    """Return the number of users whose candidates' feature values are computed at once."""
    return min(max(_PAIRS_PER_BATCH // (sum(count_candidates(n, group_count)) * group_count), 1), USER_BATCH_SIZE)


def sort_by_trend(statistics: ItemStatistics, item_indices: np.ndarray) -> np.ndarray:
    """Return the most trending of `item_indices`, best first."""
    assert statistics.activity
    ranks = statistics.activity.trend_ranks[item_indices]
    best = np.argpartition(ranks, min(_MAX_TRENDING_ITEMS, len(ranks)) - 1)[:_MAX_TRENDING_ITEMS]
    return np.asarray(item_indices[best[np.argsort(ranks[best])]])


def select_trending_items(ranked_items: np.ndarray, filters: CandidateFilters, count: int) -> np.ndarray:
    """Return the first `count` of `ranked_items` that pass the filters, for each user."""
    heap = filters.create_heap(count)
    if not filters.allowed:
        ranked_items = ranked_items[: count + filters.excluded.counts.max(initial=0)]
    scores = np.arange(0, -len(ranked_items), -1, dtype=np.float32)
    heap.push(0, np.tile(scores, (len(filters.excluded.users), 1)), ranked_items)
    return heap.get_items()


def merge_candidates(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Return each user's distinct candidates, ascending, with `NO_ITEM` in place of a duplicate."""
    from lfm_spark.kernels.top_k import NO_ITEM

    candidates = np.sort(np.hstack(matrices), axis=1)
    candidates[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = NO_ITEM
    return candidates


def convert_candidates_to_pairs(candidates: np.ndarray, users: Interactions) -> Interactions:
    """Return the entries of `candidates` without the padding, for the users and the catalog of `users`."""
    from lfm_spark.kernels.top_k import NO_ITEM

    is_present = candidates != NO_ITEM
    indptr = compute_offsets(is_present.sum(axis=1))
    return Interactions(users.partition, users.users, users.items, indptr, candidates[is_present])

"""Lists that need no model: one item order for all users, and repeats of each user's own items."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import compute_offsets
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.splits import get_timestamps
from lfm_spark.features.decay import count_with_decay


def compute_decayed_counts(pairs: Interactions, catalog: pa.Array, now: int, half_lives: list[float]) -> np.ndarray:
    """Return the float64 (half-lives, catalog) pair counts, decayed by age. Times are in microseconds."""
    pairs = pairs.filter_rows(get_timestamps(pairs) != NULL_TIMESTAMP)
    return count_with_decay(pairs.find_item_indices(catalog), now - get_timestamps(pairs), half_lives, len(catalog))


def recommend_fixed_order(ranked_items: pa.Array, excluded: Interactions, n: int) -> Interactions:
    """Return, for each user of `excluded`, the first `n` of `ranked_items` that are not excluded for that user."""
    candidate_counts = np.minimum(excluded.counts + n, len(ranked_items))
    indptr = compute_offsets(candidate_counts)
    item_indices = np.arange(indptr[-1]) - np.repeat(indptr[:-1], candidate_counts)
    top_items = ranked_items[: candidate_counts.max(initial=0)]
    excluded_ranks = excluded.find_item_indices(top_items)
    is_candidate = (excluded_ranks >= 0) & (excluded_ranks < candidate_counts[excluded.user_indices])
    is_allowed = np.ones(len(item_indices), bool)
    is_allowed[(indptr[excluded.user_indices] + excluded_ranks)[is_candidate]] = False
    lists = Interactions(excluded.partition, excluded.users, top_items, indptr, item_indices).filter_rows(is_allowed)
    return lists.filter_rows(lists.positions < n)


def recommend_own_items(
    events: Events, by_count: bool, ranked_items: pa.Array, excluded: Interactions, n: int
) -> Interactions:
    """Return each user's own items, most frequent (`by_count`) or newest first, followed by other `ranked_items`.

    `ranked_items` contains the whole catalog, and its order breaks ties.
    """
    rows = events.select_positives().select_users(excluded.users).filter_items(ranked_items)
    rows = rows.filter_rows(~excluded.contains_pairs(rows))
    pair_starts = np.flatnonzero(rows.mark_pair_starts())
    row_counts = np.diff(pair_starts, append=len(rows.item_indices))
    if rows.timestamps is None:
        latest_timestamps = np.zeros(len(pair_starts))
    else:
        latest_timestamps = rows.timestamps[pair_starts + row_counts - 1].astype(np.float64)
    user_indices = rows.user_indices[pair_starts]
    ranks = rows.find_item_indices(ranked_items)[pair_starts]
    count_keys = [-row_counts] if by_count else []
    order = np.lexsort((ranks, -latest_timestamps, *count_keys, user_indices))

    fallback = recommend_fixed_order(ranked_items, excluded, n)
    fallback = fallback.filter_rows(~rows.contains_pairs(fallback))
    user_indices = np.concatenate([user_indices[order], fallback.user_indices])
    ranks = np.concatenate([ranks[order], fallback.item_indices])
    indptr = compute_offsets(np.bincount(user_indices, minlength=len(excluded.users)))
    item_indices = ranks[np.argsort(user_indices, kind="stable")]
    lists = Interactions(excluded.partition, excluded.users, ranked_items, indptr, item_indices)
    return lists.filter_rows(lists.positions < n)

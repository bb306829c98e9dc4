"""The basket page: a score for every item from what goes with a cart, and from what its customer buys.

The weights are fixed. They were chosen by NDCG@10 on held-out halves of baskets, over three public logs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lfm_spark.data.baskets import split_into_baskets
from lfm_spark.data.events import Events
from lfm_spark.data.interactions import Interactions
from lfm_spark.features.decay import count_with_decay
from lfm_spark.ranking.cooccurrence import CooccurrenceIndex, ItemSets, build_cooccurrence_index, sample_large_sets
from lfm_spark.retrieval.top_k import normalize_rows

_MIN_REPEAT_FRACTION = 0.15  # of the baskets' items, from which on the page lists a customer's earlier items
_NEIGHBOR_COUNT = 100  # for each item of a cart
_HEAD_SIZE = 4096  # the popular items that always get a factor score. Scoring every item would double the latency.

# A basket's age is the fraction of the log's baskets that are newer, which suits a log of any length.
_TREND_HALF_LIVES = (0.03, 0.15)
_REPEAT_HALF_LIFE = 0.17

# In logits.
_POPULARITY_WEIGHT = 0.1
_TREND_WEIGHT = 0.8
_CART_FACTOR_WEIGHT = 2.1
_PROFILE_FACTOR_WEIGHT = 0.9
_PROFILE_FACTOR_WEIGHT_WITHOUT_CART = 2.5
_BOUGHT_WEIGHT = 0.4


class _CountTerm(NamedTuple):
    """The logits `weight * ln(1 + gain * value)`."""

    weight: float
    gain: float

    def compute_logits(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self.weight * np.log1p(self.gain * values.astype(np.float32)))


_COOCCURRENCE_TERM = _CountTerm(1.5, 20)
_REPEAT_TERM = _CountTerm(0.8, 9)
_REPEAT_WITH_CART_TERM = _CountTerm(0.8, 200)


@dataclass(frozen=True)
class _NeighborCache:
    """Each item's best neighbors, computed when a cart first has it. Threads that race write the same values."""

    index: CooccurrenceIndex
    item_indices: np.ndarray  # int32 (items, _NEIGHBOR_COUNT)
    scores: np.ndarray  # float32 (items, _NEIGHBOR_COUNT), padded with 0
    is_cached: np.ndarray  # (items,)

    @staticmethod
    def create_empty(index: CooccurrenceIndex) -> _NeighborCache:
        shape = (len(index.norms), _NEIGHBOR_COUNT)
        return _NeighborCache(index, np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape[0], bool))

    def find_neighbors(self, cart: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct neighbors of the items `cart`, and the L2 norm of each one's scores."""
        if len(missing := cart[~self.is_cached[cart]]):
            neighbors = self.index.find_neighbors(missing, _NEIGHBOR_COUNT)
            rows, columns = np.nonzero(np.arange(_NEIGHBOR_COUNT) < np.diff(neighbors.indptr)[:, None])
            self.item_indices[missing[rows], columns] = neighbors.indices
            self.scores[missing[rows], columns] = neighbors.values
            self.is_cached[missing] = True
        scores = self.scores[cart]
        is_filled = scores > 0
        items, inverse = np.unique(self.item_indices[cart][is_filled], return_inverse=True)
        return items, np.sqrt(np.bincount(inverse, scores[is_filled] ** 2))


def _get_basket_timestamps(baskets: Interactions) -> np.ndarray:
    """Return the (baskets,) time of one row of each, or the latest possible time if there are no timestamps."""
    if baskets.timestamps is None:
        return np.full(len(baskets.users), np.iinfo(np.int64).max)
    return np.asarray(baskets.timestamps[baskets.indptr[:-1]])


def _compute_ages(timestamps: np.ndarray, sorted_timestamps: np.ndarray) -> np.ndarray:
    """Return the fraction of `sorted_timestamps` that is later than each of `timestamps`."""
    return np.asarray(1 - np.searchsorted(sorted_timestamps, timestamps, "right") / len(sorted_timestamps))


def _compute_direction(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the float32 (factors,) unit vector of the weighted sum of `vectors`, or zeros if there are none."""
    return np.asarray(normalize_rows(weights.astype(np.float32)[None] @ vectors)[0])


@dataclass(frozen=True)
class BasketPage:
    """Scores one cart at a time. Threads may share it. Create it with `build_basket_page`."""

    neighbors: _NeighborCache
    sorted_timestamps: np.ndarray  # (baskets,)
    best_seller_scores: np.ndarray  # float32 (items,), for a request with no known item
    item_scores: np.ndarray  # float32 (items,), for any other
    unit_vectors: np.ndarray  # float32 (items, factors)
    head_items: np.ndarray
    head_vectors: np.ndarray  # float32 (head_items, factors)
    has_frequent_repeats: bool  # whether customers often have an item in several baskets

    def score_items(self, cart: np.ndarray, history: Events) -> np.ndarray:
        """Return finite float32 (items,) logits for the distinct catalog indices `cart` and one user's `history`.

        Either may be empty. `history` is indexed by the catalog. The caller excludes the cart's items.
        """
        positives = history.select_positives()
        if not (len(cart) or len(positives.item_indices)):
            return self.best_seller_scores.copy()
        bought_items, repeat_counts, counts_with_cart = self._count_repeats(cart, split_into_baskets(positives))
        neighbors, cooccurrences = self.neighbors.find_neighbors(cart)
        bought_vectors = self.unit_vectors.take(bought_items, axis=0)
        profile_weight = _PROFILE_FACTOR_WEIGHT if len(cart) else _PROFILE_FACTOR_WEIGHT_WITHOUT_CART
        query = profile_weight * _compute_direction(bought_vectors, repeat_counts)
        query += _CART_FACTOR_WEIGHT * _compute_direction(self.unit_vectors[cart], np.ones(len(cart)))

        scores = np.zeros(len(self.item_scores), np.float32)
        scores[self.head_items] = self.head_vectors @ query
        scores[neighbors] = self.unit_vectors.take(neighbors, axis=0) @ query
        scores[bought_items] = bought_vectors @ query
        scores[neighbors] += _COOCCURRENCE_TERM.compute_logits(cooccurrences)
        scores[bought_items] += (
            _BOUGHT_WEIGHT
            + _REPEAT_TERM.compute_logits(repeat_counts)
            + _REPEAT_WITH_CART_TERM.compute_logits(counts_with_cart)
        )
        scores += self.item_scores
        return scores

    def _count_repeats(self, cart: np.ndarray, baskets: Interactions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distinct items of one user's `baskets`, and two sums over the baskets that have each.

        In the first, old and large baskets weigh less. The second also weighs by the fraction of `cart` in the basket.
        """
        sizes = baskets.counts
        ages = _compute_ages(_get_basket_timestamps(baskets), self.sorted_timestamps)
        weights = np.exp2(-ages / _REPEAT_HALF_LIFE) / np.sqrt(sizes)
        is_in_cart = np.zeros(len(self.item_scores), bool)
        is_in_cart[cart] = True
        overlaps = baskets.sum_by_user(is_in_cart[baskets.item_indices]) / max(len(cart), 1)
        items, inverse = np.unique(baskets.item_indices, return_inverse=True)
        return (
            items,
            np.bincount(inverse, weights.repeat(sizes)),
            np.bincount(inverse, (weights * overlaps).repeat(sizes)),
        )


def _count_repeat_purchases(positives: Events, baskets: Interactions) -> np.ndarray:
    """Return the counts of distinct (user, item) and of distinct (basket, item), among the rows that count as seen."""
    if positives.is_seen is not None:
        positives = positives.filter_rows(positives.is_seen)
        baskets = split_into_baskets(positives)
    return np.array([positives.mark_pair_starts().sum(), len(baskets.item_indices)])


def build_basket_page(partitions: Sequence[Events], item_factors: np.ndarray) -> BasketPage:
    """Index the positive events `partitions`, which are indexed by the catalog of the (items, factors) matrix."""
    item_count = len(item_factors)
    basket_partitions = list(map(split_into_baskets, partitions))
    pair_count, purchase_count = np.sum(list(map(_count_repeat_purchases, partitions, basket_partitions)), axis=0)
    timestamps = np.concatenate(list(map(_get_basket_timestamps, basket_partitions)))
    sets = ItemSets.concatenate([ItemSets.from_pairs(sample_large_sets(baskets)) for baskets in basket_partitions])

    weights = np.repeat(sets.sizes**-0.5, sets.sizes)  # two items of a small basket are more likely to be related
    weights /= weights.mean()
    popularity = np.bincount(sets.item_indices, weights, item_count)
    index = build_cooccurrence_index(sets, popularity, np.ones(item_count, bool), weights)

    sorted_timestamps = np.sort(timestamps)
    ages = _compute_ages(timestamps, sorted_timestamps).repeat(sets.sizes)
    recent_counts, counts = count_with_decay(sets.item_indices, ages, _TREND_HALF_LIVES, item_count)
    trend = (1 + recent_counts) / (1 + counts * recent_counts.sum() / counts.sum())
    head_items = np.sort(np.argsort(-counts, kind="stable")[:_HEAD_SIZE])
    unit_vectors = normalize_rows(item_factors)
    return BasketPage(
        neighbors=_NeighborCache.create_empty(index),
        sorted_timestamps=sorted_timestamps,
        best_seller_scores=np.log1p(recent_counts).astype(np.float32),
        item_scores=(_POPULARITY_WEIGHT * np.log1p(counts) + _TREND_WEIGHT * np.log(trend)).astype(np.float32),
        unit_vectors=unit_vectors,
        head_items=head_items,
        head_vectors=unit_vectors[head_items],
        has_frequent_repeats=bool(purchase_count - pair_count > _MIN_REPEAT_FRACTION * purchase_count),
    )

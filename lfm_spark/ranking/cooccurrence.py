"""The co-occurrence of items in item sets, which are users' histories or baskets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lfm_spark.data.ids import compute_offsets
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.data.splits import hash_pairs_to_uniform
from lfm_spark.retrieval.top_k import ScoreBlock, select_top_k

if TYPE_CHECKING:
    from scipy import sparse

_MAX_SET_SIZE = 500  # a larger set is sampled, since its cost is quadratic
_MAX_BLOCK_SIZE = 1 << 22  # scores
_SHRINKAGE = 5.0  # added to the cosine's denominator, so that one co-occurrence of two rare items does not rank first


class ItemSets(NamedTuple):
    """Sets of catalog indices, without the ids of their users."""

    sizes: np.ndarray  # (sets,)
    item_indices: np.ndarray  # (pairs,)

    @staticmethod
    def from_pairs(pairs: Interactions) -> ItemSets:
        return ItemSets(pairs.counts, pairs.item_indices)

    @staticmethod
    def concatenate(parts: Sequence[ItemSets]) -> ItemSets:
        return ItemSets(*map(np.concatenate, zip(*parts, strict=True)))


def sample_large_sets(pairs: Interactions) -> Interactions:
    """Reduce each set of over `_MAX_SET_SIZE` items to about that many. The sample depends on the ids alone."""
    sizes = pairs.counts
    if sizes.max(initial=0) <= _MAX_SET_SIZE:
        return pairs
    return pairs.filter_rows(hash_pairs_to_uniform(pairs, np.uint64(0)) * sizes[pairs.user_indices] < _MAX_SET_SIZE)


@dataclass(frozen=True)
class CooccurrenceIndex:
    """Scores two items by the shrunk cosine of the sets that have them. Create it with `build_cooccurrence_index`."""

    sets_by_item: sparse.csr_array  # float32 (items, sets) weights
    candidates_by_set: sparse.csr_array  # float32 (sets, items) ones, for the items that may be neighbors
    norms: np.ndarray  # float32 (items,)

    def find_neighbors(self, query_items: np.ndarray, n: int) -> CsrMatrix:
        """Return the (query_items, items) scores of up to `n` other items that share a set with each, best first."""
        diagonal = (np.arange(len(query_items) + 1), query_items)
        return select_top_k(self._iterate_scores(query_items), len(query_items), n, excluded=diagonal)

    def _iterate_scores(self, query_items: np.ndarray) -> Iterator[ScoreBlock]:
        """Yield each row's nonzero scores with their own item indices, padded to the longest row of the block."""
        step = max(_MAX_BLOCK_SIZE // len(self.norms), 1)
        for first in range(0, len(query_items), step):
            block_items = query_items[first : first + step]
            counts = self.sets_by_item[block_items] @ self.candidates_by_set
            lengths = np.diff(counts.indptr)
            norm_products = np.repeat(self.norms[block_items], lengths) * self.norms.take(counts.indices)
            is_filled = np.arange(lengths.max()) < lengths[:, None]
            scores = np.full(is_filled.shape, -np.inf, np.float32)
            scores[is_filled] = counts.data / (norm_products + np.float32(_SHRINKAGE))
            item_indices = np.zeros(is_filled.shape, np.int32)
            item_indices[is_filled] = counts.indices
            yield first, item_indices, scores


def build_cooccurrence_index(
    sets: ItemSets, popularity: np.ndarray, is_candidate: np.ndarray, weights: np.ndarray | None = None
) -> CooccurrenceIndex:
    """Index `sets`, which must include every set that has a query item.

    `weights` has one value for each pair, and is 1 by default. `popularity` is its (items,) sum over all sets.
    """
    from scipy import sparse

    index_type = np.int32 if len(sets.item_indices) < 2**31 else np.int64
    structure = (sets.item_indices.astype(index_type), compute_offsets(sets.sizes).astype(index_type))
    shape = (len(sets.sizes), len(popularity))
    weights = np.ones(len(sets.item_indices), np.float32) if weights is None else weights.astype(np.float32)
    sets_by_item = sparse.csr_array((weights, *structure), shape).T.tocsr()
    candidates_by_set = sparse.csr_array((is_candidate[sets.item_indices].astype(np.float32), *structure), shape)
    candidates_by_set.eliminate_zeros()
    return CooccurrenceIndex(sets_by_item, candidates_by_set, np.sqrt(popularity).astype(np.float32))

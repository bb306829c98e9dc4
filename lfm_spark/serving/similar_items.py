"""One item's row of `lfm similar`, from a model in memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.ranking.cooccurrence import CooccurrenceIndex, ItemSets, build_cooccurrence_index
from lfm_spark.ranking.similar_items import (
    CosineIndex,
    build_cosine_index,
    create_no_history_error,
    extract_item_sets,
    mark_items_with_proxy,
    require_baskets,
)
from lfm_spark.retrieval.user_encoder import UserEncoder
from lfm_spark.serving.user_lookup import PairsByUser


@dataclass(frozen=True)
class SimilarItemIndex:
    """Threads may share it. Create it with `build_similar_item_index`."""

    index: CosineIndex | CooccurrenceIndex
    has_factors: np.ndarray  # (items,); false for an item that only `recommend.new_item_slots` adds
    has_proxy: np.ndarray  # (items,) mask of those that get the neighbors of their nearest item in `proxy_index`
    proxy_index: CosineIndex | None = None

    def find_neighbors(self, item_index: int, n: int) -> CsrMatrix:
        """Return a matrix of one row, with the catalog indices and the scores of up to `n` items, best first."""
        query_items = np.array([item_index])
        if not self.has_factors[item_index]:
            return CsrMatrix(np.zeros(2, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))
        if self.proxy_index is not None and self.has_proxy[item_index]:
            query_items = self.proxy_index.find_neighbors(query_items, 1).indices
        return self.index.find_neighbors(query_items, n)


def build_similar_item_index(
    by: str, encoder: UserEncoder, table_items: Embeddings, is_candidate: np.ndarray, stored: PairsByUser[Events] | None
) -> SimilarItemIndex:
    """Index the catalog of `encoder`, by which the mask `is_candidate` and the model's history `stored` are indexed.

    `table_items` are those of `lfm similar`, which reads no refresh. Any other item can be a query, but not a result.
    """
    catalog = encoder.items.ids
    table_rows = find_indices(catalog, table_items.ids)
    is_in_table = table_rows >= 0
    is_candidate = is_candidate & is_in_table
    matrix = np.where(is_in_table[:, None], table_items.matrix[table_rows], encoder.items.matrix)
    has_factors = is_in_table | matrix.any(axis=1)
    if by == "factors":
        return SimilarItemIndex(build_cosine_index(matrix, is_candidate), has_factors, np.zeros(len(catalog), bool))
    if not stored:
        raise create_no_history_error(by)
    parts = [extract_item_sets(events, by, encoder.window_start, catalog) for events in stored.partitions]
    sets = ItemSets.concatenate(list(map(ItemSets.from_pairs, parts)))
    require_baskets(by, int(sets.sizes.max(initial=0)))
    popularity = np.bincount(sets.item_indices, minlength=len(catalog))
    has_proxy = mark_items_with_proxy(table_items.counts[table_rows] * is_in_table, popularity)
    proxy_index = build_cosine_index(matrix, popularity > 0) if has_proxy.any() else None
    return SimilarItemIndex(
        build_cooccurrence_index(sets, popularity, is_candidate), has_factors, has_proxy, proxy_index
    )

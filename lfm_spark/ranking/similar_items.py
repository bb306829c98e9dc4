"""Each item's nearest items: by the cosine of their factors, or by co-occurrence in users' histories or in baskets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.baskets import BASKET_REMEDY, split_into_baskets
from lfm_spark.data.events import Events
from lfm_spark.data.ids import compute_offsets
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import Broadcast, Engine, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.ranking.cooccurrence import ItemSets, build_cooccurrence_index, sample_large_sets
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.retrieval.item_attributes import ItemTable
from lfm_spark.retrieval.lists import RANK_FIELD, SCORE_FIELD, RankedLists
from lfm_spark.retrieval.top_k import ScoreBlock, normalize_rows, score_by_inner_product, select_top_k
from lfm_spark.rules.application import create_rule_context, load_item_table, select_candidates
from lfm_spark.rules.base import ItemFilter, RuleContext
from lfm_spark.rules.list_rules import ListRules

_ITEMS_PER_COSINE_TASK = 4096
_ITEMS_PER_COOCCURRENCE_TASK = 16_384


class _Neighbors(NamedTuple):
    """One task's result."""

    query_items: np.ndarray  # catalog indices
    top_items: CsrMatrix  # (query_items, items) scores, best first


@dataclass(frozen=True)
class CosineIndex:
    """Scores two items by the cosine of their factors. Create it with `build_cosine_index`.

    Cold-start items with equal attributes have equal vectors. Each distinct vector is scored once, since BLAS would
    round its copies differently, and so break their ties differently for one query than for many.
    """

    unit_vectors: np.ndarray  # float32 (items, factors)
    candidates: np.ndarray  # int32 indices of the items that may be neighbors, with equal vectors adjacent
    offsets: np.ndarray  # (distinct vectors + 1,) into `candidates`

    @cached_property
    def _distinct_vectors(self) -> np.ndarray:
        return np.asarray(self.unit_vectors[self.candidates[self.offsets[:-1]]])

    def find_neighbors(self, query_items: np.ndarray, n: int) -> CsrMatrix:
        """Return the (query_items, items) scores of up to `n` other items for each, best first."""
        diagonal = (np.arange(len(query_items) + 1), query_items)
        return select_top_k(self._iterate_scores(query_items), len(query_items), n, excluded=diagonal)

    def _iterate_scores(self, query_items: np.ndarray) -> Iterator[ScoreBlock]:
        vectors = self._distinct_vectors
        blocks = score_by_inner_product(self.unit_vectors[query_items], vectors, np.arange(len(vectors)))
        for first, columns, scores in blocks:
            offsets = self.offsets[columns[0] : columns[-1] + 2]
            items = self.candidates[offsets[0] : offsets[-1]]
            yield first, items, scores if len(items) == len(columns) else scores.repeat(np.diff(offsets), axis=1)


def build_cosine_index(matrix: np.ndarray, is_candidate: np.ndarray) -> CosineIndex:
    unit_vectors = normalize_rows(matrix)
    vector_bytes = unit_vectors[is_candidate].view(f"V{unit_vectors[0].nbytes}").ravel()
    _, vector_indices, counts = np.unique(vector_bytes, return_inverse=True, return_counts=True)
    candidates = np.flatnonzero(is_candidate)[np.argsort(vector_indices, kind="stable")]
    return CosineIndex(unit_vectors, candidates.astype(np.int32), compute_offsets(counts))


def add_cold_start_items(items: Embeddings, item_table: ItemTable | None, attributes: Sequence[str]) -> Embeddings:
    """Return `items` with those of `item_table` that `attributes` can embed. Their `counts` are 0."""
    if not (item_table and attributes):
        return items
    return Embeddings.concatenate([items, item_table.embed_cold_start_items(attributes, items)])


def mark_candidates(rules: ListRules, context: RuleContext) -> np.ndarray:
    """Return the boolean (items,) mask of those that pass the item filters."""
    is_candidate = np.zeros(len(context.catalog), bool)
    is_candidate[select_candidates(rules.select_rules(ItemFilter), context).item_indices[0]] = True
    return is_candidate


def extract_item_sets(events: Events, by: str, window_start: int | None, catalog: pa.Array) -> Interactions:
    """Return the sets that `similar.by` counts in, indexed by `catalog`: one for each basket, or for each user."""
    positives = events.select_positives(window_start)
    sets = split_into_baskets(positives) if by == "basket" else positives.merge_duplicates()
    return sample_large_sets(sets).reindex_items(catalog)


def create_no_history_error(by: str) -> InputError:
    return InputError(
        f"similar.by={by} needs a history, which this model does not store. Train it again, or give --input."
    )


def require_baskets(by: str, max_set_size: int) -> None:
    """Raise InputError if `by` is "basket" and no basket has two items."""
    if by == "basket" and max_set_size < 2:
        raise InputError(f"similar.by=basket found no basket with two items in the history. {BASKET_REMEDY}")


def mark_items_with_proxy(trained_counts: np.ndarray, popularity: np.ndarray) -> np.ndarray:
    """Return the (items,) mask of the untrained items that are in no set, and so have no co-occurrences.

    Each gets the neighbors of its proxy: the nearest item by factors among those whose `popularity` is positive.
    """
    return np.asarray((trained_counts == 0) & (popularity == 0) & popularity.any())


def _find_neighbors_by_factors(
    engine: Engine, index: CosineIndex, query_items: np.ndarray, n: int
) -> PartitionedCollection[_Neighbors]:
    broadcast = engine.broadcast(index)
    item_slices = np.array_split(query_items, -(-len(query_items) // _ITEMS_PER_COSINE_TASK))
    return engine.parallelize(item_slices).map(
        lambda items: _Neighbors(items, broadcast.value.find_neighbors(items, n))
    )


def _find_proxy_items(engine: Engine, items: Embeddings, popularity: np.ndarray) -> np.ndarray:
    """Return the (items,) index of each item's proxy, or its own if it has none."""
    proxy_items = np.arange(len(items.ids))
    if len(cold_start_items := np.flatnonzero(mark_items_with_proxy(items.counts, popularity))):
        index = build_cosine_index(items.matrix, popularity > 0)
        for query_items, nearest in _find_neighbors_by_factors(engine, index, cold_start_items, 1).collect():
            proxy_items[query_items] = nearest.indices
    return proxy_items


def _find_neighbors_by_cooccurrence(
    history: History, by: str, items: Embeddings, catalog: Broadcast[pa.Array], is_candidate: np.ndarray, n: int
) -> PartitionedCollection[_Neighbors]:
    """Send task k the sets that have one of the items `k::task_count`. The caller releases the result."""
    engine = history.engine
    item_count = len(items.ids)
    resources = engine.get_resources()
    core_count = resources.executor_count * resources.executor_cores
    task_count = min(max(core_count, item_count // _ITEMS_PER_COOCCURRENCE_TASK), item_count)
    task_count = max(task_count, history.partition_count // 4)
    window_start = history.window_start

    def send_sets(sets: Interactions) -> Iterator[tuple[int, ItemSets]]:
        tasks = sets.item_indices % task_count
        for task in range(task_count):
            yield task, ItemSets.from_pairs(sets.take_users(np.flatnonzero(sets.sum_by_user(tasks == task))))

    def find_neighbors(task: int, parts: list[ItemSets]) -> _Neighbors:
        popularity, is_candidate, proxy_items = broadcast.value
        index = build_cooccurrence_index(ItemSets.concatenate(parts), popularity, is_candidate)
        query_items = np.flatnonzero(proxy_items % task_count == task)
        return _Neighbors(query_items, index.find_neighbors(proxy_items[query_items], n))

    partitions = history.events.map(lambda events: extract_item_sets(events, by, window_start, catalog.value))
    with partitions.cache("item sets") as item_sets:
        require_baskets(by, item_sets.map(lambda sets: int(sets.counts.max(initial=0))).reduce(max))
        popularity = item_sets.map(lambda sets: np.bincount(sets.item_indices, minlength=item_count)).sum()
        broadcast = engine.broadcast((popularity, is_candidate, _find_proxy_items(engine, items, popularity)))
        return item_sets.shuffle(send_sets, find_neighbors, task_count, one_task_each=True)


def find_similar_items(
    model: TrainedModel, rules: ListRules, by: str, history: History | None
) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
    """Return `rules.n` similar items for every item, among those that pass the item filters. The caller releases them.

    Co-occurrence is counted in `history`, or else in the model's own.
    """
    factors = model.factors
    engine = factors.engine
    item = factors.ids.item
    rules = rules.select_rules(ItemFilter)
    item_table, item_table_column = load_item_table(item, rules)
    items = add_cold_start_items(factors.items, item_table, rules.attributes)
    if len(items.ids) > len(factors.items.ids):
        item = item_table_column
    ids = factors.ids._replace(item=item)
    context = create_rule_context(replace(factors, items=items), ids, rules, None, item_table, model.newest_timestamp)
    is_candidate = mark_candidates(rules, context)
    n = min(rules.n, int(is_candidate.sum()))
    catalog = engine.broadcast(items.ids)
    schema = pa.schema([item.field, replace(item, name=f"similar_{item.name}").field, RANK_FIELD, SCORE_FIELD])

    def build_table(neighbors: _Neighbors) -> pa.Table:
        item_ids = item.decode_keys(catalog.value)
        lists = RankedLists(0, item_ids.take(neighbors.query_items), item_ids, *neighbors.top_items)
        return pa.Table.from_arrays([*lists.get_id_columns(), lists.ranks, lists.values], schema=schema)

    if by == "factors":
        index = build_cosine_index(items.matrix, is_candidate)
        neighbors = _find_neighbors_by_factors(engine, index, np.arange(len(items.ids)), n)
        return neighbors.map(build_table).cache("similar items"), schema
    if not (history := history or model.history):
        raise create_no_history_error(by)
    with _find_neighbors_by_cooccurrence(history, by, items, catalog, is_candidate, n) as neighbors:
        return neighbors.map(build_table).cache("similar items"), schema

"""From user embeddings to lists. Rules apply before top-n selection, so a list is short only if candidates run out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import USER_BATCH_SIZE, Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.base import UserBatch
from lfm_spark.models.search_plan import SearchPlan
from lfm_spark.ranking.list_merging import interleave_groups, merge_reserved_rows
from lfm_spark.retrieval.candidates import (
    choose_batch_size,
    convert_candidates_to_pairs,
    count_candidates,
    merge_candidates,
    select_trending_items,
    sort_by_trend,
)
from lfm_spark.retrieval.filters import CandidateFilters, ItemSelector, merge_pairs
from lfm_spark.retrieval.item_clusters import ItemClusters
from lfm_spark.retrieval.lists import ATTRIBUTES, CONTROL, MODEL, POPULAR, REPEAT, RankedLists
from lfm_spark.retrieval.scorer import QueryBatch, Scorer, UserEmbeddings
from lfm_spark.rules.base import CandidateGroups

if TYPE_CHECKING:
    from lfm_spark.kernels.top_k import TopKHeap

_CLUSTER_BATCH_MULTIPLIER = 4  # without a block of scores to keep in the CPU cache, larger batches cost fewer calls


class _GroupCandidates(NamedTuple):
    """One candidate group, prepared for scoring."""

    item_indices: np.ndarray  # int32 (candidates,)
    vectors: np.ndarray  # contiguous float32 (candidates, factors + 2)
    max_list_length: int


@dataclass(frozen=True)
class Ranker:
    """Selects the top `n` items for each user and candidate group."""

    scorer: Scorer
    candidate_groups: CandidateGroups
    n: int
    exclude_seen: bool = True
    is_cold_start: np.ndarray | None = None  # (items,) mask of those that were embedded by their attributes
    item_selectors: Sequence[ItemSelector] = ()
    search_plan: SearchPlan | None = None  # None is exact
    clusters: ItemClusters | None = None  # of the only candidate group, for the plan

    @cached_property
    def _exact_ranker(self) -> Ranker:
        return replace(self, search_plan=None, clusters=None)

    @cached_property
    def _group_candidates(self) -> list[_GroupCandidates]:
        vectors = self.scorer.vectors
        candidates = []
        for group, item_indices in enumerate(self.candidate_groups.item_indices):
            group_vectors = vectors if len(item_indices) == len(vectors) else vectors[item_indices]
            max_list_length = self.candidate_groups.get_max_list_length(group)
            candidates.append(_GroupCandidates(item_indices, group_vectors, max_list_length))
        return candidates

    @cached_property
    def _trending_items(self) -> list[np.ndarray]:
        """Each group's most trending items, as int32 catalog indices, best first."""
        assert self.scorer.blend
        return [sort_by_trend(self.scorer.blend.statistics, group.item_indices) for group in self._group_candidates]

    @cached_property
    def _reserved_ranker(self) -> Ranker:
        """The ranker of the items that have reserved rows."""
        groups = self.candidate_groups
        assert groups.reserved
        is_eligible, _, adjustments = groups.reserved
        scorer = self.scorer if adjustments is None else self.scorer.add_item_logits(adjustments, adjustments)
        item_indices = [indices[is_eligible[indices]] for indices in groups.item_indices]
        groups = replace(groups, item_indices=item_indices, reserved=None)
        return replace(self._exact_ranker, scorer=scorer, candidate_groups=groups)

    def build_filters(
        self,
        events: Events,
        excluded_pairs: Sequence[Interactions] = (),
        selector_rows: Sequence[Interactions | None] = (),
        stored_events: Events | None = None,
        exclude_seen: bool | None = None,
    ) -> CandidateFilters:
        """Return the filters of the users of `events`, which are indexed by the catalog.

        `selector_rows` has the table of each of `item_selectors`. `stored_events` is the model's own history, if
        `events` is another. `exclude_seen` overrides the ranker's.
        """
        catalog = self.scorer.items.ids
        pair_sets = [pairs.select_users(events.users).reindex_items(catalog) for pairs in excluded_pairs]
        for history in (events, stored_events):
            if history is not None and (self.exclude_seen if exclude_seen is None else exclude_seen):
                rows = history.select_users(events.users).reindex_items(catalog)
                pair_sets.append(rows if rows.is_seen is None else rows.filter_rows(rows.is_seen))
        allowed = [
            select_items(events, rows and rows.select_users(events.users))
            for select_items, rows in zip(self.item_selectors, selector_rows, strict=True)
        ]
        return CandidateFilters(merge_pairs(events, catalog, pair_sets), allowed)

    def rank_items(
        self, users: UserEmbeddings, filters: CandidateFilters, n: int | None = None, scores: np.ndarray | None = None
    ) -> RankedLists:
        """Return the lists of `users`, indexed by the catalog. `n` overrides `self.n`.

        Float32 (users, items) `scores` are used instead of the model's. Every rule still applies to them.
        """
        from lfm_spark.kernels.jit import limit_blas_threads

        n = n or self.n
        if self.search_plan and (n > self.search_plan.n or filters.allowed):
            return self._exact_ranker.rank_items(users, filters, n, scores)
        group_count = len(self._group_candidates)
        batch_size = choose_batch_size(n, group_count) if self.scorer.reranker_columns else USER_BATCH_SIZE
        if self.clusters:
            batch_size *= _CLUSTER_BATCH_MULTIPLIER
        batches = zip(users.iterate_batches(batch_size), filters.iterate_batches(batch_size), strict=True)
        with limit_blas_threads():
            batch_lists = [
                self._rank_batch(embeddings, batch_filters, n, None if scores is None else scores[user_range])
                for (user_range, embeddings), batch_filters in batches
            ]
        if not batch_lists:  # there is no user
            batch_lists = [[CsrMatrix(*filters.create_heap(1).get_sorted())] * group_count]
        group_lists = [CsrMatrix.stack_rows([lists[group] for lists in batch_lists]) for group in range(group_count)]
        if self.candidate_groups.column is None:
            top_items = group_lists[0]
            group_indices = None
        else:
            top_items, group_indices = interleave_groups(group_lists)
        events = users.positives
        lists = RankedLists(events.partition, events.users, events.items, *top_items, candidate_groups=group_indices)
        lists = replace(lists, sources=self._compute_sources(lists, users, has_given_scores=scores is not None))
        if scores is not None:
            return lists
        return replace(lists, values=top_items.values + np.repeat(self.scorer.compute_offsets(users), lists.counts))

    def _rank_batch(
        self, users: UserEmbeddings, filters: CandidateFilters, n: int, scores: np.ndarray | None
    ) -> list[CsrMatrix]:
        """Return what `_select_best_items` does, with the reserved rows filled."""
        group_lists = self._select_best_items(users, filters, n, scores)
        if not (reserved := self.candidate_groups.reserved):
            return group_lists
        reserved_lists = self._reserved_ranker._rank_batch(users, filters, min(reserved.row_count, n), scores)
        return [
            merge_reserved_rows(self._create_list_heap(group, filters, n), *lists)
            for group, *lists in zip(self._group_candidates, reserved_lists, group_lists, strict=True)
        ]

    def _select_best_items(
        self, users: UserEmbeddings, filters: CandidateFilters, n: int, scores: np.ndarray | None
    ) -> list[CsrMatrix]:
        """Return, for each candidate group, a row of the best items and their scores without offsets for each user."""
        heaps = [self._create_list_heap(group, filters, n) for group in self._group_candidates]
        if scores is not None:
            adjusted = scores if self.scorer.adjustments is None else scores + self.scorer.adjustments
            for heap, group in zip(heaps, self._group_candidates, strict=True):
                heap.push(0, adjusted.take(group.item_indices, axis=1), group.item_indices)
        elif self.scorer.reranker_columns:
            self._push_reranked_candidates(heaps, users, filters, n)
        else:
            query_batch = self.scorer.create_query_batch(users)
            for heap, group in zip(heaps, self._group_candidates, strict=True):
                self._push_first_stage([heap], query_batch, group)
        return [CsrMatrix(*heap.get_sorted()) for heap in heaps]

    def _push_first_stage(
        self,
        heaps: Sequence[TopKHeap],
        batch: QueryBatch,
        group: _GroupCandidates,
        cutoff: tuple[TopKHeap, float] | None = None,
    ) -> None:
        """Push items with their first-stage scores: all of `group`, or those that the search plan scans.

        `cutoff` is that of `ItemClusters.push_best_items`, for the first heap.
        """
        if self.clusters and self.search_plan and self.search_plan.margin:
            for heap in heaps:
                self.clusters.push_best_items(heap, batch, self.search_plan.margin, cutoff)
                cutoff = None
            return
        for item_indices, scores in batch.iterate_scores(group.item_indices, group.vectors):
            for heap in heaps:
                heap.push(0, scores, item_indices)

    def retrieve_candidates(
        self, users: UserEmbeddings, batch: UserBatch, filters: CandidateFilters, n: int
    ) -> list[np.ndarray]:
        """Return each group's int32 (users, candidates) items for the second stage, padded with `NO_ITEM`.

        They are the first stage's best items and the most trending ones. With a cap, the first stage's capped list is
        added, so that the list is as long as it would be without a second stage.
        """
        top_count, trending_count = count_candidates(n, len(self._group_candidates))
        plan = self.search_plan or SearchPlan(n=n, bias_scale=0)
        query_batch = self.scorer.create_query_batch(users, batch)
        candidates = []
        for group, trending_items in zip(self._group_candidates, self._trending_items, strict=True):
            top_heap = filters.create_heap(min(top_count, len(group.item_indices)))
            capped_heaps = [self._create_list_heap(group, filters, n)] if self.candidate_groups.cap else []
            cutoff = (filters.create_heap(plan.n), plan.score_gap) if plan.score_gap else None
            self._push_first_stage([top_heap, *capped_heaps], query_batch, group, cutoff)
            top_items = (
                top_heap.get_items_within_gap(plan.n, plan.score_gap) if plan.score_gap else top_heap.get_items()
            )
            trending = select_trending_items(trending_items, filters, plan.trending_count or trending_count)
            candidates.append(merge_candidates([trending, top_items, *(heap.get_items() for heap in capped_heaps)]))
        return candidates

    def _create_list_heap(self, group: _GroupCandidates, filters: CandidateFilters, n: int) -> TopKHeap:
        groups = self.candidate_groups
        return filters.create_heap(min(n, group.max_list_length), groups.cap_group_ids, groups.cap)

    def _push_reranked_candidates(
        self, heaps: Sequence[TopKHeap], users: UserEmbeddings, filters: CandidateFilters, n: int
    ) -> None:
        """Push each group's candidates onto its heap, with the second stage's scores for users with an embedding."""
        from lfm_spark.kernels.top_k import NO_ITEM

        batch = self.scorer.create_user_batch(users)
        assert batch
        group_candidates = self.retrieve_candidates(users, batch, filters, n)
        candidates = np.hstack(group_candidates)
        pairs = convert_candidates_to_pairs(candidates, filters.excluded)
        pair_scores = self.scorer.rerank_pairs(batch, pairs)
        if not users.has_embedding.all():
            is_fallback = np.repeat(~users.has_embedding, pairs.counts)
            pair_scores[is_fallback] = self.scorer.vectors[pairs.item_indices[is_fallback], -1]
        scores = np.full(candidates.shape, -np.inf, np.float32)
        scores[candidates != NO_ITEM] = pair_scores
        start = 0
        for heap, items in zip(heaps, group_candidates, strict=True):
            heap.push(0, np.ascontiguousarray(scores[:, start : start + items.shape[1]]), items)
            start += items.shape[1]

    def _compute_sources(self, lists: RankedLists, users: UserEmbeddings, has_given_scores: bool) -> np.ndarray:
        """Return each row's index into `SOURCES`."""
        sources = np.repeat(users.sources, lists.counts)
        if has_given_scores:
            sources[sources == POPULAR] = MODEL
        if self.is_cold_start is not None:
            sources[self.is_cold_start[lists.item_indices] & (sources != POPULAR) & (sources != CONTROL)] = ATTRIBUTES
        if has_given_scores or not self.exclude_seen or users.positives.is_seen is not None:
            sources[users.positives.contains_pairs(lists)] = REPEAT
        return sources

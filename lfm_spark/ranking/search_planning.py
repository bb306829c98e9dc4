"""Choosing the cheapest approximation of top-n selection that keeps nearly all exact rows of a sample of the users."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lfm_spark.engines.threads import map_in_threads
from lfm_spark.models.search_plan import SearchPlan
from lfm_spark.ranking.ranker import Ranker
from lfm_spark.retrieval.candidates import count_candidates
from lfm_spark.retrieval.filters import CandidateFilters
from lfm_spark.retrieval.item_clusters import ClusterCache, ItemClusters, build_item_clusters
from lfm_spark.retrieval.scorer import UserEmbeddings

MIN_ITEM_COUNT = 8192  # a smaller catalog is scored in full at about the same cost
FITTING_MISS_RATE = 0.05  # of the candidates that the blend is fitted on, which are ten times as many as a list has
_SAMPLE_ROW_COUNT = 5120
_MIN_SAMPLE_USERS = 128
_MIN_USERS_TO_TUNE_SECOND_STAGE = 16_000  # with fewer, the trials would cost more than they save
_MAX_SCANNED_FRACTION = 0.2  # of the catalog; beyond it, one matrix product with all items is as fast
# Each field's values, cheapest first, and its cumulative share of the allowed misses.
_SEARCH_SPACE = {
    "margin": ((0.1, 0.2, 0.3, 0.4, 0.5), 0.4),
    "score_gap": ((2.5, 3.5, 4.5), 0.9),
    "trending_count": ((2, 10), 1.0),
}


class UserSample(NamedTuple):
    """The sampled users of one partition."""

    users: UserEmbeddings
    filters: CandidateFilters


def is_approximable(ranker: Ranker) -> bool:
    """Return whether all users share one large set of candidates."""
    groups = ranker.candidate_groups.item_indices
    return len(groups) == 1 and len(groups[0]) >= MIN_ITEM_COUNT and not ranker.item_selectors


def choose_sample_size(n: int) -> int:
    """Return how many users to measure lists of length `n` on."""
    return max(_SAMPLE_ROW_COUNT // n, _MIN_SAMPLE_USERS)


def _build_clusters(ranker: Ranker, plan: SearchPlan, cache: ClusterCache | None) -> ItemClusters:
    scorer = ranker.scorer
    candidates = ranker.candidate_groups.item_indices[0]
    if cache and len(candidates) == len(scorer.vectors):
        return cache.get_clusters(scorer.items.ids, scorer.vectors, plan.bias_scale)
    return build_item_clusters(scorer.vectors, candidates, plan.bias_scale)


def apply_search_plan(ranker: Ranker, plan: SearchPlan | None, cache: ClusterCache | None = None) -> Ranker:
    """Return `ranker` with `plan`, if it applies."""
    if not (plan and is_approximable(ranker)):
        return ranker
    return replace(ranker, search_plan=plan, clusters=_build_clusters(ranker, plan, cache) if plan.margin else None)


def _compute_row_keys(ranker: Ranker, samples: Sequence[UserSample]) -> list[np.ndarray]:
    """Return an int64 key of each listed user and item, for each sample."""
    sample_lists = map_in_threads(lambda sample: ranker.rank_items(*sample), samples)
    return [lists.user_indices.astype(np.int64) << 32 | lists.item_indices for lists in sample_lists]


def _measure_scanned_fraction(ranker: Ranker, clusters: ItemClusters, margin: float, sample: UserSample) -> float:
    """Return the mean fraction of the candidates that the users of `sample` are scored against."""
    heap = sample.filters.create_heap(count_candidates(ranker.n, 1)[0] if ranker.scorer.reranker_columns else ranker.n)
    scanned_count = clusters.push_best_items(heap, ranker.scorer.create_query_batch(sample.users), margin)
    return scanned_count / len(sample.users.matrix) / len(clusters.factors)


def plan_search(
    ranker: Ranker, samples: Sequence[UserSample], max_miss_rate: float, user_count: int, cache: ClusterCache | None
) -> Ranker:
    """Return the exact `ranker` with the cheapest plan that misses at most `max_miss_rate` of the samples' rows."""
    samples = [sample for sample in samples if sample.users.has_embedding.any()]
    if not samples:
        return ranker
    queries = np.vstack([ranker.scorer.compute_queries(users)[users.has_embedding, :-2] for users, _ in samples])
    query_norm = float(np.sqrt(np.mean(np.sum(queries.astype(np.float64) ** 2, axis=1))))
    plan = SearchPlan(n=ranker.n, bias_scale=float(f"{2 / max(query_norm, 1e-3):.1g}"))
    clusters = _build_clusters(ranker, plan, cache)
    exact_keys = _compute_row_keys(replace(ranker), samples)  # a copy, so that its cached arrays are not broadcast
    row_count = max(sum(map(len, exact_keys)), 1)
    tunes_second_stage = ranker.scorer.reranker_columns and user_count >= _MIN_USERS_TO_TUNE_SECOND_STAGE
    for name, (values, share) in _SEARCH_SPACE.items():
        for value in values if name == "margin" or tunes_second_stage else ():
            if (
                name == "margin"
                and _measure_scanned_fraction(ranker, clusters, value, samples[0]) > _MAX_SCANNED_FRACTION
            ):
                break
            trial = plan.model_copy(update={name: value})
            keys = _compute_row_keys(replace(ranker, search_plan=trial, clusters=clusters), samples)
            recall = sum(int(np.isin(*pair).sum()) for pair in zip(exact_keys, keys, strict=True)) / row_count
            if 1 - recall <= max_miss_rate * (share if tunes_second_stage else 1):
                plan = trial.model_copy(update={"recall": round(recall, 4)})
                break
    if not (plan.margin or plan.score_gap or plan.trending_count):
        return ranker
    return replace(ranker, search_plan=plan, clusters=clusters if plan.margin else None)

"""Collecting the second stage's examples on an engine, by the same steps that produce lists."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.features.base import UserBatch
from lfm_spark.features.blend import Blend
from lfm_spark.features.columns import FeatureColumns, build_feature_columns
from lfm_spark.features.reranker import SecondStage
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.ranking.advancing import advance_model
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.network_training import fit_second_stage
from lfm_spark.ranking.pipeline import build_pipeline
from lfm_spark.ranking.ranker import Ranker
from lfm_spark.ranking.search_planning import apply_search_plan
from lfm_spark.ranking.weight_fitting import RankingExamples, build_examples
from lfm_spark.retrieval.candidates import TOP_COUNT, convert_candidates_to_pairs, count_candidates
from lfm_spark.retrieval.scorer import UserEmbeddings
from lfm_spark.rules.list_rules import ListRules

log = logging.getLogger("lfm")

_MIN_USERS_WITH_HITS = 30


class FittingPeriod(NamedTuple):
    """What was known at the start of a period, and what followed."""

    past: History  # with all rows of the users who have one that the model was not trained on
    targets: PartitionedCollection[Interactions]  # the pairs of the period, repeats included


def _build_batch_examples(
    ranker: Ranker, columns: FeatureColumns, users: UserEmbeddings, events: Events, targets: Interactions
) -> list[tuple[RankingExamples, int]]:
    """Return the examples of each batch of `users`, with its number of users who have a target that may be listed."""
    from lfm_spark.kernels.jit import limit_blas_threads

    scorer = ranker.scorer
    assert scorer.blend
    filters = ranker.build_filters(events)
    target_counts = targets.counts
    targets = targets.reindex_items(events.items)
    is_excluded = filters.excluded.contains_pairs(targets)
    has_target = target_counts > targets.sum_by_user(is_excluded)
    targets = targets.filter_rows(~is_excluded)
    width = sum(count_candidates(ranker.n, 1))
    results = []
    batches = zip(users.iterate_batches(), filters.iterate_batches(), targets.iterate_batches(), strict=True)
    with limit_blas_threads():
        for (user_range, embeddings), batch_filters, (_, batch_targets) in batches:
            batch = UserBatch(embeddings.positives, embeddings.matrix, scorer.blend.statistics)
            [candidates] = ranker.retrieve_candidates(embeddings, batch, batch_filters, ranker.n)
            pairs = convert_candidates_to_pairs(candidates, batch_filters.excluded)
            examples = build_examples(columns, batch, pairs, batch_targets, ranker.n, width)
            examples = replace(examples, features=examples.features.astype(np.float16))  # they are the peak memory
            results.append((examples, int(has_target[user_range].sum())))
    return results


def _collect_examples(
    model: TrainedModel, period: FittingPeriod, modes: Sequence[bool], n: int
) -> list[list[tuple[RankingExamples, int]]]:
    """Return the batches of examples for each of `modes`, which says whether the lists may contain seen items."""
    model = advance_model(model, period.past)
    rules = [ListRules(n, exclude_seen=not repeats, rerank=False) for repeats in modes]
    pipelines = [build_pipeline(model, model.factors.ids, mode_rules, None)[0] for mode_rules in rules]
    plan = model.metadata.search_plan
    pipelines = [
        replace(pipeline, ranker=apply_search_plan(pipeline.ranker, plan, model.cluster_cache))
        for pipeline in pipelines
    ]
    assert model.blend
    columns = build_feature_columns(pipelines[0].ranker.scorer.feature_context, model.blend.features)
    broadcast = model.factors.engine.broadcast((pipelines, columns))

    def build_partition(
        targets: Interactions, known: tuple[Events, Embeddings]
    ) -> list[list[tuple[RankingExamples, int]]]:
        pipelines, columns = broadcast.value
        events = known[0].select_users(targets.users).reindex_items(pipelines[0].catalog)
        is_scored = np.flatnonzero(events.select_positives().counts)
        events = events.take_users(is_scored)
        targets = targets.take_users(is_scored, events.users)
        users = pipelines[0].user_encoder.encode_users(events, known[1])
        return [_build_batch_examples(pipeline.ranker, columns, users, events, targets) for pipeline in pipelines]

    partitions = period.targets.zip_with(period.past.events.zip(model.factors.users), build_partition).collect()
    broadcast.destroy()
    return [[batch for partition in partitions for batch in partition[mode]] for mode in range(len(modes))]


def _fit_mode(
    blend: Blend, n: int, repeats: bool, batches: list[tuple[RankingExamples, int]], previous: SecondStage | None
) -> SecondStage | None:
    if sum(len(examples.user_hashes) for examples, _ in batches) < _MIN_USERS_WITH_HITS:
        return previous
    user_count = sum(count for _, count in batches)
    examples = RankingExamples.concatenate([examples for examples, _ in batches])
    batches.clear()
    return fit_second_stage(examples, user_count, blend.select_weights(repeats, rerank=False), n, previous)


def add_second_stages(
    model: TrainedModel, periods: Iterable[FittingPeriod], fits_repeats: bool, n: int, previous: Blend | None
) -> Blend:
    """Return the model's blend with its second stages fitted to `periods`, for NDCG@n.

    Those of `previous`, which have seen none of the periods, are the starting point.
    """
    blend = model.blend
    assert blend
    n = min(n, TOP_COUNT)
    modes = [False, True] if fits_repeats else [False]
    batches: list[list[tuple[RankingExamples, int]]] = [[] for _ in modes]
    for period in periods:
        for mode_batches, period_batches in zip(batches, _collect_examples(model, period, modes, n), strict=True):
            mode_batches += period_batches
    previous_stages = [previous and previous.get_second_stage(repeats) for repeats in modes]
    stages = list(map(partial(_fit_mode, blend, n), modes, batches, previous_stages))
    return replace(blend, second_stage=stages[0], repeat_second_stage=stages[1] if fits_repeats else None)

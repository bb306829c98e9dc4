"""Fitting a blend's weights to held-out pairs, on an engine."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.rows import union_interactions
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.features.base import FeatureContext, UserBatch
from lfm_spark.features.blend import Blend, FeatureWeights
from lfm_spark.features.columns import build_feature_columns
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.search_plan import SearchPlan
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.recommend import Recommendations, recommend_items
from lfm_spark.ranking.search_planning import FITTING_MISS_RATE
from lfm_spark.ranking.weight_fitting import (
    CANDIDATE_COUNT,
    RankingExamples,
    build_examples,
    fit_weights,
    shrink_weights,
)
from lfm_spark.rules.list_rules import ListRules

PairCollection = PartitionedCollection[Interactions]


def _collect_examples(
    model: TrainedModel, train: History, candidates: PairCollection, targets: PairCollection, n: int
) -> RankingExamples:
    assert model.blend
    context = FeatureContext(model.blend.statistics, model.factors.items, model.factors.hyperparameters.temperature)
    broadcast = train.engine.broadcast(build_feature_columns(context, model.blend.first_stage_features))

    def build_partition(
        pairs: tuple[Interactions, Interactions], trained: tuple[Events, Embeddings]
    ) -> RankingExamples:
        columns = broadcast.value
        context = columns.context
        candidate_pairs, target_pairs = pairs
        events, embeddings = trained
        catalog = context.items.ids
        user_rows = find_indices(target_pairs.users, embeddings.ids)
        target_pairs = target_pairs.take_users(np.flatnonzero(user_rows >= 0)).reindex_items(catalog)
        positives = events.select_users(target_pairs.users).select_positives().reindex_items(catalog)
        candidate_pairs = candidate_pairs.select_users(target_pairs.users).reindex_items(catalog)
        users = UserBatch(positives, embeddings.matrix[user_rows[user_rows >= 0]], context.statistics)
        return build_examples(columns, users, candidate_pairs, target_pairs, n, CANDIDATE_COUNT)

    examples = candidates.zip(targets).zip_with(train.events.zip(model.factors.users), build_partition).collect()
    broadcast.destroy()
    return RankingExamples.concatenate(examples)


def _drop_scores(lists: Interactions) -> Interactions:
    return Interactions(lists.partition, lists.users, lists.items, lists.indptr, lists.item_indices)


def _fit_in_two_rounds(
    model: TrainedModel, train: History, targets: PairCollection, repeats: bool, n: int
) -> tuple[FeatureWeights, SearchPlan | None]:
    """Fit on the top items under the default weights, and again with the top items under that first fit added.

    Also return the plan by which the latter were retrieved.
    """
    assert model.blend
    blend = model.blend.select_weights(repeats)

    def retrieve_candidates(weights: FeatureWeights) -> Recommendations:
        weighted_model = replace(model, blend=replace(blend, weights=weights, repeat_weights=weights))
        rules = ListRules(n=CANDIDATE_COUNT // 2, exclude_seen=not repeats, max_miss_rate=FITTING_MISS_RATE)
        return recommend_items(weighted_model, train, rules, users=targets, trained_on=True)

    with retrieve_candidates(blend.weights) as first_round:
        candidates = first_round.lists.map(_drop_scores)
        first_weights = fit_weights(_collect_examples(model, train, candidates, targets, n), blend.weights, n)
        with retrieve_candidates(first_weights) as second_round:
            candidates = candidates.zip_with(second_round.lists.map(_drop_scores), union_interactions)
            weights = fit_weights(_collect_examples(model, train, candidates, targets, n), blend.weights, n)
    for finished_round in (first_round, second_round):
        finished_round.broadcast_pipeline.destroy()
    if blend.statistics.split == "time":
        weights = shrink_weights(weights, blend.weights, blend.first_stage_features)
    return weights, second_round.model.metadata.search_plan


def fit_blend(
    model: TrainedModel, train: History, new_pairs: PairCollection, pairs_with_repeats: PairCollection | None, n: int
) -> tuple[Blend, SearchPlan | None]:
    """Return the model's blend with `weights` fitted to `new_pairs`, and `repeat_weights` to `pairs_with_repeats`.

    Also return the plan that retrieved the candidates.
    """
    blend = model.blend
    assert blend
    weights, search_plan = _fit_in_two_rounds(model, train, new_pairs, repeats=False, n=n)
    if pairs_with_repeats is not None:
        repeat_weights, _ = _fit_in_two_rounds(model, train, pairs_with_repeats, repeats=True, n=n)
    elif any(blend.select_repeat_entries(weights).values()):
        repeat_weights = weights
    else:
        repeat_weights = weights | blend.select_repeat_entries(blend.repeat_weights)
    return replace(blend, weights=weights, repeat_weights=repeat_weights), search_plan

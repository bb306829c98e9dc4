"""Assembling the stages that turn a user's history into lists, from a model and the rules of a request."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import pyarrow as pa

from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.ids import find_indices
from lfm_spark.datasets.history import History
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.ranker import Ranker
from lfm_spark.retrieval.scorer import UserEmbeddings, build_scorer
from lfm_spark.retrieval.user_encoder import UserEncoder
from lfm_spark.rules.application import create_rule_context, load_item_table, select_candidates, sum_score_adjustments
from lfm_spark.rules.base import RuleContext, UserFilter
from lfm_spark.rules.control_group import ControlGroupRule
from lfm_spark.rules.list_rules import ListRules

log = logging.getLogger("lfm")


@dataclass(frozen=True)
class RecommendationPipeline:
    """The user encoder and the ranker. The type of the column `item` holds every id that can be listed."""

    user_encoder: UserEncoder
    ranker: Ranker
    item: IdColumn
    control_group: ControlGroupRule | None = None

    @property
    def catalog(self) -> pa.Array:
        return self.user_encoder.items.ids

    def assign_control_group(self, users: UserEmbeddings) -> UserEmbeddings:
        """Return `users`, with those of the control group set to get the trending list."""
        if not self.control_group:
            return users
        return users.assign_control(self.control_group.mark_control_users(users.positives.users))


def build_pipeline(
    model: TrainedModel, ids: IdColumns, rules: ListRules, history: History | None
) -> tuple[RecommendationPipeline, RuleContext]:
    """Return the pipeline, and the context that the rules for single users are loaded in.

    `ids` are the id columns under the names that the rules' tables have. The users of `history` count as known.
    """
    factors = model.factors
    blend = model.blend.select_weights(not rules.exclude_seen, rules.rerank) if model.blend else None
    is_cold_start = None
    item_table, item_table_column = load_item_table(ids.item, rules)
    if item_table and (rules.attributes or rules.adds_untrained_items):
        cold_start_items = item_table.embed_cold_start_items(
            rules.attributes, factors.items, rules.adds_untrained_items
        )
        log.info(f"{len(cold_start_items.ids):,} cold-start items embedded by their attributes")
        if len(cold_start_items.ids):
            factors = replace(factors, items=Embeddings.concatenate([factors.items, cold_start_items]))
            ids = ids._replace(item=item_table_column)
            is_cold_start = find_indices(factors.items.ids, cold_start_items.ids) >= 0
            blend = blend.extend_catalog(factors.items.ids) if blend else None

    context = create_rule_context(factors, ids, rules, history, item_table, model.newest_timestamp)
    if item_table and blend and blend.attributes and list(blend.attributes.names) == list(rules.attributes):
        blend = replace(blend, attributes=item_table.compute_tfidf_vectors(rules.attributes))  # with the new items
    scorer = build_scorer(factors.items, factors.hyperparameters, blend)
    if adjustments := sum_score_adjustments(rules, context):
        scorer = scorer.add_item_logits(*adjustments)
    selectors = [rule.create_selector(context) for rule in rules.iterate_rules(UserFilter)]
    ranker = Ranker(scorer, select_candidates(rules, context), rules.n, rules.exclude_seen, is_cold_start, selectors)
    user_encoder = replace(model, factors=factors).create_user_encoder()
    control_group = next(rules.iterate_rules(ControlGroupRule), None)
    return RecommendationPipeline(user_encoder, ranker, ids.item, control_group), context

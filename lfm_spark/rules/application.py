"""Applying the rules of a request to a catalog and to users."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import require_field
from lfm_spark.data.erased_users import ErasureFilter
from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.ids import find_indices, merge_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import ItemCatalog
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.loading import collect_table, load_users
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.features.item_attributes import ItemAttributes
from lfm_spark.models.factors import Factors
from lfm_spark.retrieval.item_attributes import ITEM_TABLE_NAME, ItemTable
from lfm_spark.rules.base import (
    CandidateGroups,
    ItemFilter,
    ListConstraint,
    PairFilter,
    RuleContext,
    ScoreAdjustment,
    UserFilter,
)
from lfm_spark.rules.list_rules import ListRules
from lfm_spark.rules.validation import check_user_spelling


class UserRules(NamedTuple):
    """The rule tables that grow with the users, partitioned by user."""

    users: Dataset | None  # only these get lists
    excluded_pairs: list[PartitionedCollection[Interactions]]
    selector_rows: list[PartitionedCollection[Interactions] | None]  # one for each user filter


class ScoreAdjustments(NamedTuple):
    """Sums of (items,) logits."""

    logits: np.ndarray
    fallback_logits: np.ndarray | None  # for users without a history


def load_item_table(item: IdColumn, rules: ListRules) -> tuple[ItemTable | None, IdColumn]:
    """Collect the columns of the item table that `rules` read, if any. Also return a column type for all its ids."""
    if not rules.items or not (item_columns := rules.get_item_columns()):
        return None, item
    schema = rules.items.schema
    id_column = IdColumn.from_schema(schema, item.name, "columns.item", ITEM_TABLE_NAME)
    names = [id_column.name, *(require_field(schema, name, key, ITEM_TABLE_NAME).name for key, name in item_columns)]
    id_column = id_column.match_type(item, ITEM_TABLE_NAME)
    table = ItemTable.from_table(collect_table(rules.items, names), id_column, rules.separator)
    return table, replace(id_column, name=item.name)


def load_item_attributes(item: IdColumn, rules: ListRules) -> ItemAttributes | None:
    """Return the vectors of `items.attributes`, if that is set."""
    item_table = load_item_table(item, rules)[0] if rules.attributes else None
    return item_table.compute_tfidf_vectors(rules.attributes) if item_table else None


def _get_known_users(factors: Factors, history: History | None) -> PartitionedCollection[pa.Array]:
    """Return each partition's user keys that are in `factors` or in `history`."""
    trained = factors.users.map(lambda embeddings: embeddings.ids)
    if history is None:
        return trained
    return trained.zip_with(history.events, lambda ids, events: merge_sorted_ids([ids, events.users]))


def create_rule_context(
    factors: Factors,
    ids: IdColumns,
    rules: ListRules,
    history: History | None,
    item_table: ItemTable | None,
    newest_timestamp: int | None,
) -> RuleContext:
    """Return the context of a request to a trained model."""
    items = factors.items
    known_users = _get_known_users(factors, history)
    return RuleContext(
        factors.engine,
        ids,
        items.ids,
        items.counts,
        known_users,
        item_table,
        rules.n,
        rules.match_counts,
        history,
        newest_timestamp,
        rules.publication,
    )


def select_candidates(rules: ListRules, context: RuleContext) -> CandidateGroups:
    """Apply the item filters, and then the list constraints."""
    is_candidate = np.ones(len(context.catalog), bool)
    for item_filter in rules.iterate_rules(ItemFilter):
        is_candidate = item_filter.filter_items(context, is_candidate)
    groups = CandidateGroups([np.flatnonzero(is_candidate).astype(np.int32)])
    for constraint in rules.iterate_rules(ListConstraint):
        groups = constraint.constrain_lists(context, groups)
    return groups


def sum_score_adjustments(rules: ListRules, context: RuleContext) -> ScoreAdjustments | None:
    """Return the sums of the score adjustments, or None if there is none."""
    adjustments = [(rule, rule.compute_adjustments(context)) for rule in rules.iterate_rules(ScoreAdjustment)]
    if not adjustments:
        return None
    fallback_terms = [logits for rule, logits in adjustments if rule.applies_to_fallback]
    fallback_logits = np.sum(fallback_terms, axis=0) if fallback_terms else None
    return ScoreAdjustments(np.sum([logits for _, logits in adjustments], axis=0), fallback_logits)


def _drop_erased_users(erasure_filter: ErasureFilter, requested: Interactions, known_users: pa.Array) -> Interactions:
    """Drop the erased users, except those who have returned and are therefore among `known_users`."""
    is_erased = erasure_filter(requested.users, None) & (find_indices(requested.users, known_users) < 0)
    return requested.take_users(np.flatnonzero(~is_erased))


def load_user_rules(rules: ListRules, context: RuleContext, exit_stack: ExitStack) -> UserRules:
    """Load `recommend.users` and the tables of the pair filters and user filters. `exit_stack` releases them."""
    users = None
    if rules.users:
        layout = (context.ids, context.known_users.partition_count)
        users = exit_stack.enter_context(load_users(context.engine, rules.users, layout, "The list of users"))
        if rules.erasure_filter:
            drop_users = partial(_drop_erased_users, rules.erasure_filter)
            users = replace(users, pairs=users.pairs.zip_with(context.known_users, drop_users))
        check_user_spelling("recommend.users", users, context.known_users, is_id_list=True)
    user_rules = UserRules(users, [], [])
    for pair_filter in rules.iterate_rules(PairFilter):
        user_rules.excluded_pairs.append(exit_stack.enter_context(pair_filter.load_excluded_pairs(context)))
    for user_filter in rules.iterate_rules(UserFilter):
        rows = user_filter.load_user_rows(context)
        user_rules.selector_rows.append(rows and exit_stack.enter_context(rows))
    return user_rules


def check_rules(rules: ListRules, history: History, catalog: ItemCatalog) -> None:
    """Before training on `history`, raise any InputError that `rules` would cause with a model of `catalog`."""
    item_table, _ = load_item_table(history.ids.item, rules)
    if item_table and (rules.attributes or rules.adds_untrained_items):
        cold_start_ids = item_table.find_cold_start_ids(rules.attributes, catalog.ids, rules.adds_untrained_items)
        catalog += ItemCatalog(cold_start_ids, np.zeros(len(cold_start_ids), np.int64))
    known_users = history.events.map(lambda events: events.users)
    context = RuleContext(
        history.engine,
        history.ids,
        catalog.ids,
        catalog.popularity,
        known_users,
        item_table,
        rules.n,
        rules.match_counts,
        history,
        history.max_timestamp,
        rules.publication,
    )
    select_candidates(rules, context)
    sum_score_adjustments(rules, context)
    for user_filter in rules.iterate_rules(UserFilter):
        user_filter.create_selector(context)
    with ExitStack() as exit_stack:
        load_user_rules(rules, context, exit_stack)

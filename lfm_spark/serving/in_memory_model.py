"""A whole model in this process, which ranks for one user at a time by the same steps as `recommend_items`."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.config.loading import override_settings
from lfm_spark.data.columns import decode_array, find_field
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.id_index import IdIndex, build_id_index
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.loading import load_history
from lfm_spark.errors import InputError, SparkRequiredError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.factors import Factors
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.ranking.basket_page import BasketPage
from lfm_spark.ranking.pipeline import RecommendationPipeline, build_pipeline
from lfm_spark.ranking.refresh_state import RefreshedModel
from lfm_spark.ranking.search_planning import apply_search_plan
from lfm_spark.ranking.similar_items import add_cold_start_items, mark_candidates
from lfm_spark.retrieval.filters import AllowedItems
from lfm_spark.retrieval.lists import CONTROL
from lfm_spark.retrieval.scorer import UserEmbeddings
from lfm_spark.rules.application import load_user_rules
from lfm_spark.rules.list_rules import ListRules
from lfm_spark.serving.basket_page import load_basket_page
from lfm_spark.serving.batching import RankingTask
from lfm_spark.serving.lazy_value import LazyValue
from lfm_spark.serving.similar_items import SimilarItemIndex, build_similar_item_index
from lfm_spark.serving.user_lookup import PairsByUser, collect_pairs, find_user_embedding
from lfm_spark.storage.sources.source import create_memory_source

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

CONVERSION_ERRORS = (pa.ArrowException, ArithmeticError, TypeError, ValueError)  # from converting a caller's value


def _is_key(id_type: pa.DataType, value: Any) -> bool:
    """Return whether `value` is certainly valid and its own key, so that the general conversion can be skipped."""
    if type(value) is int:
        return id_type == pa.int64() and abs(value) < 2**63
    return type(value) is str and id_type == pa.string() and value.isprintable() and bool(value.strip())


def _encode_ids(column: IdColumn, ids: Sequence[Any], description: str) -> pa.Array:
    """Convert Python values to keys of `column`. `description` names the argument in errors."""
    if len(ids) == 1 and _is_key(column.stored_type, ids[0]):
        return pa.array(ids, column.stored_type)
    try:
        array = pa.array(ids) if len(ids) else pa.array([], column.stored_type)
    except CONVERSION_ERRORS:
        try:
            array = pa.array(ids, column.stored_type)
        except CONVERSION_ERRORS:
            raise InputError(
                f"{description} has an invalid id: {reprlib.repr(ids)}. "
                f"Give ids of the model's type, {column.type_name}."
            ) from None
    if array.type != column.stored_type:
        given_column = IdColumn.from_schema(pa.schema({column.name: array.type}), column.name, "the model", description)
        column = given_column.match_type(column, description)
    keys = column.encode_ids(array)
    if keys.null_count:
        raise InputError(f"{description} has a missing or blank id. Remove it.")
    return keys


class ListRequest(NamedTuple):
    """The parsed arguments of one request."""

    user_key: pa.Array | None = None
    events: Events | None = None  # to score from, instead of the user's latest known events
    n: int | None = None
    candidates: np.ndarray | None = None  # ascending int32 catalog indices: the only items that may be listed
    excluded: np.ndarray | None = None  # the same, of items that may not be
    match_values: pa.Array | None = None  # ascending texts, instead of the user's values of `recommend.match`
    exclude_seen: bool | None = None  # overrides the model's
    # Returns float32 (items,) logits to rank by, instead of the model's scores. Every rule still applies.
    score_items: Callable[[UserEmbeddings], np.ndarray] | None = None


def _create_single_user_pairs(user: pa.Array, items: pa.Array, item_indices: np.ndarray) -> Interactions:
    return Interactions(0, user, items, np.array([0, len(item_indices)]), item_indices)


def _filter_rows(rows: pa.Table, where: str) -> pa.Table:
    from lfm_spark.data.conditions.row_filter import compile_row_filter

    remedy = 'Filter the rows yourself, and load the model with where="".'
    try:
        mask = compile_row_filter(where, rows.schema, remedy).compute_mask(rows)
    except SparkRequiredError:
        raise InputError(f"The model's input.where needs Spark. {remedy}") from None
    return pa.table([decode_array(column) for column in rows.columns], rows.column_names).filter(mask)


@dataclass(frozen=True)
class InMemoryModel:
    """It is immutable, so threads may share it. Create it with `build_in_memory_model`."""

    factors: Factors
    metadata: ModelMetadata
    settings: Settings
    pipeline: RecommendationPipeline
    item_ids: pa.Array  # the catalog, in the caller's id type
    item_index: IdIndex  # of the catalog's keys
    user_embeddings: list[Embeddings]  # one for each partition
    stored_events: PairsByUser[Events] | None
    refreshed_events: PairsByUser[Events] | None  # of the users who have changed since training
    excluded_pairs: list[PairsByUser[Interactions]]
    selector_rows: list[PairsByUser[Interactions] | None]
    allowed_users: PairsByUser[Interactions] | None  # `recommend.users`
    anonymous_key: pa.Array  # a placeholder for the user of events that have none
    basket_page: LazyValue[BasketPage]
    similar_items: LazyValue[SimilarItemIndex]

    def encode_user_id(self, user: Any) -> pa.Array | None:
        """Return the key of `user` as an array of length 1, or None if it is None or outside `recommend.users`."""
        user_key = None if user is None else _encode_ids(self.factors.ids.user, [user], "The user")
        if self.allowed_users and self.allowed_users.find_pairs(user_key) is None:
            return None
        return user_key

    def find_item_indices(self, items: Sequence[Any], description: str) -> np.ndarray:
        """Return the int32 catalog index of each of the Python values `items`, or -1."""
        return self.item_index.find_indices(_encode_ids(self.pipeline.item, items, description)).astype(np.int32)

    def build_events_from_items(self, items: Sequence[Any], ratings: np.ndarray | None) -> Events:
        """Convert item ids, oldest first, to events just after the model's newest. Unknown items are dropped."""
        item_indices = self.find_item_indices(items, "The history")
        order = np.flatnonzero(item_indices >= 0)
        order = order[np.argsort(item_indices[order], kind="stable")]
        values = None
        is_positive = None
        if self.factors.hyperparameters.explicit:
            if ratings is None and len(order):
                raise InputError("A model of ratings needs a finite rating for each item. Give history={item: rating}.")
            values = np.zeros(0, np.float32) if ratings is None else ratings[order].astype(np.float32)
        elif ratings is not None:
            is_positive = ratings[order] > 0
        newest_timestamp = self.metadata.newest_timestamp
        if (blend := self.pipeline.ranker.scorer.blend) and newest_timestamp is not None:
            newest_timestamp = max(newest_timestamp, blend.statistics.time_range.now)
        return Events(
            partition=0,
            users=self.anonymous_key,
            items=self.pipeline.catalog,
            indptr=np.array([0, len(order)]),
            item_indices=item_indices[order],
            values=values,
            timestamps=None if newest_timestamp is None else newest_timestamp + 1 + order,
            is_positive=is_positive,
        )

    def build_events_from_table(self, rows: pa.Table) -> Events:
        """Clean `rows` as the training input was cleaned, and return them as the events of one user."""
        if self.settings.input.where:
            rows = _filter_rows(rows, self.settings.input.where)
            if not len(rows):
                return self.build_events_from_items([], None)
        engine = self.factors.engine
        user = self.factors.ids.user
        rows = rows.drop_columns([name for name in rows.column_names if name.lower() == user.name.lower()])
        rows = rows.append_column(user.name, user.decode_keys(self.anonymous_key).take(np.zeros(len(rows), np.int64)))
        settings = self.settings
        if settings.columns.basket and find_field(rows.schema, settings.columns.basket) is None:
            settings = override_settings(settings, {"columns.basket": None})
        history = load_history(
            engine,
            engine.open_source(create_memory_source(rows)),
            settings,
            layout=(self.factors.ids, 1),
            window_start=self.metadata.window_start,
            profile=self.metadata.input_profile,
        )
        return history.events.collect()[0].reindex_items(self.pipeline.catalog)

    def _get_selector_rows(self, request: ListRequest, users: pa.Array) -> list[Interactions | None]:
        """Return the user's rows of each user filter's table. An unknown user has none."""

        def find_rows(table: PairsByUser[Interactions]) -> Interactions:
            if (values := request.match_values) is not None:
                return _create_single_user_pairs(users, values, np.arange(len(values)))
            return table.find_pairs(request.user_key) or Interactions.create_empty(0, users, table.partitions[0].items)

        return [find_rows(table) if table else None for table in self.selector_rows]

    def apply_basket(self, request: ListRequest, cart: np.ndarray) -> ListRequest:
        """Return `request` as one for the basket page of the ascending catalog indices `cart`."""
        page = self.basket_page.get_value()
        allows_repeats = page.has_frequent_repeats and "exclude_seen" not in self.settings.recommend.model_fields_set
        return request._replace(
            excluded=cart if request.excluded is None else np.union1d(cart, request.excluded),
            exclude_seen=False if allows_repeats else None,
            score_items=lambda users: page.score_items(cart, users.positives),
        )

    def build_indexes_like(self, previous: InMemoryModel) -> None:
        """Build each index that `previous` has built. One that this model cannot have fails at its next request."""
        for old, new in ((previous.basket_page, self.basket_page), (previous.similar_items, self.similar_items)):
            if old.is_computed:
                with suppress(InputError):
                    new.get_value()

    def prepare_ranking(self, request: ListRequest) -> RankingTask:
        """Embed and filter for one user. The stored seen items are excluded even if the request has other events."""
        user_key = request.user_key
        events = request.events
        ranker = self.pipeline.ranker
        catalog = self.pipeline.catalog
        trained = find_user_embedding(self.user_embeddings, user_key)
        stored_events = self.stored_events.find_pairs(user_key) if self.stored_events else None
        users = self.anonymous_key if user_key is None else user_key
        if events is None and self.refreshed_events:
            events = self.refreshed_events.find_pairs(user_key)
        if events:
            history = replace(events, users=users)
        elif not self.stored_events and len(trained.ids) and ranker.exclude_seen:
            raise InputError("This model does not store its users' histories. Give history=..., or train it again.")
        else:
            history = stored_events or Events.create_empty(0, users, catalog)
        history = history.reindex_items(catalog)
        skips_fold_in = events is None or request.score_items is not None
        embeddings = self.pipeline.user_encoder.encode_users(history, trained, trained_on=skips_fold_in)
        if user_key is not None:
            embeddings = self.pipeline.assign_control_group(embeddings)

        excluded_pairs = [pairs for table in self.excluded_pairs if (pairs := table.find_pairs(user_key)) is not None]
        if request.excluded is not None:
            excluded_pairs.append(_create_single_user_pairs(users, catalog, request.excluded))
        selector_rows = self._get_selector_rows(request, users)
        stored_events = stored_events if events else None
        filters = ranker.build_filters(history, excluded_pairs, selector_rows, stored_events, request.exclude_seen)
        if request.candidates is not None:
            candidates = AllowedItems(_create_single_user_pairs(users, catalog, request.candidates))
            filters = replace(filters, allowed=[*filters.allowed, candidates])
        scores = None
        if request.score_items and embeddings.sources[0] != CONTROL:
            scores = request.score_items(embeddings)[None]
        return RankingTask(embeddings, filters, request.n, scores)


def build_in_memory_model(
    refreshed: RefreshedModel, trained_items: Embeddings, settings: Settings, rules: ListRules
) -> InMemoryModel:
    """Apply `rules`, collect the per-user tables, and rank once so that no request waits for the kernels to load.

    `trained_items` are the model's items before the refresh.
    """
    model, changed_users, _ = refreshed
    ids = model.factors.ids
    pipeline, context = build_pipeline(model, ids, rules, model.history)
    pipeline = replace(pipeline, ranker=apply_search_plan(pipeline.ranker, model.metadata.search_plan))
    catalog = pipeline.catalog
    encoder = pipeline.user_encoder
    stored_events = collect_pairs(model.history.events, catalog) if model.history else None
    refreshed_events = collect_pairs(changed_users.events, catalog) if changed_users else None
    item_table = context.item_table
    attributes = rules.attributes
    is_candidate = mark_candidates(rules, context)  # now, since the rules' files may change

    def index_similar_items() -> SimilarItemIndex:
        table_items = add_cold_start_items(trained_items, item_table, attributes)
        return build_similar_item_index(settings.similar.by, encoder, table_items, is_candidate, stored_events)

    with ExitStack() as exit_stack:
        user_rules = load_user_rules(rules, context, exit_stack)
        in_memory_model = InMemoryModel(
            factors=model.factors,
            metadata=model.metadata,
            settings=settings,
            pipeline=pipeline,
            item_ids=pipeline.item.decode_keys(catalog),
            item_index=build_id_index(catalog),
            user_embeddings=model.factors.users.collect(),
            stored_events=stored_events,
            refreshed_events=refreshed_events,
            excluded_pairs=[collect_pairs(pairs, catalog) for pairs in user_rules.excluded_pairs],
            selector_rows=[PairsByUser(rows.collect()) if rows else None for rows in user_rules.selector_rows],
            allowed_users=collect_pairs(user_rules.users.pairs, catalog) if user_rules.users else None,
            anonymous_key=pa.array([0]).cast(pa.string()).cast(ids.user.key_type),
            basket_page=LazyValue(lambda: load_basket_page(encoder, stored_events, refreshed_events)),
            similar_items=LazyValue(index_similar_items),
        )
    ratings = np.ones(1) if settings.explicit else None
    events = in_memory_model.build_events_from_items(in_memory_model.item_ids[:1].to_pylist(), ratings)
    pipeline.ranker.rank_items(*in_memory_model.prepare_ranking(ListRequest(events=events, n=1)))
    return in_memory_model

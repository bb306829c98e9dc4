"""The one path from a model and a history to lists. Each user partition takes it in a single map."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.data.ids import find_indices, hash_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import Broadcast, PartitionedCollection, T
from lfm_spark.engines.releasable import Releasable
from lfm_spark.errors import InputError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.search_plan import SearchPlan
from lfm_spark.ranking.advancing import advance_model
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.pipeline import RecommendationPipeline, build_pipeline
from lfm_spark.ranking.ranker import Ranker
from lfm_spark.ranking.search_planning import (
    UserSample,
    apply_search_plan,
    choose_sample_size,
    is_approximable,
    plan_search,
)
from lfm_spark.retrieval.filters import CandidateFilters
from lfm_spark.retrieval.history_validation import count_history_differences, require_complete_history
from lfm_spark.retrieval.item_clusters import ItemClusters
from lfm_spark.retrieval.lists import ListFormatter, RankedLists
from lfm_spark.retrieval.scorer import UserEmbeddings
from lfm_spark.rules.application import load_user_rules
from lfm_spark.rules.list_rules import ListRules

_FIRST_APPROXIMATED_FORMAT = 3  # an earlier model keeps giving exactly its lists
_MAX_SAMPLED_PARTITIONS = 4  # partitions are by hash, so any of them is a random sample
_MIN_USERS_PER_SAMPLED_USER = 4  # with fewer users, measuring a search plan would cost more than it saves
_MIN_PAIRS_FOR_GIVEN_USERS = 150_000_000  # their plan is not stored, so it must repay its clustering at once


class _UserPartition(NamedTuple):
    """Everything that a request has about the users of one partition."""

    trained: Embeddings
    events: Events | None = None
    requested: Interactions | None = None  # only these users get lists
    excluded_pairs: tuple[Interactions, ...] = ()
    selector_rows: tuple[Interactions | None, ...] = ()
    stored_events: Events | None = None  # the model's own history, where `events` is another


def _join_field(
    partitions: PartitionedCollection[_UserPartition], name: str, values: PartitionedCollection[Any]
) -> PartitionedCollection[_UserPartition]:
    return partitions.zip_with(values, lambda partition, value: partition._replace(**{name: value}))


def _append_to_field(
    partitions: PartitionedCollection[_UserPartition], name: str, values: PartitionedCollection[Interactions] | None
) -> PartitionedCollection[_UserPartition]:
    def append_value(partition: _UserPartition, value: Interactions | None = None) -> _UserPartition:
        changes: dict[str, Any] = {name: (*getattr(partition, name), value)}
        return partition._replace(**changes)

    return partitions.zip_with(values, append_value) if values else partitions.map(append_value)


def _select_events(pipeline: RecommendationPipeline, partition: _UserPartition, only_changed: bool) -> Events:
    """Return the events of the users who get lists."""
    trained, events, requested, *_ = partition
    encoder = pipeline.user_encoder
    if events is None:
        events = Events.create_empty(trained.partition, requested.users if requested else trained.ids, pipeline.catalog)
    elif only_changed:
        is_selected = encoder.mark_changed_users(events, trained)
        if requested:
            is_selected &= find_indices(events.users, requested.users) >= 0
        events = events.take_users(np.flatnonzero(is_selected))
    elif requested:
        events = events.select_users(requested.users)
    return events


def _encode_users(
    pipeline: RecommendationPipeline, partition: _UserPartition, events: Events, trained_on: bool
) -> tuple[UserEmbeddings, CandidateFilters]:
    """Return the embeddings of the users of `events`, and the filters of their candidates."""
    trained, _, _, excluded_pairs, selector_rows, stored_events = partition
    events = events.reindex_items(pipeline.catalog)
    embeddings = pipeline.assign_control_group(pipeline.user_encoder.encode_users(events, trained, trained_on))
    return embeddings, pipeline.ranker.build_filters(events, excluded_pairs, selector_rows, stored_events)


@dataclass(frozen=True)
class RecommendationJob:
    """One request with its tables loaded. `open_recommendation_job` creates it."""

    model: TrainedModel  # advanced by the history's newer rows
    pipeline: RecommendationPipeline
    ids: IdColumns  # of the output
    history: History | None
    broadcast_pipeline: Broadcast[RecommendationPipeline]
    partitions: PartitionedCollection[_UserPartition]
    trained_on: bool
    only_changed: bool

    @property
    def formatter(self) -> ListFormatter:
        groups = self.pipeline.ranker.candidate_groups
        return ListFormatter(self.ids, groups.column, groups.values)

    def map_partitions(
        self, function: Callable[[RecommendationPipeline, UserEmbeddings, CandidateFilters], T]
    ) -> PartitionedCollection[T]:
        """Apply `function` to each partition's embeddings and filters. Cache the result to keep it."""
        pipeline = self.broadcast_pipeline
        trained_on = self.trained_on
        only_changed = self.only_changed

        def apply_function(partition: _UserPartition) -> T:
            events = _select_events(pipeline.value, partition, only_changed)
            return function(pipeline.value, *_encode_users(pipeline.value, partition, events, trained_on))

        return self.partitions.map(apply_function)

    def _sample_users(self) -> tuple[list[UserSample], int]:
        """Collect a sample of the users to measure a search plan on, and return it with the estimated user count."""
        pipeline = self.broadcast_pipeline
        trained_on = self.trained_on
        only_changed = self.only_changed
        partition_count = self.partitions.partition_count
        sampled_partition_count = min(partition_count, _MAX_SAMPLED_PARTITIONS)
        sample_size = choose_sample_size(self.pipeline.ranker.n)

        def sample_partition(partition: _UserPartition) -> list[tuple[int, UserSample]]:
            if partition.trained.partition >= sampled_partition_count:
                return []
            events = _select_events(pipeline.value, partition, only_changed)
            rows = np.sort(np.argsort(hash_ids(events.users))[: sample_size // sampled_partition_count])
            users, filters = _encode_users(pipeline.value, partition, events.take_users(rows), trained_on)
            return [(len(events.users), UserSample(users, filters))]

        samples = self.partitions.map(sample_partition).sum()
        user_count = sum(count for count, _ in samples) * partition_count // sampled_partition_count
        return [sample for _, sample in samples], user_count

    def approximate_search(self, max_miss_rate: float, min_pair_count: int = 0) -> RecommendationJob:
        """Return the job with a measured search plan, or for few users with the model's, so that their lists agree.

        Users are few also if they have less than `min_pair_count` pairs with the items.
        """
        ranker = self.pipeline.ranker
        is_earlier_format = self.model.metadata.format_version < _FIRST_APPROXIMATED_FORMAT
        if is_earlier_format or not (max_miss_rate and is_approximable(ranker)):
            return self
        samples, user_count = self._sample_users()
        cache = self.model.cluster_cache
        min_user_count = _MIN_USERS_PER_SAMPLED_USER * choose_sample_size(ranker.n)
        if user_count < max(min_user_count, min_pair_count / len(self.pipeline.catalog)):
            return self._attach_ranker(apply_search_plan(ranker, self.model.metadata.search_plan, cache))
        if cache:
            return self._attach_ranker(plan_search(ranker, samples, max_miss_rate, user_count, cache))
        pipeline = self.broadcast_pipeline

        def plan_in_task(samples: list[UserSample]) -> tuple[SearchPlan | None, ItemClusters | None]:
            planned = plan_search(pipeline.value.ranker, samples, max_miss_rate, user_count, None)
            return planned.search_plan, planned.clusters

        # A worker has loaded the kernels, which would take the driver longer than the planning does.
        [(plan, clusters)] = self.model.factors.engine.parallelize([samples]).map(plan_in_task).collect()
        return self._attach_ranker(replace(ranker, search_plan=plan, clusters=clusters)) if plan else self

    def _attach_ranker(self, ranker: Ranker) -> RecommendationJob:
        if ranker is self.pipeline.ranker:
            return self
        self.broadcast_pipeline.destroy()
        pipeline = replace(self.pipeline, ranker=ranker)
        return replace(self, pipeline=pipeline, broadcast_pipeline=self.model.factors.engine.broadcast(pipeline))


def check_history(model: TrainedModel, history: History, max_drop: float) -> None:
    """Raise InputError if `history` is unrelated to the model's, or lacks more than `max_drop` of it."""
    encoder = history.engine.broadcast(model.create_user_encoder())
    differences = history.events.zip_with(
        model.factors.users, lambda events, trained: count_history_differences(encoder.value, events, trained)
    )
    require_complete_history(differences.sum(), max_drop)


@contextmanager
def open_recommendation_job(
    model: TrainedModel,
    history: History | None,
    rules: ListRules,
    *,
    users: PartitionedCollection[Interactions] | None = None,
    trained_on: bool = False,
) -> Iterator[RecommendationJob]:
    """Load and validate the tables of a request, and release them at the end of the block.

    Lists go to `users`, or else to the users of the rules, of the history or of the model. Without `history`, the
    model's own is used. `trained_on` says that the model was fitted on `history`; with any other history, the seen
    items of the model's own stay excluded, and the model is advanced by the rows that are newer than it.
    """
    if rules.only_changed and (trained_on or history is None):
        raise InputError("recommend.only_changed is for `lfm recommend`, or a history in Python. Remove it.")
    if history is None:
        history = model.history
        trained_on = True
    if history is None and rules.exclude_seen:
        raise InputError("Excluding seen items needs the history. Give history=..., or exclude_seen=False.")
    ids = history.ids.match_types(model.factors.ids, "The history") if history else model.factors.ids
    if history and not trained_on:
        if rules.max_drop < 1:
            check_history(model, history, rules.max_drop)
        model = advance_model(model, history)
    factors = model.factors
    pipeline, context = build_pipeline(model, ids, rules, history)
    ids = context.ids
    broadcast = factors.engine.broadcast(pipeline)

    partitions = factors.users.map(_UserPartition)
    if history:
        partitions = _join_field(partitions, "events", history.events)
        if not trained_on and rules.exclude_seen and model.history:
            partitions = _join_field(partitions, "stored_events", model.history.events)

    with ExitStack() as exit_stack:
        user_rules = load_user_rules(replace(rules, users=None) if users else rules, context, exit_stack)
        if user_rules.users:
            users = user_rules.users.pairs
            ids = ids._replace(user=replace(user_rules.users.ids.user, name=ids.user.name))
        if users:
            partitions = _join_field(partitions, "requested", users)
        for excluded in user_rules.excluded_pairs:
            partitions = _append_to_field(partitions, "excluded_pairs", excluded)
        for rows in user_rules.selector_rows:
            partitions = _append_to_field(partitions, "selector_rows", rows)
        yield RecommendationJob(model, pipeline, ids, history, broadcast, partitions, trained_on, rules.only_changed)


@dataclass(frozen=True)
class Recommendations(Releasable):
    """Cached lists, partitioned by user."""

    lists: PartitionedCollection[RankedLists]
    formatter: ListFormatter
    model: TrainedModel  # as it ranked: advanced by the history's newer rows, and with the lists' search plan
    broadcast_pipeline: Broadcast[RecommendationPipeline]

    @property
    def ids(self) -> IdColumns:
        return self.formatter.ids

    def to_table(self, nested: bool = False) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
        """Return the lists as tables with a row for each listed item, or if `nested` for each user."""
        formatter = replace(self.formatter, nested=nested)
        return self.lists.map(formatter), formatter.schema

    def release(self) -> None:
        self.lists.release()


def _rank_partition(
    pipeline: RecommendationPipeline, embeddings: UserEmbeddings, filters: CandidateFilters
) -> RankedLists:
    return pipeline.ranker.rank_items(embeddings, filters).drop_unused_items()


def recommend_items(
    model: TrainedModel,
    history: History | None,
    rules: ListRules,
    *,
    users: PartitionedCollection[Interactions] | None = None,
    trained_on: bool = False,
) -> Recommendations:
    """Compute the lists of a request. The arguments are those of `open_recommendation_job`."""
    with open_recommendation_job(model, history, rules, users=users, trained_on=trained_on) as job:
        job = job.approximate_search(rules.max_miss_rate, _MIN_PAIRS_FOR_GIVEN_USERS if users else 0)
        lists = job.map_partitions(_rank_partition).cache("lists")
        metadata = job.model.metadata.model_copy(update={"search_plan": job.pipeline.ranker.search_plan})
        return Recommendations(lists, job.formatter, replace(job.model, metadata=metadata), job.broadcast_pipeline)

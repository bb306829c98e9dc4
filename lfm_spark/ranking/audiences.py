"""The table of audiences: for given items, the users who are most likely to choose them next."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import find_indices, group_rows
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import collect_item_keys
from lfm_spark.datasets.timestamp_statistics import get_timestamp_quantile
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.pipeline import RecommendationPipeline
from lfm_spark.ranking.recommend import RecommendationJob, open_recommendation_job
from lfm_spark.ranking.top_users import build_candidate_table, compute_merge_task_count, merge_candidate_tables
from lfm_spark.retrieval.audiences import ACTIVITY_HALF_LIFE, Activity, select_likeliest_users
from lfm_spark.retrieval.filters import CandidateFilters
from lfm_spark.retrieval.lists import RANK_FIELD, SCORE_FIELD
from lfm_spark.retrieval.scorer import UserEmbeddings
from lfm_spark.rules.base import ItemFilter, PairFilter, UserFilter
from lfm_spark.rules.list_rules import ListRules

log = logging.getLogger("lfm")

MAX_ROWS = 20_000_000


def _create_activity(history: History) -> Activity:
    if history.max_timestamp is None:
        return Activity()
    time_span = history.max_timestamp - get_timestamp_quantile(history, 0.01)
    return Activity(history.max_timestamp, max(time_span * ACTIVITY_HALF_LIFE, 1))


def _load_item_indices(job: RecommendationJob, items: InputTable, n: int) -> np.ndarray:
    """Return the ascending int32 catalog indices of those `items` that pass the item filters."""
    item_keys = collect_item_keys(items, job.ids.item, "The table of --items")
    requested = find_indices(item_keys, job.pipeline.catalog)
    if not len(item_keys):
        raise InputError("The table of --items has no item ids. Give the items to compute audiences for.")
    if len(unknown := item_keys.filter(pa.array(requested < 0))):
        raise InputError(
            f"The model does not know {len(unknown):,} of the items, such as {unknown[0].as_py()!r}. "
            "Remove them, or set items.path and items.attributes to embed new items."
        )
    item_indices = np.intersect1d(requested, job.pipeline.ranker.candidate_groups.item_indices[0]).astype(np.int32)
    if not len(item_indices):
        raise InputError(
            "The allow and block lists or the age limit exclude all of the items. Change them, or set them to nothing."
        )
    if excluded_count := len(item_keys) - len(item_indices):
        log.warning(f"{excluded_count:,} of the items get no audience, as an item list or the age limit excludes them")
    if len(item_indices) * n > MAX_ROWS:
        raise InputError(
            f"{len(item_indices):,} audiences of {n:,} users are over the limit of {MAX_ROWS:,} rows. "
            "Give fewer items, or lower audience.n."
        )
    return item_indices


def find_audiences(
    model: TrainedModel, history: History | None, rules: ListRules, items: InputTable, n: int
) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
    """Return rows of item, user, rank and score, with up to `n` users for each of `items`. The caller releases them."""
    if not (history or model.history):
        raise InputError("An audience needs the history, which this model does not store. Give --input.")
    with open_recommendation_job(model, history, rules.select_rules(ItemFilter, PairFilter, UserFilter)) as job:
        assert job.history
        ids = job.ids
        item_indices = _load_item_indices(job, items, n)
        item_keys = job.pipeline.catalog.take(item_indices)
        activity = _create_activity(job.history)
        task_count = compute_merge_task_count(len(item_indices), n, job.history.partition_count)
        schema = pa.schema([ids.item.field, ids.user.field, RANK_FIELD, SCORE_FIELD])

        def send_candidates(
            pipeline: RecommendationPipeline, users: UserEmbeddings, filters: CandidateFilters
        ) -> Iterator[tuple[int, pa.Table]]:
            top_users = select_likeliest_users(pipeline.ranker.scorer, activity, users, filters, item_indices, n)
            candidates = build_candidate_table(top_users, users.positives.users)
            rows_by_task = group_rows(candidates["item"].to_numpy() % task_count, task_count)
            return enumerate([candidates.take(rows) for rows in rows_by_task])

        def merge_candidates(task: int, tables: list[pa.Table]) -> pa.Table:
            lists = merge_candidate_tables(task, tables, item_keys, n)
            item_ids = ids.item.decode_keys(lists.users).take(lists.user_indices)
            user_ids = ids.user.decode_keys(lists.items).take(lists.item_indices)
            return pa.Table.from_arrays([item_ids, user_ids, lists.ranks, lists.values], schema=schema)

        with job.map_partitions(send_candidates).shuffle(iter, merge_candidates, task_count) as audiences:
            return audiences.cache("audiences"), schema

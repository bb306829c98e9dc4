"""User and item vectors whose plain inner product is the dense score, for a vector index."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.id_columns import IdColumn
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.models.factors import parallelize_table, to_list_array
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.pipeline import RecommendationPipeline
from lfm_spark.ranking.recommend import open_recommendation_job
from lfm_spark.retrieval.filters import CandidateFilters
from lfm_spark.retrieval.scorer import UserEmbeddings
from lfm_spark.rules.base import ItemFilter, ScoreAdjustment
from lfm_spark.rules.list_rules import ListRules

VECTOR_TABLE_NAMES = ("user_vectors", "item_vectors")


def _create_schema(id_column: IdColumn) -> pa.Schema:
    return pa.schema([id_column.field, ("vector", pa.list_(pa.float32()))])


def _build_table(id_column: IdColumn, keys: pa.Array, vectors: np.ndarray) -> pa.Table:
    return pa.Table.from_arrays([id_column.decode_keys(keys), to_list_array(vectors)], schema=_create_schema(id_column))


def export_vectors(
    model: TrainedModel, history: History | None, rules: ListRules
) -> list[tuple[PartitionedCollection[pa.Table], pa.Schema]]:
    """Return the tables of `VECTOR_TABLE_NAMES`. The caller releases them.

    A user's vector is (query, 1, offset), and a candidate item's is (factors, bias, 1).
    """
    rules = rules.select_rules(ItemFilter, ScoreAdjustment)
    if not (history or model.history):
        rules = replace(rules, exclude_seen=False)
    with open_recommendation_job(model, history, rules) as job:
        ids = job.ids

        def build_user_table(pipeline: RecommendationPipeline, users: UserEmbeddings, _: CandidateFilters) -> pa.Table:
            vectors = pipeline.ranker.scorer.compute_queries(users)
            vectors[:, -1] = pipeline.ranker.scorer.compute_offsets(users)
            has_embedding = users.has_embedding
            return _build_table(ids.user, users.positives.users.filter(pa.array(has_embedding)), vectors[has_embedding])

        ranker = job.pipeline.ranker
        candidates = ranker.candidate_groups.item_indices[0]
        item_vectors = np.column_stack([ranker.scorer.vectors[candidates, :-1], np.ones(len(candidates), np.float32)])
        item_table = _build_table(ids.item, job.pipeline.catalog.take(candidates), item_vectors)
        user_tables = job.map_partitions(build_user_table).cache("user vectors")
        return [(user_tables, _create_schema(ids.user)), parallelize_table(model.factors.engine, item_table)]

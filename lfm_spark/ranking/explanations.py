"""The table of explanations."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from lfm_spark.datasets.history import History
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.ranking.explainer import build_explainer
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.pipeline import RecommendationPipeline
from lfm_spark.ranking.recommend import open_recommendation_job
from lfm_spark.retrieval.filters import CandidateFilters
from lfm_spark.retrieval.scorer import UserEmbeddings
from lfm_spark.rules.list_rules import ListRules


def explain_recommendations(
    model: TrainedModel, history: History | None, rules: ListRules, reason_count: int
) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
    """Return up to `reason_count` rows for each row of the lists of `recommend_items`. The caller releases them."""
    if not (history or model.history):
        raise InputError("Explanations need the history, which this model does not store. Give history=...")
    with open_recommendation_job(model, history, rules) as job:
        job = job.approximate_search(rules.max_miss_rate)
        item = job.ids.item
        formatter = job.formatter
        list_fields = [field for field in formatter.schema if field.name not in ("score", "source")]
        reason_types = {
            f"because_{item.name}": item.stored_type,
            "reason_rank": pa.int32(),
            "support": pa.float32(),
            "because": pa.string(),
        }
        schema = pa.schema([*list_fields, *reason_types.items()])

        def explain_partition(
            pipeline: RecommendationPipeline, users: UserEmbeddings, filters: CandidateFilters
        ) -> pa.Table:
            explainer = build_explainer(pipeline.ranker.scorer, reason_count)
            item_ids = item.decode_keys(pipeline.catalog)
            list_batches = pipeline.ranker.rank_items(users, filters).iterate_batches()
            tables = [schema.empty_table()]
            for (_, user_batch), (_, lists) in zip(users.iterate_batches(), list_batches, strict=True):
                reasons = explainer(user_batch, lists)
                list_table = formatter(lists.drop_unused_items()).select([field.name for field in list_fields])
                columns = [
                    *list_table.take(reasons.rows).columns,
                    item_ids.take(pa.array(reasons.items, mask=reasons.items < 0)),
                    reasons.ranks.astype(np.int32),
                    reasons.supports.astype(np.float32),
                    pa.array(explainer.kinds).take(reasons.kinds),
                ]
                tables.append(pa.Table.from_arrays(columns, schema=schema))
            return pa.concat_tables(tables).combine_chunks()

        return job.map_partitions(explain_partition).cache("explanations"), schema

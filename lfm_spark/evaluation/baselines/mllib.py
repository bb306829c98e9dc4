"""Spark MLlib's ALS as a baseline. Its factors are ranked and scored by the same code as those of LFM."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import group_rows
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import ItemCatalog
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.models.embeddings import Embeddings

if TYPE_CHECKING:
    from pyspark.ml.recommendation import ALSModel
    from pyspark.sql import DataFrame

    from lfm_spark.config.schema import Settings
    from lfm_spark.engines.spark.engine import SparkEngine

_RATING_SCHEMA = pa.schema({"user": pa.int32(), "item": pa.int32(), "rating": pa.float32()})

_FactorBatch = tuple[np.ndarray, np.ndarray]  # int32 (rows,) ids, and their float32 (rows, rank) factors


def fit_mllib_als(
    engine: SparkEngine, pairs: PartitionedCollection[Interactions], catalog: ItemCatalog, settings: Settings
) -> ALSModel:
    """Train ALS for its default of ten iterations, with the pairs' weights as confidences.

    ALS accepts only integer ids, so a user's id is `user index * partition count + partition`.
    """
    from pyspark.ml.recommendation import ALS

    item_ids = engine.broadcast(catalog.ids)
    partition_count = pairs.partition_count
    is_explicit = settings.explicit

    def to_rating_table(part: Interactions) -> pa.Table:
        ratings = part.values if is_explicit else part.weights
        if ratings is None:
            ratings = np.ones(len(part.item_indices), np.float32)
        users = part.user_indices * partition_count + part.partition
        return pa.table([users, part.find_item_indices(item_ids.value), ratings], names=_RATING_SCHEMA.names)

    als = ALS(
        rank=settings.model.factors,
        regParam=settings.compare.als_reg,
        alpha=settings.compare.als_alpha,
        implicitPrefs=not is_explicit,
        seed=settings.seed,
    )
    resources = engine.get_resources()
    als.setNumBlocks(resources.executor_count * resources.executor_cores)
    return als.fit(engine.to_dataframe(pairs.map(to_rating_table), _RATING_SCHEMA))


def _read_factor_batches(engine: SparkEngine, factors: DataFrame) -> PartitionedCollection[list[_FactorBatch]]:
    def to_arrays(batches: Iterator[pa.RecordBatch]) -> list[_FactorBatch]:
        return [
            (batch["id"].to_numpy(), batch["features"].flatten().to_numpy().reshape(batch.num_rows, -1))
            for batch in batches
            if batch.num_rows
        ]

    return engine.from_dataframe(factors).scan(["id", "features"], to_arrays)


def _fill_embeddings(embeddings: Embeddings, batches: list[_FactorBatch], rank: int) -> Embeddings:
    """Return `embeddings` with the factors of `batches`, whose ids are row indices. Other rows are zero."""
    matrix = np.zeros((len(embeddings.ids), rank), np.float32)
    for rows, factors in batches:
        matrix[rows] = factors
    return replace(embeddings, matrix=matrix)


def read_mllib_embeddings(
    engine: SparkEngine, model: ALSModel, pairs: PartitionedCollection[Interactions], catalog: ItemCatalog
) -> tuple[PartitionedCollection[Embeddings], Embeddings]:
    """Return the cached user embeddings and the item embeddings of a model that was trained on `pairs`."""
    partition_count = pairs.partition_count
    rank = model.rank

    def split_by_partition(batches: list[_FactorBatch]) -> Iterator[tuple[int, _FactorBatch]]:
        for ids, factors in batches:
            for partition, rows in enumerate(group_rows(ids % partition_count, partition_count)):
                yield partition, (ids[rows] // partition_count, factors[rows])

    user_batches = _read_factor_batches(engine, model.userFactors)
    with user_batches.shuffle(split_by_partition, lambda _, batches: batches, partition_count) as shuffled:
        users = pairs.zip_with(
            shuffled, lambda part, batches: _fill_embeddings(Embeddings.create_for_users(part), batches, rank)
        )
        users = users.cache("MLlib user factors")
    item_batches = [batch for part in _read_factor_batches(engine, model.itemFactors).collect() for batch in part]
    return users, _fill_embeddings(Embeddings.create_for_items(0, catalog.ids, catalog.popularity), item_batches, rank)

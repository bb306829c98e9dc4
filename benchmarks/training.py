"""Training without the rest of a command, through the package's internal `Trainer`."""

import time
from typing import Any

import pyarrow as pa

from benchmarks.factor_metrics import BiasedFactors, FactorMatrices, IndexedSplit, TimedFit, align_biased_factors
from lfm_spark.config.loading import build_settings_from_keywords
from lfm_spark.config.schema import Settings
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.base import Engine
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.resources import Resources
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.factors import Factors
from lfm_spark.storage.sources.source import create_memory_source
from lfm_spark.training.trainer import Trainer


def create_cluster_resources(executor_count: int, executor_cores: int) -> Resources:
    """Describe a cluster on which a task can use all the cores of its executor."""
    return Resources(
        is_local=False,
        executor_count=executor_count,
        executor_cores=executor_cores,
        task_cores=executor_cores,
        executor_memory=None,
    )


def load_table(engine: Engine, table: pa.Table, settings: Settings) -> History:
    return load_history(engine, engine.open_source(create_memory_source(table)), settings)


def collect_factors(factors: Factors, data: IndexedSplit) -> FactorMatrices:
    """Collect a trained model, biases included, in the index order of `data`."""
    users, items = (
        BiasedFactors(embeddings.ids, embeddings.matrix, embeddings.bias)
        for embeddings in (Embeddings.concatenate(factors.users.collect()), factors.items)
    )
    return align_biased_factors(users, items, factors.hyperparameters.mean, data)


def time_training(data: IndexedSplit, **keywords: Any) -> TimedFit:
    """Time a fit on the embedded engine, with indices as ids, as the native libraries are timed.

    An untimed epoch first compiles the kernels and partitions the pairs into cells.
    """
    settings = build_settings_from_keywords(keywords)
    pairs = data.train.tocoo()
    columns = {"user_id": pairs.row, "item_id": pairs.col} | ({"rating": pairs.data} if settings.explicit else {})
    with (
        load_table(EmbeddedEngine(), pa.table(columns), settings) as history,
        Trainer(history.training_data) as trainer,
    ):
        trainer.fit(settings, stop_at=1)
        start_time = time.perf_counter()
        factors = trainer.fit(settings)
        seconds = time.perf_counter() - start_time
        user_indices, item_indices = (pa.array(range(size)) for size in pairs.shape)
        return TimedFit(seconds, collect_factors(factors, data._replace(user_ids=user_indices, item_ids=item_indices)))

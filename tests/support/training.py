"""Helpers that train without the commands or the Python API."""

import numpy as np
import pyarrow as pa

from lfm_spark.config.loading import build_settings_from_keywords
from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.datasets.history import Dataset
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.resources import Resources
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.training.trainer import Trainer
from tests.support import data

IDS = IdColumns(IdColumn("user_id", pa.int64()), IdColumn("item_id", pa.int64()))


class SimulatedClusterEngine(EmbeddedEngine):
    """Runs, in this process, the tasks that would be planned for a cluster of the given size."""

    def __init__(self, executor_count, executor_cores):
        super().__init__()
        self.simulated_resources = Resources(False, executor_count, executor_cores, executor_cores, None)

    def get_resources(self):
        return self.simulated_resources


def build_test_settings(**keywords):
    return build_settings_from_keywords({"factors": 8} | keywords)


def build_dataset(engine, table, partition_count=12):
    """Return the data set of a table with `user_id`, `item_id` and optionally `rating`."""
    users, items = (table[name].combine_chunks() for name in ("user_id", "item_id"))
    values = {"values": table["rating"].to_numpy().astype(np.float32)} if "rating" in table.column_names else {}
    rows = EncodedRows.from_keys(users, items, **values)
    rows_by_partition = dict(rows.split_by_partition(partition_count))
    empty_rows = rows.take_rows(np.zeros(0, int))
    pairs = [
        build_events(partition, [rows_by_partition.get(partition, empty_rows)]).merge_duplicates()
        for partition in range(partition_count)
    ]
    return Dataset.from_pairs(engine, IDS, engine.parallelize(pairs))


def generate_sparse_table(keywords):
    """Return a sparse table, which has ratings only if the settings in `keywords` ask for explicit feedback."""
    table = data.generate_ratings(density=0.2)[0]
    return table if keywords.get("feedback") == "explicit" else table.drop_columns("rating")


def fit_factors(engine, table, partition_count=12, **keywords):
    with Trainer(build_dataset(engine, table, partition_count)) as trainer:
        return trainer.fit(build_test_settings(**keywords))


def collect_embeddings(factors):
    """Return the embeddings of all users and of all items, each ascending by id."""
    return Embeddings.concatenate(factors.users.collect()), factors.items


def serialize_embeddings(*embeddings):
    """Return a value that is equal only for bit-identical embeddings."""
    return [(part.ids.to_pylist(), part.matrix.tobytes(), part.state.tobytes()) for part in embeddings]


def serialize_factors(factors):
    return serialize_embeddings(*collect_embeddings(factors))

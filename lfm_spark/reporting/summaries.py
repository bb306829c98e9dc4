"""Summaries of a run for the report. Their size does not depend on the number of users."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import find_field
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.ids import find_indices, hash_ids, search_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.retrieval.lists import RankedLists
from lfm_spark.retrieval.top_k import normalize_rows

_BAND_COUNT = 10
_SAMPLED_USER_COUNT = 4
_ITEMS_PER_SAMPLE = 8
_MAX_CLUSTERS = 12
_MAX_CLUSTERED_ITEMS = 1500
_MIN_MEAN_CLUSTER_SIZE = 25
_K_MEANS_ITERATIONS = 15
_TOP_ITEMS_PER_CLUSTER = 6


class UserSample(NamedTuple):
    """One user with the keys of their newest items and of the top of their list."""

    user_hash: int
    user: Any
    history_size: int  # in training pairs
    recent_items: list[Any]
    recommended_items: list[Any]


@dataclass(frozen=True)
class PopularityBands:
    """The float64 (bands,) fractions of the rows in equal bands of the catalog, from the most popular down."""

    consumed: np.ndarray
    recommended: np.ndarray


def compute_popularity_bands(
    items: Embeddings, lists: PartitionedCollection[RankedLists], history: History
) -> PopularityBands:
    """Count the training and recommended rows by popularity. Cold-start items are in the last band."""
    bands = np.argsort(np.argsort(-items.counts, kind="stable")) * _BAND_COUNT // len(items.ids)
    broadcast = history.engine.broadcast((items.ids, np.append(bands, _BAND_COUNT - 1)))

    def count_rows(part: RankedLists) -> np.ndarray:
        item_ids, item_bands = broadcast.value
        listing_counts = np.bincount(part.item_indices, minlength=len(part.items))
        return np.bincount(item_bands[search_sorted_ids(part.items, item_ids)], listing_counts, _BAND_COUNT)

    consumed = np.bincount(bands, items.counts, _BAND_COUNT)
    recommended = lists.map(count_rows).sum()
    return PopularityBands(consumed / max(consumed.sum(), 1), recommended / max(recommended.sum(), 1))


def sample_users(lists: PartitionedCollection[RankedLists], history: History) -> list[UserSample]:
    """Sample the users whose ids have the smallest hashes, among those with a list."""

    def get_item_keys(pairs: Interactions, rows: slice | np.ndarray) -> list[Any]:
        return list(pairs.items.take(pairs.item_indices[rows]).to_pylist())

    def sample_partition(part: RankedLists, events: Events) -> list[UserSample]:
        part = part.drop_empty_users()
        hashes = hash_ids(part.users)
        samples = []
        for index in np.argsort(hashes)[:_SAMPLED_USER_COUNT]:
            user_list = part.take_users(np.array([index]))
            pairs = events.select_users(user_list.users).get_training_pairs()
            pair_count = len(pairs.item_indices)
            order = np.arange(pair_count) if pairs.timestamps is None else np.argsort(pairs.timestamps, kind="stable")
            recent_items = get_item_keys(pairs, order[-_ITEMS_PER_SAMPLE:])
            recommended_items = get_item_keys(user_list, slice(_ITEMS_PER_SAMPLE))
            user = user_list.users[0].as_py()
            samples.append(UserSample(int(hashes[index]), user, pair_count, recent_items, recommended_items))
        return samples

    def merge_samples(a: list[UserSample], b: list[UserSample]) -> list[UserSample]:
        return sorted(a + b, key=lambda sample: sample.user_hash)[:_SAMPLED_USER_COUNT]

    return lists.zip_with(history.events, sample_partition).reduce(merge_samples)


def cluster_items(items: Embeddings) -> list[list[Any]]:
    """Cluster the most popular items by spherical k-means. Return each cluster's top item keys, most popular first.

    Single factors are not interpretable, because any rotation of them gives the same scores.
    """
    items = items.take_rows(np.argsort(-items.counts, kind="stable")[:_MAX_CLUSTERED_ITEMS])
    directions = normalize_rows(items.matrix - items.matrix.mean(axis=0))
    cluster_count = min(_MAX_CLUSTERS, len(directions) // _MIN_MEAN_CLUSTER_SIZE)
    centroids = directions[[np.argmax(items.counts)]]
    while len(centroids) < cluster_count:  # initialize with popular items that are far apart
        distances = 1 - (directions @ centroids.T).max(axis=1)
        centroids = np.vstack([centroids, directions[np.argmax(distances * np.log1p(items.counts))]])
    for _ in range(_K_MEANS_ITERATIONS):
        membership = np.argmax(directions @ centroids.T, axis=1) == np.arange(len(centroids))[:, None]
        centroids = normalize_rows(membership @ directions)
    scores = (centroids @ directions.T) * np.log1p(items.counts)
    top_items = [
        np.flatnonzero(is_member)[np.argsort(-scores[cluster, is_member])][:_TOP_ITEMS_PER_CLUSTER]
        for cluster, is_member in enumerate(membership)
    ]
    cluster_order = np.argsort(-(membership @ items.counts))
    return [items.ids.take(top_items[cluster]).to_pylist() for cluster in cluster_order if len(top_items[cluster])]


def read_titles(
    table: InputTable | None, item_column: IdColumn, title_column: str, item_keys: set[Any]
) -> dict[Any, str]:
    """Return the title of each of `item_keys` that has one in the item table."""
    if table is None or not item_keys or (title_field := find_field(table.schema, title_column)) is None:
        return {}
    id_column = IdColumn.from_schema(table.schema, item_column.name, "columns.item", "The item table")
    id_column = id_column.match_type(item_column, "The item table")
    requested_keys = pa.array(item_keys, item_column.key_type)
    title_name = title_field.name

    def collect_titles(batches: Iterator[pa.RecordBatch]) -> dict[Any, str]:
        titles: dict[Any, str] = {}
        for batch in batches:
            keys = id_column.encode_ids(batch[id_column.name])
            rows = np.flatnonzero(find_indices(keys, requested_keys) >= 0)
            entries = zip(keys.take(rows).to_pylist(), batch[title_name].take(rows).to_pylist(), strict=True)
            titles |= {key: str(title) for key, title in entries if title is not None}
        return titles

    return table.scan(list(dict.fromkeys([id_column.name, title_name])), collect_titles).reduce(lambda a, b: a | b)

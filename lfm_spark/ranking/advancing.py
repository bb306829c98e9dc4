"""Advancing a model by rows that are newer than it, without training: new items, popularity, trend and transitions."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.splits import get_timestamps
from lfm_spark.data.summary import ItemCatalog
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.ranking.model import TrainedModel

_DIRECTION_SHRINKAGE = 1.0  # added to the norm of a new item's summed users, so that few users give a short vector


@dataclass(frozen=True)
class _UserSums:
    """Sums of user vectors, for each new item and over all users who have a new row."""

    item_sums: np.ndarray  # float64 (new items, factors)
    item_weights: np.ndarray  # (new items,)
    total: np.ndarray  # (factors,)
    user_count: int

    def __add__(self, other: _UserSums) -> _UserSums:
        return _UserSums(*(value + vars(other)[name] for name, value in vars(self).items()))


def select_active_users(events: Events, newer_than: int) -> Events:
    """Return all events of the users who have one that is `newer_than` a timestamp."""
    return events.take_users(np.flatnonzero(events.sum_by_user(get_timestamps(events) > newer_than)))


def _count_new_pairs(events: Events, newer_than: int) -> ItemCatalog:
    """Return the items of the rows `newer_than` a timestamp, each with its number of first-time users."""
    is_new = get_timestamps(events) > newer_than
    has_new_row = np.bincount(events.item_indices[is_new], minlength=len(events.items)) > 0
    user_counts = np.bincount(events.item_indices[is_new & events.mark_pair_starts()], minlength=len(events.items))
    return ItemCatalog(events.items.filter(pa.array(has_new_row)), user_counts[has_new_row])


def _fold_in_items(model: TrainedModel, positives: PartitionedCollection[Events], ids: pa.Array) -> np.ndarray:
    """Return float32 (ids, factors): the direction in which each item's users differ from the active users' mean.

    That is the softmax's gradient at a zero vector, with the users fixed.
    """
    broadcast = model.factors.engine.broadcast((model.create_user_encoder(), ids))

    def sum_users(events: Events, trained: Embeddings) -> _UserSums:
        from scipy import sparse

        encoder, new_ids = broadcast.value
        users = encoder.encode_users(events, trained, trained_on=True)
        has_embedding = users.matrix.any(axis=1)
        pairs = events.reindex_items(new_ids).merge_duplicates()
        weights = np.ones(len(pairs.item_indices)) if pairs.weights is None else pairs.weights.astype(np.float64)
        item_users = sparse.csc_array((weights, pairs.item_indices, pairs.indptr), (len(new_ids), len(pairs.users)))
        total = users.matrix.sum(axis=0, dtype=np.float64)
        return _UserSums(item_users @ users.matrix, item_users @ has_embedding, total, int(has_embedding.sum()))

    sums = positives.zip_with(model.factors.users, sum_users).sum()
    broadcast.destroy()
    directions = sums.item_sums - np.outer(sums.item_weights, sums.total / (sums.user_count + 1))
    return np.asarray(
        directions / (np.linalg.norm(directions, axis=1, keepdims=True) + _DIRECTION_SHRINKAGE), np.float32
    )


def _admit_items(model: TrainedModel, positives: PartitionedCollection[Events], added: ItemCatalog) -> Embeddings:
    """Return the model's items with the users of `added` counted, and with those of `added` that it lacks."""
    items = model.factors.items
    new_ids = added.ids.filter(pa.array(find_indices(added.ids, items.ids) < 0))
    if len(new_ids):
        new_items = Embeddings.create_for_items(items.partition, new_ids, np.zeros(len(new_ids), np.int64))
        items = Embeddings.concatenate([items, replace(new_items, matrix=_fold_in_items(model, positives, new_ids))])
    return replace(items, counts=items.counts + added.get_popularity(items.ids))


def advance_model(model: TrainedModel, history: History) -> TrainedModel:
    """Return `model` as of the newest positive row of `history`. It is returned itself if there is no newer row.

    Only a blend that uses timestamps can be advanced. The result shares the cached collections of `model`.
    """
    blend = model.blend
    if not (blend and blend.statistics.activity and history.has_timestamps):
        return model
    from lfm_spark.features.builder import advance_item_statistics

    newer_than = blend.statistics.activity.newest_timestamp
    window_start = history.window_start
    active_users = history.events.map(
        lambda events: select_active_users(
            select_active_users(events, newer_than).select_positives(window_start), newer_than
        )
    )
    with active_users.cache("active users") as positives:
        added = positives.map(lambda events: _count_new_pairs(events, newer_than)).sum()
        if not len(added):
            return model
        items = _admit_items(model, positives, added)
        statistics = advance_item_statistics(history.engine, blend.statistics, positives, added.ids)
    statistics = replace(statistics, ids=items.ids)
    ids = history.ids.match_types(model.factors.ids, "The history")
    factors = replace(
        model.factors,
        ids=model.factors.ids._replace(item=replace(ids.item, name=model.factors.ids.item.name)),
        items=items,
    )
    return replace(model, factors=factors, blend=replace(blend, statistics=statistics))

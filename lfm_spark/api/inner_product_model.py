"""A model whose score is the plain inner product of two vectors, as in ALS, and its best users for each item."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import get_column, get_top_level_names
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.ids import find_indices, group_rows_by_partition, merge_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.factors import Factors
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.top_users import build_candidate_table, compute_merge_task_count, merge_candidate_tables
from lfm_spark.retrieval.top_k import score_by_inner_product, select_top_k

_MIN_SINGULAR_VALUE = 1e-9  # relative to the largest
_USER_LIST_NAME = "The list of users"


def _append_bias_columns(embeddings: Embeddings, mean: float) -> np.ndarray:
    """Return float64 (ids, factors + 2) vectors whose inner product includes `mean` and both biases."""
    ones = np.ones(len(embeddings.ids))
    bias_columns = (embeddings.bias, ones) if embeddings.is_item else (ones, embeddings.bias + mean)
    return np.column_stack([embeddings.matrix, *bias_columns])


def _compute_matrix_square_root(gram: np.ndarray) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return np.asarray(eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T)


def _compute_projections(user_gram: np.ndarray, item_gram: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (factors + 2, rank) maps from the user and the item vectors to the truncated SVD of their product."""
    user_root = _compute_matrix_square_root(user_gram)
    item_root = _compute_matrix_square_root(item_gram)
    left, singular_values, right = np.linalg.svd(user_root @ item_root)
    is_kept = singular_values[:rank] > _MIN_SINGULAR_VALUE * singular_values[0]
    scale = is_kept / np.sqrt(np.where(is_kept, singular_values[:rank], 1))
    return item_root @ right[:rank].T * scale, user_root @ left[:, :rank] * scale


def _replace_factors(embeddings: Embeddings, matrix: np.ndarray) -> Embeddings:
    """Return `embeddings` with the factors `matrix`, and with zero biases and optimizer state."""
    return replace(embeddings, matrix=matrix.astype(np.float32), state=np.zeros_like(embeddings.state))


def _add_zero_vectors(embeddings: Embeddings, ids: pa.Array) -> Embeddings:
    """Add a vector of zeros for each of `ids` that `embeddings` lack."""
    missing_ids = ids.filter(pa.array(find_indices(ids, embeddings.ids) < 0))
    if not len(missing_ids):
        return embeddings
    zeros = np.zeros(len(missing_ids), np.int64)
    matrix = np.zeros((len(missing_ids), embeddings.matrix.shape[1]), np.float32)
    added = Embeddings.create_uninitialized(embeddings.is_item, embeddings.partition, missing_ids, zeros, zeros)
    return Embeddings.concatenate([embeddings, replace(added, matrix=matrix)])


def remove_biases(model: TrainedModel) -> TrainedModel:
    """Return the nearest model of the same rank that has no mean, no biases and no history.

    It is the truncated SVD of the matrix of all scores, with each user and item weighted by its pair count. That needs
    only the two Gram matrices. Implicit scores are first centered for each user, which changes no list. With implicit
    feedback, the history's users and items that have no positive rating get zero vectors, as in MLlib.
    """
    factors = model.factors
    pair_count = model.metadata.pairs
    mean = factors.hyperparameters.mean
    is_implicit = not factors.hyperparameters.explicit

    def compute_gram(vectors: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.asarray(vectors.T * (counts / pair_count) @ vectors)

    item_vectors = _append_bias_columns(factors.items, mean)
    if is_implicit:
        item_vectors -= np.average(item_vectors, axis=0, weights=factors.items.counts)
    user_gram = factors.users.map(lambda users: compute_gram(_append_bias_columns(users, mean), users.counts)).sum()
    item_gram = compute_gram(item_vectors, factors.items.counts)
    user_projection, item_projection = _compute_projections(user_gram, item_gram, factors.hyperparameters.factors)
    users = factors.users.map(
        lambda users: _replace_factors(users, _append_bias_columns(users, mean) @ user_projection)
    )
    items = _replace_factors(factors.items, item_vectors @ item_projection)

    id_counts = {}
    if model.history and is_implicit:
        events = model.history.events
        users = users.zip_with(events, lambda embeddings, rows: _add_zero_vectors(embeddings, rows.users))
        item_ids = events.map(lambda rows: rows.items).reduce(lambda left, right: merge_sorted_ids([left, right]))
        items = _add_zero_vectors(items, item_ids)
        id_counts = {"users": events.map(lambda rows: len(rows.users)).sum(), "items": len(item_ids)}
    hyperparameters = factors.hyperparameters._replace(biased=False, mean=0.0, exponent=0.0)
    metadata = model.metadata.model_copy(update={"recipe": hyperparameters._asdict(), "rating_range": None} | id_counts)
    factors = replace(factors, users=users.cache("user factors"), items=items, hyperparameters=hyperparameters)
    return TrainedModel(factors, metadata)


def load_known_users(
    factors: Factors, table: InputTable, model_column: IdColumn
) -> PartitionedCollection[Interactions]:
    """Return the users of `table` that the model knows, without items. There may be none. The caller releases them."""
    partition_count = factors.users.partition_count
    no_items = factors.items.ids.take(pa.array([], pa.int32()))
    column = IdColumn.from_schema(table.schema, model_column.name, "columns.user", _USER_LIST_NAME)
    column = column.match_type(model_column, _USER_LIST_NAME)

    def partition_keys(batches: Iterator[pa.RecordBatch]) -> list[tuple[int, pa.Array]]:
        batch_keys = (column.encode_ids(get_column(batch, column.name)).drop_null().unique() for batch in batches)
        keys = merge_sorted_ids([pa.array([], column.key_type), *batch_keys])
        return list(enumerate(keys.take(rows) for rows in group_rows_by_partition(keys, partition_count)))

    def select_known_users(keys: pa.Array, trained: Embeddings) -> Interactions:
        known_keys = keys.filter(pa.array(find_indices(keys, trained.ids) >= 0))
        return Interactions.create_empty(trained.partition, known_keys, no_items)

    messages = table.scan(get_top_level_names(table.schema, [column.name]), partition_keys)
    with messages.shuffle(iter, lambda _, keys: merge_sorted_ids(keys), partition_count) as requested:
        return requested.zip_with(factors.users, select_known_users).cache(_USER_LIST_NAME)


def select_top_users(factors: Factors, item_indices: np.ndarray, n: int) -> PartitionedCollection[Interactions]:
    """Return the `n` best users for each of `item_indices`, as transposed lists. The caller releases them."""
    task_count = compute_merge_task_count(len(item_indices), n, factors.users.partition_count)
    item_slices = [factors.items.take_rows(rows) for rows in np.array_split(item_indices, task_count)]
    items_by_task = factors.engine.broadcast(item_slices)

    def send_candidates(users: Embeddings) -> Iterator[tuple[int, pa.Table]]:
        user_indices = np.arange(len(users.ids), dtype=np.int32)
        for task, items in enumerate(items_by_task.value):
            blocks = score_by_inner_product(items.matrix, users.matrix, user_indices)
            top_users = select_top_k(blocks, len(items.ids), min(n, len(user_indices)))
            yield task, build_candidate_table(top_users, users.ids)

    def merge_candidates(task: int, tables: list[pa.Table]) -> Interactions:
        return merge_candidate_tables(task, tables, items_by_task.value[task].ids, n)

    with factors.users.shuffle(send_candidates, merge_candidates, task_count) as lists:
        return lists.cache("lists")

"""Fold-in: fitting the embeddings of new and changed users against fixed item embeddings."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lfm_spark.data.id_index import IdIndex, build_id_index
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import compute_sampling_weights
from lfm_spark.kernels.optimizer_state import BIAS
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss
from lfm_spark.models.losses.base import FixedItems, FoldInFunction, Positives


@dataclass(frozen=True)
class FoldIn:
    """A user's result depends only on that user's history and the model. It is immutable, so threads may share it."""

    item_index: IdIndex
    fit_users: FoldInFunction

    def __call__(self, pairs: Interactions) -> Embeddings:
        """Return each user's embedding in scoring units. Unknown items are ignored; without any other, it is 0."""
        if len(pairs.items) > len(pairs.item_indices):  # look up only the items in use
            used_indices, item_indices = np.unique(pairs.item_indices, return_inverse=True)
            pairs = replace(pairs, items=pairs.items.take(used_indices), item_indices=item_indices)
        catalog_indices = self.item_index.find_indices(pairs.items).astype(np.int64)
        pairs = pairs.filter_rows(catalog_indices[pairs.item_indices] >= 0)
        weights = np.ones(len(pairs.item_indices)) if pairs.weights is None else pairs.weights
        histories = Positives(
            np.array(pairs.indptr, np.int64), catalog_indices[pairs.item_indices], weights.astype(np.float32)
        )
        matrix, bias = self.fit_users(histories, pairs.values)
        users = Embeddings.create_for_users(pairs)
        users.state[:, BIAS] = bias
        return replace(users, matrix=matrix)


def build_fold_in(items: Embeddings, hyperparameters: Hyperparameters) -> FoldIn:
    """Prepare the fold-in for `items`, in scoring units. Unlike a call of the result, this is linear in the catalog."""
    matrix = np.ascontiguousarray(items.matrix, np.float32).view()
    matrix.flags.writeable = False  # Numba compiles for each kind of array, and Arrow's are read-only
    sampling_weights = compute_sampling_weights(items.counts, hyperparameters.exponent)
    fixed_items = FixedItems(matrix, items.get_learned_bias(hyperparameters), sampling_weights)
    return FoldIn(build_id_index(items.ids), get_loss(hyperparameters).create_fold_in(fixed_items))

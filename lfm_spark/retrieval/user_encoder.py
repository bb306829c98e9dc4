"""Choosing each user's embedding: the trained one if the history is unchanged, or else a fold-in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.retrieval.fold_in import FoldIn, build_fold_in
from lfm_spark.retrieval.lists import FOLD_IN, MODEL, POPULAR
from lfm_spark.retrieval.scorer import UserEmbeddings


def _mark_unchanged_users(pairs: Interactions, trained: Embeddings, trained_rows: np.ndarray) -> np.ndarray:
    """Return a (users,) mask of those whose `pairs` are the ones that their row of `trained` was fitted to."""
    is_unchanged = trained_rows >= 0
    trained_hashes = trained.history_hashes[trained_rows[is_unchanged]]
    is_unchanged[is_unchanged] = trained_hashes == pairs.hash_histories()[is_unchanged]
    return np.asarray(is_unchanged & (pairs.counts > 0))


@dataclass(frozen=True)
class UserEncoder:
    """Embeds users against fixed `items`, which were trained on the events from `window_start` to `max_timestamp`."""

    items: Embeddings
    hyperparameters: Hyperparameters
    window_start: int | None = None  # microseconds since 1970, as is `max_timestamp`
    max_timestamp: int | None = None

    @cached_property
    def _fold_in(self) -> FoldIn:
        return build_fold_in(self.items, self.hyperparameters)

    def _copy_trained_rows(self, positives: Events, trained: Embeddings, trained_rows: np.ndarray) -> UserEmbeddings:
        """Return the (users,) `trained_rows` of `trained`. A user whose row is -1 has no embedding."""
        is_trained = trained_rows >= 0
        matrix = np.zeros((len(trained_rows), self.items.matrix.shape[1]), np.float32)
        matrix[is_trained] = trained.matrix[trained_rows[is_trained]]
        bias = np.zeros(len(trained_rows), np.float32)
        bias[is_trained] = trained.bias[trained_rows[is_trained]]
        return UserEmbeddings(positives, matrix, bias, np.where(is_trained, MODEL, POPULAR).astype(np.uint8))

    def _drop_events_before_window(self, events: Events) -> Events:
        """Drop the events before `window_start`, except those of users who have no later one."""
        if self.window_start is None or events.timestamps is None:
            return events
        is_in_window = events.timestamps >= self.window_start
        return events.filter_rows(is_in_window | (events.sum_by_user(is_in_window) == 0)[events.user_indices])

    def encode_users(self, events: Events, trained: Embeddings, trained_on: bool = False) -> UserEmbeddings:
        """Return the embeddings of the users of `events`.

        With `trained_on`, every user in `trained` keeps that embedding. Set it if the model was fitted on `events`,
        or if no history is available and `events` are empty.
        """
        positives = events.reindex_items(self.items.ids).select_positives()
        trained_rows = find_indices(events.users, trained.ids)
        if not trained_on and (trained_rows >= 0).any():
            is_unchanged = _mark_unchanged_users(positives.get_training_pairs(self.window_start), trained, trained_rows)
            trained_rows = np.where(is_unchanged, trained_rows, -1)
        embeddings = self._copy_trained_rows(positives, trained, trained_rows)
        if len(fold_in_users := np.flatnonzero((trained_rows < 0) & (positives.counts > 0))):
            histories = self._drop_events_before_window(positives.take_users(fold_in_users))
            fitted = self._fold_in(histories.merge_duplicates())
            embeddings.matrix[fold_in_users] = fitted.matrix
            embeddings.bias[fold_in_users] = fitted.bias
            embeddings.sources[fold_in_users] = FOLD_IN
        return embeddings

    def mark_changed_users(self, events: Events, trained: Embeddings) -> np.ndarray:
        """Return a (users,) mask of those whose list may differ from the one that the model's own history gives."""
        known = events.filter_items(self.items.ids)
        trained_rows = find_indices(events.users, trained.ids)
        pairs = known.get_training_pairs(self.window_start)
        is_changed = ~_mark_unchanged_users(pairs, trained, trained_rows)
        if known.timestamps is not None and self.max_timestamp is not None:
            is_inactive = (trained_rows < 0) & (pairs.counts == 0) & (known.counts > 0)
            has_new_events = known.sum_by_user(known.timestamps > self.max_timestamp) > 0
            return np.asarray((is_changed & ~is_inactive) | has_new_events)
        if known.is_positive is not None:  # without timestamps, any negative event may be new
            is_changed |= known.sum_by_user(~known.is_positive) > 0
        return is_changed

"""All input rows of one user partition, and the training pairs and seen pairs that derive from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from lfm_spark.data.interactions import Interactions


@dataclass(frozen=True)
class Events(Interactions):
    """`Interactions` with an entry for every input row, so that a pair may repeat, oldest first.

    `weights` are per row: the weight of the event type times the amount.
    """

    is_positive: np.ndarray | None = None  # whether a row is trainable: a positive, or a rating. None means all.
    is_seen: np.ndarray | None = None  # whether a row keeps its item out of the user's list. None means all.
    basket_hashes: np.ndarray | None = None  # int64, of `columns.basket`; see `data.baskets`

    # In ascending priority for the order of a pair's rows, so that baskets do not reorder any other array.
    ARRAYS: ClassVar[tuple[str, ...]] = ("basket_hashes", *Interactions.ARRAYS, "is_positive", "is_seen")

    def mark_pair_starts(self) -> np.ndarray:
        """Return a boolean (rows,) mask of the first row of each pair."""
        is_first = np.ones(len(self.item_indices) + 1, bool)
        np.not_equal(self.item_indices[1:], self.item_indices[:-1], out=is_first[1:-1])
        is_first[self.indptr] = True
        return is_first[:-1]

    def select_positives(self, window_start: int | None = None) -> Events:
        """Return the trainable rows from the timestamp `window_start` on, keeping every user."""
        is_kept = self.is_positive
        if window_start is not None and self.timestamps is not None:
            is_in_window = self.timestamps >= window_start
            is_kept = is_in_window if is_kept is None else is_kept & is_in_window
        return self if is_kept is None else self.filter_rows(is_kept)

    def get_training_pairs(self, window_start: int | None = None) -> Interactions:
        """Return the distinct pairs that a model trains on, keeping every user."""
        return self.select_positives(window_start).merge_duplicates()

    def get_seen_pairs(self) -> Interactions:
        """Return the distinct pairs that lists exclude, whatever their rating or age, keeping every user."""
        rows = Events(self.partition, self.users, self.items, self.indptr, self.item_indices)
        return (rows if self.is_seen is None else rows.filter_rows(self.is_seen)).merge_duplicates()

    def merge_duplicates(self) -> Interactions:
        """Return one entry per pair, with its damped weight and its first timestamp.

        With ratings, a pair has its latest timestamp and rating instead. Tied ratings are averaged.
        """
        is_first = self.mark_pair_starts()
        pairs = Interactions(self.partition, self.users, self.items, self.indptr, self.item_indices)
        if is_first.all():
            weights = None if self.weights is None else damp_weights(self.weights)
            return replace(pairs, values=self.values, timestamps=self.timestamps, weights=weights)
        starts = np.flatnonzero(is_first)
        values = None
        timestamps = None
        weights = None
        if self.timestamps is not None:
            timestamps = (
                self.timestamps[starts] if self.values is None else np.maximum.reduceat(self.timestamps, starts)
            )
        if self.values is not None:
            is_latest = np.ones(len(is_first))
            if timestamps is not None:
                is_latest *= self.timestamps == np.repeat(timestamps, np.diff(starts, append=len(is_first)))
            sums = np.add.reduceat(self.values * is_latest, starts)
            values = (sums / np.add.reduceat(is_latest, starts)).astype(np.float32)
        if self.weights is not None:
            weights = damp_weights(np.add.reduceat(self.weights.astype(np.float64), starts))
        indptr = np.searchsorted(starts, self.indptr)
        item_indices = self.item_indices[starts]
        return replace(
            pairs, indptr=indptr, item_indices=item_indices, values=values, timestamps=timestamps, weights=weights
        )


def damp_weights(weights: np.ndarray) -> np.ndarray:
    """Return log2(1 + weights) as float32, so that a pair's summed weight of 1 stays 1 and 1,000 becomes 10."""
    return np.asarray(np.log2(1 + weights.astype(np.float64)), np.float32)

"""Train and test split rules. Whether a row is held out depends only on ids, timestamps and the seed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import hash_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.kernels.hashing import mix_bits, to_uniform

SplitRule = Callable[[Events], np.ndarray]  # whether each row is held out

_MAX_TIMESTAMP = np.iinfo(np.int64).max


def hash_pairs_to_uniform(pairs: Interactions, seed: np.uint64) -> np.ndarray:
    """Return a number in [0, 1) for each entry, which is the same for all the rows of a pair."""
    user_hashes = mix_bits(hash_ids(pairs.users) ^ seed)
    return to_uniform(mix_bits(user_hashes[pairs.user_indices] ^ hash_ids(pairs.items)[pairs.item_indices]))


def get_timestamps(pairs: Interactions) -> np.ndarray:
    assert pairs.timestamps is not None
    return pairs.timestamps


def mark_targets(events: Events, only_seen: bool) -> np.ndarray:
    """Return a boolean mask of positive events. If `only_seen` is true, keep only the types in `events.seen`."""
    is_target = np.ones(len(events.item_indices), bool) if events.is_positive is None else events.is_positive
    return is_target & events.is_seen if only_seen and events.is_seen is not None else is_target


def create_random_split(low: float, high: float, seed: np.uint64) -> SplitRule:
    """Return a rule that holds out all rows of the pairs whose `hash_pairs_to_uniform` is in [low, high)."""

    def mark_held_out(events: Events) -> np.ndarray:
        uniforms = hash_pairs_to_uniform(events, seed)
        return np.asarray((low <= uniforms) & (uniforms < high))

    return mark_held_out


@dataclass(frozen=True)
class TimeSplit:
    """The rule of a split by time. It applies to rows, so a pair may be in both the train and the test set."""

    cutoff: int  # the last timestamp to train on, in microseconds since 1970

    def __call__(self, events: Events) -> np.ndarray:
        return get_timestamps(events) > self.cutoff


def create_time_split(timestamp: int) -> TimeSplit:
    """Return a rule that holds out the rows later than `timestamp`."""
    return TimeSplit(timestamp)


def create_last_n_split(n: int, seed: np.uint64, only_seen: bool = False) -> SplitRule:
    """Return a rule that holds out each user's last `n` target pairs, always leaving one to train on.

    Ties in time are broken at random. The user's later events are held out too, since they would leak the future.
    """

    def mark_held_out(events: Events) -> np.ndarray:
        timestamps = get_timestamps(events)
        is_target = mark_targets(events, only_seen)
        pair_indices = np.cumsum(events.mark_pair_starts()) - 1
        targets = events.filter_rows(is_target)
        pairs = targets.merge_duplicates()
        order = np.lexsort((hash_pairs_to_uniform(pairs, seed), get_timestamps(pairs), pairs.user_indices))
        test_pairs = order[pairs.positions >= np.maximum(pairs.counts - n, 1)[pairs.user_indices]]
        test_timestamps = get_timestamps(pairs)[test_pairs]

        user_cutoffs = np.full(len(events.users), _MAX_TIMESTAMP)
        np.minimum.at(user_cutoffs, pairs.user_indices[test_pairs], test_timestamps)
        # A view before a held-out purchase stays in training. An earlier rating of a held-out item does not.
        first_rows = np.flatnonzero(is_target)[targets.mark_pair_starts()][test_pairs]
        pair_cutoffs = np.full(len(timestamps), _MAX_TIMESTAMP)
        pair_cutoffs[pair_indices[first_rows]] = timestamps[first_rows]
        is_after_user_cutoff = timestamps > user_cutoffs[events.user_indices]
        return np.asarray((timestamps >= pair_cutoffs[pair_indices]) | is_after_user_cutoff)

    return mark_held_out


def create_last_row_split(seed: np.uint64, only_seen: bool = False) -> SplitRule:
    """Return a rule that holds out each user's last target row, which may repeat a pair, and any later event.

    Ties in time are broken at random. A user keeps at least one target row.
    """

    def mark_held_out(events: Events) -> np.ndarray:
        timestamps = get_timestamps(events)
        is_target = mark_targets(events, only_seen)
        has_rows = events.counts > 0

        def spread_maximum(values: np.ndarray) -> np.ndarray:
            return np.repeat(np.maximum.reduceat(values, events.indptr[:-1][has_rows]), events.counts[has_rows])

        cutoffs = spread_maximum(np.where(is_target, timestamps, NULL_TIMESTAMP))
        tie_breakers = np.where(timestamps == cutoffs, hash_pairs_to_uniform(events, seed), -1)
        is_last = tie_breakers == spread_maximum(np.where(is_target, tie_breakers, -1))
        is_held_out = (is_last & (timestamps == cutoffs)) | (timestamps > cutoffs)
        return np.asarray(is_held_out & np.repeat(events.sum_by_user(is_target & ~is_held_out) > 0, events.counts))

    return mark_held_out


def sample_user_mask(pairs: Interactions, fraction: float) -> np.ndarray:
    """Return a boolean (users,) mask that selects a fixed `fraction` of all users by their hashes."""
    return np.asarray(to_uniform(mix_bits(hash_ids(pairs.users))) < fraction)

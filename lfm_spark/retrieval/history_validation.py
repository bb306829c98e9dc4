"""Rejecting a history that is unrelated to the model's training history, or only part of it."""

from __future__ import annotations

from collections import Counter

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.errors import InputError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.retrieval.user_encoder import UserEncoder

_MIN_USERS = 10  # a smaller history is a request for those users, not evidence about the table


def count_history_differences(user_encoder: UserEncoder, events: Events, trained: Embeddings) -> Counter[str]:
    """Count the differences between one partition's `events` and the pairs that `trained` was fitted to."""
    positives = events.select_positives(user_encoder.window_start)
    known = positives.filter_items(user_encoder.items.ids)
    counts = Counter(users=len(events.users), rows=len(positives.item_indices), known_rows=len(known.item_indices))
    if known.timestamps is not None and user_encoder.max_timestamp is not None:
        # Events after training must not offset missing ones.
        known = known.filter_rows(known.timestamps <= user_encoder.max_timestamp)
    trained_rows = find_indices(events.users, trained.ids)
    is_trained = trained_rows >= 0
    trained_counts = trained.counts[trained_rows[is_trained]]
    current_counts = known.sum_by_user(known.mark_pair_starts())[is_trained]
    missing_counts = np.maximum(trained_counts - current_counts, 0)
    counts.update(trained_users=len(trained_counts), incomplete_users=int((missing_counts > 0).sum()))
    counts.update(trained_pairs=int(trained_counts.sum()), missing_pairs=int(missing_counts.sum()))
    return counts


def require_complete_history(counts: Counter[str], max_drop: float) -> None:
    """Raise InputError if the summed result of `count_history_differences` exceeds the fraction `max_drop`."""
    override_hint = "If that is intended, set gate.max_drop=1 (in Python, max_drop=1)."
    if counts["users"] >= _MIN_USERS and counts["known_rows"] < counts["rows"] * (1 - max_drop) / 2:
        raise InputError(
            f"The history is not this model's: it knows the items of only {counts['known_rows']:,} of the "
            f"{counts['rows']:,} rows. Check the input and its item column, or train again. {override_hint}"
        )
    user_count = counts["incomplete_users"]
    pair_count = counts["missing_pairs"]
    exceeds_user_limit = user_count >= _MIN_USERS and user_count > max_drop * counts["trained_users"]
    if exceeds_user_limit and pair_count > counts["trained_pairs"] * max_drop / 6:
        raise InputError(
            f"The history is only part of the model's: {user_count:,} users lack {pair_count:,} pairs that it trained "
            f"on, which would be recommended again. Give each user's whole history. {override_hint}"
        )

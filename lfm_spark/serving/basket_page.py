"""The basket page of a model in memory."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lfm_spark.data.baskets import BASKET_REMEDY, has_basket_keys
from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.errors import InputError
from lfm_spark.ranking.basket_page import BasketPage, build_basket_page
from lfm_spark.retrieval.user_encoder import UserEncoder
from lfm_spark.serving.user_lookup import PairsByUser


def _iterate_latest_events(stored: PairsByUser[Events], refreshed: PairsByUser[Events] | None) -> Iterator[Events]:
    """Yield every user's rows once: from `refreshed` if it has the user, or else from `stored`."""
    if refreshed is None:
        yield from stored.partitions
        return
    for events, changed in zip(stored.partitions, refreshed.partitions, strict=True):
        yield events.take_users(np.flatnonzero(find_indices(events.users, changed.users) < 0))
        yield changed


def load_basket_page(
    encoder: UserEncoder, stored: PairsByUser[Events] | None, refreshed: PairsByUser[Events] | None
) -> BasketPage:
    """Index the latest baskets, for the catalog and the training window of `encoder`."""
    if not (stored and has_basket_keys(stored.partitions[0])):
        raise InputError(f"basket= needs a model that stores baskets, and this one does not. {BASKET_REMEDY}")
    positives = [events.select_positives(encoder.window_start) for events in _iterate_latest_events(stored, refreshed)]
    factor_count = 0 if encoder.hyperparameters.explicit else None  # those of ratings do not predict what is chosen
    return build_basket_page(positives, encoder.items.matrix[:, :factor_count])

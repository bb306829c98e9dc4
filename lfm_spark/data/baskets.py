"""Baskets: the rows of a user that share a value of `columns.basket`, or else a timestamp."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import is_text
from lfm_spark.data.events import Events
from lfm_spark.data.ids import hash_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.values import trim_text

NO_BASKET = NULL_TIMESTAMP  # the hash of a missing basket id
BASKET_REMEDY = (
    "Train with columns.basket, the column of order ids. Without it, a basket is a user's rows with one timestamp; "
    "a model without a blend stores timestamps if it is trained with similar.by=basket."
)


def hash_basket_ids(ids: pa.Array) -> np.ndarray:
    """Return the int64 hash of each id of any scalar type, or `NO_BASKET` for one that is null, NaN or blank."""
    if is_text(ids.type):
        ids = trim_text(ids)
    elif pa.types.is_floating(ids.type):
        ids = pc.if_else(pc.is_nan(ids), None, ids)
    elif pa.types.is_temporal(ids.type):
        ids = ids.view(pa.int64() if ids.type.bit_width == 64 else pa.int32())
    if not (pa.types.is_integer(ids.type) or pa.types.is_binary(ids.type) or pa.types.is_fixed_size_binary(ids.type)):
        ids = ids.cast(pa.string())
    encoded = ids.dictionary_encode()
    hashes = np.append(hash_ids(encoded.dictionary).view(np.int64), NO_BASKET)
    return np.asarray(hashes[encoded.indices.fill_null(-1).to_numpy()])


def has_basket_keys(events: Events) -> bool:
    return events.basket_hashes is not None or events.timestamps is not None


def split_into_baskets(events: Events) -> Interactions:
    """Return the distinct items of each basket, with their timestamps. A basket takes the place of a user.

    `users` has each basket's user, so a key may repeat. A row with no basket id and no timestamp is a basket by itself.
    """
    keys = np.full(len(events.item_indices), NO_BASKET) if events.timestamps is None else events.timestamps
    if events.basket_hashes is not None:
        keys = np.where(events.basket_hashes == NO_BASKET, keys, events.basket_hashes)
    user_indices = events.user_indices
    order = np.lexsort((keys, user_indices))  # stable, so that each basket's items ascend
    keys = keys[order]
    is_start = keys == NO_BASKET
    is_start[1:] |= keys[1:] != keys[:-1]
    is_start[events.indptr[:-1][events.counts > 0]] = True
    starts = np.flatnonzero(is_start)
    return Events(
        partition=events.partition,
        users=events.users.take(user_indices[starts]),
        items=events.items,
        indptr=np.append(starts, len(order)),
        item_indices=events.item_indices[order],
        timestamps=None if events.timestamps is None else events.timestamps[order],
    ).merge_duplicates()

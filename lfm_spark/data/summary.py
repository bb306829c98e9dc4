"""The totals and the item catalog of a set of pairs, which are small enough for the driver."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import hash_ids, merge_sorted_ids, search_sorted_ids
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.kernels.hashing import mix_bits

MANY_USERS = 60_000
_SHORT_HISTORY_LENGTH = 16  # pairs


@dataclass(frozen=True)
class ItemCatalog:
    """The ascending item keys, which define the item indices, and each item's number of distinct users."""

    ids: pa.Array
    popularity: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: ItemCatalog) -> ItemCatalog:
        ids = merge_sorted_ids([self.ids, other.ids])
        popularity = np.zeros(len(ids), np.int64)
        for catalog in (self, other):
            popularity[search_sorted_ids(catalog.ids, ids)] += catalog.popularity
        return ItemCatalog(ids, popularity)

    def zero_popularity(self) -> ItemCatalog:
        return ItemCatalog(self.ids, np.zeros_like(self.popularity))

    def get_popularity(self, ids: pa.Array) -> np.ndarray:
        """Return the user count of each of `ids`, or 0 for an unknown item."""
        return np.asarray(np.append(self.popularity, 0)[search_sorted_ids(ids, self.ids)])


def compute_sampling_weights(popularity: np.ndarray, exponent: float) -> np.ndarray:
    """Return each item's unnormalized float64 probability of being sampled as a negative, by either method."""
    return np.where(popularity > 0, popularity.astype(np.float64) ** exponent, 0)


@dataclass(frozen=True)
class DatasetSummary:
    """Statistics of a set of pairs. `+` merges those of disjoint sets of users."""

    catalog: ItemCatalog
    user_count: int
    pair_count: int
    digest: int  # the same for the same pairs, however they are partitioned
    max_timestamp: int
    # Of the values:
    mean: float
    squared_deviation_sum: float  # from the mean
    min_value: float
    max_value: float

    @property
    def has_many_short_histories(self) -> bool:
        """Whether the work for each user, which is the same however few pairs it has, dominates a large fit."""
        return self.user_count > MANY_USERS and self.pair_count < _SHORT_HISTORY_LENGTH * self.user_count

    @staticmethod
    def from_interactions(pairs: Interactions) -> DatasetSummary:
        popularity = np.bincount(pairs.item_indices, minlength=len(pairs.items))
        is_active = pairs.counts > 0
        digest = mix_bits(pairs.hash_histories().view(np.uint64) ^ hash_ids(pairs.users))[is_active].sum()
        values = np.ones(min(len(pairs.item_indices), 1)) if pairs.values is None else pairs.values.astype(np.float64)
        mean = float(values.mean()) if len(values) else 0.0
        max_timestamp = NULL_TIMESTAMP if pairs.timestamps is None else pairs.timestamps.max(initial=NULL_TIMESTAMP)
        return DatasetSummary(
            ItemCatalog(pairs.items.filter(pa.array(popularity > 0)), popularity[popularity > 0]),
            user_count=int(is_active.sum()),
            pair_count=len(pairs.item_indices),
            digest=int(digest),
            max_timestamp=int(max_timestamp),
            mean=mean,
            squared_deviation_sum=float(np.square(values - mean).sum()),
            min_value=float(values.min(initial=np.inf)),
            max_value=float(values.max(initial=-np.inf)),
        )

    def __add__(self, other: DatasetSummary) -> DatasetSummary:
        pair_count = self.pair_count + other.pair_count
        delta = other.mean - self.mean
        other_fraction = other.pair_count / max(pair_count, 1)
        between_sum = delta * delta * self.pair_count * other_fraction
        return DatasetSummary(
            self.catalog + other.catalog,
            user_count=self.user_count + other.user_count,
            pair_count=pair_count,
            digest=(self.digest + other.digest) % 2**64,
            max_timestamp=max(self.max_timestamp, other.max_timestamp),
            mean=self.mean + delta * other_fraction,
            squared_deviation_sum=self.squared_deviation_sum + other.squared_deviation_sum + between_sum,
            min_value=min(self.min_value, other.min_value),
            max_value=max(self.max_value, other.max_value),
        )

"""Decayed trending and decayed frequency, in NumPy. They share no code with the package that they are compared with."""

from collections.abc import Hashable, Iterable
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.list_metrics import ItemLists, ItemSets, group_item_lists

LIST_LENGTH = 10


def select_top_items(ranking: Iterable[Hashable], excluded: set[Hashable]) -> list[Hashable]:
    """Return the first `LIST_LENGTH` items of `ranking` that are not `excluded`."""
    return list(islice((item for item in ranking if item not in excluded), LIST_LENGTH))


def _sort_by_decayed_count(rows: pa.Table, keys: list[str], half_life: float) -> pa.Table:
    """Return the distinct `keys` of `rows`, by descending decayed row count. `half_life` is in seconds."""
    timestamps = rows["timestamp"].to_numpy()
    weights = np.exp2(-np.minimum((timestamps.max() - timestamps) / half_life, 1000))
    counts = rows.select(keys).append_column("weight", [weights]).group_by(keys).aggregate([("weight", "sum")])
    return counts.sort_by([("weight_sum", "descending"), ("item_id", "ascending")])


def rank_trending_items(train: pa.Table, half_life: float) -> list[Hashable]:
    """Rank the items by their decayed row count. `half_life` is in seconds."""
    return _sort_by_decayed_count(train, ["item_id"], half_life)["item_id"].to_pylist()


def build_trending_lists(train: pa.Table, users: Iterable[Hashable], excluded: ItemSets, half_life: float) -> ItemLists:
    ranking = rank_trending_items(train, half_life)
    return {user: select_top_items(ranking, excluded.get(user, set())) for user in users}


def build_frequency_lists(
    train: pa.Table, users: Iterable[Hashable], excluded: ItemSets, half_life: float
) -> ItemLists:
    """List each user's own items by their decayed row count. Trending items fill a short list."""
    users = list(users)
    own_rows = train.filter(pc.field("user_id").isin(users))
    histories = group_item_lists(_sort_by_decayed_count(own_rows, ["user_id", "item_id"], half_life))
    trending = rank_trending_items(train, half_life)[:200]
    return {
        user: select_top_items(dict.fromkeys(chain(histories[user], trending)), excluded.get(user, set()))
        for user in users
    }

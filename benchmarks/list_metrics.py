"""Quality metrics of recommendation lists. They share no code with the package that they evaluate."""

import math
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ItemLists = dict[Hashable, list[Hashable]]  # by user id
ItemSets = dict[Hashable, set[Hashable]]  # by user id


def group_item_lists(rows: pa.Table) -> ItemLists:
    """Return each user's items, in row order."""
    lists = defaultdict(list)
    for user, item in zip(rows["user_id"].to_pylist(), rows["item_id"].to_pylist(), strict=True):
        lists[user].append(item)
    return dict(lists)


def group_item_sets(rows: pa.Table) -> ItemSets:
    return {user: set(items) for user, items in group_item_lists(rows).items()}


def read_recommendations(path: Path) -> ItemLists:
    """Read each user's items from a Parquet table of recommendations, in rank order."""
    return group_item_lists(pq.read_table(path).sort_by("rank"))


def find_relevant_items(test: pa.Table, train: pa.Table, excluded: ItemSets) -> ItemSets:
    """Return the test items that are not `excluded`, for each user who has such an item and a training row."""
    train_users = set(train["user_id"].to_pylist())
    relevant = {user: items - excluded.get(user, set()) for user, items in group_item_sets(test).items()}
    return {user: items for user, items in relevant.items() if items and user in train_users}


def compute_ndcg(lists: ItemLists, relevant: ItemSets, n: int = 10) -> np.ndarray:
    """Compute NDCG@n with binary gains for each user of `relevant`, as a float64 array in its order."""
    discounts = [1 / math.log2(rank + 2) for rank in range(n)]
    values = []
    for user, items in relevant.items():
        dcg = sum(discount for discount, item in zip(discounts, lists.get(user, []), strict=False) if item in items)
        values.append(dcg / sum(discounts[: len(items)]))
    return np.array(values)


def compute_recall(lists: ItemLists, relevant: ItemSets) -> np.ndarray:
    """Compute the recall for each user of `relevant`, as a float64 array in its order."""
    return np.array([len(items.intersection(lists.get(user, []))) / len(items) for user, items in relevant.items()])


def format_mean(values: np.ndarray) -> str:
    return f"{values.mean():.4f}"


def format_mean_and_error(values: np.ndarray) -> str:
    return f"{format_mean(values)} ± {values.std(ddof=1) / math.sqrt(len(values)):.4f}"

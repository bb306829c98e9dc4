"""Merging each user partition's best users for an item into the best of all partitions."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import compute_offsets
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.retrieval.lists import RankedLists

_ROWS_PER_MERGE_TASK = 4_000_000


def compute_merge_task_count(item_count: int, n: int, partition_count: int) -> int:
    """Return the number of tasks to divide the items among, if each partition sends `n` users for each item."""
    return max(min(-(-item_count * n * partition_count // _ROWS_PER_MERGE_TASK), item_count), 1)


def build_candidate_table(top_users: CsrMatrix, user_keys: pa.Array) -> pa.Table:
    """Convert one partition's (items, users) scores to rows of `item` (the row index), `user` (the key) and `score`."""
    item_indices = np.repeat(np.arange(len(top_users.indptr) - 1), np.diff(top_users.indptr))
    return pa.table({"item": item_indices, "user": user_keys.take(top_users.indices), "score": top_users.values})


def merge_candidate_tables(task: int, tables: list[pa.Table], item_keys: pa.Array, n: int) -> RankedLists:
    """Return the `n` best users for each of `item_keys`. Ties go to the lower user key.

    The result is transposed: its `users` are the items, and its `items` are the users.
    """
    rows = pa.concat_tables(tables).sort_by([("item", "ascending"), ("score", "descending"), ("user", "ascending")])
    item_indices = rows["item"].to_numpy()
    counts = np.bincount(item_indices, minlength=len(item_keys))
    rows = rows.filter(np.arange(len(rows)) - compute_offsets(counts)[item_indices] < n)
    users = rows["user"].combine_chunks().dictionary_encode()
    indptr = compute_offsets(np.minimum(counts, n))
    return RankedLists(task, item_keys, users.dictionary, indptr, users.indices.to_numpy(), rows["score"].to_numpy())

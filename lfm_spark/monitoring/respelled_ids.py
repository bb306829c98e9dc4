"""Counting text ids that differ from an older id only by letter case, whitespace or leading zeros."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import group_rows_by_partition
from lfm_spark.data.splits import get_timestamps
from lfm_spark.datasets.history import History
from lfm_spark.monitoring.input_overview import compute_first_timestamps
from lfm_spark.rules.validation import normalize_ids

EXAMPLE_COUNT = 3
_MIN_FRACTION = 0.05  # of the new ids
_MIN_RATIO = 3  # to the count that the older ids predict
_MIN_Z = 4


@dataclass(frozen=True)
class RespelledIds:
    """`+` merges the counts of sets that share no normalized id."""

    old_count: int
    old_respelled_count: int
    new_count: int
    new_respelled_count: int
    examples: list[tuple[str, str]]  # (new id, older id)

    def __add__(self, other: RespelledIds) -> RespelledIds:
        total = RespelledIds(*(value + vars(other)[name] for name, value in vars(self).items()))
        return replace(total, examples=sorted(total.examples)[:EXAMPLE_COUNT])

    def exceeds_chance(self) -> bool:
        """Return whether far more new ids than old ones are respelled. Case-sensitive ids can collide by chance."""
        expected = self.new_count * self.old_respelled_count / max(self.old_count, 1)
        limit = max(_MIN_RATIO * expected + _MIN_Z * (expected + 1) ** 0.5, _MIN_FRACTION * self.new_count)
        return bool(self.new_respelled_count > limit)


def count_respelled_ids(ids: pa.Array, first_timestamps: np.ndarray, new_from: int) -> RespelledIds:
    """Count the distinct `ids`. Those with a first timestamp from `new_from` on are new."""
    order = np.argsort(first_timestamps, kind="stable")
    ids = ids.take(order)
    groups = normalize_ids(ids)[-1].dictionary_encode().indices.to_numpy()
    oldest_spellings = np.unique(groups, return_index=True)[1][groups]
    is_respelled = oldest_spellings != np.arange(len(ids))
    old_count = int(np.searchsorted(first_timestamps[order], new_from))
    rows = old_count + np.flatnonzero(is_respelled[old_count:])
    pairs = pa.table({"new": ids.take(rows), "older": ids.take(oldest_spellings[rows])}).sort_by("new")
    examples = [(pair["new"], pair["older"]) for pair in pairs.slice(0, EXAMPLE_COUNT).to_pylist()]
    return RespelledIds(old_count, int(is_respelled[:old_count].sum()), len(ids) - old_count, len(rows), examples)


def count_respelled_users(history: History, new_from: int) -> RespelledIds:
    """Do `count_respelled_ids` inside the tasks, after a shuffle that brings an id's spellings together."""
    partition_count = history.partition_count

    def send_users(events: Events) -> Iterator[tuple[int, tuple[pa.Array, np.ndarray]]]:
        first_timestamps = compute_first_timestamps(events.user_indices, get_timestamps(events), len(events.users))
        for index, rows in enumerate(group_rows_by_partition(normalize_ids(events.users)[-1], partition_count)):
            yield index, (events.users.take(rows), first_timestamps[rows])

    def count_users(_: int, messages: list[tuple[pa.Array, np.ndarray]]) -> RespelledIds:
        ids, first_timestamps = zip(*messages, strict=True)
        return count_respelled_ids(pa.concat_arrays(ids), np.concatenate(first_timestamps), new_from)

    with history.events.shuffle(send_users, count_users, partition_count) as counts:
        return counts.sum()

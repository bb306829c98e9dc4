"""Ranking for several requests at once. Most of the CPU time of `rank_items` for one user is overhead per call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import compute_offsets
from lfm_spark.ranking.ranker import Ranker
from lfm_spark.retrieval.filters import CandidateFilters
from lfm_spark.retrieval.lists import RankedLists
from lfm_spark.retrieval.scorer import UserEmbeddings
from lfm_spark.serving.user_lookup import PairsT


class RankingTask(NamedTuple):
    """The arguments of `Ranker.rank_items` for one user."""

    user: UserEmbeddings
    filters: CandidateFilters
    n: int | None
    scores: np.ndarray | None


def _get_batch_key(index: int, task: RankingTask) -> Hashable:
    """Return a key that is equal for tasks that can be stacked. One with given scores is ranked alone."""
    if task.scores is not None:
        return index
    return task.n, tuple(task.user.positives.get_arrays()), len(task.filters.allowed)


def _stack_pairs(rows: Sequence[PairsT]) -> PairsT:
    """Stack single users' pairs, which index the same items. Ranking needs neither distinct nor ascending users."""
    names = ("item_indices", *rows[0].get_arrays())
    arrays: dict[str, Any] = {name: np.concatenate([getattr(row, name) for row in rows]) for name in names}
    indptr = compute_offsets(np.array([len(row.item_indices) for row in rows]))
    return replace(rows[0], users=pa.concat_arrays([row.users for row in rows]), indptr=indptr, **arrays)


def _rank_stacked_tasks(ranker: Ranker, tasks: Sequence[RankingTask]) -> list[RankedLists]:
    if len(tasks) == 1:
        return [ranker.rank_items(*tasks[0])]
    users = UserEmbeddings(
        _stack_pairs([task.user.positives for task in tasks]),
        np.concatenate([task.user.matrix for task in tasks]),
        np.concatenate([task.user.bias for task in tasks]),
        np.concatenate([task.user.sources for task in tasks]),
    )
    allowed = [
        entries[0]._replace(pairs=_stack_pairs([entry.pairs for entry in entries]))
        for entries in zip(*(task.filters.allowed for task in tasks), strict=True)
    ]
    filters = CandidateFilters(_stack_pairs([task.filters.excluded for task in tasks]), allowed)
    return [lists for _, lists in ranker.rank_items(users, filters, tasks[0].n).iterate_batches(1)]


def rank_tasks(ranker: Ranker, tasks: Sequence[RankingTask]) -> list[RankedLists]:
    """Return the lists of each task. They equal those of separate calls, up to the rounding of matrix products."""
    batches = defaultdict(list)
    for index, task in enumerate(tasks):
        batches[_get_batch_key(index, task)].append(index)
    lists_by_index: dict[int, RankedLists] = {}
    for indices in batches.values():
        lists_by_index.update(zip(indices, _rank_stacked_tasks(ranker, [tasks[i] for i in indices]), strict=True))
    return [lists_by_index[index] for index in range(len(tasks))]

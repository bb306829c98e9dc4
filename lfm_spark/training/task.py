"""The state, work and messages of a DSGD task, on any engine.

An epoch has one training stage for each stratum. With replicas in several tasks, a merge stage follows. Each slice is
split into *shards*, and each shard has a *reducer*: the task that keeps its value from the start of the epoch, receives
the replicas' averages of it, and sends the merged shard to every replica group.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lfm_spark.models.embeddings import Embeddings
from lfm_spark.training.cells import Cell, ItemLayout
from lfm_spark.training.replica_merge import ReplicaAverage, Shard, combine_averages, merge_replicas
from lfm_spark.training.schedule import TaskPlacement, TrainingContext

if TYPE_CHECKING:
    from lfm_spark.training.block import BlockTrainer

_MAX_SHARD_ROWS = 2048  # a shard's arithmetic stays in a core's cache
_MIN_SHARD_ROWS = 128  # amortizes the overhead of a message
ShardKey = tuple[int, int]  # the slice, and an index that ascends with the rows and selects the reducer's replica group


class BlockLoss(NamedTuple):
    """The training loss of one replica's block in one stratum."""

    epoch: int
    stratum: int
    replica: int
    block: int
    total_loss: float
    sample_count: int
    task_seconds: float  # for all blocks of the task

    @property
    def key(self) -> tuple[int, int, int, int]:
        """The fields that are equal when a task is retried."""
        return self.epoch, self.stratum, self.replica, self.block


@dataclass
class TaskState:
    """The data of a task between two stages, or one message with a part of it."""

    task: int
    users: list[Embeddings] = field(default_factory=list)
    shared_slices: list[Embeddings] = field(default_factory=list)  # equal in every replica
    replica_slices: list[tuple[int, Embeddings]] = field(default_factory=list)  # (replica, slice), during an epoch
    initial_shards: list[tuple[ShardKey, Shard]] = field(default_factory=list)  # from the start of the epoch
    averages: list[tuple[ShardKey, ReplicaAverage]] = field(default_factory=list)
    merged_shards: list[tuple[ShardKey, Shard]] = field(default_factory=list)

    @staticmethod
    def from_messages(task: int, messages: list[TaskState]) -> TaskState:
        """Concatenate the messages that were sent to `task`, in the order of their senders."""
        state = TaskState(task)
        for message in messages:
            for name, entries in vars(message).items():
                if isinstance(entries, list):
                    getattr(state, name).extend(entries)
        return state

    def get_slices(self, layout: ItemLayout) -> list[Embeddings]:
        """Return the slices that are equal in every replica, including those reassembled from `merged_shards`."""
        slices = list(self.shared_slices)
        sorted_shards = sorted(self.merged_shards, key=lambda entry: entry[0])
        for item_slice, entries in groupby(sorted_shards, lambda entry: entry[0][0]):
            matrix, state = map(np.concatenate, zip(*(shard for _, shard in entries), strict=True))
            slices.append(replace(layout.get_slice_items(item_slice), matrix=matrix, state=state))
        return slices


Messages = Iterator[tuple[int, TaskState]]  # (receiving task, message)


class _Outbox(dict[int, TaskState]):
    """Batches shards into one message for each receiver, so that a stage has few frames.

    Each user partition or slice is sent as a separate message, since together they could exceed the frame size.
    """

    def __missing__(self, task: int) -> TaskState:
        return self.setdefault(task, TaskState(task))


def _send_users(task: int, partitions: Iterable[Embeddings]) -> Messages:
    return ((task, TaskState(task, users=[users])) for users in partitions)


def _split_into_shards(slices: Iterable[Embeddings], group_count: int) -> Iterator[tuple[ShardKey, Shard]]:
    """Split each slice into equally many shards for each replica group, if large enough, and at least into one."""
    for items in slices:
        row_count = len(items.ids)
        shards_per_group = -(-row_count // (group_count * _MAX_SHARD_ROWS))
        shard_count = max(min(group_count * shards_per_group, row_count // _MIN_SHARD_ROWS), 1)
        for index in range(shard_count):
            rows = slice(row_count * index // shard_count, row_count * (index + 1) // shard_count)
            yield (items.partition, items.partition * shard_count + index), Shard.from_embeddings(items, rows)


def _group_replica_shards(trainers: dict[int, BlockTrainer], group_count: int) -> dict[ShardKey, list[ReplicaAverage]]:
    """Return each replica's view of each shard, without copying."""
    views: dict[ShardKey, list[ReplicaAverage]] = defaultdict(list)
    for replica, trainer in trainers.items():
        for key, shard in _split_into_shards(trainer.items, group_count):
            views[key].append(ReplicaAverage(replica, 1, shard))
    return views


class Stage(NamedTuple):
    """One stratum of one epoch. If a single task trains everything, `epochs` may have several."""

    context: TrainingContext
    placement: TaskPlacement
    epochs: range
    stratum: int

    @property
    def ends_epoch(self) -> bool:
        return self.stratum == self.context.grid.blocks - 1

    @property
    def _merges_across_tasks(self) -> bool:
        return self.context.grid.replicas > 1 and self.placement.task_count > 1

    @property
    def needs_merging(self) -> bool:
        """Whether a merge stage must follow."""
        return self.ends_epoch and self._merges_across_tasks

    def _get_next_shifts(self) -> np.ndarray:
        """Return the shifts of the next training stage."""
        if self.ends_epoch:
            return self.context.get_shifts(self.epochs.stop, 0)
        return self.context.get_shifts(self.epochs.start, self.stratum + 1)

    def _get_slice_task(self, item_slice: int, replica_group: int, shifts: np.ndarray) -> int:
        return self.placement.get_task(replica_group, self.context.grid.get_slice_owner(item_slice, shifts))

    def _get_reducer(self, key: ShardKey, first_shifts: np.ndarray) -> int:
        item_slice, index = key
        return self._get_slice_task(item_slice, index % self.placement.replica_group_count, first_shifts)

    def train_task(
        self, task_state: TaskState, cells: list[Cell], layout: ItemLayout, report_loss: Callable[[BlockLoss], None]
    ) -> Messages:
        """Train a task's replicas, and send their embeddings to the tasks that need them next."""
        from lfm_spark.kernels.jit import limit_blas_threads
        from lfm_spark.training.block import build_block_trainer

        context = self.context
        grid = context.grid
        placement = self.placement
        replica_group, block = placement.locate_task(task_state.task)
        replicas = placement.get_replicas(replica_group)
        shared_slices = task_state.get_slices(layout)

        def build_replica_trainer(replica: int) -> BlockTrainer:
            users = [part for part in task_state.users if grid.get_replica(part.partition) == replica]
            items = shared_slices or [part for owner, part in task_state.replica_slices if owner == replica]
            replica_cells = [cell for cell in cells if grid.get_replica(cell.partition) == replica]
            return build_block_trainer(context, block, users + items, replica_cells)

        concurrent_replicas = -(-placement.threads // context.threads)
        with ThreadPoolExecutor(concurrent_replicas) as replica_pool, ThreadPoolExecutor(placement.threads) as pool:
            trainers = dict(zip(replicas, pool.map(build_replica_trainer, replicas), strict=True))
            initial_shards = dict(_split_into_shards(shared_slices, placement.replica_group_count))
            for epoch in self.epochs:
                start_time = time.monotonic()
                with limit_blas_threads():
                    futures = [replica_pool.submit(trainer.train, epoch, self.stratum) for trainer in trainers.values()]
                    results = [future.result() for future in futures]
                if grid.replicas > 1 and placement.task_count == 1:
                    initial_shards = self._merge_locally(trainers, initial_shards, pool)
                for replica, result in zip(replicas, results, strict=True):
                    report_loss(BlockLoss(epoch, self.stratum, replica, block, *result, time.monotonic() - start_time))
                if not all(math.isfinite(result.total_loss) for result in results):
                    break
            if self._merges_across_tasks:
                yield from self._send_to_reducers(task_state, trainers, initial_shards, pool)
        if not self.needs_merging:
            yield from self._send_to_next_stratum(replica_group, trainers)
        yield from _send_users(task_state.task, (users for trainer in trainers.values() for users in trainer.users))

    def _merge_locally(
        self, trainers: dict[int, BlockTrainer], initial_shards: dict[ShardKey, Shard], pool: Executor
    ) -> dict[ShardKey, Shard]:
        """Merge replicas that are all in this task, in place, and return the merged shards."""
        views = _group_replica_shards(trainers, self.placement.replica_group_count)

        def merge_shard(key: ShardKey) -> Shard:
            merged = merge_replicas(initial_shards[key], views[key], self.context.hyperparameters)
            for view in views[key]:
                view.mean.matrix[:] = merged.matrix
                view.mean.state[:] = merged.state
            return merged

        return dict(zip(views, pool.map(merge_shard, views), strict=True))

    def _send_to_reducers(
        self,
        task_state: TaskState,
        trainers: dict[int, BlockTrainer],
        initial_shards: dict[ShardKey, Shard],
        pool: Executor,
    ) -> Messages:
        """Keep the initial shards that this task reduces, and at the end of an epoch send its replicas' averages."""
        task = task_state.task
        outbox = _Outbox()
        first_shifts = self.context.get_shifts(self.epochs.start, 0)
        kept = [(key, shard) for key, shard in initial_shards.items() if self._get_reducer(key, first_shifts) == task]
        outbox[task].initial_shards = kept + task_state.initial_shards
        if self.ends_epoch:
            views = _group_replica_shards(trainers, self.placement.replica_group_count)
            for key, averages in zip(views, pool.map(combine_averages, views.values()), strict=True):
                outbox[self._get_reducer(key, first_shifts)].averages += [(key, average) for average in averages]
        yield from outbox.items()

    def _send_to_next_stratum(self, replica_group: int, trainers: dict[int, BlockTrainer]) -> Messages:
        next_shifts = self._get_next_shifts()
        for replica, trainer in trainers.items():
            for items in trainer.items:
                task = self._get_slice_task(items.partition, replica_group, next_shifts)
                if self._merges_across_tasks:
                    yield task, TaskState(task, replica_slices=[(replica, items)])
                elif replica == 0:
                    yield task, TaskState(task, shared_slices=[items])

    def merge_shards(self, task_state: TaskState) -> Messages:
        """Merge the shards that a task reduces, and send each to its next task in every replica group."""
        next_shifts = self._get_next_shifts()
        outbox = _Outbox()
        averages: dict[ShardKey, list[ReplicaAverage]] = defaultdict(list)
        for key, average in task_state.averages:
            averages[key].append(average)
        for key, initial in task_state.initial_shards:
            merged = merge_replicas(initial, averages[key], self.context.hyperparameters)
            for replica_group in range(self.placement.replica_group_count):
                outbox[self._get_slice_task(key[0], replica_group, next_shifts)].merged_shards.append((key, merged))
        yield from outbox.items()
        yield from _send_users(task_state.task, task_state.users)

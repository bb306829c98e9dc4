"""The choice of partition, task and thread counts for the size of an input."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lfm_spark.engines.resources import Resources

if TYPE_CHECKING:
    from lfm_spark.config.schema import TrainSettings

_PAIRS_PER_WORKER = 1 << 17  # the minimum that keeps a core busy between two merges
_PAIRS_FOR_TWO_TASKS = 2_000_000  # below this, a stage costs more than a second executor saves
_ROWS_PER_PARTITION = 1 << 22
_MAX_DYNAMIC_CORES = 256


def count_task_slots(resources: Resources) -> int:
    """Return how many tasks of the largest size run concurrently."""
    return resources.executor_count * max(resources.executor_cores // resources.task_cores, 1)


def choose_tasks_and_threads(pair_count: int, partition_count: int, resources: Resources) -> tuple[int, int]:
    """Return the task count and the threads per task that use as many cores as the pairs keep busy."""
    busy_worker_count = max(-(-pair_count // _PAIRS_PER_WORKER), 1)
    # Prefer one partition per worker: a few workers with two partitions would be stragglers.
    worker_count = partition_count if partition_count <= 2 * busy_worker_count else busy_worker_count
    if resources.is_local:
        return 1, min(worker_count, resources.executor_cores)
    if worker_count <= resources.task_cores or pair_count < _PAIRS_FOR_TWO_TASKS:
        return 1, min(worker_count, resources.task_cores)
    task_count = min(worker_count, count_task_slots(resources))
    return task_count, min(worker_count // task_count, resources.task_cores)


def choose_partition_count(row_count: int, resources: Resources, train: TrainSettings) -> int:
    """Return the user partition count for `row_count` rows: the same number for each worker, and none too large."""
    partition_count = 1
    while row_count > partition_count * (_PAIRS_PER_WORKER if partition_count < 16 else _ROWS_PER_PARTITION):
        partition_count *= 2
    if resources.task_cores < resources.executor_cores and not resources.is_local:
        # Dynamic allocation adds executors later.
        partition_count = max(partition_count, min(row_count // _PAIRS_PER_WORKER, _MAX_DYNAMIC_CORES))
    configured_count = (train.replicas or 1) * (train.blocks or 1) * (train.tiles or 1)
    max_partition_count = max(partition_count, row_count // _PAIRS_PER_WORKER)
    worker_count = max(math.prod(choose_tasks_and_threads(row_count, max_partition_count, resources)), configured_count)
    if worker_count > configured_count or train.replicas:
        return -(-partition_count // worker_count) * worker_count
    return max(partition_count, configured_count)

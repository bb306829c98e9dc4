"""The order of the strata in an epoch, and the assignment of blocks and replicas to tasks."""

from typing import NamedTuple

import numpy as np

from lfm_spark.kernels.hashing import derive_seed, mix_bits
from lfm_spark.models.grid import SLICE_GROUPS, Grid
from lfm_spark.models.hyperparameters import Hyperparameters


def create_schedule(stratum_count: int, *seed_parts: int) -> np.ndarray:
    """Return the (stratum_count, SLICE_GROUPS) shifts of one epoch. Each column is a permutation."""
    sort_keys = mix_bits(derive_seed(*seed_parts) + np.arange(stratum_count * SLICE_GROUPS, dtype=np.uint64))
    return np.argsort(sort_keys.reshape(stratum_count, SLICE_GROUPS), axis=0)


class TaskPlacement(NamedTuple):
    """The assignment of a grid to tasks. It affects the speed and never the model.

    Consecutive replicas form a *replica group*. A task trains one block of every replica in one group.
    """

    grid: Grid
    replicas_per_group: int
    threads: int  # of one task

    @property
    def replica_group_count(self) -> int:
        return -(-self.grid.replicas // self.replicas_per_group)

    @property
    def task_count(self) -> int:
        return self.replica_group_count * self.grid.blocks

    def get_task(self, replica_group: int, block: int) -> int:
        return replica_group * self.grid.blocks + block

    def locate_task(self, task: int) -> tuple[int, int]:
        """Return the replica group and the block of a task."""
        return divmod(task, self.grid.blocks)

    def get_partition_task(self, partition: int) -> int:
        """Return the task that trains a user partition."""
        return self.get_task(self.grid.get_replica(partition) // self.replicas_per_group, partition % self.grid.blocks)

    def get_replicas(self, replica_group: int) -> range:
        start = replica_group * self.replicas_per_group
        return range(start, min(start + self.replicas_per_group, self.grid.replicas))


class TrainingContext(NamedTuple):
    """The constants of one training run, which every task receives."""

    hyperparameters: Hyperparameters
    grid: Grid
    total_weight: float  # the sampling weight of the whole catalog
    threads: int = 1  # of one block

    def get_shifts(self, epoch: int, stratum: int) -> np.ndarray:
        """Return the (SLICE_GROUPS,) shifts of the blocks in one stratum."""
        return np.asarray(create_schedule(self.grid.blocks, self.hyperparameters.seed, epoch)[stratum])

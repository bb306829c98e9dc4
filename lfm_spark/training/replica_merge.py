"""Merging the replicas of the item factors after an epoch, for every loss.

Replica r has updated an item by `d_r`, bias included. The merged update is

    sum(d_r) * min(limit, sum(|d_r|^2) / |sum(d_r)|^2)

which is the mean if the updates are equal and, up to the limit, their sum if they are orthogonal. The increments of the
AdaGrad accumulators are summed. Both sums follow from the replicas' mean and their squared deviations from it, so a
task sends one mean for several replicas, and only the reducer needs the item's value from the start of the epoch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lfm_spark.kernels.optimizer_state import BIAS
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss

f32 = np.float32


class Shard(NamedTuple):
    """Consecutive rows of one slice of items."""

    matrix: np.ndarray  # float32 (rows, factors)
    state: np.ndarray  # float32 (rows, 4)

    @staticmethod
    def from_embeddings(items: Embeddings, rows: slice) -> Shard:
        """Return a view of `rows`."""
        return Shard(items.matrix[rows], items.state[rows])

    def subtract(self, other: Shard) -> Shard:
        return Shard(self.matrix - other.matrix, self.state - other.state)

    def compute_squared_norms(self) -> np.ndarray:
        """Return the (rows,) squared norms of the factors and bias."""
        return np.asarray(np.einsum("ij,ij->i", self.matrix, self.matrix) + np.square(self.state[:, BIAS]))


@dataclass(frozen=True)
class ReplicaAverage:
    """One shard, averaged over `count` consecutive replicas."""

    first_replica: int
    count: int
    mean: Shard
    squared_deviations: np.ndarray | float = 0.0  # (rows,): the summed squared distances from the mean

    def __add__(self, other: ReplicaAverage) -> ReplicaAverage:
        count = self.count + other.count
        fraction = f32(other.count / count)
        difference = other.mean.subtract(self.mean)
        between_means = difference.compute_squared_norms() * (fraction * f32(self.count))
        squared_deviations = self.squared_deviations + other.squared_deviations + between_means
        mean = difference  # reuses its arrays
        for array, previous_mean in zip(mean, self.mean, strict=True):
            array *= fraction
            array += previous_mean
        return ReplicaAverage(self.first_replica, count, mean, squared_deviations)


def combine_averages(averages: Iterable[ReplicaAverage]) -> list[ReplicaAverage]:
    """Combine the averages of consecutive replicas as far as one fixed binary tree over all replicas allows.

    Rounding is then independent of the assignment of replicas to tasks.
    """
    stack: list[ReplicaAverage] = []
    with np.errstate(all="ignore"):  # a diverged run is reported from its loss
        for average in averages:
            while stack and stack[-1].count == average.count and stack[-1].first_replica % (2 * average.count) == 0:
                average = stack.pop() + average
            stack.append(average)
    return stack


def merge_replicas(initial: Shard, averages: Iterable[ReplicaAverage], hyperparameters: Hyperparameters) -> Shard:
    """Return the shard after an epoch, from its `initial` value and the `averages` of all replicas, in their order."""
    loss = get_loss(hyperparameters)
    with np.errstate(all="ignore"):
        overall = functools.reduce(operator.add, combine_averages(averages))
        replica_count = f32(overall.count)
        mean_update = overall.mean.subtract(initial)
        squared_norms = np.maximum(mean_update.compute_squared_norms(), f32(1e-30))
        # The multiplier is 1 for equal updates, and `replica_count` for orthogonal ones.
        multiplier = 1 + overall.squared_deviations / (replica_count * squared_norms)
        multiplier = np.minimum(multiplier, replica_count * f32(loss.get_merge_limit(overall.count)))
        matrix = initial.matrix + mean_update.matrix * multiplier[:, None]
        state = initial.state + mean_update.state * replica_count
        state[:, BIAS] = initial.state[:, BIAS] + mean_update.state[:, BIAS] * multiplier
        if loss.has_unit_factors:
            matrix /= np.sqrt(np.einsum("ij,ij->i", matrix, matrix))[:, None]
    return Shard(matrix, state)

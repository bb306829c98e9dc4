"""The factors, biases and optimizer state of one user partition or one item slice."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.ids import find_indices, hash_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.kernels.hashing import derive_seed, mix_bits, to_uniform
from lfm_spark.kernels.optimizer_state import ACCUMULATOR, BIAS, BIAS_ACCUMULATOR, REGULARIZATION
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss

_CACHED_ROW_COUNT = 256  # rows whose intermediate arrays stay in the CPU cache


@dataclass(frozen=True)
class Embeddings:
    """Row k of each array belongs to `ids[k]`."""

    is_item: bool
    partition: int  # the index of the user partition or of the item slice
    ids: pa.Array
    counts: np.ndarray  # (ids,): a user's number of items, or an item's number of users
    history_hashes: np.ndarray  # int64; zeros for items
    matrix: np.ndarray  # float32 (ids, factors)
    state: np.ndarray  # float32 (ids, 4), with the columns of `kernels.optimizer_state`

    @staticmethod
    def create_uninitialized(
        is_item: bool, partition: int, ids: pa.Array, counts: np.ndarray, history_hashes: np.ndarray
    ) -> Embeddings:
        """Return embeddings whose matrix has no columns yet."""
        matrix = np.zeros((len(ids), 0), np.float32)
        return Embeddings(is_item, partition, ids, counts, history_hashes, matrix, np.zeros((len(ids), 4), np.float32))

    @staticmethod
    def create_for_users(history: Interactions) -> Embeddings:
        """Return uninitialized embeddings for the users of `history`."""
        hashes = history.hash_histories()
        return Embeddings.create_uninitialized(False, history.partition, history.users, history.counts, hashes)

    @staticmethod
    def create_for_items(partition: int, ids: pa.Array, popularity: np.ndarray) -> Embeddings:
        """Return uninitialized embeddings for the items `ids`."""
        return Embeddings.create_uninitialized(True, partition, ids, popularity, np.zeros(len(ids), np.int64))

    @staticmethod
    def concatenate(parts: list[Embeddings]) -> Embeddings:
        """Return the rows of all `parts`, ascending by id."""
        ids = pa.concat_arrays([part.ids for part in parts])
        arrays = zip(*(part._get_arrays() for part in parts), strict=True)
        unsorted = Embeddings(parts[0].is_item, parts[0].partition, ids, *map(np.concatenate, arrays))
        return unsorted.take_rows(pc.sort_indices(ids).to_numpy())

    @property
    def bias(self) -> np.ndarray:
        return self.state[:, BIAS]

    def _get_arrays(self) -> tuple[np.ndarray, ...]:
        return self.counts, self.history_hashes, self.matrix, self.state

    def take_rows(self, rows: np.ndarray, partition: int | None = None, ids: pa.Array | None = None) -> Embeddings:
        """Return a copy of the given rows, optionally in another `partition`. Give their `ids` if they are at hand."""
        ids = self.ids.take(rows) if ids is None else ids
        partition = self.partition if partition is None else partition
        return Embeddings(self.is_item, partition, ids, *(array[rows] for array in self._get_arrays()))

    def initialize(self, hyperparameters: Hyperparameters) -> Embeddings:
        """Return random factors in training units. Each row depends only on the seed and its id."""
        seeds = mix_bits(hash_ids(self.ids) ^ derive_seed(hyperparameters.seed, self.is_item))
        uniform = np.empty((len(seeds), hyperparameters.factors), np.float32)
        offsets = np.arange(hyperparameters.factors, dtype=np.uint64)
        for start in range(0, len(seeds), _CACHED_ROW_COUNT):
            rows = slice(start, start + _CACHED_ROW_COUNT)
            uniform[rows] = to_uniform(mix_bits(seeds[rows, None] + offsets))
        state = np.zeros((len(seeds), 4), np.float32)
        state[:, [ACCUMULATOR, BIAS_ACCUMULATOR]] = 1
        regularization = hyperparameters.item_reg if self.is_item else hyperparameters.user_reg
        state[:, REGULARIZATION] = regularization + hyperparameters.shrinkage / np.maximum(self.counts, 1)
        return replace(self, matrix=get_loss(hyperparameters).initialize_factors(uniform), state=state)

    def copy_from(self, source: Embeddings, accumulator_fraction: float) -> None:
        """Overwrite the rows whose id `source` has with its factors, its bias and a fraction of its accumulators."""
        source_rows = find_indices(self.ids, source.ids)
        is_known = source_rows >= 0
        source_rows = source_rows[is_known]
        self.matrix[is_known] = source.matrix[source_rows]
        self.state[is_known, BIAS] = source.state[source_rows, BIAS]
        for column in (ACCUMULATOR, BIAS_ACCUMULATOR):
            accumulators = source.state[source_rows, column] * np.float32(accumulator_fraction)
            self.state[is_known, column] = np.maximum(accumulators, 1)

    def to_scoring_units(self, hyperparameters: Hyperparameters) -> Embeddings:
        """Convert from training units, so that a score is `mean + user bias + item bias + the factors' product`."""
        bias = self.bias * hyperparameters.scale + self._compute_popularity_bias(hyperparameters)
        return self._rescale(hyperparameters.scale, bias)

    def to_training_units(self, hyperparameters: Hyperparameters) -> Embeddings:
        """Invert `to_scoring_units`."""
        return self._rescale(1 / hyperparameters.scale, self.get_learned_bias(hyperparameters) / hyperparameters.scale)

    def get_learned_bias(self, hyperparameters: Hyperparameters) -> np.ndarray:
        """Return the biases without the popularity correction. The embeddings must be in scoring units."""
        if not hyperparameters.biased:
            return np.zeros(len(self.ids))
        return self.bias - self._compute_popularity_bias(hyperparameters)

    def _compute_popularity_bias(self, hyperparameters: Hyperparameters) -> np.ndarray:
        correction = get_loss(hyperparameters).popularity_correction if self.is_item else 0.0
        return np.asarray(correction * np.log(np.maximum(self.counts, 1)))

    def _rescale(self, scale: float, bias: np.ndarray) -> Embeddings:
        state = self.state.copy()
        state[:, BIAS] = bias
        return replace(self, matrix=self.matrix * np.float32(np.sqrt(scale)), state=state)

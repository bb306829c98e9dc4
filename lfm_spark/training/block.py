"""One training task's work: a block of user partitions against the item slices that it holds, tile by tile."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lfm_spark.data.ids import compute_offsets, hash_ids
from lfm_spark.data.summary import compute_sampling_weights
from lfm_spark.errors import LFMError
from lfm_spark.kernels.hashing import derive_seed
from lfm_spark.kernels.jit import allocate_aligned
from lfm_spark.kernels.sampling import build_alias_table, group_by_user
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.grid import SLICE_GROUPS
from lfm_spark.models.losses import get_loss
from lfm_spark.models.losses.base import LabeledSamples, NegativeSampler, Parameters, Positives, StepResult
from lfm_spark.training.cells import NONDETERMINISTIC_INPUT_MESSAGE, Cell
from lfm_spark.training.schedule import TrainingContext, create_schedule


def _sum_results(results: Sequence[StepResult]) -> StepResult:
    return StepResult(sum(result.total_loss for result in results), sum(result.sample_count for result in results))


def _get_parameters(embeddings: Embeddings) -> Parameters:
    return Parameters(embeddings.matrix, embeddings.state)


@dataclass(frozen=True)
class BlockTrainer:
    """Trains its own copy of `users` and `items` in place. Create it with `build_block_trainer`."""

    context: TrainingContext
    block: int
    users: list[Embeddings]
    items: list[Embeddings]  # views of `item_parameters`
    item_parameters: Parameters
    slice_rows: dict[int, range]  # each slice's rows in `item_parameters`
    sampling_weights: np.ndarray  # for each row of `item_parameters`
    user_hashes: dict[int, np.ndarray]  # by partition
    samples: dict[tuple[int, int], LabeledSamples]  # by (partition, slice)

    def train(self, epoch: int, stratum: int) -> StepResult:
        """Make one pass over the block's cells."""
        context = self.context
        tile_count = context.grid.tiles
        positions = self.block + context.get_shifts(epoch, stratum)
        results: list[StepResult] = []
        with ThreadPoolExecutor(context.threads) as pool:
            map_tiles = pool.map if min(context.threads, tile_count) > 1 else map
            for shifts in create_schedule(tile_count, context.hyperparameters.seed, epoch, stratum, self.block):
                results += map_tiles(partial(self._train_tile, epoch, positions, shifts), range(tile_count))
        return _sum_results(results)

    def _train_tile(self, epoch: int, positions: np.ndarray, shifts: np.ndarray, tile: int) -> StepResult:
        grid = self.context.grid
        hyperparameters = self.context.hyperparameters
        slices = sorted(
            int(grid.get_slice(slice_group, positions[slice_group], tile + shifts[slice_group]))
            for slice_group in range(SLICE_GROUPS)
        )
        partitions = [users for users in self.users if grid.get_tile(users.partition) == tile]
        if hyperparameters.explicit or hyperparameters.method == "join":
            return _sum_results(self._step_on_samples(epoch, partitions, slices))
        return _sum_results(self._step_with_negatives(epoch, partitions, slices))

    def _step_on_samples(self, epoch: int, partitions: list[Embeddings], slices: list[int]) -> list[StepResult]:
        step = get_loss(self.context.hyperparameters).step_on_samples
        rotation = epoch % SLICE_GROUPS
        return [
            step(self.samples[users.partition, item_slice], _get_parameters(users), self.item_parameters, epoch)
            for users in partitions
            for item_slice in slices[rotation:] + slices[:rotation]
        ]

    def _step_with_negatives(self, epoch: int, partitions: list[Embeddings], slices: list[int]) -> list[StepResult]:
        hyperparameters = self.context.hyperparameters
        ranges = [self.slice_rows[item_slice] for item_slice in slices]
        item_rows = np.concatenate([np.arange(rows.start, rows.stop) for rows in ranges])
        sampling_weights = self.sampling_weights[item_rows]
        if not sampling_weights.any():
            return []
        alias_table = build_alias_table(item_rows, sampling_weights)
        weight_fraction = sampling_weights.sum() / self.context.total_weight
        seed = derive_seed(hyperparameters.seed, epoch, *slices)
        loss = get_loss(hyperparameters)
        results = []
        for users in partitions:
            user_hashes = self.user_hashes[users.partition]
            sampler = NegativeSampler(alias_table, weight_fraction, seed, users.partition, user_hashes, users.counts)
            positives = self._collect_positives(users, slices)
            results.append(loss.step(positives, sampler, _get_parameters(users), self.item_parameters, epoch))
        return results

    def _collect_positives(self, users: Embeddings, slices: list[int]) -> Positives:
        cells = [self.samples[users.partition, item_slice] for item_slice in slices]
        user_rows = [cell.users for cell in cells]
        weights = [cell.weights for cell in cells if cell.weights is not None]
        indptr, items = group_by_user(user_rows, [cell.items for cell in cells], len(users.ids))
        return Positives(indptr, items, group_by_user(user_rows, weights, len(users.ids))[1] if weights else None)


def _copy_to_buffer(parts: list[Embeddings]) -> tuple[list[Embeddings], Parameters, dict[int, range]]:
    """Copy `parts` into one aligned buffer. Return them as views of it, the buffer, and each part's rows."""
    offsets = compute_offsets(np.array([len(part.ids) for part in parts]))
    matrix = allocate_aligned(offsets[-1], parts[0].matrix.shape[1])
    np.concatenate([part.matrix for part in parts], out=matrix)
    state = np.concatenate([part.state for part in parts])
    views = []
    rows = {}
    for part, start, stop in zip(parts, offsets, offsets[1:], strict=False):
        views.append(replace(part, matrix=matrix[start:stop], state=state[start:stop]))
        rows[part.partition] = range(start, stop)
    return views, Parameters(matrix, state), rows


def build_block_trainer(
    context: TrainingContext, block: int, embeddings: list[Embeddings], cells: Iterable[Cell]
) -> BlockTrainer:
    """Copy a block's user and item `embeddings`, and convert its `cells` to the kernels' types."""
    hyperparameters = context.hyperparameters
    embeddings = sorted(embeddings, key=lambda part: part.partition)
    users = [_copy_to_buffer([part])[0][0] for part in embeddings if not part.is_item]
    items, item_parameters, slice_rows = _copy_to_buffer([part for part in embeddings if part.is_item])
    popularity = np.concatenate([part.counts for part in items])
    sampling_weights = compute_sampling_weights(popularity, hyperparameters.exponent)
    user_hashes = {part.partition: hash_ids(part.ids) for part in users}
    checksums = {partition: hashes.sum() for partition, hashes in user_hashes.items()}
    samples = {}
    for cell in cells:
        if cell.user_checksum != checksums[cell.partition]:  # the kernels check no bounds
            raise LFMError(NONDETERMINISTIC_INPUT_MESSAGE)
        targets = cell.values
        if hyperparameters.explicit and targets is not None:
            targets = (targets - np.float32(hyperparameters.mean)) / np.float32(hyperparameters.scale)
        item_rows = np.add(cell.items, np.uint32(slice_rows[cell.item_slice].start), dtype=np.uint32)
        user_rows = cell.users.astype(np.uint32)
        samples[cell.partition, cell.item_slice] = LabeledSamples(user_rows, item_rows, targets, cell.weights)
    return BlockTrainer(
        context, block, users, items, item_parameters, slice_rows, sampling_weights, user_hashes, samples
    )

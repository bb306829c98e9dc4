"""The stages of DSGD on an engine. The *state* is all embeddings, placed in the tasks of the next stratum."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import find_indices, group_rows, group_rows_by_partition
from lfm_spark.data.interactions import Interactions
from lfm_spark.engines.base import Accumulator, Engine, PartitionedCollection
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.training.cell_cache import CellCache
from lfm_spark.training.cells import Cell
from lfm_spark.training.schedule import TaskPlacement, TrainingContext
from lfm_spark.training.task import BlockLoss, Messages, Stage, TaskState

DsgdState = PartitionedCollection[TaskState]
UnitConverter = Callable[[Embeddings], Embeddings]


def keep_units(embeddings: Embeddings) -> Embeddings:
    """Return `embeddings` unchanged. This is the identity `UnitConverter`."""
    return embeddings


class InitialEmbeddings(NamedTuple):
    """The embeddings that a run starts from. Ids that are not in the training data are ignored."""

    users: PartitionedCollection[Embeddings]
    items: Embeddings
    to_training_units: UnitConverter = keep_units
    accumulator_fraction: float = 1.0  # of the AdaGrad accumulators, which is carried over


def _list_initial_slices(context: TrainingContext, placement: TaskPlacement, task: int, epoch: int) -> list[int]:
    """Return the slices that `task` trains in the first stratum of `epoch`."""
    grid = context.grid
    shifts = context.get_shifts(epoch, 0)
    _, block = placement.locate_task(task)
    return [item_slice for item_slice in range(grid.slices) if grid.get_slice_owner(item_slice, shifts) == block]


def create_cold_state(
    cell_cache: CellCache, context: TrainingContext, placement: TaskPlacement, epoch: int
) -> DsgdState:
    """Return a state with random embeddings."""
    layout = cell_cache.layout

    def initialize_task(task_users: tuple[int, list[Embeddings]]) -> TaskState:
        task, users = task_users
        items = map(layout.value.get_slice_items, _list_initial_slices(context, placement, task, epoch))
        return TaskState(
            task,
            users=[part.initialize(context.hyperparameters) for part in users],
            shared_slices=[part.initialize(context.hyperparameters) for part in items],
        )

    return cell_cache.users.map(initialize_task)


def create_warm_state(
    engine: Engine,
    cell_cache: CellCache,
    context: TrainingContext,
    placement: TaskPlacement,
    epoch: int,
    initial: InitialEmbeddings,
) -> DsgdState:
    """Return a state with the embeddings of `initial`, and random ones for new ids. `initial` may then be released."""
    grid = context.grid
    layout = cell_cache.layout.value
    # The tasks' functions must not capture `initial`, which contains a collection.
    to_training_units = initial.to_training_units
    accumulator_fraction = initial.accumulator_fraction
    items = Embeddings.create_for_items(0, layout.catalog.ids, layout.catalog.popularity).initialize(
        context.hyperparameters
    )
    items.copy_from(to_training_units(initial.items), accumulator_fraction)
    slice_indices = group_rows(layout.ranks % grid.slices, grid.slices)
    slices = engine.broadcast([items.take_rows(rows, item_slice) for item_slice, rows in enumerate(slice_indices)])

    def send_users(users: Embeddings) -> Iterator[tuple[int, Embeddings]]:
        for partition, rows in enumerate(group_rows_by_partition(users.ids, grid.groups)):
            if len(rows):
                yield placement.get_partition_task(partition), to_training_units(users.take_rows(rows, partition))

    def initialize_task(inputs: tuple[tuple[int, list[Embeddings]], list[Embeddings]]) -> Messages:
        (task, partitions), initial_users = inputs
        task_slices = [slices.value[index] for index in _list_initial_slices(context, placement, task, epoch)]
        yield task, TaskState(task, shared_slices=task_slices)
        for uninitialized in partitions:
            users = uninitialized.initialize(context.hyperparameters)
            if parts := [part for part in initial_users if part.partition == users.partition]:
                users.copy_from(parts[0] if len(parts) == 1 else Embeddings.concatenate(parts), accumulator_fraction)
            yield task, TaskState(task, users=[users])

    task_count = placement.task_count
    with initial.users.shuffle(send_users, lambda _, parts: parts, task_count, one_task_each=True) as users_by_task:
        task_inputs = cell_cache.users.zip(users_by_task)
        return task_inputs.shuffle(initialize_task, TaskState.from_messages, task_count, one_task_each=True)


def train_stage(state: DsgdState, cell_cache: CellCache, stage: Stage, losses: Accumulator[BlockLoss]) -> DsgdState:
    """Train one stratum, and merge the replicas if it is the last of its epoch."""
    layout = cell_cache.layout
    task_count = stage.placement.task_count

    def train_task(inputs: tuple[list[Cell], TaskState]) -> Messages:
        cells, task_state = inputs
        return stage.train_task(task_state, cells, layout.value, lambda loss: losses.add(loss.key, loss))

    cells = cell_cache.get_stratum(stage.context.get_shifts(stage.epochs.start, stage.stratum))
    trained = cells.zip(state).shuffle(
        train_task, TaskState.from_messages, task_count, one_task_each=True, cores=stage.placement.threads
    )
    if not stage.needs_merging:
        return trained
    with trained:
        return trained.shuffle(stage.merge_shards, TaskState.from_messages, task_count, one_task_each=True)


def export_embeddings(
    state: DsgdState,
    cell_cache: CellCache,
    placement: TaskPlacement,
    convert_units: UnitConverter,
    selected_users: PartitionedCollection[Interactions] | None = None,
) -> tuple[PartitionedCollection[Embeddings], Embeddings]:
    """Return the cached users by partition, and all items on the driver.

    With `selected_users`, which must be partitioned as the training data, only those users are returned.
    """
    layout = cell_cache.layout
    partition_count = placement.grid.groups

    def send_embeddings(
        task_state: TaskState, selected_ids: Sequence[tuple[int, pa.Array]] | None = None
    ) -> Iterator[tuple[int, Embeddings]]:
        for users in task_state.users:
            if selected_ids is not None:
                is_selected = find_indices(users.ids, dict(selected_ids)[users.partition]) >= 0
                users = users.take_rows(np.flatnonzero(is_selected))
            yield users.partition, convert_units(users)
        replica_group, _ = placement.locate_task(task_state.task)
        if replica_group == 0:
            for items in task_state.get_slices(layout.value):
                yield items.partition % partition_count, convert_units(items)

    def separate_users_and_items(_: int, parts: list[Embeddings]) -> Sequence[Any]:
        return [next(part for part in parts if not part.is_item), [part for part in parts if part.is_item]]

    def send_ids(pairs: Interactions) -> Iterator[tuple[int, tuple[int, pa.Array]]]:
        yield placement.get_partition_task(pairs.partition), (pairs.partition, pairs.users)

    if selected_users is None:
        exported = state.shuffle(send_embeddings, separate_users_and_items, partition_count)
    else:
        with selected_users.shuffle(send_ids, lambda _, ids: ids, placement.task_count, one_task_each=True) as task_ids:
            exported = state.zip(task_ids).shuffle(
                lambda inputs: send_embeddings(*inputs), separate_users_and_items, partition_count
            )
    with exported:
        user_column, item_column = exported.cache_columns(2, "factors")
    slices = [items for parts in item_column.collect() for items in parts]
    return user_column, replace(Embeddings.concatenate(slices), partition=0)

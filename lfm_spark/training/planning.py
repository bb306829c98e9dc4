"""Choosing the grid and its placement from the resources and the size of the data.

A grid has `blocks * tiles` *columns*.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lfm_spark.data.summary import DatasetSummary
from lfm_spark.datasets.partitioning import choose_tasks_and_threads, count_task_slots
from lfm_spark.engines.resources import GIB, Resources
from lfm_spark.errors import InputError, SparkRequiredError
from lfm_spark.models.grid import SLICE_GROUPS, Grid
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss
from lfm_spark.training.schedule import TaskPlacement

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings, TrainSettings

_MIN_ITEMS_PER_COLUMN = 100  # with fewer, a softmax compares too few items
_MIN_USER_PAIRS_PER_COLUMN = 8  # a user is scored against shared negatives in each column, however few pairs it has
_MAX_DEFAULT_WIDTH = 4  # of blocks, and of columns with shared negatives, unless memory requires more
_MAX_POINTWISE_COLUMNS = 16
_MAX_SLICE_BYTES = 384 << 10  # ratings access a slice at random, so it should fit in a core's cache
_ASSUMED_MEMORY = 8 * GIB  # where a cluster does not report Python's memory limit


def _count_catalog_columns(summary: DatasetSummary) -> int:
    """Return the largest number of columns that the catalog can fill."""
    return max(len(summary.catalog) // _MIN_ITEMS_PER_COLUMN, 1)


def _get_max_columns(summary: DatasetSummary, hyperparameters: Hyperparameters, worker_count: int) -> int:
    """Return the largest number of columns that costs neither quality nor much CPU time."""
    max_columns = _MAX_POINTWISE_COLUMNS
    if get_loss(hyperparameters).shares_negatives and (worker_count > 2 or summary.has_many_short_histories):
        max_columns = min(summary.pair_count // (summary.user_count * _MIN_USER_PAIRS_PER_COLUMN), _MAX_DEFAULT_WIDTH)
    return max(min(max_columns, _count_catalog_columns(summary)), 1)


def _choose_tile_count(thread_count: int, max_tiles: int) -> int:
    """Return the largest power of two, up to `max_tiles`, that divides `thread_count`."""
    return math.gcd(thread_count, 1 << max(max_tiles, 1).bit_length() - 1)


def _get_max_blocks(partition_count: int, train: TrainSettings) -> int:
    """Return the largest number of blocks that leaves every worker a user partition."""
    return max(partition_count // ((train.replicas or 1) * (train.tiles or 1)), 1)


def count_shuffled_vectors(summary: DatasetSummary, placement: TaskPlacement) -> float:
    """Return the number of vectors that one of several tasks sends in an epoch."""
    blocks = placement.grid.blocks
    users_per_task = summary.user_count / placement.task_count
    items_per_block = len(summary.catalog) / blocks
    if placement.grid.replicas == 1:
        return blocks * (users_per_task + items_per_block)
    return (blocks + 1) * users_per_task + ((blocks - 1) * placement.replicas_per_group + 2) * items_per_block


def _list_wider_grids(grid: Grid, summary: DatasetSummary, train: TrainSettings) -> list[Grid]:
    """Return the allowed grids with half the replicas: with twice the tiles, then with twice the blocks."""
    if grid.replicas == 1 or train.replicas or 2 * grid.blocks * grid.tiles > _count_catalog_columns(summary):
        return []
    halved = grid._replace(replicas=grid.replicas // 2)
    candidates = {"tiles": halved._replace(tiles=2 * grid.tiles), "blocks": halved._replace(blocks=2 * grid.blocks)}
    return [candidate for setting, candidate in candidates.items() if not getattr(train, setting)]


def choose_grid(
    task_count: int,
    thread_count: int,
    summary: DatasetSummary,
    partition_count: int,
    hyperparameters: Hyperparameters,
    train: TrainSettings,
) -> Grid:
    """Return the grid that occupies the tasks and their threads with the least shuffling. Values in `train` win."""
    max_columns = _get_max_columns(summary, hyperparameters, task_count * thread_count)
    max_blocks = _get_max_blocks(partition_count, train)
    item_bytes = len(summary.catalog) * hyperparameters.factors * 4

    def create_placement(blocks: int) -> TaskPlacement:
        threads_per_task = max(min(thread_count, task_count * thread_count // blocks), 1)
        partitions_per_block = partition_count // (blocks * (train.replicas or 1))
        tiles = train.tiles or _choose_tile_count(threads_per_task, min(max_columns // blocks, partitions_per_block))
        replicas_per_group = max(threads_per_task // tiles, 1)
        replicas_for_all_threads = max(task_count // blocks, 1) * replicas_per_group
        replicas = train.replicas or max(min(replicas_for_all_threads, partition_count // (blocks * tiles)), 1)
        if hyperparameters.explicit and not train.tiles:
            column_limit = min(partition_count // replicas, _count_catalog_columns(summary))
            while item_bytes > SLICE_GROUPS * blocks * tiles * _MAX_SLICE_BYTES and 2 * tiles * blocks <= column_limit:
                tiles *= 2
        return TaskPlacement(Grid(blocks, tiles, partition_count, replicas), replicas_per_group, threads_per_task)

    if train.blocks:
        return create_placement(train.blocks).grid
    if train.replicas:  # blocks occupy the remaining tasks
        block_count = min(task_count // train.replicas, _count_catalog_columns(summary), max_blocks)
        return create_placement(max(block_count, 1)).grid
    block_counts = range(1, min(_MAX_DEFAULT_WIDTH, max_columns, max_blocks) + 1)
    placements = [create_placement(blocks) for blocks in block_counts if task_count % blocks == 0]
    grid = min(placements, key=lambda placement: count_shuffled_vectors(summary, placement)).grid
    max_replicas = get_loss(hyperparameters).max_replicas
    while grid.replicas > max_replicas and (wider_grids := _list_wider_grids(grid, summary, train)):
        grid = wider_grids[-1]
    return grid


def place_tasks(grid: Grid, resources: Resources) -> TaskPlacement:
    """Assign enough replicas to each task that all tasks can run at once."""
    if resources.is_local:
        return TaskPlacement(grid, grid.replicas, max(resources.executor_cores // grid.blocks, 1))
    group_count = 1 if grid.workers <= resources.task_cores else max(count_task_slots(resources) // grid.blocks, 1)
    replicas_per_group = -(-grid.replicas // group_count)
    return TaskPlacement(grid, replicas_per_group, min(replicas_per_group * grid.tiles, resources.task_cores))


def _estimate_vector_bytes(factor_count: int) -> int:
    return (factor_count + 10) * 4


def estimate_task_bytes(summary: DatasetSummary, hyperparameters: Hyperparameters, placement: TaskPlacement) -> int:
    """Return the peak memory of one training task: its cells, and its vectors as received, trained and sent."""
    vector_bytes = _estimate_vector_bytes(hyperparameters.factors)
    sample_count = summary.pair_count * (1 + hyperparameters.ratio if hyperparameters.method == "join" else 1)
    user_bytes = sample_count * 12 + summary.user_count * 3 * vector_bytes
    item_copies = placement.replicas_per_group + 2 if placement.grid.blocks == 1 else placement.replicas_per_group * 3
    item_bytes = len(summary.catalog) * item_copies * vector_bytes
    return int(user_bytes / placement.task_count + item_bytes / placement.grid.blocks)


def _add_block(grid: Grid, train: TrainSettings) -> Grid:
    """Return a grid with one more block, or `grid` if it cannot have more."""
    blocks = grid.blocks + 1
    partition_count = grid.groups
    if train.blocks or blocks > _get_max_blocks(partition_count, train):
        return grid
    replicas = train.replicas or max(min(grid.replicas, partition_count // (blocks * grid.tiles)), 1)
    tiles = train.tiles or _choose_tile_count(grid.tiles, partition_count // (blocks * replicas))
    return Grid(blocks, tiles, partition_count, replicas)


def plan_grid(
    summary: DatasetSummary,
    partition_count: int,
    hyperparameters: Hyperparameters,
    resources: Resources,
    train: TrainSettings,
) -> Grid:
    """Return the grid of `choose_grid`, with more blocks or fewer replicas if its tasks would not fit in memory."""
    task_count, thread_count = choose_tasks_and_threads(summary.pair_count, partition_count, resources)
    grid = choose_grid(task_count, thread_count, summary, partition_count, hyperparameters, train)
    memory_limit = train.block_memory_gb * GIB if train.block_memory_gb else resources.executor_memory
    if train.block_memory_gb:  # this limit is for one task
        max_concurrent_tasks = 1
    elif resources.is_local:
        max_concurrent_tasks = resources.executor_cores
    else:
        max_concurrent_tasks = max(resources.executor_cores // resources.task_cores, 1)

    def estimate_bytes(candidate: Grid) -> int:
        placement = place_tasks(candidate, resources)
        concurrent_tasks = min(-(-placement.task_count // resources.executor_count), max_concurrent_tasks)
        return estimate_task_bytes(summary, hyperparameters, placement) * concurrent_tasks

    while estimate_bytes(grid) > (memory_limit or _ASSUMED_MEMORY):
        next_grid = min(_list_wider_grids(grid, summary, train), key=estimate_bytes, default=grid)
        if estimate_bytes(next_grid) > 0.9 * estimate_bytes(grid):  # the item replicas do not dominate the memory
            next_grid = _add_block(grid, train)
        if next_grid == grid:
            break
        grid = next_grid
    required_bytes = estimate_bytes(grid)
    if memory_limit and required_bytes > memory_limit:
        remedy = "run on a cluster" if resources.is_local else "raise spark.executor.memoryOverhead"
        raise InputError(
            f"Training on {grid.blocks} block(s) needs about {required_bytes / GIB:.3g} GiB, but "
            f"{memory_limit / GIB:.3g} GiB is available to Python. Raise train.blocks, lower model.factors, or "
            f"{remedy} (train.block_memory_gb states what one task may use)."
        )
    return grid


def require_embedded_capacity(
    summary: DatasetSummary, hyperparameters: Hyperparameters, resources: Resources, train: TrainSettings
) -> None:
    """Reject a model that exceeds the embedded engine's memory. It cannot spill, so more blocks would not help."""
    required_bytes = estimate_task_bytes(summary, hyperparameters, TaskPlacement(Grid(1, 1, 1), 1, 1))
    memory_limit = resources.executor_memory
    if memory_limit and required_bytes > memory_limit and not train.block_memory_gb:
        raise SparkRequiredError(
            f"Training with {required_bytes / GIB:.3g} GiB of data in {memory_limit / GIB:.3g} GiB of memory"
        )


def estimate_embedded_bytes(row_count: int, settings: Settings) -> int:
    """Return a conservative estimate of a whole run's peak memory on the embedded engine, before users are counted.

    It assumes a distinct user or item for each of the first two million rows, and one for every 25 rows beyond.
    """
    vector_count = min(row_count, 2_000_000 + row_count // 25)
    return GIB // 2 + row_count * 80 + vector_count * 3 * _estimate_vector_bytes(settings.model.factors)

"""A data set split into cells, and cached in the tasks that train its users."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import ItemCatalog
from lfm_spark.engines.base import Broadcast, Engine, PartitionedCollection
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.grid import SLICE_GROUPS
from lfm_spark.training.cells import Cell, ItemLayout
from lfm_spark.training.schedule import TaskPlacement

_USER_COLUMN = 0


def _get_cell_column(slice_group: int, shift: int) -> int:
    """Return the cache column of the cells that train when `slice_group` has this `shift`."""
    return 1 + slice_group + SLICE_GROUPS * int(shift)


@dataclass(frozen=True)
class CellCache:
    """Partition t of each column belongs to training task t. Create it with `build_cell_cache`."""

    layout: Broadcast[ItemLayout]
    columns: list[PartitionedCollection[Any]]

    @property
    def users(self) -> PartitionedCollection[tuple[int, list[Embeddings]]]:
        """Each task's index, and the uninitialized embeddings of its user partitions."""
        return self.columns[_USER_COLUMN]

    def get_stratum(self, shifts: np.ndarray) -> PartitionedCollection[list[Cell]]:
        """Return the cells that train when the slice groups have these (SLICE_GROUPS,) `shifts`."""
        cells, *others = (self.columns[_get_cell_column(group, shift)] for group, shift in enumerate(shifts))
        for other in others:
            cells = cells.zip_with(other, operator.add)
        return cells

    def release(self) -> None:
        """Release all columns."""
        self.columns[_USER_COLUMN].release()


def build_cell_cache(
    engine: Engine,
    pairs: PartitionedCollection[Interactions],
    catalog: ItemCatalog,
    placement: TaskPlacement,
    has_labels: bool,
) -> CellCache:
    """Shuffle and cache the cells of `pairs`. With `has_labels`, only pairs with the value 1 count as history."""
    grid = placement.grid
    layout = engine.broadcast(ItemLayout.from_catalog(grid, catalog))
    column_count = 1 + SLICE_GROUPS * grid.blocks

    def split_partition(partition_pairs: Interactions) -> Iterator[tuple[int, list[list[Any]]]]:
        columns: list[list[Any]] = [[] for _ in range(column_count)]
        history = partition_pairs.select_positive_labels() if has_labels else partition_pairs
        columns[_USER_COLUMN].append(Embeddings.create_for_users(history))
        for cell in layout.value.split_into_cells(partition_pairs):
            slice_group, position = grid.locate_slice(cell.item_slice)
            columns[_get_cell_column(slice_group, (position - cell.partition) % grid.blocks)].append(cell)
        yield placement.get_partition_task(partition_pairs.partition), columns

    def concatenate_columns(task: int, partitions: list[list[list[Any]]]) -> Sequence[Any]:
        users, *cells = ([entry for columns in partitions for entry in columns[k]] for k in range(column_count))
        return [(task, users), *cells]

    with pairs.shuffle(split_partition, concatenate_columns, placement.task_count, one_task_each=True) as shuffled:
        return CellCache(layout, shuffled.cache_columns(column_count, "cells"))

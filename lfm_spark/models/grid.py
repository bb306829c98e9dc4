"""The DSGD grid: the assignment of users and items to cells, and the order in which the cells train.

Users are hashed into *partitions*. Items are assigned round-robin, by popularity, to *slices*: four for each column of
the grid, one in each *slice group*. With 2 blocks of 1 tile, and the items a (most popular) to h:

    slice group    0   1   2   3
    position 0     a   b   c   d
    position 1     e   f   g   h

In a stratum, user block k takes position (k + shift) % 2 of each slice group, with one shift for each group. The shifts
(0, 1, 1, 0) give block 0 the items a f g d and block 1 the items e b c h. The other stratum has the shifts
(1, 0, 0, 1), so an epoch visits every cell once. The shifts are redrawn in each epoch, because a softmax only compares
items that are in the same block. Inside a task, the same schedule runs again over tiles.

Several such grids can run in parallel, each with its own partitions and a *replica* of the items. See
`training.replica_merge`.
"""

from typing import NamedTuple

import numpy as np

SLICE_GROUPS = 4


class Grid(NamedTuple):
    """Together with the seed, the grid determines the model. The field names are stored in `model.json`."""

    blocks: int  # user partition p is in block `p % blocks`
    tiles: int  # in each block; threads train them in parallel
    groups: int  # the number of user partitions
    replicas: int = 1  # copies of the item factors, merged after each epoch

    @property
    def workers(self) -> int:
        """The number of tiles that can train at once."""
        return self.replicas * self.blocks * self.tiles

    @property
    def slices(self) -> int:
        """The number of item slices."""
        return SLICE_GROUPS * self.blocks * self.tiles

    def get_tile(self, partition: int) -> int:
        return partition // self.blocks % self.tiles

    def get_replica(self, partition: int) -> int:
        return partition // (self.blocks * self.tiles) % self.replicas

    def get_slice(self, slice_group: int, block_position: int, tile_position: int) -> int:
        """Return the index of a slice. Both positions wrap around."""
        return slice_group + SLICE_GROUPS * (block_position % self.blocks + self.blocks * (tile_position % self.tiles))

    def locate_slice(self, item_slice: int) -> tuple[int, int]:
        """Return the slice group and the block position of a slice."""
        return item_slice % SLICE_GROUPS, item_slice // SLICE_GROUPS % self.blocks

    def get_slice_owner(self, item_slice: int, shifts: np.ndarray) -> int:
        """Return the block that trains a slice in the stratum with these (SLICE_GROUPS,) `shifts`."""
        slice_group, position = self.locate_slice(item_slice)
        return int(position - shifts[slice_group]) % self.blocks

    def rank_items(self, popularity: np.ndarray) -> np.ndarray:
        """Return each item's int32 rank by descending popularity. Rank r is in slice `r % slices`."""
        ranks = np.empty(len(popularity), np.int32)
        ranks[np.argsort(-popularity, kind="stable")] = np.arange(len(popularity))
        return ranks

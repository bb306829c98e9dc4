"""Properties of the DSGD schedule."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.models.grid import SLICE_GROUPS, Grid
from lfm_spark.training.schedule import create_schedule


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 99))
def test_concurrent_tiles_are_disjoint_and_epoch_visits_every_cell_once(blocks, tiles, seed):
    grid = Grid(blocks, tiles, blocks * tiles)
    visited_cells = []
    for stratum, block_shifts in enumerate(create_schedule(blocks, seed)):
        for step in range(tiles):
            concurrent_slices = []
            for partition in range(grid.groups):
                block = partition % blocks
                tile_shifts = create_schedule(tiles, seed, stratum, block)[step]
                slices = [
                    grid.get_slice(group, block + block_shifts[group], grid.get_tile(partition) + tile_shifts[group])
                    for group in range(SLICE_GROUPS)
                ]
                assert {grid.get_slice_owner(item_slice, block_shifts) for item_slice in slices} == {block}
                concurrent_slices += slices
                visited_cells += [(partition, item_slice) for item_slice in slices]
            assert sorted(concurrent_slices) == list(range(grid.slices))
    assert sorted(visited_cells) == list(itertools.product(range(grid.groups), range(grid.slices)))


def test_slice_groups_take_every_relative_shift_over_epochs():
    assert len({(shifts[0] - shifts[1]) % 4 for epoch in range(20) for shifts in create_schedule(4, 0, epoch)}) == 4

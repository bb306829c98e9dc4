"""The split that holds out each user's last pairs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.data.splits import create_last_n_split
from tests.support.evaluation import EVENT_ROWS, to_events

SEED = np.uint64(1)


@given(EVENT_ROWS, st.integers(1, 3))
def test_last_pairs_and_all_later_rows_are_held_out(rows, n):
    events = to_events(rows)
    is_held_out = create_last_n_split(n, SEED)(events)
    all_pairs = events.get_training_pairs()
    train_pairs = events.filter_rows(~is_held_out).get_training_pairs()
    assert (train_pairs.counts == np.minimum(all_pairs.counts, np.maximum(all_pairs.counts - n, 1))).all()
    test_pairs = all_pairs.filter_rows(~train_pairs.contains_pairs(all_pairs))
    for user, timestamp in zip(test_pairs.user_indices, test_pairs.timestamps, strict=True):
        assert events.timestamps[~is_held_out & (events.user_indices == user)].max() <= timestamp


def test_timestamp_ties_are_broken_uniformly():
    events = to_events([(user, item, 0, True, True) for user in range(400) for item in range(4)])
    held_out_items = events.item_indices[create_last_n_split(1, SEED)(events)]
    assert np.bincount(held_out_items).tolist() == pytest.approx([100] * 4, abs=30)

"""Properties of the random and the last-n split rules."""

import itertools

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.data.splits import create_last_n_split, create_random_split
from lfm_spark.kernels.hashing import derive_seed

# (user, item, timestamp)
ROWS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=60)


def to_events(rows):
    users, items, timestamps = np.array(rows).T
    return build_events(0, [EncodedRows.from_keys(pa.array(users), pa.array(items), timestamps=timestamps)])


def select_held_out_pairs(events, split):
    columns = events.filter_rows(split(events)).get_id_columns()
    return set(zip(*(column.to_pylist() for column in columns), strict=True))


@given(ROWS, st.integers(2, 5), st.randoms())
def test_folds_partition_distinct_pairs_in_any_row_order(rows, fold_count, random):
    events = to_events(rows)
    shuffled_events = to_events(random.sample(rows, len(rows)))
    splits = [create_random_split(k / fold_count, (k + 1) / fold_count, derive_seed(1)) for k in range(fold_count)]
    folds = [select_held_out_pairs(events, split) for split in splits]
    assert sorted(itertools.chain(*folds)) == sorted({row[:2] for row in rows})
    assert folds == [select_held_out_pairs(shuffled_events, split) for split in splits]


@given(ROWS, st.integers(1, 3))
def test_last_n_holds_out_newest_pairs_and_keeps_one(rows, n):
    events = to_events(list({row[:2]: row for row in rows}.values()))
    is_held_out = create_last_n_split(n, derive_seed(1))(events)
    for user in range(len(events.users)):
        is_user = events.user_indices == user
        assert is_held_out[is_user].sum() == min(n, is_user.sum() - 1)
        newest_kept = events.timestamps[is_user & ~is_held_out].max()
        assert newest_kept <= events.timestamps[is_user & is_held_out].min(initial=99)

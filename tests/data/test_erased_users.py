"""Matching rows against the hashes of erased users."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.erased_users import ErasedUsers
from lfm_spark.data.interactions import NULL_TIMESTAMP


def test_rows_up_to_the_last_erasure_of_their_user_are_marked():
    erased = ErasedUsers.create_empty().add_users(pa.array([1, 2]), 10).add_users(pa.array(["2"]), 20)
    keys = pa.array([1, 1, 1, 2, 2, 3, None])
    timestamps = np.array([10, 11, NULL_TIMESTAMP, 15, 21, 0, 0])
    assert np.flatnonzero(erased.mark_erased_rows(keys, timestamps)).tolist() == [0, 2, 3]
    assert np.flatnonzero(erased.mark_erased_rows(keys, None)).tolist() == [0, 1, 2, 3, 4]


def test_equal_checksum_alone_marks_no_row():
    empty = ErasedUsers.create_empty()
    erased = replace(empty.add_users(pa.array([1]), 10), checksums=empty.add_users(pa.array([2]), 10).checksums)
    assert not erased.mark_erased_rows(pa.array([2]), None).any()

"""Properties of the hashes of ids and of their index."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.data.id_index import build_id_index
from lfm_spark.data.ids import assign_partitions, hash_ids
from lfm_spark.kernels.hashing import mix_bits


@given(
    st.sets(st.integers(-99, 99), min_size=1), st.lists(st.integers(-99, 99), max_size=9), st.sampled_from([int, str])
)
def test_id_index_matches_list_index(known_ids, query_ids, id_type):
    known_ids = list(map(id_type, [*known_ids, *range(100, 130)]))
    query_ids = list(map(id_type, query_ids))
    known_array = pa.array(known_ids)
    actual = build_id_index(known_array).find_indices(pa.array(query_ids, known_array.type))
    assert actual.tolist() == [known_ids.index(id_) if id_ in known_ids else -1 for id_ in query_ids]


def test_multiples_of_1024_are_partitioned_evenly():
    sizes = np.bincount(assign_partitions(pa.array(np.arange(16_000) * 1024), 16))
    assert sizes.min() > 880
    assert sizes.max() < 1120


def test_id_hashes_match_model_format_1():
    assert hash_ids(pa.array([0])).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's first output from seed 0
    assert hash_ids(pa.array(["x", "a"])[1:]) == mix_bits(np.array([0xAF63DC4C8601EC8C], np.uint64))  # FNV-1a of "a"

"""`TopKHeap` against a full sort."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.kernels.top_k import TopKHeap
from tests.support.kernels import HISTORIES, to_csr


@given(HISTORIES, st.integers(1, 200), st.integers(1, 150), st.integers(0, 99))
def test_top_k_matches_brute_force_with_ties_in_any_batch_order(histories, k, batch_size, seed):
    rng = np.random.default_rng(seed)
    queries, vectors = (rng.integers(-2, 3, (row_count, 3)).astype(np.float32) for row_count in (len(histories), 150))
    heap = TopKHeap(k, *to_csr(histories))
    for batch in np.split(rng.permutation(150).astype(np.int32), range(batch_size, 150, batch_size)):
        heap.push(0, queries @ vectors[batch].T, batch)
    indptr, items, _ = heap.get_sorted()
    for user, scores in enumerate(queries @ vectors.T):
        expected = [item for item in np.argsort(-scores, kind="stable") if item not in histories[user]][:k]
        assert items[indptr[user] : indptr[user + 1]].tolist() == expected

"""Properties of the alias table and of the negatives drawn from it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.kernels.hashing import derive_seed, mix_bits
from lfm_spark.kernels.sampling import add_negatives, build_alias_table
from tests.support.kernels import HISTORIES, to_csr


@given(st.lists(st.floats(0, 1000), min_size=1, max_size=40).filter(lambda weights: sum(weights) > 1e-3))
def test_alias_table_reproduces_its_weights(weights):
    item_count = len(weights)
    thresholds, choices = build_alias_table(np.arange(item_count), np.array(weights))
    thresholds = thresholds.clip(0, 1)
    mass = np.bincount(choices[:, 0], thresholds, item_count) + np.bincount(choices[:, 1], 1 - thresholds, item_count)
    np.testing.assert_allclose(mass / item_count, np.array(weights) / sum(weights), atol=1e-9)


@given(HISTORIES, st.integers(1, 4), st.integers(0, 99))
def test_negatives_are_distinct_unseen_and_within_quota(histories, ratio, seed):
    indptr, positives = to_csr(histories)
    seeds = mix_bits(derive_seed(seed) + np.arange(len(histories), dtype=np.uint64))
    alias_table = build_alias_table(np.arange(30), np.arange(1, 31))
    weights = (positives + 0.5).astype(np.float32)
    negative_counts = np.diff(indptr) * float(ratio)
    users, items, labels, weights = add_negatives(indptr, positives, weights, negative_counts, seeds, alias_table, 30)
    assert weights.tolist() == np.where(labels == 1, items + 0.5, 1).tolist()
    for user, history in enumerate(histories):
        negatives = items[(users == user) & (labels == 0)].tolist()
        assert sorted(items[(users == user) & (labels == 1)]) == history
        assert len(set(negatives) - set(history)) == len(negatives) <= ratio * len(history)

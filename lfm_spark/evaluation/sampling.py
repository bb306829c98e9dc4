"""Reducing a test set, for the measurements that need fewer users than the split has."""

import numpy as np

from lfm_spark.data.ids import hash_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import Dataset
from lfm_spark.kernels.hashing import mix_bits, to_uniform

_MAX_USER_FRACTION = 0.8  # a larger sample would save too little


def sample_test_users(test: Dataset, user_count: int) -> Dataset:
    """Return about `user_count` users of `test`. The result has the lifetime of `test`, and needs no release."""
    fraction = user_count / max(test.summary.user_count, 1)
    if fraction > _MAX_USER_FRACTION:
        return test

    def select_users(pairs: Interactions) -> Interactions:
        hashes = mix_bits(mix_bits(hash_ids(pairs.users)))  # independent of the sample that `test` is itself
        return pairs.take_users(np.flatnonzero(to_uniform(hashes) < fraction))

    return Dataset.from_pairs(test.engine, test.ids, test.pairs.map(select_users))

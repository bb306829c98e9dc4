"""The forward pass of the second stage's network."""

import numpy as np
import pytest

from lfm_spark.features.reranker import Network


@pytest.mark.parametrize("column_count", [1, 16, 45])
def test_scores_match_numpy_and_do_not_depend_on_the_batch(column_count):
    rng = np.random.default_rng(0)
    network = Network(*(rng.standard_normal(shape, np.float32) for shape in [column_count, (36, column_count), 36, 36]))
    values = rng.standard_normal((column_count, 3001), np.float32)
    scores = network.compute_scores(values)
    activations = np.maximum(network.hidden @ values + network.biases[:, None], 0)
    np.testing.assert_allclose(scores, network.linear @ values + network.output @ activations, atol=1e-3)
    for batch in (slice(0, 0), slice(5, 6), slice(3, 133), slice(1001, 3001)):
        np.testing.assert_array_equal(network.compute_scores(values[:, batch]), scores[batch])

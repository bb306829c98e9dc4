"""The objective and the optimizer of the feature weights."""

import numpy as np
import pytest

from lfm_spark.features.base import LogProfile
from lfm_spark.features.blend import get_default_weights
from lfm_spark.kernels.validation import compute_smooth_ndcg
from lfm_spark.ranking.weight_fitting import CANDIDATE_COUNT, RankingExamples, fit_weights


def test_smooth_ndcg_gradient_equals_finite_differences_and_limit_equals_dcg():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 3, 12)).astype(np.float32)
    gains = (rng.random((30, 12)) < 0.2).astype(np.float32)
    discounts = (1 / np.log2(np.arange(14) + 2)).astype(np.float32)
    weights = np.array([1.0, -0.5, 0.2])

    def compute_objective(point, smoothing=0.5):
        return compute_smooth_ndcg(features, np.full(30, 12), gains, point, discounts, smoothing)

    steps = np.eye(3) * 1e-3
    expected = [(compute_objective(weights + step)[0] - compute_objective(weights - step)[0]) / 2e-3 for step in steps]
    np.testing.assert_allclose(compute_objective(weights)[1], expected, atol=0.03)
    ranks = np.argsort(np.argsort(-np.einsum("k,ukc->uc", weights, features)))
    assert compute_objective(weights, 1e-5)[0] == pytest.approx((gains * discounts[ranks]).sum(), rel=1e-4)


def test_few_users_change_weights_less_than_many():
    prior = get_default_weights(LogProfile("time"))
    features = np.random.default_rng(0).normal(size=(600, len(prior), CANDIDATE_COUNT)).astype(np.float32)
    gains = (features[:, 1] == features[:, 1].max(axis=1, keepdims=True)).astype(np.float32)

    def compute_weight_changes(user_count):
        candidate_counts = np.full(user_count, CANDIDATE_COUNT)
        examples = RankingExamples(np.arange(user_count), candidate_counts, features[:user_count], gains[:user_count])
        fitted = fit_weights(examples, prior, 10)
        return np.array([fitted[name] - prior[name] for name in prior])

    assert not compute_weight_changes(0).any()
    assert compute_weight_changes(600).argmax() == 1
    assert np.abs(compute_weight_changes(5)).max() < 0.1 * compute_weight_changes(600).max()

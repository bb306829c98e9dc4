"""The second stage's optimizer, and its choice of method, on examples with a planted rule."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from lfm_spark.features.registry import FEATURES
from lfm_spark.features.reranker import FIRST_STAGE, RERANKER, SecondStage
from lfm_spark.kernels.hashing import mix_bits
from lfm_spark.ranking import network_training
from lfm_spark.ranking.network_training import compute_gradient, fit_second_stage
from lfm_spark.ranking.weight_fitting import RankingExamples
from tests.support.kernels import estimate_gradient

NAMES = [name for feature in FEATURES for name in feature.weight_names]
BLEND = SimpleNamespace(features=FEATURES, weights={"taste": 1.0})


def generate_examples(compute_utility, user_count=600, seed=0):
    """Generate 20 random candidates for each user, of which the one with the highest utility is the hit."""
    features = np.random.default_rng(seed).normal(size=(user_count, len(NAMES), 20)).astype(np.float32)
    utilities = compute_utility(dict(zip(NAMES, features.transpose(1, 0, 2), strict=True)))
    gains = (utilities == utilities.max(axis=1, keepdims=True)).astype(np.float32)
    return RankingExamples(mix_bits(np.arange(user_count, dtype=np.uint64)), np.full(user_count, 20), features, gains)


def compute_nonlinear_utility(values):
    return values["taste"] + 2 * np.abs(values["item_age"])


def compute_accuracy(stage, examples):
    scores = np.array([stage.mean_network.compute_scores(values) for values in examples.features])
    return np.mean(scores.argmax(axis=1) == examples.gains.argmax(axis=1))


def test_gradient_equals_finite_differences():
    rng = np.random.default_rng(0)
    parameters = rng.normal(0, 0.5, (4, 5))
    values = rng.normal(size=(3, 4, 6))
    padding = np.where(np.arange(6) < [[6], [4], [5]], 0, -np.inf)
    labels = rng.random((3, 6)) * (np.arange(6) < 2)

    def compute_loss(point):
        activations = point[:, :-1] @ values
        scores = point[0, -1] * activations[:, 0] + point[1:, -1] @ np.maximum(activations[:, 1:], 0) + padding
        probabilities = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
        exponent = network_training._LOSS_EXPONENT
        return -(labels * (network_training._REFERENCE_COUNT * probabilities) ** exponent).sum() / exponent / 3

    expected = estimate_gradient(compute_loss, parameters)
    np.testing.assert_allclose(compute_gradient(parameters, values, padding, labels), expected, atol=1e-4)


def test_reranker_learns_a_nonlinear_rule_and_survives_storage():
    stage = fit_second_stage(generate_examples(compute_nonlinear_utility), 600, BLEND, 10)
    assert stage.method == RERANKER
    assert compute_accuracy(stage, generate_examples(compute_nonlinear_utility, seed=1)) > 0.6  # 0.25 for `taste`
    restored = SecondStage.from_metadata(json.loads(json.dumps(stage.to_metadata())))
    assert all(
        (actual == expected).all() for actual, expected in zip(restored.mean_network, stage.mean_network, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("taste", FIRST_STAGE), ("trend_2", "trending:trend_2"), ("trend_slow", "trending:trend_slow")],
)
def test_simple_method_ranks_where_the_reranker_does_not_beat_it(name, expected):
    assert fit_second_stage(generate_examples(lambda values: values[name]), 600, BLEND, 10).method == expected


def test_figures_are_of_held_out_users():
    examples = generate_examples(lambda values: np.random.default_rng(1).random((150, 20)), user_count=150)
    stage = fit_second_stage(examples, 150, BLEND, 10)
    assert compute_accuracy(stage, examples) > 0.25  # 0.05 by chance: the networks have memorized noise
    assert stage.ndcg_by_method[RERANKER] == pytest.approx(0.227, abs=0.06)  # that of a random order


def test_warm_start_keeps_what_earlier_users_taught():
    previous = fit_second_stage(generate_examples(compute_nonlinear_utility), 600, BLEND, 10)
    few = generate_examples(compute_nonlinear_utility, user_count=40, seed=2)
    test = generate_examples(compute_nonlinear_utility, seed=1)
    warm = fit_second_stage(few, 40, BLEND, 10, previous)
    assert warm.user_count == 640
    assert compute_accuracy(warm, test) > 0.55 > 0.4 > compute_accuracy(fit_second_stage(few, 40, BLEND, 10), test)

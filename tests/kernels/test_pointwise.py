"""The pointwise kernels against finite differences and a worked example."""

import itertools

import numpy as np
import pytest

from lfm_spark.kernels.optimizer_state import ACCUMULATOR, BIAS, BIAS_ACCUMULATOR, REGULARIZATION
from lfm_spark.kernels.pointwise import add_gradient, get_sgd_kernel
from tests.support.kernels import estimate_gradient

f32 = np.float32
FACTORS = 8


def create_parameters(vector, bias, regularization, accumulator=1.0):
    state = np.zeros((1, 4), f32)
    state[0, [BIAS, REGULARIZATION, ACCUMULATOR, BIAS_ACCUMULATOR]] = bias, regularization, accumulator, accumulator
    return np.array([vector], f32), state


def create_sample(target):
    return np.zeros(1, np.uint32), np.zeros(1, np.uint32), np.array([target], f32)


@pytest.mark.parametrize(
    ("logistic", "biased", "adaptive", "weight"),
    [(*flags, None) for flags in itertools.product([False, True], repeat=3)]
    + [(False, True, True, 2.5), (True, True, True, 0.3)],
)
def test_step_follows_gradient(logistic, biased, adaptive, weight):
    initial = np.random.default_rng(0).normal(0, 0.4, (2, FACTORS + 1))  # the user and the item, with the bias last
    initial[:, -1] *= biased

    def compute_objective(point):
        user, item = point
        score = 0.3 + user[:-1] @ item[:-1] + user[-1] + item[-1]
        loss = np.log1p(np.exp(-score)) if logistic else (1 - score) ** 2 / 2
        return (weight or 1) * loss + 0.1 / 2 * user @ user + 0.3 / 2 * item @ item

    user = create_parameters(initial[0, :-1], initial[0, -1], 0.1, accumulator=4)
    item = create_parameters(initial[1, :-1], initial[1, -1], 0.3, accumulator=4)
    weights = np.array([weight], f32) if weight else None
    kernel = get_sgd_kernel(FACTORS, logistic, adaptive, biased)
    kernel(create_sample(1), weights, user, item, mean=f32(0.3), learning_rate=f32(0.5))

    gradients = estimate_gradient(compute_objective, initial)
    gradients[:, -1] *= biased
    updated = [[*matrix[0], state[0, BIAS]] for matrix, state in (user, item)]
    np.testing.assert_allclose(updated, initial - (0.25 if adaptive else 0.5) * gradients, atol=1e-5)
    for (_, state), gradient in zip((user, item), gradients, strict=True):
        assert state[0, ACCUMULATOR] == pytest.approx(4 + adaptive * np.mean(gradient[:-1] ** 2), rel=1e-5)
        assert state[0, BIAS_ACCUMULATOR] == pytest.approx(4 + adaptive * gradient[-1] ** 2, rel=1e-5)


@pytest.mark.parametrize("sample_count", [0, 1, 2, 7])
def test_each_sample_gets_exactly_one_step(sample_count):
    rows = np.arange(sample_count, dtype=np.uint32)
    targets = np.arange(1, sample_count + 1, dtype=f32)
    user_factors, item_factors = np.zeros((2, 7, FACTORS), f32)
    user_state, item_state = np.zeros((2, 7, 4), f32)
    kernel = get_sgd_kernel(FACTORS, False, False, True)
    samples = (rows, rows, targets)
    loss = kernel(samples, None, (user_factors, user_state), (item_factors, item_state), f32(0), f32(0.125))
    assert loss == np.square(targets).sum()
    assert user_state[:sample_count, BIAS].tolist() == (targets / 8).tolist()


def test_step_matches_worked_example():
    # The score is 3 + 0.1 - 0.2 + (0.5 - 2) = 1.4, so the error is 2.6. The item's update uses the old user factors.
    user_factors, user_state = create_parameters([1, 2], 0.1, 0.5)
    item_factors, item_state = create_parameters([0.5, -1], -0.2, 0.25)
    kernel = get_sgd_kernel(2, False, False, True)
    loss = kernel(create_sample(4), None, (user_factors, user_state), (item_factors, item_state), f32(3), f32(0.1))
    actual = [loss, *user_factors[0], *item_factors[0]]
    np.testing.assert_allclose(actual, [6.76, 1.08, 1.64, 0.7475, -0.455], rtol=1e-5)
    np.testing.assert_allclose([user_state[0, BIAS], item_state[0, BIAS]], [0.355, 0.065], rtol=1e-5)


def test_full_batch_gradient_matches_finite_differences():
    parameters = np.random.default_rng(0).normal(size=(5, 4))
    users = np.array([0, 0, 1])
    items = np.array([2, 3, 3])
    targets = np.array([1.0, -1, 2])

    def compute_objective(point):
        scores = (point[users, :3] * point[items, :3]).sum(1) + point[users, 3] + point[items, 3]
        return np.square(scores - targets).sum()

    gradient = np.zeros_like(parameters)
    assert add_gradient(users, items, targets, parameters, gradient) == pytest.approx(compute_objective(parameters))
    np.testing.assert_allclose(gradient, estimate_gradient(compute_objective, parameters), atol=1e-5)

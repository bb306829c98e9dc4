"""The softmax kernel against finite differences and numpy."""

import numpy as np
import pytest

from lfm_spark.kernels.jit import compile_kernel
from lfm_spark.kernels.optimizer_state import ACCUMULATOR
from lfm_spark.kernels.sampling import build_alias_table
from lfm_spark.kernels.simd import approximate_exp
from lfm_spark.kernels.softmax import (
    StepParameters,
    allocate_workspace,
    get_softmax_kernel,
    multiply_matrices,
    split_into_chunks,
)
from tests.support.kernels import estimate_gradient, to_csr

f32 = np.float32
FACTORS = 8


def normalize_rows(matrix):
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def split_parameters(matrix, state, user_count):
    """Return views of the users' and of the items' parameters, whose rows are in that order."""
    return (matrix[:user_count], state[:user_count]), (matrix[user_count:], state[user_count:])


def create_step_parameters(batch_size):
    return StepParameters(
        batch_size, inverse_temperature=f32(2), user_learning_rate=f32(0.2), item_learning_rate=f32(0.1)
    )


@pytest.mark.parametrize(("long_history", "weighted"), [(False, False), (True, False), (False, True)])
def test_step_follows_gradient_on_sphere(long_history, weighted):
    """Item 2 is drawn five times. It is a negative for user 0. User 1 has seen it, and so has no negatives."""
    indptr, positives = to_csr([[0, 1], [1, 2, *range(3, 40 * long_history)]])
    initial = normalize_rows(np.random.default_rng(0).normal(size=(42, FACTORS)))
    weights = np.array([0.5, 3, 1, 2], f32) if weighted else None

    def compute_objective(point):
        vectors = normalize_rows(point)
        exp_logits = np.exp(vectors[2:] @ vectors[0] / 0.5)
        losses = -np.log(exp_logits[:2] / (exp_logits[:2] + 5 * exp_logits[2]))
        return losses @ (weights[:2] if weighted else np.ones(2))

    actual = initial.astype(f32)
    state = np.ones((42, 4), f32)
    loss = get_softmax_kernel(FACTORS)(
        split_into_chunks(indptr, 16, np.uint64(0)),
        indptr,
        positives,
        weights,
        *split_parameters(actual, state, user_count=2),
        alias_table=build_alias_table(np.array([2]), np.ones(1)),
        workspace=allocate_workspace(40, FACTORS, batch_size=64, draw_count=5, max_chunk_length=16),
        step_parameters=create_step_parameters(64),
        seed=np.uint64(1),
    )

    gradient = estimate_gradient(compute_objective, initial)
    accumulators = 1 + np.square(gradient).sum(axis=1, keepdims=True)
    expected = initial - np.repeat([0.2, 0.1], [2, 40])[:, None] * gradient / np.sqrt(accumulators)
    assert loss == pytest.approx(compute_objective(initial), rel=1e-4)
    np.testing.assert_allclose(actual, normalize_rows(expected), atol=1e-4)
    np.testing.assert_allclose(state[:, ACCUMULATOR], accumulators[:, 0], rtol=1e-3)


@pytest.mark.parametrize(
    ("factor_count", "batch_size"), [(FACTORS, 3), (FACTORS, 70), pytest.param(100, 5, marks=pytest.mark.slow)]
)
def test_consecutive_batches_match_numpy(factor_count, batch_size):
    """There are 3,000 draws from 9 items. Their multiplicities are read from the kernel's workspace."""
    rng = np.random.default_rng(0)
    user_count = 75
    item_count = 30
    histories = [np.sort(rng.choice(item_count, rng.integers(1, 12), replace=False)) for _ in range(user_count)]
    indptr, positives = to_csr(histories)
    expected = normalize_rows(rng.normal(size=(user_count + item_count, factor_count)))
    accumulators = np.ones(len(expected))
    learning_rates = np.repeat([0.2, 0.1], [user_count, item_count])
    actual = expected.astype(f32)
    parameters = split_parameters(actual, np.ones((len(actual), 4), f32), user_count)
    alias_table = build_alias_table(np.arange(9), np.arange(1, 10))
    workspace = allocate_workspace(item_count, factor_count, batch_size, draw_count=3000, max_chunk_length=16)
    chunks = split_into_chunks(indptr, 16, np.uint64(0))
    kernel = get_softmax_kernel(factor_count)
    step_parameters = create_step_parameters(batch_size)

    for seed, batch in enumerate(np.split(chunks, range(batch_size, user_count, batch_size))):
        kernel(batch, indptr, positives, None, *parameters, alias_table, workspace, step_parameters, np.uint64(seed))
        multiplicities = np.bincount(workspace.item_by_slot[:9], workspace.multiplicities[:9], item_count)
        assert multiplicities.sum() == 3000
        gradient = np.zeros_like(expected)
        for user in batch[:, 0]:
            history = histories[user]
            exp_logits = np.exp(2 * expected[user_count:] @ expected[user])
            negative_terms = np.where(np.isin(np.arange(item_count), history), 0, multiplicities * exp_logits)
            denominators = exp_logits[history] + negative_terms.sum()
            logit_gradient = negative_terms * np.sum(1 / denominators)
            logit_gradient[history] -= negative_terms.sum() / denominators
            gradient[user] += 2 * logit_gradient @ expected[user_count:]
            gradient[user_count:] += 2 * np.outer(logit_gradient, expected[user])
        gradient -= expected * (gradient * expected).sum(axis=1, keepdims=True)
        accumulators += np.square(gradient).sum(axis=1)
        expected = normalize_rows(expected - (learning_rates / np.sqrt(accumulators))[:, None] * gradient)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("transpose_left", [False, True])
def test_matrix_product_matches_numpy(transpose_left):
    left, right = np.random.default_rng(0).normal(size=(2, 128, 128)).astype(f32)
    output = np.zeros_like(right)
    compile_kernel(multiply_matrices)(left, transpose_left, right, 7, 33, output)
    np.testing.assert_allclose(output[:7], (left.T if transpose_left else left)[:7, :33] @ right[:33], atol=1e-4)


def test_approximate_exp_is_accurate_at_lowest_temperature():
    logits = np.linspace(-25, 25, 101, dtype=f32)
    np.testing.assert_allclose(list(map(compile_kernel(approximate_exp), logits)), np.exp(logits), rtol=1e-3)


def test_chunks_split_each_history_evenly():
    chunks = split_into_chunks(np.array([0, 0, 3, 20]), 16, np.uint64(0))
    assert sorted(chunks.tolist()) == [[1, 0, 3], [2, 3, 11], [2, 11, 20]]

"""Funk-SVD: one SGD step for each sample, with or without a sigmoid on the score."""

import functools
import math
from collections.abc import Callable

import numpy as np

from lfm_spark.kernels.jit import compile_kernel
from lfm_spark.kernels.optimizer_state import ACCUMULATOR, BIAS, BIAS_ACCUMULATOR, REGULARIZATION
from lfm_spark.kernels.simd import dot, load_vector, prefetch, store_vector

f32 = np.float32
_STREAM_COUNT = 2
_PREFETCH_DISTANCE = 6  # samples of one stream


@functools.cache
def get_sgd_kernel(factor_count: int, applies_sigmoid: bool, adaptive: bool, biased: bool) -> Callable[..., float]:
    """Return the kernel specialized for these constants. With a constant `factor_count`, vectors stay in registers."""

    def run_sgd(
        samples: tuple[np.ndarray, np.ndarray, np.ndarray],
        weights: np.ndarray | None,
        user_parameters: tuple[np.ndarray, ...],
        item_parameters: tuple[np.ndarray, ...],
        mean: np.float32,
        learning_rate: np.float32,
    ) -> float:
        """Update the parameters in place for each sample, and return the summed loss before the updates.

        `samples` is (uint32 user rows, uint32 item rows, float32 targets). Each side's parameters are float32
        (ids, factors) factors and (ids, 4) optimizer state. Adjacent samples have the same user, so each would depend
        on the previous update. The samples are therefore split into `_STREAM_COUNT` streams, which are interleaved.
        """
        users, items, targets = samples
        user_factors, user_state = user_parameters
        item_factors, item_state = item_parameters
        total_loss = 0.0
        sample_count = len(users)
        stream_length = (sample_count + _STREAM_COUNT - 1) // _STREAM_COUNT
        for iteration in range(stream_length * _STREAM_COUNT):
            position = (iteration % _STREAM_COUNT) * stream_length + iteration // _STREAM_COUNT
            if position >= sample_count:
                continue
            sample = np.uint64(position)
            upcoming = np.uint64(min(position + _PREFETCH_DISTANCE, sample_count - 1))
            user = users[sample]
            item = items[sample]
            prefetch(user_factors, users[upcoming], factor_count)
            prefetch(item_factors, items[upcoming], factor_count)
            user_vector = load_vector(user_factors, user, 0, factor_count)
            item_vector = load_vector(item_factors, item, 0, factor_count)
            user_bias = user_state[user, BIAS]
            user_accumulator = user_state[user, ACCUMULATOR]
            user_l2 = user_state[user, REGULARIZATION]
            item_bias = item_state[item, BIAS]
            item_accumulator = item_state[item, ACCUMULATOR]
            item_l2 = item_state[item, REGULARIZATION]
            product = dot(user_vector, item_vector)
            score = product + (mean + user_bias + item_bias)
            if applies_sigmoid:
                probability = f32(1) / (f32(1) + math.exp(-score))
                error = targets[sample] - probability
                loss = math.log1p(math.exp(-abs(score))) + max(score, f32(0)) - score * targets[sample]
            else:
                error = targets[sample] - score
                loss = error * error
            if weights is not None:
                error = error * weights[sample]
                loss = loss * weights[sample]
            total_loss += loss

            user_rate = learning_rate
            item_rate = learning_rate
            if adaptive:
                user_rate = learning_rate / math.sqrt(user_accumulator)
                item_rate = learning_rate / math.sqrt(item_accumulator)
                # The gradients' squared norms are expanded, so that their inner products do not depend on `error`.
                user_square = dot(user_vector, user_vector)
                item_square = dot(item_vector, item_vector)
                cross_term = f32(2) * error * product
                user_gradient_square = error * error * item_square + user_l2 * (user_l2 * user_square - cross_term)
                item_gradient_square = error * error * user_square + item_l2 * (item_l2 * item_square - cross_term)
                user_state[user, ACCUMULATOR] = user_accumulator + user_gradient_square * f32(1 / factor_count)
                item_state[item, ACCUMULATOR] = item_accumulator + item_gradient_square * f32(1 / factor_count)
            updated_user = (f32(1) - user_rate * user_l2) * user_vector + (user_rate * error) * item_vector
            store_vector(user_factors, user, 0, updated_user)
            updated_item = (f32(1) - item_rate * item_l2) * item_vector + (item_rate * error) * user_vector
            store_vector(item_factors, item, 0, updated_item)

            if biased:
                user_bias_descent = error - user_l2 * user_bias
                item_bias_descent = error - item_l2 * item_bias
                if adaptive:
                    user_rate = learning_rate / math.sqrt(user_state[user, BIAS_ACCUMULATOR])
                    item_rate = learning_rate / math.sqrt(item_state[item, BIAS_ACCUMULATOR])
                    user_state[user, BIAS_ACCUMULATOR] += user_bias_descent * user_bias_descent
                    item_state[item, BIAS_ACCUMULATOR] += item_bias_descent * item_bias_descent
                user_state[user, BIAS] = user_bias + user_rate * user_bias_descent
                item_state[item, BIAS] = item_bias + item_rate * item_bias_descent
        return total_loss

    return compile_kernel(run_sgd)


@compile_kernel
def add_gradient(
    users: np.ndarray, items: np.ndarray, targets: np.ndarray, parameters: np.ndarray, gradient: np.ndarray
) -> float:
    """Add the gradient of the summed squared error to `gradient`, and return that sum.

    `parameters` and `gradient` are (ids, factors + 1), with the bias last. `users` and `items` both index their rows.
    """
    factor_count = parameters.shape[1] - 1
    total_loss = 0.0
    for sample in range(len(users)):
        user = users[sample]
        item = items[sample]
        residual = parameters[user, factor_count] + parameters[item, factor_count] - targets[sample]
        for k in range(factor_count):
            residual += parameters[user, k] * parameters[item, k]
        total_loss += residual * residual
        for k in range(factor_count):
            gradient[user, k] += 2 * residual * parameters[item, k]
        for k in range(factor_count):
            gradient[item, k] += 2 * residual * parameters[user, k]
        gradient[user, factor_count] += 2 * residual
        gradient[item, factor_count] += 2 * residual
    return total_loss

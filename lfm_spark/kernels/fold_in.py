"""Fold-in: fitting user factors against fixed item factors.

Each kernel fills its float32 output with one row for each user. User u has the ascending item rows
`items[indptr[u]:indptr[u + 1]]`, with float32 `weights` in the same layout, and `item_factors` is float32
(items, factors). No kernel calls BLAS, whose rounding depends on the shape of a batch, so a user's result does not
depend on the other users.
"""

import math

import numpy as np

from lfm_spark.kernels.hashing import GOLDEN_GAMMA
from lfm_spark.kernels.jit import compile_inline, compile_kernel
from lfm_spark.kernels.sampling import (
    MAX_DRAWS_PER_NEGATIVE,
    draw_fraction,
    draw_from_alias_table,
    draw_integer,
    mix_bits,
)
from lfm_spark.kernels.simd import approximate_exp, compute_dot_product, load_vector, store_vector, zeros
from lfm_spark.kernels.sparse import find_sorted

f32 = np.float32
_BATCH_PAIR_COUNT = 768  # of the users who take the same step consecutively, while it all is in the CPU cache
_SLOT_WIDTH = 64  # negatives whose logits are summed in registers


@compile_inline
def _compute_dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = f32(0)
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@compile_inline
def _add_scaled(target: np.ndarray, scale: float | np.float32, vector: np.ndarray) -> None:
    for k in range(len(vector)):
        target[k] += scale * vector[k]


@compile_inline
def _normalize_vector(vector: np.ndarray) -> None:
    inverse_norm = f32(1) / max(f32(math.sqrt(_compute_dot(vector, vector))), f32(1e-15))
    for k in range(len(vector)):
        vector[k] *= inverse_norm


@compile_kernel
def fold_in_on_sphere(
    indptr: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    item_factors: np.ndarray,
    negatives: np.ndarray,
    negative_factors: np.ndarray,
    negative_weight: np.float32,
    inverse_temperature: np.float32,
    step_sizes: np.ndarray,
    user_factors: np.ndarray,
) -> None:
    """Minimize the sampled softmax loss by normalized gradient steps, starting at the mean of each user's items.

    `negatives` is (steps, negatives), ascending in each step; their number is a multiple of `_SLOT_WIDTH`.
    `negative_factors` is (steps x factors, negatives). `step_sizes` is (steps,), approximately in radians. The
    (users, factors) `user_factors` must be passed as zeros.
    """
    factor_count = user_factors.shape[1]
    negative_count = negatives.shape[1]
    exp_logits = np.empty((1, negative_count), f32)
    normalizers = np.empty(len(items), f32)
    descent = np.empty(factor_count, f32)  # the negative gradient
    batch_stop = 0
    while batch_stop < len(user_factors):
        batch_start = batch_stop
        while batch_stop < len(user_factors) and indptr[batch_stop] - indptr[batch_start] < _BATCH_PAIR_COUNT:
            for pair in range(indptr[batch_stop], indptr[batch_stop + 1]):
                _add_scaled(user_factors[batch_stop], weights[pair], item_factors[items[pair]])
            _normalize_vector(user_factors[batch_stop])
            batch_stop += 1
        for step in range(len(step_sizes)):
            step_negatives = negatives[step]
            first_row = step * factor_count
            for user in range(batch_start, batch_stop):
                user_vector = user_factors[user]
                for slot in range(0, negative_count, _SLOT_WIDTH):
                    logits = zeros(_SLOT_WIDTH)
                    for k in range(factor_count):
                        logits = logits + user_vector[k] * load_vector(
                            negative_factors, first_row + k, slot, _SLOT_WIDTH
                        )
                    store_vector(exp_logits, 0, slot, approximate_exp(logits * inverse_temperature) * negative_weight)
                pairs = range(np.uint64(indptr[user]), np.uint64(indptr[user + 1]))
                slot = 0
                for pair in pairs:  # mask the negatives that are in the history
                    while slot < negative_count and step_negatives[slot] <= items[pair]:
                        if step_negatives[slot] == items[pair]:
                            exp_logits[0, slot] = 0
                        slot += 1
                negative_sum = f32(0)
                for slot in range(negative_count):
                    negative_sum += exp_logits[0, slot]

                # The positives take three passes, so that no pass has a long dependency chain.
                for pair in pairs:
                    normalizers[pair] = compute_dot_product(user_factors, user, item_factors, items[pair])
                normalizer_sum = f32(0)
                for k in range(factor_count):
                    descent[k] = 0
                for pair in pairs:
                    exp_logit = approximate_exp(normalizers[pair] * inverse_temperature)
                    normalizers[pair] = weights[pair] / (exp_logit + negative_sum)
                for pair in pairs:
                    normalizer_sum += normalizers[pair]
                    _add_scaled(descent, negative_sum * normalizers[pair], item_factors[items[pair]])
                for k in range(factor_count):
                    descent[k] -= normalizer_sum * compute_dot_product(exp_logits, 0, negative_factors, first_row + k)
                _add_scaled(descent, -_compute_dot(descent, user_vector), user_vector)  # keep the tangent part
                _normalize_vector(descent)
                _add_scaled(user_vector, step_sizes[step], descent)
                _normalize_vector(user_vector)


@compile_kernel
def fold_in_least_squares(
    indptr: np.ndarray,
    items: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    item_factors: np.ndarray,
    bias_input: float,
    penalties: np.ndarray,
    solutions: np.ndarray,
) -> None:
    """Solve each user's weighted ridge regression by conjugate gradients, with the (users,) L2 `penalties`.

    `solutions` is (users, factors + 1): the factors, then the coefficient of the constant `bias_input`.
    """
    width = solutions.shape[1]
    solution = np.empty(width)
    residual = np.empty(width)
    direction = np.empty(width)
    product = np.empty(width)  # of the normal equations' matrix with `direction`
    for user in range(len(solutions)):
        for k in range(width):
            solution[k] = 0
            residual[k] = 0
        for pair in range(indptr[user], indptr[user + 1]):
            _add_scaled(residual, float(weights[pair] * targets[pair]), item_factors[items[pair]])
            residual[-1] += weights[pair] * targets[pair] * bias_input
        squared_residual = 0.0
        for k in range(width):
            direction[k] = residual[k]
            squared_residual += residual[k] * residual[k]
        tolerance = squared_residual * 1e-10
        for _ in range(2 * width):
            if squared_residual <= tolerance:
                break
            for k in range(width):
                product[k] = penalties[user] * direction[k]
            for pair in range(indptr[user], indptr[user + 1]):
                item_vector = item_factors[items[pair]]
                score = direction[-1] * bias_input
                for k in range(len(item_vector)):
                    score += direction[k] * item_vector[k]
                _add_scaled(product, weights[pair] * score, item_vector)
                product[-1] += weights[pair] * score * bias_input
            curvature = 0.0
            for k in range(width):
                curvature += direction[k] * product[k]
            step_size = squared_residual / curvature
            previous_squared_residual = squared_residual
            squared_residual = 0.0
            for k in range(width):
                solution[k] += step_size * direction[k]
                residual[k] -= step_size * product[k]
                squared_residual += residual[k] * residual[k]
            for k in range(width):
                direction[k] = residual[k] + squared_residual / previous_squared_residual * direction[k]
        for k in range(width):
            solutions[user, k] = solution[k]


@compile_kernel
def fold_in_by_sgd(
    indptr: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    item_factors: np.ndarray,
    item_offsets: np.ndarray,
    alias_table: tuple[np.ndarray, np.ndarray],
    negative_ratio: float,
    flags: tuple[bool, bool, bool],
    regularization: np.ndarray,
    learning_rates: np.ndarray,
    seed: np.uint64,
    solutions: np.ndarray,
) -> None:
    """Run one SGD epoch for each of `learning_rates` on each user's positives and newly drawn negatives.

    `flags` is (applies_sigmoid, adaptive, biased), `item_offsets` is the mean plus each item's bias, and
    `regularization` is (users,). `solutions` is (users, factors + 1), with the bias last, and must be passed as zeros.
    """
    applies_sigmoid, adaptive, biased = flags
    thresholds, choices = alias_table
    factor_count = item_factors.shape[1]
    for user in range(len(solutions)):
        start = indptr[user]
        stop = indptr[user + 1]
        user_vector = solutions[user, :factor_count]
        random_state = seed
        max_negatives = min(int((stop - start) * negative_ratio) + 1, len(thresholds))
        samples = np.empty(stop - start + max_negatives, np.int64)  # an index into `items`, or ~item for a negative
        negative_set = np.empty(2 * max_negatives + 1, np.int64)  # a hash set of the epoch's negatives
        accumulator = f32(1)
        bias_accumulator = f32(1)
        for learning_rate in learning_rates:
            sample_count = stop - start
            for index in range(sample_count):
                samples[index] = start + index
            for index in range(len(negative_set)):
                negative_set[index] = -1
            random_state += GOLDEN_GAMMA
            quota = min(int(sample_count * negative_ratio + draw_fraction(mix_bits(random_state))), max_negatives)
            for _ in range(MAX_DRAWS_PER_NEGATIVE * quota):
                random_state += GOLDEN_GAMMA
                item = np.int64(draw_from_alias_table(mix_bits(random_state), thresholds, choices))
                slot = item % len(negative_set)
                while negative_set[slot] >= 0 and negative_set[slot] != item:
                    slot = (slot + 1) % len(negative_set)
                if negative_set[slot] < 0 and find_sorted(items, start, stop, int(item)) < 0:
                    negative_set[slot] = item
                    samples[sample_count] = ~item
                    sample_count += 1
                    if sample_count == stop - start + quota:
                        break
            for remaining_count in range(sample_count, 0, -1):
                random_state += GOLDEN_GAMMA
                index = draw_integer(mix_bits(random_state), remaining_count)
                sample = samples[index]
                samples[index] = samples[remaining_count - 1]
                item = items[sample] if sample >= 0 else ~sample
                product = _compute_dot(user_vector, item_factors[item])
                score = product + item_offsets[item] + solutions[user, factor_count]
                if applies_sigmoid:
                    score = f32(1) / (f32(1) + math.exp(-score))
                error = (f32(1) - score) * weights[sample] if sample >= 0 else -score
                step_size = learning_rate / math.sqrt(accumulator)
                squared_gradient = f32(0)
                for k in range(factor_count):
                    descent = error * item_factors[item, k] - regularization[user] * user_vector[k]
                    user_vector[k] += step_size * descent
                    squared_gradient += descent * descent
                descent = error - regularization[user] * solutions[user, factor_count]
                if biased:
                    solutions[user, factor_count] += learning_rate / math.sqrt(bias_accumulator) * descent
                if adaptive:
                    accumulator += squared_gradient / f32(factor_count)
                    bias_accumulator += descent * descent

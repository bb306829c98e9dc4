"""Sampled softmax on unit vectors. A batch of users shares its negatives, so the work is three matrix products.

With `e(i) = exp(user . item_i / temperature)` and S the sum of `e` over the negatives, a positive i has the loss
`-log(e(i) / (e(i) + S))`. Its *normalizer* is `weight / (e(i) + S)`. A *descent* is a negative gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lfm_spark.kernels.hashing import GOLDEN_GAMMA
from lfm_spark.kernels.jit import allocate_aligned, compile_in_place_kernel, compile_inline, compile_kernel
from lfm_spark.kernels.optimizer_state import ACCUMULATOR
from lfm_spark.kernels.sampling import draw_from_alias_table, draw_integer, mix_bits
from lfm_spark.kernels.simd import (
    SIMD_WIDTH,
    SimdVector,
    approximate_exp,
    dot,
    load_vector,
    prefetch,
    store_vector,
    zeros,
)
from lfm_spark.kernels.sparse import find_sorted

f32 = np.float32
u64 = np.uint64  # Numba skips its check for a negative index where the index is unsigned
_PREFETCH_DISTANCE = 16  # items
_USER, _START, _STOP = range(3)  # the columns of a chunk
_NEGATIVE_SUM, _NORMALIZER_SUM = range(2)  # the rows of `SoftmaxWorkspace.row_sums`


@compile_kernel
def _fill_shuffled_chunks(indptr: np.ndarray, max_length: int, random_state: np.uint64, chunks: np.ndarray) -> None:
    filled_count = 0
    for user in range(len(indptr) - 1):
        start = indptr[user]
        length = indptr[user + 1] - indptr[user]
        chunk_count = (length + max_length - 1) // max_length
        for chunk in range(chunk_count):
            random_state += GOLDEN_GAMMA
            row = draw_integer(mix_bits(random_state), filled_count + 1)
            for column in range(3):
                chunks[filled_count, column] = chunks[row, column]
            chunks[row, _USER] = user
            chunks[row, _START] = start + length * chunk // chunk_count
            chunks[row, _STOP] = start + length * (chunk + 1) // chunk_count
            filled_count += 1


def split_into_chunks(indptr: np.ndarray, max_length: int, seed: np.uint64) -> np.ndarray:
    """Split each user's positives evenly into chunks. Return shuffled int64 (chunks, 3) rows of (user, start, stop)."""
    chunks = np.empty((int(((np.diff(indptr) + (max_length - 1)) // max_length).sum()), 3), np.int64)
    _fill_shuffled_chunks(indptr, max_length, seed, chunks)
    return chunks


@compile_inline
def _get_element(matrix: np.ndarray, is_transposed: np.bool_, row: int, column: int) -> np.float32:
    return f32(matrix[u64(column), u64(row)] if is_transposed else matrix[u64(row), u64(column)])


@compile_inline
def multiply_matrices(
    left: np.ndarray, transpose_left: np.bool_, right: np.ndarray, row_count: int, depth: int, output: np.ndarray
) -> None:
    """Compute `output[:row_count] = left[:row_count, :depth] @ right[:depth]`, or the same with `left.T`.

    The float32 matrices must be padded to multiples of 4 rows and `SIMD_WIDTH` columns. At these sizes, BLAS spends as
    long packing its operands as multiplying them.
    """
    for column in range(0, right.shape[1], SIMD_WIDTH):
        for row in range(0, row_count, 4):
            first = zeros(SIMD_WIDTH)
            second = zeros(SIMD_WIDTH)
            third = zeros(SIMD_WIDTH)
            fourth = zeros(SIMD_WIDTH)
            for k in range(depth):
                vector = load_vector(right, k, column, SIMD_WIDTH)
                first = first + _get_element(left, transpose_left, row, k) * vector
                second = second + _get_element(left, transpose_left, row + 1, k) * vector
                third = third + _get_element(left, transpose_left, row + 2, k) * vector
                fourth = fourth + _get_element(left, transpose_left, row + 3, k) * vector
            store_vector(output, row, column, first)
            store_vector(output, row + 1, column, second)
            store_vector(output, row + 2, column, third)
            store_vector(output, row + 3, column, fourth)


class StepParameters(NamedTuple):
    """The scalar hyperparameters of one call."""

    batch_size: int  # chunks that share their negatives
    inverse_temperature: np.float32
    user_learning_rate: np.float32
    item_learning_rate: np.float32


class SoftmaxWorkspace(NamedTuple):
    """The buffers of one call. A *row* is a chunk of the batch.

    Each item of a batch gets a *slot*. The negatives come first, slot `draw_count` means unassigned, and the other
    positives follow it.
    """

    slot_by_item: np.ndarray  # uint32 (items,)
    item_by_slot: np.ndarray  # uint32 (slots,)
    multiplicities: np.ndarray  # (negatives,): how often each was drawn
    exp_logits: np.ndarray  # (negatives, rows), times the multiplicities
    row_sums: np.ndarray  # (2, rows): S, and the sum of the positives' normalizers
    positive_exp_logits: np.ndarray  # (positives,)
    batch_users: np.ndarray  # (rows, factors), divided by the temperature
    transposed_users: np.ndarray  # (factors, rows)
    user_descents: np.ndarray  # (rows, factors): the positives' terms
    weighted_negatives: np.ndarray  # (rows, factors): the negatives' factors, summed with `exp_logits` as weights
    batch_negatives: np.ndarray  # (negatives, factors): first their factors, then their gradients as negatives
    item_descents: np.ndarray  # (slots, factors): the items' terms as positives


def allocate_workspace(
    item_count: int, factor_count: int, batch_size: int, draw_count: int, max_chunk_length: int
) -> SoftmaxWorkspace:
    """Return buffers for batches of `batch_size` chunks that share `draw_count` draws."""
    padded_rows = -(-batch_size // SIMD_WIDTH) * SIMD_WIDTH
    padded_factors = -(-factor_count // SIMD_WIDTH) * SIMD_WIDTH
    padded_negatives = draw_count + 4
    slot_count = draw_count + 2 + min(batch_size * max_chunk_length, item_count)
    return SoftmaxWorkspace(
        slot_by_item=np.full(item_count, draw_count, np.uint32),
        item_by_slot=np.zeros(slot_count, np.uint32),
        multiplicities=np.zeros(draw_count, f32),
        exp_logits=allocate_aligned(padded_negatives, padded_rows),
        row_sums=allocate_aligned(2, padded_rows),
        positive_exp_logits=np.zeros(batch_size * max_chunk_length, f32),
        batch_users=allocate_aligned(padded_rows, padded_factors),
        transposed_users=allocate_aligned(factor_count, padded_rows),
        user_descents=allocate_aligned(padded_rows, factor_count),
        weighted_negatives=allocate_aligned(padded_rows, padded_factors),
        batch_negatives=allocate_aligned(padded_negatives, padded_factors),
        item_descents=allocate_aligned(slot_count, factor_count),
    )


@compile_inline
def _draw_negatives(
    random_state: np.uint64, thresholds: np.ndarray, choices: np.ndarray, workspace: SoftmaxWorkspace
) -> int:
    """Assign a slot to each distinct item among a batch's draws, and return their count."""
    slot_by_item, item_by_slot, multiplicities = workspace[:3]
    draw_count = len(multiplicities)
    negative_count = 0
    for draw in range(draw_count):  # a separate loop, so that its cache misses overlap
        random_state += GOLDEN_GAMMA
        item_by_slot[draw] = draw_from_alias_table(mix_bits(random_state), thresholds, choices)
    for draw in range(draw_count):
        item = item_by_slot[draw]
        if slot_by_item[item] == draw_count:
            slot_by_item[item] = negative_count
            item_by_slot[negative_count] = item
            multiplicities[negative_count] = 0
            negative_count += 1
        multiplicities[slot_by_item[item]] += 1
    return negative_count


@compile_inline
def _exponentiate_logits(
    chunks: np.ndarray, indptr: np.ndarray, positives: np.ndarray, negative_count: int, workspace: SoftmaxWorkspace
) -> None:
    """Exponentiate the negatives' logits in place, mask each user's own items, and sum each row."""
    slot_by_item, item_by_slot, multiplicities, exp_logits, row_sums = workspace[:5]
    for row in range(0, len(chunks), SIMD_WIDTH):
        for slot in range(negative_count):
            logits = load_vector(exp_logits, slot, row, SIMD_WIDTH)
            store_vector(exp_logits, slot, row, approximate_exp(logits) * multiplicities[slot])
    for row in range(len(chunks)):
        start = indptr[chunks[row, _USER]]
        stop = indptr[chunks[row, _USER] + 1]
        if stop - start <= 32 * negative_count:
            for pair in range(start, stop):
                # This mostly writes to the unassigned slot, which avoids a branch.
                exp_logits[slot_by_item[positives[u64(pair)]], u64(row)] = 0
        else:  # scanning a very long history for each of its chunks would be quadratic
            for slot in range(negative_count):
                if find_sorted(positives, start, stop, item_by_slot[slot]) >= 0:
                    exp_logits[slot, row] = 0
    for row in range(0, len(chunks), SIMD_WIDTH):
        total = zeros(SIMD_WIDTH)
        for slot in range(negative_count):
            total = total + load_vector(exp_logits, slot, row, SIMD_WIDTH)
        store_vector(row_sums, _NEGATIVE_SUM, row, total)


@compile_inline
def _step_on_sphere(
    vector: SimdVector, descent: SimdVector, state: np.ndarray, row: np.uint64, learning_rate: np.float32
) -> SimdVector:
    """Return `vector` after one AdaGrad step along the tangent part of `descent`, normalized. Update `state[row]`."""
    squared_norm = dot(vector, vector)
    radial = dot(descent, vector) / squared_norm
    squared_tangent = max(dot(descent, descent) - radial * radial * squared_norm, f32(0))
    state[row, ACCUMULATOR] += squared_tangent
    step_size = learning_rate / math.sqrt(state[row, ACCUMULATOR])
    inverse_norm = f32(1) / math.sqrt(squared_norm + step_size * step_size * squared_tangent)
    return inverse_norm * (f32(1) - step_size * radial) * vector + inverse_norm * step_size * descent


@functools.cache
def get_softmax_kernel(factor_count: int) -> Callable[..., float]:
    """Return the kernel specialized for `factor_count`."""

    def run_sgd(
        chunks: np.ndarray,
        indptr: np.ndarray,
        positives: np.ndarray,
        weights: np.ndarray | None,
        user_parameters: tuple[np.ndarray, ...],
        item_parameters: tuple[np.ndarray, ...],
        alias_table: tuple[np.ndarray, ...],
        workspace: SoftmaxWorkspace,
        step_parameters: StepParameters,
        seed: np.uint64,
    ) -> float:
        """Update the parameters in place for each batch of `chunks`, and return the summed loss before the updates.

        User u has the ascending uint32 item rows `positives[indptr[u]:indptr[u + 1]]`. Each side's parameters are
        float32 (ids, factors) factors and (ids, 4) optimizer state.
        """
        user_factors, user_state = user_parameters
        item_factors, item_state = item_parameters
        thresholds, choices = alias_table
        batch_size, inverse_temperature, user_rate, item_rate = step_parameters
        slot_by_item, item_by_slot, multiplicities, exp_logits, row_sums, positive_exp_logits = workspace[:6]
        batch_users, transposed_users, user_descents, weighted_negatives, batch_negatives, item_descents = workspace[6:]
        total_loss = 0.0
        unassigned = len(multiplicities)
        last_chunk = len(chunks) - 1

        for first in range(0, len(chunks), batch_size):
            # The logits of the negatives.
            row_count = min(batch_size, len(chunks) - first)
            negative_count = _draw_negatives(mix_bits(seed + u64(first)), thresholds, choices, workspace)
            for slot in range(negative_count):
                prefetch(item_factors, item_by_slot[min(slot + _PREFETCH_DISTANCE, negative_count - 1)], factor_count)
                prefetch(item_state, item_by_slot[slot], 1)
                store_vector(batch_negatives, slot, 0, load_vector(item_factors, item_by_slot[slot], 0, factor_count))
            for row in range(row_count):
                user_vector = load_vector(user_factors, chunks[first + row, _USER], 0, factor_count)
                store_vector(batch_users, row, 0, user_vector * inverse_temperature)
            for k in range(factor_count):
                for row in range(row_count):
                    transposed_users[k, row] = batch_users[row, k]
            depth = len(transposed_users)
            multiply_matrices(batch_negatives, np.False_, transposed_users, negative_count, depth, exp_logits)
            _exponentiate_logits(chunks[first : first + row_count], indptr, positives, negative_count, workspace)

            # The positives take three passes, so that no pass has a long dependency chain.
            positive_count = u64(0)
            for row in range(row_count):
                user_vector = load_vector(batch_users, row, 0, factor_count)
                upcoming = min(first + row + 2, last_chunk)
                for pair in range(chunks[upcoming, _START], chunks[upcoming, _STOP]):
                    prefetch(item_factors, positives[u64(pair)], factor_count)
                    prefetch(item_state, positives[u64(pair)], 1)
                for pair in range(chunks[first + row, _START], chunks[first + row, _STOP]):
                    item_vector = load_vector(item_factors, positives[u64(pair)], 0, factor_count)
                    positive_exp_logits[positive_count] = dot(user_vector, item_vector)
                    positive_count += u64(1)
            for index in range(positive_count):
                positive_exp_logits[index] = approximate_exp(positive_exp_logits[index])
            positive_count = u64(0)
            next_slot = unassigned + 1
            for row in range(row_count):
                upcoming = min(first + row + batch_size, last_chunk)
                prefetch(user_factors, chunks[upcoming, _USER], factor_count)
                prefetch(user_state, chunks[upcoming, _USER], 1)
                prefetch(indptr, chunks[upcoming, _USER], 1)
                prefetch(positives, chunks[upcoming, _START], 17)
                user_vector = load_vector(batch_users, row, 0, factor_count)
                negative_sum = row_sums[_NEGATIVE_SUM, row]
                descent = zeros(factor_count)
                normalizer_sum = f32(0)
                likelihood = 1.0
                for pair in range(chunks[first + row, _START], chunks[first + row, _STOP]):
                    item = positives[u64(pair)]
                    exp_logit = positive_exp_logits[positive_count]
                    positive_count += u64(1)
                    normalizer = f32(1) / (exp_logit + negative_sum)
                    if weights is None:  # one logarithm for the product of many probabilities
                        likelihood *= np.float64(exp_logit * normalizer)
                        if likelihood < 1e-200:
                            total_loss -= math.log(likelihood)
                            likelihood = 1.0
                    else:
                        total_loss -= weights[pair] * math.log(exp_logit * normalizer)
                        normalizer *= weights[pair]
                    normalizer_sum += normalizer
                    error = negative_sum * normalizer  # weight * (1 - probability)
                    is_new = slot_by_item[item] == unassigned
                    item_slot = next_slot if is_new else np.int64(slot_by_item[item])
                    slot_by_item[item] = item_slot
                    item_by_slot[u64(next_slot)] = item
                    next_slot += is_new
                    descent = descent + error * load_vector(item_factors, item, 0, factor_count)
                    item_descent = load_vector(item_descents, item_slot, 0, factor_count) + error * user_vector
                    store_vector(item_descents, item_slot, 0, item_descent)
                total_loss -= math.log(likelihood)
                row_sums[_NORMALIZER_SUM, row] = normalizer_sum
                store_vector(user_descents, row, 0, descent)
                store_vector(batch_users, row, 0, user_vector * normalizer_sum)

            # The negatives' terms of both gradients, and the updates.
            multiply_matrices(exp_logits, np.True_, batch_negatives, row_count, negative_count, weighted_negatives)
            multiply_matrices(exp_logits, np.False_, batch_users, negative_count, row_count, batch_negatives)
            for row in range(row_count):
                user = u64(chunks[first + row, _USER])
                descent = load_vector(user_descents, row, 0, factor_count)
                normalizer_sum = row_sums[_NORMALIZER_SUM, row]
                descent = descent - normalizer_sum * load_vector(weighted_negatives, row, 0, factor_count)
                user_vector = load_vector(user_factors, user, 0, factor_count)
                user_vector = _step_on_sphere(user_vector, descent * inverse_temperature, user_state, user, user_rate)
                store_vector(user_factors, user, 0, user_vector)
            for index in range(negative_count + next_slot - unassigned - 1):
                slot = index if index < negative_count else index - negative_count + unassigned + 1
                item = item_by_slot[u64(slot)]
                descent = load_vector(item_descents, slot, 0, factor_count)
                if index < negative_count:
                    descent = descent - load_vector(batch_negatives, slot, 0, factor_count)
                item_vector = load_vector(item_factors, item, 0, factor_count)
                item_vector = _step_on_sphere(item_vector, descent, item_state, u64(item), item_rate)
                store_vector(item_factors, item, 0, item_vector)
                store_vector(item_descents, slot, 0, zeros(factor_count))
                slot_by_item[item] = unassigned
        return total_loss

    return compile_in_place_kernel(run_sgd)

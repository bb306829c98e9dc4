"""The forward pass of the second stage's network."""

import numpy as np

from lfm_spark.kernels.jit import compile_ordered_kernel

_BLOCK_SIZE = 128  # pairs whose values stay in the L1 cache
_GROUP_SIZE = 8  # columns whose weights stay in registers


@compile_ordered_kernel
def evaluate_network(values: np.ndarray, weights: np.ndarray, biases: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Return the float32 (pairs,) `weights[-1] @ x + output @ relu(weights[:-1] @ x + biases)` of each column x.

    Unlike with BLAS, the rounding of a score does not depend on the pair's index in the (columns, pairs) `values`.
    """
    column_count, pair_count = values.shape
    padded_weights = np.zeros((len(weights), column_count + _GROUP_SIZE), np.float32)
    for unit in range(len(weights)):
        for column in range(column_count):
            padded_weights[unit, column] = weights[unit, column]
    block = np.zeros((column_count + _GROUP_SIZE) * _BLOCK_SIZE, np.float32)
    sums = np.zeros(_BLOCK_SIZE, np.float32)
    scores = np.zeros(pair_count + _BLOCK_SIZE, np.float32)
    for start in range(0, pair_count, _BLOCK_SIZE):
        for column in range(column_count):
            source = values[column, start : start + _BLOCK_SIZE]
            target = block[column * _BLOCK_SIZE :]
            for k in range(len(source)):
                target[k] = source[k]
        block_scores = scores[start:]
        for unit in range(len(weights)):
            is_hidden = unit < len(output)
            sums[:] = biases[unit] if is_hidden else 0
            for first_column in range(0, column_count, _GROUP_SIZE):
                row = padded_weights[unit, first_column:]
                group_weights = (row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7])
                group_values = block[first_column * _BLOCK_SIZE :]
                for k in range(_BLOCK_SIZE):
                    total = sums[k]
                    for column in range(_GROUP_SIZE):
                        total += group_weights[column] * group_values[column * _BLOCK_SIZE + k]
                    sums[k] = total
            scale = output[unit] if is_hidden else np.float32(1)
            lower_bound = np.float32(0 if is_hidden else -np.inf)
            for k in range(_BLOCK_SIZE):
                block_scores[k] += scale * max(sums[k], lower_bound)
    return scores[:pair_count]

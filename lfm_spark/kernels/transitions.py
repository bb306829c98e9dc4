"""Counting the transitions between items in users' sequences."""

import numpy as np

from lfm_spark.kernels.jit import compile_inline, compile_kernel
from lfm_spark.kernels.simd import prefetch

TIED, LATER, NEW_USER = range(3)  # the relation of a step of a sequence to the previous step
_FIXED_POINT_SCALE = 2.0**24  # sums of integers do not depend on their order
_PREFETCH_DISTANCE = 6  # source steps, which are scattered over memory


@compile_inline
def _add_weight(sums: np.ndarray, targets: np.ndarray, target_count: int, item: int, weight: float) -> int:
    """Add `weight` to `sums[item]`, append `item` to `targets` if it is new, and return the new `target_count`."""
    index = np.uint64(item)
    targets[np.uint64(target_count)] = item
    target_count += sums[index] == 0
    sums[index] += np.int64(weight) + 1
    return target_count


@compile_inline
def _compute_mean_weight(
    distance_weights: np.ndarray, start: int, length: int, other_start: int, other_length: int
) -> float:
    """Return the mean weight between the steps of two runs of ties, over all permutations of each run."""
    window = len(distance_weights) // 2
    if length == 1 and other_length == 1:
        return float(distance_weights[window + other_start - start])
    total = 0.0
    for distance in range(-window, window + 1):
        overlap = min(start + length + distance, other_start + other_length) - max(start + distance, other_start)
        total += distance_weights[window + distance] * max(overlap, 0)
    return total / (length * (other_length - (start == other_start)))


@compile_kernel
def count_transitions(
    items: np.ndarray,
    relations: np.ndarray,
    step_weights: np.ndarray,
    is_new: np.ndarray,
    tie_runs: np.ndarray,
    tie_run_starts: np.ndarray,
    source_indptr: np.ndarray,
    source_steps: np.ndarray,
    distance_weights: np.ndarray,
    min_weight: float,
    target_scales: np.ndarray,
    max_targets: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return rows of the transition matrix as CSR (indptr, int32 items, float32 values).

    The first five arrays have one entry for each step of the users' concatenated sequences. Two steps count only if one
    of them `is_new`. The source item of row r
    occurs at `source_steps[source_indptr[r]:source_indptr[r + 1]]`. A step at distance d adds
    `distance_weights[window + d]`, and a run of ties whose mean weight is below `min_weight` adds nothing. The sums are
    multiplied by the (items,) `target_scales`, and those above the row's (`max_targets` + 1)-th largest are kept.
    """
    row_count = len(source_indptr) - 1
    window = len(distance_weights) // 2
    sums = np.zeros(len(target_scales), np.int64)
    targets = np.empty(len(target_scales) + 1, np.int32)
    heap = np.empty(max_targets + 1)  # a min-heap of the row's largest values
    indptr = np.zeros(row_count + 1, np.int64)
    output_items = np.empty(row_count * max_targets, np.int32)
    output_values = np.empty(row_count * max_targets, np.float32)
    end = 0
    for row in range(row_count):
        target_count = 0
        for occurrence in range(source_indptr[row], source_indptr[row + 1]):
            step = source_steps[occurrence]
            upcoming = max(source_steps[min(occurrence + _PREFETCH_DISTANCE, len(source_steps) - 1)] - window, 0)
            prefetch(items, upcoming, 32)
            prefetch(step_weights, upcoming, 32)
            prefetch(relations, upcoming, 64)
            prefetch(tie_runs, upcoming + window, 16)
            is_ordered = window <= step < len(items) - window - 1
            if is_ordered:
                for other in range(step - window, step + window + 2):
                    is_ordered &= relations[np.uint64(other)] == LATER
            if is_ordered and is_new[step]:  # a fast path for a window without ties, with the same result as below
                for k in range(len(distance_weights)):
                    if distance_weights[k] >= min_weight:
                        neighbor = np.uint64(step - window + k)
                        weight = distance_weights[k] * (step_weights[step] * _FIXED_POINT_SCALE)
                        item = items[neighbor]
                        target_count = _add_weight(sums, targets, target_count, item, weight * step_weights[neighbor])
                continue
            run = tie_runs[step]
            start = tie_run_starts[run]
            stop = tie_run_starts[run + 1]
            while relations[tie_run_starts[run]] != NEW_USER and tie_run_starts[run] > start - window:
                run -= 1
            while True:
                run_start = tie_run_starts[run]
                run_stop = tie_run_starts[run + 1]
                weight = _compute_mean_weight(distance_weights, start, stop - start, run_start, run_stop - run_start)
                if weight >= min_weight and (is_new[step] or is_new[run_start]):
                    weight *= step_weights[step] * _FIXED_POINT_SCALE
                    for other in range(run_start, run_stop):
                        item = items[other]
                        target_count = _add_weight(sums, targets, target_count, item, weight * step_weights[other])
                if run_stop == len(items) or relations[run_stop] == NEW_USER or run_stop >= stop + window:
                    break
                run += 1
        source = items[source_steps[source_indptr[row]]] if target_count else -1
        heap[:] = 0
        for target in targets[: target_count * (target_count > max_targets)]:  # a shorter row is kept whole
            value = sums[target] * target_scales[target]
            position = 0
            if target != source and value > heap[0]:
                while 2 * position + 1 <= max_targets:
                    child = 2 * position + 1
                    child += child < max_targets and heap[child + 1] < heap[child]
                    if value <= heap[child]:
                        break
                    heap[position] = heap[child]
                    position = child
                heap[position] = value
        for target in targets[:target_count]:
            if target != source and sums[target] * target_scales[target] > heap[0]:
                output_values[end] = sums[target] * target_scales[target] / _FIXED_POINT_SCALE
                output_items[end] = target
                end += 1
            sums[target] = 0
        indptr[row + 1] = end
    return indptr, output_items[:end], output_values[:end]

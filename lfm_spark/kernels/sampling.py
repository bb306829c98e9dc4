"""Weighted sampling from alias tables, and the negatives of `negatives.method=block`."""

from collections.abc import Sequence

import numpy as np

from lfm_spark.kernels import hashing
from lfm_spark.kernels.hashing import GOLDEN_GAMMA
from lfm_spark.kernels.jit import compile_inline, compile_kernel

MAX_DRAWS_PER_NEGATIVE = 3  # bounds the rejection sampling

mix_bits = compile_inline(hashing.mix_bits)


@compile_inline
def draw_integer(bits: np.uint64, stop: int) -> int:
    """Return an integer in [0, stop) from the high 32 bits of a hash."""
    return int(np.int64(((bits >> np.uint64(32)) * np.uint64(stop)) >> np.uint64(32)))


@compile_inline
def draw_fraction(bits: np.uint64) -> float:
    """Return a float in [0, 1) from the low 32 bits of a hash."""
    return float(np.uint32(bits)) / 4294967296.0


@compile_inline
def draw_from_alias_table(bits: np.uint64, thresholds: np.ndarray, choices: np.ndarray) -> int:
    """Return the item that a hash selects from a table of `build_alias_table`."""
    slot = draw_integer(bits, len(thresholds))
    return int(choices[slot, 0 if draw_fraction(bits) < thresholds[slot] else 1])


@compile_kernel
def _assign_aliases(thresholds: np.ndarray, choices: np.ndarray, underfull: np.ndarray, overfull: np.ndarray) -> None:
    underfull_count = len(underfull)
    overfull_count = len(overfull)
    while underfull_count and overfull_count:
        small = underfull[underfull_count - 1]
        large = overfull[overfull_count - 1]
        choices[small, 1] = choices[large, 0]
        thresholds[large] -= 1 - thresholds[small]
        if thresholds[large] < 1:
            underfull[underfull_count - 1] = large
            overfull_count -= 1
        else:
            underfull_count -= 1


def build_alias_table(items: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Walker's alias table: float64 (items,) thresholds and uint32 (items, 2) choices.

    A draw selects a slot uniformly, then `choices[slot, 0]` with probability `thresholds[slot]`, else the alias
    `choices[slot, 1]`.
    """
    thresholds = weights.astype(np.float64) * (len(weights) / weights.sum(dtype=np.float64))
    choices = np.repeat(items.astype(np.uint32)[:, None], 2, axis=1)
    _assign_aliases(thresholds, choices, np.flatnonzero(thresholds < 1), np.flatnonzero(thresholds >= 1))
    return thresholds, choices


@compile_kernel
def _count_rows(users: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(users)):
        counts[users[row]] += 1


@compile_kernel
def _scatter_values(users: np.ndarray, values: np.ndarray, cursors: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(users)):
        target = cursors[users[row]]
        output[np.uint64(target)] = values[row]
        cursors[users[row]] = target + 1


def group_by_user(
    user_arrays: Sequence[np.ndarray], value_arrays: Sequence[np.ndarray], user_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Combine several arrays of rows into one CSR (indptr, values), keeping the order of each user's values."""
    indptr = np.zeros(user_count + 1, np.int64)
    for users in user_arrays:
        _count_rows(users, indptr[1:])
    np.cumsum(indptr, out=indptr)
    output = np.empty(indptr[-1], value_arrays[0].dtype)
    cursors = indptr.copy()
    for users, values in zip(user_arrays, value_arrays, strict=True):
        _scatter_values(users, values, cursors, output)
    return indptr, output


@compile_kernel
def _fill_samples(
    indptr: np.ndarray,
    positives: np.ndarray,
    weights: np.ndarray | None,
    quotas: np.ndarray,
    seeds: np.ndarray,
    user_order: np.ndarray,
    alias_table: tuple[np.ndarray, np.ndarray],
    last_user_by_item: np.ndarray,
    samples: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> int:
    """Fill `samples`, which is (users, items, labels), and return their count. A positive's label is its weight."""
    thresholds, choices = alias_table
    users, items, labels = samples
    end = 0
    for user in user_order:
        start = end
        for pair in range(indptr[user], indptr[user + 1]):
            last_user_by_item[positives[pair]] = user
            items[end] = positives[pair]
            labels[end] = 1
            if weights is not None:
                labels[end] = weights[pair]
            end += 1
        random_state = seeds[user]
        quota_end = end + quotas[user]
        for _ in range(MAX_DRAWS_PER_NEGATIVE * quotas[user]):
            random_state += GOLDEN_GAMMA
            item = draw_from_alias_table(mix_bits(random_state), thresholds, choices)
            if last_user_by_item[item] != user:
                last_user_by_item[item] = user
                items[end] = item
                labels[end] = 0
                end += 1
                if end == quota_end:
                    break
        for index in range(start, end):  # a Fisher-Yates shuffle
            random_state += GOLDEN_GAMMA
            other = start + draw_integer(mix_bits(random_state), index - start + 1)
            swapped_item = items[other]
            items[other] = items[index]
            items[index] = swapped_item
            swapped_label = labels[other]
            labels[other] = labels[index]
            labels[index] = swapped_label
            users[index] = user
    return end


def add_negatives(
    indptr: np.ndarray,
    positives: np.ndarray,
    weights: np.ndarray | None,
    negative_counts: np.ndarray,
    seeds: np.ndarray,
    alias_table: tuple[np.ndarray, np.ndarray],
    item_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Shuffle each user's CSR positives with about `negative_counts[user]` distinct unseen items.

    Returns uint32 users, uint32 items, float32 labels and float32 weights, which are 1 for negatives. A fractional
    count is rounded stochastically. A user's draws depend only on that user's entry of the uint64 `seeds`.
    """
    quotas = np.minimum(negative_counts + hashing.to_uniform(seeds), len(alias_table[0])).astype(np.int64)
    capacity = len(positives) + int(quotas.sum())
    samples = (np.empty(capacity, np.uint32), np.empty(capacity, np.uint32), np.empty(capacity, np.float32))
    sample_count = _fill_samples(
        indptr,
        positives,
        weights,
        quotas=quotas,
        seeds=seeds,
        user_order=np.argsort(hashing.mix_bits(seeds)),
        alias_table=alias_table,
        last_user_by_item=np.full(item_count, -1, np.int32),
        samples=samples,
    )
    users, items, labels = (array[:sample_count] for array in samples)
    if weights is None:
        return users, items, labels, None
    is_positive = labels > 0
    return users, items, is_positive.astype(np.float32), np.where(is_positive, labels, np.float32(1))

"""Loops over user histories for the ranking features. The work for one user does not grow with the catalog."""

import numpy as np

from lfm_spark.kernels.jit import compile_inline, compile_kernel
from lfm_spark.kernels.simd import compute_dot_product, prefetch

RECENT_ITEM_COUNT = 32  # of a user's newest items. Items with the same timestamp are included together.
_PREFETCH_DISTANCE = 8  # rows


@compile_kernel
def merge_rows(
    indptr: np.ndarray,
    event_items: np.ndarray,
    timestamps: np.ndarray,
    weights: np.ndarray,
    now: int,
    half_lives: np.ndarray,
    user_times: np.ndarray,
    user_half_lives: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Merge the events of each (user, item) pair, which must be consecutive and ascend by timestamp.

    Returns the pairs' indptr, int32 items, int64 last timestamps, float32 log-damped weights, float32 decayed event
    counts, and the float32 (pairs, 2) ages of their first and last events. The counts have a column for each of
    `half_lives`, at the time `now`, and then for each of `user_half_lives`. Those, and the ages, are at the (users,)
    `user_times`. All times are in the unit of `timestamps`. If `weights` is empty, each pair has weight 1.
    """
    pair_indptr = np.zeros(len(indptr), np.int64)
    items = np.empty(len(event_items), np.int32)
    last_timestamps = np.empty(len(event_items), np.int64)
    pair_weights = np.ones(len(event_items), np.float32)
    decayed_counts = np.zeros((len(event_items), len(half_lives) + len(user_half_lives)), np.float32)
    ages = np.zeros((len(event_items), 2), np.float32)
    pair = -1
    weight_sum = 0.0
    for user in range(len(indptr) - 1):
        for event in range(indptr[user], indptr[user + 1]):
            if event == indptr[user] or event_items[event] != event_items[event - 1]:
                pair += 1
                weight_sum = 0.0
            items[pair] = event_items[event]
            last_timestamps[pair] = timestamps[event]
            event_weight = 1.0
            if len(weights):
                weight_sum += weights[event]
                pair_weights[pair] = np.log2(1.0 + weight_sum)
                event_weight = np.log2(1.0 + weights[event])
            age = max(float(now) - float(timestamps[event]), 0.0)
            for k in range(len(half_lives)):
                decayed_counts[pair, k] += event_weight * np.exp2(-min(age / half_lives[k], 60.0))
            age = max(float(user_times[user]) - float(timestamps[event]), 0.0)
            for k in range(len(user_half_lives)):
                decayed_counts[pair, len(half_lives) + k] += event_weight * np.exp2(
                    -min(age / user_half_lives[k], 60.0)
                )
            ages[pair, 0] = max(ages[pair, 0], age)
            ages[pair, 1] = age
        pair_indptr[user + 1] = pair + 1
    end = pair + 1
    return pair_indptr, items[:end], last_timestamps[:end], pair_weights[:end], decayed_counts[:end], ages[:end]


@compile_kernel
def compute_recency_weights(
    indptr: np.ndarray, timestamps: np.ndarray, pair_weights: np.ndarray, decays: np.ndarray
) -> np.ndarray:
    """Return float32 (pairs, decays) weights that sum to 1 for each user.

    The weight of the k-th newest pair is proportional to `decay**k * pair_weights`. Pairs with the same timestamp
    divide the weight of their positions equally.
    """
    recency = np.zeros((len(timestamps), len(decays)), np.float32)
    newest = np.empty(RECENT_ITEM_COUNT, np.int64)  # timestamps, descending
    powers = np.ones((len(decays), RECENT_ITEM_COUNT + 1))
    for d in range(len(decays)):
        for k in range(RECENT_ITEM_COUNT):
            powers[d, k + 1] = powers[d, k] * decays[d]
    for user in range(len(indptr) - 1):
        start = indptr[user]
        stop = indptr[user + 1]
        recent_count = 0
        for pair in range(start, stop):
            if recent_count < RECENT_ITEM_COUNT or timestamps[pair] > newest[RECENT_ITEM_COUNT - 1]:
                recent_count = min(recent_count + 1, RECENT_ITEM_COUNT)
                position = recent_count - 1
                while position and newest[position - 1] < timestamps[pair]:
                    newest[position] = newest[position - 1]
                    position -= 1
                newest[position] = timestamps[pair]
        oldest_tie_count = 0
        for pair in range(start, stop):
            oldest_tie_count += timestamps[pair] == newest[recent_count - 1]
        for pair in range(start, stop):
            if timestamps[pair] >= newest[recent_count - 1]:
                tie_start = 0  # the positions in `newest` that have this pair's timestamp
                tie_stop = 0
                for k in range(recent_count):
                    tie_start += newest[k] > timestamps[pair]
                    tie_stop += newest[k] >= timestamps[pair]
                tie_count = oldest_tie_count if tie_stop == recent_count else tie_stop - tie_start
                for d in range(len(decays)):
                    recency[pair, d] = (powers[d, tie_start] - powers[d, tie_stop]) / tie_count * pair_weights[pair]
        for d in range(len(decays)):
            total = 1e-30
            for pair in range(start, stop):
                total += recency[pair, d]
            for pair in range(start, stop):
                recency[pair, d] /= total
    return recency


@compile_kernel
def sum_weighted_vectors(indptr: np.ndarray, items: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the float32 (users, factors) product of a CSR matrix by user with the (items, factors) `vectors`."""
    sums = np.zeros((len(indptr) - 1, vectors.shape[1]), np.float32)
    for user in range(len(sums)):
        for pair in range(indptr[user], indptr[user + 1]):
            weight = weights[pair]
            item = items[pair]
            if weight:
                for k in range(vectors.shape[1]):
                    sums[user, k] += weight * vectors[item, k]
    return sums


@compile_inline
def _claim_slot(keys: np.ndarray, entries: np.ndarray, row_start: int, item: int) -> int:
    """Find or claim the slot of `item` by linear probing. A slot whose entry is before `row_start` is free."""
    mask = len(keys) - 1
    slot = (np.int64(item) * 0x9E3779B1 >> 15) & mask
    while entries[slot] >= row_start and keys[slot] != item:
        slot = (slot + 1) & mask
    keys[slot] = item
    return int(slot)


@compile_kernel
def sum_transitions(
    indptr: np.ndarray,
    items: np.ndarray,
    source_weights: np.ndarray,
    transition_indptr: np.ndarray,
    transition_items: np.ndarray,
    transition_values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Multiply the CSR histories by the CSR transition matrix, for both columns of the (pairs, 2) `source_weights`.

    Returns a CSR matrix by user: indptr, int32 items in no particular order, and float32 (2, entries) sums.
    """
    capacity = 0
    max_row_length = 0
    for user in range(len(indptr) - 1):
        row_length = 0
        for pair in range(indptr[user], indptr[user + 1]):
            if source_weights[pair, 0] or source_weights[pair, 1]:
                row_length += transition_indptr[items[pair] + 1] - transition_indptr[items[pair]]
        capacity += row_length
        max_row_length = max(max_row_length, row_length)
    uses_hashing = 4 * capacity < len(transition_indptr)  # for few users, a slot for each item would dominate the cost
    table_size = 16
    while table_size < 3 * max_row_length:
        table_size *= 2
    keys = np.empty(table_size * uses_hashing, np.int32)
    entries = np.full(table_size if uses_hashing else len(transition_indptr), -1, np.int64)  # by slot
    sum_indptr = np.zeros(len(indptr), np.int64)
    sum_items = np.empty(capacity + 1, np.int32)
    sums = np.zeros((2, capacity), np.float32)
    end = 0
    for user in range(len(indptr) - 1):
        row_start = end
        for pair in range(indptr[user], indptr[user + 1]):
            fast_weight = source_weights[pair, 0]
            slow_weight = source_weights[pair, 1]
            if fast_weight or slow_weight:
                for transition in range(transition_indptr[items[pair]], transition_indptr[items[pair] + 1]):
                    item = transition_items[np.uint64(transition)]
                    value = transition_values[np.uint64(transition)]
                    slot = np.uint64(_claim_slot(keys, entries, row_start, item) if uses_hashing else item)
                    is_new = entries[slot] < row_start
                    entry = entries[slot] + (end - entries[slot]) * is_new  # a branch would be unpredictable
                    entries[slot] = entry
                    sum_items[np.uint64(end)] = item
                    end += is_new
                    sums[0, np.uint64(entry)] += fast_weight * value
                    sums[1, np.uint64(entry)] += slow_weight * value
        sum_indptr[user + 1] = end
    return sum_indptr, sum_items[:end], sums[:, :end]


@compile_kernel
def compute_row_products(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray
) -> np.ndarray:
    """Return the float32 `left[left_rows[k]] @ right[right_rows[k]]` for each k, without copying the rows."""
    products = np.empty(len(left_rows), np.float32)
    for pair in range(len(products)):
        prefetch(right, right_rows[min(pair + _PREFETCH_DISTANCE, len(products) - 1)], 64)
        products[pair] = compute_dot_product(left, left_rows[pair], right, right_rows[pair])
    return products

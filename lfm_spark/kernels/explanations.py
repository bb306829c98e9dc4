"""Selecting the history items that most support each recommendation."""

import numpy as np

from lfm_spark.kernels.jit import compile_kernel


@compile_kernel
def select_top_reasons(
    factors: np.ndarray,
    listed: tuple[np.ndarray, ...],
    history: tuple[np.ndarray, ...],
    bias_term: np.float32,
    attributions: tuple[np.ndarray, ...],
    reason_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (items, supports, attributed parts) of each listed row's best reasons, as (rows, reason_count).

    `listed` is (users, items, product of each item with its user). `history` is a CSR matrix by user: (indptr, items,
    product of each item with its user, influence). `attributions` is a CSR matrix by listed row. The support of history
    item h for listed item i is `(i . h - (i . user) * (h . user) + bias_term) * influence + attribution`. Only positive
    supports are kept, and unused positions are 0.
    """
    listed_users, listed_items, listed_products = listed
    history_indptr, history_items, history_products, influence = history
    attribution_indptr, attribution_items, attribution_values = attributions
    reasons = np.zeros((len(listed_items), reason_count), np.int32)
    supports = np.zeros(reasons.shape, np.float32)
    attributed_parts = np.zeros(reasons.shape, np.float32)
    attribution_by_item = np.zeros(len(factors), np.float32)
    last = reason_count - 1
    for row in range(len(listed_items)):
        item = listed_items[row]
        for entry in range(attribution_indptr[row], attribution_indptr[row + 1]):
            attribution_by_item[attribution_items[entry]] = attribution_values[entry]
        for pair in range(history_indptr[listed_users[row]], history_indptr[listed_users[row] + 1]):
            history_item = history_items[pair]
            product = np.float32(0)
            for k in range(factors.shape[1]):
                product += factors[item, k] * factors[history_item, k]
            similarity = product - listed_products[row] * history_products[pair] + bias_term
            support = similarity * influence[pair] + attribution_by_item[history_item]
            if history_item == item or not support > supports[row, last]:
                continue
            position = last
            while position and support > supports[row, position - 1]:
                reasons[row, position] = reasons[row, position - 1]
                supports[row, position] = supports[row, position - 1]
                attributed_parts[row, position] = attributed_parts[row, position - 1]
                position -= 1
            reasons[row, position] = history_item
            supports[row, position] = support
            attributed_parts[row, position] = attribution_by_item[history_item]
        for entry in range(attribution_indptr[row], attribution_indptr[row + 1]):
            attribution_by_item[attribution_items[entry]] = 0
    return reasons, supports, attributed_parts

"""Loops over held-out rows: the objective of the blend's weights, and the personalization score."""

import numpy as np

from lfm_spark.kernels.jit import compile_kernel
from lfm_spark.kernels.simd import compute_dot_product


@compile_kernel
def compute_smooth_ndcg(
    features: np.ndarray,
    candidate_counts: np.ndarray,
    gains: np.ndarray,
    weights: np.ndarray,
    discounts: np.ndarray,
    smoothing: float,
) -> tuple[float, np.ndarray]:
    """Return the sum of the users' DCG with smoothed ranks, and its (features,) gradient with respect to `weights`.

    `features` is (users, features, candidates) and `gains` is (users, candidates). User u has `candidate_counts[u]`
    candidates. One whose score is within `smoothing` of a positive's counts as partly above it. `discounts` is indexed
    by zero-based rank, and interpolated linearly.
    """
    total = 0.0
    gradient = np.zeros(len(weights))
    scores, rank_slopes, score_gradient = np.empty((3, features.shape[2]), np.float32)
    half = np.float32(0.5)
    one = np.float32(1)
    for user in range(len(features)):
        candidate_count = candidate_counts[user]
        scores[:] = 0
        score_gradient[:] = 0
        for k in range(len(weights)):
            weight = np.float32(weights[k] / smoothing)
            for candidate in range(candidate_count):
                scores[candidate] += weight * features[user, k, candidate]
        for positive in range(candidate_count):
            if gains[user, positive]:
                rank = -half
                slope_sum = np.float32(0)
                positive_score = scores[positive]
                for candidate in range(candidate_count):
                    margin = min(max(scores[candidate] - positive_score, -one), one)
                    rank_slopes[candidate] = one - abs(margin)
                    rank += half + margin * (one - half * abs(margin))
                    slope_sum += rank_slopes[candidate]
                rank_floor = max(int(rank), 0)
                dcg_slope = gains[user, positive] * (discounts[rank_floor + 1] - discounts[rank_floor])
                total += gains[user, positive] * discounts[rank_floor] + dcg_slope * (rank - rank_floor)
                for candidate in range(candidate_count):
                    score_gradient[candidate] += dcg_slope * rank_slopes[candidate]
                score_gradient[positive] -= dcg_slope * slope_sum
        for k in range(len(weights)):
            derivative = np.float32(0)
            for candidate in range(candidate_count):
                derivative += score_gradient[candidate] * features[user, k, candidate]
            gradient[k] += derivative / smoothing
    return total, gradient


@compile_kernel
def compute_pairwise_margins(
    history_indptr: np.ndarray,
    history_items: np.ndarray,
    positive_indptr: np.ndarray,
    positive_items: np.ndarray,
    item_factors: np.ndarray,
    negatives: np.ndarray,
    max_positives: int,
) -> np.ndarray:
    """Return each user's (wins - losses) / comparisons of up to `max_positives` positives against `negatives`.

    The (users,) result is NaN for a user without comparisons. An item's score is its inner product with the sum of the
    factors of the user's history. History items count neither as positives nor as negatives.
    """
    margins = np.full(len(history_indptr) - 1, np.nan)
    is_in_history = np.zeros(len(item_factors), np.bool_)
    query = np.empty((1, item_factors.shape[1]), np.float32)
    negative_scores = np.empty(len(negatives), np.float32)
    for user in range(len(margins)):
        history = history_items[history_indptr[user] : history_indptr[user + 1]]
        positives = positive_items[positive_indptr[user] : positive_indptr[user + 1]]
        query[:] = 0
        for item in history:
            is_in_history[item] = True
            for k in range(query.shape[1]):
                query[0, k] += item_factors[item, k]
        negative_count = 0
        net_wins = 0
        comparison_count = 0
        for item in negatives:
            negative_scores[negative_count] = compute_dot_product(query, 0, item_factors, item)
            negative_count += not is_in_history[item]
        for item in positives[:: len(positives) // max_positives + 1]:
            if len(history) and not is_in_history[item]:
                score = compute_dot_product(query, 0, item_factors, item)
                for k in range(negative_count):
                    net_wins += int(score > negative_scores[k] + 1e-5) - int(score < negative_scores[k] - 1e-5)
                comparison_count += negative_count
        for item in history:
            is_in_history[item] = False
        if comparison_count:
            margins[user] = net_wins / comparison_count
    return margins

"""Fitting the feature weights: gradient ascent on a smoothed NDCG of each user's top candidates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lfm_spark.data.ids import hash_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.base import RankingFeature, UserBatch
from lfm_spark.features.blend import FeatureWeights
from lfm_spark.features.columns import FeatureColumns

CANDIDATE_COUNT = 200
_RANK_SMOOTHING = 0.5  # in logits
_PRIOR_STRENGTH = 1.5
_PRIOR_USER_COUNT = 40  # with this many users, the prior is twice as strong
_COVARIANCE_USER_COUNT = 500
_MAX_ITERATIONS = 30


@dataclass(frozen=True)
class RankingExamples:
    """The users who have a held-out item among their candidates."""

    user_hashes: np.ndarray  # (users,); they order the users independently of the partitioning
    candidate_counts: np.ndarray  # (users,)
    features: np.ndarray  # float32 or float16 (users, columns, candidates)
    gains: np.ndarray  # float32 (users, candidates), divided by the user's ideal DCG

    @staticmethod
    def concatenate(parts: Sequence[RankingExamples]) -> RankingExamples:
        """Return the users of all `parts`, ordered by their hashes."""
        order = np.argsort(np.concatenate([part.user_hashes for part in parts]), kind="stable")
        destinations = np.split(np.argsort(order), np.cumsum([len(part.user_hashes) for part in parts])[:-1])
        merged = {name: np.empty((len(order), *array.shape[1:]), array.dtype) for name, array in vars(parts[0]).items()}
        for part, rows in zip(parts, destinations, strict=True):
            for name, array in merged.items():
                array[rows] = getattr(part, name)
        return RankingExamples(**merged)


def build_examples(
    columns: FeatureColumns, users: UserBatch, candidates: Interactions, targets: Interactions, n: int, width: int
) -> RankingExamples:
    """Join the `candidates` and the held-out `targets` of `users`, all indexed by the catalog, for NDCG@n.

    `width` is the maximum number of candidates of a user.
    """
    relevance = np.ones(len(targets.item_indices), np.float32) if targets.weights is None else targets.weights
    ideal_relevance = relevance[np.lexsort((-relevance, targets.user_indices))]
    ideal_dcg = targets.sum_by_user(ideal_relevance * (targets.positions < n) / np.log2(targets.positions + 2))
    relevance_matrix = CsrMatrix(targets.indptr.astype(np.int64), targets.item_indices.astype(np.int32), relevance)
    gains = np.zeros((len(candidates.users), width), np.float32)
    gains[candidates.user_indices, candidates.positions] = relevance_matrix.get_values(
        candidates.user_indices, candidates.item_indices
    )
    with_hits = np.flatnonzero(gains.any(axis=1))
    candidates = candidates.take_users(with_hits)
    users = UserBatch(users.positives.take_users(with_hits), users.factors[with_hits], users.statistics)
    features = np.zeros((len(with_hits), len(columns.names), width), np.float32)
    features[candidates.user_indices, :, candidates.positions] = columns.evaluate_pairs(users, candidates).T
    normalized_gains = gains[with_hits] / ideal_dcg[with_hits, None].astype(np.float32)
    return RankingExamples(hash_ids(candidates.users), candidates.counts, features, normalized_gains)


def _estimate_covariance(examples: RankingExamples) -> np.ndarray:
    """Return the (weights, weights) covariance of the features among one user's candidates."""
    counts = examples.candidate_counts[:_COVARIANCE_USER_COUNT, None, None]
    features = examples.features[:_COVARIANCE_USER_COUNT].astype(np.float64)
    is_candidate = np.arange(CANDIDATE_COUNT) < counts
    centered = (features - features.sum(axis=2, keepdims=True) / counts) * is_candidate
    return np.asarray((centered @ centered.transpose(0, 2, 1)).sum(axis=0) / is_candidate.sum())


def _round_weights(names: FeatureWeights, values: np.ndarray) -> FeatureWeights:
    return dict(zip(names, np.round(values, 3).tolist(), strict=True))


def fit_weights(examples: RankingExamples, prior: FeatureWeights, n: int) -> FeatureWeights:
    """Maximize the summed smooth NDCG@n less a quadratic penalty around `prior`, so that few users change little."""
    from lfm_spark.kernels.validation import compute_smooth_ndcg

    user_count = len(examples.user_hashes)
    if not user_count:
        return prior
    ranks = np.arange(CANDIDATE_COUNT + 2)
    discounts = (1 / np.log2(ranks + 2) / (1 + (ranks / (2 * n)) ** 2)).astype(np.float32)  # a soft cutoff at n
    prior_weights = np.array(list(prior.values()))
    covariance = _estimate_covariance(examples)
    variances = np.diag(np.diag(covariance) + 0.01)
    penalty = variances * _PRIOR_STRENGTH * (1 + _PRIOR_USER_COUNT / user_count)
    preconditioner = np.linalg.inv(covariance + 0.1 * variances)

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compute_smooth_ndcg(
            examples.features, examples.candidate_counts, examples.gains, weights, discounts, _RANK_SMOOTHING
        )
        offset = weights - prior_weights
        return value - offset @ penalty @ offset / 2, gradient - penalty @ offset

    weights = prior_weights
    step_size = 0.3
    value, gradient = compute_objective(weights)
    for _ in range(_MAX_ITERATIONS):
        direction = preconditioner @ gradient
        trial_weights = weights + direction * step_size / max(np.sqrt(direction @ gradient), 1e-12)
        trial_value, trial_gradient = compute_objective(trial_weights)
        if trial_value > value:
            weights = trial_weights
            value = trial_value
            gradient = trial_gradient
            step_size *= 1.3
        else:
            step_size /= 2.5
        if step_size < 0.005:
            break
    return _round_weights(prior, weights)


def shrink_weights(fitted: FeatureWeights, prior: FeatureWeights, features: Sequence[RankingFeature]) -> FeatureWeights:
    """Keep only each feature's `fit_retention` of the change from `prior`, since the next period will differ."""
    retention = np.array([feature.fit_retention for feature in features for _ in feature.weight_names])
    prior_weights = np.array(list(prior.values()))
    return _round_weights(prior, prior_weights + retention * (np.array(list(fitted.values())) - prior_weights))

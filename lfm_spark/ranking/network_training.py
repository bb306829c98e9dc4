"""Training the second stage's networks, and comparing them with the first stage and the baselines on held-out users."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lfm_spark.engines.threads import map_in_threads, map_with_serial_blas
from lfm_spark.features.blend import Blend
from lfm_spark.features.reranker import BASELINE_WEIGHTS, FIRST_STAGE, RERANKER, Network, SecondStage
from lfm_spark.kernels.hashing import mix_bits
from lfm_spark.ranking.weight_fitting import RankingExamples

FOLD_COUNT = 3
_HIDDEN_UNITS = 12  # in each fold's network
_BATCH_SIZE = 64  # users
_EPOCHS = 20
_STEP_RANGE = (60, 400)
_LEARNING_RATE = 0.02
_PENALTY = 8.0  # on the squared distance from the prior, against the summed loss of the users
_LOSS_EXPONENT = 0.25  # above 0, a hit that is far down the list counts less, as it does in NDCG
_REFERENCE_COUNT = 50  # a hit with the probability 1 / 50 has the weight that it has under cross-entropy
_ADAM_DECAYS = (0.9, 0.99)
_MAX_REMEMBERED_USERS = 4_000  # the weight of a warm start's networks and figures, against the new users


class _TrainingSet(NamedTuple):
    """The examples with standardized values."""

    values: np.ndarray  # float32 (users, columns + 1, candidates); the last column is 1, for the biases
    padding: np.ndarray  # float32 (users, candidates): 0 for a candidate, and -inf for padding
    labels: np.ndarray  # float32 (users, candidates): each user's sum to the user's weight
    means: np.ndarray  # (columns,)
    scales: np.ndarray  # (columns,)

    def standardize_network(self, network: Network) -> np.ndarray:
        """Return the (1 + units, columns + 2) parameters for `values`: a row for the linear term and each unit.

        The last two columns are the bias and the output weight.
        """
        weights = np.vstack([network.linear, network.hidden])
        biases = np.append(0, network.biases) + weights @ self.means
        return np.column_stack([weights * self.scales, biases, np.append(1, network.output)]).astype(np.float32)

    def restore_network(self, parameters: np.ndarray) -> Network:
        """Invert `standardize_network`."""
        weights = (parameters[:, :-2] / self.scales).astype(np.float32)
        biases = (parameters[:, -2] - weights @ self.means).astype(np.float32)
        return Network(weights[0], weights[1:], biases[1:], parameters[1:, -1].copy())


def _build_training_set(examples: RankingExamples, columns: np.ndarray) -> _TrainingSet:
    user_count, _, width = examples.features.shape
    is_candidate = np.arange(width) < examples.candidate_counts[:, None]
    values = np.empty((user_count, len(columns) + 1, width), np.float32)
    values[:, -1] = 1
    means = np.empty(len(columns), np.float32)
    scales = np.empty(len(columns), np.float32)

    def standardize_column(index: int) -> None:
        column_values = examples.features[:, columns[index]].astype(np.float32)
        present = column_values[is_candidate]
        means[index] = present.mean(dtype=np.float64)
        scales[index] = max(present.std(dtype=np.float64), 0.03)
        values[:, index] = (column_values - means[index]) / scales[index]

    map_in_threads(standardize_column, range(len(columns)))
    user_weights = np.sqrt(np.count_nonzero(examples.gains, axis=1))
    labels = examples.gains * (user_weights / user_weights.mean() / examples.gains.sum(axis=1))[:, None]
    padding = np.where(is_candidate, 0, -np.inf)
    return _TrainingSet(values, padding.astype(np.float32), labels.astype(np.float32), means, scales)


def _compute_activations(parameters: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (users, 1 + units, candidates) activations and the (users, candidates) scores."""
    activations = parameters[:, :-1] @ values
    np.maximum(activations[:, 1:], 0, out=activations[:, 1:])
    return activations, np.ascontiguousarray(parameters[:, -1]) @ activations


def compute_gradient(parameters: np.ndarray, values: np.ndarray, padding: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the gradient of the users' mean loss, in the shape of `parameters`.

    A hit with the softmax probability p adds `-label * (_REFERENCE_COUNT * p)^a / a`, where a is `_LOSS_EXPONENT`.
    """
    activations, scores = _compute_activations(parameters, values)
    scores += padding
    probabilities = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    labels = labels * (probabilities * _REFERENCE_COUNT) ** np.float32(_LOSS_EXPONENT)
    errors = (probabilities * labels.sum(axis=1, keepdims=True) - labels) / len(labels)
    output_gradient = (activations @ errors[:, :, None]).sum(axis=0)
    is_active = activations > 0
    is_active[:, 0] = True
    weight_gradient = ((is_active * errors[:, None]) @ values.transpose(0, 2, 1)).sum(axis=0)
    return np.hstack([weight_gradient * parameters[:, -1:], output_gradient])


def _train_network(
    data: _TrainingSet, users: np.ndarray, prior: np.ndarray, is_warm_start: bool, seed: int
) -> np.ndarray:
    """Return the parameters after Adam on `users`. The scale of the linear term is free, unless `is_warm_start`."""
    rng = np.random.default_rng(seed)
    parameters = prior.copy()
    if not is_warm_start:
        parameters[1:, :-1] = rng.normal(0, prior.shape[1] ** -0.5, parameters[1:, :-1].shape)
        parameters[1:, -1] = rng.normal(0, 0.05, len(prior) - 1)
    penalties = np.full(prior.shape, _PENALTY / max(len(users), 1) * (4 if is_warm_start else 1), np.float32)
    penalties[0, -1] *= is_warm_start
    step_count = int(np.clip(_EPOCHS * len(users) / _BATCH_SIZE, *_STEP_RANGE)) if len(users) else 0
    first_moment = np.zeros_like(prior)
    second_moment = np.zeros_like(prior)
    first_decay, second_decay = _ADAM_DECAYS
    for step in range(step_count):
        batch = users if len(users) <= _BATCH_SIZE else rng.choice(users, _BATCH_SIZE, replace=False)
        gradient = compute_gradient(parameters, data.values[batch], data.padding[batch], data.labels[batch])
        gradient += penalties * (parameters - prior)
        first_moment += (1 - first_decay) * (gradient - first_moment)
        second_moment += (1 - second_decay) * (gradient**2 - second_moment)
        correction = math.sqrt(1 - second_decay ** (step + 1)) / (1 - first_decay ** (step + 1))
        rate = _LEARNING_RATE * (1 - step / step_count) * correction
        parameters -= rate * first_moment / (np.sqrt(second_moment) + 1e-6)
    parameters[0, :-1] *= parameters[0, -1]
    parameters[0, -1] = 1
    return parameters


def _sum_ndcg(scores: np.ndarray, gains: np.ndarray, padding: np.ndarray, n: int) -> float:
    """Return the users' summed NDCG@n. Ties go to the lower item, as in the lists."""
    users, positions = np.nonzero(gains)
    user_scores = (scores + padding)[users]
    hit_scores = scores[users, positions, None]
    is_earlier = np.arange(scores.shape[1]) < positions[:, None]
    ranks = ((user_scores > hit_scores) | ((user_scores == hit_scores) & is_earlier)).sum(axis=1)
    return float((gains[users, positions] * (ranks < n) / np.log2(ranks + 2)).sum())


def fit_second_stage(
    examples: RankingExamples, user_count: int, blend: Blend, n: int, previous: SecondStage | None = None
) -> SecondStage:
    """Fit a network for each fold of the users, and measure every method's NDCG@n on users that it was not fitted to.

    `examples` have the columns of all features of `blend`, for those of the `user_count` users who have a hit.
    """
    from lfm_spark.kernels.jit import limit_blas_threads

    all_names = [name for feature in blend.features for name in feature.weight_names]
    has_values = dict(zip(all_names, examples.features.any(axis=(0, 2)), strict=True))
    features = [feature for feature in blend.features if any(has_values[name] for name in feature.weight_names)]
    names = [name for feature in features for name in feature.weight_names]
    previous = previous if previous and list(previous.columns) == names else None
    data = _build_training_set(examples, np.array([all_names.index(name) for name in names]))
    folds = mix_bits(examples.user_hashes + np.uint64(1)) % np.uint64(FOLD_COUNT)

    def to_vector(weights: dict[str, float]) -> np.ndarray:
        return np.array([weights.get(name, 0) for name in names], np.float32)

    def train_fold(fold: int) -> np.ndarray:
        zeros = np.zeros((_HIDDEN_UNITS, len(names)), np.float32)
        prior = (
            previous.networks[fold]
            if previous
            else Network(to_vector(blend.weights) / 2, zeros, zeros[:, 0], zeros[:, 0])
        )
        return _train_network(
            data, np.flatnonzero(folds != fold), data.standardize_network(prior), bool(previous), fold
        )

    fold_parameters = map_with_serial_blas(train_fold, range(FOLD_COUNT), FOLD_COUNT)
    reranker_scores = np.empty(data.labels.shape, np.float32)
    baselines = {name: weights for name, weights in BASELINE_WEIGHTS.items() if weights.keys() <= set(names)}
    with limit_blas_threads():
        for fold, parameters in enumerate(fold_parameters):
            users = np.flatnonzero(folds == fold)
            for batch in np.array_split(users, len(users) // _BATCH_SIZE + 1):
                reranker_scores[batch] = _compute_activations(parameters, data.values[batch])[1]
        sums = {RERANKER: _sum_ndcg(reranker_scores, examples.gains, data.padding, n)}
        for method, weights in ({FIRST_STAGE: blend.weights} | baselines).items():
            terms = ((examples.features[:, all_names.index(name)], weight) for name, weight in weights.items())
            scores = sum(np.multiply(values, weight, dtype=np.float32) for values, weight in terms)
            sums[method] = _sum_ndcg(np.asarray(scores), examples.gains, data.padding, n)
    remembered_count = min(previous.user_count, _MAX_REMEMBERED_USERS) if previous else 0
    remembered = previous.ndcg_by_method if previous else {}
    total_count = user_count + remembered_count
    ndcg_by_method = {
        method: round((total + remembered_count * remembered.get(method, 0)) / total_count, 6)
        for method, total in sums.items()
    }
    return SecondStage(names, list(map(data.restore_network, fold_parameters)), ndcg_by_method, total_count)

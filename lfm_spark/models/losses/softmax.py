"""The sampled softmax loss on unit vectors, which is the default for implicit feedback."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.data.summary import MANY_USERS, DatasetSummary
from lfm_spark.kernels.hashing import derive_seed, mix_bits, to_uniform
from lfm_spark.models.losses.base import (
    DEFAULT_EPOCHS,
    FixedItems,
    FoldInFunction,
    Loss,
    LossDefaults,
    NegativeSampler,
    Parameters,
    Positives,
    SearchRange,
    StepResult,
)

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

_USER_LEARNING_RATE_FACTOR = 2  # relative to the items' learning rate
_MIN_EPOCHS = 12  # by default
_FOLD_IN_STEPS = 24
_FOLD_IN_NEGATIVES = 512  # in each step
_FOLD_IN_FIRST_STEP_SIZE = 0.2  # approximately radians; later steps decrease linearly towards 0


class SoftmaxLoss(Loss):
    """Contrasts each positive with `negatives.per_batch` sampled items, which a batch of users shares."""

    name = "softmax"
    supports_bias = False
    has_unit_factors = True
    shares_negatives = True

    @classmethod
    def get_defaults(cls, settings: Settings, summary: DatasetSummary, biased: bool, ratio: float) -> LossDefaults:
        # There is one update for each batch, so small inputs need more passes.
        epochs = 2 * DEFAULT_EPOCHS if summary.pair_count < 1_000_000 else DEFAULT_EPOCHS
        if summary.has_many_short_histories:  # the number of updates stays that of `MANY_USERS`
            epochs = min(max(round(2 * DEFAULT_EPOCHS * MANY_USERS / summary.user_count), _MIN_EPOCHS), epochs)
        return LossDefaults(adaptive_learning_rate=2.0, plain_learning_rate=2.0, exponent=0.5, epochs=epochs)

    def get_search_space(self) -> dict[str, SearchRange]:
        return {
            "train.temperature": SearchRange.from_bounds(self.hyperparameters.temperature, 0.07, 0.35),
            "negatives.per_batch": SearchRange.from_bounds(self.hyperparameters.per_batch, 128, 1024),
        }

    def initialize_factors(self, uniform: np.ndarray) -> np.ndarray:
        uniform -= 0.5
        uniform /= np.linalg.norm(uniform, axis=1, keepdims=True)
        return uniform

    def step(
        self, positives: Positives, sampler: NegativeSampler, users: Parameters, items: Parameters, epoch: int
    ) -> StepResult:
        from lfm_spark.kernels.softmax import StepParameters, allocate_workspace, get_softmax_kernel, split_into_chunks

        hyperparameters = self.hyperparameters
        learning_rate = hyperparameters.get_learning_rate(epoch)
        seed = derive_seed(int(sampler.seed), sampler.partition)
        chunks = split_into_chunks(positives.indptr, hyperparameters.chunk, ~seed)
        workspace = allocate_workspace(
            item_count=len(items.matrix),
            factor_count=hyperparameters.factors,
            batch_size=hyperparameters.batch,
            draw_count=hyperparameters.per_batch,
            max_chunk_length=hyperparameters.chunk,
        )
        step_parameters = StepParameters(
            batch_size=hyperparameters.batch,
            inverse_temperature=np.float32(1 / hyperparameters.temperature),
            user_learning_rate=np.float32(learning_rate * _USER_LEARNING_RATE_FACTOR),
            item_learning_rate=np.float32(learning_rate),
        )
        kernel = get_softmax_kernel(hyperparameters.factors)
        total_loss = kernel(
            chunks, *positives, tuple(users), tuple(items), sampler.alias_table, workspace, step_parameters, seed
        )
        return StepResult(total_loss, len(positives.items))

    def create_fold_in(self, items: FixedItems) -> FoldInFunction:
        from lfm_spark.kernels.fold_in import fold_in_on_sphere

        hyperparameters = self.hyperparameters
        negatives = _draw_stratified_negatives(items.sampling_weights, hyperparameters.seed)
        negative_factors = np.ascontiguousarray(np.vstack(items.matrix[negatives].transpose(0, 2, 1)))
        negative_weight = np.float32(hyperparameters.per_batch / _FOLD_IN_NEGATIVES)
        inverse_temperature = np.float32(1 / hyperparameters.temperature)
        step_sizes = (_FOLD_IN_FIRST_STEP_SIZE * (1 - np.arange(_FOLD_IN_STEPS) / _FOLD_IN_STEPS)).astype(np.float32)

        def fold_in(histories: Positives, ratings: np.ndarray | None) -> tuple[np.ndarray, float]:
            assert histories.weights is not None
            user_factors = np.zeros((len(histories.indptr) - 1, hyperparameters.factors), np.float32)
            fold_in_on_sphere(
                indptr=histories.indptr,
                items=histories.items,
                weights=histories.weights,
                item_factors=items.matrix,
                negatives=negatives,
                negative_factors=negative_factors,
                negative_weight=negative_weight,
                inverse_temperature=inverse_temperature,
                step_sizes=step_sizes,
                user_factors=user_factors,
            )
            return user_factors, 0.0

        return fold_in

    def get_merge_limit(self, replica_count: int) -> float:
        return float(replica_count**-0.2)

    @property
    def popularity_correction(self) -> float:
        return self.hyperparameters.exponent * self.hyperparameters.temperature

    @property
    def logit_scale(self) -> float:
        return self.hyperparameters.temperature

    def compute_influence(self, scores: np.ndarray, ratings: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        return weights


def _draw_stratified_negatives(sampling_weights: np.ndarray, seed: int) -> np.ndarray:
    """Return (steps, negatives) item indices, ascending in each step: one from each quantile of the sampling weight."""
    candidates = np.flatnonzero(sampling_weights)
    cumulative_weights = np.cumsum(sampling_weights[candidates])
    # Golden ratio increments space the draws within one quantile evenly over the steps.
    first_offsets = to_uniform(mix_bits(derive_seed(seed) + np.arange(_FOLD_IN_NEGATIVES, dtype=np.uint64)))
    offsets = (first_offsets + np.arange(_FOLD_IN_STEPS)[:, None] * (math.sqrt(5) - 1) / 2) % 1
    points = (np.arange(_FOLD_IN_NEGATIVES) + offsets) * (cumulative_weights[-1] / _FOLD_IN_NEGATIVES)
    return np.asarray(candidates[np.minimum(np.searchsorted(cumulative_weights, points), len(candidates) - 1)])

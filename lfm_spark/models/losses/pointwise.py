"""Losses with one SGD step for each labeled sample (Funk-SVD): the squared and the logistic loss."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from lfm_spark.data.summary import DatasetSummary
from lfm_spark.kernels.hashing import derive_seed, mix_bits
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses.base import (
    DEFAULT_EPOCHS,
    FixedItems,
    FoldInFunction,
    LabeledSamples,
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

_MIN_INFLUENCE = 0.05  # of a positive that the model already fits


class PointwiseLoss(Loss):
    """Fits `mean + user bias + item bias + user factors . item factors` to each sample's target."""

    applies_sigmoid: ClassVar[bool] = False
    max_replicas = 64  # with more, the first epochs overshoot
    divergence_threshold = 25  # an untrained model has a loss of about 1

    @property
    def training_offset(self) -> float:
        """The constant that a step adds to each score."""
        return self.hyperparameters.mean

    def get_search_space(self) -> dict[str, SearchRange]:
        hyperparameters = self.hyperparameters
        space = {
            "train.user_reg": SearchRange.from_factor(hyperparameters.user_reg, 5),
            "train.item_reg": SearchRange.from_factor(hyperparameters.item_reg, 5),
        }
        if hyperparameters.shrinkage:
            space["train.shrinkage"] = SearchRange.from_factor(hyperparameters.shrinkage, 4)
        if not hyperparameters.explicit:
            space["negatives.ratio"] = SearchRange.from_bounds(hyperparameters.ratio, 1, 20)
        return space

    def initialize_factors(self, uniform: np.ndarray) -> np.ndarray:
        uniform /= np.float32(np.sqrt(self.hyperparameters.factors))
        return uniform

    def step(
        self, positives: Positives, sampler: NegativeSampler, users: Parameters, items: Parameters, epoch: int
    ) -> StepResult:
        from lfm_spark.kernels.sampling import add_negatives

        negative_counts = sampler.history_lengths * (self.hyperparameters.ratio * sampler.weight_fraction)
        seeds = mix_bits(sampler.user_hashes ^ sampler.seed)
        samples = add_negatives(*positives, negative_counts, seeds, sampler.alias_table, len(items.matrix))
        return self.step_on_samples(LabeledSamples(*samples), users, items, epoch)

    def step_on_samples(self, samples: LabeledSamples, users: Parameters, items: Parameters, epoch: int) -> StepResult:
        from lfm_spark.kernels.pointwise import get_sgd_kernel

        hyperparameters = self.hyperparameters
        kernel = get_sgd_kernel(
            hyperparameters.factors, self.applies_sigmoid, hyperparameters.adaptive, hyperparameters.biased
        )
        learning_rate = np.float32(hyperparameters.get_learning_rate(epoch))
        offset = np.float32(self.training_offset)
        total_loss = kernel(samples[:3], samples.weights, tuple(users), tuple(items), offset, learning_rate)
        return StepResult(total_loss, len(samples.users))

    def create_fold_in(self, items: FixedItems) -> FoldInFunction:
        from lfm_spark.kernels.fold_in import fold_in_by_sgd
        from lfm_spark.kernels.sampling import build_alias_table

        hyperparameters = self.hyperparameters._replace(epochs=max(self.hyperparameters.epochs, DEFAULT_EPOCHS))
        item_offsets = (hyperparameters.mean + items.learned_bias).astype(np.float32)
        candidates = np.flatnonzero(items.sampling_weights)
        alias_table = build_alias_table(candidates, items.sampling_weights[candidates])
        epochs = range(hyperparameters.epochs)
        learning_rates = np.array([hyperparameters.get_learning_rate(epoch) for epoch in epochs], np.float32)

        def fold_in(histories: Positives, ratings: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            assert histories.weights is not None
            history_lengths = np.diff(histories.indptr)
            regularization = hyperparameters.user_reg + hyperparameters.shrinkage / np.maximum(history_lengths, 1)
            solutions = np.zeros((len(history_lengths), hyperparameters.factors + 1), np.float32)
            fold_in_by_sgd(
                indptr=histories.indptr,
                items=histories.items,
                weights=histories.weights,
                item_factors=items.matrix,
                item_offsets=item_offsets,
                alias_table=alias_table,
                negative_ratio=float(hyperparameters.ratio),
                flags=(self.applies_sigmoid, hyperparameters.adaptive, hyperparameters.biased),
                regularization=regularization.astype(np.float32),
                learning_rates=learning_rates,
                seed=derive_seed(hyperparameters.seed),
                solutions=solutions,
            )
            return np.ascontiguousarray(solutions[:, :-1]), solutions[:, -1]

        return fold_in

    @property
    def logit_scale(self) -> float:
        return 1.0 if self.applies_sigmoid else 0.2 * self.hyperparameters.scale

    def compute_influence(self, scores: np.ndarray, ratings: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        predictions = 1 / (1 + np.exp(-scores)) if self.applies_sigmoid else scores
        return weights * np.maximum(1 - predictions, _MIN_INFLUENCE)


class SquaredLoss(PointwiseLoss):
    """The squared error against the label 1 of a positive and 0 of a negative."""

    name = "squared"

    @classmethod
    def get_defaults(cls, settings: Settings, summary: DatasetSummary, biased: bool, ratio: float) -> LossDefaults:
        mean = 1 / (1 + ratio) if biased and ratio else 0.0
        return LossDefaults(adaptive_learning_rate=0.05, plain_learning_rate=0.02, regularization=0.02, mean=mean)


class LogisticLoss(PointwiseLoss):
    """The binary cross-entropy of the score's sigmoid against the label."""

    name = "logistic"
    applies_sigmoid = True

    @classmethod
    def get_defaults(cls, settings: Settings, summary: DatasetSummary, biased: bool, ratio: float) -> LossDefaults:
        mean = -math.log(ratio) if biased and ratio else 0.0
        return LossDefaults(adaptive_learning_rate=0.2, plain_learning_rate=0.1, regularization=0.02, mean=mean)

    @property
    def popularity_correction(self) -> float:
        return self.hyperparameters.exponent


def to_plain_inner_product(hyperparameters: Hyperparameters) -> Hyperparameters:
    """Return hyperparameters under which a score is the factors' inner product, as in another library's model."""
    return hyperparameters._replace(loss=SquaredLoss.name, biased=False, mean=0.0)

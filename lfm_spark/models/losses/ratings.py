"""The loss of explicit feedback: the mean squared error of standardized ratings."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.data.summary import DatasetSummary
from lfm_spark.models.losses.base import DEFAULT_EPOCHS, FixedItems, FoldInFunction, LossDefaults, Positives
from lfm_spark.models.losses.pointwise import PointwiseLoss

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

_DEFAULT_SHRINKAGE = 4.0
_INITIAL_RANGE = 0.005  # adaptive steps from this close to 0 learn the strongest patterns first
_MIN_PENALTY = 0.01  # keeps the fold-in of a user with fewer ratings than factors well defined


class RatingLoss(PointwiseLoss):
    """Trains on `(rating - mean) / scale`, so that the defaults apply to any rating scale."""

    name = "ratings"

    @classmethod
    def get_defaults(cls, settings: Settings, summary: DatasetSummary, biased: bool, ratio: float) -> LossDefaults:
        adaptive = settings.train.steps != "plain"
        mean = summary.mean if biased else 0.0
        standard_deviation = math.sqrt(summary.squared_deviation_sum / summary.pair_count)
        scale = max(standard_deviation, abs(summary.mean - mean) / 4) or 1  # without biases, factors carry the mean
        needs_more_epochs = adaptive and summary.pair_count < 10_000  # the factors must grow from near 0
        return LossDefaults(
            adaptive_learning_rate=0.15,
            plain_learning_rate=0.04,
            regularization=0.035,
            shrinkage=_DEFAULT_SHRINKAGE if adaptive and biased and settings.train.solver == "dsgd" else 0.0,
            epochs=3 * DEFAULT_EPOCHS if needs_more_epochs else DEFAULT_EPOCHS,
            # Rounding makes both independent of the order of summation.
            mean=float(f"{mean:.7g}"),
            scale=float(f"{scale:.6g}"),
        )

    @property
    def training_offset(self) -> float:
        return 0.0  # the targets are already centered

    def initialize_factors(self, uniform: np.ndarray) -> np.ndarray:
        hyperparameters = self.hyperparameters
        if hyperparameters.adaptive and hyperparameters.biased and hyperparameters.solver == "dsgd":
            return (uniform - 0.5) * np.float32(_INITIAL_RANGE)
        return super().initialize_factors(uniform)

    def create_fold_in(self, items: FixedItems) -> FoldInFunction:
        """Return a function that finds each user's exact minimum of the training loss."""
        from lfm_spark.kernels.fold_in import fold_in_least_squares

        hyperparameters = self.hyperparameters
        item_offsets = (hyperparameters.mean + items.learned_bias).astype(np.float32)
        bias_input = math.sqrt(hyperparameters.scale) if hyperparameters.biased else 0.0

        def fold_in(histories: Positives, ratings: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            assert ratings is not None and histories.weights is not None
            history_lengths = np.diff(histories.indptr)
            if hyperparameters.solver == "lbfgs":  # its penalty is for each vector, not for each rating
                penalties = np.full(len(history_lengths), float(hyperparameters.user_reg))
            else:
                penalties = hyperparameters.user_reg * history_lengths + float(hyperparameters.shrinkage)
            penalties = np.maximum(penalties, _MIN_PENALTY) * hyperparameters.scale
            targets = ratings.astype(np.float32) - item_offsets[histories.items]
            solutions = np.zeros((len(history_lengths), hyperparameters.factors + 1), np.float32)
            fold_in_least_squares(
                indptr=histories.indptr,
                items=histories.items,
                targets=targets,
                weights=histories.weights,
                item_factors=items.matrix,
                bias_input=bias_input,
                penalties=penalties,
                solutions=solutions,
            )
            return np.ascontiguousarray(solutions[:, :-1]), solutions[:, -1] * bias_input

        return fold_in

    def compute_influence(self, scores: np.ndarray, ratings: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        assert ratings is not None
        return np.asarray(ratings - scores)

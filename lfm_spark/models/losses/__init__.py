"""The training losses. `base.Loss` is the interface, and this module selects the implementation."""

from __future__ import annotations

from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses.base import Loss
from lfm_spark.models.losses.pointwise import LogisticLoss, SquaredLoss
from lfm_spark.models.losses.ratings import RatingLoss
from lfm_spark.models.losses.softmax import SoftmaxLoss

IMPLICIT_LOSSES: dict[str, type[Loss]] = {loss.name: loss for loss in (SoftmaxLoss, SquaredLoss, LogisticLoss)}


def get_loss_class(name: str, explicit: bool) -> type[Loss]:
    """Return the implementation of the setting `train.loss`. Explicit feedback has only one."""
    return RatingLoss if explicit else IMPLICIT_LOSSES[name]


def get_loss(hyperparameters: Hyperparameters) -> Loss:
    """Return the loss of a model with these hyperparameters."""
    return get_loss_class(hyperparameters.loss, hyperparameters.explicit)(hyperparameters)

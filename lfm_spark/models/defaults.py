"""Resolving the hyperparameters that depend on the loss and on the size and scale of the data.

The defaults were chosen on validation splits of public data sets, and of small samples of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from lfm_spark.data.summary import DatasetSummary
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss_class

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

T = TypeVar("T")

_LBFGS_REGULARIZATION = 12.0
_LBFGS_ITERATIONS = 60
_LARGE_PAIR_COUNT = 4_000_000  # from this size on, half as many updates of twice the size reach the same quality


def _coalesce(value: T | None, default: T) -> T:
    return default if value is None else value


def _get_default_temperature(summary: DatasetSummary) -> float:
    """Return a temperature that increases with the density, since a dense matrix has more false negatives."""
    density = summary.pair_count / (summary.user_count * len(summary.catalog))
    return round(float(np.interp(density, (0.02, 0.06), (0.14, 0.2))), 3)


def resolve_hyperparameters(
    settings: Settings, summary: DatasetSummary, warm: bool = False, ratio: float | None = None
) -> Hyperparameters:
    """Fill in every training setting that is not given.

    `warm` shortens the schedule for a warm start. `ratio` is the negatives-to-positives ratio of a samples table.
    """
    train = settings.train
    negatives = settings.negatives
    loss_class = get_loss_class(settings.loss, settings.explicit)
    adaptive = train.steps != "plain"
    biased = loss_class.supports_bias and _coalesce(settings.model.biased, True)
    ratio = _coalesce(ratio, _coalesce(negatives.ratio, 1.0))
    defaults = loss_class.get_defaults(settings, summary, biased, ratio)
    if train.solver == "lbfgs":
        defaults = defaults._replace(epochs=_LBFGS_ITERATIONS, regularization=_LBFGS_REGULARIZATION)
    elif warm:
        defaults = defaults._replace(epochs=defaults.epochs // 3)
    learning_rate = defaults.adaptive_learning_rate if adaptive else defaults.plain_learning_rate
    return Hyperparameters(
        explicit=settings.explicit,
        loss=settings.loss,
        solver=train.solver,
        factors=settings.model.factors,
        biased=biased,
        epochs=_coalesce(train.epochs, defaults.epochs),
        learning_rate=_coalesce(train.learning_rate, learning_rate),
        adaptive=adaptive,
        decay=_coalesce(train.decay, 0.9),
        user_reg=_coalesce(train.user_reg, defaults.regularization),
        item_reg=_coalesce(train.item_reg, defaults.regularization),
        shrinkage=_coalesce(train.shrinkage, defaults.shrinkage),
        temperature=_coalesce(train.temperature, _get_default_temperature(summary)),
        batch=_coalesce(train.batch, 64),
        method=_coalesce(negatives.method, "block"),
        ratio=ratio,
        exponent=_coalesce(negatives.exponent, defaults.exponent),
        per_batch=_coalesce(negatives.per_batch, 256),
        redraw_every=_coalesce(negatives.redraw_every, 0),
        seed=settings.seed,
        mean=defaults.mean,
        scale=defaults.scale,
        chunk=32 if summary.pair_count >= _LARGE_PAIR_COUNT else 16,
    )

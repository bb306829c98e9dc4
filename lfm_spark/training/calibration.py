"""Resolving the hyperparameters whose defaults are chosen by training on a sample of the data."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from lfm_spark.datasets.history import Dataset
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.training.shrinkage import calibrate_shrinkage, get_sample_fraction, sample_ratings

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")


def calibrate_hyperparameters(
    data: Dataset, settings: Settings, warm: bool = False, ratio: float | None = None
) -> Hyperparameters:
    """Return the result of `resolve_hyperparameters`, with a rating model's shrinkage chosen by cross-validation."""
    defaults = resolve_hyperparameters(settings, data.summary, ratio=ratio)  # with the epochs of a cold start
    calibrated = defaults
    if fraction := get_sample_fraction(data.summary, defaults, settings.train):
        samples = data.pairs.map(lambda pairs: sample_ratings(pairs, fraction, defaults.seed)).collect()
        calibrated = calibrate_shrinkage(defaults, settings.train, samples)
    if calibrated != defaults:
        log.info(
            f"these ratings have little noise: train.shrinkage is {calibrated.shrinkage:g}, not {defaults.shrinkage:g}"
        )
    return calibrated._replace(epochs=resolve_hyperparameters(settings, data.summary, warm, ratio).epochs)

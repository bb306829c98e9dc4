"""Choosing the regularization of a rating model by cross-validation on a bounded sample.

The defaults suit human ratings, which are mostly noise. They underfit a small data set with little noise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.data.ids import hash_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.data.summary import DatasetSummary
from lfm_spark.kernels.hashing import derive_seed, mix_bits, to_uniform
from lfm_spark.kernels.optimizer_state import BIAS
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss
from lfm_spark.models.losses.base import LabeledSamples, Parameters

if TYPE_CHECKING:
    from lfm_spark.config.schema import TrainSettings

_MAX_SAMPLE_SIZE = 100_000  # ratings, in expectation
_DENSE_RATINGS_PER_ID = 100  # for each user and each item; with more, shrinkage has little effect
_FOLD_COUNT = 8
_SUFFICIENT_TEST_SIZE = 3_000  # held-out ratings, after which the remaining folds are skipped
_MAX_EPOCHS = 60
_MULTIPLIERS = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64)  # of the default regularization
_SIGNIFICANT_ERROR_RATIO = 1.02
_SALT = 0x5A  # makes these draws independent of the caller's splits


def get_sample_fraction(summary: DatasetSummary, hyperparameters: Hyperparameters, train: TrainSettings) -> float:
    """Return the fraction of the users to calibrate on, or 0 if no calibration is needed."""
    id_count = max(summary.user_count, len(summary.catalog))
    is_dense = summary.pair_count > max(_MAX_SAMPLE_SIZE, _DENSE_RATINGS_PER_ID * id_count)
    if train.shrinkage is not None or not hyperparameters.shrinkage or is_dense:
        return 0.0
    return min(_MAX_SAMPLE_SIZE / summary.pair_count, 1.0)


def sample_ratings(pairs: Interactions, fraction: float, seed: int) -> EncodedRows:
    """Return the ratings of a `fraction` of the users, selected by the hashes of their ids."""
    is_selected = to_uniform(mix_bits(hash_ids(pairs.users) ^ derive_seed(seed, _SALT))) < fraction
    sample = pairs.take_users(np.flatnonzero(is_selected))
    return EncodedRows.from_interactions(sample).take_rows(np.arange(len(sample.item_indices)))


def calibrate_shrinkage(
    hyperparameters: Hyperparameters, train: TrainSettings, samples: Sequence[EncodedRows]
) -> Hyperparameters:
    """Reduce `shrinkage`, and `user_reg` and `item_reg` unless `train` sets them, if that clearly lowers the error."""
    pairs = build_events(0, samples).merge_duplicates()
    if len(pairs.item_indices) < _FOLD_COUNT:
        return hyperparameters
    best = hyperparameters
    lowest_error = _compute_held_out_error(pairs, hyperparameters)
    error_threshold = lowest_error / math.sqrt(_SIGNIFICANT_ERROR_RATIO)
    for multiplier in _MULTIPLIERS:
        candidate = hyperparameters._replace(
            shrinkage=hyperparameters.shrinkage * multiplier,
            user_reg=hyperparameters.user_reg * (multiplier if train.user_reg is None else 1),
            item_reg=hyperparameters.item_reg * (multiplier if train.item_reg is None else 1),
        )
        error = _compute_held_out_error(pairs, candidate)
        if error < min(lowest_error, error_threshold):
            best = candidate
        elif not error < lowest_error * _SIGNIFICANT_ERROR_RATIO:  # also true for NaN
            break
        lowest_error = min(lowest_error, error)
    return best


def _compute_held_out_error(pairs: Interactions, hyperparameters: Hyperparameters) -> float:
    """Return the square root of the summed squared errors of the folds, in training units. Divergence gives NaN."""
    assert pairs.values is not None
    hyperparameters = hyperparameters._replace(epochs=min(hyperparameters.epochs, _MAX_EPOCHS))
    loss = get_loss(hyperparameters)
    user_rows = pairs.user_indices
    item_rows = pairs.item_indices.astype(np.uint32)
    targets = (pairs.values - np.float32(hyperparameters.mean)) / np.float32(hyperparameters.scale)
    sort_keys = mix_bits(derive_seed(hyperparameters.seed, _SALT) + np.arange(len(targets), dtype=np.uint64))
    folds = np.argsort(sort_keys) % _FOLD_COUNT
    popularity = np.bincount(item_rows, minlength=len(pairs.items))
    initial_users = Embeddings.create_for_users(pairs).initialize(hyperparameters)
    initial_items = Embeddings.create_for_items(0, pairs.items, popularity).initialize(hyperparameters)
    squared_error = 0.0
    for fold in range(min(_FOLD_COUNT, math.ceil(_SUFFICIENT_TEST_SIZE * _FOLD_COUNT / len(targets)))):
        is_test = folds == fold
        users = Parameters(initial_users.matrix.copy(), initial_users.state.copy())
        items = Parameters(initial_items.matrix.copy(), initial_items.state.copy())
        samples = LabeledSamples(user_rows[~is_test], item_rows[~is_test], targets[~is_test], None)
        for epoch in range(hyperparameters.epochs):
            loss.step_on_samples(samples, users, items, epoch)
        test_users = user_rows[is_test]
        test_items = item_rows[is_test]
        with np.errstate(all="ignore"):
            products = np.einsum("ij,ij->i", users.matrix[test_users], items.matrix[test_items])
            errors = products + users.state[test_users, BIAS] + items.state[test_items, BIAS] - targets[is_test]
            squared_error += float(np.square(errors, dtype=np.float64).sum())
    return math.sqrt(squared_error)

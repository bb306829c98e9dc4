"""The personalization score: how well item factors predict individual users, independently of popularity and trend."""

from __future__ import annotations

import math

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.splits import SplitRule, sample_user_mask
from lfm_spark.data.summary import DatasetSummary, ItemCatalog
from lfm_spark.datasets.history import History
from lfm_spark.evaluation.scoring import MIN_USERS
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.validation_result import SIGNIFICANCE_Z, Estimate

_NEGATIVE_COUNT = 512
_MAX_TARGETS_PER_USER = 20
_SURGE_FACTOR = 1.5
_FIXED_POINT_SCALE = 2.0**16  # sums of multiples of its reciprocal are exact, and so independent of their order


def _select_negatives(target_catalog: ItemCatalog, items: Embeddings) -> np.ndarray:
    """Return indices into `items` by systematic sampling of the held-out rows.

    The negatives thus have the same distribution of popularity and recency as the targets.
    """
    indices = find_indices(target_catalog.ids, items.ids)
    cumulative_counts = np.cumsum(target_catalog.popularity * (indices >= 0))
    if not cumulative_counts[-1:].any():
        return indices[:0]
    sample_points = (np.arange(_NEGATIVE_COUNT) + 0.5) * cumulative_counts[-1] / _NEGATIVE_COUNT
    return np.asarray(indices[np.searchsorted(cumulative_counts, sample_points)])


def _sum_margins(train: Interactions, targets: Interactions, items: Embeddings, negatives: np.ndarray) -> np.ndarray:
    """Return the float64 (3,) count, sum and sum of squares of the users' margins.

    A margin, from -1 to 1, is the fraction of (target, negative) pairs that are ordered correctly minus the fraction
    that are not. The order is correct if the target is nearer to the sum of the user's training items.
    """
    from lfm_spark.kernels.validation import compute_pairwise_margins

    def to_csr_arrays(pairs: Interactions) -> tuple[np.ndarray, np.ndarray]:
        pairs = pairs.reindex_items(items.ids)
        return pairs.indptr.astype(np.int64), pairs.item_indices.astype(np.int32)

    margins = compute_pairwise_margins(
        *to_csr_arrays(train), *to_csr_arrays(targets), items.matrix, negatives.astype(np.int32), _MAX_TARGETS_PER_USER
    )
    margins = np.rint(margins[~np.isnan(margins)] * _FIXED_POINT_SCALE) / _FIXED_POINT_SCALE
    return np.array([len(margins), margins.sum(), np.square(margins).sum()])


def _drop_surging_items(target_catalog: ItemCatalog, items: Embeddings) -> Embeddings:
    """Return `items` without those that have far more held-out users than their training counts predict."""
    target_counts = target_catalog.get_popularity(items.ids)
    expected = items.counts * (target_counts.sum() / max(items.counts.sum(), 1))
    limits = _SURGE_FACTOR * expected + SIGNIFICANCE_Z * np.sqrt(expected + 1)
    return items.take_rows(np.flatnonzero(target_counts <= limits))


def estimate_personalization(
    history: History, held_out: SplitRule, user_fraction: float, items: Embeddings, *, without_surges: bool = False
) -> Estimate | None:
    """Estimate how well `items` separate a user's `held_out` rows from other users', on a sample of the users.

    Return None if fewer than `MIN_USERS` users can be scored.
    """
    window_start = history.window_start

    def split_sample(events: Events) -> tuple[Interactions, Interactions]:
        events = events.take_users(np.flatnonzero(sample_user_mask(events, user_fraction)))
        is_held_out = held_out(events)
        targets = events.filter_rows(is_held_out).get_training_pairs(window_start).drop_empty_users()
        train = events.filter_rows(~is_held_out).select_users(targets.users).get_training_pairs(window_start)
        return train, targets

    with history.events.map(split_sample).cache("sample") as sample:
        target_catalog = sample.map(lambda part: DatasetSummary.from_interactions(part[1]).catalog).sum()
        items = _drop_surging_items(target_catalog, items) if without_surges else items
        broadcast = history.engine.broadcast((items, _select_negatives(target_catalog, items)))
        user_count, total, square_sum = sample.map(lambda part: _sum_margins(*part, *broadcast.value)).sum()
    if user_count < MIN_USERS:
        return None
    variance = max(square_sum - total**2 / user_count, 0) / (user_count - 1)
    return Estimate(total / user_count, math.sqrt(variance / user_count))

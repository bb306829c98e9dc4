"""Array functions that count item-to-item transitions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lfm_spark.data.ids import compute_offsets
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.decay import FIXED_POINT_SCALE

MAX_TRANSITIONS_PER_ITEM = 100
_WINDOW = 8  # steps in each direction
_DISTANCE_DECAY = 0.75
_BACKWARD_WEIGHT = 0.1
_FORWARD_WEIGHTS = _DISTANCE_DECAY ** np.arange(_WINDOW)
_DISTANCE_WEIGHTS = np.concatenate([_BACKWARD_WEIGHT * _FORWARD_WEIGHTS[::-1], [0], _FORWARD_WEIGHTS])
_SOURCE_EXPONENT = 0.65  # a count is divided by source_total^0.65 * target_total^0.35
_PRIOR_COUNT = 5
# Smaller weights are skipped, which bounds the work for one row however many rows are tied with it.
_MIN_WEIGHT_WITH_TIMESTAMPS = 0.03
_MIN_WEIGHT_WITHOUT_TIMESTAMPS = 0.004


def argsort_stable(keys: np.ndarray) -> np.ndarray:
    """Return the stable argsort of integers below 2^31. This is several times as fast as numpy's."""
    return np.asarray(np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF)


def _mark_steps_near_new(users: np.ndarray, timestamps: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return a mask of the steps that are new, or whose run of ties ends within the window before a new step."""
    is_run_end = np.ones(len(users), bool)
    is_run_end[:-1] = (users[1:] != users[:-1]) | (timestamps[1:] != timestamps[:-1])
    run_ends = np.flatnonzero(is_run_end)[np.cumsum(is_run_end) - is_run_end]
    steps = np.where(is_new, np.arange(len(users)), len(users) - 1)
    next_new_steps = np.minimum.accumulate(steps[::-1])[::-1]
    return np.asarray(
        is_new[next_new_steps] & (users[next_new_steps] == users) & (next_new_steps - run_ends <= _WINDOW)
    )


@dataclass(frozen=True)
class ItemSequences:
    """All users' items, each user's in the order of their first events. Each array has one entry for each step."""

    items: np.ndarray  # int32 catalog indices
    relations: np.ndarray  # uint8: TIED, LATER or NEW_USER, relative to the previous step
    weights: np.ndarray  # float32: the square root of the pair's weight
    is_new: np.ndarray  # a transition between two steps that are not new has been counted before
    has_timestamps: bool

    @staticmethod
    def from_interactions(pairs: Interactions, newer_than: int | None = None) -> ItemSequences:
        """Order `pairs` by timestamp, omitting null ones. Without any timestamps, all items of a user are tied."""
        from lfm_spark.kernels.transitions import LATER, NEW_USER, TIED

        pair_count = len(pairs.item_indices)
        weights = np.ones(pair_count, np.float32) if pairs.weights is None else np.sqrt(pairs.weights)
        user_indices = pairs.user_indices
        order = np.arange(pair_count)
        timestamps = np.zeros(pair_count, np.int64)
        if pairs.timestamps is not None:
            time_order = np.argsort(pairs.timestamps)
            time_order = time_order[pairs.timestamps[time_order] != NULL_TIMESTAMP]
            order = time_order[argsort_stable(user_indices[time_order])]
            timestamps = pairs.timestamps[order]
        is_new = np.ones(len(order), bool)
        if newer_than is not None:
            is_kept = _mark_steps_near_new(user_indices[order], timestamps, timestamps > newer_than)
            order = order[is_kept]
            timestamps = timestamps[is_kept]
            is_new = timestamps > newer_than

        users = user_indices[order]
        relations = np.full(len(order), TIED, np.uint8)
        relations[1:][timestamps[1:] != timestamps[:-1]] = LATER
        relations[1:][users[1:] != users[:-1]] = NEW_USER
        relations[:1] = NEW_USER
        items = pairs.item_indices[order].astype(np.int32)
        return ItemSequences(items, relations, weights[order], is_new, pairs.timestamps is not None)

    @staticmethod
    def concatenate(parts: Sequence[ItemSequences]) -> ItemSequences:
        arrays = zip(*((part.items, part.relations, part.weights, part.is_new) for part in parts), strict=True)
        items, relations, weights, is_new = map(np.concatenate, arrays)
        return ItemSequences(items, relations, weights, is_new, parts[0].has_timestamps)

    def count_new_steps(self, item_count: int) -> np.ndarray:
        """Return the float64 (items,) summed pair weights of the new steps."""
        pair_weights = np.rint(np.square(self.weights) * FIXED_POINT_SCALE) * self.is_new
        return np.asarray(np.bincount(self.items, pair_weights, minlength=item_count) / FIXED_POINT_SCALE)


def _compute_totals(item_counts: np.ndarray) -> np.ndarray:
    return np.asarray(item_counts * _DISTANCE_WEIGHTS.sum() + _PRIOR_COUNT)


def compute_transition_rows(sequences: ItemSequences, item_counts: np.ndarray, first: int, stride: int) -> CsrMatrix:
    """Return the rows `first::stride` of the transition matrix, normalized by the (items,) `item_counts`."""
    from lfm_spark.kernels.transitions import count_transitions

    item_count = len(item_counts)
    totals = _compute_totals(item_counts)
    source_steps = np.flatnonzero(sequences.items % stride == first)
    source_steps = source_steps[argsort_stable(sequences.items[source_steps])]
    source_indptr = compute_offsets(np.bincount(sequences.items, minlength=item_count)[first::stride])
    tie_runs = np.cumsum(sequences.relations > 0, dtype=np.int32) - 1
    tie_run_starts = np.append(np.flatnonzero(sequences.relations), len(tie_runs)).astype(np.int32)
    indptr, targets, values = count_transitions(
        sequences.items,
        sequences.relations,
        sequences.weights,
        sequences.is_new,
        tie_runs,
        tie_run_starts,
        source_indptr,
        source_steps,
        _DISTANCE_WEIGHTS,
        _MIN_WEIGHT_WITH_TIMESTAMPS if sequences.has_timestamps else _MIN_WEIGHT_WITHOUT_TIMESTAMPS,
        totals ** (_SOURCE_EXPONENT - 1),
        MAX_TRANSITIONS_PER_ITEM,
    )
    sources = np.repeat(np.arange(first, item_count, stride), np.diff(indptr))
    row_starts = np.repeat(indptr[:-1], np.diff(indptr))
    # Sorting keys that end with the position in the row is several times as fast as an argsort.
    keys = (sources * item_count + targets) * MAX_TRANSITIONS_PER_ITEM + (np.arange(len(targets)) - row_starts)
    keys.sort()
    order = row_starts + keys % MAX_TRANSITIONS_PER_ITEM
    values = (values * (totals**-_SOURCE_EXPONENT)[sources]).astype(np.float32)
    return CsrMatrix(indptr, targets[order], values[order])


def merge_transitions(
    earlier: CsrMatrix, earlier_counts: np.ndarray, added: CsrMatrix, item_counts: np.ndarray
) -> CsrMatrix:
    """Return `earlier`, normalized by `item_counts` instead of `earlier_counts`, plus `added`."""
    from scipy import sparse

    ratios = (_compute_totals(earlier_counts) / _compute_totals(item_counts)).astype(np.float32)
    values = earlier.values * np.repeat(ratios**_SOURCE_EXPONENT, np.diff(earlier.indptr))
    values *= (ratios ** (1 - _SOURCE_EXPONENT))[earlier.indices]
    shape = (len(item_counts), len(item_counts))
    total = sparse.csr_array((values, earlier.indices, earlier.indptr), shape) + sparse.csr_array(added[::-1], shape)
    return CsrMatrix(total.indptr.astype(np.int64), total.indices.astype(np.int32), total.data)

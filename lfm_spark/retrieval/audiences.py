"""The users who are most likely to choose an item next: each user's activity times the item's probability."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.decay import count_with_decay
from lfm_spark.retrieval.filters import CandidateFilters
from lfm_spark.retrieval.scorer import Scorer, UserEmbeddings
from lfm_spark.retrieval.top_k import ScoreBlock, select_top_k

# Both were chosen on early time splits of Online Retail and MovieTweetings.
ACTIVITY_HALF_LIFE = 1 / 2  # as a fraction of the history's time span
_PROBABILITY_EXPONENT = 0.5  # the model's probabilities are overconfident for the following week


@dataclass(frozen=True)
class Activity:
    """Counts each user's events, with a weight that halves for every `half_life` before `now` (microseconds)."""

    now: int = 0
    half_life: float = 1.0

    def __call__(self, positives: Events) -> np.ndarray:
        if positives.timestamps is None:
            return positives.counts.astype(np.float64)
        ages = np.maximum(self.now - positives.timestamps.astype(np.float64), 0)
        ages[positives.timestamps == NULL_TIMESTAMP] = np.inf
        return np.asarray(count_with_decay(positives.user_indices, ages, [self.half_life], len(positives.users))[0])


def _compute_probabilities(scorer: Scorer, users: UserEmbeddings, item_indices: np.ndarray) -> np.ndarray:
    """Return (users, item_indices): the exponentiated scores, normalized over the whole catalog."""
    query_batch = scorer.create_query_batch(users)
    inverse_temperature = np.float32(1 / scorer.logit_scale)
    log_total = np.full((len(users.sources), 1), -np.inf, np.float32)
    for _, scores in query_batch.iterate_scores(np.arange(len(scorer.vectors), dtype=np.int32), scorer.vectors):
        scores *= inverse_temperature
        scores -= (maximum := scores.max(axis=1, keepdims=True))
        log_total = np.logaddexp(log_total, maximum + np.log(np.exp(scores, out=scores).sum(axis=1, keepdims=True)))
    blocks = query_batch.iterate_scores(item_indices, scorer.vectors[item_indices])
    return np.hstack([np.exp(scores * inverse_temperature - log_total) for _, scores in blocks])


def select_likeliest_users(
    scorer: Scorer,
    activity: Activity,
    users: UserEmbeddings,
    filters: CandidateFilters,
    item_indices: np.ndarray,
    n: int,
) -> CsrMatrix:
    """Return a row for each of `item_indices`, with the indices and scores of its `n` best `users`."""

    def iterate_blocks() -> Iterator[ScoreBlock]:
        for (user_range, batch), batch_filters in zip(users.iterate_batches(), filters.iterate_batches(), strict=True):
            scores = _compute_probabilities(scorer, batch, item_indices) ** np.float32(_PROBABILITY_EXPONENT)
            scores *= activity(batch.positives)[:, None].astype(np.float32)
            scores[batch.positives.counts == 0] = -np.inf
            scores[~batch_filters.mark_candidates(item_indices)] = -np.inf
            yield 0, np.arange(user_range.start, user_range.stop, dtype=np.int32), np.ascontiguousarray(scores.T)

    return select_top_k(iterate_blocks(), len(item_indices), min(n, len(users.sources)))

"""The reasons for each recommendation. docs/recommending.md defines `support` and the kinds of reason."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lfm_spark.data.interactions import Interactions
from lfm_spark.data.sparse import CsrMatrix, compute_pair_products
from lfm_spark.features.base import HistoryLinks, RankingFeature, SupportFunction, UserBatch
from lfm_spark.features.trend import TrendFeature
from lfm_spark.features.user_factors import USER_FACTORS_WEIGHT
from lfm_spark.models.losses import get_loss
from lfm_spark.retrieval.lists import RankedLists, mark_fallback
from lfm_spark.retrieval.scorer import Scorer, UserEmbeddings

_BASE_KINDS = ("like", "after", TrendFeature.reason)
_LIKE, _AFTER, _TRENDING = range(len(_BASE_KINDS))


class Reasons(NamedTuple):
    """Reasons for the rows of a batch of lists, ordered by row and then by descending support."""

    rows: np.ndarray
    ranks: np.ndarray  # among the row's reasons, from 1
    kinds: np.ndarray  # indices into `Explainer.kinds`
    items: np.ndarray  # the catalog index of the history item, or -1
    supports: np.ndarray


class _Candidates(NamedTuple):
    """Possible reasons. Each array is (listed rows, candidates) or (listed rows,)."""

    kinds: np.ndarray
    items: np.ndarray
    supports: np.ndarray


@dataclass(frozen=True)
class Explainer:
    """Finds up to `reason_count` reasons for each row that `scorer` ranked. Create it with `build_explainer`."""

    scorer: Scorer
    reason_count: int
    learned_bias: np.ndarray  # (items,)
    feature_supports: list[tuple[RankingFeature, SupportFunction]]

    @property
    def kinds(self) -> list[str | None]:
        """The values of the column `because`."""
        return [*_BASE_KINDS, *(feature.reason for feature, _ in self.feature_supports)]

    def __call__(self, users: UserEmbeddings, lists: RankedLists) -> Reasons:
        """Explain the `lists` of `users`, which are indexed by the catalog."""
        batch = self.scorer.create_user_batch(users)
        candidates = self._select_history_reasons(users, batch, lists)
        if batch:
            columns = zip(candidates, *self._compute_feature_reasons(batch, lists), strict=True)
            kinds, items, supports = map(np.column_stack, columns)
            best = np.argsort(-supports, axis=1, kind="stable")[:, : self.reason_count]
            candidates = _Candidates(*(np.take_along_axis(matrix, best, 1) for matrix in (kinds, items, supports)))
        rows, positions = np.nonzero(candidates.supports > 0)
        return Reasons(rows, positions + 1, *(matrix[rows, positions] for matrix in candidates))

    def _compute_feature_reasons(self, batch: UserBatch, lists: RankedLists) -> list[_Candidates]:
        """Return one candidate for each feature with a reason, and one for rows that the trend alone has ranked."""
        assert lists.values is not None and lists.sources is not None
        is_fallback = mark_fallback(lists.sources)
        no_item = np.full(len(is_fallback), -1)
        reasons = [_Candidates(np.full(len(no_item), _TRENDING), no_item, np.where(is_fallback, lists.values, 0))]
        for kind, (feature, compute_supports) in enumerate(self.feature_supports, len(_BASE_KINDS)):
            items = lists.item_indices if feature.is_for_repeats else no_item
            supports = np.where(is_fallback, 0, compute_supports(batch, lists))
            reasons.append(_Candidates(np.full(len(items), kind), items, supports))
        return reasons

    def _compute_influence(self, users: UserEmbeddings, history: Interactions, products: np.ndarray) -> np.ndarray:
        """Return how strongly each pair of `history` moves its user. `products` are those of the pairs' factors."""
        hyperparameters = self.scorer.hyperparameters
        weights = np.ones(len(products), np.float32) if history.weights is None else history.weights
        if blend := self.scorer.blend:  # on the scale of the other features
            scale = blend.weights[USER_FACTORS_WEIGHT] / hyperparameters.temperature
            return weights * scale / history.sum_by_user(weights)[history.user_indices]
        offsets = (users.bias + np.float32(hyperparameters.mean))[history.user_indices]
        scores = products + self.learned_bias[history.item_indices] + offsets
        return get_loss(hyperparameters).compute_influence(scores, history.values, weights)

    def _attribute_features(self, batch: UserBatch | None, lists: RankedLists) -> CsrMatrix:
        """Return (listed rows, items): the part of each row's score that features attribute to each recent item."""
        row_count = len(lists.item_indices)
        if not (batch and self.scorer.blend):
            return CsrMatrix(np.zeros(row_count + 1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))
        history = batch.history
        recent_pairs = np.flatnonzero(history.recency_weights[:, -1] > 0)
        recent = CsrMatrix(np.searchsorted(recent_pairs, history.indptr), history.items[recent_pairs], recent_pairs)
        indptr, items, history_pairs = recent.take_rows(lists.user_indices)
        rows = np.repeat(np.arange(row_count), np.diff(indptr))
        links = HistoryLinks(rows, lists.item_indices[rows], history_pairs)
        total = np.zeros(len(rows), np.float32)
        for feature, weights in self.scorer.blend.iterate_features(RankingFeature):
            attributions = feature.attribute_to_history(self.scorer.feature_context, history, links, weights)
            if attributions is not None:
                total += attributions
        return CsrMatrix(indptr, items, total)

    def _select_history_reasons(
        self, users: UserEmbeddings, batch: UserBatch | None, lists: RankedLists
    ) -> _Candidates:
        """Return the `reason_count` history items with the largest support, for each listed row."""
        from lfm_spark.kernels.explanations import select_top_reasons

        hyperparameters = self.scorer.hyperparameters
        factors = self.scorer.items.matrix
        history = users.positives.merge_duplicates()
        history_products = compute_pair_products(users.matrix, history.user_indices, factors, history.item_indices)
        influence = self._compute_influence(users, history, history_products).astype(np.float32)
        listed_products = np.zeros(len(lists.item_indices), np.float32)
        if get_loss(hyperparameters).has_unit_factors:  # the part of a gradient along the user's factors has no effect
            listed_products = compute_pair_products(users.matrix, lists.user_indices, factors, lists.item_indices)
        items, supports, feature_parts = select_top_reasons(
            factors,
            (lists.user_indices, lists.item_indices, listed_products),
            (history.indptr, history.item_indices, history_products, influence),
            np.float32(hyperparameters.scale if hyperparameters.biased else 0),
            tuple(self._attribute_features(batch, lists)),
            self.reason_count,
        )
        return _Candidates(np.where(feature_parts > supports / 2, _AFTER, _LIKE), items, supports)


def build_explainer(scorer: Scorer, reason_count: int) -> Explainer:
    """Compute the parts of explanations that depend only on the items."""
    hyperparameters = scorer.hyperparameters
    learned_bias = scorer.items.get_learned_bias(hyperparameters) * np.float32(hyperparameters.scale)
    features = scorer.blend.iterate_features(RankingFeature) if scorer.blend else ()
    feature_supports = [
        (feature, feature.create_support_function(scorer.feature_context, weights))
        for feature, weights in features
        if feature.reason
    ]
    return Explainer(scorer, reason_count, learned_bias, feature_supports)

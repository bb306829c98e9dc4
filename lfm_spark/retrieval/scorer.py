"""The only scorer: `user offset + query . item vector + sparse score`.

An item vector is (factors, bias, fallback score). A query is (factors, 1, 0), or (0, 0, 1) for a user without an
embedding. A blend replaces the query's factors and the bias, and adds the sparse scores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import USER_BATCH_SIZE, Interactions
from lfm_spark.data.sparse import CsrMatrix, compute_pair_products
from lfm_spark.features.base import FeatureContext, UserBatch
from lfm_spark.features.blend import Blend
from lfm_spark.features.columns import FeatureColumns, build_feature_columns
from lfm_spark.features.trend import compute_trending_scores
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss
from lfm_spark.retrieval.lists import CONTROL, mark_fallback
from lfm_spark.retrieval.top_k import iterate_product_blocks

_MIN_FALLBACK_SCORE = 1e-9  # of an item without users, so that a multiplier can order such items
_MAX_FALLBACK_LOGIT = 80  # keeps a multiplied score finite in float32


@dataclass(frozen=True)
class UserEmbeddings:
    """The embeddings and positive events of the users to score."""

    positives: Events  # indexed by the catalog
    matrix: np.ndarray  # float32 (users, factors)
    bias: np.ndarray  # float32 (users,)
    sources: np.ndarray  # (users,): MODEL, FOLD_IN, or for a user without an embedding POPULAR or CONTROL

    @cached_property
    def has_embedding(self) -> np.ndarray:
        return ~mark_fallback(self.sources)

    def assign_control(self, is_control: np.ndarray) -> UserEmbeddings:
        """Return a copy in which the users of the (users,) mask have neither an embedding nor a history."""
        return UserEmbeddings(
            self.positives.filter_rows(~is_control[self.positives.user_indices]),
            np.where(is_control[:, None], np.float32(0), self.matrix),
            np.where(is_control, np.float32(0), self.bias),
            np.where(is_control, np.uint8(CONTROL), self.sources),
        )

    def iterate_batches(self, batch_size: int = USER_BATCH_SIZE) -> Iterator[tuple[slice, UserEmbeddings]]:
        """Yield consecutive batches, each with its range of user indices."""
        for users, positives in self.positives.iterate_batches(batch_size):
            yield users, UserEmbeddings(positives, self.matrix[users], self.bias[users], self.sources[users])


@dataclass(frozen=True)
class QueryBatch:
    """The user side of one batch's scores."""

    queries: np.ndarray  # float32 (users, factors + 2)
    sparse_scores: CsrMatrix | None  # (users, items)
    item_count: int

    @cached_property
    def _sparse_columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`sparse_scores` in CSC form."""
        from lfm_spark.kernels.sparse import transpose_sparse

        assert self.sparse_scores
        _, indices, values = self.sparse_scores
        columns = (np.zeros(self.item_count + 2, np.int32), np.empty(len(indices), np.int32), np.empty_like(values))
        transpose_sparse(*self.sparse_scores, *columns)
        return columns

    def iterate_scores(self, item_indices: np.ndarray, vectors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of (item indices, (users, items) scores without the offsets) for items with these `vectors`."""
        from lfm_spark.kernels.sparse import add_columns

        for columns, scores in iterate_product_blocks(self.queries, vectors):
            if self.sparse_scores:
                add_columns(scores, item_indices[columns], *self._sparse_columns)
            yield item_indices[columns], scores


@dataclass(frozen=True)
class Scorer:
    """Scores the catalog `items`, which ascend by id. Create it with `build_scorer`."""

    items: Embeddings
    hyperparameters: Hyperparameters
    blend: Blend | None
    vectors: np.ndarray  # float32 (items, factors + 2)
    reranker_columns: FeatureColumns | None = None  # set if the blend has a second stage
    adjustments: np.ndarray | None = None  # (items,) additions to the final scores, which `vectors` includes

    @property
    def logit_scale(self) -> float:
        """The score difference that makes an item about e times as likely to be chosen."""
        return 1.0 if self.blend else get_loss(self.hyperparameters).logit_scale

    @cached_property
    def feature_context(self) -> FeatureContext:
        assert self.blend
        attributes = self.blend.attributes and self.blend.attributes.select_items(self.items.ids)
        return FeatureContext(self.blend.statistics, self.items, self.hyperparameters.temperature, attributes)

    def create_user_batch(self, users: UserEmbeddings) -> UserBatch | None:
        """Return the input of the ranking features, or None without a blend."""
        return UserBatch(users.positives, users.matrix, self.blend.statistics) if self.blend else None

    def add_item_logits(self, logits: np.ndarray, fallback_logits: np.ndarray | None = None) -> Scorer:
        """Return a scorer that multiplies the odds by exp of the (items,) `logits`.

        A fallback score is proportional to the odds, so `fallback_logits` multiply it.
        """
        scores = self.logit_scale * logits
        vectors = self.vectors.copy()
        vectors[:, -2] = vectors[:, -2] + scores
        if fallback_logits is not None:
            multipliers = np.exp(np.minimum(fallback_logits, _MAX_FALLBACK_LOGIT))
            vectors[:, -1] = np.maximum(vectors[:, -1], _MIN_FALLBACK_SCORE) * multipliers
        adjustments = scores if self.adjustments is None else scores + self.adjustments
        return replace(self, vectors=vectors, adjustments=adjustments.astype(np.float32))

    def compute_queries(self, users: UserEmbeddings, batch: UserBatch | None = None) -> np.ndarray:
        """Return float32 (users, factors + 2). `batch` is the result of `create_user_batch`, if the caller has it."""
        batch = batch or self.create_user_batch(users)
        has_embedding = users.has_embedding
        queries = np.empty((len(has_embedding), self.vectors.shape[1]), np.float32)
        queries[:, :-2] = (
            self.blend.compute_queries(self.feature_context, batch) if self.blend and batch else users.matrix
        )
        queries[:, -2] = has_embedding
        queries[:, -1] = ~has_embedding
        return queries

    def compute_offsets(self, users: UserEmbeddings) -> np.ndarray:
        """Return the float32 (users,) constant of each user's scores, which does not affect their order."""
        return np.where(users.has_embedding, users.bias + self.hyperparameters.mean, 0).astype(np.float32)

    def create_query_batch(self, users: UserEmbeddings, batch: UserBatch | None = None) -> QueryBatch:
        """Prepare one batch of `users.iterate_batches()` for scoring against any items."""
        batch = batch or self.create_user_batch(users)
        queries = self.compute_queries(users, batch)
        sparse = self.blend.compute_sparse_scores(self.feature_context, batch) if self.blend and batch else None
        return QueryBatch(queries, sparse, len(self.vectors))

    def rerank_pairs(self, batch: UserBatch, pairs: Interactions) -> np.ndarray:
        """Return the second stage's float32 (pairs,) scores of `pairs`, which are indexed by the catalog."""
        assert self.blend and self.blend.second_stage and self.reranker_columns
        scores = self.blend.second_stage.mean_network.compute_scores(self.reranker_columns.evaluate_pairs(batch, pairs))
        return scores if self.adjustments is None else scores + self.adjustments[pairs.item_indices]

    def score_pairs(self, users: UserEmbeddings, pairs: Interactions) -> np.ndarray:
        """Return the (pairs,) scores of `pairs`, which have the same users, with each user's items in any order.

        A user without an embedding, or an item outside the catalog, adds nothing to the mean and the other's bias.
        """
        item_indices = pairs.find_item_indices(self.items.ids)
        is_known = item_indices >= 0
        known = replace(pairs, items=self.items.ids, item_indices=item_indices.astype(np.int32)).filter_rows(is_known)
        queries = self.compute_queries(users)
        queries[:, -2:] = (1, 0)
        sums = compute_pair_products(queries, known.user_indices, self.vectors, known.item_indices)
        if self.blend:
            batches = zip(users.iterate_batches(), known.iterate_batches(), strict=True)
            for (user_range, embeddings), (_, batch_pairs) in batches:
                batch = UserBatch(embeddings.positives, embeddings.matrix, self.blend.statistics)
                rows = slice(known.indptr[user_range.start], known.indptr[user_range.stop])
                if self.reranker_columns:
                    has_embedding = np.repeat(embeddings.has_embedding, batch_pairs.counts)
                    sums[rows] = np.where(has_embedding, self.rerank_pairs(batch, batch_pairs), sums[rows])
                elif sparse := self.blend.compute_sparse_scores(self.feature_context, batch):
                    sums[rows] += sparse.gather_values(batch_pairs.indptr, batch_pairs.item_indices, len(self.vectors))
        scores = (users.bias + np.float32(self.hyperparameters.mean))[pairs.user_indices]
        scores[is_known] += sums
        return np.asarray(scores)


def build_scorer(items: Embeddings, hyperparameters: Hyperparameters, blend: Blend | None = None) -> Scorer:
    """Compute the item vectors of a model, whose `blend` has the same catalog as `items`."""
    scorer = Scorer(items, hyperparameters, blend, np.empty((len(items.ids), items.matrix.shape[1] + 2), np.float32))
    scorer.vectors[:, :-2] = items.matrix
    if blend:
        scorer.vectors[:, -2] = blend.compute_item_scores(scorer.feature_context)
        scorer.vectors[:, -1] = compute_trending_scores(blend.statistics)
    else:
        scorer.vectors[:, -2] = items.bias
        scorer.vectors[:, -1] = items.counts / max(int(items.counts.max()), 1)
    if blend and blend.second_stage:
        features = [feature for feature in blend.features if feature.weight_names[0] in blend.second_stage.columns]
        return replace(scorer, reranker_columns=build_feature_columns(scorer.feature_context, features))
    return scorer

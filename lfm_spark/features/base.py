"""The interface of a ranking feature.

A feature has one or more columns, each with a weight, and a score is the weighted sum of all features' columns.
Subclass the one of these whose shape fits, and implement its one abstract method. Scoring, weight fitting and
explanation are all derived from that method.

| Class | A value for | Scored as |
|---|---|---|
| `ItemFeature` | each item | an item bias |
| `QueryFeature` | each user and item, as an inner product with the item factors | part of the matrix product |
| `PairFeature` | a few items of each user; all others have 0 | a sparse addition |

A feature that only the second stage reads may have any shape: subclass `RankingFeature`, and set `is_in_first_stage`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.sparse import CsrMatrix, compute_pair_products
from lfm_spark.features.history import HistoryFeatures, compute_history_features
from lfm_spark.features.item_attributes import ItemAttributes
from lfm_spark.features.item_statistics import ItemStatistics
from lfm_spark.models.embeddings import Embeddings


class FeatureContext(NamedTuple):
    """The inputs that are the same for all users. `statistics` and `items` have the same item order."""

    statistics: ItemStatistics
    items: Embeddings
    temperature: float
    attributes: ItemAttributes | None = None


@dataclass(frozen=True)
class UserBatch:
    """The per-user inputs of the features."""

    positives: Events  # of any age, indexed by the catalog
    factors: np.ndarray  # float32 (users, factors)
    statistics: ItemStatistics

    @cached_property
    def history(self) -> HistoryFeatures:
        return compute_history_features(self.positives, self.statistics)


class LogProfile(NamedTuple):
    """The properties of a log that select the default weights."""

    split: str  # the value of `blend.split`
    has_repeats: bool = False  # whether users return to items, and the lists may hold seen items
    has_views: bool = False  # whether some positive events, such as views, leave their item a candidate


class SplitWeights(NamedTuple):
    """A feature's default weights for each value of `blend.split`. An empty tuple stands for zeros."""

    time: tuple[float, ...] = ()
    last: tuple[float, ...] = ()
    random: tuple[float, ...] = ()


class HistoryLinks(NamedTuple):
    """Each listed row paired with each recent history item of its user. All arrays have one entry for each link."""

    rows: np.ndarray  # the listed row, ascending
    listed_items: np.ndarray
    history_pairs: np.ndarray  # indices into the arrays of `HistoryFeatures`


# From users and their listed pairs to the float32 (pairs,) support of one kind of reason.
SupportFunction = Callable[[UserBatch, Interactions], np.ndarray]


def sum_weighted_columns(values: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Return `weights @ values` for float32 (columns, entries). Unlike in BLAS, rounding is the same for each entry."""
    total = values[0] * np.float32(weights[0])
    for column, weight in zip(values[1:], weights[1:], strict=True):
        total += column * np.float32(weight)
    return np.asarray(total)


class RankingFeature(ABC):
    """The members that the three shapes of feature share. Instances are stateless, and are pickled for tasks."""

    weight_names: ClassVar[tuple[str, ...]]  # one for each column; stored in `model.json`
    default_weights: ClassVar[SplitWeights] = SplitWeights()
    weights_with_views: ClassVar[tuple[float, ...] | None] = None  # replace those of the time split
    fit_retention: ClassVar[float] = 0.7  # the fraction of a time split's fitted change that is kept
    is_in_first_stage: ClassVar[bool] = True  # every feature is an input of the second stage
    is_for_repeats: ClassVar[bool] = False  # whether only items of the user's history have values
    reason: ClassVar[str | None] = None  # its value in the column `because` of explanations, if it has one

    def get_default_weights(self, profile: LogProfile) -> tuple[float, ...]:
        """Return the weights that a fit starts from, and that apply if there are too few users to fit."""
        if profile.has_views and profile.split == "time" and self.weights_with_views:
            return self.weights_with_views
        return getattr(self.default_weights, profile.split) or (0.0,) * len(self.weight_names)

    @abstractmethod
    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        """Return the float32 (columns, pairs) values of `pairs`, which have `users` and are indexed by the catalog."""

    def create_support_function(self, context: FeatureContext, weights: Sequence[float]) -> SupportFunction:
        """Return the function that quantifies `reason`. By default, that is the feature's part of the score."""
        return lambda users, pairs: sum_weighted_columns(self.evaluate_pairs(context, users, pairs), weights)

    def attribute_to_history(
        self, context: FeatureContext, history: HistoryFeatures, links: HistoryLinks, weights: Sequence[float]
    ) -> np.ndarray | None:
        """Return the (links,) part of the score that each history item causes, or None if no single item does."""
        return None


class ItemFeature(RankingFeature):
    """A feature that is the same for all users."""

    fit_retention = 0.5  # one period is a single sample of the items' trends, however many users it has

    @abstractmethod
    def compute_values(self, context: FeatureContext) -> np.ndarray:
        """Return float32 (columns, items)."""

    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        return self.compute_values(context)[:, pairs.item_indices]

    def compute_supports(self, context: FeatureContext, weights: Sequence[float]) -> np.ndarray:
        """Return the float32 (items,) support of `reason`."""
        return sum_weighted_columns(self.compute_values(context), weights)

    def create_support_function(self, context: FeatureContext, weights: Sequence[float]) -> SupportFunction:
        supports = self.compute_supports(context, weights)
        return lambda _, pairs: supports[pairs.item_indices]


class QueryFeature(RankingFeature):
    """A feature whose value is `query . item factors / temperature`."""

    @abstractmethod
    def compute_query(self, context: FeatureContext, users: UserBatch, weights: Sequence[float]) -> np.ndarray:
        """Return the float32 (users, factors) weighted sum of the columns' queries. It must be linear in `weights`."""

    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        queries = (self.compute_query(context, users, one_hot) for one_hot in np.eye(len(self.weight_names)).tolist())
        products = [
            compute_pair_products(query, pairs.user_indices, context.items.matrix, pairs.item_indices)
            for query in queries
        ]
        return np.stack(products) / np.float32(context.temperature)


class PairFeature(RankingFeature):
    """A feature that is 0 except for a few items of each user."""

    @abstractmethod
    def compute_values(self, context: FeatureContext, history: HistoryFeatures) -> CsrMatrix:
        """Return a row for each user, with each item at most once, and float32 (columns, entries) values."""

    def evaluate_pairs(self, context: FeatureContext, users: UserBatch, pairs: Interactions) -> np.ndarray:
        values = self.compute_values(context, users.history)
        return values.gather_values(pairs.indptr, pairs.item_indices, len(context.items.ids))

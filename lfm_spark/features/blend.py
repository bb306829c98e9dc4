"""The weighted sum of the ranking features: `query . item factors + item score + sparse score`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.errors import InputError
from lfm_spark.features.base import (
    FeatureContext,
    ItemFeature,
    LogProfile,
    PairFeature,
    QueryFeature,
    RankingFeature,
    UserBatch,
    sum_weighted_columns,
)
from lfm_spark.features.item_attributes import ItemAttributes
from lfm_spark.features.item_statistics import ItemStatistics
from lfm_spark.features.registry import FEATURES
from lfm_spark.features.reranker import BASELINE_WEIGHTS, FIRST_STAGE, RERANKER, SecondStage

FeatureWeights = dict[str, float]  # by weight name, in the order of the features
FeatureT = TypeVar("FeatureT", bound=RankingFeature)

_STAGE_FIELDS = ("second_stage", "repeat_second_stage")
_SPARSE_BATCH_SIZE = 32  # users whose sparse feature values fit in the CPU cache


@dataclass(frozen=True)
class Blend:
    """A model's item statistics and feature weights."""

    statistics: ItemStatistics
    features: Sequence[RankingFeature]
    weights: FeatureWeights
    repeat_weights: FeatureWeights  # for lists that may hold seen items
    second_stage: SecondStage | None = None
    repeat_second_stage: SecondStage | None = None
    attributes: ItemAttributes | None = None  # of any items

    def extend_catalog(self, ids: pa.Array) -> Blend:
        """Return the blend for a superset of its items. The added items have no trend and no transitions."""
        return replace(self, statistics=self.statistics.extend_catalog(ids))

    @property
    def first_stage_features(self) -> list[RankingFeature]:
        return [feature for feature in self.features if feature.is_in_first_stage]

    def get_second_stage(self, repeats: bool) -> SecondStage | None:
        return self.repeat_second_stage if repeats else self.second_stage

    def select_weights(self, repeats: bool, rerank: bool = True) -> Blend:
        """Return the blend that ranks lists with seen items, or lists without.

        It has a `second_stage` only if the reranker is in use. If a baseline is, `weights` are the baseline's.
        """
        weights = self.repeat_weights if repeats else self.weights
        stage = self.get_second_stage(repeats)
        method = stage.method if stage and rerank else FIRST_STAGE
        if method in BASELINE_WEIGHTS:
            weights = dict.fromkeys(weights, 0.0) | BASELINE_WEIGHTS[method]
        stage = stage if method == RERANKER else None
        return replace(self, weights=weights, repeat_weights=weights, second_stage=stage, repeat_second_stage=None)

    def iterate_features(self, shape: type[FeatureT]) -> Iterator[tuple[FeatureT, list[float]]]:
        """Yield each feature of the class `shape` that has a nonzero weight, with its weights."""
        for feature in self.features:
            weights = [self.weights.get(name, 0.0) for name in feature.weight_names]
            if isinstance(feature, shape) and any(weights):
                yield feature, weights

    def select_repeat_entries(self, weights: FeatureWeights) -> FeatureWeights:
        """Return the entries of `weights` that belong to features of the user's own items."""
        names = [name for feature in self.features if feature.is_for_repeats for name in feature.weight_names]
        return {name: weights[name] for name in names if name in weights}

    def compute_item_scores(self, context: FeatureContext) -> np.ndarray:
        """Return the float32 (items,) part of a score that is the same for all users."""
        scores = np.zeros(len(context.items.ids), np.float32)
        for feature, weights in self.iterate_features(ItemFeature):
            for values, weight in zip(feature.compute_values(context), weights, strict=True):
                scores += values * np.float32(weight)
        return scores

    def compute_queries(self, context: FeatureContext, users: UserBatch) -> np.ndarray:
        """Return the float32 (users, factors) vectors to multiply with the item factors."""
        queries = np.zeros(users.factors.shape, np.float32)
        for feature, weights in self.iterate_features(QueryFeature):
            queries += feature.compute_query(context, users, weights)
        return queries / np.float32(context.temperature)

    def compute_sparse_scores(self, context: FeatureContext, users: UserBatch) -> CsrMatrix | None:
        """Return the sparse (users, items) part of the scores, or None if no feature has one."""

        def score_feature(feature: PairFeature, weights: Sequence[float]) -> CsrMatrix:
            batches = (
                feature.compute_values(context, history)
                for history in users.history.iterate_batches(_SPARSE_BATCH_SIZE)
            )
            return CsrMatrix.stack_rows(
                [batch._replace(values=sum_weighted_columns(batch.values, weights)) for batch in batches]
            )

        matrices = [score_feature(*entry) for entry in self.iterate_features(PairFeature)]
        item_count = len(context.items.ids)
        return (
            functools.reduce(lambda total, matrix: total.add_matrix(matrix, item_count), matrices) if matrices else None
        )

    def to_table(self) -> pa.Table:
        """Return the stored table `blend`, without its ids."""
        table = self.statistics.to_table()
        if self.attributes:
            for name, column in self.attributes.select_items(self.statistics.ids).to_columns().items():
                table = table.append_column(name, column)
        return table

    def to_metadata(self) -> dict[str, Any]:
        """Return the entry `blend` of `model.json`."""
        parts = {name: part.to_metadata() for name in (*_STAGE_FIELDS, "attributes") if (part := getattr(self, name))}
        return self.statistics.to_metadata() | {"weights": self.weights, "repeat_weights": self.repeat_weights} | parts

    @staticmethod
    def from_table(ids: pa.Array, table: pa.Table, metadata: Mapping[str, Any]) -> Blend:
        """Invert `to_table` and `to_metadata`. A feature that is newer than the model has the weight 0."""
        features = tuple(FEATURES)
        stages = {name: SecondStage.from_metadata(metadata[name]) for name in _STAGE_FIELDS if name in metadata}
        stored_names = {*metadata["weights"], *(name for stage in stages.values() for name in stage.columns)}
        if unknown := sorted(stored_names.difference(*(feature.weight_names for feature in features))):
            raise InputError(
                f"The model has a weight for the ranking feature {unknown[0]!r}, which this installation does not "
                "define. Use the version of lfm-spark that trained it, or train again."
            )
        zeros = {name: 0.0 for feature in features if feature.is_in_first_stage for name in feature.weight_names}
        return Blend(
            ItemStatistics.from_table(ids, table, metadata),
            features,
            zeros | metadata["weights"],
            zeros | metadata["repeat_weights"],
            attributes=ItemAttributes.from_table(ids, table, metadata["attributes"])
            if "attributes" in metadata
            else None,
            **stages,
        )


def get_default_weights(profile: LogProfile) -> FeatureWeights:
    """Return every registered feature's default weights."""
    return {
        name: weight
        for feature in FEATURES
        if feature.is_in_first_stage
        for name, weight in zip(feature.weight_names, feature.get_default_weights(profile), strict=True)
    }


def create_default_blend(statistics: ItemStatistics, has_repeats: bool, has_views: bool) -> Blend:
    """Return a blend of every registered feature, with its default weights."""
    profile = LogProfile(statistics.split, has_views=has_views)
    repeat_weights = get_default_weights(profile._replace(has_repeats=has_repeats))
    return Blend(statistics, tuple(FEATURES), get_default_weights(profile), repeat_weights)

"""The split of a history into a training set and a test set, and the evaluation of methods on it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lfm_spark.data.events import Events
from lfm_spark.data.ids import merge_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.splits import (
    SplitRule,
    TimeSplit,
    create_last_n_split,
    create_random_split,
    create_time_split,
    mark_targets,
)
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_quantile
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.engines.releasable import Releasable
from lfm_spark.errors import InputError
from lfm_spark.evaluation.baselines.popularity import recommend_fixed_order
from lfm_spark.evaluation.scoring import AnyInteractions, MethodScore, score_lists, score_ratings
from lfm_spark.kernels.hashing import derive_seed
from lfm_spark.models.factors import partition_users
from lfm_spark.models.validation_result import Metrics
from lfm_spark.ranking.predictions import predict_pairs
from lfm_spark.ranking.recommend import Recommendations, recommend_items
from lfm_spark.rules.list_rules import create_evaluation_rules

if TYPE_CHECKING:
    from lfm_spark.config.schema import EvaluateSettings, Settings, ValidationSettings
    from lfm_spark.ranking.model import TrainedModel


@dataclass(frozen=True)
class Holdout(Releasable):
    """A training set and a test set. As a context manager, it releases both on exit."""

    train: History
    test: Dataset
    settings: Settings  # for the feedback type, and the length, novelty and repeats of the lists
    lists_all_users: bool = True  # also those without test rows, as coverage and pooled precision require
    separates_cold_users: bool = False  # if true, users without training rows count only in `cold_ndcg`

    def get_list_users(self) -> PartitionedCollection[Interactions]:
        """Return the users who get a list, without items."""
        lists_all_users = self.lists_all_users

        def select_users(targets: Interactions, events: Events) -> Interactions:
            users = merge_sorted_ids([targets.users, events.users]) if lists_all_users else targets.users
            return Interactions.create_empty(events.partition, users, events.items)

        return self.test.pairs.zip_with(self.train.events, select_users)

    def get_excluded_items(self) -> PartitionedCollection[Interactions]:
        """Return the users who get a list, each with the items that the list must not contain."""
        if not self.settings.recommend.exclude_seen:
            return self.get_list_users()
        return self.get_list_users().zip_with(
            self.train.events, lambda requested, events: events.select_users(requested.users).get_seen_pairs()
        )

    def evaluate_lists(self, lists: PartitionedCollection[AnyInteractions]) -> MethodScore:
        n = self.settings.recommend.n
        return score_lists(lists, self.test, n, self.train, separates_cold_users=self.separates_cold_users)

    def recommend_items(self, model: TrainedModel, *, trained_on: bool = True) -> Recommendations:
        """Generate lists without business rules. Users are folded in unless `model` was `trained_on` `train`."""
        rules = create_evaluation_rules(self.settings)
        model = replace(model, history=None)  # its stored history may contain the held-out pairs
        return recommend_items(model, self.train, rules, users=self.get_list_users(), trained_on=trained_on)

    def evaluate_model(self, model: TrainedModel, *, trained_on: bool = True) -> MethodScore:
        """Score the model's lists, or its predictions for explicit feedback."""
        factors = model.factors
        if factors.users.partition_count != self.train.partition_count:  # an earlier model, of another input size
            user_parts = factors.users.map(lambda users: [users])
            with partition_users(user_parts, factors.items, factors.ids.user, self.train.partition_count) as users:
                model = replace(model, factors=replace(factors, users=users), history=None)
                return self.evaluate_model(model, trained_on=trained_on)
        if self.settings.explicit:
            return score_ratings(predict_pairs(model, self.test.pairs), self.test)
        with self.recommend_items(model, trained_on=trained_on) as recommendations:
            return self.evaluate_lists(recommendations.lists)

    def compute_metrics(self, model: TrainedModel) -> Metrics:
        """Return the metrics of `evaluate_model`, leaving nothing to release."""
        with self.evaluate_model(model) as score:
            return score.metrics

    def rank_catalog(self, scores: np.ndarray | None = None) -> pa.Array:
        """Return the training item ids by descending (items,) `scores`, and then by descending popularity."""
        catalog = self.train.training_data.summary.catalog
        sort_keys = [-catalog.popularity] if scores is None else [-catalog.popularity, -scores]
        return catalog.ids.take(np.lexsort(sort_keys))

    def evaluate_ranking(self, ranked_items: pa.Array) -> MethodScore:
        """Score lists that follow the order of `ranked_items` for every user."""
        broadcast = self.train.engine.broadcast(ranked_items)
        n = self.settings.recommend.n
        lists = self.get_excluded_items().map(lambda excluded: recommend_fixed_order(broadcast.value, excluded, n))
        return self.evaluate_lists(lists)

    def evaluate_baseline(self) -> MethodScore:
        """Score the most popular items, or the mean training rating for explicit feedback."""
        if not self.settings.explicit:
            return self.evaluate_ranking(self.rank_catalog())
        mean = self.train.training_data.summary.mean
        predictions = self.test.pairs.map(lambda pairs: replace(pairs, values=np.full(len(pairs.item_indices), mean)))
        return score_ratings(predictions, self.test)

    def release(self) -> None:
        self.train.events.release()
        self.test.pairs.release()


def disable_novelty(settings: Settings) -> Settings:
    """Return a copy of `settings` with `recommend.novelty` set to 0."""
    return settings.model_copy(update={"recommend": settings.recommend.model_copy(update={"novelty": 0.0})})


def _has_seen_targets(history: History) -> bool:
    """Return whether any positive event has a type in `events.seen`."""

    def count_targets(events: Events) -> int:
        return 0 if events.is_seen is None else int(mark_targets(events, only_seen=True).sum())

    return history.events.map(count_targets).sum() > 0


def has_only_seen_targets(history: History, settings: Settings) -> bool:
    """Return whether test targets are limited to the types in `events.seen`. They are if any such event is positive."""
    return settings.events.seen is not None and _has_seen_targets(history)


def create_split_rules(
    history: History, config: EvaluateSettings | ValidationSettings, seed: int
) -> Iterator[SplitRule]:
    """Yield a rule for each fold. Validation and evaluation use independent seeds, so that their splits can nest."""
    fold_count = getattr(config, "folds", 0)
    split_seed = derive_seed(seed, bool(fold_count))
    if config.split == "kfold":
        for index in range(fold_count):
            yield create_random_split(index / fold_count, (index + 1) / fold_count, split_seed)
    elif config.split == "time":
        yield create_time_split(get_timestamp_quantile(history, 1 - config.fraction))
    elif config.split == "last":
        yield create_last_n_split(config.last_n, split_seed, _has_seen_targets(history))
    else:
        yield create_random_split(0, config.fraction, split_seed)


def select_target_pairs(events: Events, only_seen: bool, window_start: int | None = None) -> Interactions:
    """Return the distinct pairs of the target rows of `events`, without the users who have none."""
    return events.filter_rows(mark_targets(events, only_seen)).get_training_pairs(window_start).drop_empty_users()


def build_training_set(history: History, held_out: SplitRule) -> History:
    """Cache the rows of `history` that are not `held_out`. The caller releases them."""
    remaining = history.events.map(lambda events: events.filter_rows(~held_out(events)).drop_empty_users())
    return replace(history, events=remaining.cache("training set"))


def build_test_set(history: History, train: History, tested: SplitRule, *, only_seen: bool, repeats: bool) -> Dataset:
    """Cache the target pairs among the `tested` rows of `history`. The caller releases them.

    Pairs that are seen in `train` are dropped unless `repeats` is true.
    """
    window_start = history.window_start

    def select_pairs(events: Events, train_events: Events) -> Interactions:
        pairs = select_target_pairs(events.filter_rows(tested(events)), only_seen, window_start)
        if repeats:
            return pairs
        seen_pairs = train_events.select_users(pairs.users).get_seen_pairs()
        return pairs.filter_rows(~seen_pairs.contains_pairs(pairs)).drop_empty_users()

    pairs = history.events.zip_with(train.events, select_pairs).cache("test set")
    return Dataset.from_pairs(history.engine, history.ids, pairs)


def split_history(
    history: History,
    held_out: SplitRule,
    settings: Settings,
    *,
    test_filter: SplitRule | None = None,
    lists_all_users: bool = True,
) -> Holdout:
    """Split `history` by `held_out`. `test_filter` further limits the tested rows. The test set may be empty."""
    only_seen = has_only_seen_targets(history, settings)
    train = build_training_set(history, held_out)
    if not train.training_data.summary.pair_count:
        train.events.release()
        raise InputError("The split leaves no rows to train on. Hold out a smaller fraction, or cut later.")

    def mark_tested_rows(events: Events) -> np.ndarray:
        return held_out(events) if test_filter is None else held_out(events) & test_filter(events)

    repeats = not settings.recommend.exclude_seen
    test = build_test_set(history, train, mark_tested_rows, only_seen=only_seen, repeats=repeats)
    separates_cold_users = isinstance(held_out, TimeSplit) and not settings.explicit
    return Holdout(train, test, settings, lists_all_users, separates_cold_users)

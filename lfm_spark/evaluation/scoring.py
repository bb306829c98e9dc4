"""Distributed scoring of lists and predictions against a test set. No per-user data reach the driver."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.engines.releasable import Releasable
from lfm_spark.evaluation.metrics import ErrorSums, RankingSums, UserValues, compute_ranking_sums
from lfm_spark.models.validation_result import Metrics

AnyInteractions = TypeVar("AnyInteractions", bound=Interactions)

MIN_USERS = 30  # with fewer, a mean is too far from normally distributed for a confidence interval


@dataclass(frozen=True)
class MethodScore(Releasable):
    """One method's metrics on one test set. As a context manager, it releases `influences` on exit."""

    metrics: Metrics
    # Each test user's influence on the primary metric. Their squares sum to the metric's variance.
    influences: PartitionedCollection[UserValues]

    def release(self) -> None:
        self.influences.release()


class _PartitionScore(NamedTuple):
    sums: RankingSums
    cold_sums: RankingSums  # of the cold-start users, if they are scored separately
    ndcg: UserValues  # of the users in `sums`


def _mark_cold_users(pairs: Interactions, train: Interactions | None) -> np.ndarray:
    """Return a boolean (users,) mask of the users without rows in `train`. It is all false if `train` is None."""
    if train is None:
        return np.zeros(len(pairs.users), bool)
    return find_indices(pairs.users, train.drop_empty_users().users) < 0


def score_lists(
    lists: PartitionedCollection[AnyInteractions],
    test: Dataset,
    n: int,
    train: History | None,
    *,
    separates_cold_users: bool = False,
) -> MethodScore:
    """Compute the ranking metrics of `lists` at length `n`. Coverage and popularity need `train`.

    With `separates_cold_users`, users who are not in `train` count only in `cold_ndcg`.
    """
    catalog = train.training_data.summary.catalog if train else None
    catalog_broadcast = test.engine.broadcast(catalog)

    def score_partition(listed: Interactions, targets: Interactions, events: Events | None) -> _PartitionScore:
        def score_users(is_cold: bool) -> tuple[RankingSums, UserValues]:
            def filter_users(pairs: Interactions) -> Interactions:
                return pairs.filter_rows((_mark_cold_users(pairs, events) == is_cold)[pairs.user_indices])

            return compute_ranking_sums(filter_users(targets), filter_users(listed), n, catalog_broadcast.value)

        sums, ndcg = score_users(is_cold=False)
        return _PartitionScore(sums, score_users(is_cold=True)[0], ndcg)

    lists_and_targets = lists.zip(test.pairs)
    if train and separates_cold_users:
        scores = lists_and_targets.zip_with(train.events, lambda zipped, events: score_partition(*zipped, events))
    else:
        scores = lists_and_targets.map(lambda zipped: score_partition(*zipped, None))
    with scores.cache("scores") as scores:
        partition_sums = scores.map(lambda score: (score.sums, score.cold_sums))
        sums, cold_sums = partition_sums.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]))
        metrics = sums.to_metrics(n, catalog)
        if cold_sums.totals["test_users"]:
            metrics["cold_ndcg"] = cold_sums.to_metrics(n, None)["ndcg"]
        mean_ndcg = metrics["ndcg"]
        user_count = max(metrics["test_users"], 1)
        influences = scores.map(
            lambda score: UserValues(score.ndcg.users, (score.ndcg.values - mean_ndcg) / user_count)
        )
        return MethodScore(metrics, influences.cache("influences"))


def score_ratings(predictions: PartitionedCollection[Interactions], test: Dataset) -> MethodScore:
    """Compute RMSE and MAE. `predictions` has the pairs of `test` in the same order, with predictions as values."""

    def compute_errors(predicted: Interactions, actual: Interactions) -> tuple[Interactions, np.ndarray]:
        assert predicted.values is not None and actual.values is not None
        return actual.drop_empty_users(), predicted.values.astype(np.float64) - actual.values

    with predictions.zip_with(test.pairs, compute_errors).cache("errors") as pairs_and_errors:
        sums = pairs_and_errors.map(lambda part: ErrorSums.from_errors(part[1])).sum()
        rmse = sums.to_metrics()["rmse"]
        derivative = 1 / max(2 * rmse * sums.row_count, 1e-12)  # of the RMSE with respect to the sum of squares

        def compute_influences(part: tuple[Interactions, np.ndarray]) -> UserValues:
            pairs, errors = part
            return UserValues(pairs.users, pairs.sum_by_user(errors**2 - rmse**2) * derivative)

        return MethodScore(sums.to_metrics(), pairs_and_errors.map(compute_influences).cache("influences"))


def count_cold_start(train: History, test: Dataset) -> dict[str, int]:
    """Count the test users without training rows, the test items not trained on, and the test pairs with either."""
    item_ids = train.training_data.summary.catalog.ids
    ids_broadcast = test.engine.broadcast(item_ids)

    def count_partition(targets: Interactions, events: Events) -> np.ndarray:
        is_cold_user = _mark_cold_users(targets, events) & (targets.counts > 0)
        is_cold_row = is_cold_user[targets.user_indices] | (targets.find_item_indices(ids_broadcast.value) < 0)
        return np.array([is_cold_user.sum(), is_cold_row.sum()])

    user_count, row_count = test.pairs.zip_with(train.events, count_partition).sum()
    item_count = (find_indices(test.summary.catalog.ids, item_ids) < 0).sum()
    return {"cold_users": int(user_count), "cold_items": int(item_count), "cold_rows": int(row_count)}

"""Ranking and rating metrics, as sums that add up over user partitions. docs/evaluation.md defines each."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import find_indices, merge_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import ItemCatalog
from lfm_spark.models.validation_result import Metrics


def get_primary_metric(metrics: Metrics) -> tuple[str, float]:
    """Return the name and value of the metric that comparisons, early stopping, tuning and the gate use."""
    name = "rmse" if "rmse" in metrics else "ndcg"
    return name, metrics[name]


def get_objective_value(metrics: Metrics) -> float:
    """Return the primary metric as a value to maximize: NDCG, or 1 / RMSE. Ratios of two values are meaningful."""
    name, value = get_primary_metric(metrics)
    return 1 / max(value, 1e-12) if name == "rmse" else value


@dataclass(frozen=True)
class UserValues:
    """Per-user values within one partition. Addition aligns them by user, and treats a missing user as 0."""

    users: pa.Array  # ascending
    values: np.ndarray  # float64 (users,)

    def __add__(self, other: UserValues) -> UserValues:
        users = merge_sorted_ids([self.users, other.users])
        values = np.zeros(len(users))
        for operand in (self, other):
            values[find_indices(operand.users, users)] += operand.values
        return UserValues(users, values)

    def __sub__(self, other: UserValues) -> UserValues:
        return self + UserValues(other.users, -other.values)


@dataclass(frozen=True)
class RankingSums:
    """The sufficient statistics of the ranking metrics."""

    totals: Counter[str]
    listed_items: pa.Array  # the ascending ids of the items in any list

    def __add__(self, other: RankingSums) -> RankingSums:
        return RankingSums(self.totals + other.totals, merge_sorted_ids([self.listed_items, other.listed_items]))

    def to_metrics(self, n: int, catalog: ItemCatalog | None) -> Metrics:
        """Compute the metrics at list length `n`. Coverage and popularity need the training `catalog`."""
        totals = self.totals
        user_count = max(totals["test_users"], 1)
        listed_row_count = max(totals["listed_rows"], 1)
        metrics = {
            "ndcg": totals["ndcg"] / user_count,
            "precision_pooled": totals["hits"] / listed_row_count,
            "precision_per_user": totals["hits"] / (user_count * n),
            "recall_pooled": totals["hits"] / max(totals["test_rows"], 1),
            "recall_per_user": totals["recall"] / user_count,
            "map": totals["map"] / user_count,
            "hit_rate": totals["hit_rate"] / user_count,
        }
        if catalog:
            metrics["coverage"] = float(np.mean(find_indices(catalog.ids, self.listed_items) >= 0))
            metrics["popularity"] = totals["popularity"] / listed_row_count
        return metrics | {name: int(totals[name]) for name in ("test_users", "users_without_list")}


def compute_ranking_sums(
    test: Interactions, lists: Interactions, n: int, catalog: ItemCatalog | None
) -> tuple[RankingSums, UserValues]:
    """Return the sums of one partition, and the NDCG of each user with test rows.

    Each list is in rank order and has at most `n` items.
    """
    test = test.drop_empty_users()
    is_hit = test.contains_pairs(lists)
    positions = lists.positions
    user_indices = lists.user_indices
    list_indices = find_indices(test.users, lists.users)  # -1 for a test user without a list

    def sum_by_test_user(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.append(np.bincount(user_indices, values, len(lists.users)), 0)[list_indices])

    hit_counts = sum_by_test_user(is_hit)
    max_hit_counts = np.minimum(test.counts, n)
    discounts = 1 / np.log2(np.arange(n) + 2)
    cumulative_hits = np.concatenate([[0], np.cumsum(is_hit)])
    hits_up_to_position = cumulative_hits[1:] - cumulative_hits[lists.indptr[:-1]][user_indices]
    ndcg = sum_by_test_user(is_hit * discounts[positions]) / np.cumsum(discounts)[max_hit_counts - 1]
    listing_counts = np.bincount(lists.item_indices, minlength=len(lists.items))
    totals = {
        "test_users": len(test.users),
        "test_rows": len(test.item_indices),
        "listed_rows": len(is_hit),
        "users_without_list": (np.append(lists.counts, 0)[list_indices] == 0).sum(),
        "hits": hit_counts.sum(),
        "recall": (hit_counts / test.counts).sum(),
        "ndcg": ndcg.sum(),
        "map": (sum_by_test_user(is_hit * hits_up_to_position / (positions + 1)) / max_hit_counts).sum(),
        "hit_rate": (hit_counts > 0).sum(),
        "popularity": (np.log1p(catalog.get_popularity(lists.items)) * listing_counts).sum() if catalog else 0,
    }
    counter = Counter({name: float(value) for name, value in totals.items()})
    return RankingSums(counter, lists.items.filter(pa.array(listing_counts > 0))), UserValues(test.users, ndcg)


@dataclass(frozen=True)
class ErrorSums:
    """The sufficient statistics of RMSE and MAE."""

    row_count: int
    squared_error_sum: float
    absolute_error_sum: float

    @staticmethod
    def from_errors(errors: np.ndarray) -> ErrorSums:
        errors = errors.astype(np.float64)
        return ErrorSums(len(errors), float(np.square(errors).sum()), float(np.abs(errors).sum()))

    def __add__(self, other: ErrorSums) -> ErrorSums:
        return ErrorSums(
            self.row_count + other.row_count,
            self.squared_error_sum + other.squared_error_sum,
            self.absolute_error_sum + other.absolute_error_sum,
        )

    def to_metrics(self) -> Metrics:
        row_count = max(self.row_count, 1)
        return {"rmse": math.sqrt(self.squared_error_sum / row_count), "mae": self.absolute_error_sum / row_count}

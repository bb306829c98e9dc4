"""The metrics of a model on its validation split, as stored in `model.json`."""

from __future__ import annotations

from typing import NamedTuple

from pydantic import BaseModel

Metrics = dict[str, float]

SIGNIFICANCE_Z = 2.5  # standard errors. A model that is exactly at a threshold is rejected in less than 1% of runs.


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error


class RepeatCost(BaseModel):
    """What lists lose by excluding seen items, on held-out pairs that include repeats."""

    repeat_fraction: float
    ndcg: float
    ndcg_with_repeats: float

    def describe_cost(self) -> str:
        return (
            f"{self.repeat_fraction:.0%} of what users chose next were items that they already had, which these lists "
            f"exclude. Counting those, NDCG is {self.ndcg:.4f}, against {self.ndcg_with_repeats:.4f} with "
            "recommend.exclude_seen=false."
        )


class ValidationResult(BaseModel):
    """The field names are stored."""

    protocol: str  # describes the split and the metric; two results are comparable only if it is equal
    curve: list[tuple[int, float]]  # (epoch, NDCG or RMSE) of each evaluation during early stopping
    best_epoch: int
    metrics: Metrics
    baseline: Metrics  # of `baseline_name`
    previous: Metrics | None = None  # of the model that a warm start began from, on the same rows
    baseline_name: str = "popular"  # or "trending", or "mean" for the mean rating
    split: str = "random"
    # Standard errors of the primary metric ("metrics"), and of its paired differences from "baseline" and "previous".
    errors: dict[str, float] = {}
    # The personalization score: how well the item factors rank a user's held-out items above other users' items.
    # It is 0 for a random ranking and 1 for a perfect one.
    personal: Estimate | None = None
    personal_without_surges: Estimate | None = None  # the same without the items whose demand rose, as in a sale
    personal_before: Estimate | None = None  # the same for the previous model's item factors, on the rows of its time
    repeat_cost: RepeatCost | None = None  # only if seen items are excluded and repeats are frequent

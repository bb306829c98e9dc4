"""The result of an evaluation as a conclusion and table rows, which the terminal and the report both show."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lfm_spark.evaluation.metrics import get_objective_value, get_primary_metric
from lfm_spark.models.validation_result import Metrics

METHOD_LABELS = {
    "lfm": "LFM",
    "time_blind": "Time-blind LFM",
    "given": "Given lists",
    "control": "Control group",
    "popular": "Most popular",
    "mean": "Mean rating",
    "trending": "Trending",
    "buy_again": "Buy again",
    "recent": "Recently viewed",
    "usercf": "UserCF",
    "itemcf": "ItemCF",
    "als": "MLlib ALS",
}
SPLIT_DESCRIPTIONS = {"time": "the newest rows", "last": "the last rows", "random": "random rows"}
# The label and the description of each metric, in the order of the table.
METRIC_DESCRIPTIONS = {
    "ndcg": ("NDCG", "How near the top a user's test items are. 1 is a perfect list, and 0 has no hit."),
    "rmse": ("RMSE", "The typical error of a predicted rating, with large errors counting more. Lower is better."),
    "mae": ("MAE", "The mean error of a predicted rating. Lower is better."),
    "hit_rate": ("Hit rate", "The share of tested users whose list contains a test item."),
    "precision_per_user": ("Precision, per user", "The share of a tested user's list that is test items."),
    "precision_pooled": ("Precision, pooled", "All hits over all listed rows, also of users with no test rows."),
    "recall_per_user": ("Recall, per user", "The share of a user's test items that the list contains."),
    "recall_pooled": ("Recall, pooled", "All hits over all test rows."),
    "map": ("MAP", "The precision down to each hit, averaged for each user."),
    "coverage": ("Coverage", "The share of the catalog that is in at least one list."),
    "popularity": ("Popularity", "The mean ln(1 + users) of listed items. Lower means less obvious lists."),
    "cold_ndcg": ("NDCG, cold users", "NDCG of the users with no rows before the cutoff. No other row counts them."),
    "fit_seconds": ("Fit, seconds", "The time to fit on the training rows."),
    "model_mb": ("Model, MB", "The size of the numbers that the method needs to score."),
}
_COST_METRICS = ("fit_seconds", "model_mb")


class MetricRow(NamedTuple):
    """A row of the table, with a cell for each method."""

    label: str
    cells: list[str]
    description: str


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of several methods by label. The first method is compared with the others, its baselines."""

    split_description: str
    n: int
    metrics: Mapping[str, Metrics]
    # The first method's primary metric minus each baseline's, as `compute_confidence_interval` returns it.
    differences: Mapping[str, Metrics] = field(default_factory=dict)

    def get_metric_label(self, metrics: Metrics) -> str:
        """Return the display name of the primary metric."""
        return "RMSE" if get_primary_metric(metrics)[0] == "rmse" else f"NDCG@{self.n}"

    @property
    def conclusion(self) -> str:
        """One sentence that compares the first method with the best baseline."""
        (name, metrics), *other_methods = self.metrics.items()
        label = self.get_metric_label(metrics)
        value = get_primary_metric(metrics)[1]
        baselines = [method for method in other_methods if self.get_metric_label(method[1]) == label]
        if not baselines:
            return f"{name}: {label} is {value:.4f}."

        baseline_name, baseline_metrics = max(baselines, key=lambda method: get_objective_value(method[1]))
        baseline_value = get_primary_metric(baseline_metrics)[1]
        interval = self.differences.get(baseline_name, {})
        details = f"{label} {value:.4f} against {baseline_value:.4f}"
        if "low" in interval:
            details += f"; the difference is {interval['low']:+.4f} to {interval['high']:+.4f}, with 95% confidence"
        elif interval:
            details += "; too few users to rule out chance"
        baseline_text = f"the best baseline, {baseline_name}," if len(baselines) > 1 else baseline_name
        if value == baseline_value or interval.get("low", 1) <= 0 <= interval.get("high", -1):
            return f"{name} and {baseline_text} are too close to call ({details})."

        outcome = "beats" if get_objective_value(metrics) > get_objective_value(baseline_metrics) else "loses to"
        relative_difference = abs(value / baseline_value - 1) if baseline_value else 0
        if relative_difference >= 0.005:
            return f"{name} {outcome} {baseline_text} by {relative_difference:.0%} ({details})."
        return f"{name} {outcome} {baseline_text.rstrip(',')} ({details})."

    @property
    def table_heading(self) -> str:
        """The heading of the table's first column."""
        return "Ratings" if "rmse" in next(iter(self.metrics.values())) else f"Top {self.n}"

    def _get_difference_rows(self) -> list[MetricRow]:
        name = next(iter(self.metrics))
        intervals = [self.differences.get(method, {}) for method in self.metrics]
        differences = [f"{interval['difference']:+.4f}" if interval else "" for interval in intervals]
        margins = [
            f"{interval['high'] - interval['difference']:.4f}" if "high" in interval else "" for interval in intervals
        ]
        return [
            MetricRow(f"  {name} minus this", differences, f"The line above for {name}, minus that for this method."),
            MetricRow("  95% margin", margins, "A smaller difference may be sampling error."),
        ]

    def get_rows(self) -> list[MetricRow]:
        """Return a row for each metric that any method has. The primary metric and its differences come first."""
        rows = {}
        for key, (label, description) in METRIC_DESCRIPTIONS.items():
            precision = 1 if key in _COST_METRICS else 4
            cells = [f"{metrics[key]:.{precision}f}" if key in metrics else "" for metrics in self.metrics.values()]
            rows[key] = MetricRow(label, cells, description)
        primary_row = rows.pop(get_primary_metric(next(iter(self.metrics.values())))[0])
        return [row for row in (primary_row, *self._get_difference_rows(), *rows.values()) if any(row.cells)]

"""The table `monitor` by date, as sentences and as charts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from lfm_spark.evaluation.lift import Lift
from lfm_spark.evaluation.results import METHOD_LABELS
from lfm_spark.monitoring.monitor_table import LIFT_COLUMNS, MonitorRow

_MAX_DATE_COUNT = 90
_LIFT_LABELS = {"conversion": "Conversions per user", "value": "Value per user"}
NOT_CAUSAL = (
    "Without a control group these figures are not causal: users might have chosen the same items without the lists. "
    "Set experiment.control_fraction to measure what the lists add."
)

Trend = dict[date | None, dict[str, MonitorRow]]  # by run date, ascending, and by method


class Point(NamedTuple):
    run_date: date
    value: float
    low: float | None = None  # of the confidence interval
    high: float | None = None


@dataclass(frozen=True)
class Chart:
    """Lines over run dates, on an axis that includes 0."""

    title: str
    description: str
    format_value: Callable[[float], str]
    series: dict[str, list[Point]]  # by method or figure, which is also the CSS class
    labels: dict[str, str]

    @property
    def points(self) -> list[Point]:
        return list(itertools.chain.from_iterable(self.series.values()))

    @property
    def value_range(self) -> tuple[float, float]:
        values = [0, *(value for point in self.points for value in point[1:] if value is not None)]
        return min(values), max(values)


def _format_amount(amount: float, sign: str = "") -> str:
    """Keep three significant digits, or all before the point, since currencies and shops differ widely in scale."""
    return f"{amount:{sign},.0f}" if abs(amount) >= 100 else f"{amount:{sign}.3g}"


def _format_change(change: float) -> str:
    return _format_amount(change, "+")


def _merge_periods(rows: Sequence[MonitorRow]) -> MonitorRow:
    """Combine the rows of one date and method, of which there are several if the lists were refreshed."""
    merged = rows[-1] | {"turnover": rows[0]["turnover"]}
    if active_rows := [row for row in rows if row["active_users"]]:
        merged["active_users"] = sum(row["active_users"] for row in active_rows)
        for name in ("hit_rate", "ndcg"):
            merged[name] = sum(row[name] * row["active_users"] for row in active_rows) / merged["active_users"]
    hit_values = [row["hit_value"] / row["users"] for row in rows if row["hit_value"] is not None]
    return merged | {"hit_value_per_user": sum(hit_values) if hit_values else None}


def build_trend(rows: Sequence[MonitorRow]) -> Trend:
    """Group the table's `rows`, which are oldest first."""
    periods: dict[date | None, dict[str, list[MonitorRow]]] = {}
    for row in rows:
        periods.setdefault(row["run_date"], {}).setdefault(row["method"], []).append(row)
    return {
        run_date: {method: _merge_periods(method_rows) for method, method_rows in methods.items()}
        for run_date, methods in periods.items()
    }


def get_lifts(methods: Mapping[str, MonitorRow]) -> dict[str, Lift]:
    """Return the lifts of one date of a trend, by outcome."""
    row = methods.get("lfm", {})
    return {
        outcome: Lift(*(row[name] for name in names))
        for outcome, names in LIFT_COLUMNS.items()
        if row.get(names[0]) is not None
    }


def describe_lifts(lifts: Mapping[str, Lift]) -> list[str]:
    """Return a sentence for each outcome, or the caveat if there is no control group."""
    sentences = []
    for outcome, (difference, low, high) in lifts.items():
        estimate = f"{_LIFT_LABELS[outcome]}: {_format_change(difference)} against the control group"
        if low is None or high is None:
            sentences.append(f"{estimate}, but there are too few users to tell.")
            continue
        conclusion = "a gain" if low > 0 else "a loss" if high < 0 else "too few users to tell it from no change"
        sentences.append(f"{estimate} (95% interval {_format_change(low)} to {_format_change(high)}): {conclusion}.")
    return sentences or [NOT_CAUSAL]


def describe_latest_hits(trend: Trend) -> str | None:
    """Return a sentence on the newest date that has a hit rate, if any has."""
    for run_date, methods in reversed(trend.items()):
        if (row := methods.get("lfm")) and row["active_users"]:
            return (
                f"After the lists of {run_date}, {row['hit_rate']:.1%} of {row['active_users']:,} active users chose "
                f"an item on their list. Trending items matched {methods['trending']['hit_rate']:.1%}."
            )
    return None


def build_charts(trend: Trend) -> list[Chart]:
    """Return the charts that have any point, for the newest dates of `trend`."""
    dated = [(run_date, methods) for run_date, methods in trend.items() if run_date][-_MAX_DATE_COUNT:]
    labels = METHOD_LABELS | {"lfm": "Your lists", "coverage": "Coverage", "turnover": "Turnover"}
    if any("lfm" in methods and not methods["lfm"]["with_repeats"] for _, methods in dated):
        labels["buy_again"] += ", with repeats"

    def get_points(method: str, name: str) -> list[Point]:
        values = ((run_date, methods.get(method, {}).get(name)) for run_date, methods in dated)
        return [Point(run_date, value) for run_date, value in values if value is not None]

    def compare_methods(name: str) -> dict[str, list[Point]]:
        return {method: get_points(method, name) for method in ("lfm", "control", "trending", "buy_again")}

    charts: list[tuple[str, str, Callable[[float], str], dict[str, list[Point]]]] = [
        ("Hit rate", "Active users who chose an item on their list.", "{:.1%}".format, compare_methods("hit_rate")),
        ("NDCG", "How near the top those items were, from 0 to 1.", "{:.3f}".format, compare_methods("ndcg")),
        ("Value of listed items", "Per user with a list.", _format_amount, compare_methods("hit_value_per_user")),
        (
            "Variety",
            "Share of the catalog listed; of the rows changed.",
            "{:.1%}".format,
            {name: get_points("lfm", name) for name in ("coverage", "turnover")},
        ),
    ]
    for outcome, label in _LIFT_LABELS.items():
        lifts = ((run_date, get_lifts(methods).get(outcome)) for run_date, methods in dated)
        series = {"lfm": [Point(run_date, *lift) for run_date, lift in lifts if lift and lift.low is not None]}
        charts.append(
            (f"Lift in {label.lower()}", "Against the control group, with 95% intervals.", _format_change, series)
        )
    return [
        Chart(title, description, format_value, {name: points for name, points in series.items() if points}, labels)
        for title, description, format_value, series in charts
        if any(series.values())
    ]

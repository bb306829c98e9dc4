"""Evaluation and monitoring results as terminal output."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date

from lfm_spark.evaluation.lift import Lift
from lfm_spark.evaluation.results import METHOD_LABELS, EvaluationResult
from lfm_spark.monitoring.monitor_table import MonitorRow
from lfm_spark.reporting.trend import describe_lifts

_REDIRECTED_WIDTH = 400  # columns, so that the table does not wrap in a file or a pipe
# The heading and the format of each printed column of the table `monitor`.
_MONITOR_COLUMNS = {
    "active_users": ("Active users", ","),
    "hit_rate": ("Hit rate", ".4f"),
    "ndcg": ("NDCG", ".4f"),
    "hit_value": ("Hit value", ",.2f"),
    "coverage": ("Coverage", ".4f"),
    "turnover": ("Turnover", ".4f"),
}


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(headings[0], box=None, pad_edge=False)
    for heading in headings[1:]:
        table.add_column(Text(heading), justify="right")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else _REDIRECTED_WIDTH).print(table)


def print_result(result: EvaluationResult, conclusion: str) -> None:
    """Print `conclusion`, the description of the split, and the table of metrics."""
    print(conclusion, result.split_description, "", sep="\n")
    names = [re.sub(r"^\w+\.", "", name) for name in result.metrics]  # without a swept setting's section
    _print_table([result.table_heading, *names], ([row.label, *row.cells] for row in result.get_rows()))


def print_monitor_summary(
    rows: Sequence[MonitorRow], pooled_dates: Sequence[date | None], lifts: Mapping[str, Lift]
) -> None:
    """Print `rows` of the table `monitor`, and the `lifts` over all of `pooled_dates`."""
    columns = {name: column for name, column in _MONITOR_COLUMNS.items() if any(row[name] is not None for row in rows)}

    def format_row(row: MonitorRow) -> list[str]:
        cells = ["" if row[name] is None else format(row[name], spec) for name, (_, spec) in columns.items()]
        return [f"{row['run_date'] or ''} {METHOD_LABELS[row['method']]}".strip(), *cells]

    _print_table(["Lists", *(heading for heading, _ in columns.values())], map(format_row, rows))
    print()
    if lifts and pooled_dates[0]:
        print(f"Lift over the lists of {pooled_dates[0]} to {pooled_dates[-1]}:")
    print(*describe_lifts(lifts), sep="\n")

"""Monitoring: as a step of the commands that publish lists, and as `lfm monitor`."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date

from lfm_spark.config.schema import OutputSettings
from lfm_spark.data.timestamps import DAY
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import InputTable
from lfm_spark.errors import InputError
from lfm_spark.evaluation.holdout import has_only_seen_targets
from lfm_spark.evaluation.published_lists import ListStore, PublishedLists
from lfm_spark.monitoring.experiment import PooledExperiment
from lfm_spark.monitoring.list_changes import ListChanges, compare_lists, read_turnover
from lfm_spark.monitoring.list_scores import ScoredInput
from lfm_spark.monitoring.monitor import (
    MonitorResult,
    describe_unscored_lists,
    get_last_timestamp,
    get_outcome_start,
    score_published_lists,
)
from lfm_spark.monitoring.monitor_table import MONITOR_TABLE, MonitorRow, publish_monitor_rows
from lfm_spark.monitoring.row_values import load_row_values
from lfm_spark.pipelines.context import CommandContext
from lfm_spark.pipelines.publishing import create_delta_writer
from lfm_spark.pipelines.report import summarize_error
from lfm_spark.ranking.recommend import Recommendations
from lfm_spark.reporting.terminal import print_monitor_summary
from lfm_spark.storage.delta import is_managed_delta_table
from lfm_spark.storage.markers import TableMetadata
from lfm_spark.storage.output import OutputTransaction

log = logging.getLogger("lfm")

_LIST_TABLE = "recommendations"
_MAX_INPUT_LAG = DAY // 2  # the newest rows may have been erased since the lists were published


@contextmanager
def _log_failure(consequence: str) -> Iterator[None]:
    """Log any error of the block and continue, since monitoring must never fail a run that has lists to publish."""
    try:
        yield
    except Exception as error:
        log.warning(f"{consequence}: {summarize_error(error)}")


def _get_period_end(context: CommandContext, history: History, next_date: date | None) -> int:
    """Return the end of `next_date`, the run date of the lists that follow, or else the time of the newest row."""
    return get_last_timestamp(next_date, context.settings.input.timezone) if next_date else history.max_timestamp or 0


def _monitor_lists(
    context: CommandContext, store: ListStore, lists: PublishedLists, scored: ScoredInput, end: int
) -> MonitorResult:
    turnover = read_turnover(lists.table_metadata)
    if turnover is None and lists.run_date and (previous_date := store.find_previous_date(lists.run_date)):
        with store.load_lists(previous_date, scored.history) as previous:
            turnover = read_turnover(compare_lists(lists.rows, previous).to_metadata())
    label = f"the lists of {lists.run_date}" if lists.run_date else "the lists"
    if lists.cutoff is None or not scored.history.has_timestamps:
        log.info(f"{label} have no hit rate, because the input's times or the time of their newest row are unknown")
        return describe_unscored_lists(lists, turnover)
    result = score_published_lists(lists, scored, end, context.settings.input.timezone, turnover)
    if not result.rows:
        log.warning(f"{label} are not scored, because the input lacks the rows that they were generated from")
    return result


@dataclass
class MonitorUpdate:
    """What a command has learned about the lists that it supersedes."""

    changes: ListChanges | None = None
    rows: list[MonitorRow] | None = None

    def get_list_metadata(self) -> TableMetadata:
        return self.changes.to_metadata() if self.changes else {}

    def publish_rows(self, context: CommandContext, list_output: OutputTransaction) -> None:
        """Add the rows to the table, in a commit of their own after that of `list_output`. An error is only logged."""
        if self.rows:
            output = OutputTransaction(list_output.root, [MONITOR_TABLE], wait_seconds=list_output.wait_seconds)
            with _log_failure("the table monitor was not updated"), context.time_stage("monitor"), output:
                publish_monitor_rows(context.engine, output, self.rows)


def monitor_superseded_lists(
    context: CommandContext,
    output: OutputTransaction,
    input_table: InputTable,
    history: History,
    recommendations: Recommendations,
) -> MonitorUpdate:
    """Compare `recommendations` with the lists that they supersede, and in a dated output score those.

    Call this before the commit, which may delete them. An error is only logged.
    """
    update = MonitorUpdate()
    settings = context.settings
    is_refresh = context.command == "recommend"
    if output.table_names[0] != _LIST_TABLE or not (output.run_date or (settings.output.report and not is_refresh)):
        return update
    store = ListStore(output.root / _LIST_TABLE, output.delta_writer)
    with _log_failure("the previous lists were not monitored"), context.time_stage("monitor"), ExitStack() as stack:
        dates = store.list_dates()
        list_date = output.run_date
        if list_date and not (is_refresh and list_date in dates):
            list_date = store.find_previous_date(list_date)
        if list_date not in dates:
            return update
        lists = stack.enter_context(store.load_lists(list_date, history))
        update.changes = compare_lists(recommendations.lists, lists)

        is_new_date = list_date != output.run_date
        end = _get_period_end(context, history, output.run_date if is_new_date else None)
        if list_date and (is_new_date or (lists.cutoff is not None and lists.cutoff < end)):
            values = None
            if settings.columns.value and lists.cutoff is not None and history.has_timestamps:
                start = get_outcome_start(list_date, lists.cutoff, settings.input.timezone)
                with _log_failure("the monitor has no values"):
                    values = stack.enter_context(
                        load_row_values(input_table, history, settings, context.run_date, start)
                    )
            scored = ScoredInput(history, values, has_only_seen_targets(history, settings))
            update.rows = _monitor_lists(context, store, lists, scored, end).rows
    return update


def _open_list_store(context: CommandContext, output: OutputTransaction) -> ListStore:
    table = output.root / _LIST_TABLE
    is_delta = is_managed_delta_table(table)
    return ListStore(table, create_delta_writer(context.engine, OutputSettings(), output.root) if is_delta else None)


def _plan_periods(context: CommandContext, store: ListStore) -> list[tuple[date | None, date | None]]:
    """Return each date of the lists with the next one, for the periods that end by --run-date."""
    last_date = context.run_date or date.max
    periods = [
        (list_date, next_date)
        for list_date, next_date in itertools.pairwise([*store.list_dates(), None])
        if (next_date or list_date or date.min) <= last_date
    ]
    if not periods:
        raise InputError(f"{store.table} has no lists to score. Give the --output of `lfm run`, and check --run-date.")
    return periods


def _reject_stale_input(context: CommandContext, history: History, lists: PublishedLists) -> None:
    """Reject an input that ends well before the rows that `lists` knew: it would erase the figures of earlier dates."""
    if lists.cutoff is None or history.max_timestamp is None:
        return
    is_cut_earlier = context.run_date and _get_period_end(context, history, context.run_date) < lists.cutoff
    if not is_cut_earlier and history.max_timestamp < lists.cutoff - _MAX_INPUT_LAG:
        raise InputError("The input ends before the rows that the lists were generated from. Give the current log.")


def run_monitor(context: CommandContext) -> None:
    """`lfm monitor`: score the lists of every stored date, publish the figures, and print them."""
    settings = context.settings
    stack = context.exit_stack
    input_table = context.read_input()
    root = context.engine.resolve_path(str(context.output))
    output = stack.enter_context(OutputTransaction(root, [MONITOR_TABLE], None, settings.output.wait_minutes * 60))
    store = _open_list_store(context, output)
    periods = _plan_periods(context, store)
    history = context.load_history(input_table, keep_timestamps=True)
    values = None
    if settings.columns.value and history.has_timestamps:
        values = stack.enter_context(load_row_values(input_table, history, settings, context.run_date))
    scored = ScoredInput(history, values, has_only_seen_targets(history, settings))

    rows: list[MonitorRow] = []
    experiment = stack.enter_context(PooledExperiment())
    for list_date, next_date in periods:
        with context.time_stage("monitor"), store.load_lists(list_date, history) as lists:
            _reject_stale_input(context, history, lists)
            end = _get_period_end(context, history, next_date)
            if not next_date and lists.cutoff is not None and history.has_timestamps and end <= lists.cutoff:
                log.info("the input has no rows after the newest lists")
                continue
            result = _monitor_lists(context, store, lists, scored, end)
            if not (result.rows or next_date):
                raise InputError("The input begins after the newest lists. Give the whole log, as for `lfm run`.")
            rows += result.rows
            if result.outcomes:
                experiment.add_date(list_date, result.outcomes)
    if rows:
        publish_monitor_rows(context.engine, output, rows)
        log.info(f"run {output.run_id} published {output.get_published_path(MONITOR_TABLE)}")
        print_monitor_summary(rows, experiment.dates, experiment.estimate_lifts(values is not None))

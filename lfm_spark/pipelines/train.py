"""The commands that learn from interactions: `run`, `train` and `negatives`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lfm_spark.datasets.history import Dataset, History
from lfm_spark.errors import DivergedError, GateError
from lfm_spark.monitoring.feed_checks import check_newest_rows
from lfm_spark.monitoring.gate import Gate
from lfm_spark.monitoring.input_checks import check_input_age, check_input_size
from lfm_spark.monitoring.list_changes import ListChanges
from lfm_spark.monitoring.list_checks import check_lists, check_user_scope
from lfm_spark.monitoring.model_checks import check_validation
from lfm_spark.monitoring.monitor_table import read_monitor_rows
from lfm_spark.pipelines.context import CommandContext
from lfm_spark.pipelines.fit import ModelFit
from lfm_spark.pipelines.monitor import monitor_superseded_lists
from lfm_spark.pipelines.previous_run import load_gate, load_previous_model
from lfm_spark.pipelines.publishing import check_list_schema
from lfm_spark.pipelines.report import write_report
from lfm_spark.pipelines.staging import stage_lists, stage_model, stage_table
from lfm_spark.pipelines.warmup import warm_up_training
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.recommend import Recommendations, recommend_items
from lfm_spark.reporting.html import describe_run
from lfm_spark.reporting.overview import Overview, build_overview
from lfm_spark.rules.application import check_rules, load_item_attributes
from lfm_spark.rules.inheritance import resolve_table_paths
from lfm_spark.rules.list_rules import ListRules
from lfm_spark.storage.output import OutputTransaction
from lfm_spark.storage.sources.options import get_input_read_options
from lfm_spark.training.samples import (
    apply_sample_exponent,
    convert_samples_to_tables,
    draw_samples,
    load_samples_with_history,
)

log = logging.getLogger("lfm")


@dataclass(frozen=True)
class PublishedRun:
    """The result of `run_pipeline`, which is valid until its context's exit stack is closed."""

    output: OutputTransaction
    history: History
    recommendations: Recommendations
    changes: ListChanges | None

    def build_overview(self) -> Overview:
        run_date = self.output.run_date
        monitor_rows = read_monitor_rows(self.history.engine, self.output.root) if run_date else []
        return build_overview(self.recommendations.lists, self.changes, monitor_rows, run_date)


def run_pipeline(context: CommandContext) -> PublishedRun:
    """`lfm run`: train a model, and publish it with its lists."""
    settings = context.settings
    warm_up_training(context.engine, settings)

    # Open every table and the output, so that a wrong path fails before any work.
    input_table = context.read_input()
    rules = context.open_rules()
    item_table = context.open_optional_table(settings.items.path)
    output = context.open_output("recommendations", "model", trains=True)
    gate = load_gate(context, output)
    check_user_scope(rules, output, "recommendations")

    # Load and check the input.
    history = context.load_history(input_table)
    check_list_schema(context.engine, settings.output, output, history.ids, settings.recommend.per)
    _check_input(context, gate, rules, history)

    # Split, train, fit the blend and validate. Check the model, and then finish training on every row.
    with _open_fit(context, output, rules, history) as fit, fit.run_trial() as trial:
        check_validation(gate, trial.validation)
        model = context.exit_stack.enter_context(fit.finish_training(trial))
    model = _add_run_metadata(context, output, gate, model)

    # Recommend, and check the lists.
    with context.time_stage("top-N"):
        recommendations = context.exit_stack.enter_context(recommend_items(model, history, rules, trained_on=True))
        list_metadata = check_lists(gate, recommendations, rules, output.read_table_metadata("recommendations"))

    # Score the previous lists, which the commit may delete. Write and commit.
    monitor = monitor_superseded_lists(context, output, input_table, history, recommendations)
    stage_lists(context, output, recommendations, history, list_metadata | monitor.get_list_metadata())
    stage_model(context, output, recommendations.model)
    context.publish(output)
    output.clear_checkpoints()
    monitor.publish_rows(context, output)
    run = PublishedRun(output, history, recommendations, monitor.changes)
    write_report(
        context,
        output,
        "run",
        lambda: describe_run(model, recommendations.lists, settings, item_table, overview=run.build_overview()),
    )
    return run


def run_train(context: CommandContext) -> None:
    """`lfm train`: train a model on the input or on a table of samples, and publish it."""
    warm_up_training(context.engine, context.settings)
    paths = [context.samples] if context.samples else context.input
    table = context.engine.read_table(paths, context.settings.input.where, get_input_read_options(context.settings))
    rules = context.open_rules()
    output = context.open_output("model", trains=True)
    gate = load_gate(context, output)

    samples = None
    if context.samples:
        context = replace(context, settings=apply_sample_exponent(context.settings, table))
        with context.time_stage("load"):
            samples, history = load_samples_with_history(
                context.engine, table, context.settings, context.erasure_filter
            )
        context.exit_stack.enter_context(samples)
    else:
        history = context.load_history(table)
    _check_input(context, gate, rules, history, samples)

    with _open_fit(context, output, rules, history, samples) as fit, fit.run_trial() as trial:
        check_validation(gate, trial.validation)
        model = context.exit_stack.enter_context(fit.finish_training(trial))
    model = _add_run_metadata(context, output, gate, model)

    # The positives of a samples table are not everything that its users have seen.
    stage_model(context, output, replace(model, history=None) if samples else model)
    context.publish(output)
    output.clear_checkpoints()
    output.remove_document("report.html")
    if (output.root / "recommendations").exists():
        log.warning(f"{output.root / 'recommendations'} is from an earlier model until `lfm recommend` refreshes it")


def run_negatives(context: CommandContext) -> None:
    """`lfm negatives`: publish the positives with sampled negatives."""
    input_table = context.read_input()
    output = context.open_output("samples")
    positives = context.load_history(input_table).training_data
    with context.time_stage("draw"):
        samples, schema = draw_samples(positives, context.settings)
    with samples:
        tables = convert_samples_to_tables(samples, positives.ids, schema)
        row_count = stage_table(context, output, "samples", tables, schema)
    positive_count = positives.summary.pair_count
    log.info(f"{row_count - positive_count:,} negatives for {positive_count:,} positives")
    context.publish(output)


def _check_input(
    context: CommandContext, gate: Gate, rules: ListRules, history: History, samples: Dataset | None = None
) -> None:
    """Check the history and the rule tables against the previous run, before any training."""
    check_input_size(gate, history)
    check_input_age(gate, history, context.run_date, context.settings.input.timezone)
    check_newest_rows(gate, history, context.settings.input.timezone)
    rules = rules.attach_match_counts(gate.previous)
    check_rules(rules, history, (samples or history.training_data).summary.catalog)
    gate.next_state.references |= rules.match_counts.current


@contextmanager
def _open_fit(
    context: CommandContext,
    output: OutputTransaction,
    rules: ListRules,
    history: History,
    samples: Dataset | None = None,
) -> Iterator[ModelFit]:
    """Yield the run's fit. Its checkpoints are kept after a failure, unless resuming would fail the same way."""
    with context.time_stage("train"):
        previous, is_warm_start = load_previous_model(context, output, history)
        warm_start = previous if is_warm_start else None
        attributes = load_item_attributes(history.ids.item, rules)
        try:
            yield ModelFit(
                history,
                context.settings,
                samples,
                warm_start,
                previous,
                output.checkpoints,
                is_gated=True,
                attributes=attributes,
            )
        except (DivergedError, GateError):
            output.clear_checkpoints()
            raise


def _add_run_metadata(
    context: CommandContext, output: OutputTransaction, gate: Gate, model: TrainedModel
) -> TrainedModel:
    run_metadata = {
        "run_id": output.run_id,
        "run_date": str(context.run_date) if context.run_date else None,
        "settings": resolve_table_paths(model.metadata.settings, context.engine),
        "gate": gate.next_state,
    }
    return replace(model, metadata=model.metadata.model_copy(update=run_metadata))

"""The commands `evaluate`, `compare` and `tune`."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lfm_spark.config.loading import format_toml, get_explicit_settings, override_settings, parse_sweep
from lfm_spark.datasets.history import History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_extent, get_timestamp_quantile
from lfm_spark.engines.base import InputTable
from lfm_spark.engines.selection import require_spark
from lfm_spark.errors import InputError
from lfm_spark.evaluation.backtest import BacktestPlan, iterate_holdouts, plan_backtest, requires_timestamps
from lfm_spark.evaluation.external_tables import load_test_rows, select_test_pairs
from lfm_spark.evaluation.given_lists import ListTest, prepare_list_test
from lfm_spark.evaluation.holdout import Holdout
from lfm_spark.evaluation.list_metadata import read_list_metadata
from lfm_spark.evaluation.metrics import get_objective_value, get_primary_metric
from lfm_spark.evaluation.results import METHOD_LABELS, SPLIT_DESCRIPTIONS, EvaluationResult
from lfm_spark.evaluation.scoring import MIN_USERS, score_lists
from lfm_spark.evaluation.validation_split import ValidationSplit, plan_validation
from lfm_spark.features.split_choice import resolve_blend_split
from lfm_spark.models.validation_result import Metrics
from lfm_spark.pipelines.context import CommandContext, format_signed_json
from lfm_spark.pipelines.experiment import CHEAP_BASELINES, Experiment, Fold, get_skip_reason
from lfm_spark.pipelines.report import write_report
from lfm_spark.pipelines.tuning import TrialResult, TrialRunner
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.model_store import open_model
from lfm_spark.reporting.html import ReportContent, describe_run
from lfm_spark.reporting.overview import Overview
from lfm_spark.reporting.terminal import print_result
from lfm_spark.rules.application import load_item_attributes
from lfm_spark.storage.markers import SIGNATURE
from lfm_spark.storage.output import OutputTransaction
from lfm_spark.storage.sources.options import get_input_read_options
from lfm_spark.training.trainer import Trainer

log = logging.getLogger("lfm")

_METRICS_FILE_NAME = "metrics.json"
_TUNED_FILE_NAME = "tuned.toml"
_DISPLAYED_TRIAL_COUNT = 3  # the best trials; the first trial is displayed too


def _open_optional_output(context: CommandContext, *file_names: str) -> OutputTransaction | None:
    """Open --output if it is given, and fail early if one of `file_names` must not be overwritten."""
    if not context.output:
        return None
    output = context.open_output()
    for name in file_names:
        output.get_document_path(name)
    return output


def _write_document(output: OutputTransaction, file_name: str, text: str) -> None:
    path = output.get_document_path(file_name)
    output.write_document(path, text)
    log.info(f"wrote {path}")


def _emit_result(
    context: CommandContext, output: OutputTransaction | None, result: EvaluationResult, conclusion: str, **fields: Any
) -> None:
    """Print `result`, and write it to metrics.json with the additional `fields`."""
    print_result(result, conclusion)
    if output:
        settings = get_explicit_settings(context.settings)
        content = {"verdict": conclusion, "n": result.n, "settings": settings, "metrics": result.metrics}
        _write_document(output, _METRICS_FILE_NAME, format_signed_json(content | fields))


def _select_methods(
    context: CommandContext, candidates: Sequence[str], is_temporal: bool, is_user_selection: bool
) -> list[str]:
    """Return the `candidates` that apply. `is_user_selection` means that `compare.methods` names them."""
    methods = []
    for method in dict.fromkeys(candidates):
        if reason := get_skip_reason(method, context.settings, is_temporal):
            if is_user_selection:
                log.warning(f"{METHOD_LABELS[method]} is skipped: {reason}")
        elif method == "als" and context.engine.name != "spark" and not is_user_selection:
            log.warning(f"{METHOD_LABELS[method]} is skipped: it needs engine=spark")
        else:
            methods.append(method)
    if "als" in methods:
        require_spark(context.engine, "compare.methods=als")
    if not methods and not context.recommendations:
        raise InputError("None of compare.methods applies here. Name others, or remove the setting.")
    return methods


def _plan_test_table(context: CommandContext) -> BacktestPlan:
    return BacktestPlan("test", f"Tested on {context.test}.")


def _open_test_table(context: CommandContext) -> InputTable:
    """Open --test with the read options of --input."""
    return context.engine.read_table([str(context.test)], None, get_input_read_options(context.settings))


def _load_test_holdout(
    context: CommandContext, history: History, stored_model: TrainedModel | None
) -> tuple[Holdout, ListTest | None]:
    """Load --test, and any --recommendations, whose rules then apply to every method."""
    settings = context.settings
    with load_test_rows(context.engine, _open_test_table(context), history, settings) as test_rows:
        if (
            resolve_blend_split(settings, history) == "time"
            and test_rows.has_timestamps
            and get_timestamp_quantile(test_rows, 0.5) < get_timestamp_extent(history).last
        ):
            log.warning(
                "most test rows are older than the input's newest, while the blend is fitted to predict later rows. "
                "If they were drawn at random, set blend.split=none"
            )
        if not context.recommendations:
            test = context.exit_stack.enter_context(select_test_pairs(test_rows, history, settings, stored_model))
            return Holdout(history, test, settings), None
        table = context.open_table(context.recommendations)
        metadata = read_list_metadata(context.engine.resolve_path(context.recommendations))
        list_test = prepare_list_test(context.exit_stack, table, metadata, test_rows, history, settings, stored_model)
    return Holdout(history, list_test.test, list_test.settings), list_test


def _open_holdouts(context: CommandContext, history: History, plan: BacktestPlan) -> Iterator[Holdout]:
    """Yield each fold's holdout, releasing the previous one. The last is released when the command ends."""
    stack = context.exit_stack.enter_context(ExitStack())
    for holdout in iterate_holdouts(history, plan, context.settings):
        stack.close()
        yield stack.enter_context(holdout)


def _describe_fold(
    context: CommandContext, history: History, result: EvaluationResult, fold: Fold, overview: Overview | None
) -> ReportContent:
    if not fold.model:
        return ReportContent(history, result)
    item_table = context.open_optional_table(context.settings.items.path)
    content = describe_run(
        fold.model, fold.recommendations.lists, context.settings, item_table, fold.holdout.train, overview
    )
    return replace(content, history=history, result=result)


def run_experiment(
    context: CommandContext,
    candidates: Sequence[str],
    is_user_selection: bool = False,
    overview: Overview | None = None,
) -> None:
    """Evaluate the methods among `candidates` that apply, and print the result. The report begins with `overview`."""
    stored_model = context.open_model(with_history=True) if context.model else None
    table = context.read_input()
    output = _open_optional_output(context, _METRICS_FILE_NAME)
    require_timestamps = not context.test and requires_timestamps(context.settings)
    history = context.load_history(table, stored_model, require_timestamps=require_timestamps, keep_timestamps=True)

    plan = _plan_test_table(context) if context.test else plan_backtest(history, context.settings)
    if plan.blend_split and context.settings.blend.split is None and resolve_blend_split(context.settings, history):
        context.settings = override_settings(context.settings, {"blend.split": plan.blend_split})
        plan = replace(plan, description=f"{plan.description} To match, blend.split is {plan.blend_split}.")
    test_holdout, list_test = _load_test_holdout(context, history, stored_model) if context.test else (None, None)
    if list_test:
        context.settings = list_test.settings
    is_temporal = history.has_timestamps and not plan.ignores_time
    methods = _select_methods(context, candidates, is_temporal, is_user_selection)

    attributes = None if stored_model else load_item_attributes(history.ids.item, context.open_rules())
    experiment = Experiment(context.settings, context.time_stage, context.exit_stack)
    fold_stack = context.exit_stack.enter_context(ExitStack())
    for holdout in [test_holdout] if test_holdout else _open_holdouts(context, history, plan):
        fold_stack.close()
        fold = Fold(holdout, is_temporal, fold_stack, stored_model, attributes)
        experiment.evaluate_fold(fold, methods)
        if list_test:
            experiment.add_score(METHOD_LABELS["given"], holdout.evaluate_lists(list_test.lists))

    result = experiment.compute_result(plan.description)
    periods = [period.format_bounds() for period in plan.periods]
    fields = {
        "split": {"kind": plan.kind, "description": result.split_description, "periods": periods},
        "differences": result.differences,
        "cold": experiment.mean_test_counts,
        "folds": experiment.fold_metrics,
    }
    _emit_result(context, output, result, result.conclusion, **fields)
    if output:
        write_report(context, output, context.command, lambda: _describe_fold(context, history, result, fold, overview))


def _evaluate_lists_without_input(context: CommandContext) -> None:
    """Score --recommendations on --test. Their history is that of the model that was published with them, if any."""
    assert context.recommendations and context.test
    settings = context.settings
    stack = context.exit_stack
    list_table = context.open_table(context.recommendations)
    test_table = _open_test_table(context)
    output = _open_optional_output(context, _METRICS_FILE_NAME)
    metadata = read_list_metadata(context.engine.resolve_path(context.recommendations))
    model = None
    if metadata.model_directory:
        model = stack.enter_context(open_model(context.engine, metadata.model_directory, with_history=True))
    history = stack.enter_context(model.history) if model and model.history else None
    test_rows = stack.enter_context(load_test_rows(context.engine, test_table, history, settings))
    list_test = prepare_list_test(stack, list_table, metadata, test_rows, None, settings, model)
    with score_lists(list_test.lists, list_test.test, settings.recommend.n, None) as score:
        metrics = {METHOD_LABELS["given"]: score.metrics}
    result = EvaluationResult(_plan_test_table(context).description, settings.recommend.n, metrics)
    _emit_result(context, output, result, result.conclusion)


def run_evaluate(context: CommandContext) -> None:
    """Evaluate a new fit, a stored model or given lists against the baselines that need no training."""
    if not context.input:
        _evaluate_lists_without_input(context)
    elif context.recommendations and not context.model:
        run_experiment(context, CHEAP_BASELINES)
    else:
        run_experiment(context, ["lfm", *CHEAP_BASELINES])


def run_compare(context: CommandContext) -> None:
    """Evaluate every method in `compare.methods` that applies."""
    config = context.settings.compare
    run_experiment(context, config.methods, is_user_selection="methods" in config.model_fields_set)


def _open_trial_runner(context: CommandContext, history: History) -> tuple[TrialRunner, str]:
    """Return a runner on the validation split, which is random by default, and a description of the split."""
    config = context.settings.validation
    if config.split == "none":
        config = config.model_copy(update={"split": "random"})
    split_settings = context.settings.model_copy(update={"validation": config})
    if not (plan := plan_validation(history, [config], split_settings, start_timestamps=[None])):
        raise InputError(
            f"The split leaves fewer than {MIN_USERS} users to validate on. Raise validation.fraction, or give more "
            "data."
        )
    holdout = context.exit_stack.enter_context(ValidationSplit(history, plan, split_settings)).get_holdout(config.split)
    description = (
        f"Trials score the factors alone, with no blend, on {SPLIT_DESCRIPTIONS[config.split]} of "
        f"{holdout.test.summary.user_count:,} users. Check the winner with lfm evaluate."
    )
    trainer = context.exit_stack.enter_context(Trainer(holdout.train.training_data))
    return TrialRunner(trainer, holdout, context.settings), description


def _select_displayed_trials(trials: Sequence[TrialResult]) -> dict[str, Metrics]:
    """Return the metrics of the best trials and of the first trial by label, best first."""
    ranked_indices = sorted(range(len(trials)), key=lambda index: -get_objective_value(trials[index].metrics))
    return {
        f"trial {index + 1}" if index else "trial 1 (start)": trials[index].metrics
        for rank, index in enumerate(ranked_indices)
        if rank < _DISPLAYED_TRIAL_COUNT or index == 0
    }


def _describe_best_trial(result: EvaluationResult) -> str:
    label, metrics = max(result.metrics.items(), key=lambda trial: get_objective_value(trial[1]))
    return f"The best is {label}, at {result.get_metric_label(metrics)} {get_primary_metric(metrics)[1]:.4f}."


def run_tune(context: CommandContext) -> None:
    """Search for better settings, or evaluate the values of --sweep."""
    table = context.read_input()
    settings = context.settings
    file_names = [_METRICS_FILE_NAME] if context.sweep else [_METRICS_FILE_NAME, _TUNED_FILE_NAME]
    output = _open_optional_output(context, *file_names)
    runner, split_description = _open_trial_runner(context, context.load_history(table))
    if context.sweep:
        key, values = parse_sweep(context.sweep, settings)
        with context.time_stage("trials"):
            metrics = {f"{key}={value}": runner.run_trial({key: value}) for value in values}
        result = EvaluationResult(split_description, settings.recommend.n, metrics)
        _emit_result(context, output, result, _describe_best_trial(result))
        return

    with context.time_stage("trials"):
        best_overrides = runner.search_settings()
    result = EvaluationResult(split_description, settings.recommend.n, _select_displayed_trials(runner.results))
    trials = [{"settings": trial.overrides, "metrics": trial.metrics} for trial in runner.results]
    _emit_result(context, output, result, _describe_best_trial(result), trials=trials)
    text = f"# Tuned settings, {SIGNATURE}. Use them with `lfm run --config`.\n"
    text += format_toml(override_settings(settings, best_overrides))
    print(text, end="")
    if output:
        _write_document(output, _TUNED_FILE_NAME, text)

"""`lfm recommend`: new lists from a stored model and a newer history."""

from __future__ import annotations

import logging

from lfm_spark.config.loading import get_explicit_settings
from lfm_spark.monitoring.feed_checks import check_refresh_rows
from lfm_spark.monitoring.gate import create_gate
from lfm_spark.monitoring.input_checks import check_input_age
from lfm_spark.monitoring.list_checks import check_lists, check_user_scope
from lfm_spark.pipelines.context import CommandContext, ModelChangedError
from lfm_spark.pipelines.monitor import monitor_superseded_lists
from lfm_spark.pipelines.staging import stage_lists
from lfm_spark.pipelines.warmup import warm_up_ranking
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.recommend import recommend_items
from lfm_spark.ranking.refresh_state import write_refresh_state
from lfm_spark.rules.inheritance import resolve_table_paths
from lfm_spark.rules.refresh_rules import RefreshRules, find_output_root, read_refresh_rules
from lfm_spark.storage.markers import read_run_id
from lfm_spark.storage.output import REFRESH_STATE, OutputTransaction
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import find_latest_table, list_complete_dates

log = logging.getLogger("lfm")


def run_recommend(context: CommandContext) -> None:
    """Publish the lists, unless a newer model or other rules were published meanwhile."""
    settings = context.settings
    model = context.open_model(with_seen=True)
    root = context.engine.resolve_path(str(context.output))
    stored_rules = read_refresh_rules(root, model.metadata.run_id, context.run_date)
    if not stored_rules.settings.items() <= model.metadata.settings.items():
        raise ModelChangedError
    if stored_rules.settings:
        log.info(f"rules of earlier refreshes of this model: {stored_rules.settings}")
    warm_up_ranking(context.engine)

    input_table = context.read_input()
    rules = context.open_rules(model)
    name = "changed_recommendations" if rules.only_changed else "recommendations"
    # Without a run date, the newest date of a dated output is refreshed from every row of the input.
    dates = list_complete_dates(root / name) or ([] if rules.only_changed else list_complete_dates(root / "model"))
    state_names = [REFRESH_STATE] if _is_latest_refresh(context, model, root) else []
    output = context.open_output(name, *state_names, default_date=max(dates, default=None))
    gate = create_gate(settings.gate, model.metadata)
    check_user_scope(rules, output, name)

    history = context.load_history(input_table, model, keep_timestamps=bool(output.run_date))
    if context.run_date or "max_age_days" in settings.gate.model_fields_set:
        check_input_age(gate, history, context.run_date, settings.input.timezone)
    accepted_changes = check_refresh_rows(gate, history, settings.input.timezone)
    with context.time_stage("top-N"):
        recommendations = context.exit_stack.enter_context(recommend_items(model, history, rules))
        list_metadata = check_lists(gate, recommendations, rules, output.read_table_metadata(name))

    requested_settings = resolve_table_paths(get_explicit_settings(context.given_settings), context.engine)
    new_rules = stored_rules.merge_request(requested_settings, rules.match_counts.current | accepted_changes)
    if stored_rules.version or new_rules.settings or new_rules.match_counts:
        list_metadata |= new_rules.encode_metadata()
    monitor = monitor_superseded_lists(context, output, input_table, history, recommendations)
    stage_lists(context, output, recommendations, history, list_metadata | monitor.get_list_metadata())
    if state_names:
        with context.time_stage("write state"):
            is_advanced = recommendations.model.factors is not model.factors
            write_refresh_state(recommendations.model, is_advanced, history, list_metadata["scope"] == "all", output)
    context.publish(output, lambda: _check_model_unchanged(context, output, stored_rules))
    monitor.publish_rows(context, output)


def _is_latest_refresh(context: CommandContext, model: TrainedModel, root: StoragePath) -> bool:
    """Return whether the command refreshes the newest lists of the newest model in its own output directory."""
    if find_output_root(context.engine.resolve_path(str(context.model)))[0] != root.resolve_links():
        return False
    latest_model = find_latest_table(root / "model")
    list_dates = list_complete_dates(root / "recommendations")
    is_backfill = bool(context.run_date and list_dates and context.run_date < max(list_dates))
    return not is_backfill and bool(latest_model and read_run_id(latest_model) == model.metadata.run_id)


def _check_model_unchanged(context: CommandContext, output: OutputTransaction, rules: RefreshRules) -> None:
    """Raise ModelChangedError if the lists would replace those of a newer model, or undo newer rules."""
    model_path = context.engine.resolve_path(str(context.model))
    latest_model = find_latest_table(model_path, context.run_date)
    is_own_model = output.root.resolve_links().contains_path(model_path.resolve_links())
    if is_own_model and latest_model and read_run_id(latest_model) not in (None, rules.training_run_id):
        raise ModelChangedError
    if read_refresh_rules(output.root, rules.training_run_id, context.run_date).settings != rules.settings:
        raise ModelChangedError

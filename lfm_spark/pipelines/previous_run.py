"""What a training command takes from the models in its output directory: the gate's references, and a warm start."""

from __future__ import annotations

import logging
from datetime import date, timedelta
from typing import NamedTuple

from lfm_spark.config.schema import Settings
from lfm_spark.datasets.history import History
from lfm_spark.errors import InputError
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.monitoring.gate import Gate, create_gate
from lfm_spark.pipelines.context import CommandContext
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.model_store import open_model, read_metadata
from lfm_spark.rules.refresh_rules import apply_refresh_rules
from lfm_spark.storage.output import OutputTransaction, read_published

log = logging.getLogger("lfm")


class PreviousModel(NamedTuple):
    model: TrainedModel | None  # loaded only if a warm start or validation needs it
    is_warm_start: bool


def _read_latest_metadata(output: OutputTransaction, up_to: date | None) -> ModelMetadata | None:
    return read_published(output.root / "model", up_to, lambda path: read_metadata(path) if path else None)


def load_gate(context: CommandContext, output: OutputTransaction) -> Gate:
    """Return a gate that compares with the latest model up to the run date, so that a backfill ignores later ones."""
    try:
        previous = _read_latest_metadata(output, context.run_date)
    except InputError as error:
        gate = Gate(context.settings.gate)
        if gate.limits.max_drop < 1:
            gate.reject_run(f"This run cannot be compared with the last: {error} To replace it, set gate.max_drop=1.")
        return gate
    previous = previous and apply_refresh_rules(previous, output.root / "model", context.run_date)
    return create_gate(context.settings.gate, previous)


def _get_cold_start_reason(previous: ModelMetadata, history: History, settings: Settings) -> str | None:
    """Return why a fit cannot start from the model `previous`, or None."""
    hyperparameters = resolve_hyperparameters(settings, history.training_data.summary)._asdict()
    for name in ("explicit", "loss", "factors", "biased"):
        if hyperparameters[name] != previous.recipe[name]:
            return f"it has {name}={previous.recipe[name]}"
    if [column.type_name for column in history.ids] != [previous.user.type, previous.item.type]:
        return "its ids are of another type"
    if settings.validation.split != "none" and (previous.newest_timestamp is None or not history.has_timestamps):
        return "without timestamps, validation could not tell which rows it has already seen"
    return None


def load_previous_model(context: CommandContext, output: OutputTransaction, history: History) -> PreviousModel:
    """Load the latest model before the run date, so that a rerun starts as the first run did."""
    up_to = context.run_date - timedelta(1) if context.run_date else None
    wants_warm_start = context.settings.train.warm_start
    model = None
    cold_start_reason: str | None = "there is none"
    try:
        if metadata := _read_latest_metadata(output, up_to):
            cold_start_reason = _get_cold_start_reason(metadata, history, context.settings)
            if (wants_warm_start and not cold_start_reason) or (metadata.validation and metadata.validation.personal):
                model = context.exit_stack.enter_context(open_model(context.engine, output.root / "model", up_to))
    except InputError as error:
        cold_start_reason = str(error)
    if wants_warm_start and model and not cold_start_reason:
        log.info(f"starting warm from run {model.metadata.run_id}")
    elif wants_warm_start:
        log.info(f"no warm start from the previous model: {cold_start_reason}")
    return PreviousModel(model, wants_warm_start and not cold_start_reason)

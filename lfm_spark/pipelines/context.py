"""What every command has: its arguments, its resolved settings, an engine, and the time of each stage."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from typing import Any

from lfm_spark.config.invocation import Invocation
from lfm_spark.config.schema import Settings
from lfm_spark.data.erased_users import ErasureFilter
from lfm_spark.datasets.erasure_store import StoredErasures, create_erasure_filter, read_erasures
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.base import Engine, InputTable
from lfm_spark.errors import GateError, LFMError
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.monitoring.gate import CheckFailedError
from lfm_spark.pipelines.output_validation import check_output_directory, list_input_paths
from lfm_spark.pipelines.publishing import open_output, publish_output
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.model_store import open_metadata, open_model
from lfm_spark.ranking.present_users import drop_absent_users, read_present_users
from lfm_spark.ranking.stored_history import drop_future_history, get_seen_columns
from lfm_spark.rules.inheritance import check_fixed_settings, inherit_model_settings
from lfm_spark.rules.list_rules import ListRules, open_list_rules
from lfm_spark.rules.publication import Publication, find_newest_date, locate_publication
from lfm_spark.rules.refresh_rules import apply_refresh_rules, read_refresh_rules
from lfm_spark.storage.markers import SIGNATURE
from lfm_spark.storage.output import OutputTransaction, get_enclosing_output, read_erasure_id
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.retention import REFUSED_DIRECTORY
from lfm_spark.storage.sources.options import get_input_read_options, get_table_read_options

log = logging.getLogger("lfm")


class ModelChangedError(LFMError):
    """A newer model, other rules for it or an erasure were published after the command began. It restarts."""

    def __init__(self) -> None:
        super().__init__(
            "New models, rules or erasures kept being published during this run. It published nothing; run it again."
        )


def format_signed_json(content: dict[str, Any]) -> str:
    """Return `content` as JSON, with the signature that allows a later run to replace the file."""
    return json.dumps({"about": SIGNATURE, **content}, indent=2) + "\n"


@contextmanager
def _record_failed_check(output: OutputTransaction) -> Iterator[None]:
    """Write the figures of a run that the gate rejects to the output directory."""
    try:
        yield
    except CheckFailedError as error:
        path = output.root / REFUSED_DIRECTORY / f"{output.run_id}.json"
        output.write_document(path, format_signed_json({"reason": str(error), **error.figures}))
        raise GateError(f"Nothing was published. {error} The run's figures are in {path}.") from None


def _check_erasures_unchanged(erasures: dict[StoragePath, StoredErasures], output: OutputTransaction) -> None:
    """Raise ModelChangedError if users were erased after `erasures` were read, since the run may hold their rows."""
    if any(read_erasure_id(root) != stored.run_id for root, stored in erasures.items()):
        if output.trains:
            output.clear_checkpoints()
        raise ModelChangedError


@dataclass(kw_only=True)
class CommandContext(Invocation):
    """An invocation on an engine. `create_context` resolves its settings."""

    engine: Engine
    given_settings: Settings  # from --config and --set
    settings: Settings  # those on top of what --model passes on
    model_metadata: ModelMetadata | None = None  # of --model, with the rules of its refreshes
    stage_seconds: dict[str, float] = field(default_factory=dict)
    exit_stack: ExitStack = field(default_factory=ExitStack)  # closed when the command ends

    @cached_property
    def _erasures(self) -> dict[StoragePath, StoredErasures]:
        """The erasures of --output and of the directory that holds --model, as of the first access."""
        roots = {self.engine.resolve_path(self.output).resolve_links()} if self.output else set()
        if self.model:
            roots.add(get_enclosing_output(self.engine.resolve_path(self.model)))
        return {root: read_erasures(self.engine, root) for root in roots}

    @cached_property
    def erasure_filter(self) -> ErasureFilter | None:
        """The filter for every table of users that the command reads. None if no user was erased."""
        return create_erasure_filter(self.engine, self._erasures.values())

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the duration of a block to that of the stage `name`."""
        start_time = time.monotonic()
        yield
        self.stage_seconds[name] = self.stage_seconds.get(name, 0) + time.monotonic() - start_time

    def open_table(self, path: str) -> InputTable:
        """Open an auxiliary table, which has the history's id columns."""
        return self.engine.read_table([path], None, get_table_read_options(self.settings))

    def open_optional_table(self, path: str | None) -> InputTable | None:
        return self.open_table(path) if path else None

    def read_input(self) -> InputTable:
        """Open --input, with `input.where` applied."""
        with self.time_stage("load"):
            return self.engine.read_table(self.input, self.settings.input.where, get_input_read_options(self.settings))

    def load_history(
        self,
        table: InputTable,
        model: TrainedModel | None = None,
        require_timestamps: bool = False,
        keep_timestamps: bool = False,
    ) -> History:
        """Load the rows of `table` up to the run date, partitioned and windowed as those of `model` were."""
        with self.time_stage("load"):
            history = load_history(
                self.engine,
                table,
                self.settings,
                run_date=self.run_date,
                layout=(model.factors.ids, model.factors.users.partition_count) if model else None,
                require_timestamps=require_timestamps,
                keep_timestamps=keep_timestamps,
                window_start=model.metadata.window_start if model else None,
                profile=model.metadata.input_profile if model else None,
                table_name=f"The input {self.input[0]}" if len(self.input) == 1 else "The input",
                erasure_filter=self.erasure_filter,
            )
        return self.exit_stack.enter_context(history)

    def open_rules(self, model: TrainedModel | None = None) -> ListRules:
        """Open the rule tables. Their match counts are checked against those of `model`."""
        rules = open_list_rules(self.settings, self.open_table, publication=self._locate_publication())
        return replace(rules, erasure_filter=self.erasure_filter).attach_match_counts(model.metadata if model else None)

    def _locate_publication(self) -> Publication:
        """Return the lists that the command publishes, or else those that were published with its model."""
        if self.model_metadata and self.command != "recommend":
            model_path = self.engine.resolve_path(str(self.model))
            return locate_publication(model_path, self.model_metadata.run_date, self.run_date)
        root = self.engine.resolve_path(str(self.output))
        run_date = self.run_date or (find_newest_date(root) if self.model else None)
        return Publication(str(root / "recommendations"), run_date)

    def open_model(self, with_history: bool = False, with_seen: bool = False) -> TrainedModel:
        """Load --model. `with_history` loads its history, and `with_seen` only the seen pairs up to the run date."""
        metadata = self.model_metadata
        assert self.model is not None and metadata
        columns = get_seen_columns(self.settings, metadata, self.run_date) if with_seen else None
        path = self.engine.resolve_path(self.model)
        root = get_enclosing_output(path)
        erasure_id = self._erasures[root].run_id
        with self.time_stage("load model"):
            model = open_model(self.engine, path, self.run_date, with_history or bool(columns), history_columns=columns)
        self.exit_stack.enter_context(model)
        if model.history:
            self.exit_stack.enter_context(model.history)
        if model.metadata.run_id != metadata.run_id or read_erasure_id(root) != erasure_id:
            raise ModelChangedError
        check_fixed_settings(self.given_settings, self.command_line_keys, metadata)
        model = replace(model, metadata=metadata, blend=None if self.settings.blend.split == "none" else model.blend)
        if with_history and not self.input and (present_users := read_present_users(model, root)):
            model = drop_absent_users(model, self.exit_stack.enter_context(present_users))
        return drop_future_history(model, self.settings, self.run_date) if with_seen else model

    def open_output(self, *names: str, trains: bool = False, default_date: date | None = None) -> OutputTransaction:
        """Begin a transaction on the tables `names`, for the run date or else for `default_date`."""
        run_date = self.run_date or default_date
        check_output_directory(self.engine, self, self.settings, names, run_date)
        root = self.engine.resolve_path(str(self.output))
        check_erasures = partial(_check_erasures_unchanged, self._erasures)
        inputs = list_input_paths(self.engine, self, self.settings)
        output = open_output(self.engine, self.settings.output, root, names, run_date, trains, check_erasures, inputs)
        self.exit_stack.enter_context(output)
        self.exit_stack.enter_context(_record_failed_check(output))
        return output

    def publish(self, output: OutputTransaction, check_precondition: Callable[[], None] | None = None) -> None:
        """Commit the staged tables. `check_precondition` runs under the directory's lock, and may raise."""
        with self.time_stage("publish"):
            publish_output(self.engine, self.settings.output, output, check_precondition)
        paths = " and ".join(str(output.get_published_path(name)) for name in output.table_names)
        log.info(f"run {output.run_id} published {paths}")


def create_context(engine: Engine, invocation: Invocation, settings: Settings) -> CommandContext:
    """Resolve the given `settings` against the metadata of --model, if there is one. No command resolves them again."""
    context = CommandContext(**vars(invocation), engine=engine, given_settings=settings, settings=settings)
    if invocation.model is None:
        return context
    run_date = invocation.run_date
    model_path = engine.resolve_path(invocation.model)
    metadata = apply_refresh_rules(open_metadata(model_path, run_date), model_path, run_date)
    if invocation.command == "recommend" and invocation.output:  # its rules may be stored apart from the model
        metadata = read_refresh_rules(engine.resolve_path(invocation.output), metadata.run_id, run_date).apply_to(
            metadata
        )
    resolved_settings = inherit_model_settings(settings, metadata, invocation.command)
    return replace(context, settings=resolved_settings, model_metadata=metadata)

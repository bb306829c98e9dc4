"""Choosing the engine for one command."""

import logging
from dataclasses import replace

from lfm_spark.cli import platforms
from lfm_spark.config.invocation import Invocation
from lfm_spark.config.schema import Settings
from lfm_spark.engines import selection
from lfm_spark.engines.base import Engine
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.resources import GIB
from lfm_spark.errors import SparkRequiredError
from lfm_spark.pipelines.context import CommandContext, create_context
from lfm_spark.rules.inheritance import RULE_TABLE_KEYS
from lfm_spark.storage.sources.options import get_input_read_options
from lfm_spark.storage.sources.source import filter_source
from lfm_spark.training.planning import estimate_embedded_bytes

log = logging.getLogger("lfm")


def _list_table_paths(invocation: Invocation, settings: Settings) -> list[str]:
    """Return every table that the command may read."""
    arguments = (*invocation.input, invocation.samples, invocation.test, invocation.recommendations, invocation.items)
    return list(filter(None, [*arguments, invocation.users, *map(settings.get_value, RULE_TABLE_KEYS.values())]))


def _find_spark_requirement(invocation: Invocation, settings: Settings) -> str | None:
    """Return what the command asks for that the embedded engine cannot do."""
    if settings.input.where and (invocation.input or invocation.samples):
        from lfm_spark.data.conditions.syntax import parse_condition

        try:
            parse_condition(settings.input.where)
        except SparkRequiredError as error:
            return error.operation
    if settings.output.table:
        return "output.table"
    scores_given_lists = invocation.command == "evaluate" and invocation.recommendations
    if settings.negatives.method == "join" and not (invocation.model or invocation.samples or scores_given_lists):
        return "The join draw"
    directories = [path for path in (invocation.output, invocation.model) if path and ":" in path]
    return selection.describe_remote_path([*directories, *_list_table_paths(invocation, settings)])


def _find_spark_preference(invocation: Invocation, settings: Settings, engine: EmbeddedEngine) -> str | None:
    """Return why `engine=auto` chooses Spark for a command that the embedded engine could attempt."""
    includes_mllib = invocation.command == "compare" and "als" in settings.compare.methods
    if includes_mllib and (selection.has_java() or "methods" in settings.compare.model_fields_set):
        return "the MLlib baseline needs it"
    if paths := [invocation.samples] if invocation.samples else invocation.input:
        source = engine.preload_source(paths, get_input_read_options(settings))
        if settings.input.where:
            try:
                filter_source(source, settings.input.where)
            except SparkRequiredError as error:  # because of the column types
                return format_requirement(error.operation)
        required = estimate_embedded_bytes(source.row_count, settings)
        available = engine.get_resources().executor_memory
        if available and required > available:
            return f"the run may need {required / GIB:.3g} GiB in one process, and there are {available / GIB:.3g}"
    return None


def format_requirement(operation: str) -> str:
    """Return the reason for choosing Spark, given the `operation` of a SparkRequiredError."""
    return f"{operation[0].lower()}{operation[1:]} needs it"


def _is_remote(directory: str) -> bool:
    return bool(selection.describe_remote_path([f"{directory}/"]))


def create_local_context(invocation: Invocation, settings: Settings, engine: EmbeddedEngine) -> CommandContext | None:
    """Return the command's context on `engine`, or None if only Spark can find --model."""
    if model := invocation.model:
        has_own_file_system = settings.engine != "embedded" and platforms.detect_running_spark()
        if _is_remote(model) or (has_own_file_system and not engine.resolve_path(model).exists()):
            return None
        if invocation.output and _is_remote(invocation.output):
            return create_context(engine, replace(invocation, output=None), settings)  # serves only to choose Spark
    return create_context(engine, invocation, settings)


def find_spark_reason(invocation: Invocation, settings: Settings, engine: EmbeddedEngine) -> str | None:
    """Return why the command runs on Spark, or None if it runs on `engine`, which keeps the input that this opens."""
    requirement = _find_spark_requirement(invocation, settings)
    if settings.engine == "embedded":
        if requirement:
            raise SparkRequiredError(requirement)
        return None
    if settings.engine == "spark":
        return "engine=spark"
    if running_spark := platforms.detect_running_spark():
        return running_spark
    return format_requirement(requirement) if requirement else _find_spark_preference(invocation, settings, engine)


def start_spark(invocation: Invocation, settings: Settings, reason: str, verbose: bool) -> Engine:
    log.info(f"engine: spark, because {reason}")
    table_paths = _list_table_paths(invocation, settings)
    uses_catalog = bool(settings.output.table) or any(map(selection.is_catalog_table, table_paths))
    return selection.start_spark(f"lfm {invocation.command}", verbose, uses_catalog)

"""Checks on --output that need no data: it must not overlap a table that the command reads."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date

from lfm_spark.config.invocation import Invocation
from lfm_spark.config.schema import Settings
from lfm_spark.engines.base import Engine
from lfm_spark.engines.selection import is_catalog_table, require_spark
from lfm_spark.errors import InputError
from lfm_spark.rules.inheritance import RULE_TABLE_KEYS
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import RUN_DATE_PATTERN, format_partition_name, list_partition_dates
from lfm_spark.storage.targets import reject_overlapping_paths


def _is_changed_by_run(source: StoragePath, table: StoragePath, run_date: date | None) -> bool:
    """Return whether `source` reads the part of the output `table` that the run replaces, or a later date."""
    source = source.resolve_links()
    table = table.resolve_links()
    if not table.contains_path(source):
        return False
    if not run_date:
        return True
    dates = list_partition_dates(table)
    earlier_partitions = [table / format_partition_name(existing) for existing in dates if existing < run_date]
    if any(partition.contains_path(source) for partition in earlier_partitions):
        return False
    return any(existing >= run_date for existing in dates)


def _list_interaction_tables(invocation: Invocation) -> list[str]:
    return list(filter(None, (*invocation.input, invocation.samples, invocation.test)))


def _list_auxiliary_tables(invocation: Invocation, settings: Settings) -> list[str]:
    return list(filter(None, (invocation.items, *map(settings.get_value, RULE_TABLE_KEYS.values()))))


def list_input_paths(engine: Engine, invocation: Invocation, settings: Settings) -> list[StoragePath]:
    """Return the path of every table that the command reads, and that of --model if it names one date."""
    tables = _list_interaction_tables(invocation) + _list_auxiliary_tables(invocation, settings)
    paths = list(map(engine.resolve_path, tables))
    model = engine.resolve_path(invocation.model) if invocation.model else None
    return [*paths, model] if model and RUN_DATE_PATTERN.fullmatch(model.name) else paths


def check_output_directory(
    engine: Engine, invocation: Invocation, settings: Settings, table_names: Sequence[str], run_date: date | None
) -> None:
    """Raise InputError if the command cannot publish the tables `table_names` of `run_date` in its --output."""
    output = str(invocation.output)
    root = engine.resolve_path(output)
    if settings.output.keep_runs and not run_date and table_names and not invocation.model:
        raise InputError("output.keep_runs counts run dates. Give --run-date, or remove the setting.")
    if engine.name == "spark" and is_catalog_table(output):
        catalog = require_spark(engine, "A catalog").spark.catalog
        if catalog.databaseExists(output.rpartition(".")[0]):
            raise InputError(f"--output is the directory for the files. Give one, and add --set output.table={output}.")

    reject_overlapping_paths(list(map(engine.resolve_path, _list_interaction_tables(invocation))), root, table_names)
    for path in _list_auxiliary_tables(invocation, settings):
        for name in table_names:
            is_own_catalog_name = name == table_names[0] and path.lower() == (settings.output.table or "").lower()
            source = root / name if is_own_catalog_name else engine.resolve_path(path)
            if _is_changed_by_run(source, root / name, run_date):
                raise InputError(
                    f"The table {path} would be replaced by this run, or holds its later dates, so the result would "
                    "depend on earlier attempts. Name a copy or the directory of an earlier run date, or choose "
                    "another output directory."
                )

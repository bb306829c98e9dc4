"""Publishing according to the `output` settings: as Parquet or as Delta, and under a catalog name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import date
from typing import TYPE_CHECKING

import pyarrow as pa

from lfm_spark.engines.selection import require_spark
from lfm_spark.errors import InputError
from lfm_spark.pipelines.dated_schemas import (
    get_column_types,
    read_column_types,
    read_retained_types,
    require_same_types,
)
from lfm_spark.retrieval.lists import ListFormatter
from lfm_spark.storage.delta import DeltaWriter, create_deltalake_writer
from lfm_spark.storage.output import REFRESH_STATE, OutputTransaction

if TYPE_CHECKING:
    from lfm_spark.config.schema import OutputSettings
    from lfm_spark.data.id_columns import IdColumns
    from lfm_spark.engines.base import Engine
    from lfm_spark.storage.paths import StoragePath


def _get_main_table(names: Sequence[str]) -> str | None:
    """Return the name of the table that `output.format` and `output.table` apply to, if there is one."""
    return names[0] if names and names[0] != "model" else None


def create_delta_writer(engine: Engine, settings: OutputSettings, root: StoragePath) -> DeltaWriter:
    if engine.name == "spark":
        from lfm_spark.engines.spark.delta import DeltaConnectorWriter, has_delta_connector

        if has_delta_connector(spark := require_spark(engine, "Delta's connector").spark):
            return DeltaConnectorWriter(spark)
    if settings.table:
        raise InputError(
            "output.table can name a Delta table only through Spark's Delta connector. "
            "Add it to the session, or leave output.table out."
        )
    return create_deltalake_writer(root)


def open_output(
    engine: Engine,
    settings: OutputSettings,
    root: StoragePath,
    names: Sequence[str],
    run_date: date | None,
    trains: bool = False,
) -> OutputTransaction:
    """Check the `output` settings, and return a transaction on `root`. The caller must enter it."""
    main_table = _get_main_table(names)
    writer = create_delta_writer(engine, settings, root) if main_table and settings.format == "delta" else None
    if main_table and settings.table:
        spark = require_spark(engine, "output.table").spark
        from lfm_spark.engines.spark import catalog

        catalog.check_table_name(spark, settings.table, root / main_table, settings.format)
    return OutputTransaction(root, names, run_date, settings.wait_minutes * 60, trains=trains, delta_writer=writer)


def check_list_schema(
    engine: Engine, settings: OutputSettings, output: OutputTransaction, ids: IdColumns, per: str | None
) -> None:
    """Raise `InputError` if the lists' id types, layout or `recommend.per` column would differ from other dates'."""
    name = output.table_names[0]
    retained = read_retained_types(engine, output, name, settings.keep_runs)
    schema = ListFormatter(ids, per, pa.nulls(0) if per else None, nested=settings.layout == "nested").schema
    new_types = get_column_types(schema)
    # The type of the `per` column is not known yet. `publish_output` checks it.
    new_types |= {column: retained.get(column, "present") for column in new_types if new_types[column] == "null"}
    require_same_types(output.root / name, new_types, retained)


def _check_staged_schemas(engine: Engine, output: OutputTransaction, keep_runs: int | None) -> None:
    """Compare each staged schema with that of the retained dates.

    A Delta table is skipped because its commit checks the schema, and `model` because each date is read alone.
    """
    for name in output.table_names[1:] if output.delta_writer else output.table_names:
        if name not in ("model", REFRESH_STATE) and (retained := read_retained_types(engine, output, name, keep_runs)):
            require_same_types(output.root / name, read_column_types(engine, output.get_staging_path(name)), retained)


def publish_output(
    engine: Engine,
    settings: OutputSettings,
    output: OutputTransaction,
    check_before_commit: Callable[[], None] | None = None,
) -> None:
    """Publish the staged tables and update the catalog. `check_before_commit` runs under the lock, and may raise."""

    def check_staged_tables() -> None:
        if check_before_commit:
            check_before_commit()
        _check_staged_schemas(engine, output, settings.keep_runs)

    output.publish(settings.keep_runs, check_staged_tables)
    if settings.table and (main_table := _get_main_table(output.table_names)):
        from lfm_spark.engines.spark import catalog

        spark = require_spark(engine, "output.table").spark
        directory = output.root / main_table
        if output.delta_writer:
            catalog.register_delta_table(spark, settings.table, directory)
        else:
            catalog.register_parquet_table(spark, settings.table, directory, output.get_published_path(main_table))

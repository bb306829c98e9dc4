"""Writing a command's tables to the staging directory, where no reader sees them yet."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.datasets.history import History
from lfm_spark.engines.base import Accumulator, PartitionedCollection
from lfm_spark.engines.writing import write_table
from lfm_spark.monitoring.gate import Gate
from lfm_spark.monitoring.list_checks import check_finite_values
from lfm_spark.pipelines.context import CommandContext
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.model_store import save_model
from lfm_spark.ranking.recommend import Recommendations
from lfm_spark.storage.markers import TableMetadata
from lfm_spark.storage.output import OutputTransaction


def stage_table(
    context: CommandContext,
    output: OutputTransaction,
    name: str,
    tables: PartitionedCollection[pa.Table],
    schema: pa.Schema,
    score_column: str | None = None,
) -> int:
    """Write and release `tables`, and return their row count. Every value of `score_column` must be finite.

    The rows are counted while they are written, so that an uncached collection is computed once.
    """
    engine = context.engine
    accumulator: Accumulator[np.ndarray] = engine.create_accumulator()

    def count_rows(table: pa.Table, partition: int) -> pa.Table:
        finite_count = len(table)
        if score_column:
            finite_count = len(table[score_column].filter(pc.is_finite(table[score_column])))
        accumulator.add(partition, np.array([len(table), len(table) - finite_count]))
        return table

    with context.time_stage(f"write {name}"), tables, engine.parallelize(range(tables.partition_count)) as partitions:
        counted_tables = tables.zip_with(partitions, count_rows)
        write_table(engine, counted_tables, schema, output.get_staging_path(name), output.run_id)
    row_count, non_finite_count = np.sum(accumulator.get_values(), axis=0).tolist()
    if score_column:
        check_finite_values(Gate(context.settings.gate), score_column, non_finite_count)
    return row_count


def stage_lists(
    context: CommandContext,
    output: OutputTransaction,
    recommendations: Recommendations,
    history: History,
    metadata: TableMetadata,
) -> None:
    """Write the lists as the first table of `output`, with `metadata` and what a later evaluation needs to know."""
    name = output.table_names[0]
    settings = context.settings
    metadata = metadata | {"exclude_seen": int(settings.recommend.exclude_seen)}
    if history.max_timestamp is not None:
        metadata["newest_timestamp"] = history.max_timestamp
    with context.time_stage("write lists"):
        tables, schema = recommendations.to_table(nested=settings.output.layout == "nested")
        write_table(context.engine, tables, schema, output.get_staging_path(name), output.run_id)
        output.write_table_metadata(name, metadata)


def stage_model(context: CommandContext, output: OutputTransaction, model: TrainedModel) -> None:
    with context.time_stage("write model"):
        save_model(model, output.get_staging_path("model"))

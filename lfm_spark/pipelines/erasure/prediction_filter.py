"""Keeping erased users out of `predictions`, whose input is copied and not loaded as a history."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import get_column, get_top_level_names
from lfm_spark.data.erased_users import ERASED
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.engines.base import InputTable
from lfm_spark.pipelines.context import CommandContext
from lfm_spark.ranking.predictions import BatchFilter, create_timestamp_parser

log = logging.getLogger("lfm")


def add_erasure_filter(
    context: CommandContext, table: InputTable, user: IdColumn, batch_filter: BatchFilter
) -> BatchFilter:
    """Return a filter that drops the erased users' earlier rows before `batch_filter`, and log their count."""
    if not (erasure_filter := context.erasure_filter):
        return batch_filter
    assert context.model_metadata
    parser = create_timestamp_parser(table, context.settings, context.model_metadata.input_profile)
    if parser:  # without a run date, the column may hold a counter
        parser = replace(parser, requires_calendar=False)

    def mark_erased_rows(batch: pa.RecordBatch) -> np.ndarray:
        timestamps = replace(parser).parse_values(get_column(batch, parser.name)) if parser else None
        return erasure_filter(user.encode_ids(get_column(batch, user.name)), timestamps)

    def count_erased_rows(batches: Iterator[pa.RecordBatch]) -> int:
        return sum(int(mark_erased_rows(batch).sum()) for batch in batches)

    names = get_top_level_names(table.schema, [user.name, parser.name] if parser else [user.name])
    if not (erased_count := table.scan(names, count_erased_rows).sum()):
        return batch_filter
    log.info(f"The input: {erased_count:,} rows with {ERASED}")
    return lambda batch: batch_filter(batch.filter(~mark_erased_rows(batch)))

"""Splits and metrics with tables as input and output, for the Python API."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import get_column, get_top_level_names, require_field
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.values import check_numeric_column, parse_numbers
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.evaluation.backtest import iterate_holdouts, plan_backtest, requires_timestamps
from lfm_spark.evaluation.external_tables import load_test_rows
from lfm_spark.evaluation.given_lists import prepare_list_test
from lfm_spark.evaluation.list_metadata import ListMetadata
from lfm_spark.evaluation.metrics import ErrorSums
from lfm_spark.evaluation.scoring import count_cold_start, score_lists
from lfm_spark.models.validation_result import Metrics

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

PartitionedTable = tuple[PartitionedCollection[pa.Table], pa.Schema]


@dataclass(frozen=True)
class _SplitTableColumns:
    """The columns of a training or test table. An optional column is omitted if its name is None or empty."""

    ids: IdColumns
    rating: str | None
    timestamp: str | None
    weight: str | None = None

    @property
    def schema(self) -> pa.Schema:
        types = {self.rating: pa.float32(), self.timestamp: pa.timestamp("us", "UTC"), self.weight: pa.float32()}
        optional_fields = [(name, data_type) for name, data_type in types.items() if name]
        return pa.schema([self.ids.user.field, self.ids.item.field, *optional_fields])

    def to_table(self, pairs: Interactions) -> pa.Table:
        ids = [column.decode_keys(keys) for column, keys in zip(self.ids, pairs.get_id_columns(), strict=True)]
        weights = np.ones(len(pairs.item_indices), np.float32) if pairs.weights is None else pairs.weights
        arrays = {self.rating: pairs.values, self.timestamp: pairs.get_timestamp_array(), self.weight: weights}
        return pa.table([*ids, *(array for name, array in arrays.items() if name)], schema=self.schema)


def split_table(
    engine: Engine, table: InputTable, settings: Settings
) -> list[tuple[PartitionedTable, PartitionedTable]]:
    """Return cached (train, test) tables for each fold of the `evaluate` settings. The caller releases them.

    A table has one row for each pair, but a training table keeps repeated rows if it has timestamps or weights.
    """
    columns = settings.columns
    folds = []
    with load_history(engine, table, settings, require_timestamps=requires_timestamps(settings)) as history:
        plan = plan_backtest(history, settings)
        rating = columns.rating if settings.explicit else None
        timestamp = None if plan.ignores_time else columns.timestamp
        weight = columns.weight or ("weight" if columns.event else None)
        train_columns = _SplitTableColumns(history.ids, rating, timestamp, weight)
        test_columns = _SplitTableColumns(history.ids, rating, timestamp)
        keeps_repeats = bool(timestamp or weight) and not settings.explicit

        def to_training_table(events: Events) -> pa.Table:
            return train_columns.to_table(events.select_positives() if keeps_repeats else events.get_training_pairs())

        for holdout in iterate_holdouts(history, plan, settings):
            with holdout:
                train = holdout.train.events.map(to_training_table).cache("training set")
                test = holdout.test.pairs.map(test_columns.to_table).cache("test set")
            folds.append(((train, train_columns.schema), (test, test_columns.schema)))
    return folds


def compute_ranking_metrics(
    engine: Engine, lists: InputTable, test: InputTable, train: InputTable | None, settings: Settings
) -> Metrics:
    """Score any system's lists at `recommend.n`. With `train`, add coverage, popularity and the cold-start counts."""
    with ExitStack() as stack:
        history = None
        if train:
            history = load_history(engine, train, settings, keep_timestamps=True, table_name="The training table")
            stack.enter_context(history)
        test_rows = stack.enter_context(load_test_rows(engine, test, history, settings))
        list_test = prepare_list_test(stack, lists, ListMetadata(), test_rows, history, settings)
        score = stack.enter_context(score_lists(list_test.lists, list_test.test, settings.recommend.n, history))
        return score.metrics | (count_cold_start(history, list_test.test) if history else {})


def compute_rating_metrics(predictions: InputTable, rating_column: str, prediction_column: str) -> Metrics:
    """Compute RMSE and MAE over the rows with a finite rating and prediction. `unscored_rows` counts the others."""
    names = []
    for name in (rating_column, prediction_column):
        field = require_field(predictions.schema, name, "columns.rating")
        check_numeric_column(field, "ratings", "columns.rating")
        names.append(field.name)

    def sum_errors(batches: Iterator[pa.RecordBatch]) -> tuple[ErrorSums, int]:
        sums = ErrorSums(0, 0, 0)
        row_count = 0
        for batch in batches:
            actual, predicted = (parse_numbers(name, get_column(batch, name)).astype(np.float64) for name in names)
            is_finite = np.isfinite(actual) & np.isfinite(predicted)
            sums += ErrorSums.from_errors(predicted[is_finite] - actual[is_finite])
            row_count += batch.num_rows
        return sums, row_count

    partial_sums = predictions.scan(get_top_level_names(predictions.schema, names), sum_errors)
    sums, row_count = partial_sums.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]))
    if not sums.row_count:
        raise InputError(f"No row has both a {rating_column!r} and a {prediction_column!r}. Check the two columns.")
    return sums.to_metrics() | {"unscored_rows": row_count - sums.row_count}

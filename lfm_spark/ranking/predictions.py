"""Scores for given (user, item) rows, from the trained factors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa

from lfm_spark.config.schema import Settings
from lfm_spark.data.column_resolver import ColumnResolver
from lfm_spark.data.columns import find_field, get_column, get_top_level_names, get_value_type, is_text, require_field
from lfm_spark.data.date_order import DateOrderEvidence
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.ids import compute_offsets, group_rows_by_partition
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.profile import InputProfile
from lfm_spark.data.timestamps import TimestampParser, check_timestamp_column, get_window_bounds
from lfm_spark.engines.base import InputTable, PartitionedCollection, T, U
from lfm_spark.errors import InputError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.retrieval.scorer import Scorer, build_scorer
from lfm_spark.retrieval.user_encoder import UserEncoder

PREDICTION = pa.field("prediction", pa.float64())


BatchFilter = Callable[[pa.RecordBatch], pa.RecordBatch]
_PairScorer = Callable[[Interactions], np.ndarray]  # returns (pairs,) predictions


@dataclass(frozen=True)
class _Predictor:
    """The part of a model that every task needs."""

    user_encoder: UserEncoder
    scorer: Scorer
    rating_range: tuple[float, float] | None

    def predict_scores(self, trained: Embeddings, history: Events | None, pairs: Interactions) -> np.ndarray:
        """Return the (pairs,) predictions. All three arguments belong to one user partition."""
        catalog = self.user_encoder.items.ids
        if history:
            events = history.select_users(pairs.users)
        else:
            events = Events.create_empty(pairs.partition, pairs.users, catalog)
        embeddings = self.user_encoder.encode_users(events, trained, trained_on=True)
        scores = self.scorer.score_pairs(embeddings, pairs)
        if not self.rating_range:
            return scores
        if not self.scorer.hyperparameters.biased:  # the mean is in the factors, which unknown ids lack
            is_unknown = ~embeddings.has_embedding[pairs.user_indices] | (pairs.find_item_indices(catalog) < 0)
            scores[is_unknown] = sum(self.rating_range) / 2
        return np.clip(scores, *self.rating_range)


def _map_with_scorer(
    model: TrainedModel, partitions: PartitionedCollection[T], function: Callable[[T, _PairScorer], U]
) -> PartitionedCollection[U]:
    """Call `function` with each of `partitions` and a scorer for the pairs of that user partition."""
    factors = model.factors
    metadata = model.metadata
    repeats = not metadata.settings.get("recommend.exclude_seen", True)
    blend = model.blend.select_weights(repeats, metadata.settings.get("blend.rerank", True)) if model.blend else None
    scorer = build_scorer(factors.items, factors.hyperparameters, blend)
    user_encoder = UserEncoder(factors.items, factors.hyperparameters, metadata.window_start)
    predictor = factors.engine.broadcast(_Predictor(user_encoder, scorer, metadata.rating_range))
    users: PartitionedCollection[tuple[Embeddings, Events | None]] = factors.users.map(lambda trained: (trained, None))
    if model.blend and model.history:
        users = factors.users.zip_with(model.history.events, lambda trained, events: (trained, events))
    return partitions.zip_with(
        users, lambda partition, user_data: function(partition, partial(predictor.value.predict_scores, *user_data))
    )


def predict_pairs(
    model: TrainedModel, pairs: PartitionedCollection[Interactions]
) -> PartitionedCollection[Interactions]:
    """Return `pairs`, which are partitioned as the model's users, with their predictions as `values`."""
    return _map_with_scorer(
        model, pairs, lambda partition, score_pairs: replace(partition, values=score_pairs(partition))
    )


def _scan_date_order(table: InputTable, parser: TimestampParser) -> DateOrderEvidence:
    """Read the whole timestamp column once, since no single batch can decide the order of day and month."""

    def collect_evidence(batches: Iterator[pa.RecordBatch]) -> DateOrderEvidence:
        task_parser = replace(parser)
        for batch in batches:
            task_parser.parse_values(get_column(batch, parser.name))
        return task_parser.date_order

    return table.scan(get_top_level_names(table.schema, [parser.name]), collect_evidence).sum()


def create_timestamp_parser(
    table: InputTable, settings: Settings, profile: InputProfile | None
) -> TimestampParser | None:
    """Return the parser of the table's time column. Nothing trains on `table`, so it need not have one."""
    trained_column = ColumnResolver(table.schema, settings, "The input", profile).find_trained_time_column()
    name = trained_column.name if trained_column else settings.columns.timestamp
    zone = settings.input.timezone
    if not name or find_field(table.schema, name) is None:
        return None
    column = require_field(table.schema, name, "columns.timestamp")
    check_timestamp_column(column, zone)
    parser = TimestampParser(name, zone, requires_calendar=True, time_format=settings.input.time_format)
    if is_text(get_value_type(column.type)) and not parser.time_format:
        trained_day_first = profile.day_first if profile else None
        parser.day_first = _scan_date_order(table, parser).resolve_day_first(name, trained_day_first)
    return parser


def create_run_date_filter(
    table: InputTable, settings: Settings, run_date: date | None, profile: InputProfile | None = None
) -> BatchFilter:
    """Return a filter that drops the rows after `run_date`, if the table has timestamps."""
    if not run_date or not (parser := create_timestamp_parser(table, settings, profile)):
        return lambda batch: batch
    name = parser.name
    window_end = get_window_bounds(run_date, None, settings.input.timezone)[1]

    def filter_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        timestamps = replace(parser).parse_values(get_column(batch, name))
        if (timestamps == NULL_TIMESTAMP).any():
            raise InputError(
                f"Some rows have no {name!r} to compare with --run-date. Fill it, or set columns.timestamp=."
            )
        return batch.filter(timestamps < window_end)

    return filter_batch


def _predict_rows(batches: list[pa.RecordBatch], ids: IdColumns, score_pairs: _PairScorer) -> np.ndarray:
    """Return a float64 prediction for each row of `batches`. A null id counts as an unknown one."""

    def encode_column(column: IdColumn) -> pa.DictionaryArray:
        keys = pa.concat_arrays([column.encode_ids(get_column(batch, column.name)) for batch in batches])
        return keys.dictionary_encode("encode")

    users, items = map(encode_column, ids)
    user_indices = users.indices.to_numpy()
    order = np.argsort(user_indices, kind="stable")
    indptr = compute_offsets(np.bincount(user_indices))
    pairs = Interactions(0, users.dictionary, items.dictionary, indptr, items.indices.to_numpy()[order])
    predictions = np.empty(len(order))
    predictions[order] = score_pairs(pairs)
    return predictions


def predict_table(
    model: TrainedModel,
    table: InputTable,
    ids: IdColumns,
    batch_filter: BatchFilter = lambda batch: batch,
    output_field: pa.Field = PREDICTION,
) -> tuple[PartitionedCollection[pa.Table], pa.Schema]:
    """Return the rows that pass `batch_filter`, in any order, with `output_field` added. The caller releases them."""
    if find_field(table.schema, output_field.name) is not None:
        raise InputError(f"The input already has a column {output_field.name!r}. Rename or drop it.")
    ids = ids.match_types(model.factors.ids, "The input")
    partition_count = model.factors.users.partition_count
    schema = table.schema.append(output_field)
    null_placeholder = 0 if pa.types.is_integer(ids.user.key_type) else ""

    def partition_rows(batches: Iterator[pa.RecordBatch]) -> list[tuple[int, pa.RecordBatch]]:
        messages = []
        for batch in map(batch_filter, batches):
            user_keys = ids.user.encode_ids(get_column(batch, ids.user.name)).fill_null(null_placeholder)
            rows_by_partition = group_rows_by_partition(user_keys, partition_count)
            messages += [(index, batch.take(rows)) for index, rows in enumerate(rows_by_partition) if len(rows)]
        return messages

    def append_predictions(batches: list[pa.RecordBatch], score_pairs: _PairScorer) -> pa.Table:
        if not batches:
            return schema.empty_table()
        predictions = _predict_rows(batches, ids, score_pairs)
        return pa.Table.from_batches(batches).append_column(output_field, pa.array(predictions))

    messages = table.scan(table.schema.names, partition_rows)
    with messages.shuffle(iter, lambda _, batches: batches, partition_count) as partitions:
        return _map_with_scorer(model, partitions, append_predictions).cache("predictions"), schema

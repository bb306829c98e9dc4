"""Appending a column of model scores to the caller's table, which is otherwise unchanged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from lfm_spark.api.frames import ROW_INDEX_COLUMN, Frame, FrameAdapter
from lfm_spark.api.local_frames import ArrowFrame, LocalFrame
from lfm_spark.api.spark_frames import ClassicSparkFrame, wrap_spark_frame
from lfm_spark.data.columns import find_field, get_column, get_top_level_names
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.data.ids import find_indices
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.engines.selection import require_spark
from lfm_spark.engines.spark.engine import quote_identifier
from lfm_spark.engines.spark.types import to_arrow_type, to_spark_type
from lfm_spark.errors import InputError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.predictions import PREDICTION, predict_table

RUN_ID_METADATA_KEY = "lfm.model"  # in the metadata of a Spark prediction column: the run id of its model

_SCORE_FIELD = PREDICTION.with_name("lfm score")  # an id column may be named "prediction"
_JOIN_COLUMNS = ("lfm user", "lfm item", _SCORE_FIELD.name)
_NONDETERMINISTIC_INPUT_MESSAGE = (
    "The DataFrame returned different rows when it was read again. Cache it before calling transform."
)


def _is_arrow_compatible(data_type: T.DataType) -> bool:
    """Return whether a column of `data_type` is unchanged by a round trip through Arrow."""
    if isinstance(data_type, T.ArrayType):
        return _is_arrow_compatible(data_type.elementType)
    if isinstance(data_type, T.StructType):
        has_distinct_names = len(set(data_type.names)) == len(data_type) > 0
        return has_distinct_names and all(_is_arrow_compatible(field.dataType) for field in data_type)
    if isinstance(data_type, T.MapType | T.UserDefinedType | T.NullType):
        return False
    return to_spark_type(to_arrow_type(data_type), "") == data_type


def _get_spark_column(df: DataFrame, name: str) -> Column:
    """Return the column or struct field that `find_field` resolved to `name`."""
    return df[quote_identifier(name) if name in df.columns else ".".join(map(quote_identifier, name.split(".")))]


@dataclass(frozen=True)
class PredictionColumn:
    """The scores of `model` for the ids in `user_column` and `item_column`, as a column `name`."""

    model: TrainedModel
    user_column: str
    item_column: str
    name: str = PREDICTION.name
    type: pa.DataType = PREDICTION.type
    cold_start_strategy: Literal["score", "nan", "drop"] = "score"  # for a row whose user or item is unknown

    @property
    def _engine(self) -> Engine:
        return self.model.factors.engine

    @property
    def _spark_field(self) -> T.StructField:
        metadata = {RUN_ID_METADATA_KEY: self.model.metadata.run_id}
        return T.StructField(self.name, to_spark_type(self.type, self.name), metadata=metadata)

    def append_to_frame(self, table: FrameAdapter) -> Frame:
        if find_field(table.schema, self.name) is not None:
            raise InputError(f"The input already has a column {self.name!r}. Rename or drop it.")
        ids = IdColumns.from_schema(table.schema, self.user_column, self.item_column, reserved_names=())
        ids.match_types(self.model.factors.ids, "The input")
        if isinstance(table, LocalFrame):
            return self._append_in_row_order(table.materialize_rows(), ids)
        runs_on_own_session = isinstance(table, ClassicSparkFrame) and self._engine.name == "spark"
        if runs_on_own_session and all(_is_arrow_compatible(field.dataType) for field in table.frame.schema):
            df = self._append_through_arrow(table, ids)
        else:
            df = self._append_by_join(table, ids)
        return df.where(~F.isnan(df[quote_identifier(self.name)])) if self.cold_start_strategy == "drop" else df

    def _score_rows(self, table: InputTable, ids: IdColumns) -> PartitionedCollection[pa.Table]:
        """Return the rows, cached, with the scores as their last column."""
        scored = predict_table(self.model, table, ids, output_field=_SCORE_FIELD)[0]
        if self.cold_start_strategy == "score":
            return scored
        model_ids = self.model.factors.ids
        catalog = self._engine.broadcast(self.model.factors.items.ids)

        def mask_unknown_ids(rows: pa.Table, users: Embeddings) -> pa.Table:
            columns = ids.match_types(model_ids, "The input")
            user_keys, item_keys = (column.encode_ids(get_column(rows, column.name)) for column in columns)
            is_unknown = (find_indices(user_keys, users.ids) < 0) | (find_indices(item_keys, catalog.value) < 0)
            score_index = rows.num_columns - 1
            scores = np.where(is_unknown, np.nan, rows[score_index].to_numpy())
            return rows.set_column(score_index, _SCORE_FIELD, pa.array(scores))

        with scored:
            return scored.zip_with(self.model.factors.users, mask_unknown_ids).cache("predictions")

    def _append_in_row_order(self, table: LocalFrame, ids: IdColumns) -> Frame:
        id_table = table.fetch_columns(get_top_level_names(table.schema, [column.name for column in ids]))
        columns = {column.name: get_column(id_table, column.name) for column in ids}
        rows = ArrowFrame.from_table(pa.table(columns | {ROW_INDEX_COLUMN: np.arange(len(id_table))}))
        predictions = np.empty(len(id_table))
        ids = IdColumns.from_schema(rows.schema, ids.user.name, ids.item.name, reserved_names=())
        with self._score_rows(rows.read_table(self._engine), ids) as scored:
            for partition in scored.collect():
                predictions[partition[ROW_INDEX_COLUMN].to_numpy()] = partition[_SCORE_FIELD.name].to_numpy()
        row_mask = ~np.isnan(predictions) if self.cold_start_strategy == "drop" else None
        return table.append_column(self.name, pa.array(predictions).cast(self.type), row_mask)

    def _append_through_arrow(self, table: FrameAdapter, ids: IdColumns) -> DataFrame:
        """Pass every column through Python, which reads the DataFrame only once."""
        df = table.frame
        id_names = get_top_level_names(table.schema, [column.name for column in ids])
        # A DataFrame may have duplicate column names.
        unique_names = [name if name in id_names else f"lfm column {index}" for index, name in enumerate(df.columns)]
        rows = ClassicSparkFrame.from_dataframe(df.toDF(*unique_names)).read_table(self._engine)
        scored = self._score_rows(rows, ids)
        spark_engine = require_spark(table.get_engine("spark"), "A DataFrame")
        return spark_engine.to_dataframe(scored, T.StructType([*df.schema, self._spark_field]))

    def _append_by_join(self, table: FrameAdapter, ids: IdColumns) -> DataFrame:
        """Score the distinct pairs and join them back, so that the other columns never leave Spark."""
        df = table.frame
        user, item = (_get_spark_column(df, column.name) for column in ids)
        pairs = wrap_spark_frame(df.select(user.alias(ids.user.name), item.alias(ids.item.name)).distinct())
        scored = self._score_rows(pairs.read_table(self._engine), ids)
        schema = pa.schema([*(column.with_nullable(True) for column in pairs.schema), _SCORE_FIELD])
        scores = table.convert_result(self._engine, scored, schema, {}, scored).toDF(*_JOIN_COLUMNS)
        scored_user, scored_item, score = (scores[name] for name in _JOIN_COLUMNS)
        field = self._spark_field
        prediction = F.coalesce(score, F.raise_error(_NONDETERMINISTIC_INPUT_MESSAGE)).cast(field.dataType)
        joined = df.join(scores, user.eqNullSafe(scored_user) & item.eqNullSafe(scored_item), "left")
        return joined.select("*", prediction.alias(field.name, metadata=field.metadata)).drop(*_JOIN_COLUMNS)

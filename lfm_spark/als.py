"""`ALS` and `ALSModel` of `pyspark.ml.recommendation`, on this package's training. docs/als.md has the differences."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pyspark.ml import Estimator, Model, recommendation
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from lfm_spark.api.estimator import open_training_input
from lfm_spark.api.frames import Frame, FrameAdapter
from lfm_spark.api.inner_product_model import load_known_users, remove_biases, select_top_users
from lfm_spark.api.model_handle import ModelHandle, release_model
from lfm_spark.api.model_io import create_model_writer, open_model_handle
from lfm_spark.api.params import KeywordParams, to_plain_value
from lfm_spark.api.persistence import (
    ModelReader,
    PathArgument,
    SavedParams,
    apply_saved_params,
    read_params,
    require_class,
    resolve_path,
)
from lfm_spark.api.predictions import PredictionColumn
from lfm_spark.api.spark_frames import get_session_frame
from lfm_spark.api.wrapping import wrap_frame
from lfm_spark.config.loading import build_settings_from_keywords, override_settings
from lfm_spark.config.schema import Settings
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import collect_item_keys
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.pipelines.fit import fit_model
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.recommend import recommend_items
from lfm_spark.retrieval.lists import build_nested_table, create_nested_schema
from lfm_spark.rules.list_rules import ListRules
from lfm_spark.training.calibration import calibrate_hyperparameters

__all__ = ["ALS", "ALSModel"]

_GRID_REASON = "the grid is chosen from the data and the cluster"
_STORAGE_LEVEL_REASON = "everything is cached as MEMORY_AND_DISK"
_REASONS_BY_IGNORED_PARAM = {
    "numUserBlocks": _GRID_REASON,
    "numItemBlocks": _GRID_REASON,
    "blockSize": "scores are computed in blocks that fit the processor's cache",
    "checkpointInterval": "with a checkpoint directory, training checkpoints every two minutes",
    "intermediateStorageLevel": _STORAGE_LEVEL_REASON,
    "finalStorageLevel": _STORAGE_LEVEL_REASON,
}


def _validate_number(name: str, value: Any, minimum: float, *, integer: bool = False) -> Any:
    """Return `value`, as an int if `integer`. Raise `InputError` unless it is finite and at least `minimum`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and np.isfinite(float(value))
    if not is_number or value < minimum or (integer and value != int(value)):
        expected_type = "an integer" if integer else "a number"
        raise InputError(f"{name} cannot be {value!r}. Pass {expected_type} of at least {minimum}.")
    return int(value) if integer else value


def _scale_weights(events: Events, alpha: np.float32) -> Events:
    """Multiply each event's weight by `alpha`. Events without weights have the weight 1."""
    weights = np.full(len(events.item_indices), alpha) if events.weights is None else events.weights * alpha
    return replace(events, weights=weights)


class _ModelParams(KeywordParams):
    """The parameters that an `ALS` passes to its model.

    Parameters
    ----------
    userCol, itemCol : str
        The id column, which may be numeric, string or binary.
    predictionCol : str
        The column that `transform` adds.
    coldStartStrategy : {"nan", "drop"}
        What `transform` does with a row whose user or item the model does not know.
    blockSize : int
        Has no effect.
    """

    def __init__(
        self,
        *,
        userCol: str = "user",
        itemCol: str = "item",
        predictionCol: str = "prediction",
        coldStartStrategy: Literal["nan", "drop"] = "nan",
        blockSize: int = 4096,
    ) -> None:
        super().__init__()

    @classmethod
    def _get_converter(cls, name: str) -> Callable[[Any], Any]:
        """Return MLlib's type converter for `name`, extended to all numpy scalars and raising `InputError`."""

        def convert_value(value: Any) -> Any:
            try:
                return getattr(recommendation.ALS, name).typeConverter(to_plain_value(value))
            except TypeError:
                expected_type = type(cls._defaults[name]).__name__
                raise InputError(f"{name} cannot be {value!r}. Pass a value of type {expected_type}.") from None

        return convert_value

    def _validate_params(self) -> None:
        if str(strategy := self.getColdStartStrategy()).lower() not in ("nan", "drop"):
            raise InputError(f"coldStartStrategy cannot be {strategy!r}. Choose 'nan' or 'drop'.")


class ALS(_ModelParams, SavedParams, Estimator["ALSModel"]):
    """A replacement for `pyspark.ml.recommendation.ALS`. It trains by DSGD, and accepts ids of any type.

    `fit` warns about each parameter that has no effect and differs from its default.

    Parameters
    ----------
    rank : int
        The dimension of each factor vector.
    maxIter : int
        Scales the number of epochs: 10 is `LFM`'s default, and 20 is twice that.
    regParam : float
        Scales the regularization of ratings: 0.1 is `LFM`'s default. It has no effect with `implicitPrefs`.
    implicitPrefs : bool
        Train the softmax on the rows whose rating is above 0, and weight each by its rating.
    alpha : float
        With `implicitPrefs`, a pair has the weight log2(1 + alpha × rating). At 0, all weights are equal.
    ratingCol : str
        The column of ratings. "" gives every row the rating 1.
    seed : int, optional
        The random seed. The same seed, rows and training grid give the same model.
    nonnegative : bool
        True is not supported.
    userCol, itemCol, predictionCol, coldStartStrategy : str
        As for `ALSModel`.
    numUserBlocks, numItemBlocks, blockSize, checkpointInterval : int
        Has no effect.
    intermediateStorageLevel, finalStorageLevel : str
        Has no effect.

    Examples
    --------
    >>> als = ALS(rank=8, userCol="user_id", itemCol="item_id", ratingCol="", implicitPrefs=True)
    >>> als.fit(spark.createDataFrame(orders)).recommendForAllUsers(3).dtypes
    [('user_id', 'bigint'), ('recommendations', 'array<struct<item_id:bigint,rating:float>>')]
    """

    def __init__(
        self,
        *,
        rank: int = 10,
        maxIter: int = 10,
        regParam: float = 0.1,
        numUserBlocks: int = 10,
        numItemBlocks: int = 10,
        implicitPrefs: bool = False,
        alpha: float = 1.0,
        userCol: str = "user",
        itemCol: str = "item",
        seed: int | None = 42,
        ratingCol: str = "rating",
        nonnegative: bool = False,
        checkpointInterval: int = 10,
        intermediateStorageLevel: str = "MEMORY_AND_DISK",
        finalStorageLevel: str = "MEMORY_AND_DISK",
        coldStartStrategy: Literal["nan", "drop"] = "nan",
        blockSize: int = 4096,
        predictionCol: str = "prediction",
    ) -> None:
        super().__init__()

    def setNumBlocks(self, value: int) -> Self:
        """Set `numUserBlocks` and `numItemBlocks`, and return this object."""
        return self._set(numUserBlocks=value, numItemBlocks=value)

    def _validate_params(self) -> None:
        super()._validate_params()
        _validate_number("rank", self.getRank(), 1, integer=True)
        _validate_number("maxIter", self.getMaxIter(), 0, integer=True)
        _validate_number("regParam", self.getRegParam(), 0)
        _validate_number("alpha", self.getAlpha(), 0)

    def _build_settings(self) -> Settings:
        """Return the settings that do not depend on the data."""
        self._validate_params()
        if self.getNonnegative():
            raise InputError(
                "nonnegative=True is not supported: factors can be negative. Remove it, or use MLlib's ALS."
            )
        rating_column = self.getRatingCol()
        is_implicit = self.getImplicitPrefs()
        seed = self.getSeed()
        if not rating_column and not is_implicit:
            raise InputError('ratingCol="" leaves no ratings to fit. Name their column, or set implicitPrefs=True.')
        keywords = {
            "feedback": "implicit" if is_implicit else "explicit",
            "factors": self.getRank(),
            "seed": None if seed is None else _validate_number("seed", seed, -(2**63), integer=True) % 2**31,
            "user_col": self.getUserCol(),
            "item_col": self.getItemCol(),
            "rating_col": rating_column,
            "timestamp_col": "",
            "weight_col": rating_column if is_implicit and rating_column and self.getAlpha() else None,
        }
        return build_settings_from_keywords(keywords)

    def _scale_defaults(self, settings: Settings, history: History) -> Settings:
        """Return `settings` with the default hyperparameters for `history`, scaled by `maxIter` and `regParam`."""
        epoch_scale = self.getMaxIter() / self._defaults["maxIter"]
        regularization_scale = self.getRegParam() / self._defaults["regParam"]
        default_epochs = resolve_hyperparameters(settings, history.training_data.summary).epochs
        overrides: dict[str, Any] = {"train.epochs": max(round(default_epochs * epoch_scale), 1)}
        if settings.explicit and regularization_scale != 1:
            calibrated = calibrate_hyperparameters(history.training_data, settings)
            overrides["train.user_reg"] = calibrated.user_reg * regularization_scale
            overrides["train.item_reg"] = calibrated.item_reg * regularization_scale
            overrides["train.shrinkage"] = calibrated.shrinkage
        return override_settings(settings, overrides)

    def _warn_about_ignored_params(self, settings: Settings) -> None:
        reasons = dict(_REASONS_BY_IGNORED_PARAM)
        if settings.explicit or not self.getRatingCol():
            reasons["alpha"] = "it scales the ratings of implicitPrefs=True"
        if not settings.explicit:
            reasons["regParam"] = "the softmax keeps every vector at unit norm"
        for name, reason in reasons.items():
            if (value := self.getOrDefault(name)) != self._defaults[name]:
                warnings.warn(f"{name}={value!r} has no effect in lfm_spark.als: {reason}.", stacklevel=4)

    def _fit(self, dataset: Frame) -> ALSModel:
        settings = self._build_settings()
        table = wrap_frame(dataset, "The input")
        alpha = np.float32(self.getAlpha())
        self._warn_about_ignored_params(settings)
        with open_training_input(table, settings, reserved_names=()) as (history, scratch_directory):
            weighted_history = history
            if settings.columns.weight and alpha != 1:
                weighted_history = history.map_events(lambda events: _scale_weights(events, alpha))
            settings = self._scale_defaults(settings, weighted_history)
            trained = replace(fit_model(weighted_history, settings, checkpoints=scratch_directory), history=history)
            try:
                handle = ModelHandle(remove_biases(trained), scratch_directory)
            finally:
                release_model(trained)
        model = ALSModel(handle, table.copy_without_rows())
        model._resetUid(self.uid)  # so that a param map of this estimator also applies to the model
        return self._copyValues(model)


class ALSModel(_ModelParams, Model, MLWritable, MLReadable["ALSModel"]):
    """A replacement for `pyspark.ml.recommendation.ALSModel`. A score is the inner product of two `features`.

    `ALS.fit` and `ALSModel.load` create one. Like an `LFMModel`, it is a context manager.

    Parameters
    ----------
    userCol, itemCol : str
        The id column in input tables and in recommendations.
    predictionCol : str
        The column that `transform` adds.
    coldStartStrategy : {"nan", "drop"}
        What `transform` does with a row whose user or item the model does not know.

    Examples
    --------
    >>> pairs = spark.createDataFrame([(0, 4), (999, 4)], ["user_id", "item_id"])
    >>> als_model.setColdStartStrategy("drop").transform(pairs).count()
    1
    """

    def __init__(self, handle: ModelHandle, default_frame: FrameAdapter) -> None:
        super().__init__()
        self._handle = handle
        self._default_frame = default_frame

    @property
    def rank(self) -> int:
        """The dimension of each factor vector.

        Examples
        --------
        >>> als_model.rank
        8
        """
        return self._handle.metadata.recipe["factors"]

    @property
    def userFactors(self) -> Frame:
        """A row for each user, with `id` and `features`.

        Examples
        --------
        >>> als_model.userFactors.count()
        240
        """
        return self._convert_factor_table(*self._get_model(self._default_frame).factors.get_user_table())

    @property
    def itemFactors(self) -> Frame:
        """A row for each item, with `id` and `features`.

        Examples
        --------
        >>> als_model.itemFactors.dtypes
        [('id', 'bigint'), ('features', 'array<float>')]
        """
        return self._convert_factor_table(*self._get_model(self._default_frame).factors.get_item_table())

    def _get_model(self, table: FrameAdapter) -> TrainedModel:
        """Validate the parameters, and return the model on the default engine of `table`."""
        self._validate_params()
        return self._handle.get_for_engine(table.get_engine("auto"))

    def _get_id_columns(self) -> IdColumns:
        user, item = self._handle.ids
        return IdColumns(replace(user, name=self.getUserCol()), replace(item, name=self.getItemCol()))

    def _convert_factor_table(self, tables: PartitionedCollection[pa.Table], schema: pa.Schema) -> Frame:
        def select_features(rows: pa.Table) -> pa.Table:
            return rows.select(["id", "factors"]).rename_columns(["id", "features"])

        engine = self._get_model(self._default_frame).factors.engine
        result_schema = select_features(schema.empty_table()).schema
        return self._default_frame.convert_result(engine, tables.map(select_features), result_schema, {})

    def _convert_lists(
        self, table: FrameAdapter, lists: PartitionedCollection[Any], query_id: IdColumn, entry_id: IdColumn
    ) -> Frame:
        """Convert cached `lists` to MLlib's layout: a row for each `query_id`, with (`entry_id`, rating) structs."""
        schema = create_nested_schema(query_id.field, [entry_id.field, pa.field("rating", pa.float32())])

        def to_nested_table(partition: Interactions) -> pa.Table:
            partition = partition.drop_empty_users()
            entry_ids = entry_id.decode_keys(partition.items).take(partition.item_indices)
            entries = [entry_ids, pa.array(partition.values, pa.float32())]
            return build_nested_table(schema, query_id.decode_keys(partition.users), partition.indptr, entries)

        engine = self._get_model(table).factors.engine
        return table.convert_result(engine, lists.map(to_nested_table), schema, {}, cached=lists)

    def _recommend_for_users(
        self, table: FrameAdapter, n: int, users: PartitionedCollection[Interactions] | None = None
    ) -> Frame:
        n = min(_validate_number("numItems", n, 1, integer=True), self._handle.metadata.items)
        recommendations = recommend_items(
            self._get_model(table), None, ListRules(n=n, exclude_seen=False, max_miss_rate=0), users=users
        )
        return self._convert_lists(table, recommendations.lists, *self._get_id_columns())

    def _recommend_for_items(self, table: FrameAdapter, n: int, item_indices: np.ndarray) -> Frame:
        n = min(_validate_number("numUsers", n, 1, integer=True), self._handle.metadata.users)
        user, item = self._get_id_columns()
        lists = select_top_users(self._get_model(table).factors, item_indices, n)
        return self._convert_lists(table, lists, item, user)

    def recommendForAllUsers(self, numItems: int) -> Frame:
        """Return each user's top items, including those that the user has rated.

        Parameters
        ----------
        numItems : int
            The length of a list.

        Returns
        -------
        DataFrame
            The user, and `recommendations`: an array of the item and its `rating`, best first.

        Examples
        --------
        >>> len(als_model.recommendForAllUsers(3).first().recommendations)
        3
        """
        return self._recommend_for_users(self._default_frame, numItems)

    def recommendForAllItems(self, numUsers: int) -> Frame:
        """Return each item's highest-scoring users. To select the recipients of a mailing, use `LFMModel.audience`.

        Parameters
        ----------
        numUsers : int
            The length of a list.

        Returns
        -------
        DataFrame
            The item, and `recommendations`: an array of the user and its `rating`, best first.

        Examples
        --------
        >>> als_model.recommendForAllItems(3).count()
        80
        """
        return self._recommend_for_items(self._default_frame, numUsers, np.arange(self._handle.metadata.items))

    def recommendForUserSubset(self, dataset: Frame, numItems: int) -> Frame:
        """Return the lists of `recommendForAllUsers` for the users in `dataset`.

        Parameters
        ----------
        dataset : DataFrame
            It needs the user column.
        numItems : int
            The length of a list.

        Returns
        -------
        DataFrame
            One row for each of its users that the model knows.

        Examples
        --------
        >>> als_model.recommendForUserSubset(spark.createDataFrame([(0,), (0,), (999,)], ["user_id"]), 3).count()
        1
        """
        table = wrap_frame(dataset, "The list of users")
        factors = self._get_model(table).factors
        with load_known_users(factors, table.read_table(factors.engine), self._get_id_columns().user) as users:
            return self._recommend_for_users(table, numItems, users)

    def recommendForItemSubset(self, dataset: Frame, numUsers: int) -> Frame:
        """Return the lists of `recommendForAllItems` for the items in `dataset`.

        Parameters
        ----------
        dataset : DataFrame
            It needs the item column.
        numUsers : int
            The length of a list.

        Returns
        -------
        DataFrame
            One row for each of its items that the model knows.

        Examples
        --------
        >>> als_model.recommendForItemSubset(spark.createDataFrame([(4,), (999,)], ["item_id"]), 3).count()
        1
        """
        table = wrap_frame(dataset, "The list of items")
        factors = self._get_model(table).factors
        item_keys = collect_item_keys(
            table.read_table(factors.engine), self._get_id_columns().item, "The list of items"
        )
        item_indices = find_indices(item_keys, factors.items.ids)
        return self._recommend_for_items(table, numUsers, item_indices[item_indices >= 0])

    def _transform(self, dataset: Frame) -> Frame:
        table = wrap_frame(dataset, "The input")
        cold_start_strategy = self.getColdStartStrategy().lower()
        column = PredictionColumn(
            self._get_model(table),
            self.getUserCol(),
            self.getItemCol(),
            name=self.getPredictionCol(),
            type=pa.float32(),
            cold_start_strategy=cold_start_strategy,
        )
        return column.append_to_frame(table)

    def release(self) -> None:
        """Free the factors. DataFrames that the model has returned stay valid.

        Examples
        --------
        >>> als_model.release()
        """
        self._handle.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def write(self) -> MLWriter:
        """Return a writer, as in `write().overwrite().save(path)`."""
        return create_model_writer(self, self._handle)

    @classmethod
    def read(cls) -> MLReader[ALSModel]:
        """Return a reader, as in `read().session(spark).load(path)`."""

        def load_model(path: PathArgument, spark: SparkSession | None) -> ALSModel:
            session_frame = get_session_frame(spark)
            _, directory = resolve_path(session_frame, path)
            require_class(cls, read_params(directory), directory)
            handle, saved = open_model_handle(session_frame, path, "auto")
            return apply_saved_params(cls(handle, session_frame), require_class(cls, saved, directory))

        return ModelReader(load_model)

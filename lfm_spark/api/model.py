"""A fitted model, for Python callers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Self, TypeAlias

import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from lfm_spark.api.frames import Frame, FrameAdapter
from lfm_spark.api.model_handle import ModelHandle
from lfm_spark.api.model_io import create_model_writer, open_model_handle
from lfm_spark.api.persistence import ModelReader, PathArgument
from lfm_spark.api.predictions import PredictionColumn
from lfm_spark.api.request import ModelRequest, RuleArgument, open_model_request
from lfm_spark.api.spark_frames import get_session_frame
from lfm_spark.api.wrapping import wrap_frame
from lfm_spark.config.loading import build_settings
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.ranking.audiences import find_audiences
from lfm_spark.ranking.explanations import explain_recommendations
from lfm_spark.ranking.recommend import recommend_items
from lfm_spark.ranking.similar_items import find_similar_items
from lfm_spark.ranking.vector_export import export_vectors

EngineName: TypeAlias = Literal["auto", "embedded", "spark"]


def _validate_engine_name(name: str) -> str:
    return build_settings({"engine": name}).engine


def _convert_factor_table(
    request: ModelRequest, id_column: str, tables: PartitionedCollection[pa.Table], schema: pa.Schema
) -> Frame:
    """Convert a factor table, casting its column `id` to the caller's type for `id_column`."""
    id_type = request.get_id_types().get(id_column)
    return request.convert_result(tables, schema, id_types={"id": id_type} if id_type else {})


class LFMModel(Model, MLWritable, MLReadable["LFMModel"]):
    """The result of `LFM.fit` or `LFMModel.load`. It is a pyspark.ml transformer and a context manager.

    A method returns the type of table that it was passed. Without a table, it returns the type that the model was
    fitted on; a loaded model returns DataFrames of the Spark session that was active at `load`, or else Arrow tables.

    An argument that is None keeps the value that the model was published with, or else the default.
    The empty string "" disables a filter or a rule of the model.

    Attributes
    ----------
    engine : {"auto", "embedded", "spark"}
        Where the methods run, as for `LFM`. It can be changed at any time.

    Examples
    --------
    >>> with LFM(factors=8).fit(orders) as model:
    ...     lists = model.recommend(n=3)
    >>> len(lists)
    720
    """

    def __init__(self, handle: ModelHandle, default_frame: FrameAdapter, engine: EngineName = "auto") -> None:
        super().__init__()
        self._handle = handle
        self._default_frame = default_frame
        self.engine = engine

    @property
    def record(self) -> ModelMetadata:
        """The model's settings, counts and losses, as stored in `model.json`.

        Examples
        --------
        >>> model.record.items, model.record.recipe["factors"]
        (80, 8)
        """
        return self._handle.metadata

    @property
    def user_factors(self) -> Frame:
        """A row for each user: id, factors, bias, and the state for fold-in and warm start.

        Examples
        --------
        >>> model.user_factors.columns[:3].tolist()
        ['id', 'factors', 'bias']
        """
        with self._open_request({}) as request:
            return _convert_factor_table(request, self._handle.ids.user.name, *request.model.factors.get_user_table())

    @property
    def item_factors(self) -> Frame:
        """A row for each item: id, factors, bias, popularity, and the state for a warm start.

        Examples
        --------
        >>> len(model.item_factors)
        80
        """
        with self._open_request({}) as request:
            return _convert_factor_table(request, self._handle.ids.item.name, *request.model.factors.get_item_table())

    def _open_request(self, arguments: dict[str, Any], command: str = "python") -> AbstractContextManager[ModelRequest]:
        """Open a request for the `locals()` of a public method."""
        arguments = {name: value for name, value in arguments.items() if name != "self"}
        engine_name = _validate_engine_name(self.engine)
        return open_model_request(self._handle, self._default_frame, engine_name, arguments, command)

    def recommend(
        self,
        history: Frame | None = None,
        n: int | None = None,
        *,
        users: RuleArgument = None,
        allowed_items: RuleArgument = None,
        blocked_items: RuleArgument = None,
        exclusions: RuleArgument = None,
        items: RuleArgument = None,
        attributes: Sequence[str] | None = None,
        separator: str | None = None,
        exclude_seen: bool | None = None,
        novelty: float | None = None,
        only_changed: bool | None = None,
        per: str | None = None,
        cap_by: str | None = None,
        cap: int | None = None,
        match: str | None = None,
        user_table: RuleArgument = None,
        boost: str | None = None,
        only_seen: bool | None = None,
        cooldown_days: int | None = None,
        published: str | None = None,
        max_item_age_days: float | None = None,
        new_item_slots: int | None = None,
        control_fraction: float | None = None,
        layout: Literal["rows", "nested"] | None = None,
        where: str | None = None,
        max_drop: float | None = None,
    ) -> Frame:
        """Return each user's top items. A list is shorter than `n` only if the rules leave too few candidates.

        Parameters
        ----------
        history : table, optional
            Each user's complete history. New and changed users are folded in. By default, the training rows.
            Items that are seen in the training rows stay excluded.
        n : int, optional
            The length of a list: 10 by default, and at most 1,000.
        users : table, list of ids or path, optional
            The users who get a list. By default, all users in the history.
        allowed_items, blocked_items : table, list of ids or path, optional
            The only items that may be listed, and items that may not be.
        exclusions : table or path, optional
            Pairs of a user and an item that may not be listed.
        items : table or path, optional
            A row for each item, with the columns that the other arguments name.
        attributes : list of str, optional
            Columns of `items` from which cold-start items get their vectors.
        separator : str, optional
            The delimiter between the values in a string column of `items`: "|" by default.
        exclude_seen : bool, optional
            False lets a list include items from the user's own history.
        novelty : float, optional
            From 0 to 1. It trades accuracy for less popular items.
        only_changed : bool, optional
            Compute lists only for the users whose history differs from the training rows.
        per : str, optional
            A column of `items`: each user gets a list for each of its values.
        cap_by : str, optional
            A column of `items`, such as the brand.
        cap : int, optional
            The maximum number of rows of a list that share a value of `cap_by`.
        match : str, optional
            A column of `items` and of `user_table`, such as the store. A user gets only items that share a value.
        user_table : table or path, optional
            A row for each user, with the column `match`.
        boost : str, optional
            A column of `items` with positive numbers, which multiply each item's odds.
        only_seen : bool, optional
            List only items from the user's own history.
        cooldown_days : int, optional
            For a model that is loaded from a dated output: exclude the lists of this many earlier days.
        published : str, optional
            A column of `items` with each item's publication time.
        max_item_age_days : float, optional
            List only items that are at most this old, by `published`. 0 is no limit.
        new_item_slots : int, optional
            The number of rows of each list that go to items of `items` without any interaction.
        control_fraction : float, optional
            The share of the users who get the trending list, with the source "control".
        layout : {"rows", "nested"}, optional
            "nested" gives one row for each user, with the list in the column `recommendations`.
        where : str, optional
            A Spark SQL condition on the rows of `history`.
        max_drop : float, optional
            The tolerance for a partial or unrelated history: 0.3 by default. 1 disables that check.

        Returns
        -------
        table
            The user, the `per` column if there is one, the item, rank, score and source.

        Examples
        --------
        >>> lists = model.recommend(orders, 3, users=[0, 1], blocked_items=[4, 8])
        >>> lists.columns.tolist(), lists["rank"].tolist()
        (['user_id', 'item_id', 'rank', 'score', 'source'], [1, 2, 3, 1, 2, 3])
        """
        with self._open_request(locals(), "recommend") as request:
            rules = request.open_rules()
            recommendations = recommend_items(request.model, request.load_history(), rules)
            tables, schema = recommendations.to_table(nested=request.settings.output.layout == "nested")
            return request.convert_result(tables, schema, cached=recommendations.lists)

    def explain(
        self,
        history: Frame | None = None,
        n: int | None = None,
        reasons: int | None = None,
        *,
        users: RuleArgument = None,
        allowed_items: RuleArgument = None,
        blocked_items: RuleArgument = None,
        exclusions: RuleArgument = None,
        items: RuleArgument = None,
        attributes: Sequence[str] | None = None,
        separator: str | None = None,
        exclude_seen: bool | None = None,
        novelty: float | None = None,
        only_changed: bool | None = None,
        per: str | None = None,
        cap_by: str | None = None,
        cap: int | None = None,
        match: str | None = None,
        user_table: RuleArgument = None,
        boost: str | None = None,
        only_seen: bool | None = None,
        cooldown_days: int | None = None,
        published: str | None = None,
        max_item_age_days: float | None = None,
        new_item_slots: int | None = None,
        control_fraction: float | None = None,
        where: str | None = None,
        max_drop: float | None = None,
    ) -> Frame:
        """Return the largest contributions to the score of each row that `recommend` returns.

        Parameters
        ----------
        reasons : int, optional
            The maximum number of rows for one recommended item: 3 by default.
        history, n, users, allowed_items, blocked_items, exclusions, items, attributes, separator : optional
            As for `recommend`.
        exclude_seen, novelty, only_changed, per, cap_by, cap, where, max_drop, match, user_table, boost : optional
            As for `recommend`.
        only_seen, cooldown_days, published, max_item_age_days, new_item_slots, control_fraction : optional
            As for `recommend`.

        Returns
        -------
        table
            The user, the item and its rank; `because_<item column>`, reason_rank, support, and the type of reason in
            `because`.

        Examples
        --------
        >>> model.explain(n=1, reasons=1, users=[0]).columns.tolist()
        ['user_id', 'item_id', 'rank', 'because_item_id', 'reason_rank', 'support', 'because']
        """
        with self._open_request(locals()) as request:
            rules = request.open_rules()
            reason_count = request.settings.recommend.reasons
            tables, schema = explain_recommendations(request.model, request.load_history(), rules, reason_count)
            return request.convert_result(tables, schema, cached=tables)

    def similar(
        self,
        n: int | None = None,
        *,
        allowed_items: RuleArgument = None,
        blocked_items: RuleArgument = None,
        items: RuleArgument = None,
        attributes: Sequence[str] | None = None,
        separator: str | None = None,
        by: Literal["factors", "together", "basket"] | None = None,
        history: Frame | None = None,
        where: str | None = None,
    ) -> Frame:
        """Return each item's most similar items.

        Parameters
        ----------
        by : {"factors", "together", "basket"}, optional
            By the cosine of their factors, which is the default, or by co-occurrence in users' histories or in baskets.
        history : table, optional
            The rows that "together" and "basket" count. By default, the training rows.
        n, allowed_items, blocked_items, items, attributes, separator, where : optional
            As for `recommend`.

        Returns
        -------
        table
            The item, `similar_<item column>`, rank and score.

        Examples
        --------
        >>> model.similar(3, by="together").shape
        (240, 4)
        """
        with self._open_request(locals()) as request:
            by = request.settings.similar.by
            if history is not None and by == "factors":
                raise InputError('history= requires by="together" or by="basket". Pass one, or omit the history.')
            rules = request.open_rules("users", "exclusions")
            tables, schema = find_similar_items(request.model, rules, by, request.load_history())
            return request.convert_result(tables, schema, cached=tables)

    def audience(
        self,
        items: Frame,
        history: Frame | None = None,
        n: int | None = None,
        *,
        users: RuleArgument = None,
        allowed_items: RuleArgument = None,
        blocked_items: RuleArgument = None,
        exclusions: RuleArgument = None,
        item_table: RuleArgument = None,
        attributes: Sequence[str] | None = None,
        separator: str | None = None,
        exclude_seen: bool | None = None,
        where: str | None = None,
        max_drop: float | None = None,
    ) -> Frame:
        """Return the users most likely to interact with each item next, by their affinity and their activity.

        Parameters
        ----------
        items : table or list of ids
            The items to find audiences for.
        n : int, optional
            The size of each audience: 1,000 by default.
        users : table, list of ids or path, optional
            The candidate users. By default, all users in the history.
        item_table : table or path, optional
            What `recommend` calls `items`: with `attributes`, it gives cold-start items their vectors.
        history, allowed_items, blocked_items, exclusions, attributes, separator : optional
            As for `recommend`.
        exclude_seen, where, max_drop : optional
            As for `recommend`.

        Returns
        -------
        table
            The item, the user, rank and score.

        Examples
        --------
        >>> model.audience([4, 5], n=20).shape
        (40, 4)
        """
        arguments = dict(locals())
        arguments |= {"audience_items": items, "audience_n": arguments.pop("n"), "items": arguments.pop("item_table")}
        with self._open_request(arguments) as request:
            rules = request.open_rules()
            target_items = request.open_table("audience_items")
            audience_size = request.settings.audience.n
            tables, schema = find_audiences(request.model, request.load_history(), rules, target_items, audience_size)
            return request.convert_result(tables, schema, cached=tables)

    def export(
        self,
        history: Frame | None = None,
        *,
        users: RuleArgument = None,
        allowed_items: RuleArgument = None,
        blocked_items: RuleArgument = None,
        items: RuleArgument = None,
        attributes: Sequence[str] | None = None,
        separator: str | None = None,
        exclude_seen: bool | None = None,
        novelty: float | None = None,
        where: str | None = None,
        max_drop: float | None = None,
    ) -> tuple[Frame, Frame]:
        """Return user and item vectors whose inner product is the dense part of the score, for a vector index.

        Parameters
        ----------
        exclude_seen : bool, optional
            Which lists the vectors are for. An index cannot exclude seen items itself.
        history, users, allowed_items, blocked_items, items, attributes, separator, novelty, where, max_drop : optional
            As for `recommend`.

        Returns
        -------
        (table, table)
            The users and the items, each with its id and `vector`.

        Examples
        --------
        >>> users, items = model.export(blocked_items=[0])
        >>> users.shape, items.shape
        ((240, 2), (79, 2))
        """
        with self._open_request(locals()) as request:
            rules = request.open_rules("exclusions")
            (user_vectors, user_schema), item_table = export_vectors(request.model, request.load_history(), rules)
            user_frame = request.convert_result(user_vectors, user_schema, cached=user_vectors)
            return user_frame, request.convert_result(*item_table)

    def transform(self, dataset: Frame, params: Any = None) -> Frame:
        """Score given pairs of a user and an item, from the trained factors. No filter or list rule applies.

        Parameters
        ----------
        dataset : table
            It needs the two id columns. Ids that are missing or unknown are scored too.
        params : dict, optional
            As in pyspark.ml. The model has no parameters of its own.

        Returns
        -------
        table
            Every row and column of `dataset`, and `prediction`: a rating, or for implicit feedback the ranking score.
            A table that has an order or an index keeps it.

        Examples
        --------
        >>> model.transform(orders.tail(2)).index.tolist()
        [2398, 2399]
        """
        return super().transform(dataset, params)

    def _transform(self, dataset: Frame) -> Frame:
        table = wrap_frame(dataset, "The input")
        model = self._handle.get_for_engine(table.get_engine(_validate_engine_name(self.engine)))
        return PredictionColumn(model, self.record.user.name, self.record.item.name).append_to_frame(table)

    def release(self) -> None:
        """Free the memory and the Spark cache that the model holds. Tables that it has returned stay valid.

        Leaving a `with` block does the same, and so does dropping the last reference to the model.

        Examples
        --------
        >>> model.release()
        """
        self._handle.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def save(self, path: PathArgument) -> None:
        """Store the model with its history, as `lfm train` does. `write().overwrite().save(path)` replaces one.

        Parameters
        ----------
        path : str or Path
            A new directory. Only a path on another file system needs Spark.

        Examples
        --------
        >>> model.save(directory / "model")
        """
        self.write().save(os.fspath(path))

    def write(self) -> MLWriter:
        """Return a writer, as in `write().overwrite().save(path)`."""
        return create_model_writer(self, self._handle)

    @classmethod
    def load(cls, path: PathArgument, engine: EngineName = "auto") -> LFMModel:
        """Load a stored model in full, so that its directory may be overwritten afterwards.

        Parameters
        ----------
        path : str or Path
            What `save` wrote, or the `model` directory of a command. Of dated models, the latest is read.
        engine : {"auto", "embedded", "spark"}
            Where the model's methods run, as for `LFM`.

        Returns
        -------
        LFMModel
            It keeps the input filter and the list rules that it was published with.

        Examples
        --------
        >>> model.save(directory / "model")
        >>> LFMModel.load(directory / "model").record.run_id == model.record.run_id
        True
        """
        _validate_engine_name(engine)
        return ModelReader(lambda path, spark: cls._load_model(path, spark, engine)).load(path)

    @classmethod
    def read(cls) -> MLReader[LFMModel]:
        """Return a reader, as in `read().session(spark).load(path)`."""
        return ModelReader(cls._load_model)

    @classmethod
    def _load_model(cls, path: PathArgument, spark: SparkSession | None, engine: EngineName = "auto") -> LFMModel:
        session_frame = get_session_frame(spark)
        handle, saved = open_model_handle(session_frame, path, engine)
        model = cls(handle, session_frame, engine)
        return model._resetUid(saved["uid"]) if saved else model

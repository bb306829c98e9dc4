"""Train/test splits and metrics on the caller's tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Any, Literal

import pyarrow as pa
from pyspark.ml.evaluation import Evaluator

from lfm_spark.api.frames import Frame
from lfm_spark.api.model import EngineName
from lfm_spark.api.model_handle import ModelHandle
from lfm_spark.api.params import KeywordParams, to_plain_value
from lfm_spark.api.persistence import SavedParams
from lfm_spark.api.predictions import RUN_ID_METADATA_KEY
from lfm_spark.api.request import get_id_types
from lfm_spark.api.wrapping import wrap_frame
from lfm_spark.config.loading import KEYS_BY_KEYWORD, build_settings
from lfm_spark.config.schema import Settings
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.evaluation.external_tables import load_test_rows, select_test_pairs
from lfm_spark.evaluation.scoring import score_lists
from lfm_spark.evaluation.table_metrics import compute_ranking_metrics, compute_rating_metrics, split_table
from lfm_spark.models.validation_result import Metrics
from lfm_spark.ranking.recommend import recommend_items
from lfm_spark.rules.inheritance import inherit_model_settings
from lfm_spark.rules.list_rules import create_evaluation_rules

Feedback = Literal["implicit", "explicit"]

_EVALUATE_KEYWORDS = ("fraction", "folds", "last_n", "cuts", "horizon_days", "missing_users")
_KEYS_BY_ARGUMENT = {
    **KEYS_BY_KEYWORD,
    **{name: f"evaluate.{name}" for name in _EVALUATE_KEYWORDS},
    "by": "evaluate.split",
    "n": "recommend.n",
    "exclude_seen": "recommend.exclude_seen",
}
_RANKING_METRICS = (
    "ndcg",
    "map",
    "hit_rate",
    "precision_per_user",
    "recall_per_user",
    "precision_pooled",
    "recall_pooled",
)


def _build_settings_from_arguments(arguments: Mapping[str, Any]) -> Settings:
    """Validate the arguments that correspond to settings, and ignore the others."""
    names = [name for name in arguments if name in _KEYS_BY_ARGUMENT]
    return build_settings({_KEYS_BY_ARGUMENT[name]: to_plain_value(arguments[name]) for name in names})


def split(
    df: Frame,
    by: Literal["random", "kfold", "time", "last"] = "random",
    *,
    fraction: float | None = None,
    folds: int | None = None,
    last_n: int | None = None,
    cuts: Sequence[date | datetime | str] | None = None,
    horizon_days: float | None = None,
    exclude_seen: bool = True,
    feedback: Feedback = "implicit",
    seed: int = 42,
    user_col: str = "user_id",
    item_col: str = "item_id",
    rating_col: str | None = None,
    timestamp_col: str | None = None,
    event_col: str | None = None,
    weight_col: str | None = None,
    event_weights: Mapping[str, float] | None = None,
    seen_events: Sequence[str] | None = None,
    blocks: int | None = None,
    engine: EngineName = "auto",
) -> list[tuple[Frame, Frame]]:
    """Split interactions as `lfm evaluate` does. Only a row's ids, its timestamp and the seed determine its set.

    Parameters
    ----------
    df : table
        A row for each interaction.
    by : {"random", "kfold", "time", "last"}
        Hold out pairs at random, each of `folds` subsets in turn, the newest rows, or each user's last items.
    fraction : float, optional
        The fraction that "random" and "time" hold out: 0.125 by default.
    folds : int, optional
        For "kfold": 5 by default.
    last_n : int, optional
        For "last": 1 by default.
    cuts : list of dates, optional
        For "time", instead of `fraction`: the last day or timestamp to train on, for each fold.
    horizon_days : float, optional
        For "time": how many days a test set extends past its cut.
    exclude_seen : bool
        False keeps the test pairs that are also in the training set, to evaluate repeat purchases.
    feedback, seed, user_col, item_col, rating_col, timestamp_col, event_col, weight_col : optional
        As for `LFM`.
    event_weights, seen_events, blocks, engine : optional
        As for `LFM`.

    Returns
    -------
    list of (table, table)
        The training set and the test set of each fold. Both have the ids, the rating under explicit feedback, and the
        timestamp if the split used it. With event types or weights, the training set has each row's weight, under the
        name `weight_col` or else "weight". Repeated pairs are merged, except in a training set of implicit feedback
        that has timestamps or weights.

    Examples
    --------
    >>> [(train, test)] = split(orders, "last")
    >>> len(train), len(test)
    (2160, 240)
    """
    settings = _build_settings_from_arguments(locals())
    table = wrap_frame(df, "The input")
    selected_engine = table.get_engine(settings.engine)
    splits = split_table(selected_engine, table.read_table(selected_engine), settings)
    (_, train_schema), _ = splits[0]
    id_types = get_id_types([table], *train_schema.names[:2])

    def convert_table(tables: PartitionedCollection[pa.Table], schema: pa.Schema) -> Frame:
        return table.convert_result(selected_engine, tables, schema, id_types, cached=tables)

    return [(convert_table(*train), convert_table(*test)) for train, test in splits]


def ranking_metrics(
    recommendations: Frame,
    test: Frame,
    train: Frame | None = None,
    n: int = 10,
    *,
    exclude_seen: bool | None = None,
    missing_users: Literal["zero", "skip"] | None = None,
    feedback: Feedback = "implicit",
    user_col: str = "user_id",
    item_col: str = "item_id",
    rating_col: str | None = None,
    timestamp_col: str | None = None,
    event_col: str | None = None,
    weight_col: str | None = None,
    event_weights: Mapping[str, float] | None = None,
    seen_events: Sequence[str] | None = None,
    blocks: int | None = None,
    engine: EngineName = "auto",
) -> Metrics:
    """Score any system's lists against held-out interactions.

    Parameters
    ----------
    recommendations : table
        The ids with a `rank` or a `score`, or a list in each row as MLlib's `recommendForAllUsers` returns.
    test : table
        The held-out interactions.
    train : table, optional
        The training set. Its pairs are removed from `test`, and it adds coverage, popularity and cold-start counts.
    n : int
        The cutoff: only the first `n` rows of each list count.
    exclude_seen : bool, optional
        False keeps the test pairs that are also in `train`. By default they are kept if the lists predict such repeats.
    missing_users : {"zero", "skip"}, optional
        Whether test users without a list score 0 or are not tested. By default they score 0, and lists that omit
        many users are rejected.
    feedback, user_col, item_col, rating_col, timestamp_col, event_col, weight_col : optional
        As for `LFM`.
    event_weights, seen_events, blocks, engine : optional
        As for `LFM`.

    Returns
    -------
    dict
        ndcg, map, hit_rate, precision, recall and counts, as docs/evaluation.md defines them.

    Examples
    --------
    >>> [(train, test)] = split(orders)
    >>> lists = LFM(factors=8).fit(train).recommend()
    >>> ranking_metrics(lists, test, train)["hit_rate"] > 0.8
    True
    """
    settings = _build_settings_from_arguments(locals())
    lists = wrap_frame(recommendations, "The recommendations table")
    selected_engine = lists.get_engine(settings.engine)
    train_table = None if train is None else wrap_frame(train, "The training table").read_table(selected_engine)
    test_table = wrap_frame(test, "The test table").read_table(selected_engine)
    list_table = lists.read_table(selected_engine)
    return compute_ranking_metrics(selected_engine, list_table, test_table, train_table, settings)


def rating_metrics(
    predictions: Frame, rating_col: str = "rating", prediction_col: str = "prediction", *, engine: EngineName = "auto"
) -> Metrics:
    """Compute the errors of predicted ratings.

    Parameters
    ----------
    predictions : table
        For example, the result of `LFMModel.transform`.
    rating_col, prediction_col : str
        The columns to compare.
    engine : {"auto", "embedded", "spark"}
        As for `LFM`.

    Returns
    -------
    dict
        rmse and mae over the rows that have a finite rating and prediction. unscored_rows counts the others.

    Examples
    --------
    >>> rating_metrics(pd.DataFrame({"rating": [4, 2, 5], "prediction": [3, 3, None]}))
    {'rmse': 1.0, 'mae': 1.0, 'unscored_rows': 1}
    """
    table = wrap_frame(predictions, "The predictions table")
    selected_engine = table.get_engine(_build_settings_from_arguments({"engine": engine}).engine)
    return compute_rating_metrics(table.read_table(selected_engine), rating_col, prediction_col)


class RankingEvaluator(KeywordParams, SavedParams, Evaluator):
    """An evaluator of a model's top-n lists, so that pyspark.ml's `CrossValidator` works for implicit feedback.

    The metadata of a Spark DataFrame's prediction column identifies the model. That model ranks its whole catalog for
    each user of the DataFrame, excluding the user's training items, and the DataFrame's rows are the test set.

    Parameters
    ----------
    metricName : str
        "ndcg", "map", "hit_rate", "precision_per_user", "recall_per_user", "precision_pooled" or "recall_pooled".
    n : int
        The length of the lists.
    predictionCol : str
        The column that the model added.

    Examples
    --------
    >>> [(train, test)] = split(spark.createDataFrame(orders))
    >>> model = LFM(factors=8).fit(train)
    >>> RankingEvaluator(metricName="hit_rate").evaluate(model.transform(test)) > 0.8
    True
    """

    def __init__(self, *, metricName: str = "ndcg", n: int = 10, predictionCol: str = "prediction") -> None:
        super().__init__()

    def _validate_params(self) -> None:
        _build_settings_from_arguments({"n": self.getN()})
        if (name := self.getMetricName()) not in _RANKING_METRICS:
            raise InputError(f"metricName cannot be {name!r}. Choose one of: {', '.join(_RANKING_METRICS)}.")

    def _find_model_handle(self, schema: pa.Schema) -> ModelHandle:
        """Return the handle of the model whose run id is in the metadata of the prediction column."""
        name = self.getPredictionCol()
        metadata = schema.field(name).metadata if name in schema.names else None
        run_id = (metadata or {}).get(RUN_ID_METADATA_KEY.encode(), b"").decode()
        if not (handle := ModelHandle.find_by_run_id(run_id)):
            raise InputError(
                f"Column {name!r} is not from a model that is still in use. Pass the Spark DataFrame that "
                "model.transform returned, and keep a reference to the model; or score its lists with ranking_metrics."
            )
        return handle

    def _evaluate(self, dataset: Frame) -> float:
        self._validate_params()
        table = wrap_frame(dataset, "The predictions table")
        handle = self._find_model_handle(table.schema)
        model = handle.get_for_engine(table.get_engine("auto"))
        if not model.history:
            raise InputError("The model has no stored history; format 1 does not store one. Use ranking_metrics.")
        settings = inherit_model_settings(_build_settings_from_arguments({"n": self.getN()}), model.metadata)
        engine = model.factors.engine
        with (
            load_test_rows(engine, table.read_table(engine), model.history, settings) as test_rows,
            select_test_pairs(test_rows, model.history, settings) as test,
            recommend_items(model, None, create_evaluation_rules(settings), users=test.pairs) as recommendations,
            score_lists(recommendations.lists, test, settings.recommend.n, None) as scores,
        ):
            return scores.metrics[self.getMetricName()]

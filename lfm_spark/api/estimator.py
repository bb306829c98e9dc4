"""The estimator, for Python callers and pyspark.ml."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pyspark.ml import Estimator

from lfm_spark.api.frames import Frame, FrameAdapter
from lfm_spark.api.model import EngineName, LFMModel
from lfm_spark.api.model_handle import ModelHandle, delete_scratch_directory, get_scratch_directory
from lfm_spark.api.params import KeywordParams
from lfm_spark.api.persistence import SavedParams
from lfm_spark.api.wrapping import wrap_frame
from lfm_spark.config.loading import build_settings_from_keywords
from lfm_spark.config.schema import BlendSplit, LossName, Settings
from lfm_spark.data.id_columns import RESERVED_NAMES
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import load_history
from lfm_spark.pipelines.fit import fit_model
from lfm_spark.pipelines.warmup import warm_up_training
from lfm_spark.rules.application import load_item_attributes
from lfm_spark.rules.inheritance import resolve_table_paths
from lfm_spark.rules.list_rules import open_list_rules
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.sources.options import get_table_read_options

_HINTS_BY_ALS_PARAM = {
    "rank": "Did you mean 'factors'?",
    "maxIter": "Did you mean 'epochs'?",
    "regParam": "Did you mean 'user_reg' and 'item_reg'?",
    "implicitPrefs": "Did you mean 'feedback'?",
    "alpha": "Did you mean 'weight_col'?",
    "userCol": "Did you mean 'user_col'?",
    "itemCol": "Did you mean 'item_col'?",
    "ratingCol": "Did you mean 'rating_col'?",
    "checkpointInterval": "Did you mean 'checkpoint_seconds'?",
    "coldStartStrategy": "LFM scores unknown users and items too.",
    "predictionCol": "The column is always called 'prediction'.",
    "nonnegative": "Factors can be negative.",
    **dict.fromkeys(("numUserBlocks", "numItemBlocks", "numBlocks"), "Did you mean 'blocks'?"),
    **dict.fromkeys(("blockSize", "intermediateStorageLevel", "finalStorageLevel"), "LFM chooses that itself."),
}


@contextmanager
def open_training_input(
    table: FrameAdapter, settings: Settings, reserved_names: Sequence[str] = RESERVED_NAMES
) -> Iterator[tuple[History, StoragePath | None]]:
    """Load the history of `table`, and yield it with a directory for checkpoints.

    Both are released if the block raises. Otherwise the caller passes their ownership to the model.
    """
    requires_spark = settings.negatives.method == "join" and settings.engine == "auto"
    engine = table.get_engine("spark" if requires_spark else settings.engine)
    warm_up_training(engine, settings)
    scratch_directory = get_scratch_directory(engine)
    with ExitStack() as on_failure:
        on_failure.callback(delete_scratch_directory, scratch_directory)
        history = load_history(engine, table.read_table(engine), settings, reserved_names=reserved_names)
        yield on_failure.enter_context(history), scratch_directory
        on_failure.pop_all()


class LFM(KeywordParams, SavedParams, Estimator[LFMModel]):
    """An estimator that fits a latent factor model to a Spark, pandas, Polars or Arrow table of interactions.

    Each keyword is also a pyspark.ml `Param`, such as `lfm.factors`, with `getFactors` and `setFactors`. None selects
    a default that depends on the loss and the data: docs/settings.md lists those defaults and the valid ranges.

    Parameters
    ----------
    engine : {"auto", "embedded", "spark"}
        Where to run. "auto" is a classic Spark DataFrame's own session, and this process for any other table.
    feedback : {"implicit", "explicit"}
        Whether each row is a positive example, or has a rating to fit.
    seed : int
        The random seed. The same seed, rows and training grid give the same model.
    user_col, item_col : str
        The id column, which may be numeric, string or binary.
    rating_col : str
        The rating column. Implicit feedback does not train on rows at or below 0; "" ignores the column.
    timestamp_col : str
        The timestamp column, which is used if it exists; "" ignores it.
    event_col : str, optional
        The column of event types, such as view and purchase.
    weight_col : str, optional
        A column of counts, quantities or durations.
    basket_col : str, optional
        The column of order or cart ids. By default, a user's rows with one timestamp are a basket.
    event_weights : dict, optional
        The weight of each event type, 1 if it is not listed. An event of weight 0 is seen, but is not a positive.
    seen_events : list of str, optional
        The event types that exclude an item from a user's list. By default all do.
    factors : int
        The dimension of each factor vector.
    biased : bool, optional
        Whether users and items learn a bias. Not supported by the softmax.
    loss : {"softmax", "squared", "logistic"}, optional
        By default the softmax for implicit feedback, and the squared loss for ratings.
    solver : {"dsgd", "lbfgs"}
        "lbfgs" is for small sets of ratings.
    epochs : int, optional
        The number of passes over the rows.
    learning_rate : float, optional
        The initial step size.
    steps : {"adaptive", "plain"}, optional
        Whether each vector adapts its own step size. Not supported by the softmax.
    decay : float, optional
        The factor that multiplies a "plain" step size after each epoch.
    user_reg, item_reg : float, optional
        Regularization per sample. Not supported by the softmax.
    shrinkage : float, optional
        Regularization per vector, which mostly affects rare ids. Not supported by the softmax.
    temperature : float, optional
        The softmax's temperature.
    batch : int, optional
        The number of chunks of positives that share their negatives, in the softmax.
    replicas, blocks, tiles : int, optional
        A dimension of the training grid: copies of the item factors, tasks per copy, and threads per task.
    block_memory_gb : float, optional
        The memory limit of one training task.
    checkpoint_seconds : float
        The training time between checkpoints, if the SparkContext has a checkpoint directory.
    method : {"block", "join"}, optional
        How negatives are sampled for the squared and logistic losses. "join" runs on Spark.
    ratio : float, optional
        The number of negatives per positive. Not supported by the softmax.
    exponent : float, optional
        Negatives are sampled with the weight popularity ^ exponent.
    per_batch : int, optional
        The number of negatives per batch of the softmax.
    redraw_every : int, optional
        The number of epochs after which the "join" method samples new negatives.
    blend_split : {"time", "last", "random", "none"}, optional
        The held-out rows on which the weights of the ranking features are fitted. By default "time" if there are
        timestamps, and "last" for a session log.
    blend_horizon : str
        How long a list is in use, such as "1h" or "7d". The second stage is fitted on past periods of this length.
    blend_rerank : bool
        Whether to fit a second stage, which reorders the first stage's candidates.
    items_path : str, optional
        The path of a table with one row for each item.
    item_attributes : list of str, optional
        The columns of `items_path` that the second stage compares, and that cold-start items are embedded by.
    validation_split : {"none", "random", "time", "last"}
        Which rows to hold out for early stopping.
    validation_fraction : float
        The fraction of the rows that a random or time split holds out.
    validation_last_n : int
        The number of each user's items that the split "last" holds out.
    validation_every : int, optional
        The number of epochs between validation checks.
    validation_patience : int
        The number of checks without improvement after which training stops.

    Examples
    --------
    >>> lfm = LFM(factors=8).setEpochs(20)
    >>> lfm.getFactors(), lfm.getEpochs(), lfm.getUserCol()
    (8, 20, 'user_id')
    """

    _hints: ClassVar[Mapping[str, str]] = {
        name: f"{hint} lfm_spark.als.ALS takes MLlib's names." for name, hint in _HINTS_BY_ALS_PARAM.items()
    } | {"warm_start": "Only the commands support a warm start."}

    def __init__(
        self,
        *,
        engine: EngineName = "auto",
        feedback: Literal["implicit", "explicit"] = "implicit",
        seed: int = 42,
        user_col: str = "user_id",
        item_col: str = "item_id",
        rating_col: str = "rating",
        timestamp_col: str = "timestamp",
        event_col: str | None = None,
        weight_col: str | None = None,
        basket_col: str | None = None,
        event_weights: Mapping[str, float] | None = None,
        seen_events: Sequence[str] | None = None,
        factors: int = 64,
        biased: bool | None = None,
        loss: LossName | None = None,
        solver: Literal["dsgd", "lbfgs"] = "dsgd",
        epochs: int | None = None,
        learning_rate: float | None = None,
        steps: Literal["adaptive", "plain"] | None = None,
        decay: float | None = None,
        user_reg: float | None = None,
        item_reg: float | None = None,
        shrinkage: float | None = None,
        temperature: float | None = None,
        batch: int | None = None,
        replicas: int | None = None,
        blocks: int | None = None,
        tiles: int | None = None,
        block_memory_gb: float | None = None,
        checkpoint_seconds: float = 120,
        method: Literal["block", "join"] | None = None,
        ratio: float | None = None,
        exponent: float | None = None,
        per_batch: int | None = None,
        redraw_every: int | None = None,
        blend_split: BlendSplit | None = None,
        blend_horizon: str = "1d",
        blend_rerank: bool = True,
        items_path: str | None = None,
        item_attributes: list[str] | None = None,
        validation_split: Literal["none", "random", "time", "last"] = "none",
        validation_fraction: float = 0.1,
        validation_last_n: int = 1,
        validation_every: int | None = None,
        validation_patience: int = 3,
    ) -> None:
        super().__init__()

    @property
    def settings(self) -> Settings:
        """The validated parameters, under the names that they have in a config file.

        Examples
        --------
        >>> LFM(factors=8).settings.model.factors
        8
        """
        return build_settings_from_keywords(self._get_explicit_values())

    def _validate_params(self) -> None:
        build_settings_from_keywords(self._get_explicit_values())

    def fit(self, dataset: Frame, params: Any = None) -> LFMModel:  # type: ignore[override]
        """Train a model.

        Parameters
        ----------
        dataset : table
            A row for each interaction.
        params : dict, optional
            Values by `Param`, for this fit only. A list of such dicts gives a list of models.

        Returns
        -------
        LFMModel
            It keeps its factors and history in memory or in Spark's cache, until it is released or garbage-collected.

        Examples
        --------
        >>> LFM(factors=8).fit(orders).record.users
        240
        """
        return super().fit(dataset, params)

    def _fit(self, dataset: Frame) -> LFMModel:
        settings = self.settings
        table = wrap_frame(dataset, "The input")
        with open_training_input(table, settings) as (history, scratch_directory):
            options = get_table_read_options(settings)
            rules = open_list_rules(settings, lambda path: table.open_path(history.engine, path, options))
            attributes = load_item_attributes(history.ids.item, rules)
            model = fit_model(history, settings, checkpoints=scratch_directory, attributes=attributes)
            stored_settings = resolve_table_paths(model.metadata.settings, history.engine)
            model = replace(model, metadata=model.metadata.model_copy(update={"settings": stored_settings}))
        return LFMModel(ModelHandle(model, scratch_directory), table.copy_without_rows(), settings.engine)

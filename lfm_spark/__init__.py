"""Latent factor recommendations, on Spark or in one process: `LFM(...).fit(df).recommend(history=df)`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lfm_spark.api.estimator import LFM
    from lfm_spark.api.evaluation import RankingEvaluator, ranking_metrics, rating_metrics, split
    from lfm_spark.api.model import LFMModel
    from lfm_spark.errors import InputError, LFMError
    from lfm_spark.serving.recommender import Recommender

__all__ = [
    "LFM",
    "InputError",
    "LFMError",
    "LFMModel",
    "RankingEvaluator",
    "Recommender",
    "ranking_metrics",
    "rating_metrics",
    "split",
]

_MODULES_BY_NAME = {
    "LFM": "api.estimator",
    "InputError": "errors",
    "LFMError": "errors",
    "LFMModel": "api.model",
    "RankingEvaluator": "api.evaluation",
    "Recommender": "serving.recommender",
    "ranking_metrics": "api.evaluation",
    "rating_metrics": "api.evaluation",
    "split": "api.evaluation",
}


def __getattr__(name: str) -> Any:
    """Import on first use: executors need only the numeric modules, and commands and services need no PySpark."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'lfm_spark' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lfm_spark.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

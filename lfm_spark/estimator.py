"""The module path that release 0.1 stored in saved estimators, from which pyspark.ml imports their class."""

from lfm_spark.api.estimator import LFM

__all__ = ["LFM"]

"""The module path that release 0.1 stored in saved models, from which pyspark.ml imports their class."""

from lfm_spark.api.model import LFMModel

__all__ = ["LFMModel"]

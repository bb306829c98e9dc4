"""`lfm recommend` for spark-submit."""

from lfm_spark.cli import main

main("recommend")

"""`lfm monitor` for spark-submit."""

from lfm_spark.cli import main

main("monitor")

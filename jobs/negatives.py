"""`lfm negatives` for spark-submit."""

from lfm_spark.cli import main

main("negatives")

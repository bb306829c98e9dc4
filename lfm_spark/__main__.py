"""`python -m lfm_spark`."""

from lfm_spark.cli import main

main()

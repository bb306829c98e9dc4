"""Managed platforms: the options that they add to a job, and the Spark session that they provide."""

import contextlib
import os
import sys
from collections.abc import Container


def remove_glue_arguments(arguments: list[str], known_options: Container[str]) -> list[str]:
    """Drop the options that Glue adds, such as `--JOB_RUN_ID x`. Elsewhere an unknown option stays an error."""
    if not any(argument.startswith(("--JOB_", "--TempDir", "--job-bookmark-option")) for argument in arguments):
        return arguments
    job_arguments = []
    is_job_option = True
    for argument in arguments:
        if argument.startswith("--"):
            is_job_option = argument.partition("=")[0] in known_options
        if is_job_option:
            job_arguments.append(argument)
        if argument == "--verbose":  # Glue gives even a flag a value
            is_job_option = False
    return job_arguments


def detect_running_spark() -> str | None:
    """Return the evidence that this process already has a Spark session, or None."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return "this is a Databricks cluster"
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        return "spark-submit started the run"
    if sql := sys.modules.get("pyspark.sql"):
        with contextlib.suppress(Exception):  # there is no session, or it is Spark Connect's and has no context
            return f"the session of {sql.SparkSession.active().sparkContext.appName!r} is running"
    return None

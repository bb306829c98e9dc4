"""Validation of `input.where`, a Spark SQL condition."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame

from lfm_spark.engines.spark.engine import quote_identifier
from lfm_spark.errors import InputError


def filter_dataframe(df: DataFrame, where: str, *, column_names: Sequence[str] = (), remedy: str = "") -> DataFrame:
    """Return `df.where(where)`, or raise `InputError` if the condition is invalid. No job runs.

    If `df` has only a subset of the input's columns, pass all of them as `column_names`. The error then lists them
    instead of Spark's suggestions. `remedy` is a sentence that ends the error.
    """
    try:
        filtered = df.where(where)
        _ = filtered.isStreaming  # Spark Connect analyzes a plan only when the client requests one of its properties
    except (AnalysisException, ParseException) as error:
        reason = str(error).strip().splitlines()[0]
        subject = "the table"
        if column_names:
            reason = reason.split(" Did you mean")[0].split(" SQLSTATE")[0]
            subject = "the columns " + ", ".join(map(quote_identifier, column_names))
        message = f"input.where={where!r} is not a valid condition on {subject}: {reason} {remedy}"
        raise InputError(message.rstrip()) from None
    return filtered

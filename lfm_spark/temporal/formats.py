"""Times in the strptime format of `input.time_format`. DuckDB parses them, and is imported only for that."""

from __future__ import annotations

import pyarrow as pa


def parse_formatted_times(text: pa.Array, time_format: str) -> pa.Array:
    """Parse `text` to microseconds since 1970, with null where it does not match. They are in UTC only with %z."""
    import duckdb

    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("times", pa.table({"text": text}))
        result = connection.sql("SELECT epoch_us(try_strptime(text, ?)) AS micros FROM times", params=[time_format])
        return pa.table(result)["micros"].combine_chunks()


def check_time_format(time_format: str) -> None:
    """Raise `ValueError` unless `time_format` is a strptime format with a year and without a zone name."""
    import duckdb

    if "%Z" in time_format:  # DuckDB would resolve it in its own time zone database
        raise ValueError("%Z is not supported: use %z for an offset, or write the name out and set input.timezone")
    remedy = "give a strptime format that includes the year, such as %d/%m/%Y %H:%M"
    if not any(directive in time_format for directive in ("%Y", "%y", "%-y")):
        raise ValueError(remedy)
    try:
        parse_formatted_times(pa.array([""]), time_format)
    except duckdb.Error:
        raise ValueError(remedy) from None

"""DuckDB queries and column type inference, shared by the text formats."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lfm_spark.storage.sources.decoding import get_compression

if TYPE_CHECKING:
    import duckdb

FILE_INDEX = "file_index"  # DuckDB's virtual column: the index of a row's file in the list of paths

# A failing cast is slow, so words and times are ruled out without one.
_IS_WORD_OR_TIME = "({0} >= 'A' OR contains({0}, ':'))"
# An integer must be in canonical form, so that 007 stays text. pandas writes 7.0 in a column that has nulls.
_IS_INTEGER = (
    f"CASE WHEN {_IS_WORD_OR_TIME} OR contains({{0}}, '.') AND NOT suffix({{0}}, '.0') THEN false "
    "WHEN CAST(TRY_CAST({0} AS BIGINT) AS VARCHAR) = {0} THEN true WHEN TRY_CAST({0} AS BIGINT) IS NULL THEN false "
    "ELSE ltrim({0}) IN (CAST(TRY_CAST({0} AS BIGINT) AS VARCHAR), TRY_CAST({0} AS BIGINT) || '.0') END"
)
_IS_FLOAT = (
    f"CASE WHEN {_IS_WORD_OR_TIME} THEN list_contains(['inf', 'Inf', 'Infinity', 'nan', 'NaN'], {{0}}) ELSE "
    "TRY_CAST({0} AS DOUBLE) IS NOT NULL AND ({0} LIKE '%.%' OR strlen({0}) < 16 AND {0} NOT LIKE '0_%') END"
)
_IS_BOOLEAN = "CASE WHEN strlen({0}) IN (4, 5) THEN lower({0}) IN ('true', 'false') ELSE false END"
_CONDITIONS = {pa.int64(): _IS_INTEGER, pa.float64(): _IS_FLOAT, pa.bool_(): _IS_BOOLEAN}


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def format_file_arguments(paths: Sequence[str]) -> str:
    """Return the arguments with which a DuckDB table function reads exactly `paths`, which have the same codec."""
    compression = get_compression(paths[0]) or "uncompressed"
    literals = ", ".join(quote_literal(glob.escape(path)) for path in paths)
    return f"[{literals}], compression = '{compression}', hive_partitioning = false"


def replace_with_null(expression: str, null_values: Sequence[str]) -> str:
    """Return SQL for the text `expression`, with null in place of each of `null_values`."""
    if not null_values:
        return expression
    markers = ", ".join(map(quote_literal, null_values))
    return f"CASE WHEN list_contains([{markers}], {expression}) THEN NULL ELSE {expression} END"


@functools.cache
def _get_database(process_id: int) -> duckdb.DuckDBPyConnection:
    """Return the process's database. Starting one takes longer than reading a small file."""
    import duckdb

    disabled = ("autoinstall_known_extensions", "autoload_known_extensions", "enable_external_file_cache")
    return duckdb.connect(config=dict.fromkeys(disabled, False))


class ParseError(Exception):
    """DuckDB's reason for rejecting a file, without the file's content or advice on DuckDB's options."""


@contextlib.contextmanager
def open_query(query: str) -> Iterator[duckdb.DuckDBPyRelation]:
    """Yield the relation of `query`. An error in reading it is raised as a `ParseError`."""
    import duckdb

    try:
        with _get_database(os.getpid()).cursor() as connection:
            yield connection.sql(query)
    except (duckdb.Error, OSError, UnicodeDecodeError) as error:
        lines = [line for line in re.split(r"Possible |\n\s*file = |\nLINE |Try ", str(error))[0].splitlines() if line]
        if len(lines) > 2:  # the lines between the first and the last quote the file
            lines = [lines[0] + ".", lines[-1]]
        raise ParseError(re.sub(r"^[\w ]*Error: ", "", " ".join(lines))[:300].rstrip(". ")) from None


def compute_aggregates(
    relation: duckdb.DuckDBPyRelation, expressions: Sequence[str], file_count: int
) -> list[dict[str, Any]]:
    """Compute aggregate `expressions` in one pass, and return their values for each file.

    In a relation of several files, every value is None for a file without rows.
    """
    key, group = (FILE_INDEX, FILE_INDEX) if file_count > 1 else ("0", "")
    statistics = [dict.fromkeys(expressions) for _ in range(file_count)]
    for index, *values in relation.aggregate(", ".join([key, *expressions]), group).fetchall():
        statistics[index] = dict(zip(expressions, values, strict=True))
    return statistics


def get_type_tests(expression: str, is_id: bool) -> dict[pa.DataType, str]:
    """Return, for each type that a text column may have, the aggregate that says whether all its values fit."""
    return {
        data_type: f"bool_and(CASE WHEN {expression} IS NOT NULL THEN {_CONDITIONS[data_type].format(expression)} END)"
        for data_type in ([pa.int64()] if is_id else _CONDITIONS)
    }


def choose_type(type_tests: dict[pa.DataType, str], statistics: dict[str, Any]) -> pa.DataType:
    """Return the first type whose test passed, the null type for a column without values, or else text."""
    for data_type, test in type_tests.items():
        if statistics[test] is not False:
            return data_type if statistics[test] else pa.null()
    return pa.string()

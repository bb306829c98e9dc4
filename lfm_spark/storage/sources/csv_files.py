"""Delimited text files, parsed by DuckDB with RFC 4180 quoting and no comments."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.csv_header import CsvHeader, read_header, split_records
from lfm_spark.storage.sources.decoding import (
    check_compressed_stream,
    get_compression,
    is_utf8,
    open_decoded,
    open_normalized,
)
from lfm_spark.storage.sources.fragment import DataFile
from lfm_spark.storage.sources.options import ReadOptions
from lfm_spark.storage.sources.text import (
    FILE_INDEX,
    ParseError,
    choose_type,
    compute_aggregates,
    format_file_arguments,
    get_type_tests,
    open_query,
    quote_literal,
    replace_with_null,
)
from lfm_spark.storage.sources.text_scans import TextColumn, create_data_file

if TYPE_CHECKING:
    import duckdb

MAX_LINE_BREAKS = 100  # in one field
_MIN_ROWS_ABOVE_FOOTER = 20  # with fewer numeric ids, one text id is no evidence of a footer
_NULL_MARKERS = ("NULL", "null", "\\N", "#N/A", "<NA>", "NaN", "NaT")
_AMBIGUOUS_NULL_MARKERS = ("NA", "N/A", "n/a", "None", "nan")  # values in a column of words, such as the region NA
_STRAY_QUOTE_REMEDY = 'A stray " probably joins several rows. Remove it, or quote the field and write the " twice.'


@dataclass(frozen=True)
class _CsvDialect:
    """The layout of a file, without its column names. With `normalizes`, DuckDB reads a normalized copy."""

    encoding: str
    delimiter: str
    column_count: int
    title_line_count: int
    has_header: bool
    is_padded: bool
    normalizes: bool

    @contextlib.contextmanager
    def open_relation(self, paths: Sequence[str]) -> Iterator[duckdb.DuckDBPyRelation]:
        """Yield the rows as text, in columns named c0, c1 and so on."""
        names = [f"c{index}" for index in range(self.column_count)]
        columns = ", ".join(f"{name}: 'VARCHAR'" for name in names)
        fields = ", ".join(f"nullif(ltrim({name}), '') AS {name}" if self.is_padded else name for name in names)
        with contextlib.ExitStack() as stack:
            if self.normalizes:
                paths = stack.enter_context(open_normalized(paths, self.encoding, self.title_line_count))
            query = (
                f"SELECT {fields}, {FILE_INDEX} FROM read_csv({format_file_arguments(paths)}, auto_detect = false, "
                f"columns = {{{columns}}}, "
                f"delim = {quote_literal(self.delimiter)}, quote = '\"', escape = '\"', comment = '', "
                f"skip = {self.title_line_count}, header = {self.has_header}, strict_mode = true)"
            )
            yield stack.enter_context(open_query(query))


class _CsvFile(NamedTuple):
    path: str
    header: CsvHeader
    dialect: _CsvDialect

    def enable_normalization(self) -> _CsvFile:
        return self._replace(dialect=replace(self.dialect, normalizes=True))

    def find_line_number(self, row_number: int) -> int:
        """Return the line on which a row starts. Both numbers count from 1."""
        skipped_count = self.header.line_index + self.header.line_count
        consumed_count = 0
        with open_decoded(self.path, self.dialect.encoding) as lines:
            row_lines = itertools.islice(lines, skipped_count, None)
            for fields, line_count in split_records(row_lines, self.header.delimiter):
                row_number -= len(self.header.names) == 1 or len(fields) > 1  # DuckDB skips blank lines
                if not row_number:
                    break
                consumed_count = line_count
        return skipped_count + consumed_count + 1


class _RowCheck(NamedTuple):
    """A SQL condition that rejects a row.

    A check with a `footer_condition` applies only if the last row alone meets `condition`, and meets both.
    """

    condition: str
    message: str
    footer_condition: str | None = None
    min_row_count: int = 1  # a smaller file is not checked

    @property
    def match_count(self) -> str:
        return f"count(CASE WHEN {self.condition} THEN 1 END)"

    def may_reject(self, statistics: dict[str, Any]) -> bool:
        """Return whether a file with these aggregates can have a row that the check rejects."""
        match_count = statistics[self.match_count]
        is_match = match_count == 1 if self.footer_condition else bool(match_count)
        return is_match and statistics["count(*)"] >= self.min_row_count


def open_csv(path: str, options: ReadOptions) -> DataFile:
    """Read a file once, to validate its rows and to infer its column types."""
    file = _read_dialect(path, options)
    if file is None:
        return DataFile(path, pa.schema([]), [])
    if not file.dialect.normalizes:
        # The strict parser rejects mixed line endings and lines of spaces, which a normalized copy does not have.
        with contextlib.suppress(ParseError):
            return _inspect_files([file], options)[0]
    try:
        return _inspect_files([file.enable_normalization()], options)[0]
    except ParseError as error:
        raise InputError(
            f"{path} cannot be read as CSV: {error}. Give every row {len(file.header.names)} fields, separated by "
            f'{file.header.delimiter!r}. Quote a field that holds the delimiter or a ", and write that " twice.'
        ) from None


def open_csv_batch(paths: Sequence[str], options: ReadOptions) -> Iterator[DataFile]:
    """Yield what `open_csv` would return, with one query for all files of a layout. Doubtful files are omitted."""
    groups = defaultdict(list)
    for path in paths:
        with contextlib.suppress(InputError):
            if file := _read_dialect(path, options):
                id_columns = tuple(_get_id_names(file.header, options))
                groups[file.dialect, get_compression(path), id_columns].append(file)
    for files in groups.values():
        try:
            yield from _inspect_files(files, options)
        except (ParseError, InputError):
            for subgroup in _separate_irregular_files(files):
                with contextlib.suppress(ParseError, InputError):
                    yield from _inspect_files(subgroup, options)


def _read_dialect(path: str, options: ReadOptions) -> _CsvFile | None:
    """Read the header of a file. Return None if it has only blank lines."""
    header = read_header(path, options)
    if header is None:
        return None
    dialect = _CsvDialect(
        encoding=options.encoding,
        delimiter=header.delimiter,
        column_count=len(header.names),
        title_line_count=header.line_index,
        has_header=header.line_count > 0,
        is_padded=header.is_padded,
        normalizes=header.line_index > 0 or not is_utf8(options.encoding),
    )
    if not dialect.normalizes:
        check_compressed_stream(path)
    return _CsvFile(path, header, dialect)


def _separate_irregular_files(files: list[_CsvFile]) -> list[list[_CsvFile]]:
    """Return the files that parse as they are, and the others with normalization enabled, as non-empty groups."""
    regular_files = []
    irregular_files = []
    for file in files:
        try:
            with file.dialect.open_relation([file.path]) as relation:
                relation.aggregate("count(*)").fetchall()
            regular_files.append(file)
        except (ParseError, InputError):
            irregular_files.append(file.enable_normalization())
    return [group for group in (regular_files, irregular_files) if group]


def _get_id_names(header: CsvHeader, options: ReadOptions) -> dict[str, str]:
    """Return the name of each SQL column that holds ids."""
    return {f"c{index}": name for index, name in enumerate(header.names) if name.lower() in options.id_names}


def _inspect_files(files: list[_CsvFile], options: ReadOptions) -> list[DataFile]:
    """Validate the rows and infer each file's column types, in one aggregation.

    The files have the same dialect and id columns. An invalid row raises `InputError` if there is one file. Among
    several, a file that may have an invalid row is omitted.
    """
    names = {f"c{index}": name for index, name in enumerate(files[0].header.names)}
    id_names = _get_id_names(files[0].header, options)
    null_values = (*_NULL_MARKERS, *_AMBIGUOUS_NULL_MARKERS) if options.null_values is None else options.null_values
    values = {column: replace_with_null(column, null_values) for column in names}
    type_tests = {column: get_type_tests(f"{column}_value", column in id_names) for column in names}
    word_tests = {column: f"bool_or({column}_value >= 'A')" for column in names if column not in id_names}
    checks = _get_row_checks(names, id_names, {name.lower() for file in files for name in file.header.names})

    def describe_file(file: _CsvFile, statistics: dict[str, Any]) -> DataFile:
        columns = []
        for column, name in zip(names, file.header.names, strict=True):
            data_type = choose_type(type_tests[column], statistics)
            has_words = data_type == pa.string() and column in word_tests and statistics[word_tests[column]]
            keeps_ambiguous_markers = has_words and options.null_values is None
            expression = replace_with_null(column, _NULL_MARKERS) if keeps_ambiguous_markers else values[column]
            columns.append(TextColumn(name, data_type, expression))
        return create_data_file(file.path, file.dialect, columns, statistics["count(*)"] or 0)

    data_files = []
    with files[0].dialect.open_relation([file.path for file in files]) as relation:
        rows = relation.project(", ".join(["*", *(f"{value} AS {column}_value" for column, value in values.items())]))
        aggregates = [test for tests in type_tests.values() for test in tests.values()]
        aggregates += ["count(*)", *word_tests.values(), *(check.match_count for check in checks)]
        for file, statistics in zip(files, compute_aggregates(rows, aggregates, len(files)), strict=True):
            matched_checks = [check for check in checks if check.may_reject(statistics)]
            if len(files) == 1:
                _reject_invalid_row(file, rows, matched_checks, statistics["count(*)"])
            if len(files) == 1 or not matched_checks:
                data_files.append(describe_file(file, statistics))
    return data_files


def _reject_invalid_row(file: _CsvFile, rows: duckdb.DuckDBPyRelation, checks: list[_RowCheck], row_count: int) -> None:
    for check in checks:
        matches = rows.project("*, row_number() OVER () AS number").filter(check.condition)
        if check.footer_condition:
            matches = matches.filter(f"number = {row_count} AND {check.footer_condition}")
        for (row_number,) in matches.project("number").limit(1).fetchall():
            raise InputError(f"Line {file.find_line_number(row_number)} of {file.path} {check.message}")


def _get_row_checks(names: dict[str, str], id_names: dict[str, str], header_names: set[str]) -> list[_RowCheck]:
    """Return the checks for rows that parse but are corrupt.

    `names` and `id_names` map SQL columns to their names. A row with `header_names` as its ids repeats the header.
    """
    checks = []
    for column, name in names.items():
        break_counts = [f"strlen({column}) - strlen(replace({column}, chr({code}), ''))" for code in (10, 13)]
        condition = f"strlen({column}) > {MAX_LINE_BREAKS} AND greatest({', '.join(break_counts)}) > {MAX_LINE_BREAKS}"
        checks.append(
            _RowCheck(condition, f"has over {MAX_LINE_BREAKS} line breaks in {name!r}. {_STRAY_QUOTE_REMEDY}")
        )
    for column, name in id_names.items():
        checks += [
            _RowCheck(
                f"contains({column}, chr(10)) OR contains({column}, chr(13))",
                f"has a line break in the id column {name!r}. {_STRAY_QUOTE_REMEDY}",
            ),
            _RowCheck(
                f"contains({column}, '+') AND regexp_full_match({column}, ' *-?[0-9]([.,][0-9]+)?[Ee][+][0-9]+')",
                f"has an id in scientific notation in {name!r}. A spreadsheet rounds long numbers in this way, which "
                "merges different ids. Export the file again from its source, with that column as text.",
            ),
            _RowCheck(
                f"contains({column}, chr(65533))",
                f"has the replacement character U+FFFD in the id column {name!r}, so an earlier program decoded it "
                "wrongly. Export the file again, or read the original with input.encoding.",
            ),
        ]
    if not id_names:
        return checks
    header_literals = ", ".join(map(quote_literal, sorted(header_names)))
    min_length = min(map(len, id_names.values()))
    is_header = " AND ".join(
        f"CASE WHEN strlen({column}) >= {min_length} AND {column} NOT BETWEEN '0' AND ':' "
        f"THEN list_contains([{header_literals}], lower(trim({column}, ' \"' || chr(65279)))) END"
        for column in id_names
    )
    remedy = "Delete that line. If the file's only header is on it, use --set input.column_names= instead."
    checks.append(_RowCheck(is_header, f"repeats the header. {remedy}"))
    if len(names) > 1:
        is_total = "c0 >= 'A' AND regexp_full_match(c0, '(?i)((grand |sub)?totals?|sum):? *')"
        has_empty_field = " OR ".join(f"{column} IS NULL" for column in names)
        text_ids = [
            f"CASE WHEN {column}_value >= 'A' THEN true "
            f"ELSE TRY_CAST(coalesce({column}_value, '0') AS DOUBLE) IS NULL END"
            for column in id_names
        ]
        message = "is a footer, such as a row of totals, and not a row of the table. Delete that line."
        checks.append(_RowCheck(is_total, message, "true"))
        checks += [
            _RowCheck(is_text, message, f"({has_empty_field})", _MIN_ROWS_ABOVE_FOOTER + 1) for is_text in text_ids
        ]
    return checks

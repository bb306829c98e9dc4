"""JSON Lines files: one object on each line."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lfm_spark import compat
from lfm_spark.errors import InputError
from lfm_spark.storage.sources.decoding import open_normalized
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

# The numeric and boolean types of json_group_structure. Its other scalars are read as text.
_NESTED_TYPES = {"UBIGINT": "BIGINT", "HUGEINT": "BIGINT", "BIGINT": "BIGINT", "DOUBLE": "DOUBLE", "BOOLEAN": "BOOLEAN"}


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _format_type(structure: Any) -> str:
    """Return the SQL type for a part of the result of `json_group_structure`."""
    if isinstance(structure, list):
        return f"{_format_type(structure[0])}[]"
    if isinstance(structure, dict):
        fields = ", ".join(f"{_quote_name(name)} {_format_type(child)}" for name, child in structure.items())
        return f"STRUCT({fields})"
    return _NESTED_TYPES.get(structure, "VARCHAR")


@dataclass(frozen=True)
class _JsonDialect:
    """`sql_types` holds each key with its SQL type. If it is None, each line is one value of the column `json`."""

    encoding: str
    sql_types: tuple[tuple[str, str], ...] | None = None

    @contextlib.contextmanager
    def open_relation(self, paths: Sequence[str]) -> Iterator[duckdb.DuckDBPyRelation]:
        try:
            with (
                open_normalized(paths, self.encoding) as normalized_paths,
                open_query(self._format_query(normalized_paths)) as relation,
            ):
                yield relation
        except ParseError as error:
            reason = str(error).replace(f' in file "{normalized_paths[0]}"', "")
            reason = reason.replace(" in line ", " near line ")  # it may be off by one
            raise _create_format_error(paths[0], reason) from None

    def _format_query(self, paths: Sequence[str]) -> str:
        select = f"SELECT *, {FILE_INDEX}" if len(paths) > 1 else "SELECT *"
        arguments = format_file_arguments(paths)
        if self.sql_types is None:
            return f"{select} FROM read_ndjson_objects({arguments})"
        fields = ", ".join(f"{quote_literal(name)}: {quote_literal(sql_type)}" for name, sql_type in self.sql_types)
        options = f"format = 'newline_delimited', records = true, columns = {{{fields}}}"
        return f"{select} FROM read_json({arguments}, {options})"


def _create_format_error(path: str, reason: str) -> InputError:
    return InputError(f"{path} cannot be read as JSON Lines: {reason}. Write one JSON object on each line.")


def open_jsonl(path: str, options: ReadOptions) -> DataFile:
    """Read the keys and types of all the objects. Strings stay text, and numbers are typed as in a CSV file."""
    (structure,) = _read_structures([path], options.encoding)
    if structure is None:
        return DataFile(path, pa.schema([]), [])
    return _inspect_files([path], *_parse_structure(path, structure, options), options)[0]


def open_jsonl_batch(paths: Sequence[str], options: ReadOptions) -> Iterator[DataFile]:
    """Yield what `open_jsonl` would return, with one query for all files of a layout. Doubtful files are omitted."""
    groups = defaultdict(list)
    try:
        for path, structure in zip(paths, _read_structures(paths, options.encoding), strict=True):
            if structure and f'"{FILE_INDEX}"' not in structure.lower():  # such a key hides the virtual column
                groups[_parse_structure(path, structure, options)].append(path)
        for (dialect, untyped_names), group in groups.items():
            yield from _inspect_files(group, dialect, untyped_names, options)
    except InputError:
        return


def _read_structures(paths: Sequence[str], encoding: str) -> list[str | None]:
    """Return the result of `json_group_structure` for each file, or None if it has no rows."""
    expression = "json_group_structure(json)"
    with _JsonDialect(encoding).open_relation(paths) as relation:
        file_statistics = compute_aggregates(relation, ["count(*)", expression], len(paths))
    return [statistics[expression] if statistics["count(*)"] else None for statistics in file_statistics]


def _parse_structure(path: str, structure_text: str, options: ReadOptions) -> tuple[_JsonDialect, tuple[str, ...]]:
    """Return the dialect of a file, and the keys whose scalars are not strings, so that their types are inferred."""
    structure = json.loads(structure_text)
    if not isinstance(structure, dict):
        raise _create_format_error(path, "a line holds an array, a scalar or no keys")
    sql_types = {
        name: "VARCHAR" if isinstance(child, str) else _format_type(child) for name, child in structure.items() if name
    }
    untyped_names = tuple(name for name in sql_types if sql_types[name] == "VARCHAR" and structure[name] != "VARCHAR")
    return _JsonDialect(options.encoding, tuple(sql_types.items())), untyped_names


def _inspect_files(
    paths: list[str], dialect: _JsonDialect, untyped_names: tuple[str, ...], options: ReadOptions
) -> list[DataFile]:
    """Infer each file's types of the keys `untyped_names`, in one aggregation."""
    values = {name: _quote_name(name) for name, _ in dialect.sql_types or ()}
    values |= {name: replace_with_null(values[name], ["NaN"]) for name in untyped_names}
    type_tests = {name: get_type_tests(values[name], name.lower() in options.id_names) for name in untyped_names}
    with dialect.open_relation(paths) as relation:
        types = dict(zip(values, compat.open_arrow_reader(relation.limit(0), 1).schema.types, strict=False))
        tests = [test for column_tests in type_tests.values() for test in column_tests.values()]
        file_statistics = compute_aggregates(relation, ["count(*)", *tests], len(paths))
    data_files = []
    for path, statistics in zip(paths, file_statistics, strict=True):
        types |= {name: choose_type(column_tests, statistics) for name, column_tests in type_tests.items()}
        columns = [TextColumn(name, types[name], values[name]) for name in values]
        data_files.append(create_data_file(path, dialect, columns, statistics["count(*)"] or 0))
    return data_files

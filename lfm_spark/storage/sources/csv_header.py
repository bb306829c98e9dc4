"""The header of a CSV file: its line, its delimiter and its column names."""

from __future__ import annotations

import csv
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.decoding import create_encoding_error, get_extension, open_decoded
from lfm_spark.storage.sources.options import ReadOptions

_DELIMITERS = (",", "\t", ";", "|", "::", " ")
_SINGLE_COLUMN_DELIMITERS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_ID_PATTERN = re.compile(r"[^\s#]\S*(?<!:)")  # unlike a title: one word, and not a comment or a label
_MAX_HEADER_LINE = 100
_MAX_LINE_CHARACTERS = 1 << 21
_UNIT_SEPARATOR = "\x1f"  # replaces the delimiter, since the csv module takes only one character


@dataclass(frozen=True)
class CsvHeader:
    """`line_index` is the number of lines above the header, which spans `line_count` lines: 0 if the file has none."""

    names: list[str]
    delimiter: str
    line_index: int
    line_count: int
    is_padded: bool = False  # a space follows each delimiter, and is not part of the next field


def split_records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Yield each record's fields and the number of lines consumed so far. Stop at a field that is too long."""
    reader = csv.reader((line.replace(delimiter, _UNIT_SEPARATOR) for line in lines), delimiter=_UNIT_SEPARATOR)
    try:
        for fields in reader:
            yield [field.replace(_UNIT_SEPARATOR, delimiter).strip() for field in fields], reader.line_num
    except csv.Error:
        return


def read_header(path: str, options: ReadOptions) -> CsvHeader | None:
    """Return the header, or None for a file of blank lines. It is the first line that names an id column."""
    with open_decoded(path, options.encoding) as text:
        lines = list(itertools.islice(iter(lambda: text.readline(_MAX_LINE_CHARACTERS), ""), _MAX_HEADER_LINE))
    if not any(map(str.strip, lines)):
        if len(lines) == _MAX_HEADER_LINE:
            raise InputError(f"{path} starts with {_MAX_HEADER_LINE} blank lines. Delete them.")
        return None
    if "\0" in lines[0]:
        raise create_encoding_error(path, options.encoding)
    extension_delimiter = _SINGLE_COLUMN_DELIMITERS.get(get_extension(path), ",")
    delimiters = [options.delimiter] if options.delimiter else list(dict.fromkeys([extension_delimiter, *_DELIMITERS]))
    if options.column_names:
        return _match_column_names(path, lines, delimiters, list(options.column_names))
    header = _find_id_header(lines, delimiters, options.id_names)
    if header:
        _check_title(path, lines, header, options.id_names)
    else:
        header = _find_widest_line(lines, delimiters)
        _check_is_header(path, lines, header, options)
    return replace(header, names=_deduplicate_names(header.names))


def _split_line(lines: list[str], line_index: int, delimiter: str) -> CsvHeader:
    names, line_count = next(split_records(lines[line_index:], delimiter), ([], 1))
    unquoted_text = re.sub(r'"[^"]*"', "x", lines[line_index])
    is_padded = len(names) > 1 and unquoted_text.count(delimiter + " ") == len(names) - 1
    return CsvHeader(names, delimiter, line_index, line_count, is_padded)


def _split_lines(lines: list[str], indices: Iterable[int], delimiters: list[str]) -> Iterator[list[CsvHeader]]:
    """Yield the candidate headers of each line in `indices`, one per delimiter. Comment lines come last."""
    for index in sorted(indices, key=lambda index: bool(re.match(r"#(?![,;|\t])", lines[index]))):
        yield [_split_line(lines, index, delimiter) for delimiter in delimiters]


def _find_id_header(lines: list[str], delimiters: list[str], id_names: set[str]) -> CsvHeader | None:
    def count_ids(header: CsvHeader) -> int:
        return len(id_names.intersection(map(str.lower, header.names)))

    may_name_id = re.compile("|".join(['"', *map(re.escape, id_names)])).search  # a quoted field may span lines
    indices = [index for index, line in enumerate(lines) if may_name_id(line.lower())]
    # A title can mention an id column between spaces, so the space is tried only when no other delimiter fits.
    for tried_delimiters in (delimiters[:-1] or delimiters, delimiters):
        for candidates in _split_lines(lines, indices, tried_delimiters):
            header = max(candidates, key=lambda candidate: (count_ids(candidate), len(candidate.names)))
            if count_ids(header):
                return header
    return None


def _find_widest_line(lines: list[str], delimiters: list[str]) -> CsvHeader:
    """Return the first line with the most fields, for a file in which no line names an id column."""
    indices = [index for index, line in enumerate(lines) if line.strip()]
    candidates = itertools.chain.from_iterable(_split_lines(lines, indices, delimiters))
    return max(candidates, key=lambda line: (len(line.names) > 1, line.delimiter != " ", sum(map(bool, line.names))))


def _match_column_names(path: str, lines: list[str], delimiters: list[str], names: list[str]) -> CsvHeader:
    line_index = next(index for index, line in enumerate(lines) if line.strip())
    for delimiter in delimiters:
        first_row = _split_line(lines, line_index, delimiter)
        if len(first_row.names) == len(names):
            return replace(first_row, names=names, line_count=0)
    raise InputError(
        f"input.column_names has {len(names)} names, but line {line_index + 1} of {path} does not have {len(names)} "
        "fields. Name every column, or set input.delimiter. For a file with a header, use --set input.column_names=."
    )


def _check_title(path: str, lines: list[str], header: CsvHeader, id_names: set[str]) -> None:
    """Reject a line above the header that has the form of a row, since it would be lost."""
    id_indices = [index for index, name in enumerate(header.names) if name.lower() in id_names]
    for line_index in range(header.line_index):
        fields = _split_line(lines[: header.line_index], line_index, header.delimiter).names
        if len(fields) == len(header.names) and all(_ID_PATTERN.fullmatch(fields[index]) for index in id_indices):
            raise InputError(
                f"{path} has a row on line {line_index + 1}, above its header on line {header.line_index + 1}. "
                "Move the header to the top, or delete the lines above it."
            )


def _check_is_header(path: str, lines: list[str], header: CsvHeader, options: ReadOptions) -> None:
    """Reject a first line that holds data: a field has a digit, or occurs again in its column."""
    rows = [fields for fields, _ in split_records(lines[header.line_index :], header.delimiter)]
    has_repeat = any(name and name == field for row in rows[1:] for name, field in zip(header.names, row, strict=False))
    if not options.id_columns or not (has_repeat or re.search(r"\d", "".join(header.names))):
        return
    if options.is_auxiliary:
        remedy = "Add a header line that names its columns."
    else:
        names = _deduplicate_names([*options.id_columns, *map(_suggest_name, header.names[len(options.id_columns) :])])
        setting = shlex.quote(f"input.column_names={','.join(names)}")
        remedy = (
            f"If it has no header, name its columns in their order, for example with --set {setting} "
            "(or else name the header's id columns in columns.user and columns.item)."
        )
    raise InputError(
        f"{path} has no header with the column {' or '.join(map(repr, options.id_columns))}: "
        f"line {header.line_index + 1} holds {', '.join(header.names)[:200]!r}. {remedy}"
    )


def _suggest_name(value: str) -> str:
    if re.match(r"\d{9}|\d{4}-\d\d-\d\d", value):
        return "timestamp"
    return "rating" if re.fullmatch(r"\d(\.\d+)?", value) else ""


def _deduplicate_names(names: list[str]) -> list[str]:
    """Name unnamed columns by their index, and add a suffix to a repeated name."""
    unique_names: dict[str, str] = {}
    for index, name in enumerate(names):
        base = name or f"column{index}"
        candidates = itertools.chain([base], (f"{base}_{suffix}" for suffix in itertools.count(1)))
        unique_name = next(candidate for candidate in candidates if candidate.lower() not in unique_names)
        unique_names[unique_name.lower()] = unique_name
    return list(unique_names.values())

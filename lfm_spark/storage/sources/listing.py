"""Expansion of a path or a glob to data files and their Hive partition values."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from urllib.parse import unquote

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.formats import has_file_extension
from lfm_spark.storage.sources.read_errors import create_unreadable_path_error

DELTA_LOG = "_delta_log"
TABLE_FORMAT_DIRECTORIES = (DELTA_LOG, ".hoodie", "metadata")  # directories that may identify a table format
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_catalog_name(text: str) -> bool:
    """Return whether `text` has the form of a catalog name, such as db.table."""
    return bool(re.fullmatch(r"[A-Za-z_]\w*(\.\w+){1,2}", text)) and not has_file_extension(text)


def is_hidden(name: str) -> bool:
    """Return whether Spark would skip a file or directory as a writer's metadata or incomplete output."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")


def create_missing_path_error(text: str) -> InputError:
    description = "path or catalog table" if is_catalog_name(text) else "path"
    return InputError(
        f"The {description} {text} does not exist. Check its spelling, and that the upstream job has run."
    )


def create_empty_path_error(text: str) -> InputError:
    return InputError(f"{text} is empty: it holds no data files. Check that the upstream job has written it.")


def reject_table_format(directory: str, children: list[str], list_names: Callable[[str], list[str]]) -> None:
    """Raise if `directory` is a Delta, Iceberg or Hudi table, whose data files include deleted rows."""
    if DELTA_LOG in children:
        raise InputError(
            f"{directory} is a Delta table, whose files include deleted rows. Give exactly that directory as a "
            "path of its own, with no glob, and choose rows with input.where."
        )
    metadata_names = list_names(f"{directory}/metadata") if "metadata" in children else []
    is_iceberg = any(".metadata.json" in name for name in metadata_names)
    if is_iceberg or ".hoodie" in children:
        description = "an Iceberg" if is_iceberg else "a Hudi"
        raise InputError(
            f"{directory} is {description} table, whose files include deleted rows. Register "
            "it in Spark's catalog, and give its name, such as db.table, in place of the path."
        )


def parse_partitions(path: str, root: str) -> dict[str, str | None]:
    """Parse the key=value directories between `root` and a file, and those that `root` itself ends with."""
    directories = PurePosixPath(path).parent.parts
    start = min(len(PurePosixPath(root).parts), len(directories))
    while start and "=" in directories[start - 1]:
        start -= 1
    pairs = (directory.split("=", 1) for directory in directories[start:] if "=" in directory[1:])
    return {unquote(key): None if value in ("", _NULL_PARTITION) else unquote(value) for key, value in pairs}


def _list_names(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _expand_braces(pattern: str) -> list[str]:
    """Return the patterns that each {a,b} expands to."""
    if not (braces := re.search(r"\{([^{}]*)\}", pattern)):
        return [pattern]
    prefix = pattern[: braces.start()]
    suffix = pattern[braces.end() :]
    return [expanded for choice in braces[1].split(",") for expanded in _expand_braces(prefix + choice + suffix)]


def _expand_glob(text: str) -> list[str]:
    if os.path.exists(text):
        return [text]
    patterns = _expand_braces(re.sub(r"\\(.)", lambda escaped: glob.escape(escaped[1]), text.replace("[^", "[!")))
    matches = sorted({match for pattern in patterns for match in glob.glob(pattern, recursive=True)})
    if not matches:
        raise create_missing_path_error(text)
    return matches


def _walk_files(path: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Yield the non-empty files at or below `path`. Symbolic links are followed, unless they form a cycle."""
    try:
        if not os.path.isdir(path):
            if os.path.getsize(path):
                yield path
            return
        real_path = os.path.realpath(path)
        children = sorted(os.listdir(path))
    except OSError as error:
        raise create_unreadable_path_error(path, error) from None
    if real_path not in ancestors:
        reject_table_format(path, children, _list_names)
        for name in children:
            if not is_hidden(name):
                yield from _walk_files(os.path.join(path, name), ancestors | {real_path})


def list_files(text: str) -> dict[str, dict[str, str | None]]:
    """Return the data files of a local file, directory or glob, each with its partition values."""
    matches = _expand_glob(text)
    literal_prefix = text if matches == [text] else os.path.dirname(re.split(r"[*?\[{]", text)[0])
    root = PurePosixPath(os.path.abspath(literal_prefix))
    paths = [PurePosixPath(os.path.abspath(match)) for match in matches]
    visible_paths = [path for path in paths if not any(map(is_hidden, path.parts[len(root.parts) :]))]
    files = [file for path in visible_paths for file in _walk_files(str(path), frozenset())]
    real_paths = {PurePosixPath(os.path.realpath(path)) for path in (*matches, *files)}
    for directory in sorted({str(directory) for path in (*paths, *real_paths) for directory in path.parents}):
        markers = [name for name in TABLE_FORMAT_DIRECTORIES if os.path.isdir(os.path.join(directory, name))]
        reject_table_format(directory, markers, _list_names)
    if not files:
        raise create_empty_path_error(text)
    return {file: parse_partitions(file, str(root)) for file in files}

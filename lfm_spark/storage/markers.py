"""Marker files, which hold a table's metadata and identify it as managed: written by lfm-spark.

The metadata is in the names of empty files beside `_SUCCESS`, because Polars and DuckDB would try to read any other
file: `_RUN_<run id>`, `_PARTS_<the id in the data files' names>`, `_LISTS_*`, `_COUNT_*` and `_NOTE_*`.
"""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

from lfm_spark.errors import InputError
from lfm_spark.storage.paths import StoragePath

SIGNATURE = "written by lfm-spark"  # near the start of every document that lfm-spark writes
RUN_ID_PATTERN = re.compile(r"\d{8}T\d{6}-[0-9a-f]{8}")
TableMetadata = dict[str, int | str]
_METADATA_MARKER = re.compile(r"_(LISTS|COUNT|NOTE)_.*")
_MANAGED_FILE = re.compile(r"_SUCCESS|_(RUN|PARTS|LISTS|COUNT|NOTE)_.*|model\.json")
_COMMITTER_FILE = re.compile(
    r"_temporary|_(started|committed)_\w+|__magic.*|\.spark-staging-.*|_(common_)?metadata|.*_\$folder\$"
)
_MODEL_TABLES = ("users", "items", "history", "blend", "present_users")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def mark_data_files(table: StoragePath, files: Sequence[str]) -> None:
    """Mark data files as managed, and delete Hadoop's checksum files, which Polars and DuckDB fail to read."""
    for name in table.list_names():
        if name.endswith(".crc"):
            (table / name).delete()
    for write_id in {match[0] if (match := _UUID.search(name)) else name for name in files}:
        (table / f"_PARTS_{write_id}").write_text()


def mark_complete(table: StoragePath, run_id: str) -> None:
    """Mark a directory as managed and complete. This truncates a `_SUCCESS` that holds a committer's report."""
    (table / f"_RUN_{run_id}").write_text()
    (table / "_SUCCESS").write_text()


def read_run_id(table: StoragePath) -> str | None:
    """Return the id of the run that wrote the table."""
    return next((name.removeprefix("_RUN_") for name in table.list_names() if name.startswith("_RUN_")), None)


def read_metadata_markers(table: StoragePath) -> TableMetadata:
    table_metadata: TableMetadata = {}
    for name in table.list_names():
        if match := re.fullmatch(r"_LISTS_([a-z]+)_(\d+)", name):
            table_metadata |= {"scope": match[1], "users": int(match[2])}
        elif match := re.fullmatch(r"_COUNT_(\w+)-(-?\d+)", name):
            table_metadata[match[1]] = int(match[2])
        elif match := re.fullmatch(r"_NOTE_(\w+)-(.*)", name):
            table_metadata[match[1]] = unquote(match[2])
    return table_metadata


def format_marker_names(metadata: Mapping[str, int | str]) -> set[str]:
    values = dict(metadata)
    names = set()
    if values.get("scope") in ("all", "some") and "users" in values:
        names.add(f"_LISTS_{values.pop('scope')}_{values.pop('users')}")
    for key, value in values.items():
        names.add(f"_NOTE_{key}-{quote(value, safe='')}" if isinstance(value, str) else f"_COUNT_{key}-{int(value)}")
    return names


def write_metadata_markers(table: StoragePath, updates: Mapping[str, int | str]) -> None:
    """Merge `updates` into the table's metadata. Keys must be identifiers, and values short enough for a file name."""
    metadata = read_metadata_markers(table) | dict(updates)
    for name in filter(_METADATA_MARKER.fullmatch, table.list_names()):
        (table / name).delete()
    for name in sorted(format_marker_names(metadata)):
        (table / name).write_text()


def has_signature(file: StoragePath) -> bool:
    """Return whether `file` is a document, such as a report, that lfm-spark wrote."""
    return not file.is_link() and not file.is_directory() and SIGNATURE in file.read_text()[:400]


def list_data_files(table: StoragePath) -> list[StoragePath]:
    return [file for file in table.list_children() if file.name.startswith("part-")]


def list_committer_files(table: StoragePath) -> list[StoragePath]:
    """Return what Spark's committers left in the table, which includes task attempts and footer summaries."""
    return [path for path in table.list_children() if _COMMITTER_FILE.fullmatch(path.name)]


def _strip_checksum_affixes(name: str) -> str:
    return re.sub(r"^\.(.*)\.crc$", r"\1", name)


def _find_unmanaged_ml_metadata(directory: StoragePath) -> StoragePath | None:
    """Return an unmanaged file in the metadata that pyspark.ml saves, which is a directory of text part files."""
    if not directory.is_directory():
        return directory
    for child in directory.list_children():
        name = _strip_checksum_affixes(child.name)
        if not (name == "_SUCCESS" or name.startswith("part-") or _COMMITTER_FILE.fullmatch(name)):
            return child
    return None


def find_unmanaged_file(table: StoragePath) -> StoragePath | None:
    """Return a path at or below `table` that lfm-spark did not write, or None."""
    if table.is_link() or not table.is_directory():
        return table if table.is_link() or table.exists() else None
    names = table.list_names()
    if not any(name.startswith("_RUN_") for name in names):
        return table / names[0] if names else None
    write_ids = [name.removeprefix("_PARTS_") for name in names if name.startswith("_PARTS_")]
    for child in table.list_children():
        name = _strip_checksum_affixes(child.name)
        is_managed_part = name.startswith("part-") and any(write_id in name for write_id in write_ids)
        if child.is_link():
            return child
        if is_managed_part or _MANAGED_FILE.fullmatch(name) or _COMMITTER_FILE.fullmatch(name):
            continue
        if name in _MODEL_TABLES:
            unmanaged_file = find_unmanaged_file(child)
        else:
            unmanaged_file = _find_unmanaged_ml_metadata(child) if name == "metadata" else child
        if unmanaged_file:
            return unmanaged_file
    return None


def is_deletable_table(table: StoragePath) -> bool:
    return not table.is_read_only() and not find_unmanaged_file(table)


def reject_symlink(path: StoragePath) -> None:
    if path.is_link():
        raise InputError(
            f"{path} is a symbolic link, and replacing it would leave {path.resolve_links()} stale. "
            "Link the whole output directory instead, or point a link at the published table."
        )


def require_managed_table(table: StoragePath) -> None:
    """Raise `InputError` if replacing `table` would delete a file that lfm-spark did not write."""
    if unmanaged_file := find_unmanaged_file(table):
        reject_symlink(unmanaged_file)
        raise InputError(
            f"{unmanaged_file} was not written by lfm-spark, and replacing {table} would delete it. "
            "Move it away, or choose another output directory."
        )

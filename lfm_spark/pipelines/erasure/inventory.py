"""Listing what an output directory holds."""

from __future__ import annotations

from dataclasses import dataclass, field

from lfm_spark.errors import InputError
from lfm_spark.ranking.present_users import PRESENT_USERS
from lfm_spark.storage.commit import LATEST_POINTER, WORK_DIRECTORY
from lfm_spark.storage.delta import is_managed_delta_table
from lfm_spark.storage.delta_log import DELTA_LOG
from lfm_spark.storage.markers import find_unmanaged_file, has_signature, list_data_files, read_run_id
from lfm_spark.storage.output import ERASURES
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.permissions import list_tree
from lfm_spark.storage.retention import REFUSED_DIRECTORY, REPORTS_DIRECTORY, TABLE_NAMES
from lfm_spark.storage.run_dates import RUN_DATE_PATTERN

_NAMES_WITHOUT_USERS = (WORK_DIRECTORY, LATEST_POINTER, ERASURES, "similar_items", "item_vectors", "monitor")
# The index of the user column. In `predictions`, and in a table that was moved, it is found by name.
_USER_COLUMN_INDICES = dict.fromkeys(TABLE_NAMES, 0) | {"audiences": 1, "predictions": None}
_MODEL_USER_TABLES = ("users", "history", PRESENT_USERS)


@dataclass(frozen=True, eq=False)
class UserTable:
    """A Delta table, or one directory of Parquet files, that may hold user ids."""

    name: str  # of the child of the output directory that contains it
    directory: StoragePath
    files: list[StoragePath]  # in a Delta table, also those of earlier versions
    column_index: int | None
    is_delta: bool = False


@dataclass(frozen=True)
class Inventory:
    """The content of an output directory. Create it with `list_inventory`."""

    tables: list[UserTable] = field(default_factory=list)
    models: list[StoragePath] = field(default_factory=list)
    documents: list[StoragePath] = field(default_factory=list)
    nested_outputs: list[StoragePath] = field(default_factory=list)
    unmanaged_paths: list[StoragePath] = field(default_factory=list)  # outside the tables


def is_output_directory(directory: StoragePath) -> bool:
    return any((directory / name).exists() for name in (WORK_DIRECTORY, ERASURES)) or any(
        _list_managed_directories(directory / name) or is_managed_delta_table(directory / name) for name in TABLE_NAMES
    )


def _list_managed_directories(table: StoragePath) -> list[StoragePath]:
    partitions = [child for child in table.list_children() if RUN_DATE_PATTERN.fullmatch(child.name)]
    return list(filter(read_run_id, partitions or [table]))


def _reject_unmanaged_path(path: StoragePath | None, table: StoragePath) -> None:
    if path:
        raise InputError(
            f"{path} is a symbolic link or was not written by lfm-spark, so users cannot be erased from all of "
            f"{table}. Move it away, and erase them from it yourself."
        )


def list_delta_files(table: StoragePath) -> list[StoragePath]:
    """Return the data files of all versions of a Delta table. Raise InputError for any other Parquet file in it."""
    files = []
    for path in (path for child in table.list_children() if child.name != DELTA_LOG for path in list_tree(child)):
        if path.name.startswith(("part-", "cdc-")):
            files.append(path)
        elif path.name.endswith(".parquet"):
            _reject_unmanaged_path(path, table)
    return files


def _add_parquet_directory(inventory: Inventory, name: str, directory: StoragePath) -> None:
    _reject_unmanaged_path(find_unmanaged_file(directory), directory)
    if (directory / "model.json").exists():
        inventory.models.append(directory)
        tables = [directory / table_name for table_name in _MODEL_USER_TABLES]
        inventory.tables.extend(UserTable(name, table, list_data_files(table), 0) for table in tables)
    else:
        inventory.tables.append(UserTable(name, directory, list_data_files(directory), _USER_COLUMN_INDICES.get(name)))


def _add_documents(inventory: Inventory, path: StoragePath) -> None:
    for file in list_tree(path):
        if file.name.endswith((".html", ".json", ".toml")) and has_signature(file):
            inventory.documents.append(file)
        elif not (file.is_directory() or file.name.endswith(".crc")):
            inventory.unmanaged_paths.append(file)


def list_inventory(root: StoragePath) -> Inventory:
    """List the output directory. Raise InputError for an unmanaged file in a table that may hold users."""
    inventory = Inventory()
    for child in root.list_children():
        if child.name in _NAMES_WITHOUT_USERS:
            continue
        directories = _list_managed_directories(child)
        is_delta = is_managed_delta_table(child)
        if child.is_link() and child.name in TABLE_NAMES:
            _reject_unmanaged_path(child, root)
        elif child.name in (REPORTS_DIRECTORY, REFUSED_DIRECTORY) or not child.is_directory():
            _add_documents(inventory, child)
        elif child.is_link() or not (directories or is_delta or is_output_directory(child)):
            inventory.unmanaged_paths.extend([child] if child.list_names() else [])
        elif is_delta:
            column_index = _USER_COLUMN_INDICES.get(child.name)
            inventory.tables.append(UserTable(child.name, child, list_delta_files(child), column_index, is_delta=True))
        elif not directories:
            inventory.nested_outputs.append(child)
        else:
            for directory in directories:
                _add_parquet_directory(inventory, child.name, directory)
            if child not in directories:
                inventory.unmanaged_paths.extend(path for path in child.list_children() if path not in directories)
    return inventory

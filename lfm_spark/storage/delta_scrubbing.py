"""Removing column values from a Delta table's log. They are optional there, so every version keeps its rows."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lfm_spark.errors import InputError
from lfm_spark.storage.delta_log import DELTA_LOG, get_base_name, read_json_lines
from lfm_spark.storage.file_changes import FileChanges
from lfm_spark.storage.paths import StoragePath

_FILE_ACTIONS = ("add", "remove")
_STATISTICS_FIELDS = ("stats", "stats_parsed")  # with each column's minimum and maximum
_OPERATIONS_WITH_PREDICATES = ("DELETE", "MERGE", "UPDATE")


def require_scrubbable_log(table: StoragePath) -> None:
    """Raise InputError for sidecar files, which cannot be rewritten because their checkpoint records their size."""
    if (table / DELTA_LOG / "_sidecars").list_names():
        raise InputError(
            f"The Delta table {table} has V2 checkpoints, from whose statistics ids cannot be removed. Drop its "
            "feature v2Checkpoint with TRUNCATE HISTORY, or move it away."
        )


def _scrub_action(action: dict[str, Any], live_names: Collection[str]) -> dict[str, Any]:
    for kind in _FILE_ACTIONS:
        if action.get(kind, {}).get("stats") and get_base_name(action[kind]["path"]) not in live_names:
            return {kind: {key: value for key, value in action[kind].items() if key != "stats"}}
    if action.get("commitInfo", {}).get("operation") in _OPERATIONS_WITH_PREDICATES:
        return {"commitInfo": action["commitInfo"] | {"operationParameters": {}}}
    return action


def _scrub_commit(file: StoragePath, live_names: Collection[str]) -> bytes | None:
    """Return the new content of a JSON commit, or None if it is unchanged."""
    actions = read_json_lines(file)
    scrubbed = [_scrub_action(action, live_names) for action in actions]
    return None if scrubbed == actions else "".join(f"{json.dumps(action)}\n" for action in scrubbed).encode()


def _scrub_action_column(actions: pa.StructArray, live_names: Collection[str]) -> pa.StructArray:
    paths = actions.field("path").to_pylist()
    is_removed = np.array([get_base_name(path or "") not in live_names for path in paths], bool)
    live_rows = pa.array(np.arange(len(actions)), mask=is_removed)
    children = [
        actions.field(index).take(live_rows) if field.name in _STATISTICS_FIELDS else actions.field(index)
        for index, field in enumerate(actions.type)
    ]
    return pa.StructArray.from_arrays(children, fields=list(actions.type), mask=actions.is_null())


def _scrub_checkpoint(file: StoragePath, live_names: Collection[str]) -> bytes | None:
    """Return the new content of a Parquet checkpoint, or None if it is unchanged."""
    checkpoint = pq.ParquetFile(pa.BufferReader(file.read_bytes())).read()
    scrubbed = checkpoint
    for index, field in enumerate(checkpoint.schema):
        if field.name in _FILE_ACTIONS:
            actions = _scrub_action_column(checkpoint[index].combine_chunks(), live_names)
            scrubbed = scrubbed.set_column(index, field, actions)
    if scrubbed.equals(checkpoint):
        return None
    sink = pa.BufferOutputStream()
    pq.write_table(scrubbed, sink, store_schema=False)
    return sink.getvalue().to_pybytes()


def scrub_log(table: StoragePath, live_names: Collection[str], changes: FileChanges) -> None:
    """Stage the log without the statistics of the data files outside `live_names`, and without row predicates."""
    log_directory = table / DELTA_LOG
    for file in log_directory.list_children():
        if not file.name[:20].isdigit():
            continue
        if file.name.endswith(".json") and (content := _scrub_commit(file, live_names)):
            changes.get_staging_path(file).write_bytes(content)
        elif file.name.endswith(".parquet") and (content := _scrub_checkpoint(file, live_names)):
            changes.get_staging_path(file).write_bytes(content)
            changes.delete_paths([log_directory / "_last_checkpoint"])  # an optional hint with the checkpoint's size
        elif file.name.endswith(".crc") and "minValues" in file.read_text():  # an optional copy of a version's files
            changes.delete_paths([file])

"""Lowering the stored counts that the gate compares with, so that an erasure is no drop for the next run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from lfm_spark.data.cleaning import REPEATED
from lfm_spark.datasets.loading import collect_item_keys
from lfm_spark.engines.base import Broadcast, Engine
from lfm_spark.pipelines.erasure.user_files import UserFile, find_request_indices, merge_request_indices
from lfm_spark.ranking.model_store import get_id_columns, read_metadata
from lfm_spark.storage.file_changes import FileChanges
from lfm_spark.storage.markers import TableMetadata, format_marker_names, read_metadata_markers
from lfm_spark.storage.paths import StoragePath

_USER_COUNT_KEYS: Sequence[str] = ("users", "asked", "high_users")
_MIN_ITEM_FRACTION = 0.01  # of the catalog. An erasure of fewer pairs is not worth counting the items that it removes.


def lower_list_counts(metadata: TableMetadata, files: Sequence[UserFile]) -> TableMetadata:
    """Return a table's `metadata` without the requested users in its `files`. Only lists have such counts."""
    if "users" not in metadata:
        return metadata
    erased_count = len(merge_request_indices(files))
    counts = {key: max(int(metadata[key]) - erased_count, 0) for key in _USER_COUNT_KEYS if key in metadata}
    if "high_rows" in metadata:
        counts["high_rows"] = int(metadata["high_rows"]) * counts["users"] // max(int(metadata["users"]), 1)
    return metadata | counts


def stage_list_counts(table: StoragePath, files: Sequence[UserFile], changes: FileChanges) -> None:
    """Stage the markers of a Parquet table that `lower_list_counts` changes."""
    metadata = read_metadata_markers(table)
    old_names = format_marker_names(metadata)
    new_names = format_marker_names(lower_list_counts(metadata, files))
    changes.delete_paths(table / name for name in old_names - new_names)
    for name in new_names - old_names:
        changes.get_staging_path(table / name).write_text()


def _count_erased_pairs(users_file: UserFile, requested: Broadcast[pa.Array]) -> int:
    column = users_file.column

    def sum_counts(batches: Iterator[pa.RecordBatch]) -> int:
        return sum(
            int(batch["history_count"].to_numpy()[find_request_indices(batch, column, requested.value) >= 0].sum())
            for batch in batches
        )

    return users_file.table.scan([column.name, "history_count"], sum_counts).sum()


def _compute_item_fraction(
    engine: Engine, model: StoragePath, history_files: Sequence[UserFile], changes: FileChanges
) -> float:
    """Return the fraction of the history's items that remain in its staged version."""
    item = get_id_columns(read_metadata(model)).item

    def count_items(paths: list[StoragePath]) -> int:
        table = engine.read_table(list(map(str, paths)))
        return len(collect_item_keys(table, replace(item, name="item"), "The model's history"))

    new_paths = [changes.get_staging_path(file.path) if file.erased_row_count else file.path for file in history_files]
    return count_items(new_paths) / max(count_items([file.path for file in history_files]), 1)


def stage_model_counts(
    engine: Engine, model: StoragePath, files: Sequence[UserFile], requested: Broadcast[pa.Array], changes: FileChanges
) -> None:
    """Stage `model.json`, in the format that it has, with the counts that remain of the model's rewritten `files`."""
    users_files = [file for file in files if file.path.parent.name == "users" and file.erased_row_count]
    history_files = [file for file in files if file.path.parent.name == "history"]
    if not users_files:
        return
    staged = changes.get_staging_path(model / "model.json")
    content = json.loads((staged if staged.exists() else model / "model.json").read_text())
    erased_user_count = sum(file.erased_row_count for file in users_files)
    erased_pair_count = sum(_count_erased_pairs(file, requested) for file in users_files)
    user_fraction = 1 - erased_user_count / max(content["users"], erased_user_count)
    pair_fraction = 1 - erased_pair_count / max(content["pairs"], erased_pair_count, 1)
    row_fraction = pair_fraction
    item_fraction = 1.0
    if row_count := sum(file.row_count for file in history_files):
        row_fraction = min(1 - sum(file.erased_row_count for file in history_files) / row_count, pair_fraction)
        if erased_pair_count >= _MIN_ITEM_FRACTION * content["items"]:
            item_fraction = _compute_item_fraction(engine, model, history_files, changes)
    fractions_by_suffix = {
        ("users", "user matches"): user_fraction,
        ("items", "item matches"): item_fraction,
        ("pairs",): pair_fraction,
        ("usable input rows", REPEATED): row_fraction,
    }
    for counts in (content.get("gate", {}).get("references", {}), content["rows"]):
        for suffixes, fraction in fractions_by_suffix.items():
            counts |= {key: round(count * fraction) for key, count in counts.items() if key.endswith(suffixes)}
    content.get("gate", {}).pop("newest_user_timestamps", None)  # they may be the erased users'
    content |= {"users": round(content["users"] * user_fraction), "pairs": round(content["pairs"] * pair_fraction)}
    staged.write_text(json.dumps(content, indent=2))

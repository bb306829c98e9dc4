"""Stored models: Parquet tables and a JSON file. docs/formats.md describes formats 1 to 3."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING

import pyarrow.compute as pc

from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.profile import InputProfile
from lfm_spark.datasets.loading import collect_table
from lfm_spark.engines.base import Engine
from lfm_spark.engines.writing import write_table
from lfm_spark.errors import InputError
from lfm_spark.models.factors import (
    Factors,
    FileManifest,
    create_incomplete_model_error,
    parallelize_table,
    read_embeddings,
    read_model_table,
    write_factors,
)
from lfm_spark.models.grid import Grid
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.metadata import FORMAT_VERSION, ModelMetadata
from lfm_spark.ranking.history_store import read_history, write_history
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.storage.markers import mark_complete
from lfm_spark.storage.output import read_published
from lfm_spark.storage.paths import StoragePath

if TYPE_CHECKING:
    from lfm_spark.features.blend import Blend


def read_blend(factors: Factors, directory: StoragePath, metadata: ModelMetadata) -> Blend | None:
    """Read the blend, if the model has one, with its rows in the order of the item ids."""
    if not metadata.blend:
        return None
    from lfm_spark.features.blend import Blend

    stored = read_model_table(factors.engine, directory, metadata.files, "blend")
    table = collect_table(stored, stored.schema.names)
    if len(table) != metadata.items:
        reason = f"its blend table has {len(table):,} rows for {metadata.items:,} items"
        raise create_incomplete_model_error(directory, reason)
    if "id" in table.schema.names:
        table = table.take(pc.sort_indices(factors.ids.item.encode_ids(table["id"])))
    blend = Blend.from_table(factors.items.ids, table, metadata.blend)
    if "id" not in table.schema.names and "history" in metadata.files:
        # Format 2 relied on row order, which Spark's writer and reader do not preserve.
        from lfm_spark.features.builder import upgrade_item_statistics

        with read_history(factors, directory, metadata) as history:
            return replace(blend, statistics=upgrade_item_statistics(blend.statistics, history))
    return blend


def write_blend(blend: Blend, factors: Factors, directory: StoragePath, run_id: str) -> list[str]:
    """Write the table `blend`, and return the names of its files."""
    table = blend.to_table().add_column(0, "id", factors.ids.item.decode_keys(blend.statistics.ids))
    return write_table(factors.engine, *parallelize_table(factors.engine, table), directory / "blend", run_id)


def write_metadata(metadata: ModelMetadata, files: FileManifest, directory: StoragePath, run_id: str) -> None:
    """Write `model.json` for the tables of `files`, and mark `directory` as complete."""
    metadata = metadata.model_copy(update={"files": files, "format_version": FORMAT_VERSION})
    (directory / "model.json").write_text(metadata.model_dump_json(indent=2))
    mark_complete(directory, run_id)


def save_model(model: TrainedModel, directory: StoragePath) -> None:
    """Write a model to a directory that is not yet published."""
    metadata = model.metadata
    files = write_factors(model.factors, directory, metadata.run_id)
    if model.blend:
        files["blend"] = write_blend(model.blend, model.factors, directory, metadata.run_id)
        metadata = metadata.model_copy(update={"blend": model.blend.to_metadata()})
    if model.history:
        files["history"] = write_history(model.history, directory, metadata.run_id)
    write_metadata(metadata, files, directory, metadata.run_id)


def write_upgraded_blend(engine: Engine, directory: StoragePath, target: StoragePath) -> None:
    """Write to `target` the `blend` and `model.json` of format 3 for the model of format 2 in `directory`.

    Loading such a model computes its blend from its history, so this must precede any change to the history.
    """
    with read_model(engine, directory) as model:
        assert model.blend
        metadata = model.metadata.model_copy(update={"blend": model.blend.to_metadata()})
        files = metadata.files | {"blend": write_blend(model.blend, model.factors, target, metadata.run_id)}
        write_metadata(metadata, files, target, metadata.run_id)


def _upgrade_metadata(metadata: ModelMetadata, version: int) -> None:
    """Fill in the fields that the format `version` did not store."""
    window_days = metadata.settings.get("input.window_days")
    if version == 1 and window_days and metadata.run_date:
        from lfm_spark.data.timestamps import get_window_bounds

        zone = metadata.settings.get("input.timezone", "UTC")
        metadata.window_start = get_window_bounds(date.fromisoformat(metadata.run_date), window_days, zone)[0]
    has_event_weights = any(key.startswith("events.weights.") for key in metadata.settings)
    has_weights = has_event_weights or metadata.settings.get("columns.weight")
    if version < 3 and has_weights:  # these formats applied weights even if all were 1
        metadata.input_profile = InputProfile(weighted=True)


def read_metadata(directory: StoragePath) -> ModelMetadata:
    """Read the `model.json` of one model, in any format up to `FORMAT_VERSION`."""
    if not (directory / "model.json").exists():
        nested = directory / "model"
        remedy = f"Did you mean {nested}?" if nested.exists() else "Copy the whole directory, or train again."
        raise InputError(f"{directory} is a partial model, or not a model: it has no model.json. {remedy}")
    try:
        content = json.loads((directory / "model.json").read_text())
        version = int(content["format_version"])
        metadata = ModelMetadata.model_validate(content) if version <= FORMAT_VERSION else None
    except (ValueError, KeyError, TypeError):
        raise create_incomplete_model_error(directory, "its model.json is damaged") from None
    if not metadata:
        raise InputError(
            f"The model {directory} has the newer format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lfm-spark."
        )
    _upgrade_metadata(metadata, version)
    return metadata


def get_id_columns(metadata: ModelMetadata) -> IdColumns:
    return IdColumns(*(IdColumn.from_type_name(column.name, column.type) for column in (metadata.user, metadata.item)))


def read_model(
    engine: Engine, directory: StoragePath, with_history: bool = False, history_columns: Collection[str] | None = None
) -> TrainedModel:
    """Read one model eagerly, so that its files may then be replaced. Format 1 has no history.

    `history_columns` selects the columns of the stored history to read. None selects all.
    """
    metadata = read_metadata(directory)
    if "users" not in metadata.files:
        raise InputError(f"{directory} is the state of a refresh, not a model. Give the directory `model` beside it.")
    ids = get_id_columns(metadata)
    grid = Grid(**metadata.grid)
    users, items = read_embeddings(engine, directory, metadata.files, ids, grid.groups)
    if len(items.ids) != metadata.items:
        reason = f"its items table has {len(items.ids):,} rows for {metadata.items:,} items"
        raise create_incomplete_model_error(directory, reason)
    factors = Factors(engine, ids, users, items, Hyperparameters(**metadata.recipe), grid, metadata.losses)
    blend = read_blend(factors, directory, metadata)
    history = None
    if with_history and "history" in metadata.files:
        history = read_history(factors, directory, metadata, history_columns)
    return TrainedModel(factors, metadata, blend, history)


def _require_model_directory(directory: StoragePath | None, path: StoragePath, up_to: date | None) -> StoragePath:
    """Return the `directory` that `path` resolved to, or raise InputError if there is none."""
    if not directory:
        date_clause = f" dated {up_to} or earlier" if up_to and path.exists() else ""
        raise InputError(
            f"There is no model{date_clause} at {path}. Give the `model` directory that `lfm run` or `lfm train` wrote."
        )
    return directory


def open_metadata(path: StoragePath, up_to: date | None = None) -> ModelMetadata:
    """Read only the metadata of the model that `open_model` would read."""
    return read_published(
        path, up_to, lambda directory: read_metadata(_require_model_directory(directory, path, up_to))
    )


def open_model(
    engine: Engine,
    path: StoragePath,
    up_to: date | None = None,
    with_history: bool = False,
    history_columns: Collection[str] | None = None,
) -> TrainedModel:
    """Read a published model. In a directory of dated models, that is the latest one dated `up_to` or earlier."""

    def read_directory(directory: StoragePath | None) -> TrainedModel:
        return read_model(engine, _require_model_directory(directory, path, up_to), with_history, history_columns)

    return read_published(path, up_to, read_directory)

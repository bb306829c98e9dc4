"""The state of the latest refresh, which `Recommender` applies to a model. docs/formats.md describes it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.datasets.history import History
from lfm_spark.engines.writing import write_table
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.factors import read_item_embeddings
from lfm_spark.models.metadata import IdColumnMetadata
from lfm_spark.ranking.history_store import read_history, write_history
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.model_store import get_id_columns, read_blend, read_metadata, write_blend, write_metadata
from lfm_spark.ranking.present_users import write_present_users
from lfm_spark.storage.markers import read_run_id
from lfm_spark.storage.output import REFRESH_STATE, OutputTransaction, read_published
from lfm_spark.storage.paths import StoragePath


class RefreshedModel(NamedTuple):
    """A model with the state of a refresh applied."""

    model: TrainedModel
    changed_users: History | None = None  # all rows of the users whose history differs from the model's
    refresh_id: str | None = None  # the run that wrote the state that was read, even if that is of another model


def _select_changed_users(model: TrainedModel, history: History) -> History:
    """Return the users of `history` whose rows differ from the model's: all of them, if it stores no history."""
    if "history" not in model.metadata.files:
        return history
    encoder = history.engine.broadcast(model.create_user_encoder())

    def select_users(events: Events, known: tuple[Embeddings, Events]) -> Events:
        trained, stored = known
        has_other_rows = events.counts != stored.select_users(events.users).counts
        return events.take_users(np.flatnonzero(encoder.value.mark_changed_users(events, trained) | has_other_rows))

    known = model.factors.users.zip((model.history or history).events)
    return replace(history, events=history.events.zip_with(known, select_users))


def write_refresh_state(
    model: TrainedModel, is_advanced: bool, history: History, is_full_refresh: bool, output: OutputTransaction
) -> None:
    """Stage the changed users of `history` and, if the model `is_advanced` by it, its items and its blend.

    `is_full_refresh` says that the refresh replaces the lists of all users.
    """
    directory = output.get_staging_path(REFRESH_STATE)
    run_id = output.run_id
    factors = model.factors
    user, item = (
        IdColumnMetadata(name=column.name, type=column.type_name)
        for column in history.ids.match_types(factors.ids, "The history")
    )
    changed_users = _select_changed_users(model, history)
    with changed_users.events.cache("changed users") as events:
        files = {"history": write_history(replace(changed_users, events=events), directory, run_id)}
    files |= write_present_users(model, history, is_full_refresh, output)
    blend_metadata = None
    if is_advanced and model.blend:
        files["items"] = write_table(factors.engine, *factors.get_item_table(), directory / "items", run_id)
        files["blend"] = write_blend(model.blend, factors, directory, run_id)
        blend_metadata = model.blend.to_metadata()
    changes = {"user": user, "item": item, "items": len(factors.items.ids), "blend": blend_metadata}
    write_metadata(model.metadata.model_copy(update=changes), files, directory, run_id)


def read_refresh_state(model: TrainedModel, root: StoragePath) -> RefreshedModel:
    """Apply the state in the output directory `root`, if it belongs to `model`."""

    def read_directory(directory: StoragePath | None) -> RefreshedModel:
        if not directory:
            return RefreshedModel(model)
        metadata = read_metadata(directory)
        if metadata.run_id != model.metadata.run_id:
            return RefreshedModel(model, refresh_id=read_run_id(directory))
        factors = replace(model.factors, ids=get_id_columns(metadata))
        blend = model.blend
        if metadata.blend:
            items = read_item_embeddings(factors.engine, directory, metadata.files, factors.ids.item)
            factors = replace(factors, items=items)
            blend = read_blend(factors, directory, metadata)
        changed_users = read_history(factors, directory, metadata)
        model_metadata = model.metadata.model_copy(update={"search_plan": metadata.search_plan})
        refreshed = replace(model, factors=factors, blend=blend, metadata=model_metadata)
        return RefreshedModel(refreshed, changed_users, read_run_id(directory))

    return read_published(root / REFRESH_STATE, None, read_directory)


def read_refresh_id(root: StoragePath) -> str | None:
    """Return the id of the run that wrote the state in the output directory `root`, if there is one."""
    return read_published(root / REFRESH_STATE, None, lambda directory: read_run_id(directory) if directory else None)

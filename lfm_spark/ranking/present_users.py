"""The users that the latest refresh had in its input, if some of the model's were absent from it.

Commands without an input take their users from the model. They omit the absent ones, as the refreshed lists do.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import find_indices, merge_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.loading import load_users
from lfm_spark.engines.writing import write_table
from lfm_spark.models.factors import FileManifest, read_model_table
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.model_store import read_metadata
from lfm_spark.storage.output import REFRESH_STATE, OutputTransaction, read_published
from lfm_spark.storage.paths import StoragePath

PRESENT_USERS = "present_users"
_MAX_ABSENT_FRACTION = 0.1  # if a partial refresh lacks more of the model's users, its input is taken to be a selection


def read_present_users(model: TrainedModel, root: StoragePath) -> Dataset | None:
    """Load the table from the refresh state in `root`, if that has one and belongs to `model`."""
    factors = model.factors
    layout = (factors.ids._replace(user=replace(factors.ids.user, name="user")), factors.users.partition_count)

    def read_directory(directory: StoragePath | None) -> Dataset | None:
        if not directory or not (directory / PRESENT_USERS).exists():
            return None
        metadata = read_metadata(directory)
        if metadata.run_id != model.metadata.run_id:
            return None
        table = read_model_table(factors.engine, directory, metadata.files, PRESENT_USERS)
        return load_users(factors.engine, table, layout, "The users of the last refresh")

    return read_published(root / REFRESH_STATE, None, read_directory)


def _compute_absent_fraction(model: TrainedModel, history: History) -> float:
    def count_users(known: pa.Array, events: Interactions) -> np.ndarray:
        return np.array([(find_indices(known, events.users) < 0).sum(), len(known)])

    known_users = model.factors.users.map(lambda trained: trained.ids)
    if model.history:
        known_users = model.history.events.map(lambda events: events.users)
    absent_count, known_count = known_users.zip_with(history.events, count_users).sum()
    return float(absent_count / max(known_count, 1))


def write_present_users(
    model: TrainedModel, history: History, is_full_refresh: bool, output: OutputTransaction
) -> FileManifest:
    """Stage the table, unless no user is known to be absent. A selection of users extends the published table."""
    if not (absent_fraction := _compute_absent_fraction(model, history)):
        return {}
    users = history.events.map(lambda events: events.users)
    with ExitStack() as exit_stack:
        if not is_full_refresh and absent_fraction > _MAX_ABSENT_FRACTION:
            if not (published := read_present_users(model, output.root)):
                return {}
            exit_stack.enter_context(published)
            users = users.zip_with(published.pairs, lambda keys, pairs: merge_sorted_ids([keys, pairs.users]))
        column = history.ids.user.match_type(model.factors.ids.user, "The history")
        schema = pa.schema({"user": column.stored_type})
        tables = users.map(lambda keys: pa.table([column.decode_keys(keys)], schema=schema))
        directory = output.get_staging_path(REFRESH_STATE) / PRESENT_USERS
        return {PRESENT_USERS: write_table(history.engine, tables, schema, directory, output.run_id)}


def drop_absent_users(model: TrainedModel, present_users: Dataset) -> TrainedModel:
    """Return a lazy view of `model` with only the factors and the history of `present_users`."""

    def find_present_rows(keys: pa.Array, present: Interactions) -> np.ndarray:
        return np.flatnonzero(find_indices(keys, present.users) >= 0)

    users = model.factors.users.zip_with(
        present_users.pairs, lambda trained, present: trained.take_rows(find_present_rows(trained.ids, present))
    )
    model = replace(model, factors=replace(model.factors, users=users))
    if not model.history:
        return model
    events = model.history.events.zip_with(
        present_users.pairs, lambda events, present: events.take_users(find_present_rows(events.users, present))
    )
    return replace(model, history=replace(model.history, events=events))

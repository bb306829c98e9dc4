"""Test tables that the user supplies, and the removal of their pairs that leak from the training data."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.data.columns import find_field
from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.evaluation.holdout import has_only_seen_targets, select_target_pairs

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.ranking.model import TrainedModel

log = logging.getLogger("lfm")


def load_test_rows(engine: Engine, table: InputTable, train: History | None, settings: Settings) -> History:
    """Load all rows of a test table, partitioned as `train`. It needs only the id columns and any predicted rating."""
    optional_roles = ["event", "weight", "basket", *([] if settings.explicit else ["rating"])]
    if "timestamp" in settings.columns.model_fields_set:  # by default, `load_history` infers the timestamp column
        optional_roles.append("timestamp")
    missing_columns = {
        role: "" for role in optional_roles if find_field(table.schema, getattr(settings.columns, role) or "") is None
    }
    overrides = {
        "columns": settings.columns.model_copy(update=missing_columns),
        "input": settings.input.model_copy(update={"window_days": None}),
        "validation": type(settings.validation)(),
        "blend": type(settings.blend)(),
    }
    return load_history(
        engine,
        table,
        settings.model_copy(update=overrides),
        layout=(train.ids, train.partition_count) if train else None,
        keep_timestamps=True,
        table_name="The test table",
        profile=train.profile if train else None,
    )


def _find_latest_timestamps(events: Events, known: Events) -> np.ndarray:
    """Return the int64 (rows,) timestamp of each pair's last row in `known`, undefined for a pair that it lacks."""
    assert known.timestamps is not None
    item_count = len(known.items)
    known_keys = known.user_indices.astype(np.int64) * item_count + known.item_indices
    user_indices = find_indices(events.users, known.users)[events.user_indices]
    keys = user_indices.astype(np.int64) * item_count + events.find_item_indices(known.items)
    return np.asarray(np.append(known.timestamps, 0)[np.searchsorted(known_keys, keys, side="right") - 1])


def drop_known_rows(events: Events, known: Events, tests_repeats: bool) -> Events:
    """Drop the rows that are no later than their pair's last row in `known`.

    Unless `tests_repeats` is true, also drop all rows of the pairs that are seen in `known`.
    """
    if tests_repeats:
        is_new = np.ones(len(events.item_indices), bool)
    else:
        is_new = ~known.get_seen_pairs().contains_pairs(events)
    if events.timestamps is not None and known.timestamps is not None:
        is_new &= ~known.contains_pairs(events) | (events.timestamps > _find_latest_timestamps(events, known))
    return events.filter_rows(is_new)


def _drop_pairs(events: Events, other: Events) -> Events:
    return events.filter_rows(~other.contains_pairs(events))


def select_test_pairs(
    test_rows: History, train: History | None, settings: Settings, model: TrainedModel | None = None
) -> Dataset:
    """Cache the target pairs of `test_rows`, without those that `train` or the history of a stored `model` contains."""
    tests_repeats = not settings.recommend.exclude_seen
    only_seen = has_only_seen_targets(test_rows, settings)

    def to_dataset(events: PartitionedCollection[Events]) -> Dataset:
        pairs = events.map(lambda part: select_target_pairs(part, only_seen))
        return Dataset.from_pairs(test_rows.engine, test_rows.ids, pairs)

    events = test_rows.events
    test = to_dataset(events)
    if not test.summary.pair_count:
        raise InputError("The test table has no positive row. Give a test table of positive rows.")
    if model and not model.history and train and model.metadata.pairs > train.training_data.summary.pair_count:
        log.warning("the model trained on more pairs than the input has; make sure that they include no test pairs")
    histories = {"the training input": train, "the rows that the model trained on": model.history if model else None}
    for name, history in histories.items():
        if history is None:
            continue
        has_timestamps = test_rows.has_timestamps and history.has_timestamps
        if tests_repeats and train and history is not train and not has_timestamps:
            # Without timestamps, a pair that the model has and the input lacks can only have come from the test table.
            leaked_events = history.events.zip_with(train.events, _drop_pairs)
            events = events.zip_with(leaked_events, _drop_pairs)
        else:
            events = events.zip_with(history.events, lambda part, known: drop_known_rows(part, known, tests_repeats))
        previous_count = test.summary.pair_count
        test = to_dataset(events)
        if not test.summary.pair_count:
            raise InputError(f"Every pair of the test table is in {name} too. Give a test table of other rows.")
        if dropped_count := previous_count - test.summary.pair_count:
            log.warning(f"{dropped_count:,} test pairs are in {name} too, and are excluded from the test")
    return replace(test, pairs=test.pairs.cache("test set"))

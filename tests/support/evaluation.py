"""Helpers that build event logs and holdouts, and that read the results of evaluation commands."""

import json

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from lfm_spark.config.loading import build_settings
from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.datasets.loading import load_history
from lfm_spark.evaluation.backtest import iterate_holdouts, plan_backtest
from lfm_spark.storage.sources.source import create_memory_source
from tests.support.data import SECONDS_PER_DAY, START_TIMESTAMP

# Lists of (user, item, timestamp, is_positive, is_seen).
EVENT_ROWS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 6), st.integers(0, 5), st.booleans(), st.booleans()), min_size=1
)


def to_events(rows):
    """Convert rows in the form of `EVENT_ROWS` to one partition of `Events`."""
    users, items, timestamps, is_positive, is_seen = map(np.array, zip(*rows, strict=True))
    arrays = {"timestamps": timestamps, "is_positive": is_positive, "is_seen": is_seen}
    return build_events(0, [EncodedRows.from_keys(pa.array(users), pa.array(items), **arrays)])


def to_id_pairs(interactions):
    """Return the (user id, item id) of each row."""
    return list(zip(*(column.to_pylist() for column in interactions.get_id_columns()), strict=True))


def build_log_table(*rows):
    """Build a table from (user, item, day) or (user, item, day, event) tuples."""
    names = ("user_id", "item_id", "timestamp", "event")
    rows = [(user, item, START_TIMESTAMP + day * SECONDS_PER_DAY, *event) for user, item, day, *event in rows]
    return pa.Table.from_pylist([dict(zip(names, row, strict=False)) for row in rows])


def load_table(engine, table, settings, **options):
    """Load an Arrow table as a `History`."""
    return load_history(engine, engine.open_source(create_memory_source(table)), settings, **options)


def build_holdouts(engine, table, **overrides):
    """Return the holdout of each fold. A keyword such as `evaluate__cuts` sets `evaluate.cuts`."""
    settings = build_settings({key.replace("__", "."): value for key, value in overrides.items()})
    history = load_table(engine, table, settings, require_timestamps=True)
    return list(iterate_holdouts(history, plan_backtest(history, settings), settings))


def read_metrics_file(directory):
    return json.loads((directory / "metrics.json").read_text())

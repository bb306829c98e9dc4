"""Helpers that build a small history, its settings and its lists, for tests of fitted models."""

import numpy as np
import pyarrow as pa

from lfm_spark.config.loading import build_settings
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.datasets.history import History
from lfm_spark.ranking.recommend import recommend_items
from lfm_spark.rules.list_rules import ListRules
from tests.support import data
from tests.support.training import IDS

MICROSECONDS_PER_DAY = data.SECONDS_PER_DAY * 10**6
FIRST_DAY = 20_000  # day 0 of a history, in days since the epoch


def build_small_settings(**overrides):
    """Build settings with 8 factors. A keyword such as `train__epochs` sets `train.epochs`."""
    return build_settings({"model.factors": 8} | {key.replace("__", "."): value for key, value in overrides.items()})


def build_history(engine, rows, partition_count=3, has_timestamps=True, **arrays):
    """Build a `History` from (user, item, day) tuples. A day of None is a null timestamp."""
    users, items, days = zip(*rows, strict=True)
    if has_timestamps:
        arrays["timestamps"] = np.array(
            [NULL_TIMESTAMP if day is None else round((FIRST_DAY + day) * MICROSECONDS_PER_DAY) for day in days]
        )
    encoded = EncodedRows.from_keys(pa.array(users, pa.int64()), pa.array(items, pa.int64()), **arrays)
    rows_by_partition = dict(encoded.split_by_partition(partition_count))
    no_rows = encoded.take_rows(np.zeros(0, int))
    events = [build_events(index, [rows_by_partition.get(index, no_rows)]) for index in range(partition_count)]
    return History(engine, IDS, engine.parallelize(events), has_timestamps)


def recommend_lists(model, **rules):
    """Return each user's recommended item ids, best first. The keywords are those of `ListRules`."""
    with recommend_items(model, None, ListRules(**rules)) as recommendations:
        return data.group_items_by_user(pa.concat_tables(recommendations.to_table()[0].collect()))

"""Which rows form a basket."""

import uuid
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import InputError
from lfm_spark.config.loading import build_settings
from lfm_spark.data.baskets import split_into_baskets
from lfm_spark.datasets.loading import load_history
from lfm_spark.storage.sources.source import create_memory_source
from tests.support.data import START_TIMESTAMP


def load_events(engine, columns, settings):
    table = engine.open_source(create_memory_source(pa.table(columns)))
    with load_history(engine, table, build_settings(settings)) as history:
        return history.events.collect()[0]


def read_baskets(engine, columns, settings):
    """Return the sorted (user, items) of each basket."""
    baskets = split_into_baskets(load_events(engine, columns, settings))
    item_lists = np.split(baskets.items.take(baskets.item_indices).to_numpy(), baskets.indptr[1:-1])
    return sorted(zip(baskets.users.to_pylist(), map(np.ndarray.tolist, item_lists), strict=True))


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([7, 8, None], pa.int8()),
        pa.array([2**64 - 1, 2**64 - 2, None], pa.uint64()),
        pa.array([0.5, 0.25, float("nan")]),
        pa.array(["7", "007", " "]),
        pa.array(["a", "b", None]).dictionary_encode(),
        pa.array([b"\xff", b"\xfe", None]),
        pa.array([uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes, None], pa.binary(16)),
        pa.array([Decimal(10**30), Decimal(10**30 + 1), None]),
        pa.array([date(2024, 1, 1), date(2024, 1, 2), None]),
        pa.array([datetime(2024, 1, 1), datetime(2024, 1, 2), None], pa.timestamp("ns", "Europe/Berlin")),
        pa.array([True, False, None]),
    ],
    ids=lambda ids: str(ids.type),
)
def test_basket_is_a_users_rows_with_one_id_and_missing_ids_stay_apart(embedded, ids):
    columns = {
        "user_id": [1, 1, 1, 1, 1, 1, 2, 2],
        "item_id": [12, 10, 10, 11, 13, 14, 10, 15],
        "order": ids.take([0, 0, 0, 1, 2, 2, 0, 0]),
    }
    expected = [(1, [10, 12]), (1, [11]), (1, [13]), (1, [14]), (2, [10, 15])]
    assert read_baskets(embedded, columns, {"columns.basket": "order"}) == expected


def test_rows_without_basket_id_are_grouped_by_timestamp(embedded):
    columns = {
        "user_id": [1, 1, 1, 1, 1, 1, 2],
        "item_id": [10, 11, 12, 13, 14, 15, 16],
        "order": ["a", "a", None, None, None, None, None],
        "timestamp": [START_TIMESTAMP, *[START_TIMESTAMP + 1] * 3, None, None, START_TIMESTAMP + 1],
    }
    singles = [(1, [14]), (1, [15]), (2, [16])]
    assert read_baskets(embedded, columns, {"columns.basket": "order"}) == [(1, [10, 11]), (1, [12, 13]), *singles]
    assert read_baskets(embedded, columns, {}) == [(1, [10]), (1, [11, 12, 13]), *singles]


def test_basket_column_changes_no_other_array(embedded):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(1, 5, 300) for name in ("user_id", "item_id", "quantity")}
    columns["order_time"] = START_TIMESTAMP + rng.integers(0, 2, 300)
    columns["order"] = rng.integers(0, 9, 300)
    expected = load_events(embedded, columns, {"columns.weight": "quantity"})
    for name in ("order", "order_time"):
        events = load_events(embedded, columns, {"columns.weight": "quantity", "columns.basket": name})
        assert events.timestamps.tolist() == expected.timestamps.tolist()
        assert events.weights.tolist() == expected.weights.tolist()


@pytest.mark.parametrize(("name", "message"), [("basket", "no column 'basket'"), ("tags", "cannot hold basket ids")])
def test_missing_or_nested_basket_column_is_rejected(embedded, name, message):
    with pytest.raises(InputError, match=message):
        load_events(embedded, {"user_id": [1], "item_id": [1], "tags": [[1]]}, {"columns.basket": name})

"""Cleaning of rows: missing and padded ids, ratings, event types and weights."""

from decimal import Decimal

import pyarrow as pa
import pytest

from lfm_spark import InputError
from tests.support import data
from tests.support.reading import (
    collect_entries,
    load_test_history,
    load_training_pairs,
    read_lists,
    read_model_json,
    run_training,
)

NAN = float("nan")


def test_missing_ids_are_dropped_and_counted():
    pairs, counts = load_training_pairs(
        {"user_id": [1.0, NAN, None, 2, 2, 1], "item_id": ["a", "a", "a", " ", None, "a"]}
    )
    assert list(pairs) == [(1, "a")]
    assert counts == {"read": 6, "no user id": 2, "no item id": 2, "repeated pair": 1}


def test_padded_ids_stay_distinct_and_are_logged(lfm, tmp_path):
    file = data.write_parquet(tmp_path / "in.parquet", user_id=[1, 2, 3], item_id=["A1", "A1 ", "A1 "])
    assert "in 2 rows, such as 'A1 '" in " ".join(run_training(lfm, tmp_path, file).split())
    assert read_model_json(tmp_path)["items"] == 2


def test_repeated_ratings_keep_the_latest_or_the_mean():
    table = pa.table({"user_id": [1] * 4, "item_id": [1] * 4, "rating": [1, 5, 2, 8], "timestamp": [1, 3, 3, None]})
    assert load_training_pairs(table, feedback="explicit") == (
        {(1, 1): (3.5, 3 * 10**6)},
        {"read": 4, "repeated pair": 3},
    )
    assert load_training_pairs(table.drop(["timestamp"]), feedback="explicit")[0] == {(1, 1): (4, None)}


@pytest.mark.parametrize("ratings", [[0, 4], [Decimal("0.0"), Decimal("4.0")], ["0", " +4.0"]], ids=str)
def test_explicit_zero_rating_is_kept_in_any_type(ratings):
    pairs, _ = load_training_pairs({"user_id": [1, 2], "item_id": [1, 1], "rating": ratings}, feedback="explicit")
    assert pairs == {(1, 1): (0, None), (2, 1): (4, None)}


@pytest.mark.parametrize("data_type", [pa.float64(), pa.string()], ids=str)
def test_unusable_ratings_are_counted_and_stay_seen(data_type):
    amounts = pa.array([None, NAN, float("inf"), 0, -2, 3]).cast(data_type)
    table = {"user_id": range(6), "item_id": [1] * 6, "quantity": amounts}
    pairs, counts = load_training_pairs(table, feedback="explicit", columns__rating="quantity")
    assert (sorted(pairs), counts["no finite rating"]) == ([(3, 1), (4, 1), (5, 1)], 3)
    pairs, counts = load_training_pairs(table, columns__rating="quantity")
    assert (sorted(user for user, _ in pairs), counts["rating at or below 0"]) == ([0, 1, 2, 5], 2)
    events = collect_entries(load_test_history(table, columns__rating="quantity").events, "is_positive", "values")
    assert events == [(user, 1, user not in (3, 4), None) for user in range(6)]


def test_negatively_rated_item_is_not_recommended(lfm, tmp_path):
    columns = {"user_id": [1, 1, 2, 2, 2, 3], "item_id": [1, 2, 1, 2, 3, 1], "rating": [1, -1, 1, 1, 1, 0]}
    file = data.write_parquet(tmp_path / "in.parquet", **columns)
    run_training(lfm, tmp_path, file)
    assert {user: sorted(items) for user, items in read_lists(tmp_path).items()} == {1: [3], 3: [2, 3]}


EVENTS = {
    "user_id": [1] * 6,
    "item_id": range(6),
    "kind": ["view", "purchase", "purchase", "return", "share", None],
    "units": [None, 2, -1, 1, 1, 1],
}
WEIGHT_SETTINGS = {"columns__event": "kind", "events__weights": {"view": 0.5, "purchase": 4, "return": 0}}


def test_events_and_amounts_become_weights():
    history = load_test_history(EVENTS, columns__weight="units", events__seen=["purchase", "return"], **WEIGHT_SETTINGS)
    assert [entry[2:] for entry in collect_entries(history.events, "weights", "is_positive", "is_seen")] == [
        (0.5, True, False),
        (8, True, True),
        (0, False, True),
        (0, False, True),
        (1, True, False),
        (1, True, False),
    ]
    assert history.row_counts == {"read": 6, "event weight 0": 1, "amount at or below 0": 1}


def test_uninformative_arrays_are_omitted():
    history = load_test_history(EVENTS | {"rating": [1] * 6, "timestamp": [None] * 6}, columns__event="kind")
    assert not history.has_timestamps
    assert all(events.get_arrays() == {} for events in history.events.collect())


@pytest.mark.parametrize("settings", [{"events__weights": {"Purchase": 4}}, {"events__seen": ["purchse"]}], ids=str)
def test_misspelled_event_type_is_rejected(settings):
    with pytest.raises(InputError, match=r"never holds\. Did you mean 'purchase'"):
        load_test_history(EVENTS, columns__event="kind", **settings)


def test_absent_event_type_is_only_logged(lfm, tmp_path):
    file = data.write_parquet(tmp_path / "in.parquet", **EVENTS)
    output = run_training(lfm, tmp_path, file, sets=["columns.event=kind", "events.weights.cart=2"])
    assert "purchase, return, share, view" in " ".join(output.split())

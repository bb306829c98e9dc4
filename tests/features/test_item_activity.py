"""Advancing item statistics by newer rows, and the limit on bursts of new accounts."""

import numpy as np
import pytest

from lfm_spark.data.ids import merge_sorted_ids
from lfm_spark.features import builder
from lfm_spark.features.builder import advance_item_statistics, compute_item_statistics
from lfm_spark.features.item_activity import HORIZON_HALF_LIVES
from lfm_spark.features.trend import compute_trending_scores
from lfm_spark.ranking.advancing import select_active_users
from tests.support.blends import build_history

ITEM_COUNT = 40
BURST_ITEM = 39


def generate_rows(has_ties=False):
    """Give each of 150 users 20 distinct items over 30 days. The items from 36 on appear only after day 25."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(150):
        days = np.append(0, rng.integers(30, size=19)) + (0 if has_ties else rng.random(20))
        rows += zip([user] * 20, rng.permutation(ITEM_COUNT).tolist(), days.tolist(), strict=False)
    return [(user, item, day) for user, item, day in rows if item < 36 or day > 25]


def advance_statistics(engine, rows, last_day):
    earlier = compute_item_statistics(build_history(engine, [row for row in rows if row[2] <= last_day]), "time")
    events = build_history(engine, rows).events
    positives = events.map(lambda partition: select_active_users(partition, earlier.activity.newest_timestamp))
    new_rows = build_history(engine, [row for row in rows if row[2] > last_day]).events.collect()
    active_ids = merge_sorted_ids([partition.drop_unused_items().items for partition in new_rows])
    return advance_item_statistics(engine, earlier, positives, active_ids)


def to_dense(matrix):
    dense = np.zeros((ITEM_COUNT, ITEM_COUNT))
    dense[np.repeat(np.arange(ITEM_COUNT), np.diff(matrix.indptr)), matrix.indices] = matrix.values
    return dense


@pytest.mark.parametrize("has_ties", [False, True])
def test_advanced_transitions_equal_those_of_the_whole_log(embedded, has_ties):
    rows = generate_rows(has_ties)
    expected = compute_item_statistics(build_history(embedded, rows), "time")
    actual = advance_statistics(embedded, rows, last_day=25)
    assert actual.ids == expected.ids
    np.testing.assert_allclose(to_dense(actual.transitions), to_dense(expected.transitions), atol=1e-6)
    assert actual.activity.newest_timestamp == expected.activity.newest_timestamp


def test_advanced_trend_and_ages_equal_brute_force(embedded):
    rows = sorted(generate_rows(), key=lambda row: -row[2])
    activity = advance_statistics(embedded, rows, last_day=25).activity
    items = np.array([item for _, item, _ in rows])
    ages = np.arange(len(rows))
    for column, half_life in enumerate(HORIZON_HALF_LIVES[1:3], 1):
        expected = np.bincount(items, 0.5 ** (ages / (half_life * activity.scale.rows_per_horizon)))
        np.testing.assert_allclose(activity.horizon_trend[:, column], expected, rtol=0.06)
    np.testing.assert_allclose(activity.last_ages, [ages[items == item].min() for item in range(ITEM_COUNT)], atol=6)
    np.testing.assert_allclose(activity.first_ages, [ages[items == item].max() for item in range(ITEM_COUNT)], atol=9)


@pytest.mark.parametrize("is_advanced", [False, True], ids=["training", "refresh"])
@pytest.mark.parametrize("other_items", [[], [1, 2]], ids=["one row", "three rows"])
def test_burst_of_new_accounts_does_not_trend(embedded, is_advanced, other_items):
    rows = [row for row in generate_rows() if row[1] != BURST_ITEM] + [(0, BURST_ITEM, 3)]
    rows += [(1000 + user, item, 29.5 + user / 1000) for user in range(40) for item in (BURST_ITEM, *other_items)]
    if is_advanced:
        statistics = advance_statistics(embedded, rows, last_day=29)
    else:
        statistics = compute_item_statistics(build_history(embedded, rows), "time")
    scores = compute_trending_scores(statistics)
    assert (scores > scores[BURST_ITEM]).sum() >= 30


def test_same_rows_from_returning_accounts_trend(embedded):
    rows = [row for row in generate_rows() if row[1] != BURST_ITEM]
    rows += [(user, BURST_ITEM, 29.5 + user / 1000) for user in range(40)]
    statistics = compute_item_statistics(build_history(embedded, rows), "time")
    assert compute_trending_scores(statistics).argmax() == BURST_ITEM


@pytest.mark.parametrize("session_length", [1, 3])
def test_trend_of_anonymous_sessions_is_not_limited(embedded, session_length):
    rows = [(user, (user + step) % 30, user / 100) for user in range(2000) for step in range(session_length)]
    rows += [(3000 + user, BURST_ITEM - step, 20) for user in range(60) for step in range(session_length)]
    history = build_history(embedded, rows)
    statistics = compute_item_statistics(history, "time")
    assert (statistics.trend == compute_item_statistics(history, "time", limits_bursts=False).trend).all()
    assert statistics.ids[int(compute_trending_scores(statistics).argmax())].as_py() > 30


@pytest.mark.parametrize("range_size", [1, 7])
def test_statistics_do_not_depend_on_how_the_items_are_divided(embedded, monkeypatch, range_size):
    rng = np.random.default_rng(0)
    rows = [(user, int(rng.integers(30)), 5 * rng.random()) for user in range(200) for _ in range(user % 5)]
    expected = builder.compute_item_statistics(build_history(embedded, rows), "time")
    monkeypatch.setattr(builder, "_ACTIVITY_RANGE_SIZE", range_size)
    actual = builder.compute_item_statistics(build_history(embedded, rows), "time")
    assert actual.activity.scale == expected.activity.scale
    np.testing.assert_array_equal(actual.trend, expected.trend)
    for name in expected.activity.ARRAYS:
        np.testing.assert_array_equal(getattr(actual.activity, name), getattr(expected.activity, name))

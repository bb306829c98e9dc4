"""Consecutive runs and refreshes: the gate rejects a broken feed, and publishes a real change in demand."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.support import data
from tests.support.commands import read_model_json, run_on_table
from tests.support.orders import (
    LAST_DAY,
    ORDERS,
    add_rows,
    add_sale,
    create_rows,
    generate_orders,
    get_run_date,
    replace_ids,
    to_table,
)

BROKEN_FEEDS = {
    "'unknown'": replace_ids(ORDERS, "item_id", "unknown"),
    "'sku0', 'SKU0'": replace_ids(ORDERS, "item_id", str.lower),
    "'guest'": replace_ids(ORDERS, "user_id", "guest"),
}


def run_night(lfm, directory, rows, day, *sets, status=0):
    options = ("--run-date", get_run_date(day))
    log = run_on_table(lfm, directory, to_table(rows), *options, sets=[*data.SMALL_MODEL, *sets], status=status)
    return " ".join(log.split())


def run_refresh(lfm, directory, rows, *sets, status=0):
    table = to_table(rows[rows.day <= LAST_DAY])
    return " ".join(run_on_table(lfm, directory, table, command="recommend", sets=sets, status=status).split())


def read_lists(directory, day):
    return data.group_items_by_user(directory / "out" / "recommendations" / f"run_date={get_run_date(day)}")


@pytest.fixture(scope="module")
def two_nights(lfm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("nights")
    for day in (LAST_DAY - 2, LAST_DAY - 1):
        run_night(lfm, directory, ORDERS, day)
    return directory / "out"


@pytest.fixture
def directory(two_nights, tmp_path):
    shutil.copytree(two_nights, tmp_path / "out")
    return tmp_path


@pytest.mark.parametrize("ids", BROKEN_FEEDS)
def test_broken_day_is_rejected_until_it_is_accepted(lfm, directory, ids):
    rows = BROKEN_FEEDS[ids]
    assert ids in run_refresh(lfm, directory, rows, status=3)
    assert ids in run_night(lfm, directory, rows, LAST_DAY, status=3)
    assert "--set gate.max_drop=1" in run_night(lfm, directory, rows, LAST_DAY + 1, status=3)
    run_night(lfm, directory, rows, LAST_DAY + 1, "gate.max_drop=1")
    run_night(lfm, directory, rows, LAST_DAY + 2)


def test_change_that_a_refresh_accepted_holds_for_refreshes_and_nights(lfm, directory):
    rows = BROKEN_FEEDS["'guest'"]
    run_refresh(lfm, directory, rows, "gate.max_drop=1")
    run_refresh(lfm, directory, rows)
    run_night(lfm, directory, rows, LAST_DAY)
    run_night(lfm, directory, rows, LAST_DAY + 1)


def test_refused_file_has_user_ids_only_under_their_key(lfm, directory):
    run_night(lfm, directory, BROKEN_FEEDS["'guest'"], LAST_DAY, status=3)
    (figures,) = (json.loads(path.read_text()) for path in (directory / "out" / "refused").iterdir())
    assert figures.pop("user_ids") == ["guest"]
    assert "guest" not in json.dumps(figures)
    assert "one user id" in figures["reason"]


def test_missing_days_are_rejected_and_reruns_are_not(lfm, directory):
    rows = ORDERS[ORDERS.day <= LAST_DAY - 3]
    assert "moved backwards" in run_night(lfm, directory, rows, LAST_DAY, status=3)
    for day in (LAST_DAY - 1, LAST_DAY - 2, LAST_DAY - 10):
        run_night(lfm, directory, ORDERS, day)
    run_night(lfm, directory, rows, LAST_DAY, "gate.max_drop=1")
    run_night(lfm, directory, rows, LAST_DAY + 1)


def test_refresh_of_some_users_passes_unless_their_item_ids_are_broken(lfm, directory):
    active_users = ORDERS.user_id[ORDERS.day == LAST_DAY].unique()
    for users in (active_users[:1], active_users[:9], active_users):
        run_refresh(lfm, directory, ORDERS[ORDERS.user_id.isin(users)], "recommend.only_changed=true")
    rows = BROKEN_FEEDS["'unknown'"]
    run_refresh(lfm, directory, rows[rows.user_id.isin(active_users)], "recommend.only_changed=true", status=3)


@pytest.mark.parametrize("account_count", [40, 400])
def test_burst_of_new_accounts_is_published_without_promoting_its_item(lfm, directory, account_count):
    rows = pd.concat([ORDERS, create_rows([0], [999], 3, 12)])
    run_night(lfm, directory, add_rows(rows, 1000 + np.arange(account_count), 999), LAST_DAY)
    assert np.mean(["SKU999" in items for items in read_lists(directory, LAST_DAY).values()]) < 0.05


@pytest.mark.parametrize("is_warm_start", ["false", "true"])
def test_sale_is_published(lfm, directory, is_warm_start):
    for day in range(LAST_DAY, LAST_DAY + 3):
        run_night(lfm, directory, add_sale(ORDERS), day, f"train.warm_start={is_warm_start}")


def test_items_shuffled_between_the_newest_rows_are_rejected(lfm, directory):
    rows = ORDERS.copy()
    is_shuffled = rows.day > LAST_DAY - 8
    rows.loc[is_shuffled, "item_id"] = np.random.default_rng(0).permutation(rows.item_id[is_shuffled])
    assert "shuffled" in run_night(lfm, directory, rows, LAST_DAY, status=3)


def test_young_log_is_published_with_lists_no_worse_than_trending(lfm, tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.concat(
        create_rows(rng.integers(2500, size=500), rng.zipf(1.3, 500) % 800, day, rng.uniform(0, 24, 500))
        for day in range(8)
    )
    hit_counts = np.zeros(2)
    for day in range(3, 7):
        run_night(lfm, tmp_path, rows, day)
        lists = read_lists(tmp_path, day)
        seen = rows[rows.day <= day].groupby("user_id").item_id.agg(set)
        trending = rows.item_id[rows.day == day].value_counts().index[:30]
        for user, item in rows.loc[(rows.day == day + 1) & rows.user_id.isin(lists), ["user_id", "item_id"]].values:
            hit_counts += [item in lists[user], item in [other for other in trending if other not in seen[user]][:10]]
    assert hit_counts[0] >= 0.95 * hit_counts[1] > 100


def test_holiday_is_published_with_a_window_and_lost_rows_are_not(lfm, tmp_path):
    rows = generate_orders(lambda day: 60 if day < 25 else 4)
    for day in range(24, 34, 2):
        run_night(lfm, tmp_path, rows, day, "input.window_days=14")
    pair_counts = [read_model_json(path)["pairs"] for path in sorted((tmp_path / "out" / "model").glob("run_date=*"))]
    assert pair_counts[-1] < 0.55 * pair_counts[0]
    log = run_night(lfm, tmp_path, rows[~rows.day.between(21, 24)], 33, "input.window_days=14", status=3)
    assert "usable input rows fell" in log

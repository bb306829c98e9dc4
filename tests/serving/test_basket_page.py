"""`Recommender.recommend(basket=)` on a log with known complements and staples."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import InputError, Recommender
from tests.support import baskets, data
from tests.support.baskets import get_staple
from tests.support.commands import run_on_table

ORDERS = baskets.generate_orders()
BY_ORDER = "columns.basket=order"


def load_recommender(lfm, directory, table, *sets):
    run_on_table(lfm, directory, table, sets=[*data.SMALL_MODEL, *sets])
    return Recommender.load(directory / "out" / "model")


def list_items(recommender, *arguments, **options):
    return [item for item, _ in recommender.recommend(*arguments, **options)]


@pytest.fixture(scope="module")
def directory(lfm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("orders")
    run_on_table(lfm, directory, ORDERS, sets=[*data.SMALL_MODEL, BY_ORDER])
    return directory


@pytest.fixture(scope="module")
def recommender(directory):
    return Recommender.load(directory / "out" / "model")


def check_complement_and_staple_lead(recommender):
    for user in range(20):
        assert set(list_items(recommender, user, basket=[2 * user], n=2)) == {2 * user + 1, get_staple(user)}


def test_page_starts_with_the_complement_and_the_customers_staple(recommender):
    check_complement_and_staple_lead(recommender)


@pytest.mark.parametrize(("dropped_column", "sets"), [("order", []), ("timestamp", [BY_ORDER])])
def test_either_column_is_enough(lfm, tmp_path, dropped_column, sets):
    check_complement_and_staple_lead(load_recommender(lfm, tmp_path, ORDERS.drop([dropped_column]), *sets))


def test_model_of_ratings_has_a_basket_page(lfm, tmp_path):
    ratings = ORDERS.append_column("rating", [np.random.default_rng(0).integers(1, 6, len(ORDERS))])
    check_complement_and_staple_lead(load_recommender(lfm, tmp_path, ratings, "feedback=explicit"))


def test_model_with_neither_column_is_rejected(lfm, tmp_path):
    recommender = load_recommender(lfm, tmp_path, ORDERS.select(["user_id", "item_id"]))
    with pytest.raises(InputError, match=r"columns\.basket"):
        recommender.recommend(basket=[0])


def test_basket_column_does_not_change_the_published_lists(lfm, directory, tmp_path):
    run_on_table(lfm, tmp_path, ORDERS, sets=data.SMALL_MODEL)
    assert data.read_rows(tmp_path / "out" / "recommendations") == data.read_rows(directory / "out" / "recommendations")


@pytest.mark.parametrize("user", [None, 5000])
def test_anonymous_or_unknown_user_gets_complements_and_unknown_items_are_ignored(recommender, user):
    assert set(list_items(recommender, user, basket=[4, 11], n=2)) == {5, 10}
    assert recommender.recommend(user, basket=[11, 999, 4, 4]) == recommender.recommend(basket=[4, 11])


def test_empty_cart_lists_the_customers_items_or_else_best_sellers(recommender):
    assert list_items(recommender, 3, basket=[], n=1) == [get_staple(3)]
    assert min(list_items(recommender, basket=[999], n=5)) >= baskets.FIRST_STAPLE


def test_page_lists_every_item_outside_the_cart(recommender):
    cart = [0, 1, get_staple(3)]
    scores = dict(recommender.recommend(3, basket=cart, n=1000))
    assert scores.keys() == set(range(baskets.ITEM_COUNT)) - set(cart)
    assert np.isfinite(list(scores.values())).all()
    assert recommender.recommend(3, basket=range(baskets.ITEM_COUNT)) == []


def test_history_replaces_the_stored_one_and_needs_no_basket_column(recommender):
    rows = [row for row in ORDERS.to_pylist() if row["user_id"] == 3]
    expected = recommender.recommend(3, basket=[8])
    assert recommender.recommend(history=rows, basket=[8]) == expected
    assert recommender.recommend(history=pa.Table.from_pylist(rows).drop(["order"]), basket=[8]) == expected
    undated_rows = [{"item_id": get_staple(5)}] * 4
    assert recommender.recommend(history=undated_rows, basket=[8]) == recommender.recommend(
        history=[get_staple(5)] * 4, basket=[8]
    )
    assert set(list_items(recommender, 3, [get_staple(5)] * 4, basket=[8], n=2)) == {9, get_staple(5)}


def test_explicit_exclude_seen_holds(directory):
    recommender = Recommender.load(directory / "out" / "model", exclude_seen=True)
    assert not set(list_items(recommender, 3, basket=[8], n=1000)) & set(data.group_items_by_user(ORDERS)[3])


def test_log_without_repeats_hides_earlier_items_unless_exclude_seen_is_false(lfm, tmp_path):
    orders = baskets.generate_orders(has_staples=False)
    first, second, *_ = data.group_items_by_user(orders)[3]
    assert second not in list_items(load_recommender(lfm, tmp_path, orders), 3, basket=[first], n=1000)
    recommender = Recommender.load(tmp_path / "out" / "model", exclude_seen=False)
    assert list_items(recommender, 3, basket=[first], n=1) == [second]


def test_rules_apply_to_the_page(directory, tmp_path):
    blocked_items = data.write_parquet(tmp_path / "blocked.parquet", item_id=[9])
    recommender = Recommender.load(directory / "out" / "model", blocked_items=blocked_items)
    items = list_items(recommender, 3, basket=[8], exclude=[get_staple(3)])
    assert len(items) == 10
    assert not {8, 9, get_staple(3)} & set(items)


def test_page_uses_the_refreshed_baskets(lfm, tmp_path):
    recommender = load_recommender(lfm, tmp_path, ORDERS, BY_ORDER)
    assert list_items(recommender, basket=[0], n=1) == [1]
    later = data.START_TIMESTAMP + 6 * data.SECONDS_PER_DAY
    new_rows = [
        {"user_id": user, "item_id": item, "order": 9, "timestamp": later} for user in range(9) for item in (200, 201)
    ]
    run_on_table(lfm, tmp_path, pa.concat_tables([ORDERS, pa.Table.from_pylist(new_rows)]), command="recommend")
    assert recommender.refresh()
    assert list_items(recommender, basket=[200], n=1) == [201]
    assert 200 in list_items(recommender, 3, basket=[], n=3)
    assert 200 not in list_items(recommender, 53, basket=[], n=3)


def test_concurrent_first_requests_equal_sequential_ones(directory, recommender):
    new_recommender = Recommender.load(directory / "out" / "model")
    carts = [[item % 7, item] for item in range(40)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(lambda cart: new_recommender.recommend(3, basket=cart), carts))
    assert actual == [recommender.recommend(3, basket=cart) for cart in carts]


@pytest.mark.parametrize("basket", ["12", 12, [None], ["a"]])
def test_invalid_basket_is_rejected(recommender, basket):
    with pytest.raises(InputError, match="basket"):
        recommender.recommend(basket=basket)

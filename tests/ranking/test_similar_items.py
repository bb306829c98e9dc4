"""Similar items against brute force."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import LFM, InputError
from lfm_spark.ranking.similar_items import build_cosine_index
from tests.support import baskets, data
from tests.support.shop_models import SHOP_PAIRS, fit_blended_model, fit_plain_model

ORDERS = baskets.generate_orders()


@cache
def fit_order_model():
    return LFM(factors=8, basket_col="order").fit(ORDERS.drop(["timestamp"]))


def group_similar_items(table):
    return data.group_items_by_user(table, "item_id", "similar_item_id")


def test_similarity_by_factors_equals_brute_force():
    model = fit_plain_model()
    items = data.read_factors(model)[1]
    matrix = np.array([items[item][0] for item in range(80)])
    cosines = matrix @ matrix.T - 9 * np.eye(80)
    expected = np.argsort(-cosines, axis=1)[:, :3]
    assert group_similar_items(model.similar(3)) == dict(enumerate(expected.tolist()))

    rules = {"allowed_items": pa.table({"item_id": range(40)}), "blocked_items": pa.table({"item_id": range(10)})}
    expected = 10 + np.argsort(-cosines[:, 10:40], axis=1)[:, :3]
    assert group_similar_items(model.similar(3, **rules)) == dict(enumerate(expected.tolist()))


def check_cooccurrence_scores(model, by, set_indices, item_indices):
    set_items = np.zeros((max(set_indices) + 1, max(item_indices) + 1))
    set_items[set_indices, item_indices] = 1
    cooccurrences = set_items.T @ set_items * (1 - np.eye(set_items.shape[1]))
    norms = np.sqrt(set_items.sum(axis=0))
    scores = cooccurrences / (np.outer(norms, norms) + 5)
    scores[:, 4] = 0
    rows = data.read_rows(model.similar(50, by=by, blocked_items=pa.table({"item_id": [4]})))
    assert len(rows) == np.count_nonzero(scores)  # no pair without a common set
    for row in rows:
        expected = scores[row["item_id"]]
        assert row["score"] == pytest.approx(expected[row["similar_item_id"]], rel=1e-5)
        assert row["score"] == pytest.approx(np.sort(expected)[-row["rank"]], rel=1e-5)


def test_similarity_by_users_equals_brute_force():
    check_cooccurrence_scores(fit_plain_model(), "together", *(column.to_numpy() for column in SHOP_PAIRS.columns))


def test_similarity_by_basket_equals_brute_force():
    basket_indices = 6 * ORDERS["user_id"].to_numpy() + ORDERS["order"].to_numpy()
    check_cooccurrence_scores(fit_order_model(), "basket", basket_indices, ORDERS["item_id"].to_numpy())


def test_timestamps_of_a_given_history_define_baskets_for_a_model_without_a_blend():
    model = LFM(factors=8, blend_split="none").fit(ORDERS)
    assert model.similar(5, by="basket", history=ORDERS) == fit_order_model().similar(5, by="basket")


@pytest.mark.parametrize("fit_model", [fit_plain_model, fit_blended_model])
def test_similarity_by_basket_rejects_log_without_baskets(fit_model):
    with pytest.raises(InputError, match=r"no basket with two items.*columns\.basket"):
        fit_model().similar(by="basket")


def test_huge_basket_is_sampled():
    history = pa.table({"user_id": [0] * 5000, "item_id": range(5000), "order": [0] * 5000})
    model = LFM(factors=2, epochs=1, basket_col="order").fit(history)
    assert 400 < len(group_similar_items(model.similar(1, by="basket"))) < 600


def test_cold_start_items_are_queries_and_results_by_factors():
    lists = group_similar_items(fit_order_model().similar(3, items=baskets.generate_item_table(), attributes=["kind"]))
    assert lists[100][0] == 101
    assert 7 in lists[102]
    assert 102 in lists[7]


@pytest.mark.parametrize("by", ["together", "basket"])
def test_cold_start_item_gets_the_cooccurrences_of_its_nearest_item(by):
    model = fit_order_model()
    options = {"items": baskets.generate_item_table(), "attributes": ["kind"]}
    nearest = group_similar_items(model.similar(1, **options))[102][0]
    lists = group_similar_items(model.similar(3, by=by, **options))
    assert lists[102] == lists[nearest]
    assert lists.keys() == {*range(baskets.ITEM_COUNT), 100, 101, 102}


def test_equal_vectors_tie_by_item_index_for_one_query_and_for_many():
    matrix = np.random.default_rng(0).normal(size=(83, 64)).astype(np.float32)
    matrix[60:] = matrix[60]
    index = build_cosine_index(matrix, np.arange(83) != 61)
    lists = index.find_neighbors(np.arange(83), 3).indices.reshape(83, 3).tolist()
    assert lists[70] == [60, 62, 63]
    assert [index.find_neighbors(np.array([item]), 3).indices.tolist() for item in range(83)] == lists

"""Lists, rules and fold-in, through the Python API on Arrow tables."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import LFM, InputError
from tests.support import data
from tests.support.shop_models import SHOP_PAIRS, fit_blended_model, fit_plain_model


def read_sorted_rows(lists):
    return sorted(data.read_rows(lists), key=lambda row: (row["user_id"], row["rank"]))


@pytest.fixture
def model():
    return fit_plain_model()


def test_top_n_equals_brute_force(model):
    users, items = data.read_factors(model)
    seen = data.group_items_by_user(SHOP_PAIRS)
    rows = data.read_rows(model.recommend(SHOP_PAIRS, 7))
    assert len(rows) == 7 * len(users)
    for row in rows:
        user = row["user_id"]
        scores = {
            item: np.dot(users[user][0], vector) + bias
            for item, (vector, bias) in items.items()
            if item not in seen[user]
        }
        assert row["score"] == pytest.approx(scores[row["item_id"]], abs=1e-5)
        assert row["score"] == pytest.approx(sorted(scores.values())[-row["rank"]], abs=1e-5)
        assert row["source"] == "model"


def test_rules_apply_before_top_n_selection(model):
    def recommend_for_first_user(**rules):
        return data.group_items_by_user(model.recommend(SHOP_PAIRS, **rules))[0]

    seen = data.group_items_by_user(SHOP_PAIRS)[0]
    unfiltered = recommend_for_first_user()
    assert sorted(recommend_for_first_user(allowed_items=pa.table({"item_id": [seen[0], 1, 2]}))) == [1, 2]
    filtered = recommend_for_first_user(blocked_items=pa.table({"item_id": unfiltered[:4]}))
    assert (len(filtered), filtered[:6]) == (10, unfiltered[4:])
    exclusions = pa.table({"user_id": [0] * 4, "item_id": unfiltered[:4]})
    lists = data.group_items_by_user(model.recommend(SHOP_PAIRS, exclusions=exclusions))
    assert lists[0] == filtered
    assert set(unfiltered[:4]) & {item for user in range(4, 240, 4) for item in lists[user]}
    assert set(recommend_for_first_user(exclude_seen=False)) & set(seen)


def test_allow_list_without_known_items_raises_input_error(model):
    with pytest.raises(InputError, match="allowed_items leaves no item"):
        model.recommend(SHOP_PAIRS, allowed_items=pa.table({"item_id": [777]}))


def test_listed_seen_item_has_source_repeat():
    seen = data.group_items_by_user(SHOP_PAIRS)
    rows = data.read_rows(fit_blended_model().recommend(n=30, exclude_seen=False))
    actual = {(row["item_id"] in seen[row["user_id"]], row["source"]) for row in rows}
    assert actual == {(True, "repeat"), (False, "model")}


def test_lists_are_not_padded_beyond_candidates(model):
    assert {len(items) for items in data.group_items_by_user(model.recommend(SHOP_PAIRS, 500)).values()} == {70}


def test_novelty_subtracts_log_popularity_from_scores(model):
    def compute_scores(novelty):
        rows = data.read_rows(model.recommend(SHOP_PAIRS, 80, novelty=novelty))
        return {(row["user_id"], row["item_id"]): row["score"] for row in rows}

    penalty = 0.5 * model.record.recipe["temperature"] * np.log(np.bincount(SHOP_PAIRS["item_id"]))
    expected = {(user, item): score - penalty[item] for (user, item), score in compute_scores(0).items()}
    assert compute_scores(0.5) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_history_defaults_to_training_history(exclude_seen):
    model = fit_blended_model()
    expected = read_sorted_rows(model.recommend(data.generate_shop(), exclude_seen=exclude_seen))
    assert read_sorted_rows(model.recommend(exclude_seen=exclude_seen)) == expected


def test_users_without_usable_history_get_popular_items(model):
    history = pa.concat_tables([SHOP_PAIRS, pa.table({"user_id": [500], "item_id": [777]})])
    lists = model.recommend(history, 3, users=pa.table({"user_id": [1, 500, 501, 501]}))
    popular = np.argsort(-np.bincount(SHOP_PAIRS["item_id"]), kind="stable")[:3].tolist()
    assert [data.group_items_by_user(lists)[user] for user in (500, 501)] == [popular, popular]
    sources = {(row["user_id"], row["source"]) for row in data.read_rows(lists)}
    assert sources == {(1, "model"), (500, "popular"), (501, "popular")}


@pytest.mark.parametrize(
    "options",
    [
        {"blocks": 2, "epochs": 8},
        {"loss": "squared", "epochs": 60},
        {"loss": "logistic"},
        pytest.param({"method": "join", "epochs": 60}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_new_and_changed_users_are_folded_in(request, options):
    if "method" in options:
        request.getfixturevalue("spark")
    model = LFM(factors=8, **options).fit(SHOP_PAIRS)
    is_kept = (pc.field("user_id") != 5) | (pc.field("timestamp") > data.START_TIMESTAMP + data.SECONDS_PER_DAY)
    history = data.generate_shop(user_count=280).filter(is_kept)
    changed = model.recommend(history, 5, only_changed=True)
    lists = data.group_items_by_user(changed)
    assert sorted(lists) == [5, *range(240, 280)]
    assert data.compute_category_precision(lists) > 0.95
    folded_in = model.recommend(history, 5).filter(pc.field("source") == "fold_in")
    expected = [pytest.approx(row, abs=1e-6) for row in read_sorted_rows(changed)]  # BLAS rounding depends on the batch
    assert read_sorted_rows(folded_in) == expected
    single_user = data.group_items_by_user(model.recommend(history.filter(pc.field("user_id") == 250), 5))
    assert single_user == {250: lists[250]}


@pytest.mark.parametrize("solver", ["dsgd", "lbfgs"])
def test_fold_in_predicts_ratings_of_new_users(solver):
    observed, held_out = data.generate_ratings()
    options = {"user_reg": 1, "item_reg": 1, "epochs": 25} if solver == "lbfgs" else {}
    model = LFM(feedback="explicit", factors=8, solver=solver, **options).fit(
        observed.filter(pc.field("user_id") < 100)
    )
    expected = {(row["user_id"], row["item_id"]): row["rating"] for row in held_out.to_pylist()}
    rows = data.read_rows(model.recommend(observed, 60, only_changed=True))
    assert np.sqrt(np.mean([(row["score"] - expected[row["user_id"], row["item_id"]]) ** 2 for row in rows])) < 0.4

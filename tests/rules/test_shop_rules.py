"""Assortments, boosts, rotation, new items and the control group: their inputs, errors and other interfaces."""

import math
import shutil

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable

from lfm_spark import InputError, LFMModel, Recommender
from lfm_spark.rules import match
from lfm_spark.rules.control_group import ControlGroupRule
from tests.support import data
from tests.support.commands import SHOP, run_on_table
from tests.support.shop_models import fit_blended_model, fit_plain_model

ITEMS = pa.table(
    {
        "item_id": range(84),
        "store": [[item % 3] for item in range(84)],
        "boost": [4.0 if item == 5 else None for item in range(84)],
        "published": [f"01/{1 + item % 13:02}/2024" for item in range(84)],  # month first
    }
)
USERS = pa.table({"user_id": range(239), "store": [user % 3 for user in range(239)]})


@pytest.fixture
def table_settings(tmp_path):
    item_file = data.write_parquet(tmp_path / "items.parquet", ITEMS)
    return [f"items.path={item_file}", f"users.path={data.write_parquet(tmp_path / 'users.parquet', USERS)}"]


def refresh_lists(lfm, shop_file, out, sets):
    log = lfm("recommend", "--model", out / "model", "--input", shop_file, "--output", out, sets=sets)
    return data.group_items_by_user(out / "recommendations"), log


def test_user_without_a_store_gets_no_list(lfm, shop_file, out, table_settings):
    lists, log = refresh_lists(lfm, shop_file, out, [*table_settings, "recommend.match=store"])
    assert "1 of 240 users get no list" in log
    assert set(lists) == set(range(239))
    assert all(len(items) == 10 and {item % 3 for item in items} == {user % 3} for user, items in lists.items())
    recommender = Recommender.load(out / "model")
    assert recommender.recommend(239) == recommender.recommend(history=[1]) == []
    assert {item % 3 for item, _ in recommender.recommend(history=[1], match=2)} == {2}
    assert {item % 3 for item, _ in recommender.recommend(0, n=80, match=["1", "2"])} == {1, 2}

    target_file = data.write_parquet(out.parent / "targets.parquet", item_id=[4, 5])
    lfm("audience", "--model", out / "model", "--items", target_file, "--output", out)
    assert {(row["item_id"], row["user_id"] % 3) for row in data.read_rows(out / "audiences")} == {(4, 1), (5, 2)}


def test_assortments_in_text_files_equal_typed_ones(lfm, shop_file, out, tmp_path):
    (tmp_path / "items.csv").write_text("ITEM_ID,Store\n" + "".join(f"{item},{item % 3} | 9\n" for item in range(80)))
    (tmp_path / "users.csv").write_text("User_Id,store\n" + "".join(f"{user},{user % 3}\n" for user in range(239)))
    sets = [f"items.path={tmp_path / 'items.csv'}", f"users.path={tmp_path / 'users.csv'}", "recommend.match=store"]
    expected = fit_blended_model().recommend(items=ITEMS, user_table=USERS, match="store")
    assert refresh_lists(lfm, shop_file, out, sets)[0] == data.group_items_by_user(expected)


@pytest.mark.parametrize(
    ("sets", "items", "message"),
    [
        (["recommend.match=region"], {}, "has no column 'region'"),
        (["recommend.match=boost"], {}, "users.path has no column 'boost'"),
        (["recommend.match=store", "users.path="], {}, "needs users.path"),
        (["recommend.match=store"], {"store": ["x"] * 84}, "No user shares a value"),
        (["recommend.match=store"], {"store": pa.nulls(84, pa.string())}, "No item of the model has a value"),
        *((["recommend.boost=boost"], {"boost": [value] * 84}, "must be above 0") for value in (0, -1, math.inf)),
        (["recommend.boost=boost"], {"boost": ["high"] * 84}, "not a number"),
        (["recommend.boost=boost"], {"item_id": range(100, 184)}, "No item of the model has a row"),
        (["recommend.only_seen=true", "recommend.exclude_seen=true"], {}, "only_seen needs exclude_seen=false"),
        (["recommend.cooldown_days=2"], {}, "Give --run-date"),
        (["recommend.cooldown_days=2", "output.keep_runs=2"], {}, "at least 3"),
        (["recommend.max_item_age_days=3"], {}, "needs items.published"),
        (["recommend.max_item_age_days=3", "items.published=store"], {}, "cannot hold times"),
        (["recommend.max_item_age_days=3", "items.published=published"], {"published": ["2020-01-01"] * 84}, "no item"),
        (["recommend.new_item_slots=1"], {}, "needs items.attributes or items.published"),
    ],
)
def test_invalid_rule_is_refused_before_training(lfm, tmp_path, table_settings, sets, items, message):
    data.write_parquet(tmp_path / "items.parquet", pa.table(ITEMS.to_pydict() | items))
    log = run_on_table(lfm, tmp_path, SHOP, sets=[*table_settings, *sets], status=2)
    assert message in log
    assert "epoch" not in log


def test_too_many_assortments_are_refused(monkeypatch):
    monkeypatch.setattr(match, "MAX_VALUE_ITEM_PAIRS", 239)
    with pytest.raises(InputError, match="3 values for 80 items"):
        fit_blended_model().recommend(items=ITEMS, user_table=USERS, match="store")


def test_boost_multiplies_the_odds_for_known_and_unknown_users():
    def get_scores(**rules):
        rows = data.read_rows(fit_blended_model().recommend(n=80, users=[0, 999], **rules))
        return {(row["user_id"], row["item_id"]): row["score"] for row in rows}

    expected = get_scores()
    expected[0, 5] += math.log(4)
    expected[999, 5] *= 4
    assert get_scores(items=ITEMS, boost="boost") == pytest.approx(expected, abs=1e-5)


def test_only_seen_omits_disliked_items_and_can_be_turned_off(lfm, tmp_path):
    rated = SHOP.append_column("rating", pa.array(np.arange(len(SHOP)) % 10))  # each user's first row is a dislike
    run_on_table(lfm, tmp_path, rated, sets=[*data.SMALL_MODEL, "recommend.only_seen=true"])
    histories = data.group_items_by_user(SHOP)
    lists = data.group_items_by_user(tmp_path / "out" / "recommendations")
    assert {user: set(items) for user, items in lists.items()} == {
        user: set(row[1:]) for user, row in histories.items()
    }
    items = dict(Recommender.load(tmp_path / "out" / "model", only_seen=False).recommend(0))
    assert len(items) == 10
    assert not set(items) & set(histories[0])


@pytest.mark.parametrize("fit_model", [fit_plain_model, fit_blended_model])
def test_slots_without_attributes_get_the_newest_untouched_items(fit_model):
    rows = data.read_rows(fit_model().recommend(items=ITEMS, published="published", new_item_slots=2, users=[0, 999]))
    assert len(rows) == 20
    if fit_model is fit_blended_model:
        assert [row["item_id"] for row in rows if row["item_id"] >= 80] == [83, 82, 83, 82]
    assert {(row["user_id"], row["item_id"]) for row in rows} >= {(0, 83), (0, 82), (999, 83), (999, 82)}


@pytest.mark.parametrize("output_setting", ["output.layout=nested", "output.format=delta"])
def test_cooldown_reads_only_earlier_dates(lfm, tmp_path, output_setting):
    out = tmp_path / "out"

    def run_night(day):
        sets = [*data.SMALL_MODEL, "recommend.cooldown_days=2", output_setting]
        run_on_table(lfm, tmp_path, SHOP, "--run-date", f"2024-01-{day}", sets=sets)
        if "delta" in output_setting:
            rows = pa.table(DeltaTable(out / "recommendations").scan()).to_pylist()
            return {(row["user_id"], row["item_id"]) for row in rows if str(row["run_date"]) == f"2024-01-{day}"}
        rows = data.read_rows(out / "recommendations" / f"run_date=2024-01-{day}")
        return {(row["user_id"], entry["item_id"]) for row in rows for entry in row["recommendations"]}

    first, second, third, fourth = map(run_night, (11, 12, 13, 14))
    assert len(first | second | third) == 3 * 2400
    assert fourth == first
    assert run_night(12) == second
    recommender = Recommender.load(out / "model")
    assert {(user, item) for user in range(240) for item, _ in recommender.recommend(user)} == fourth
    loaded_lists = LFMModel.load(out / "model", "embedded").recommend(SHOP, layout="rows")
    assert {(row["user_id"], row["item_id"]) for row in data.read_rows(loaded_lists)} == fourth

    copy = shutil.copytree(out / "model", tmp_path / "copy" / "model")
    with pytest.raises(InputError, match="needs the earlier lists"):
        Recommender.load(copy)
    assert len(Recommender.load(copy, cooldown_days=0).recommend(0)) == 10


@pytest.mark.parametrize("users", [pa.array(range(20_000)), pa.array(map(str, range(20_000)))], ids=["int", "text"])
def test_control_group_has_its_fraction_and_keeps_its_members(users):
    small, large = (ControlGroupRule(fraction).mark_control_users(users) for fraction in (0.1, 0.3))
    assert (small.mean(), large.mean()) == pytest.approx((0.1, 0.3), abs=0.01)
    assert large[small].all()


def test_control_users_get_the_trending_list_without_their_seen_items(lfm, shop_file, out):
    before = data.group_items_by_user(out / "recommendations")
    lists, _ = refresh_lists(lfm, shop_file, out, ["experiment.control_fraction=0.25"])
    control_users = {row["user_id"] for row in data.read_rows(out / "recommendations") if row["source"] == "control"}
    assert sorted(control_users)[:4] == [0, 4, 5, 6]  # a later release must assign the same users
    recommender = Recommender.load(out / "model")
    trending = list(dict(recommender.recommend(n=80)))
    histories = data.group_items_by_user(SHOP)
    for user, items in lists.items():
        unseen = [item for item in trending if item not in histories[user]]
        assert items == (unseen[:10] if user in control_users else before[user])
        rows = recommender.recommend_rows(user)
        assert [row.item for row in rows] == items
        assert {row.source == "control" for row in rows} == {user in control_users}
    lfm("explain", "--model", out / "model", "--input", shop_file, "--output", out)
    explanations = data.read_rows(out / "explanations")
    assert {row["because"] for row in explanations if row["user_id"] in control_users} == {"trending"}


def test_request_arguments(lfm, shop_file, out, table_settings):
    recommender = Recommender.load(out / "model")
    ranking = list(dict(recommender.recommend(0, n=80)))
    assert list(dict(recommender.recommend(0, candidates=[999, *ranking[::-3]]))) == ranking[::-3][::-1]
    assert recommender.recommend(0, candidates=[]) == []
    for arguments, message in [
        ({"candidates": "12"}, "Give a list"),
        ({"exclude": range(10**9)}, "limit is 10,000"),
        ({"exclude": ["x"]}, "exclude has"),
        ({"match": 1}, "needs a model with recommend.match"),
    ]:
        with pytest.raises(InputError, match=message):
            recommender.recommend(0, **arguments)
    refresh_lists(lfm, shop_file, out, [table_settings[0], "recommend.per=store"])
    recommender.refresh()
    assert recommender.shelves == [0, 1, 2]
    rows = recommender.recommend_rows(0, n=2, shelf=[2, 0])
    assert [(row.shelf, row.item % 3) for row in rows] == [(2, 2), (2, 2), (0, 0), (0, 0)]


def test_both_engines_apply_the_rules_alike(lfm, shop_file, tmp_path, table_settings):
    rules = ["match=store", "boost=boost", "cooldown_days=1", "max_item_age_days=9", "new_item_slots=1"]
    sets = [*table_settings, *(f"recommend.{rule}" for rule in rules), "items.published=published"]
    sets += [*data.SMALL_MODEL, "experiment.control_fraction=0.2", "output.layout=nested"]
    run_on_table(lfm, tmp_path, SHOP, "--run-date", "2024-01-11", sets=sets)
    out = tmp_path / "out"
    tables = []
    for engine in ("embedded", "spark"):
        options = ["--model", out / "model", "--input", shop_file, "--output", out, "--run-date", "2024-01-12"]
        lfm("recommend", *options, sets=[f"engine={engine}"])
        rows = data.read_rows(out / "recommendations" / "run_date=2024-01-12")
        tables.append(sorted(rows, key=lambda row: row["user_id"]))
    assert len(tables[0]) == 239
    assert tables[0] == tables[1]

"""Items that a model's stored history has as seen stay excluded when another history lacks them."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import LFM, LFMModel, Recommender
from tests.support import data
from tests.support.data import SECONDS_PER_DAY, SMALL_MODEL, START_TIMESTAMP

ALL_ITEMS = set(range(80))
SEEN = {user: set(items) for user, items in data.group_items_by_user(data.generate_shop()).items()}
ENGINES = ["embedded", pytest.param("spark", marks=pytest.mark.end_to_end)]


def select_newest_rows():
    """Return the last two rows of nine users, which are too few for the partial history check."""
    return data.generate_shop().filter(
        (pc.field("user_id") < 9) & (pc.field("timestamp") >= START_TIMESTAMP + 8 * SECONDS_PER_DAY)
    )


def get_item_sets(table):
    return {user: set(items) for user, items in data.group_items_by_user(table).items()}


def get_unseen_items(users):
    return {user: ALL_ITEMS - SEEN[user] for user in users}


def assert_explains_only_unseen_items(table):
    """An item without a supporting reason has no row, so the explained items are a subset."""
    actual = get_item_sets(table)
    assert {user: items & SEEN[user] for user, items in actual.items()} == {user: set() for user in range(9)}


@pytest.fixture
def run_command(lfm, published, tmp_path):
    def run(command, history, *arguments, sets=(), model=published / "model"):
        path = data.write_parquet(tmp_path / "history.parquet", history)
        output_directory = tmp_path / "output"
        lfm(command, "--model", model, "--input", path, "--output", output_directory, *arguments, sets=sets)
        return output_directory

    return run


@pytest.mark.parametrize("engine_name", ENGINES)
def test_recommend_excludes_stored_items_and_lists_only_input_users(run_command, engine_name):
    output = run_command("recommend", select_newest_rows(), sets=["recommend.n=80", f"engine={engine_name}"])
    assert get_item_sets(output / "recommendations") == get_unseen_items(range(9))


def test_only_changed_excludes_items_of_three_missing_days(run_command):
    is_missing = (pc.field("user_id") < 60) & (pc.field("timestamp") >= START_TIMESTAMP + 7 * SECONDS_PER_DAY)
    sets = ["recommend.n=80", "recommend.only_changed=true"]
    output = run_command("recommend", data.generate_shop().filter(~is_missing), sets=sets)
    assert get_item_sets(output / "changed_recommendations") == get_unseen_items(range(60))


def test_explain_excludes_stored_items(run_command):
    output = run_command("explain", select_newest_rows(), sets=["recommend.n=80"])
    assert_explains_only_unseen_items(output / "explanations")


def test_audience_excludes_stored_buyers(run_command, tmp_path):
    items = data.write_parquet(tmp_path / "items.parquet", item_id=sorted(ALL_ITEMS))
    output = run_command("audience", select_newest_rows(), "--items", items)
    assert get_item_sets(output / "audiences") == get_unseen_items(range(9))


def test_backfill_excludes_stored_items_only_up_to_run_date(run_command):
    shop = data.generate_shop().filter(pc.field("user_id") < 9)
    history = shop.filter(pc.field("timestamp") >= START_TIMESTAMP + 3 * SECONDS_PER_DAY)
    output = run_command("recommend", history, "--run-date", "2024-01-05", sets=["recommend.n=80"])
    past_items = get_item_sets(shop.filter(pc.field("timestamp") < START_TIMESTAMP + 5 * SECONDS_PER_DAY))
    assert get_item_sets(output / "recommendations") == {user: ALL_ITEMS - items for user, items in past_items.items()}


def test_backfill_ignores_stored_history_without_timestamps(lfm, run_command, tmp_path):
    path = data.write_parquet(tmp_path / "no_timestamps.parquet", data.generate_shop().drop(["timestamp"]))
    lfm("train", "--input", path, "--output", tmp_path / "trained", sets=SMALL_MODEL)
    shop = data.generate_shop().filter(pc.field("user_id") < 9)
    model = tmp_path / "trained" / "model"
    output = run_command("recommend", shop, "--run-date", "2024-01-05", sets=["recommend.n=80"], model=model)
    past_items = get_item_sets(shop.filter(pc.field("timestamp") < START_TIMESTAMP + 5 * SECONDS_PER_DAY))
    assert get_item_sets(output / "recommendations") == {user: ALL_ITEMS - items for user, items in past_items.items()}


@pytest.mark.parametrize("is_set_at_training", [True, False])
def test_stored_events_outside_events_seen_stay_listed(lfm, run_command, tmp_path, is_set_at_training):
    events = data.generate_shop().append_column("event", pa.array(["view", "purchase"] * 1200))
    path = data.write_parquet(tmp_path / "events.parquet", events)
    sets = [*SMALL_MODEL, "columns.event=event", *(["events.seen=purchase"] if is_set_at_training else [])]
    lfm("train", "--input", path, "--output", tmp_path / "trained", sets=sets)
    sets = ["recommend.n=80", "columns.event=event", "events.seen=purchase"]
    output = run_command("recommend", events, sets=sets, model=tmp_path / "trained" / "model")
    purchases = get_item_sets(events.filter(pc.field("event") == "purchase"))
    assert get_item_sets(output / "recommendations") == {user: ALL_ITEMS - items for user, items in purchases.items()}


@pytest.mark.parametrize("source", ["fitted", "loaded"])
def test_model_methods_exclude_stored_items(published, source):
    history = select_newest_rows()
    expected = get_unseen_items(range(9))
    with (
        LFM(factors=8).fit(data.generate_shop()) if source == "fitted" else LFMModel.load(published / "model") as model
    ):
        assert get_item_sets(model.recommend(history, 80)) == expected
        assert_explains_only_unseen_items(model.explain(history, 80))
        assert get_item_sets(model.audience(sorted(ALL_ITEMS), history)) == expected
        assert get_item_sets(model.recommend(history, 80, exclude_seen=False)) == dict.fromkeys(range(9), ALL_ITEMS)


def test_recommender_excludes_stored_items_of_the_given_user(published):
    recommender = Recommender.load(published / "model")
    for history in ([1, 2], {1: 1, 2: 1}, [{"item_id": 1}, {"item_id": 2}]):
        assert set(dict(recommender.recommend(4, history, 80))) == ALL_ITEMS - SEEN[4] - {1, 2}
        assert set(dict(recommender.recommend(None, history, 80))) == ALL_ITEMS - {1, 2}
    assert set(dict(recommender.recommend(4, [], 80))) == ALL_ITEMS - SEEN[4]
    with_repeats = Recommender.load(published / "model", exclude_seen=False)
    assert set(dict(with_repeats.recommend(4, [1, 2], 80))) == ALL_ITEMS

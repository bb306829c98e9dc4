"""`lfm recommend`: new lists from a stored model."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import InputError, LFMModel
from lfm_spark.cli.app import app
from lfm_spark.pipelines import refresh
from lfm_spark.ranking.recommend import recommend_items
from tests.support import data
from tests.support.commands import SHOP, WITHOUT_BLEND, read_model_json, replace_column, run_on_table
from tests.support.data import SECONDS_PER_DAY, SMALL_MODEL, START_TIMESTAMP
from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture
def run_command(lfm, tmp_path):
    return partial(run_on_table, lfm, tmp_path)


def assert_no_seen_item_is_listed(table_path, history):
    lists = data.group_items_by_user(table_path)
    assert not any(set(lists[user]) & set(seen) for user, seen in data.group_items_by_user(history).items())


def test_refresh_inherits_rules_of_the_model(run_command, tmp_path, monkeypatch):
    lists_path = tmp_path / "out" / "recommendations"
    data.write_parquet(tmp_path / "blocked.parquet", item_id=range(0, 80, 3))
    monkeypatch.chdir(tmp_path)
    run_command(SHOP, sets=[*SMALL_MODEL, "recommend.blocked_items=blocked.parquet", "recommend.n=20"])
    expected_rows = data.read_rows(lists_path)
    monkeypatch.chdir(REPOSITORY_ROOT)
    run_command(SHOP, command="recommend")
    assert data.read_rows(lists_path) == expected_rows
    python_lists = LFMModel.load(str(tmp_path / "out" / "model")).recommend(SHOP)
    assert data.group_items_by_user(python_lists) == data.group_items_by_user(lists_path)
    (tmp_path / "blocked.parquet").unlink()
    assert "recommend.blocked_items" in run_command(SHOP, command="recommend", status=2)
    run_command(SHOP, command="recommend", sets=["recommend.blocked_items="])
    assert {row["item_id"] % 3 for row in data.read_rows(lists_path)} == {0, 1, 2}


def test_refresh_inherits_input_filter(run_command, tmp_path):
    table = SHOP.append_column("consent", pa.array(SHOP["user_id"].to_numpy() >= 40))
    run_command(table, sets=[*WITHOUT_BLEND, "input.where=consent"])
    assert "engine: spark" not in run_command(table, command="recommend")
    assert min(data.group_items_by_user(tmp_path / "out" / "recommendations")) == 40


@pytest.mark.end_to_end
def test_inherited_input_filter_can_select_spark(run_command, tmp_path):
    run_command(SHOP, sets=[*WITHOUT_BLEND, "input.where=abs(user_id) >= 40"])
    assert "engine: spark, because input.where" in run_command(SHOP, command="recommend")
    assert min(data.group_items_by_user(tmp_path / "out" / "recommendations")) == 40
    assert "input.where needs Spark" in run_command(SHOP, command="recommend", sets=["engine=embedded"], status=2)


def test_undated_refresh_replaces_only_the_newest_date(run_command, tmp_path):
    config_options = ("--config", REPOSITORY_ROOT / "conf" / "nightly.toml")
    lists_path = tmp_path / "out" / "recommendations"
    for run_date in ("2024-01-08", "2024-01-09"):
        run_command(SHOP, "--run-date", run_date, *config_options, sets=SMALL_MODEL)
    earlier_files = data.snapshot_files(lists_path / "run_date=2024-01-08")
    for options in ((), config_options):
        run_command(data.generate_shop(user_count=244), *options, command="recommend")
    assert len(data.group_items_by_user(lists_path / "run_date=2024-01-09")) == 244
    assert_no_seen_item_is_listed(lists_path / "run_date=2024-01-09", SHOP)  # including the rows of January 10
    assert (tmp_path / "out" / "_LATEST").read_text() == "2024-01-09\n"
    assert data.snapshot_files(lists_path / "run_date=2024-01-08") == earlier_files


def test_refresh_restarts_if_a_new_model_is_published_meanwhile(lfm, shop_file, out, monkeypatch):
    new_model_rows = []

    def recommend_after_new_model(*arguments):
        if not new_model_rows:
            options = ["--input", shop_file, "--output", str(out), "--set", "seed=1", "--set", "model.factors=8"]
            app(["run", *options], standalone_mode=False)
            new_model_rows.extend(data.read_rows(out / "recommendations"))
        return recommend_items(*arguments)

    monkeypatch.setattr(refresh, "recommend_items", recommend_after_new_model)
    assert "starting again" in lfm("recommend", "--model", out / "model", "--input", shop_file, "--output", out)
    assert data.read_rows(out / "recommendations") == new_model_rows != []


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (SHOP.filter(pc.field("timestamp") > START_TIMESTAMP + 4 * SECONDS_PER_DAY), "only part"),
        (
            replace_column(
                data.generate_shop(seed=1), "timestamp", SHOP["timestamp"].to_numpy() + 20 * SECONDS_PER_DAY
            ),
            "only part",
        ),
        (replace_column(SHOP, "item_id", SHOP["item_id"].to_numpy() + 1000), "not this model's"),
    ],
)
def test_partial_or_unrelated_history_is_rejected(run_command, out, history, message):
    assert message in run_command(history, command="recommend", status=2)
    with pytest.raises(InputError, match=message):
        LFMModel.load(str(out / "model")).recommend(history)
    run_command(history, command="recommend", sets=["gate.max_drop=1"])


@pytest.mark.parametrize("rating", [-1, 0])
def test_negative_feedback_counts_as_seen(run_command, tmp_path, rating):
    ratings = np.where(np.arange(2400) % 10 < 3, rating, 1)
    ratings[:10] = rating  # user 0 has no positive
    table = SHOP.append_column("rating", pa.array(ratings))
    run_command(table, sets=SMALL_MODEL)
    assert_no_seen_item_is_listed(tmp_path / "out" / "recommendations", SHOP)
    run_command(table, command="recommend")
    assert_no_seen_item_is_listed(tmp_path / "out" / "recommendations", SHOP)


def test_new_negative_feedback_marks_user_as_changed(run_command, out):
    top_item = data.group_items_by_user(out / "recommendations")[3][0]
    timestamp = START_TIMESTAMP + 30 * SECONDS_PER_DAY
    new_row = pa.table({"user_id": [3], "item_id": [top_item], "timestamp": [timestamp], "rating": [-1]})
    history = pa.concat_tables([SHOP.append_column("rating", pa.array([1] * 2400)), new_row])
    run_command(history, command="recommend", sets=["recommend.only_changed=true"])
    changed_lists = data.group_items_by_user(out / "changed_recommendations")
    assert list(changed_lists) == [3]
    assert top_item not in changed_lists[3]


def test_window_limits_only_the_training_rows(run_command, tmp_path):
    old_timestamp = START_TIMESTAMP - 99 * SECONDS_PER_DAY
    inactive_user = pa.table({"user_id": [601] * 3, "item_id": [1, 5, 9], "timestamp": [old_timestamp] * 3})
    table = pa.concat_tables([SHOP, inactive_user])
    lists_path = tmp_path / "out" / "recommendations"
    run_command(table, "--run-date", "2024-01-10", sets=[*SMALL_MODEL, "input.window_days=6"])
    expected_rows = data.read_rows(lists_path)
    assert read_model_json(tmp_path / "out" / "model" / "run_date=2024-01-10")["pairs"] == 6 * 240
    assert_no_seen_item_is_listed(lists_path, table)
    assert {(row["item_id"] % 4, row["source"]) for row in expected_rows if row["user_id"] == 601} == {(1, "fold_in")}
    run_command(table, command="recommend")
    assert data.read_rows(lists_path) == expected_rows
    run_command(table, command="recommend", sets=["recommend.only_changed=true"])
    assert data.read_rows(tmp_path / "out" / "changed_recommendations") == []

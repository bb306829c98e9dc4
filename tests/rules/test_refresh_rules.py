"""Rules given to `lfm recommend` hold until the next model."""

import pytest
from deltalake import DeltaTable

from lfm_spark import LFMModel, Recommender
from lfm_spark.ranking.recommend import recommend_items
from tests.support import data

BLOCKED = set(range(0, 80, 3))


def get_listed_items(table):
    source = DeltaTable(table).to_pyarrow_table() if (table / "_delta_log").exists() else table
    return {row["item_id"] for row in data.read_rows(source)}


@pytest.fixture
def block_setting(tmp_path):
    path = tmp_path / ("ü%" * 60) / ("long" * 50) / "blocked.parquet"  # longer than a file name may be
    return f"recommend.blocked_items={data.write_parquet(path, item_id=sorted(BLOCKED))}"


@pytest.fixture
def refresh(lfm, shop_file):
    def run_refresh(output, *sets):
        lfm("recommend", "--model", output / "model", "--input", shop_file, "--output", output, sets=sets)
        return get_listed_items(output / "recommendations")

    return run_refresh


@pytest.mark.parametrize(
    ("options", "sets"),
    [([], []), (["--run-date", "2024-01-11"], []), ([], ["output.format=delta"]), ([], ["engine=spark"])],
    ids=["plain", "dated", "delta", "spark"],
)
def test_block_list_holds_until_the_next_model(lfm, refresh, shop_file, tmp_path, block_setting, options, sets):
    output = tmp_path / "out"
    training_command = "run", "--input", shop_file, "--output", output, *options
    lfm(*training_command, sets=[*data.SMALL_MODEL, *sets])
    assert not refresh(output, block_setting, *sets) & BLOCKED
    assert not refresh(output, *sets) & BLOCKED
    assert not refresh(output, *sets) & BLOCKED
    lfm(*training_command, sets=[*data.SMALL_MODEL, *sets])
    assert refresh(output, *sets) & BLOCKED


def test_empty_value_lifts_a_stored_rule(refresh, out, block_setting):
    refresh(out, block_setting)
    assert refresh(out, "recommend.blocked_items=") & BLOCKED
    assert refresh(out) & BLOCKED


def test_rule_of_a_changed_users_refresh_holds_but_its_scope_does_not(refresh, out, tmp_path, block_setting):
    users = data.write_parquet(tmp_path / "users.parquet", user_id=[1, 2])
    refresh(out, block_setting, "recommend.only_changed=true", f"recommend.users={users}", "recommend.n=2")
    assert not refresh(out) & BLOCKED
    assert len(data.read_rows(out / "recommendations")) == 240 * 10


def test_stored_rules_apply_to_other_commands_and_to_python(lfm, refresh, out, block_setting):
    recommender = Recommender.load(out / "model")
    refresh(out, block_setting)
    lfm("similar", "--model", out / "model", "--output", out)
    assert not {row["similar_item_id"] for row in data.read_rows(out / "similar_items")} & BLOCKED
    assert not set(LFMModel.load(out / "model").recommend(data.generate_shop())["item_id"].to_pylist()) & BLOCKED
    assert recommender.refresh()
    assert not {item for user in range(8) for item, _ in recommender.recommend(user=user)} & BLOCKED


def test_concurrent_plain_refresh_does_not_undo_a_block(refresh, out, block_setting, monkeypatch):
    def recommend_after_another_refresh(*arguments, **options):
        monkeypatch.undo()
        refresh(out, block_setting)
        return recommend_items(*arguments, **options)

    monkeypatch.setattr("lfm_spark.pipelines.refresh.recommend_items", recommend_after_another_refresh)
    assert not refresh(out) & BLOCKED

"""The gate keeps a faulty run from the published tables."""

import json
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.support import data
from tests.support.commands import SHOP, WITHOUT_BLEND, replace_column, run_on_table
from tests.support.data import SECONDS_PER_DAY, SMALL_MODEL, START_TIMESTAMP


@pytest.fixture
def run_command(lfm, tmp_path):
    return partial(run_on_table, lfm, tmp_path)


@pytest.mark.parametrize(("allowed_ids", "status"), [([], 2), ([999], 2), ([1, 2], 3)])
@pytest.mark.parametrize("command", ["run", "recommend"])
def test_gate_rejects_allow_list_that_drops_most_rows(run_command, out, tmp_path, command, allowed_ids, status):
    allow_list = data.write_parquet(tmp_path / "allowed.parquet", item_id=pa.array(allowed_ids, pa.int64()))
    sets = [*SMALL_MODEL, f"recommend.allowed_items={allow_list}"]
    log = run_command(SHOP, command=command, sets=sets, status=status)
    assert ("gate.max_drop=1" if status == 3 else "allowed_items") in log
    if status == 3:
        run_command(SHOP, command=command, sets=[*sets, "gate.max_drop=1"])
        run_command(SHOP, command=command, sets=sets)  # the accepted counts are the new references


def test_gate_accepts_shorter_lists_that_were_requested(run_command, out):
    run_command(SHOP, sets=[*SMALL_MODEL, "recommend.n=2"])
    assert len(data.read_rows(out / "recommendations")) == 480


@pytest.mark.parametrize(
    ("item_ids", "count_name"), [(np.zeros(2400, int), "pairs"), (SHOP["item_id"].to_numpy() % 50, "items")]
)
def test_gate_rejects_collapsed_item_ids(run_command, out, item_ids, count_name):
    table = replace_column(SHOP, "item_id", item_ids)
    assert f"The {count_name} fell" in run_command(table, sets=SMALL_MODEL, status=3)


def test_gate_rejects_first_run_without_any_list(run_command):
    table = replace_column(SHOP, "item_id", [0] * 2400)
    assert "None of the 240 users" in run_command(table, sets=WITHOUT_BLEND, status=3)


def test_gate_rejects_gradual_loss_of_users(run_command, out):
    run_command(SHOP.filter(pc.field("user_id") < 173), sets=SMALL_MODEL)
    assert "from a recent" in run_command(SHOP.filter(pc.field("user_id") < 125), sets=SMALL_MODEL, status=3)


def test_gate_rejects_stale_input_of_dated_run(run_command):
    run_command(SHOP, "--run-date", "2024-01-20", sets=WITHOUT_BLEND)
    assert "gate.max_age_days" in run_command(SHOP, "--run-date", "2024-04-01", sets=WITHOUT_BLEND, status=3)
    assert "2024-01-10" in run_command(SHOP, "--run-date", "2024-04-01", command="recommend", status=3)
    run_command(SHOP, "--run-date", "2024-04-01", sets=[*WITHOUT_BLEND, "gate.max_age_days=90"])


def test_gate_rejects_stale_input_of_undated_run(run_command, out, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 20 * SECONDS_PER_DAY)
    run_command(SHOP, sets=SMALL_MODEL)
    monkeypatch.setattr(time, "time", lambda: now + 40 * SECONDS_PER_DAY)
    assert "no row has arrived for 40 days" in run_command(SHOP, sets=SMALL_MODEL, status=3)
    run_command(replace_column(SHOP, "timestamp", SHOP["timestamp"].to_numpy() + SECONDS_PER_DAY), sets=SMALL_MODEL)


def test_gate_rejects_run_if_a_check_cannot_run(run_command, out):
    sets = [*SMALL_MODEL, "gate.max_age_days=3"]
    assert "needs timestamps" in run_command(SHOP.drop(["timestamp"]), sets=sets, status=3)
    (out / "model" / "model.json").write_text("{")
    assert "cannot be compared" in run_command(SHOP, sets=SMALL_MODEL, status=3)
    run_command(SHOP, sets=[*SMALL_MODEL, "gate.max_drop=1"])


def test_one_row_dated_2100_does_not_disable_quality_floors(run_command):
    outlier = pa.table({"user_id": [1], "item_id": [5], "timestamp": [4_102_444_800]})
    sets = [*SMALL_MODEL, "train.warm_start=true", "validation.split=random", "validation.fraction=0.3"]
    first_week = SHOP.filter(pc.field("timestamp") < START_TIMESTAMP + 7 * SECONDS_PER_DAY)
    run_command(pa.concat_tables([first_week, outlier]), sets=sets)
    shuffled = replace_column(SHOP, "item_id", np.random.default_rng(0).permutation(SHOP["item_id"]))
    run_command(pa.concat_tables([shuffled, outlier]), sets=sets, status=3)


@pytest.mark.parametrize(
    ("sets", "status", "message"),
    [
        (["input.where=user_id < 100"], 3, "gate.max_drop=1"),
        (["validation.split=random", "gate.min_vs_popular=50"], 3, "the most popular items"),
        (["train.loss=squared", "train.learning_rate=10"], 1, "train.learning_rate"),
    ],
)
def test_rejected_or_failed_run_leaves_tables_unchanged(lfm, shop_file, out, sets, status, message):
    files_before = data.snapshot_files(out)
    assert message in lfm("run", "--input", shop_file, "--output", out, sets=[*SMALL_MODEL, *sets], status=status)
    files_after = data.snapshot_files(out)
    rejections = [json.loads(files_after.pop(name)) for name in list(files_after) if name.startswith("refused")]
    assert files_after == files_before
    assert [message in figures["reason"] for figures in rejections] == [True] * (status == 3)


def test_gate_can_be_overridden_and_compares_with_previous_model(run_command, out):
    table = data.generate_shop(user_count=150)
    sets = [*SMALL_MODEL, "validation.split=random", "blend.split=none"]
    run_command(table, sets=[*sets, "gate.max_drop=1", "validation.every=40"])
    assert len(data.group_items_by_user(out / "recommendations")) == 150
    untrained = ["train.learning_rate=1e-6", "train.epochs=1", "gate.min_vs_popular=0"]
    assert "the previous model" in run_command(table, sets=[*sets, *untrained], status=3)


def test_lists_of_some_users_never_replace_those_of_all_users(run_command, out, tmp_path):
    history = data.generate_shop(user_count=242)
    users = data.write_parquet(tmp_path / "users.parquet", history)
    files_before = data.snapshot_files(out / "recommendations")
    assert "all users" in run_command(history, command="recommend", sets=[f"recommend.users={users}"], status=2)
    assert "users with lists fell" in run_command(data.generate_shop(user_count=9), command="recommend", status=3)
    run_command(history, command="recommend", sets=["recommend.only_changed=true"])
    assert sorted(data.group_items_by_user(out / "changed_recommendations")) == [240, 241]
    assert data.snapshot_files(out / "recommendations") == files_before


def test_gate_rejects_similar_items_table_that_shrinks(lfm, out, tmp_path):
    command = ("similar", "--model", out / "model", "--output", out)
    lfm(*command)
    lfm(*command, sets=["recommend.n=5"])
    allow_list = data.write_parquet(tmp_path / "allowed.parquet", item_id=[1, 2])
    assert "The rows fell" in lfm(*command, sets=[f"recommend.allowed_items={allow_list}"], status=3)
    assert len(data.read_rows(out / "similar_items")) == 80 * 5

"""Erased and removed users stay out of what later commands write."""

import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.cli.app import app
from lfm_spark.pipelines import refresh, train
from tests.support import data
from tests.support.commands import WITHOUT_BLEND, read_model_json, replace_column, run_on_table
from tests.support.erasure import (
    FIRST_USER,
    QUICK_MODEL,
    TEXT_SHOP,
    drop_users,
    erase_users,
    find_files_with_id,
    format_user,
)


@pytest.fixture(scope="module")
def text_output(lfm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")
    run_on_table(lfm, directory, TEXT_SHOP, sets=QUICK_MODEL)
    return directory / "out"


@pytest.fixture
def output(text_output, tmp_path):
    return Path(shutil.copytree(text_output, tmp_path / "out"))


@pytest.fixture
def input_file(tmp_path):
    return data.write_parquet(tmp_path / "old.parquet", TEXT_SHOP)


@pytest.fixture
def items_file(tmp_path):
    return data.write_parquet(tmp_path / "items.parquet", item_id=list(range(8)))


def test_old_input_does_not_bring_the_user_back(lfm, output, input_file, items_file, tmp_path):
    erase_users(lfm, output, [FIRST_USER])
    elsewhere = tmp_path / "elsewhere"
    options = ("--model", output / "model", "--input", input_file, "--output", elsewhere)
    for command in (["recommend"], ["explain"], ["predict"], ["export"], ["audience", "--items", items_file]):
        assert "with an erased user" in lfm(*command, *options)
    users_file = data.write_parquet(tmp_path / "users.parquet", user_id=[FIRST_USER, "new"])
    lfm("recommend", *options[:-1], elsewhere / "some", sets=[f"recommend.users={users_file}"])
    assert list(data.group_items_by_user(elsewhere / "some" / "recommendations")) == ["new"]
    assert len(data.read_rows(elsewhere / "predictions")) == 2390
    assert not find_files_with_id(elsewhere, FIRST_USER)

    lfm("run", "--input", input_file, "--output", output, sets=[*QUICK_MODEL, "train.warm_start=true"])
    assert read_model_json(output / "model")["rows"] == {"read": 2400, "an erased user": 10}
    assert not find_files_with_id(output, FIRST_USER)
    samples = TEXT_SHOP.append_column("label", pa.array((np.arange(2400) % 10 > 0).astype(int)))
    lfm("train", "--samples", data.write_parquet(tmp_path / "samples.parquet", samples), "--output", output)
    assert not find_files_with_id(output, FIRST_USER)


@pytest.mark.parametrize("sets", [QUICK_MODEL, WITHOUT_BLEND], ids=["blend", "no_blend"])
def test_only_rows_after_the_erasure_count(lfm, output, tmp_path, sets):
    erase_users(lfm, output, [FIRST_USER])
    now = int(time.time())
    new_rows = pa.table({"user_id": [FIRST_USER] * 3, "item_id": [1, 2, 3], "timestamp": [now + 2, now - 60, None]})
    table = pa.concat_tables([TEXT_SHOP, new_rows])
    assert "12 with an erased user" in run_on_table(lfm, tmp_path, table, sets=sets)
    assert data.group_items_by_user(output / "model" / "history", "user", "item")[FIRST_USER] == [1]
    assert (read_model_json(output / "model")["newest_timestamp"] is None) == (sets is WITHOUT_BLEND)
    options = ("--model", output / "model", "--input", tmp_path / "in.parquet", "--output", output)
    lfm("predict", *options)
    assert data.group_items_by_user(output / "predictions")[FIRST_USER] == [1]
    users_file = data.write_parquet(tmp_path / "users.parquet", user_id=[FIRST_USER])
    lfm("recommend", *options[:-1], tmp_path / "some", sets=[f"recommend.users={users_file}"])
    assert list(data.group_items_by_user(tmp_path / "some" / "recommendations")) == [FIRST_USER]


def test_erasures_accumulate_and_apply_to_rows_without_times(lfm, output, tmp_path):
    for index in range(2):
        erase_users(lfm, output, [format_user(index)])
    assert "20 with an erased user" in run_on_table(lfm, tmp_path, TEXT_SHOP.drop(["timestamp"]), sets=WITHOUT_BLEND)
    next((output / "_erasures").glob("part-*")).unlink()
    assert "is incomplete" in run_on_table(lfm, tmp_path, TEXT_SHOP, sets=WITHOUT_BLEND, status=2)


def test_hashes_differ_between_outputs(lfm, output, tmp_path):
    other_output = Path(shutil.copytree(output, tmp_path / "other"))
    hashes = set()
    for directory in (output, other_output):
        erase_users(lfm, directory, [FIRST_USER])
        hashes |= {row["hash"] for row in data.read_rows(directory / "_erasures")}
    assert len(hashes) == 2


@pytest.mark.parametrize(("module", "command"), [(train, "run"), (refresh, "recommend")])
def test_command_in_flight_restarts_without_the_user(lfm, output, tmp_path, monkeypatch, module, command):
    users_file = data.write_parquet(tmp_path / "users.parquet", user_id=[FIRST_USER])
    stage_lists = module.stage_lists

    def stage_lists_and_erase(*arguments):
        stage_lists(*arguments)
        if not (output / "_erasures").exists():
            app(["erase", "--users", users_file, "--output", str(output)], standalone_mode=False)

    monkeypatch.setattr(module, "stage_lists", stage_lists_and_erase)
    sets = [*QUICK_MODEL, "train.checkpoint_seconds=0"] if command == "run" else []
    log = run_on_table(lfm, tmp_path, TEXT_SHOP, command=command, sets=sets)
    assert "is in progress" in log
    assert "starting again" in log
    assert not find_files_with_id(output, FIRST_USER)
    assert len(data.group_items_by_user(output / "recommendations")) == 239


@pytest.mark.parametrize("table_format", ["parquet", "delta"])
def test_gate_accepts_a_large_erasure_and_still_rejects_a_further_drop(lfm, tmp_path, table_format):
    is_erased = np.arange(2400) < 1500
    table = replace_column(TEXT_SHOP, "item_id", TEXT_SHOP["item_id"].to_numpy() + 100 * is_erased)
    erased_users = list(map(format_user, range(150)))
    sets = [*WITHOUT_BLEND, f"output.format={table_format}"]
    run_on_table(lfm, tmp_path, table, sets=sets)
    erase_users(lfm, tmp_path / "out", erased_users)
    assert "fell from" in run_on_table(lfm, tmp_path, table[1900:], sets=sets, status=3)
    run_on_table(lfm, tmp_path, drop_users(table, erased_users), sets=sets)


@pytest.mark.parametrize("refresh_sets", [[], ["recommend.only_changed=true"]], ids=["full", "only_changed"])
def test_user_removed_from_the_input_is_gone_from_later_tables(lfm, tmp_path, items_file, refresh_sets):
    output = tmp_path / "out"
    model = ("--model", output / "model", "--output", output)
    run_on_table(lfm, tmp_path, TEXT_SHOP, "--run-date", "2024-01-09", sets=QUICK_MODEL)
    run_on_table(lfm, tmp_path, TEXT_SHOP, command="recommend", sets=["recommend.only_changed=true"])
    lfm("export", *model, "--run-date", "2024-01-09")
    assert find_files_with_id(output / "changed_recommendations", FIRST_USER)
    assert find_files_with_id(output / "user_vectors", FIRST_USER)

    table = drop_users(TEXT_SHOP, [FIRST_USER])
    run_on_table(lfm, tmp_path, table, command="recommend", sets=refresh_sets)
    run_on_table(lfm, tmp_path, table[:50], command="recommend", sets=["recommend.only_changed=true"])
    later = ("--model", output / "model", "--output", tmp_path / "later")
    lfm("audience", *later, "--items", items_file)
    lfm("export", *later)
    assert len(data.read_rows(tmp_path / "later" / "user_vectors")) == 239
    assert not find_files_with_id(tmp_path / "later", FIRST_USER) | find_files_with_id(output / "_refresh", FIRST_USER)

    sets = [*QUICK_MODEL, "output.keep_runs=1", "train.warm_start=true"]
    assert "starting warm" in run_on_table(lfm, tmp_path, table, "--run-date", "2024-01-10", sets=sets)
    assert not find_files_with_id(output, FIRST_USER)
    assert {path.name for path in output.iterdir()} == {"_LATEST", "_work", "model", "monitor", "recommendations"}


def test_refresh_of_a_selection_removes_no_user(lfm, output, tmp_path):
    run_on_table(lfm, tmp_path, TEXT_SHOP[:500], command="recommend", sets=["recommend.only_changed=true"])
    lfm("export", "--model", output / "model", "--output", output)
    assert len(data.read_rows(output / "user_vectors")) == 240

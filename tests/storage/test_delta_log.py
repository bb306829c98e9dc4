"""Delta tables after log cleanup, RESTORE and damage, and with deletion vectors."""

import json
import shutil

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from lfm_spark.storage.output import OutputTransaction
from lfm_spark.storage.paths import parse_local_path
from tests.support import data


@pytest.fixture
def table(tmp_path):
    return tmp_path / "lists" / "recommendations"


@pytest.fixture
def run_recommend(lfm, published, shop_file, table):
    def run_command(*sets, day=None, status=0):
        arguments = ["--model", published / "model", "--input", shop_file, "--output", table.parent]
        arguments += ["--run-date", f"2024-01-{day}"] if day else []
        return lfm("recommend", *arguments, sets=["output.format=delta", *sets], status=status)

    return run_command


@pytest.fixture
def user_subset_setting(tmp_path):
    return "recommend.users=" + data.write_parquet(tmp_path / "users.parquet", user_id=[1, 2])


def clean_up_log(table):
    """Write a checkpoint, and let the library delete every commit before it."""
    DeltaTable(table).alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
    DeltaTable(table).create_checkpoint()
    DeltaTable(table).cleanup_metadata()
    assert len(list((table / "_delta_log").glob("*.json"))) == 1


def rewrite_files(table):
    DeltaTable(table).delete("user_id = 7")


def read_list_length(table):
    return OutputTransaction(parse_local_path(table.parent)).read_table_metadata(table.name).get("n")


@pytest.mark.parametrize("day", [None, 10])
def test_gate_applies_after_log_cleanup(run_recommend, table, user_subset_setting, tmp_path, day):
    run_recommend(day=day)
    rewrite_files(table)
    row_count = len(pl.read_delta(str(table)))
    clean_up_log(table)
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    assert "lists of all users" in run_recommend(user_subset_setting, day=day, status=2)
    allowed = data.write_parquet(tmp_path / "allowed.parquet", item_id=[0, 1])
    assert "fell from" in run_recommend(f"recommend.allowed_items={allowed}", day=day, status=3)
    assert len(pl.read_delta(str(table))) == row_count


@pytest.mark.parametrize("days", [(None, None), (10, 10), (10, 11)])
@pytest.mark.parametrize("maintain_table", [None, clean_up_log, rewrite_files])
def test_metadata_describes_restored_rows(run_recommend, table, days, maintain_table):
    run_recommend("recommend.n=7", day=days[0])
    run_recommend("recommend.n=3", day=days[1])
    assert read_list_length(table) == 3
    DeltaTable(table).restore(0)
    if maintain_table:
        maintain_table(table)
    assert read_list_length(table) == 7


def test_table_without_archive_is_archived_even_by_a_refused_run(run_recommend, table, user_subset_setting):
    run_recommend("recommend.n=7")
    shutil.rmtree(table / "_lfm_runs", ignore_errors=True)
    run_recommend(user_subset_setting, status=2)
    clean_up_log(table)
    assert read_list_length(table) == 7


def test_table_without_any_metadata_is_protected_as_all_users(run_recommend, table, user_subset_setting):
    run_recommend()
    shutil.rmtree(table / "_lfm_runs", ignore_errors=True)
    clean_up_log(table)
    assert "lists of all users" in run_recommend(user_subset_setting, status=2)
    run_recommend("recommend.n=7")
    assert read_list_length(table) == 7


@pytest.mark.parametrize("size", [0, 40])
def test_truncated_output_log_is_refused(run_recommend, table, size):
    run_recommend()
    run_recommend()
    commit = table / "_delta_log" / f"{1:020}.json"
    commit.write_bytes(commit.read_bytes()[:size])
    before = data.snapshot_files(table.parent)
    assert "truncated or damaged" in run_recommend(status=2)
    assert data.snapshot_files(table.parent) == before


@pytest.mark.parametrize("size", [0, 40])
def test_truncated_input_log_is_refused(lfm, tmp_path, size):
    for _ in range(2):
        write_deltalake(tmp_path / "in", data.generate_shop(), mode="append")
    commit = tmp_path / "in" / "_delta_log" / f"{1:020}.json"
    commit.write_bytes(commit.read_bytes()[:size])
    assert "truncated or damaged" in lfm("run", "--input", tmp_path / "in", "--output", tmp_path / "out", status=2)


def test_deletion_vectors_are_refused_only_if_in_use(lfm, published, tmp_path):
    write_deltalake(tmp_path / "in", data.generate_shop(), configuration={"delta.enableDeletionVectors": "true"})
    command = ("recommend", "--model", published / "model", "--input", tmp_path / "in", "--output", tmp_path / "out")
    lfm(*command)
    expected = data.group_items_by_user(published / "recommendations")
    assert data.group_items_by_user(tmp_path / "out" / "recommendations") == expected
    commit = tmp_path / "in" / "_delta_log" / f"{0:020}.json"
    actions = [json.loads(line) for line in commit.read_text().splitlines()]
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 34, "cardinality": 1}
    next(action["add"] for action in actions if "add" in action)["deletionVector"] = vector
    commit.write_text("\n".join(map(json.dumps, actions)))
    assert "uses deletionVectors" in lfm(*command, status=2)

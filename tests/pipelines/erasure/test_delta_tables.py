"""Erasure from a Delta table covers its earlier files, and the statistics in its commits and checkpoints."""

import deltalake
import pyarrow as pa
import pytest

from lfm_spark.storage.delta import DeltalakeWriter
from tests.support import data
from tests.support.commands import WITHOUT_BLEND, run_on_table
from tests.support.erasure import FIRST_USER, TEXT_SHOP, erase_users, find_files_with_id, format_user
from tests.support.publishing import ProcessKilled

COLUMN = 'the "User"'
SHOP = TEXT_SHOP.rename_columns([COLUMN, "item_id", "timestamp"])
SETS = (*WITHOUT_BLEND, "output.format=delta", f"columns.user={COLUMN}")


def read_delta_rows(table):
    rows = pa.table(deltalake.DeltaTable(table).scan()).to_pylist()
    return sorted(rows, key=str)


@pytest.mark.parametrize("layout", ["rows", "nested"])
def test_no_version_or_log_file_holds_the_user(lfm, tmp_path, layout):
    sets = [*SETS, f"output.layout={layout}"]
    table = tmp_path / "out" / "recommendations"
    for day in (8, 9, 9):
        run_on_table(lfm, tmp_path, SHOP, "--run-date", f"2024-01-0{day}", sets=sets)
        deltalake.DeltaTable(table).create_checkpoint()
    (table / "run_date=2024-01-09" / "part-truncated.parquet").write_bytes(b"PAR1")
    rows = read_delta_rows(table)
    erase_users(lfm, tmp_path / "out", [FIRST_USER], COLUMN)
    assert not find_files_with_id(tmp_path / "out", FIRST_USER)
    assert read_delta_rows(table) == [row for row in rows if row[COLUMN] != FIRST_USER]
    deltalake.DeltaTable(table).create_checkpoint()
    run_on_table(lfm, tmp_path, SHOP, "--run-date", "2024-01-10", sets=sets)
    assert not find_files_with_id(tmp_path / "out", FIRST_USER)
    assert len({(row[COLUMN], row["run_date"]) for row in read_delta_rows(table)}) == 3 * 239


def test_user_who_was_deleted_and_vacuumed_earlier_leaves_the_log(lfm, tmp_path):
    run_on_table(lfm, tmp_path, SHOP, sets=[*WITHOUT_BLEND, "output.format=delta", f"columns.user={COLUMN}"])
    table = deltalake.DeltaTable(tmp_path / "out" / "recommendations")
    table.delete(f"""`{COLUMN}` = '{FIRST_USER}'""")
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert len(find_files_with_id(tmp_path / "out" / "recommendations", FIRST_USER)) == 2
    erase_users(lfm, tmp_path / "out", [FIRST_USER], COLUMN)
    assert not find_files_with_id(tmp_path / "out", FIRST_USER)


def test_rerun_finishes_an_erasure_that_was_killed_after_the_delta_commit(lfm, tmp_path, monkeypatch):
    run_on_table(lfm, tmp_path, SHOP, sets=SETS)
    table = tmp_path / "out" / "recommendations"
    deltalake.DeltaTable(table).alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    delete_ids = DeltalakeWriter.delete_ids

    def delete_ids_and_exit(*arguments):
        delete_ids(*arguments)
        raise ProcessKilled

    with monkeypatch.context() as patch, pytest.raises(ProcessKilled):
        patch.setattr(DeltalakeWriter, "delete_ids", delete_ids_and_exit)
        erase_users(lfm, tmp_path / "out", [FIRST_USER], COLUMN)
    assert find_files_with_id(table / "_change_data", FIRST_USER)
    erase_users(lfm, tmp_path / "out", [FIRST_USER], COLUMN)
    assert not find_files_with_id(tmp_path / "out", FIRST_USER)
    assert {row[COLUMN] for row in read_delta_rows(table)} == set(map(format_user, range(1, 240)))


def test_predictions_with_a_nested_integer_user_column(lfm, tmp_path):
    shop = data.generate_shop()
    table = pa.table({"item_id": shop["item_id"], "visit": [{"user": user} for user in shop["user_id"].to_pylist()]})
    output = tmp_path / "out"
    run_on_table(lfm, tmp_path, table, sets=[*WITHOUT_BLEND, "columns.user=visit.user"])
    options = ("--model", output / "model", "--input", tmp_path / "in.parquet", "--output", output)
    lfm("predict", *options, sets=["output.format=delta"])
    erase_users(lfm, output, [7], "id", sets=["columns.user=id"])
    assert {row["visit"]["user"] for row in read_delta_rows(output / "predictions")} == set(range(240)) - {7}

"""All dates of a table have the same columns and types."""

from unittest.mock import Mock

import polars as pl
import pyarrow as pa
import pytest

from lfm_spark.pipelines import train
from tests.support import data

SHOP = data.generate_shop(user_count=40)
SETS = (*data.SMALL_MODEL, "train.epochs=1", "blend.split=none")
TEXT_ITEMS = SHOP.set_column(1, "item_id", pa.array([f"i{item}" for item in SHOP["item_id"].to_pylist()]))
INT32_USERS = SHOP.set_column(0, "user_id", SHOP["user_id"].cast(pa.int32()))


class TrainingStarted(BaseException):
    pass


def run_pipeline(lfm, directory, table, day, *sets, status=0):
    path = data.write_parquet(directory / "input.parquet", table)
    arguments = ("--input", path, "--output", directory / "out", "--run-date", f"2024-01-{day}")
    return lfm("run", *arguments, sets=[*SETS, *sets], status=status)


@pytest.mark.parametrize("output_format", ["parquet", "delta"])
@pytest.mark.parametrize(
    ("table", "first_layout", "second_layout", "expected"),
    [
        (TEXT_ITEMS, "flat", "flat", "'item_id' is string in this run and bigint"),
        (INT32_USERS, "flat", "flat", "'user_id' is int in this run and bigint"),
        (TEXT_ITEMS, "nested", "nested", "item_id' is string in this run and bigint"),
        (SHOP, "flat", "nested", "output.layout"),
    ],
    ids=["text", "int32", "nested-text", "layout"],
)
def test_schema_change_is_refused_before_training(
    lfm, tmp_path, monkeypatch, output_format, table, first_layout, second_layout, expected
):
    def get_settings(layout):
        return [f"output.format={output_format}", *(["output.layout=nested"] if layout == "nested" else [])]

    for day in (10, 11):
        run_pipeline(lfm, tmp_path, SHOP, day, *get_settings(first_layout))
    before = data.snapshot_files(tmp_path / "out")
    monkeypatch.setattr(train, "ModelFit", Mock(side_effect=TrainingStarted))
    assert expected in run_pipeline(lfm, tmp_path, table, 12, *get_settings(second_layout), status=2)
    assert data.snapshot_files(tmp_path / "out") == before
    with pytest.raises(TrainingStarted):  # an unchanged schema reaches the patch
        run_pipeline(lfm, tmp_path, SHOP, 12, *get_settings(first_layout))


@pytest.mark.parametrize(("day", "sets"), [(10, []), (11, ["output.keep_runs=1"])])
def test_id_type_may_change_if_no_other_date_remains(lfm, tmp_path, day, sets):
    run_pipeline(lfm, tmp_path, SHOP, 10)
    run_pipeline(lfm, tmp_path, TEXT_ITEMS, day, *sets)
    assert pl.read_parquet(tmp_path / "out" / "recommendations")["item_id"].dtype == pl.String


@pytest.mark.parametrize("table", [INT32_USERS, SHOP.append_column("store", SHOP["user_id"])], ids=["type", "column"])
def test_schema_change_of_predictions_is_refused(lfm, engine, published, tmp_path, table):
    def run_predict(rows, day, status=0):
        arguments = ("--input", data.write_parquet(tmp_path / "input.parquet", rows), "--output", tmp_path / "out")
        arguments += ("--model", published / "model", "--run-date", f"2024-01-{day}")
        return lfm("predict", *arguments, sets=[f"engine={engine.name}"], status=status)

    run_predict(SHOP, 10)
    run_predict(SHOP, 11)
    assert "could not be read as a whole" in run_predict(table, 12, status=2)
    assert pl.read_parquet(tmp_path / "out" / "predictions")["run_date"].n_unique() == 2

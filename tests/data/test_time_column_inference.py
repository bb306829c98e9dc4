"""Inference of a time column that is not called `timestamp`."""

import json

import pyarrow as pa
import pytest

from lfm_spark import LFM
from tests.support import data


def create_shop(time_column):
    return data.generate_shop().rename_columns(["user_id", "item_id", time_column])


def run_job(lfm, directory, table, *sets):
    path = data.write_parquet(directory / "input.parquet", table)
    return " ".join(lfm("run", "--input", path, "--output", directory, sets=[*data.SMALL_MODEL, *sets]).split())


def read_newest_timestamp(directory):
    return json.loads((directory / "model" / "model.json").read_text())["newest_timestamp"]


@pytest.mark.parametrize("name", ["event_time", "eventdate", "InvoiceDate", "ts"])
def test_conventional_column_name_gives_the_same_lists(lfm, tmp_path, published, name):
    output = run_job(lfm, tmp_path, create_shop(name))
    expected = data.group_items_by_user(published / "recommendations")
    assert data.group_items_by_user(tmp_path / "recommendations") == expected
    assert f"times are read from column '{name}'" in output


def test_python_infers_the_time_column():
    assert LFM(factors=4, epochs=1).fit(create_shop("event_time")).record.newest_timestamp is not None


@pytest.mark.parametrize("names", [["signup"], ["event_time", "created_at"]])
def test_other_time_columns_are_only_logged(lfm, tmp_path, names):
    table = data.generate_shop().drop_columns("timestamp")
    for name in names:
        table = table.append_column(name, data.generate_shop()["timestamp"].cast(pa.timestamp("s")))
    output = run_job(lfm, tmp_path, table)
    assert read_newest_timestamp(tmp_path) is None
    assert all(text in output for text in (*names, "columns.timestamp"))


def test_durations_are_not_inferred_as_times(lfm, tmp_path):
    table = data.generate_shop().drop_columns("timestamp")
    output = run_job(lfm, tmp_path, table.append_column("time", pa.array(range(len(table)))))
    assert read_newest_timestamp(tmp_path) is None
    assert "'time' holds no dates" in output


def test_empty_setting_disables_inference(lfm, tmp_path):
    run_job(lfm, tmp_path, create_shop("event_time"), "columns.timestamp=")
    assert read_newest_timestamp(tmp_path) is None


def test_later_commands_use_the_column_of_training(lfm, tmp_path):
    table = create_shop("event_time")
    run_job(lfm, tmp_path, table)
    path = data.write_parquet(tmp_path / "later.parquet", table.append_column("created_at", table["event_time"]))
    arguments = ("--model", tmp_path / "model", "--input", path, "--output", tmp_path / "later")
    lfm("recommend", *arguments)
    expected = data.group_items_by_user(tmp_path / "recommendations")
    assert data.group_items_by_user(tmp_path / "later" / "recommendations") == expected
    lfm("predict", *arguments, "--run-date", "2024-01-05")
    assert len(data.read_rows(tmp_path / "later" / "predictions")) == len(table) // 2


def test_model_without_timestamps_ignores_time_column(lfm, tmp_path):
    ratings = data.generate_ratings()[0]
    table = pa.concat_tables([ratings, ratings.set_column(2, "rating", pa.array([1.0] * len(ratings)))])
    run_job(lfm, tmp_path, table, "feedback=explicit")
    timestamps = pa.array(range(data.START_TIMESTAMP, data.START_TIMESTAMP + len(table)))
    path = data.write_parquet(tmp_path / "later.parquet", table.append_column("event_time", timestamps))
    lfm("recommend", "--model", tmp_path / "model", "--input", path, "--output", tmp_path / "later")
    expected = data.group_items_by_user(tmp_path / "recommendations")
    assert data.group_items_by_user(tmp_path / "later" / "recommendations") == expected

"""Dates with the year last, `input.time_format`, and time zones."""

import json
from datetime import date, datetime, timedelta
from importlib import resources
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import data
from tests.support.reading import ONE_EPOCH, collect_entries, load_test_history


def train_model(lfm, directory, timestamps, *sets, status=0, suffix="csv"):
    """Train on one row for each of `timestamps`, whose index is the user id. Return the command's output."""
    rows = [{"user_id": index, "item_id": index % 2, "timestamp": value} for index, value in enumerate(timestamps)]
    path = directory / f"input.{suffix}"
    if suffix == "csv":
        lines = [f'{row["user_id"]},{row["item_id"]},"{row["timestamp"]}"\n' for row in rows]
        path.write_text("user_id,item_id,timestamp\n" + "".join(lines))
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        data.write_parquet(path, pa.Table.from_pylist(rows))
    return lfm("train", "--input", path, "--output", directory / "out", sets=[*ONE_EPOCH, *sets], status=status)


def read_stored_times(directory):
    history = pq.read_table(directory / "out" / "model" / "history").sort_by("user")
    return [f"{value:%Y-%m-%d %H:%M}" for value in history["timestamp"].to_pylist()]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        (["03/09/2024 10:15", "20/09/2024 18:00"], ["2024-09-03 10:15", "2024-09-20 18:00"]),
        (["9/3/1997", "9/20/1997"], ["1997-09-03 00:00", "1997-09-20 00:00"]),
        (["1/2/24, 6:30:00 PM", "1/13/24, 6:30:00 AM"], ["2024-01-02 18:30", "2024-01-13 06:30"]),
        (["02-01-2024", "13-01-2024"], ["2024-01-02 00:00", "2024-01-13 00:00"]),
        (["31-Jan-24", "1-FEB-99"], ["2024-01-31 00:00", "1999-02-01 00:00"]),
        (["31.01.24 18:30", "01.02.24 07:00"], ["2024-01-31 18:30", "2024-02-01 07:00"]),
    ],
    ids=lambda values: values[0],
)
def test_unambiguous_date_order_is_parsed(lfm, tmp_path, timestamps, expected, suffix):
    train_model(lfm, tmp_path, timestamps, suffix=suffix)
    assert read_stored_times(tmp_path) == expected


@pytest.mark.parametrize(
    ("timestamps", "cause"),
    [
        (["01/02/2024", "03/02/2024"], "the day or the month may come first"),
        (["13/02/2024", "02/13/2024"], "with the month first"),
        (["24/01/15", "24/01/16"], "the year may come first or last"),
        (["13/13/2024", "13/01/2024"], "not a timestamp"),
        (["31 Jan 18:10", "30 Jan 18:10"], "not a timestamp"),
    ],
)
def test_ambiguous_or_invalid_dates_are_rejected(lfm, tmp_path, timestamps, cause):
    output = " ".join(train_model(lfm, tmp_path, timestamps, status=2).split())
    assert cause in output
    assert "input.time_format" in output


@pytest.mark.parametrize(
    ("time_format", "timestamp", "expected"),
    [
        ("%m/%d/%Y", "01/02/2024", "2024-01-01 23:00"),
        ("%y/%m/%d %H.%M.%S.%f", "24/01/15 10.30.00.250", "2024-01-15 09:30"),
        ("%d/%m/%Y %H:%M %z", "01/02/2024 10:00 +0500", "2024-02-01 05:00"),
        ("%d%m%Y", 1022024, "2024-01-31 23:00"),
    ],
)
def test_time_format_determines_parsing(lfm, tmp_path, time_format, timestamp, expected):
    sets = (f"input.time_format={time_format}", "input.timezone=Europe/Berlin")
    train_model(lfm, tmp_path, [timestamp] * 2, *sets, suffix="parquet")
    assert read_stored_times(tmp_path) == [expected] * 2


@pytest.mark.parametrize(
    ("time_format", "timestamp", "cause"),
    [
        ("%d/%m/%Y", "31/02/2024", "does not match input.time_format"),
        ("%d/%m/%Y", "01/02/24", "does not match input.time_format"),
        ("%d/%m/%Y %z", "01/02/2024 +99:00", "out of range"),
        ("dd/MM/yyyy", "01/02/2024", "strptime format"),
        ("%Y %Q", "2024 1", "strptime format"),
    ],
)
def test_time_format_mismatch_is_rejected(lfm, tmp_path, time_format, timestamp, cause):
    output = train_model(lfm, tmp_path, [timestamp] * 2, f"input.time_format={time_format}", status=2)
    assert cause in " ".join(output.split())


@pytest.mark.parametrize("engine_name", ["embedded", pytest.param("spark", marks=pytest.mark.end_to_end)])
def test_one_file_determines_date_order_of_all_files(lfm, tmp_path, engine_name):
    for user, timestamp in enumerate(["01/02/2024", "01/20/2024", "03/01/2024"]):
        data.write_parquet(tmp_path / "in" / f"{user}.parquet", user_id=[user], item_id=[user], timestamp=[timestamp])
    sets = [*ONE_EPOCH, f"engine={engine_name}", "input.timezone=Asia/Tokyo"]
    lfm("train", "--input", tmp_path / "in", "--output", tmp_path / "out", sets=sets)
    assert read_stored_times(tmp_path) == ["2024-01-01 15:00", "2024-01-19 15:00", "2024-02-29 15:00"]


@pytest.mark.parametrize(
    ("training_times", "timestamps", "expected_users"),
    [
        (["2024-01-01", "2024-01-02"], ["01/03/2024", "03/01/2024", "01/20/2024"], [0, 2]),
        (["01/01/2024", "01/20/2024"], ["01/03/2024", "03/01/2024"], [0]),
        (["01/01/2024", "20/01/2024"], ["01/03/2024", "03/01/2024"], [1]),
    ],
    ids=["from the column", "month first in training", "day first in training"],
)
def test_predict_resolves_the_date_order(lfm, tmp_path, training_times, timestamps, expected_users):
    train_model(lfm, tmp_path, training_times)
    for user, timestamp in enumerate(timestamps):
        data.write_parquet(tmp_path / "pairs" / f"{user}.parquet", user_id=[user], item_id=[0], timestamp=[timestamp])
    arguments = ("--model", tmp_path / "out" / "model", "--input", tmp_path / "pairs", "--output", tmp_path / "scores")
    lfm("predict", *arguments, "--run-date", "2024-02-01")
    assert sorted(data.group_items_by_user(tmp_path / "scores" / "predictions")) == expected_users


def test_ambiguous_refresh_uses_date_order_of_training(lfm, tmp_path):
    train_model(lfm, tmp_path, ["01/01/2024", "01/20/2024"])
    path = data.write_parquet(
        tmp_path / "new.parquet", user_id=[0, 1], item_id=[0, 1], timestamp=["02/01/2024", "01/03/2024"]
    )
    arguments = ("--model", tmp_path / "out" / "model", "--input", path, "--output", tmp_path / "lists")
    lfm("recommend", *arguments, "--run-date", "2024-01-31", sets=["gate.max_drop=1", "gate.max_age_days=99"])
    assert data.group_items_by_user(tmp_path / "lists" / "recommendations")[1] == [0]


def test_zone_names_with_signs_and_digits_are_iana_names(lfm, tmp_path):
    zones = ["Etc/GMT+5", "Etc/GMT-14", "GMT+5", "America/Port-au-Prince", "EST5EDT"]
    train_model(lfm, tmp_path, [f"2024-01-10 15:00 {zone}" for zone in zones])
    assert read_stored_times(tmp_path) == [f"2024-01-10 {hour:02}:00" for hour in (20, 1, 10, 20, 20)]


@pytest.mark.parametrize("offset", ["+99:00", "-24:00", "+01:75"])
def test_offset_out_of_range_is_rejected(lfm, tmp_path, offset):
    output = train_model(lfm, tmp_path, [f"2024-01-10T15:00:00{offset}"] * 2, status=2)
    assert "out of range" in " ".join(output.split())


@pytest.mark.parametrize("zone_name", ["America/Vancouver", "Europe/Berlin", "Australia/Lord_Howe"])
@pytest.mark.parametrize("run_date", ["2026-12-15", "2040-07-15"])
@pytest.mark.parametrize("convert_time", [str, lambda value: value], ids=["text", "timestamp"])
def test_local_times_and_the_run_date_use_tzdata(zone_name, run_date, convert_time):
    with (resources.files("tzdata") / "zoneinfo" / zone_name).open("rb") as file:
        zone = ZoneInfo.from_file(file)
    local_times = [datetime.fromisoformat(run_date) + timedelta(minutes=minutes) for minutes in (0, 1439, 1440)]
    timestamps = list(map(convert_time, local_times))
    columns = {"user_id": [0, 1, 2], "item_id": [0, 1, 2], "timestamp": timestamps}
    # Not through the CLI, which rejects a run date in 2040.
    history = load_test_history(columns, date.fromisoformat(run_date), input__timezone=zone_name)
    expected = [value.replace(tzinfo=zone).timestamp() * 10**6 for value in local_times[:2]]
    assert [entry[2] for entry in collect_entries(history.events, "timestamps")] == expected

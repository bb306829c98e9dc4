"""Time columns of every supported type and format, and the window that the run date defines."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lfm_spark import InputError
from lfm_spark.data.interactions import NULL_TIMESTAMP
from tests.support import data
from tests.support.reading import (
    collect_entries,
    load_test_history,
    load_training_pairs,
    read_lists,
    read_model_json,
    run_training,
)

RUN_DATE = date(2024, 3, 10)
DATETIMES = [
    datetime(2024, 3, 10, tzinfo=UTC) + timedelta(minutes=minutes) for minutes in (-1500, -1440, 150, 1439, 1440)
]
SECONDS = [int(value.timestamp()) for value in DATETIMES]


def format_datetimes(pattern, hours=0):
    return [(value + timedelta(hours=hours)).strftime(pattern) for value in DATETIMES]


TIME_COLUMNS = {
    **{
        f"{unit} {zone}": pa.array(DATETIMES, pa.timestamp(unit, zone))
        for unit in ("ns", "us", "ms")
        for zone in (None, "UTC")
    },
    **{
        f"epoch x{factor}": [seconds * factor for seconds in SECONDS]
        for factor in (1, 1.0, 10**3, 10**6, 10**9, Decimal("1.0"))
    },
    "epoch text": list(map(str, SECONDS)),
    **{
        pattern: format_datetimes(pattern)
        for pattern in ("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %I:%M %p", "%Y%m%dT%H%M%SZ", "%Y%m%d%H%M")
    },
    **{
        pattern: format_datetimes(pattern)
        for pattern in ("%d.%m.%Y %H:%M", "%a, %d %b %Y %H:%M:%S GMT", "%B %d, %Y %H:%M")
    },
    "web server": format_datetimes("%d/%b/%Y:%H:%M:%S +0100", 1),
    "date with a month's name": format_datetimes("%d-%b-%Y"),
    "nine digits and UTC": format_datetimes("%Y-%m-%d %H:%M:%S.000000000 UTC"),
    "offset": format_datetimes("%Y-%m-%dT%H:%M:%S+09:00", 9),
    "short offset": format_datetimes(" %Y-%m-%d %H:%M:%S -0330", -3.5),
    "region": format_datetimes("%Y-%m-%d %H:%M:%S Asia/Tokyo", 9),
    **{
        f"number {pattern}": list(map(int, format_datetimes(pattern)))
        for pattern in ("%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S000")
    },
    "mixed": [str(SECONDS[0]), "2024-03-09", "2024-03-10T11:30+09:00", "20240310235900", "2024-3-11 0:00"],
    "date": [value.date() for value in DATETIMES],
    "date as a number": list(map(int, format_datetimes("%Y%m%d"))),
    "date as text": format_datetimes("%Y%m%d"),
}


def create_rows(timestamps):
    return {"user_id": range(len(timestamps)), "item_id": [1] * len(timestamps), "timestamp": timestamps}


def load_timestamps(timestamps, run_date=None, **settings):
    history = load_test_history(create_rows(timestamps), run_date, **settings)
    return [entry[2] for entry in collect_entries(history.events, "timestamps")]


@pytest.mark.parametrize("name", TIME_COLUMNS)
def test_window_is_the_same_for_every_timestamp_format(name):
    pairs, counts = load_training_pairs(create_rows(TIME_COLUMNS[name]), RUN_DATE, input__window_days=2)
    step = data.SECONDS_PER_DAY if name.startswith("date") else 1
    assert pairs == {(index, 1): (None, SECONDS[index] // step * step * 10**6) for index in (1, 2, 3)}
    assert counts == {"read": 5, "a time after the run date": 1, "a time before the window": 1}


@pytest.mark.end_to_end
def test_timestamps_are_independent_of_spark_session_zone(spark, spark_engine, tmp_path):
    from lfm_spark.engines.spark.jvm import override_sql_settings

    # 02:30 on the run date does not exist in New York.
    with override_sql_settings(spark, {"spark.sql.session.timeZone": "America/New_York"}):
        for name in ("ns None", "us UTC"):
            file = data.write_parquet(tmp_path / "in.parquet", **create_rows(TIME_COLUMNS[name]))
            pairs, _ = load_training_pairs(
                file, RUN_DATE, engine=spark_engine, input__window_days=2, input__where="item_id = 1"
            )
            assert pairs == {(index, 1): (None, SECONDS[index] * 10**6) for index in (1, 2, 3)}


def test_run_date_ends_in_configured_zone(tmp_path):
    table = pa.table(create_rows(TIME_COLUMNS["us UTC"]))
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    for source in (create_rows(SECONDS), tmp_path / "a.parquet"):
        pairs, _ = load_training_pairs(source, RUN_DATE, input__timezone="Asia/Tokyo")
        assert sorted(pairs) == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("convert_time", [lambda value: value, str, lambda value: int(value.strftime("%Y%m%d%H%M"))])
def test_skipped_and_repeated_local_times_are_resolved(convert_time):
    local_times = [datetime(2024, 3, 31, 2, 30), datetime(2024, 10, 27, 2, 30)]
    actual = load_timestamps(list(map(convert_time, local_times)), input__timezone="Europe/Berlin")
    expected = (datetime(2024, 3, 31, 1, tzinfo=UTC), datetime(2024, 10, 27, 0, 30, tzinfo=UTC))
    assert actual == [value.timestamp() * 10**6 for value in expected]


@pytest.mark.parametrize(
    ("timestamps", "message"),
    [
        (["01/02/2024"], "'01/02/2024', in which the day or the month may come first"),
        (["2024-02-30"], "'2024-02-30', which is not a timestamp"),
        (["2024-01-01 10:00 Nowhere"], "time zone is not known"),
        ([SECONDS[0], None], "without a time"),
        (["2024-01-01", " "], "without a time"),
        ([SECONDS[0], float("nan")], "without a time"),
        ([SECONDS[0], float("inf")], "'inf'"),
        *(([SECONDS[0], number], f"'{number}'") for number in (0, 45322, 202401, 240131, 31012024, 20241399)),
        ([True], "cannot hold timestamps"),
    ],
    ids=str,
)
def test_run_date_rejects_invalid_or_missing_timestamps(lfm, tmp_path, timestamps, message):
    file = data.write_parquet(tmp_path / "in.parquet", **create_rows(timestamps))
    assert message in " ".join(run_training(lfm, tmp_path, file, run_date=RUN_DATE, status=2).split())


def test_run_date_requires_time_column(lfm, tmp_path):
    file = data.write_parquet(
        tmp_path / "in.parquet", data.generate_shop().rename_columns(["user_id", "item_id", "event_time"])
    )
    assert "columns.timestamp=event_time" in run_training(lfm, tmp_path, file, run_date="2024-01-05", status=2)
    run_training(lfm, tmp_path, file, run_date="2024-01-05", sets=["columns.timestamp=event_time"])
    assert read_model_json(tmp_path)["pairs"] == 1200
    run_training(lfm, tmp_path, file, run_date="2024-01-05", sets=["columns.timestamp="])
    assert read_model_json(tmp_path)["pairs"] == 2400


@pytest.mark.parametrize("pattern", ["2024-01-0{}", "2024010{}"])
def test_time_column_may_be_partition_key(lfm, tmp_path, pattern):
    for day in (1, 2, 3):
        data.write_parquet(
            tmp_path / "in" / f"dt={pattern.format(day)}" / "a.parquet", user_id=[1, day + 1], item_id=[day, 9]
        )
    run_training(lfm, tmp_path, tmp_path / "in", run_date="2024-01-02", status=2)
    run_training(lfm, tmp_path, tmp_path / "in" / "dt=*", run_date="2024-01-02", sets=["columns.timestamp=dt"])
    assert read_model_json(tmp_path)["rows"] == {"read": 6, "a time after the run date": 2}


def test_rows_before_window_stay_seen_and_their_users_get_lists(lfm, tmp_path):
    new = SECONDS[2]
    old = new - 30 * data.SECONDS_PER_DAY
    columns = {
        "user_id": [1, 1, 2, 2, 2, 3],
        "item_id": [1, 2, 1, 2, 3, 1],
        "timestamp": [old, new, new, new, new, old],
    }
    file = data.write_parquet(tmp_path / "in.parquet", **columns)
    run_training(lfm, tmp_path, file, run_date=RUN_DATE, sets=["input.window_days=7"])
    assert read_model_json(tmp_path)["pairs"] == 4
    assert {user: sorted(items) for user, items in read_lists(tmp_path).items()} == {1: [3], 3: [2, 3]}


def test_future_timestamps_become_null_without_run_date():
    history = load_test_history(create_rows([SECONDS[0], None, int(datetime(2100, 1, 1, tzinfo=UTC).timestamp())]))
    assert [entry[2] for entry in collect_entries(history.events, "timestamps")] == [
        SECONDS[0] * 10**6,
        NULL_TIMESTAMP,
        NULL_TIMESTAMP,
    ]
    assert history.row_counts == {"read": 3, "a time in the future, taken as none": 1}


@pytest.mark.parametrize("order", [1, -1])
def test_counter_is_not_parsed_as_dates_in_any_file_order(tmp_path, order):
    counter = [20240131, *range(20240140, 20240150)]
    for index, rows in enumerate([slice(1), slice(1, None)][::order]):
        data.write_parquet(tmp_path / f"{index}.parquet", pa.table(create_rows(counter))[rows])
    actual = [entry[2] for entry in collect_entries(load_test_history(tmp_path).events, "timestamps")]
    assert actual == list(np.array(counter) * 10**6)


def test_invalid_digit_date_among_valid_ones_is_rejected():
    with pytest.raises(InputError, match="'20240231', which is not a date"):
        load_timestamps([20240131, 20240201, 20240231])


def test_unused_time_column_is_not_parsed():
    assert load_timestamps(["yesterday"], blend__split="none") == [None]
    with pytest.raises(InputError, match="'yesterday'"):
        load_timestamps(["yesterday"])

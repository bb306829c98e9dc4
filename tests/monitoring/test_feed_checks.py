"""The checks of the newest rows, on histories and without training."""

import uuid
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from lfm_spark.config.loading import build_settings
from lfm_spark.datasets.loading import load_history
from lfm_spark.models.metadata import GateState
from lfm_spark.monitoring.feed_checks import check_newest_rows
from lfm_spark.monitoring.gate import CheckFailedError, Gate
from lfm_spark.storage.sources.source import create_memory_source
from tests.support import data
from tests.support.news import generate_news
from tests.support.orders import (
    LAST_DAY,
    ORDERS,
    add_rows,
    add_sale,
    create_rows,
    generate_orders,
    get_run_date,
    replace_ids,
    to_table,
)

ROWS = ORDERS[ORDERS.day <= LAST_DAY]
IS_LAST_DAY = ROWS.day == LAST_DAY
HOURS = ROWS.timestamp % data.SECONDS_PER_DAY // 3600
WEEKDAY_ROWS = generate_orders(lambda day: 60 * (day % 7 < 5))
STRAY_ROW = create_rows([1], [1], 700, 12)


def run_checks(engine, rows, previous=None, day=None, **settings):
    """Check `rows`, up to `day` if given, and return the metadata that the next run compares with."""
    settings = build_settings({"train.blocks": 3} | {key.replace("__", "."): value for key, value in settings.items()})
    table = engine.open_source(create_memory_source(to_table(rows)))
    with load_history(engine, table, settings, run_date=day and get_run_date(day)) as history:
        gate = Gate(settings.gate, previous)
        check_newest_rows(gate, history, settings.input.timezone)
        return SimpleNamespace(newest_timestamp=history.max_timestamp, gate=gate.next_state)


def get_failure(*arguments, **settings):
    with pytest.raises(CheckFailedError, match=r"gate\.max_drop=1") as error:
        run_checks(*arguments, **settings)
    return error.value


def convert_ids(rows, convert):
    return rows.assign(**{name: rows[name].str.lstrip("SKU").map(int).map(convert) for name in ("user_id", "item_id")})


def truncate_to_days(rows):
    return rows.assign(timestamp=rows.timestamp // data.SECONDS_PER_DAY * data.SECONDS_PER_DAY)


def convert_to_sessions(rows):
    return rows.assign(user_id=rows.user_id + "-" + rows.day.astype(str))


def generate_news_rows():
    rows = generate_news(LAST_DAY + 1).to_pandas()
    return rows.assign(day=(rows.timestamp - data.START_TIMESTAMP) // data.SECONDS_PER_DAY)


LOGS = {
    "text ids": ROWS,
    "integer ids": convert_ids(ROWS, int),
    "binary ids": convert_ids(ROWS, lambda number: uuid.UUID(int=number).bytes),
    "young": ROWS[ROWS.day >= LAST_DAY - 1],
    "no weekends": WEEKDAY_ROWS[WEEKDAY_ROWS.day <= LAST_DAY],
    "dates": truncate_to_days(ROWS),
    "sessions": convert_to_sessions(ROWS),
    "news": generate_news_rows(),
    "stray timestamp": pd.concat([ROWS, STRAY_ROW], ignore_index=True),
}
PLACEHOLDERS = {str: "unknown", np.int64: -1, bytes: b"\xff" * 16}


@pytest.mark.parametrize("name", LOGS)
def test_honest_nights_pass_and_broken_feeds_are_rejected(embedded, name):
    rows = LOGS[name]
    previous = run_checks(embedded, rows[rows.day != LAST_DAY])
    run_checks(embedded, rows, run_checks(embedded, rows, previous))
    placeholder = PLACEHOLDERS[type(rows.item_id.iloc[0])]
    for reference in (previous, None):
        for role in ("item", "user"):
            failure = get_failure(embedded, replace_ids(rows, f"{role}_id", placeholder), reference)
            assert f"On 2024-02-01, one {role} id has 100%" in str(failure)
            assert failure.figures[f"{role}_ids"] == [placeholder.hex() if name == "binary ids" else str(placeholder)]
    if name != "young":
        assert "moved backwards" in str(
            get_failure(embedded, rows[~rows.day.between(LAST_DAY - 2, LAST_DAY)], previous)
        )


@pytest.mark.parametrize("role", ["item", "user"])
@pytest.mark.parametrize(
    ("change", "message"),
    [(str.lower, "letter case"), (lambda text: f"{text} ", "padding"), (lambda text: f"v2/{text}", "ids have 100%")],
    ids=["case", "padding", "prefix"],
)
def test_changed_ids_are_rejected_with_examples(embedded, role, change, message):
    rows = replace_ids(ROWS, f"{role}_id", change)
    failure = get_failure(embedded, rows)
    example = failure.figures[f"{role}_ids"][0]
    assert message in str(failure)
    assert repr(example) in str(failure)
    assert example in set(rows[f"{role}_id"]) - set(ROWS[f"{role}_id"])


@pytest.mark.parametrize(
    ("column", "change", "is_changed"),
    [
        ("item_id", "unknown", IS_LAST_DAY & (ROWS.index % 5 < 2)),
        ("user_id", "unknown", IS_LAST_DAY & (ROWS.index % 2 == 0)),
        ("item_id", str.lower, IS_LAST_DAY & (ROWS.index % 10 == 0)),
        ("item_id", "unknown", IS_LAST_DAY & (HOURS >= 17)),
        ("item_id", "SKU0", IS_LAST_DAY),
        ("item_id", "unknown", ROWS.day == LAST_DAY - 1),
    ],
)
def test_partly_broken_or_earlier_day_is_rejected(embedded, column, change, is_changed):
    get_failure(embedded, replace_ids(ROWS, column, change, is_changed))


def test_few_rows_after_midnight_pass(embedded):
    timestamps = data.START_TIMESTAMP + 20 * data.SECONDS_PER_DAY + np.arange(4)
    new_rows = pd.DataFrame({"user_id": [4, 900, 900, 900], "item_id": [1, 7, 3, 11], "timestamp": timestamps})
    rows = pd.concat([data.generate_shop().to_pandas(), new_rows], ignore_index=True)
    assert run_checks(embedded, rows.assign(day=0)).newest_timestamp == timestamps[-1] * 10**6


def test_one_broken_hour_is_rejected(embedded):
    rows = generate_orders(lambda day: 300)
    is_changed = (rows.day == LAST_DAY) & (rows.timestamp % data.SECONDS_PER_DAY // 3600 == 19)
    rows = replace_ids(rows, "item_id", "unknown", is_changed)
    assert "2024-02-01 from 19:00 to 20:00" in str(get_failure(embedded, rows, day=LAST_DAY))
    assert "2024-02-01 from 14:00" in str(get_failure(embedded, rows, day=LAST_DAY, input__timezone="Etc/GMT+5"))


def test_broken_day_stays_rejected_until_a_run_is_published(embedded):
    previous = run_checks(embedded, ORDERS, day=20)
    rows = replace_ids(ORDERS, "item_id", "unknown", ORDERS.day == 21)
    assert "2024-01-22" in str(get_failure(embedded, rows, previous, day=LAST_DAY))


REAL_CHANGES = {
    "sale": add_sale(ROWS),
    "burst": add_rows(ROWS, 1000 + np.arange(400), 239),
    "burst at night": add_rows(ROWS, 1000 + np.arange(400), 239, hours=23),
    "viral new item": add_rows(ROWS, np.arange(700), 999),
    "viral known item": replace_ids(ROWS, "item_id", "SKU7", IS_LAST_DAY & (ROWS.index % 4 == 0)),
    "launch": add_rows(ROWS, np.arange(700), 1000 + np.arange(700) % 100),
    "launch without more rows": replace_ids(ROWS, "item_id", "new/{}".format, IS_LAST_DAY & (ROWS.index % 5 < 2)),
    "campaign": add_rows(ROWS, 1000 + np.arange(2000) // 4, np.arange(2000) % 240),
    "crawler": add_rows(ROWS, np.full(2400, 1000), np.arange(2400) % 240),
    "quiet day": add_rows(ROWS[~IS_LAST_DAY], [1000] * 3, 999),
    "partial day": ROWS[~IS_LAST_DAY | (HOURS < 9)],
}


@pytest.mark.parametrize("name", REAL_CHANGES)
def test_real_change_in_demand_passes(embedded, name):
    run_checks(embedded, REAL_CHANGES[name], run_checks(embedded, ROWS[~IS_LAST_DAY]))


def test_case_sensitive_ids_that_collide_by_chance_pass(embedded):
    rng = np.random.default_rng(0)
    ids = {user: "".join(rng.choice(list("abcdefABCDEF"), 5)) for user in convert_to_sessions(ROWS).user_id.unique()}
    run_checks(embedded, ROWS.assign(user_id=convert_to_sessions(ROWS).user_id.map(ids)))


@pytest.mark.parametrize(
    ("column", "change"),
    [("item_id", str.lower), ("item_id", "unknown"), ("user_id", "guest"), ("user_id", "v2/{}".format)],
)
def test_accepted_change_is_not_rejected_again(embedded, column, change):
    rows = replace_ids(ORDERS, column, change, ORDERS.day >= 26)
    previous = run_checks(embedded, rows, day=25)
    get_failure(embedded, rows, previous, day=26)
    previous = run_checks(embedded, rows, previous, day=26, gate__max_drop=1)
    other_fault = replace_ids(rows, column, "n/a (other)", rows.day == 27)
    assert "n/a (other)" in str(get_failure(embedded, other_fault, previous, day=27))
    for day in range(26, 35):
        previous = run_checks(embedded, rows, previous, day=day)


@pytest.mark.parametrize("name", ["text ids", "sessions", "dates"])
@pytest.mark.parametrize("removed_count", [1, 15])
def test_removing_the_newest_users_is_no_move_backwards(embedded, name, removed_count):
    rows = LOGS[name]
    newest_users = rows.groupby("user_id").timestamp.max().nlargest(removed_count).index
    run_checks(embedded, rows[~rows.user_id.isin(newest_users)], run_checks(embedded, rows))


def test_removing_a_stray_timestamp_is_no_move_backwards(embedded):
    run_checks(embedded, ROWS, run_checks(embedded, LOGS["stray timestamp"]))


def test_move_backwards_is_detected_after_a_model_of_format_2(embedded):
    previous = SimpleNamespace(newest_timestamp=int(ROWS.timestamp.max()) * 10**6, gate=GateState())
    run_checks(embedded, ROWS[ROWS.timestamp < ROWS.timestamp.max()], previous)
    assert "moved backwards" in str(get_failure(embedded, ROWS[ROWS.day < LAST_DAY - 1], previous))


def test_message_escapes_and_truncates_ids(embedded):
    user = "\x1b[31m\n" + "x" * 500
    failure = get_failure(embedded, replace_ids(ROWS, "user_id", user))
    assert "'\\x1b[31m\\nxxx" in str(failure)
    assert len(str(failure)) < 300
    assert failure.figures["user_ids"] == [user]


def test_engines_give_the_same_results(embedded, spark_engine):
    assert run_checks(spark_engine, ROWS) == run_checks(embedded, ROWS)
    for rows in (replace_ids(ROWS, "user_id", str.lower), replace_ids(ROWS, "item_id", "v2/{}".format)):
        assert str(get_failure(spark_engine, rows)) == str(get_failure(embedded, rows))


def test_empty_partitions_and_rows_without_a_timestamp_pass(embedded):
    rows = ROWS[ROWS.user_id.isin(["U1", "U2"])].astype({"timestamp": "Int64"})
    rows.loc[rows.index[0], "timestamp"] = None
    run_checks(embedded, rows, train__blocks=8)

"""The monitor in `lfm run`, `lfm recommend` and `lfm monitor`, against a scorer that shares no code with it."""

import re
import shutil
from datetime import date

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder

from lfm_spark.pipelines import monitor
from tests.support import data
from tests.support.commands import replace_column
from tests.support.monitor_scorer import compute_turnover, score_period
from tests.support.monitoring import Shop, generate_orders, get_day_end

ORDERS = generate_orders()
CONTROL = "experiment.control_fraction=0.3"
PURCHASES = ("columns.event=event", 'events.seen=["purchase"]')


@pytest.fixture
def shop(lfm, tmp_path):
    return Shop(lfm, tmp_path, ORDERS, ("output.report=false",))


def read_lists(shop, day):
    """Return the (user, item, rank, source) rows of a date, in any format and layout."""
    table = shop.output / "recommendations"
    if (table / "_delta_log").exists():
        rows = data.read_rows(
            pa.table(QueryBuilder().register("lists", DeltaTable(table)).execute("SELECT * FROM lists"))
        )
        rows = [row for row in rows if row["run_date"].day == day]
    else:
        rows = data.read_rows(table / f"run_date={date(2024, 1, day)}" if day else table)
    rows = [row | entry for row in rows for entry in row.get("recommendations", [{}])]
    return [(row["user_id"], row["item_id"], row["rank"], row["source"]) for row in rows]


def score_independently(shop, lists, known_until, end, with_repeats=False):
    only_purchases = PURCHASES[1] in shop.sets
    log = [
        (user, item, timestamp, value, quantity > 0, event == "purchase" or not only_purchases)
        for user, item, timestamp, value, quantity, event in zip(*shop.orders.to_pydict().values(), strict=True)
    ]
    cutoff = max(row[2] for row in log if row[2] <= known_until)
    return score_period(log, lists, cutoff, end, with_repeats)


def assert_figures(rows, expected):
    assert {row["method"] for row in rows} == set(expected)
    assert len(rows) == len(expected)
    for row in rows:
        figures = expected[row["method"]]
        assert {name: row[name] for name in figures} == pytest.approx(figures), row["method"]


def select_date(rows, day):
    return [row for row in rows if row["run_date"].day == day]


def convert_ids(convert):
    table = replace_column(ORDERS, "user_id", list(map(convert, ORDERS["user_id"].to_pylist())))
    return replace_column(table, "item_id", list(map(convert, ORDERS["item_id"].to_pylist())))


@pytest.mark.parametrize(
    ("sets", "orders"),
    [
        ((), ORDERS),
        (("recommend.exclude_seen=false", CONTROL), convert_ids("id-{}".format)),
        ((*PURCHASES, CONTROL, "output.layout=nested"), convert_ids(lambda key: key.to_bytes(2))),
        (("output.format=delta", CONTROL, "input.window_days=5"), ORDERS),
        (("recommend.per=category", "recommend.n=3", "output.layout=nested"), ORDERS),
        (("recommend.only_seen=true",), ORDERS),
    ],
    ids=["defaults", "repeats-text", "events-nested-binary", "delta-window", "per", "only-seen"],
)
def test_nightly_and_on_demand_figures_equal_independent_scorer(shop, sets, orders):
    shop.orders = orders
    shop.sets += sets
    if "recommend.per=category" in sets:
        items = data.write_parquet(shop.directory / "items.parquet", item_id=range(124), category=np.arange(124) % 3)
        shop.sets += (f"items.path={items}",)
    for day in (8, 9, 12):  # the lists of the 9th stay in use during the gap
        shop.run_night(day)
    rows = shop.read_monitor()
    with_repeats = not {"recommend.exclude_seen=false", "recommend.only_seen=true"}.isdisjoint(sets)
    for day, next_day in ((8, 9), (9, 12)):
        expected = score_independently(
            shop, read_lists(shop, day), get_day_end(day), get_day_end(next_day), with_repeats
        )
        expected["lfm"]["turnover"] = compute_turnover(read_lists(shop, 9), read_lists(shop, 8)) if day == 9 else None
        assert expected["lfm"]["hit_rate"] > 0
        assert_figures(select_date(rows, day), expected)

    shutil.rmtree(shop.output / "monitor")
    shop.run_monitor()
    assert shop.read_monitor()[: len(rows)] == rows
    expected = score_independently(shop, read_lists(shop, 12), get_day_end(12), get_day_end(14), with_repeats)
    assert_figures(select_date(shop.read_monitor(), 12), expected)


def test_each_refresh_scores_the_lists_that_it_replaces(shop):
    shop.sets += (CONTROL,)
    shop.run_night(8)
    bounds = [get_day_end(8), get_day_end(8) + 30_000, get_day_end(8) + 60_000, get_day_end(9)]
    versions = [read_lists(shop, 8)]
    for until in bounds[1:3]:
        shop.run_refresh(until)
        shop.run_refresh(until)  # without new rows
        versions.append(read_lists(shop, 8))
    shop.run_night(9)
    rows = shop.read_monitor()
    assert len(rows) == 3 * 4
    for index, lists in enumerate(versions):
        expected = score_independently(shop, lists, bounds[index], bounds[index + 1])
        since_midnight = score_independently(shop, lists, bounds[0], bounds[index + 1])
        for method, figures in expected.items():
            figures |= {
                name: value for name, value in since_midnight[method].items() if re.search("per_user|lift", name)
            }
        assert_figures(rows[4 * index : 4 * index + 4], expected)
    shop.run_monitor("--run-date", "2024-01-09")
    assert shop.read_monitor() == rows


def test_refresh_past_the_next_run_date_leaves_an_empty_period_and_the_lift(shop):
    shop.sets += (CONTROL,)
    shop.run_night(8)
    shop.run_refresh(get_day_end(9) + 7200)
    shop.run_night(9)
    row = shop.read_monitor()[-4]
    assert (row["method"], row["active_users"], row["hit_rate"]) == ("lfm", 0, None)
    expected = score_independently(shop, read_lists(shop, 8), get_day_end(8), get_day_end(9))
    assert row["value_lift"] == pytest.approx(expected["lfm"]["value_lift"])


def test_run_date_without_rows_is_monitored_after_a_refresh(shop):
    timestamps = ORDERS["timestamp"].to_numpy()
    shop.orders = ORDERS.filter(pa.array((timestamps <= get_day_end(8)) | (timestamps > get_day_end(10))))
    shop.run_night(8)
    shop.run_night(10)
    shop.run_refresh(get_day_end(10) + 7200)
    rows = shop.read_monitor()
    shop.run_monitor("--run-date", "2024-01-10")
    assert shop.read_monitor() == rows


def test_figures_outlive_the_lists_with_one_retained_run(shop, lfm, tmp_path):
    short = Shop(lfm, tmp_path / "short", ORDERS, (*shop.sets, "output.keep_runs=1"))
    for day in (8, 9, 10, 11):
        shop.run_night(day)
        short.run_night(day)
    assert len(list((short.output / "recommendations").iterdir())) == 1
    assert len(shop.read_monitor()) == 9
    assert short.read_monitor() == shop.read_monitor()


def test_rerun_replaces_figures_and_backfill_shortens_the_period(shop):
    for day in (8, 11, 12):
        shop.run_night(day)
    rows = shop.read_monitor()
    shop.run_night(11)
    assert shop.read_monitor() == rows
    shop.run_night(9)
    assert select_date(shop.read_monitor(), 11) == select_date(rows, 11)
    expected = score_independently(shop, read_lists(shop, 8), get_day_end(8), get_day_end(9))
    assert_figures(select_date(shop.read_monitor(), 8), expected)
    shop.run_monitor("--run-date", "2024-01-12")
    assert sorted({row["run_date"].day for row in shop.read_monitor()}) == [8, 9, 11]


@pytest.mark.parametrize("output_format", ["parquet", "delta"])
def test_nightly_run_opens_only_the_previous_date(shop, output_format):
    shop.sets += (f"output.format={output_format}",)
    for day in (8, 9, 10):
        shop.run_night(day)
    for file in (shop.output / "recommendations").glob("run_date=2024-01-0[89]/part-*"):
        file.write_text("damaged")
    shop.run_night(11)
    assert select_date(shop.read_monitor(), 10)[0]["turnover"] > 0


def test_period_without_rows_has_null_rates(shop):
    shop.run_night(14)
    shop.run_night(15)
    assert [(row["active_users"], row["ndcg"], row["hit_value"]) for row in shop.read_monitor()] == [(0, None, 0)] * 3


def test_log_without_times_has_only_turnover(shop):
    shop.sets += ("columns.timestamp=",)
    for day in (8, 9, 10):
        shop.orders = ORDERS[: 500 * day].drop_columns("timestamp")
        shop.run_night(day)
    rows = shop.read_monitor()
    turnover = compute_turnover(read_lists(shop, 9), read_lists(shop, 8))
    assert [(row["hit_rate"], row["turnover"]) for row in rows] == [(None, None), (None, pytest.approx(turnover))]
    assert "have no hit rate" in shop.run_monitor()
    assert shop.read_monitor()[:2] == rows


def test_lists_without_metadata_take_their_cutoff_from_their_own_model(shop):
    for day in (8, 9, 10):
        shop.run_night(day, "recommend.exclude_seen=false")
    rows = shop.read_monitor()
    shop.run_refresh(get_day_end(11))
    shutil.rmtree(shop.output / "monitor")
    for marker in (shop.output / "recommendations").glob("*/_COUNT_*"):  # as release 0.2 wrote them
        if re.search("newest_timestamp|exclude_seen|compared_rows|changed_rows", marker.name):
            marker.unlink()
    shop.run_monitor()
    assert shop.read_monitor()[:-1] == rows
    assert shop.read_monitor()[-1]["hit_rate"] is None  # the cutoff of the refresh is unknown


def test_undated_lists_are_scored_on_demand_with_the_model_settings(shop):
    shop.run_night(-8, "blend.split=time", "blend.rerank=false")
    assert not (shop.output / "monitor").exists()
    assert "not causal" in shop.run_monitor()
    assert_figures(
        shop.read_monitor(), score_independently(shop, read_lists(shop, None), get_day_end(8), get_day_end(14))
    )


def test_renamed_columns_and_time_zone_are_inherited(shop):
    shop.orders = ORDERS.rename_columns(["customer", "sku", "at", *ORDERS.column_names[3:]])
    shop.sets += ("columns.user=customer", "columns.item=sku", "columns.timestamp=at", "input.timezone=Asia/Tokyo")
    shop.run_night(8)
    shop.run_night(9)
    rows = shop.read_monitor()
    assert int(rows[0]["period_end"].timestamp()) == get_day_end(9) - 9 * 3600
    shutil.rmtree(shop.output / "monitor")
    shop.run_monitor("--run-date", "2024-01-09")
    assert shop.read_monitor() == rows


def test_pooled_lift_sums_by_user_since_the_assignment_last_changed(shop):
    for day, fraction in ((8, 0.1), (9, 0.4), (10, 0.4), (11, 0.4)):
        shop.run_night(day, f"experiment.control_fraction={fraction}")
    output = shop.run_monitor()
    assert [row["users"] < 60 for row in shop.read_monitor() if row["method"] == "control"] == [
        True,
        False,
        False,
        False,
    ]
    assert "Lift over the lists of 2024-01-09 to 2024-01-11" in output
    expected = score_independently(shop, read_lists(shop, 9), get_day_end(9), get_day_end(14))["lfm"]
    assert f"Value per user: {expected['value_lift']:+.3g} against the control group (95% interval" in output
    assert "not causal" not in output


@pytest.mark.parametrize("function_name", ["score_published_lists", "compare_lists", "publish_monitor_rows"])
def test_monitor_error_does_not_lose_the_lists(shop, monkeypatch, function_name):
    shop.run_night(8)
    monkeypatch.setattr(monitor, function_name, lambda *_: 1 / 0)
    assert "division by zero" in shop.run_night(9)
    assert (shop.output / "_LATEST").read_text() == "2024-01-09\n"
    assert not (shop.output / "monitor").exists()


def test_bad_value_column_costs_a_night_only_its_values(shop):
    shop.run_night(8)
    shop.orders = replace_column(ORDERS, "value", ["free"] * len(ORDERS))
    assert "the monitor has no values" in shop.run_night(9)
    assert [(row["hit_rate"] > 0, row["hit_value"]) for row in shop.read_monitor()] == [(True, None)] * 3
    assert "not a number" in shop.run_monitor(status=2)


def test_incomplete_input_or_foreign_table_changes_nothing(shop):
    assert "There is no model" in shop.run_monitor(status=2)
    for day in (8, 9, 12):
        shop.run_night(day)
    files = data.snapshot_files(shop.output)
    assert "Give the current log" in shop.run_monitor(until=get_day_end(8), status=2)
    shop.orders = ORDERS.filter(pa.array(ORDERS["timestamp"].to_numpy() > get_day_end(12)))
    assert "Give the whole log" in shop.run_monitor(status=2)
    assert data.snapshot_files(shop.output) == files
    shop.orders = ORDERS
    (shop.output / "monitor" / "notes.txt").write_text("foreign")
    assert "was not written by lfm-spark" in shop.run_monitor(status=2)
    assert "was not written by lfm-spark" in shop.run_night(13)


def test_duckdb_and_polars_read_the_table(shop):
    shop.run_night(8)
    shop.run_night(9)
    table = shop.output / "monitor"
    expected = [(row["run_date"], row["ndcg"]) for row in shop.read_monitor()]
    assert duckdb.sql(f"SELECT run_date, ndcg FROM '{table}/*.parquet'").fetchall() == expected
    assert pl.read_parquet(table).select("run_date", "ndcg").rows() == expected


@pytest.mark.slow
def test_spark_gives_the_same_table(shop, spark):
    shop.sets += (CONTROL, "output.layout=nested")
    shop.run_night(8)
    shop.run_night(9)
    embedded_output = shop.run_monitor()
    expected = pq.read_table(shop.output / "monitor")
    shutil.rmtree(shop.output / "monitor")
    spark_output = shop.run_monitor(sets=["engine=spark"])
    assert shop.read_monitor() == expected.to_pylist()
    assert re.findall(".* per user: .*", spark_output) == re.findall(".* per user: .*", embedded_output)
    assert spark.read.parquet(str(shop.output / "monitor")).count() == len(expected)

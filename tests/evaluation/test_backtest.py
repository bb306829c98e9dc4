"""The splits that the `evaluate` settings define."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from tests.support import data
from tests.support.data import SMALL_MODEL, START_TIMESTAMP
from tests.support.evaluation import build_holdouts, build_log_table, read_metrics_file, to_id_pairs


def collect_test_pairs(engine, table, **overrides):
    (holdout,) = build_holdouts(engine, table, **overrides)
    return {pair for part in holdout.test.pairs.collect() for pair in to_id_pairs(part)}


def run_backtest(lfm, directory, table, *sets, command="evaluate"):
    """Return the command's terminal output and the content of metrics.json."""
    path = data.write_parquet(directory / "in.parquet", table)
    output = lfm(command, "--input", path, "--output", directory / "out", sets=[*SMALL_MODEL, "engine=embedded", *sets])
    return output, read_metrics_file(directory / "out")


def test_repeats_are_tested_only_if_lists_may_contain_them(embedded):
    table = build_log_table((1, 1, 0), (1, 1, 5), (1, 2, 5), (1, 3, 9))
    period = {"evaluate__cuts": ["2024-01-03"], "evaluate__horizon_days": 4}
    assert collect_test_pairs(embedded, table, **period) == {(1, 2)}
    assert collect_test_pairs(embedded, table, **period, recommend__exclude_seen=False) == {(1, 1), (1, 2)}


@pytest.mark.parametrize("overrides", [{"evaluate__cuts": ["2024-01-03"]}, {"evaluate__split": "last"}])
def test_targets_are_limited_to_seen_event_types(embedded, overrides):
    table = build_log_table((1, 1, 0, "buy"), (1, 2, 1, "view"), (1, 2, 5, "buy"), (1, 3, 6, "view"), (1, 1, 7, "buy"))
    overrides = overrides | {"columns__event": "event", "events__seen": ["buy"]}
    assert collect_test_pairs(embedded, table, **overrides) == {(1, 2)}
    (holdout,) = build_holdouts(embedded, table, **overrides)
    assert [pair for part in holdout.train.events.collect() for pair in to_id_pairs(part)] == [(1, 1), (1, 2)]


def test_cutoff_date_means_end_of_day_in_input_timezone(embedded):
    table = build_log_table((1, 1, 0), (1, 2, 1.6), (1, 3, 1.9), (1, 4, 3))  # Tokyo's 2 January ends at day 1.625
    table = table.set_column(2, "timestamp", pa.array(np.round(table["timestamp"].to_numpy()).astype(int)))
    cutoff = {"evaluate__cuts": ["2024-01-02"]}
    assert collect_test_pairs(embedded, table, **cutoff) == {(1, 4)}
    assert collect_test_pairs(embedded, table, **cutoff, input__timezone="Asia/Tokyo") == {(1, 3), (1, 4)}


def test_training_window_ends_at_cutoff(lfm, tmp_path):
    path = data.write_parquet(tmp_path / "in.parquet", data.generate_shop())
    sets = [*SMALL_MODEL, "input.window_days=2", "evaluate.cuts=2024-01-04", "evaluate.horizon_days=1"]
    lfm("evaluate", "--input", path, "--output", tmp_path / "out", "--run-date", "2024-01-10", sets=sets)
    result = read_metrics_file(next(tmp_path.rglob("metrics.json")).parent)
    assert result["cold"]["test_rows"] == 240
    assert result["metrics"]["Most popular"]["popularity"] < np.log(1 + 2 * 480 / 80)


def test_rows_after_test_period_affect_no_method(lfm, tmp_path):
    table = data.generate_shop()
    later_rows = build_log_table(*((user, item, 9) for user in range(300) for item in (5, 999)))
    sets = ("evaluate.cuts=2024-01-07", "evaluate.horizon_days=1", "recommend.exclude_seen=false")
    _, expected = run_backtest(lfm, tmp_path / "a", table, *sets, command="compare")
    _, actual = run_backtest(lfm, tmp_path / "b", pa.concat_tables([table, later_rows]), *sets, command="compare")
    assert list(expected["metrics"])[:5] == ["LFM", "Most popular", "Trending", "Buy again", "Recently viewed"]
    for name, metrics in expected["metrics"].items():
        assert actual["metrics"][name] | {"fit_seconds": 0} == metrics | {"fit_seconds": 0}


def test_time_split_scores_cold_users_separately(lfm, tmp_path):
    table = data.generate_shop()
    cold_rows = build_log_table(*((1000 + user, user % 80, 9) for user in range(100)))
    sets = ("evaluate.cuts=2024-01-08,2024-01-09", "evaluate.horizon_days=1")
    _, without_cold_users = run_backtest(lfm, tmp_path / "a", table, *sets)
    output, result = run_backtest(lfm, tmp_path / "b", pa.concat_tables([table, cold_rows]), *sets)
    assert result["metrics"]["LFM"]["ndcg"] == without_cold_users["metrics"]["LFM"]["ndcg"]
    assert "cold_ndcg" in result["folds"]["LFM"][1]
    assert f"{result['verdict']}\nSplit by time" in output
    assert "trained up to 2024-01-08, tested up to 2024-01-09;" in output
    assert result["differences"]["Trending"]["low"] > 0
    assert datetime.fromisoformat(result["split"]["periods"][0]["cut"]) == datetime(2024, 1, 8, 23, 59, 59, 999999, UTC)


@pytest.mark.parametrize(
    ("sets", "kind"), [((), "time"), (("blend.split=none",), "time"), (("columns.timestamp=",), "random")]
)
def test_default_split_depends_on_timestamps(lfm, tmp_path, sets, kind):
    _, result = run_backtest(lfm, tmp_path, data.generate_shop(), *sets)
    assert result["split"]["kind"] == kind


def test_constant_timestamp_falls_back_to_random_split(lfm, tmp_path):
    table = data.generate_shop().set_column(2, "timestamp", pa.array([START_TIMESTAMP] * 2400))
    output, _ = run_backtest(lfm, tmp_path, table)
    assert "so the split is random" in output


def test_random_split_ignores_timestamps(lfm, tmp_path):
    _, with_timestamps = run_backtest(lfm, tmp_path / "a", data.generate_shop(), "evaluate.split=random")
    _, without_timestamps = run_backtest(lfm, tmp_path / "b", data.generate_shop().drop_columns("timestamp"))
    assert with_timestamps["differences"] == without_timestamps["differences"]


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["evaluate.cuts=2023-01-01"], "no rows to train on"),
        (["evaluate.cuts=2024-01-05,9999-12-31"], "no rows to test on"),
        (["evaluate.cuts=2024-01-05T12:00", "evaluate.horizon_days=0.1"], "no rows to test on"),
        (["evaluate.cuts=2024-01-05", "evaluate.fraction=0.2"], "evaluate.fraction does not apply"),
        (["evaluate.folds=3"], "evaluate.folds does not apply"),
        (["evaluate.horizon_days=3", "columns.timestamp="], "columns.timestamp"),
    ],
)
def test_invalid_split_is_rejected(lfm, shop_file, sets, message):
    assert message in lfm("evaluate", "--input", shop_file, status=2, sets=sets)


def test_time_split_without_returning_users_is_rejected(lfm, tmp_path):
    table = build_log_table(*((user, user % 5, user) for user in range(50)))
    path = data.write_parquet(tmp_path / "in.parquet", table)
    assert "No user has rows on both sides" in lfm("evaluate", "--input", path, status=2)

"""Given lists are scored from their own cutoff and rules, or are rejected."""

import shutil
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest

from lfm_spark import ranking_metrics
from lfm_spark.errors import InputError
from tests.support import data
from tests.support.evaluation import read_metrics_file

RUN_DATE = "2024-01-10"
CUTOFF = data.START_TIMESTAMP + 10 * data.SECONDS_PER_DAY
USER_COUNT = 200


def generate_log():
    """Generate a log in which each user buys one of the 20 items of their category on each of 14 days, with repeats."""
    users = np.repeat(np.arange(USER_COUNT), 14)
    items = np.random.default_rng(0).integers(20, size=len(users)) * 4 + users % 4
    timestamps = data.START_TIMESTAMP + np.tile(np.arange(14), USER_COUNT) * data.SECONDS_PER_DAY + users
    return pa.table({"user_id": users, "item_id": items, "timestamp": timestamps})


LOG = generate_log()
EARLIER = LOG.filter(pc.field("timestamp") < CUTOFF)
LATER = LOG.filter(pc.field("timestamp") >= CUTOFF)


def compute_ndcg(lists, *, repeats=False, only_listed_users=False, history=EARLIER, test=LATER):
    """Compute NDCG@10 without the package's code."""
    lists = data.group_items_by_user(lists)
    seen = defaultdict(list, {} if repeats else data.group_items_by_user(history))
    scores = []
    for user, items in data.group_items_by_user(test).items():
        targets = set(items) - set(seen[user])
        if targets and (user in lists or not only_listed_users):
            gain = sum(1 / np.log2(index + 2) for index, item in enumerate(lists.get(user, [])) if item in targets)
            scores.append(gain / sum(1 / np.log2(index + 2) for index in range(min(len(targets), 10))))
    return pytest.approx(np.mean(scores))


@pytest.fixture
def publish(lfm, tmp_path):
    def publish_lists(*sets, table=EARLIER, is_dated=True):
        source = data.write_parquet(tmp_path / "input.parquet", table)
        arguments = ("--run-date", RUN_DATE) if is_dated else ()
        lfm("run", "--input", source, "--output", tmp_path / "out", *arguments, sets=[*data.SMALL_MODEL, *sets])
        return tmp_path / "out" / "recommendations"

    return publish_lists


@pytest.fixture
def evaluate(lfm, tmp_path):
    def evaluate_lists(lists, test, train=None, command="evaluate", status=0, sets=()):
        """Return the lists' NDCG, or the error output if `status` is not 0."""
        if isinstance(lists, pa.Table):
            lists = data.write_parquet(tmp_path / "lists.parquet", lists)
        arguments = ["--recommendations", lists, "--test", data.write_parquet(tmp_path / "test.parquet", test)]
        if train:
            arguments += ["--input", data.write_parquet(tmp_path / "train.parquet", train)]
        if command == "compare":
            arguments += ["--set", "compare.methods=popular,buy_again"]
        output = lfm(
            command, *arguments, "--output", tmp_path / "evaluation", status=status, sets=[*data.SMALL_MODEL, *sets]
        )
        if status:
            return output
        return read_metrics_file(tmp_path / "evaluation")["metrics"]["Given lists"]["ndcg"]

    return evaluate_lists


def downgrade_metadata(lists):
    """Leave only the metadata that version 2 of the format wrote."""
    for name in ("exclude_seen", "newest_timestamp"):
        for path in lists.rglob(f"_COUNT_{name}-*"):
            path.unlink()


def read_columns(lists, *extra_columns):
    return pa.Table.from_pylist(data.read_rows(lists)).select(["user_id", "item_id", "rank", *extra_columns])


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize("has_current_metadata", [True, False])
def test_whole_log_is_tested_after_the_cutoff(publish, evaluate, repeats, has_model, has_current_metadata):
    lists = publish(f"recommend.exclude_seen={str(not repeats).lower()}")
    if not has_model:
        shutil.rmtree(lists.parent / "model")
    if not has_current_metadata:
        downgrade_metadata(lists)
    expected = compute_ndcg(lists, repeats=repeats)
    assert evaluate(lists, LOG) == expected
    assert evaluate(lists / f"run_date={RUN_DATE}", LOG) == expected


@pytest.mark.parametrize("setting", ["output.layout=nested", "output.format=delta"])
def test_whole_log_is_tested_after_the_cutoff_of_other_table_formats(publish, evaluate, tmp_path, setting):
    expected = compute_ndcg(publish("recommend.exclude_seen=false", is_dated=False), repeats=True)
    shutil.rmtree(tmp_path / "out")
    assert evaluate(publish("recommend.exclude_seen=false", setting, is_dated=False), LOG) == expected


def test_refreshed_lists_use_the_cutoff_of_the_refresh(lfm, publish, evaluate, tmp_path):
    lists = publish(table=LOG.filter(pc.field("timestamp") < CUTOFF - 3 * data.SECONDS_PER_DAY), is_dated=False)
    source = data.write_parquet(tmp_path / "refresh.parquet", EARLIER)
    lfm("recommend", "--model", lists.parent / "model", "--input", source, "--output", lists.parent)
    assert evaluate(lists, LOG) == compute_ndcg(lists)
    downgrade_metadata(lists)
    assert "contain the history" in evaluate(lists, LOG, status=2)


def test_log_without_later_rows_is_rejected(publish, evaluate):
    lists = publish()
    assert "Give a test table of" in evaluate(lists, EARLIER, status=2)
    shutil.rmtree(lists.parent / "model")
    assert "no row after the lists' cutoff" in evaluate(lists, EARLIER, status=2)


def test_random_split_keeps_test_rows_before_the_cutoff(publish, evaluate):
    table = data.generate_shop()
    mask = np.random.default_rng(0).random(len(table)) < 0.2
    train = table.filter(~mask)
    test = table.filter(mask)
    lists = publish(table=train, is_dated=False)
    expected = compute_ndcg(lists, history=train, test=test)
    assert evaluate(lists, test) == expected
    shutil.rmtree(lists.parent / "model")
    assert evaluate(lists, test) == expected
    assert evaluate(read_columns(lists), test) == expected


@pytest.mark.parametrize("command", ["evaluate", "compare"])
def test_lists_with_repeats_are_tested_on_repeats(publish, evaluate, tmp_path, command):
    lists = publish("recommend.exclude_seen=false")
    expected = compute_ndcg(lists, repeats=True)
    assert evaluate(lists, LATER, EARLIER, command) == expected
    assert "Buy again" in read_metrics_file(tmp_path / "evaluation")["metrics"]
    assert evaluate(read_columns(lists), LOG, EARLIER, command) == expected
    assert evaluate(lists, LATER, EARLIER, command, sets=["recommend.exclude_seen=true"]) == compute_ndcg(lists)


def test_ranking_metrics_infers_repeats(publish):
    lists = read_columns(publish("recommend.exclude_seen=false"), "source")
    assert ranking_metrics(lists, LATER, EARLIER)["ndcg"] == compute_ndcg(lists, repeats=True)
    assert ranking_metrics(lists, LATER, EARLIER, exclude_seen=True)["ndcg"] == compute_ndcg(lists)
    with pytest.raises(InputError, match="repeats come from"):
        ranking_metrics(lists, LOG)
    with pytest.raises(InputError, match="without timestamps"):
        ranking_metrics(lists, LOG.drop_columns("timestamp"), EARLIER)
    dated_lists = lists.append_column("run_date", pa.array([RUN_DATE] * len(lists)))
    assert ranking_metrics(dated_lists, LOG)["ndcg"] == compute_ndcg(lists, repeats=True)
    with pytest.raises(InputError, match="before and after"):
        ranking_metrics(dated_lists.drop_columns("source"), LOG)


@pytest.mark.parametrize("engine_name", ["embedded", pytest.param("spark", marks=pytest.mark.slow)])
def test_whole_log_needs_the_history_for_lists_without_metadata(publish, evaluate, engine_name):
    lists = read_columns(publish())
    sets = [f"engine={engine_name}"]
    assert "hit no test row before 2024-01-11" in evaluate(lists, LOG, status=2, sets=sets)
    assert evaluate(lists, LOG, EARLIER, sets=sets) == compute_ndcg(lists)


def test_users_outside_recommend_users_are_not_tested(publish, evaluate, tmp_path):
    users = data.write_parquet(tmp_path / "users.parquet", user_id=np.arange(50))
    lists = publish(f"recommend.users={users}")
    expected = compute_ndcg(lists, only_listed_users=True)
    assert evaluate(lists, LATER) == expected
    assert evaluate(lists, LATER, EARLIER) == expected


def test_missing_users_need_a_setting_for_lists_without_metadata(publish, evaluate):
    lists = read_columns(publish()).filter(pc.field("user_id") < 160)
    assert "evaluate.missing_users=skip" in evaluate(lists, LATER, EARLIER, status=2)
    expected = compute_ndcg(lists, only_listed_users=True)
    assert evaluate(lists, LATER, EARLIER, sets=["evaluate.missing_users=skip"]) == expected
    assert ranking_metrics(lists, LATER, EARLIER, missing_users="zero")["ndcg"] == compute_ndcg(lists)
    with pytest.raises(InputError, match="150 of the 200 test users have no list"):
        ranking_metrics(lists.filter(pc.field("user_id") < 50), LATER)


def test_test_table_is_read_with_the_input_options(lfm, publish, tmp_path):
    lists = publish()
    pyarrow.csv.write_csv(LATER, tmp_path / "test.csv", pyarrow.csv.WriteOptions(include_header=False))
    arguments = ("--recommendations", lists, "--test", tmp_path / "test.csv", "--output", tmp_path / "evaluation")
    lfm("evaluate", *arguments, sets=["input.column_names=user_id,item_id,timestamp"])
    metrics = read_metrics_file(tmp_path / "evaluation")["metrics"]
    assert metrics["Given lists"]["ndcg"] == compute_ndcg(lists)


def test_scores_are_not_limited_as_ratings_are(publish, evaluate):
    lists = publish()
    rows = read_columns(lists)
    scored = rows.drop_columns("rank").append_column("score", [1e30 / rows["rank"].to_numpy()])
    assert evaluate(scored, LATER, EARLIER) == compute_ndcg(lists)

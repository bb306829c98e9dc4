"""Rule tables that would silently have no effect are rejected, before training."""

import pyarrow as pa
import pytest

from lfm_spark import LFM, InputError, LFMModel, Recommender
from tests.support import data

SETTINGS = (*data.SMALL_MODEL, "train.epochs=2")
ITEMS = [f"sku{index}" for index in range(80)]


def create_history(item_ids=ITEMS):
    shop = data.generate_shop()
    users = [f"user{user}" for user in shop["user_id"].to_pylist()]
    return pa.table({"user_id": users, "item_id": pa.array(item_ids).take(shop["item_id"])})


def get_listed_items(table):
    return {row["item_id"] for row in data.read_rows(table)}


@pytest.fixture
def run_command(lfm, tmp_path):
    def run(*sets, status=0, command="run", history=None, options=()):
        path = data.write_parquet(tmp_path / "history.parquet", create_history() if history is None else history)
        arguments = "--input", path, "--output", tmp_path / "out", *options
        return lfm(command, *arguments, sets=[*SETTINGS, *sets], status=status)

    return run


@pytest.fixture
def forbid_training(monkeypatch):
    def fail(*_, **__):
        raise AssertionError("training started")

    monkeypatch.setattr("lfm_spark.pipelines.fit.ModelFit.run_trial", fail)


@pytest.mark.parametrize("engine_name", ["embedded", "spark"])
@pytest.mark.parametrize(
    ("setting", "columns", "example"),
    [
        ("blocked_items", {"item_id": ["sku1", "SKU2"]}, "'SKU2' for 'sku2'"),
        ("blocked_items", {"item_id": ["sku2\u00a0"]}, "for 'sku2'"),
        ("allowed_items", {"item_id": [*ITEMS[3:], " sku2"]}, "' sku2' for 'sku2'"),
        ("exclusions", {"user_id": ["user1", "user2"], "item_id": ["sku2", "SKU2"]}, "'SKU2' for 'sku2'"),
        ("exclusions", {"user_id": ["USER1"], "item_id": ["sku2"]}, "'USER1' for 'user1'"),
        ("users", {"user_id": ["user1 ", "user2"]}, "'user1 ' for 'user1'"),
    ],
)
def test_misspelled_ids_are_rejected(run_command, forbid_training, tmp_path, engine_name, setting, columns, example):
    table = data.write_parquet(tmp_path / "rule.parquet", **columns)
    output = run_command(f"recommend.{setting}={table}", f"engine={engine_name}", status=2)
    assert f"recommend.{setting}" in output
    assert example in " ".join(output.split())


def test_block_list_without_leading_zeros_is_rejected(run_command, tmp_path):
    (tmp_path / "blocked.csv").write_text("item_id\n7\n")
    history = create_history([f"{index:05}" for index in range(80)])
    assert "'00007'" in run_command(f"recommend.blocked_items={tmp_path / 'blocked.csv'}", history=history, status=2)


def test_ids_that_differ_only_in_case_can_be_blocked_separately(run_command, tmp_path):
    blocked = data.write_parquet(tmp_path / "blocked.parquet", item_id=["a", "sku5", "SKU5", "discontinued"])
    run_command(f"recommend.blocked_items={blocked}", history=create_history(["a", "A", *ITEMS[2:]]))
    assert get_listed_items(tmp_path / "out/recommendations") & {"a", "A", "sku5"} == {"A"}


@pytest.mark.parametrize("rule", ["blocked_items", "exclusions"])
def test_python_calls_and_recommender_refuse_misspelled_ids(run_command, tmp_path, rule):
    run_command()
    table = data.write_parquet(tmp_path / "rule.parquet", user_id=["user1"], item_id=["SKU2"])
    with pytest.raises(InputError, match="letter case"):
        LFM(factors=4, epochs=1).fit(create_history()).recommend(**{rule: table})
    with pytest.raises(InputError, match="letter case"):
        Recommender.load(tmp_path / "out/model", **{rule: table})


@pytest.mark.parametrize(
    ("rule", "column"), [("blocked_items", "item_id"), ("exclusions", "item_id"), ("exclusions", "user_id")]
)
def test_collapsed_matches_are_rejected(lfm, run_command, tmp_path, rule, column):
    columns = {"user_id": [f"user{index}" for index in range(10)], "item_id": ITEMS[:10]}
    setting = f"recommend.{rule}={data.write_parquet(tmp_path / 'rule.parquet', **columns)}"
    run_command(setting)
    data.write_parquet(tmp_path / "rule.parquet", **columns | {column: [f"new-{value}" for value in columns[column]]})
    model = tmp_path / "out/model"
    assert "last run" in run_command(setting, status=2)
    refresh = "recommend", "--model", model, "--input", tmp_path / "history.parquet", "--output", tmp_path / "out"
    assert "last run" in lfm(*refresh, status=2)
    with pytest.raises(InputError, match="last run"):
        LFMModel.load(model).recommend()
    with pytest.raises(InputError, match="last run"):
        Recommender.load(model)
    lfm(*refresh, sets=["gate.max_drop=1"])
    run_command(setting)


@pytest.mark.parametrize("remaining", [[], ["sku1"], ["old0", "old1"], ITEMS[20:30]])
def test_block_list_may_be_emptied_shortened_or_replaced(run_command, tmp_path, remaining):
    blocked = data.write_parquet(tmp_path / "blocked.parquet", item_id=[*ITEMS[:10], "old0", "old1"])
    run_command(f"recommend.blocked_items={blocked}")
    data.write_parquet(tmp_path / "blocked.parquet", item_id=pa.array(remaining, pa.string()))
    run_command(f"recommend.blocked_items={blocked}")
    listed = get_listed_items(tmp_path / "out/recommendations")
    assert listed & set(ITEMS[:10])
    assert not listed & set(remaining)


@pytest.mark.parametrize("engine_name", ["embedded", "spark"])
@pytest.mark.parametrize("rule", ["allowed_items", "blocked_items"])
def test_item_list_with_rows_for_several_stores_is_rejected(run_command, tmp_path, rule, engine_name):
    data.write_parquet(tmp_path / "stock/a.parquet", store_id=[1] * 30, item_id=ITEMS[:30])
    data.write_parquet(tmp_path / "stock/b.parquet", store_id=[2] * 30, item_id=ITEMS[29:59])
    output = run_command(f"recommend.{rule}={tmp_path / 'stock'}", f"engine={engine_name}", status=2)
    assert "'store_id'" in output
    assert "'sku29'" in output
    assert "recommend.match" in output


def test_block_list_may_repeat_item_for_each_reason_but_not_for_each_store(run_command, tmp_path):
    item_ids = ["sku1", "sku1", "sku2"]
    by_reason = data.write_parquet(tmp_path / "reasons.parquet", item_id=item_ids, reason=["recall", "legal", "recall"])
    run_command(f"recommend.blocked_items={by_reason}", "recommend.n=80")
    assert get_listed_items(tmp_path / "out/recommendations") == set(ITEMS) - {"sku1", "sku2"}

    by_store = data.write_parquet(tmp_path / "stores.parquet", item_id=item_ids, store=["north", "south", "north"])
    output = " ".join(run_command(f"recommend.blocked_items={by_store}", status=2).split())
    assert "item 'sku1' under several values of column 'store'" in output


def test_item_list_may_have_duplicate_rows_and_other_columns(run_command, tmp_path):
    allowed = data.write_parquet(tmp_path / "allowed.parquet", item_id=ITEMS[:40] * 2, price=list(range(40)) * 2)
    run_command(f"recommend.allowed_items={allowed}")
    assert get_listed_items(tmp_path / "out/recommendations") <= set(ITEMS[:40])


@pytest.mark.parametrize("output_format", ["parquet", "delta"])
def test_rerun_with_its_own_lists_as_exclusions_is_rejected(run_command, tmp_path, output_format):
    lists = tmp_path / "out/recommendations"

    def run_for_date(day, *sets, status=0):
        sets = f"output.format={output_format}", *sets
        return run_command(*sets, options=["--run-date", f"2024-01-{day}"], history=data.generate_shop(), status=status)

    run_for_date(11)
    run_for_date(12, f"recommend.exclusions={lists}")
    assert "would be replaced" in run_for_date(12, f"recommend.exclusions={lists}", status=2)


def test_rerun_with_an_earlier_date_as_exclusions_gives_the_same_lists(run_command, tmp_path):
    lists = tmp_path / "out/recommendations"
    run_command(options=["--run-date", "2024-01-11"], history=data.generate_shop())
    results = []
    for _ in range(2):
        setting = f"recommend.exclusions={lists / 'run_date=2024-01-11'}"
        run_command(setting, options=["--run-date", "2024-01-12"], history=data.generate_shop())
        results.append(data.group_items_by_user(lists / "run_date=2024-01-12"))
    assert results[0] == results[1]


@pytest.mark.parametrize("command", ["run", "train"])
@pytest.mark.parametrize(
    ("columns", "sets", "message"),
    [
        ({"item_id": [*ITEMS, "sku1"], "kind": ["x"] * 81}, ["items.attributes=kind"], "several rows"),
        ({"item_id": ITEMS, "kind": [list(range(200))] * 80}, ["recommend.per=kind", "recommend.n=80"], "the limit"),
        ({"item_id": ITEMS, "rank": [1] * 80}, ["recommend.per=rank"], "Rename"),
        ({"item_id": ITEMS, "kind": [{"a": 1}] * 80}, ["items.attributes=kind"], "nested"),
        ({"item_id": ["other"], "kind": ["x"]}, ["recommend.cap_by=kind", "recommend.cap=1"], "No item"),
        ({"item_id": ["other"]}, ["recommend.allowed_items={table}"], "leaves no item"),
        ({"user_id": pa.array([], pa.string())}, ["recommend.users={table}"], "no usable rows"),
    ],
)
def test_invalid_rules_are_rejected_before_training(
    run_command, forbid_training, tmp_path, command, columns, sets, message
):
    table = data.write_parquet(tmp_path / "table.parquet", **columns)
    sets = [f"items.path={table}", *(setting.format(table=table) for setting in sets)]
    assert message in " ".join(run_command(*sets, command=command, status=2).split())

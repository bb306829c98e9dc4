"""`lfm run`, `lfm train` and `lfm negatives`."""

import uuid

import duckdb
import polars
import pyarrow as pa
import pytest

from lfm_spark.pipelines import train
from lfm_spark.training.samples import convert_samples_to_tables
from tests.support import data
from tests.support.commands import SHOP, read_model_json
from tests.support.data import SECONDS_PER_DAY, SMALL_MODEL, START_TIMESTAMP
from tests.support.paths import REPOSITORY_ROOT


@pytest.mark.end_to_end
def test_every_reader_reads_the_lists_by_path(spark, published):
    path = str(published / "recommendations")
    assert spark.read.parquet(path).columns == ["user_id", "item_id", "rank", "score", "source"]
    assert len(data.read_rows(path)) == 2400
    assert len(polars.read_parquet(path)) == 2400
    assert len(duckdb.read_parquet(f"{path}/*.parquet")) == 2400
    assert (published / "recommendations" / f"_RUN_{read_model_json(published / 'model')['run_id']}").exists()
    assert [path for path in (published / "_work").rglob("*") if path.is_file()] == []


@pytest.mark.slow
@pytest.mark.end_to_end
def test_separate_textbook_commands_equal_one_run(lfm, shop_file, tmp_path):
    config = ("--config", REPOSITORY_ROOT / "conf" / "classic.toml")
    sets = ["model.factors=8", "train.learning_rate=0.1"]
    lfm("run", "--input", shop_file, "--output", tmp_path / "one_run", *config, sets=sets)
    lfm("negatives", "--input", shop_file, "--output", tmp_path, *config, sets=sets)
    assert "--samples" in lfm("run", "--input", tmp_path / "samples", "--output", tmp_path / "rejected", status=2)
    lfm("train", "--samples", tmp_path / "samples", "--output", tmp_path, *config, sets=sets)
    lfm("recommend", "--model", tmp_path / "model", "--input", shop_file, "--output", tmp_path)
    lists = data.group_items_by_user(tmp_path / "recommendations")
    assert lists == data.group_items_by_user(tmp_path / "one_run" / "recommendations")
    assert data.compute_category_precision(lists) > 0.8


@pytest.mark.slow
def test_samples_table_stores_its_exponent(lfm, shop_file, tmp_path):
    lfm("negatives", "--input", shop_file, "--output", tmp_path, sets=["negatives.exponent=0.5"])
    command = ("train", "--samples", tmp_path / "samples", "--output", tmp_path)
    sets = [*SMALL_MODEL, "train.loss=logistic"]
    assert "drawn with negatives.exponent=0.5" in lfm(*command, sets=[*sets, "negatives.exponent=1"], status=2)
    lfm(*command, sets=sets)
    assert read_model_json(tmp_path / "model")["recipe"]["exponent"] == 0.5


def test_spark_builds_each_partition_of_the_samples_table_once(lfm, shop_file, tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    calls.mkdir()

    def record_call(table):
        (calls / uuid.uuid4().hex).write_text(str(len(table)))
        return table

    def convert_and_record(*arguments):
        return convert_samples_to_tables(*arguments).map(record_call)

    monkeypatch.setattr(train, "convert_samples_to_tables", convert_and_record)
    log = lfm("negatives", "--input", shop_file, "--output", tmp_path / "out")
    row_count = len(data.read_rows(tmp_path / "out/samples"))
    assert sum(int(call.read_text()) for call in calls.iterdir()) == row_count
    assert f"{row_count - 2400:,} negatives" in log


def test_dated_runs_start_warm_and_repeat_exactly(lfm, tmp_path):
    ninth_day = START_TIMESTAMP + 8 * SECONDS_PER_DAY
    new_user = pa.table({"user_id": [500, 500], "item_id": [0, 300], "timestamp": [ninth_day] * 2})
    expired_user = pa.table({"user_id": [600], "item_id": [400], "timestamp": [START_TIMESTAMP]})
    input_file = data.write_parquet(tmp_path / "in.parquet", pa.concat_tables([SHOP, new_user, expired_user]))
    output = tmp_path / "out"
    validation = ["validation.split=random", "validation.fraction=0.3", "validation.every=20"]
    sets = [*SMALL_MODEL, *validation, "train.warm_start=true", "input.window_days=8", "blend.rerank=false"]

    def run_for_date(run_date):
        lfm("run", "--input", input_file, "--output", output, "--run-date", run_date, sets=sets)
        model_directory = output / "model" / f"run_date={run_date}"
        return read_model_json(model_directory), data.read_vectors(model_directory / "users")

    first, first_users = run_for_date("2024-01-08")
    second, second_users = run_for_date("2024-01-09")
    assert (first["pairs"], second["pairs"]) == (8 * 240 + 1, 8 * 240 + 2)
    assert first_users.keys() - second_users.keys() == {600}
    assert second_users.keys() - first_users.keys() == {500}
    assert second["warm_start_from"] == first["run_id"]
    assert len(second["losses"]) <= len(first["losses"]) / 3
    assert second["losses"][0] < 0.8 * first["losses"][0]
    assert 50 < second["validation"]["metrics"]["test_users"] < 100  # 30% of the new day's rows, and no others
    assert run_for_date("2024-01-09")[1] == second_users
    assert (output / "_LATEST").read_text() == "2024-01-09\n"
    lfm("similar", "--model", output / "model", "--output", tmp_path / "latest")
    assert 300 in data.group_items_by_user(tmp_path / "latest" / "similar_items", "item_id", "similar_item_id")


@pytest.mark.slow
@pytest.mark.end_to_end
def test_run_reads_and_registers_catalog_tables(spark, lfm, shop, tmp_path):
    spark.sql(f"CREATE DATABASE lake LOCATION '{tmp_path}/lake'")
    shop.write.saveAsTable("lake.events")
    command = ("run", "--input", "lake.events", "--output", tmp_path / "it's out")
    assert "not an external" in lfm(*command, sets=["output.table=lake.events"], status=2)
    assert "output.table=lake.lists" in lfm(*command[:4], "lake.lists", status=2)
    for run_date in ("2024-01-09", "2024-01-10"):
        lfm(*command, "--run-date", run_date, sets=[*SMALL_MODEL, "output.table=lake.lists", "output.keep_runs=1"])
        counts = spark.sql("SELECT string(run_date), count(*) FROM lake.lists GROUP BY 1").collect()
        assert list(map(tuple, counts)) == [(run_date, 2400)]


def test_run_never_changes_the_input_or_unmanaged_files(lfm, tmp_path):
    data.write_parquet(tmp_path / "in" / "a.parquet", SHOP)
    for source in (tmp_path / "in", tmp_path / "in" / "*"):
        assert "inside the input" in lfm("run", "--input", source, "--output", tmp_path / "in" / "out", status=2)
    (tmp_path / "report.html").write_text("a user's own file")
    files_before = data.snapshot_files(tmp_path)
    assert "no report" in lfm("run", "--input", tmp_path / "in", "--output", tmp_path, sets=["model.factors=8"])
    assert files_before.items() < data.snapshot_files(tmp_path).items()


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "sets", [[], ["train.replicas=2", "train.blocks=2", "train.epochs=3"]], ids=["defaults", "wide"]
)
def test_both_engines_publish_identical_tables(lfm, shop_file, tmp_path, sets):
    for engine in ("embedded", "spark"):
        engine_sets = [*SMALL_MODEL, *sets, f"engine={engine}"]
        assert f"engine: {engine}" in lfm("run", "--input", shop_file, "--output", tmp_path / engine, sets=engine_sets)
    for table in ("recommendations", "model/users", "model/items", "model/blend", "model/history"):
        assert data.read_rows(tmp_path / "spark" / table) == data.read_rows(tmp_path / "embedded" / table) != []

"""Small rating data sets are fitted at least as well as with MLlib's defaults, at any noise level."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.training import shrinkage
from lfm_spark.training.calibration import calibrate_hyperparameters
from tests.support import data
from tests.support.training import build_dataset, build_test_settings

EXAMPLE_DIRECTORY = Path(find_spec("pyspark").origin).parent / "data" / "mllib" / "als"


def read_mllib_example(name, separator):
    lines = (EXAMPLE_DIRECTORY / name).read_text().split()
    users, items, ratings = np.array([line.split(separator)[:3] for line in lines]).T
    return pa.table({"user_id": users.astype(int), "item_id": items.astype(int), "rating": ratings.astype(float)})


def split_movielens_sample():
    table = read_mllib_example("sample_movielens_ratings.txt", "::")
    is_test = np.random.default_rng(0).permutation(len(table)) % 5 == 0
    return table.filter(~is_test), table.filter(is_test)


DATASETS = {  # each returns (train, test)
    "movielens_sample": split_movielens_sample,
    "low_noise": lambda: data.generate_ratings(20, 40, density=0.6),
    "medium_noise": lambda: data.generate_ratings(20, 40, density=0.6, noise=0.5),
    "high_noise": lambda: data.generate_ratings(20, 40, density=0.6, noise=1.5),
    "sparse": lambda: data.generate_ratings(200, 100, rank=3, density=0.15, noise=0.1),
}


@pytest.fixture
def measure_rmse(lfm, tmp_path):
    """A function that runs `lfm train` and `lfm predict`, and returns the RMSE."""

    def run_commands(train, test):
        train_path = data.write_parquet(tmp_path / "train.parquet", train)
        test_path = data.write_parquet(tmp_path / "test.parquet", test)
        lfm("train", "--input", train_path, "--output", tmp_path / "out", sets=["feedback=explicit", *data.SMALL_MODEL])
        lfm("predict", "--model", tmp_path / "out" / "model", "--input", test_path, "--output", tmp_path / "scored")
        ratings = {(row["user_id"], row["item_id"]): row["rating"] for row in test.to_pylist()}
        rows = data.read_rows(tmp_path / "scored" / "predictions")
        return np.sqrt(np.mean([(row["prediction"] - ratings[row["user_id"], row["item_id"]]) ** 2 for row in rows]))

    return run_commands


def calibrate_on_table(engine, table, partition_count=1, **keywords):
    settings = build_test_settings(feedback="explicit", **keywords)
    return calibrate_hyperparameters(build_dataset(engine, table, partition_count), settings)


def test_sixteen_ratings_are_fitted(measure_rmse):
    table = read_mllib_example("test.data", ",")
    assert measure_rmse(table, table) < 0.6


def test_low_noise_ratings_are_not_underfitted(measure_rmse):
    assert measure_rmse(*DATASETS["low_noise"]()) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_rmse_is_at_most_that_of_mllib(measure_rmse, frame, name):
    from pyspark.ml.evaluation import RegressionEvaluator
    from pyspark.ml.recommendation import ALS

    train, test = DATASETS[name]()
    als = ALS(userCol="user_id", itemCol="item_id", coldStartStrategy="drop", numUserBlocks=1, numItemBlocks=1, seed=0)
    mllib_rmse = RegressionEvaluator(labelCol="rating").evaluate(als.fit(frame(train)).transform(frame(test)))
    assert measure_rmse(train, test) <= mllib_rmse


def test_noisy_ratings_keep_default_shrinkage(embedded):
    assert calibrate_on_table(embedded, DATASETS["high_noise"]()[0]).shrinkage == 4


def test_explicit_settings_are_not_calibrated(embedded):
    table = DATASETS["low_noise"]()[0]
    hyperparameters = calibrate_on_table(embedded, table, user_reg=0.01)
    assert hyperparameters.user_reg == 0.01
    assert hyperparameters.item_reg / 0.035 == pytest.approx(hyperparameters.shrinkage / 4)
    assert hyperparameters.shrinkage < 1
    hyperparameters = calibrate_on_table(embedded, table, shrinkage=3)
    assert (hyperparameters.shrinkage, hyperparameters.item_reg) == (3, 0.035)


def test_sample_is_bounded_and_independent_of_partitioning(embedded, monkeypatch):
    table = data.generate_ratings(400, 30)[0]
    samples = []
    monkeypatch.setattr(shrinkage, "_MAX_SAMPLE_SIZE", 2000)
    monkeypatch.setattr(shrinkage, "_compute_held_out_error", lambda pairs, _: samples.append(pairs) or float("nan"))
    assert calibrate_on_table(embedded, table) == calibrate_on_table(embedded, table[::-1], partition_count=5)
    assert samples[0].get_id_columns() == samples[-1].get_id_columns()
    assert len(samples[0].item_indices) == pytest.approx(2000, rel=0.25)


@pytest.mark.parametrize("row_count", [1, 9])
def test_few_equal_ratings_keep_default_shrinkage_and_are_predicted(embedded, measure_rmse, row_count):
    table = pa.table({"user_id": np.arange(row_count), "item_id": [0] * row_count, "rating": [3.0] * row_count})
    assert calibrate_on_table(embedded, table).shrinkage == 4
    assert measure_rmse(table, table) < 0.01

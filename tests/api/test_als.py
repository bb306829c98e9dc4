"""The replacement for pyspark.ml's ALS."""

import inspect
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyspark
import pytest
from chispa import assert_df_equality
from pyspark.ml import Pipeline, PipelineModel, recommendation
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import StringIndexer
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import SparkSession

from lfm_spark import InputError, rating_metrics
from lfm_spark.als import ALS, ALSModel
from tests.support import data
from tests.support.paths import REPOSITORY_ROOT

PYSPARK_DIRECTORY = Path(pyspark.__file__).parent
COLUMNS = {"userCol": "user_id", "itemCol": "item_id"}
TRAIN, TEST = data.generate_ratings()


@pytest.fixture(scope="module")
def model():
    return ALS(rank=8, **COLUMNS).fit(TRAIN)


def read_features(table):
    return np.array([row["features"] for row in sorted(data.read_rows(table), key=lambda row: row["id"])])


@pytest.mark.parametrize(("lfm_class", "mllib_class"), [(ALS, recommendation.ALS), (ALSModel, recommendation.ALSModel)])
def test_class_has_every_mllib_method_and_parameter(lfm_class, mllib_class):
    assert {name for name in dir(mllib_class) if not name.startswith("_")} <= set(dir(lfm_class))
    for name in (name for name in dir(mllib_class) if name.startswith("recommend")):
        expected = list(inspect.signature(getattr(mllib_class, name)).parameters)
        assert list(inspect.signature(getattr(lfm_class, name)).parameters) == expected


def test_defaults_match_mllib_and_every_parameter_is_documented():
    page = (REPOSITORY_ROOT / "docs" / "als.md").read_text()
    for name, mllib_parameter in inspect.signature(recommendation.ALS).parameters.items():
        # MLlib's signature has seed=None, but its getSeed() returns an integer.
        assert ALS().getOrDefault(name) == (42 if name == "seed" else mllib_parameter.default)
    assert [param.name for param in ALS().params if f"`{param.name}`" not in page] == []


def test_scores_are_inner_products_of_features(model):
    users = read_features(model.userFactors)
    items = read_features(model.itemFactors)
    scores = users @ items.T
    scored = model.transform(TEST)
    assert users.shape[1] == items.shape[1] == model.rank == 8
    assert scored["prediction"].type == pa.float32()
    assert scored["prediction"].to_numpy() == pytest.approx(scores[TEST[0], TEST[1]], abs=1e-5)
    assert rating_metrics(scored)["rmse"] < 0.05
    for lists, matrix in ((model.recommendForAllUsers(3), scores), (model.recommendForAllItems(3), scores.T)):
        assert lists[0].to_pylist() == list(range(len(matrix)))
        for row, entries in zip(matrix, lists["recommendations"].to_pylist(), strict=True):
            ids, ratings = zip(*(entry.values() for entry in entries), strict=True)
            assert ratings == pytest.approx(row[list(ids)], abs=1e-5)
            assert ratings == pytest.approx(np.sort(row)[::-1][:3], abs=1e-5)


def test_subset_results_contain_each_known_id_once(model):
    subset = pa.table({"user_id": [7, 7, 999, None], "item_id": [3, 999, 3, None]})
    empty = TRAIN[:0]
    [actual] = model.recommendForUserSubset(subset, 500).to_pylist()
    expected = model.recommendForAllUsers(60).to_pylist()[7]
    assert actual["user_id"] == 7
    assert actual["recommendations"] == [pytest.approx(entry, abs=1e-5) for entry in expected["recommendations"]]
    assert model.recommendForItemSubset(subset, 500)[0].to_pylist() == [3]
    assert len(model.recommendForItemSubset(subset, 500)[1][0]) == 120
    assert len(model.recommendForUserSubset(empty, 1)) == len(model.recommendForItemSubset(empty, 1)) == 0


def test_rows_with_unknown_ids_are_nan_or_dropped(model):
    pairs = pa.table({"customer": [1, 999, 1, None], "item_id": [1, 1, 999, 1], "prediction": list("abcd")}).to_pandas()
    renamed = model.copy().setUserCol("customer").setPredictionCol("estimate")
    assert renamed.transform(pairs)["estimate"].isna().tolist() == [False, True, True, True]
    assert renamed.setColdStartStrategy("DROP").transform(pairs)["prediction"].tolist() == ["a"]


def test_implicit_ratings_are_weights_and_ids_may_be_strings():
    """Each user has items of two categories, and the ratings of the first are 100 times as large."""
    primary = data.generate_shop(items_per_user=6)
    secondary = data.generate_shop(items_per_user=6, seed=1)
    users = np.concatenate([primary["user_id"], (secondary["user_id"].to_numpy() + 2) % 240])
    items = np.concatenate([primary["item_id"], secondary["item_id"]])
    ratings = pa.table({"user": users.astype(str), "item": items, "rating": np.repeat([1, 0.01], len(primary))})

    def compute_precision(**keywords):
        lists = ALS(rank=8, implicitPrefs=True, **keywords).fit(ratings).recommendForAllUsers(10).to_pylist()
        items_by_user = {int(row["user"]): [entry["item"] for entry in row["recommendations"]] for row in lists}
        return data.compute_category_precision(items_by_user)

    assert compute_precision() > 0.95
    assert (
        compute_precision() > compute_precision(alpha=1e4) > compute_precision(alpha=0) == pytest.approx(0.5, abs=0.1)
    )


def test_max_iter_reg_param_and_seed_take_effect(model):
    defaults = model._handle.metadata.recipe
    scaled = ALS(rank=8, maxIter=5, regParam=0.4, seed=-1, **COLUMNS).fit(TRAIN)._handle.metadata.recipe
    assert (scaled["epochs"], scaled["seed"]) == (defaults["epochs"] // 2, 2**31 - 1)
    assert scaled["user_reg"] == scaled["item_reg"] == pytest.approx(4 * defaults["user_reg"])


@pytest.mark.parametrize(
    "keywords",
    [
        {"numUserBlocks": 3},
        {"numItemBlocks": 3},
        {"blockSize": 3},
        {"checkpointInterval": 3},
        {"intermediateStorageLevel": "DISK_ONLY"},
        {"finalStorageLevel": "DISK_ONLY"},
        {"alpha": 0},
        {"regParam": 1, "implicitPrefs": True},
    ],
    ids=str,
)
def test_ignored_parameter_emits_warning(keywords):
    with pytest.warns(UserWarning, match=f"{next(iter(keywords))}=.* has no effect"):
        ALS(rank=8, maxIter=1, **COLUMNS, **keywords).fit(data.generate_shop().append_column("rating", [np.ones(2400)]))


@pytest.mark.parametrize(
    "keywords", [{"nonnegative": True}, {"coldStartStrategy": "zero"}, {"rank": 0}, {"regParam": -1}, {"ratingCol": ""}]
)
def test_unsupported_value_is_rejected_by_parameter_name(keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        ALS(**COLUMNS, **keywords).fit(TRAIN)


@pytest.mark.slow
def test_pyspark_example_runs_with_only_its_import_changed(spark, monkeypatch, capsys):
    source = (PYSPARK_DIRECTORY / "examples/src/main/python/ml/als_example.py").read_text()
    source = source.replace("from pyspark.ml.recommendation import ALS", "from lfm_spark.als import ALS")
    read_text = type(spark.read).text  # the example expects to start in PySpark's directory, and stops its session
    monkeypatch.setattr(type(spark.read), "text", lambda reader, path: read_text(reader, str(PYSPARK_DIRECTORY / path)))
    monkeypatch.setattr(SparkSession, "stop", lambda _: None)
    application_name = spark.conf.get("spark.app.name")
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    spark.conf.set("spark.app.name", application_name)
    assert isinstance(namespace["model"], ALSModel)
    assert len(re.findall(r"\|\s*recommendations\|", capsys.readouterr().out)) == 4

    keywords = {"userCol": "userId", "itemCol": "movieId", "coldStartStrategy": "drop"}
    mllib_model = recommendation.ALS(maxIter=5, regParam=0.01, **keywords).setNumBlocks(1).fit(namespace["training"])
    assert namespace["rmse"] <= namespace["evaluator"].evaluate(mllib_model.transform(namespace["test"]))
    ratings = namespace["training"].selectExpr("int(userId)", "int(movieId)", "rating")  # MLlib casts every id to int
    model = ALS(**keywords).fit(ratings)
    for get_result in (
        lambda model: model.userFactors,
        lambda model: model.itemFactors,
        lambda model: model.transform(ratings),
        lambda model: model.recommendForAllUsers(1),
        lambda model: model.recommendForAllItems(1),
        lambda model: model.recommendForUserSubset(namespace["users"], 1),
        lambda model: model.recommendForItemSubset(namespace["movies"], 1),
    ):
        assert get_result(model).dtypes == get_result(mllib_model).dtypes


@pytest.mark.slow
def test_pipeline_and_cross_validator_models_save_and_load(frame, tmp_path):
    df = frame(TRAIN.append_column("name", TRAIN["user_id"].cast(pa.string())))
    als = ALS(rank=8, itemCol="item_id", coldStartStrategy="drop", predictionCol="estimate")
    search = CrossValidator(
        estimator=Pipeline(stages=[StringIndexer(inputCol="name", outputCol="user"), als]),
        estimatorParamMaps=ParamGridBuilder().addGrid(als.regParam, np.array([1000, 0.1])).build(),
        evaluator=RegressionEvaluator(labelCol="rating", predictionCol="estimate"),
        numFolds=2,
    ).fit(df)
    assert search.avgMetrics[1] < search.avgMetrics[0]
    search.save(str(tmp_path / "search"))
    loaded = CrossValidatorModel.load(str(tmp_path / "search"))
    assert isinstance(loaded.bestModel, PipelineModel)
    assert loaded.bestModel.stages[1].getColdStartStrategy() == "drop"
    assert_df_equality(loaded.transform(df), search.transform(df), ignore_row_order=True)

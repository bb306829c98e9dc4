"""Spark Connect DataFrames, against a real server on loopback."""

import os
import subprocess
import sys

import pyspark
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

from lfm_spark import LFM, InputError, LFMModel, RankingEvaluator, ranking_metrics, split
from lfm_spark.als import ALS
from tests.support import data
from tests.support.paths import REPOSITORY_ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(pyspark.__version__ < "4", reason="pip's PySpark has a Connect server from version 4"),
]


def run_server():
    """Print the port that the server bound, and stop when standard input closes."""
    settings = {
        "spark.master": "local[2]",
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": 0,
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 2,
    }
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    service = getattr(spark._jvm, "org.apache.spark.sql.connect.service.SparkConnectService$")
    print(getattr(service, "MODULE$").localPort(), flush=True)
    sys.stdin.read()
    spark.stop()


def run_client(port, directory):
    """Run the checks. They need a separate process: PySpark cannot mix a classic session and a remote one."""
    from pyspark.sql.connect.dataframe import DataFrame

    spark = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
    shop = data.generate_shop()
    df = spark.createDataFrame(shop)
    local_model = LFM(factors=8).fit(shop)
    model = LFM(factors=8).fit(df.repartition(2).selectExpr("*", "raise_error('an unused column was read') as unused"))
    lists = model.recommend(df)
    assert isinstance(lists, DataFrame)
    assert data.group_items_by_user(lists) == data.group_items_by_user(local_model.recommend())
    assert model.recommend(layout="nested").count() == 240
    assert model.recommend(df, only_changed=True).count() == 0
    assert set(data.group_items_by_user(model.recommend(df, where="user_id < 3"))) == {0, 1, 2}
    assert set(data.group_items_by_user(model.recommend(shop, where="user_id < 3"))) == {0, 1, 2}
    with pytest.raises(InputError, match="consent"):
        model.recommend(df, where="consent")
    with pytest.raises(InputError, match="Spark Connect"):
        LFM(engine="spark").fit(df)

    pairs = spark.createDataFrame([(0, 4, Vectors.dense(1)), (None, 4, None)], ["user_id", "item_id", "features"])
    pairs = pairs.withMetadata("features", {"kept": True})
    scored = model.transform(pairs)
    assert scored.schema.fields[:-1] == pairs.schema.fields
    assert sorted(row.prediction for row in scored.collect()) == sorted(
        local_model.transform(pairs.drop("features").toArrow())["prediction"].to_pylist()
    )

    [(train, test)] = split(df)
    trained = LFM(factors=8).fit(train)
    ndcg = ranking_metrics(trained.recommend(), test, train)["ndcg"]
    assert RankingEvaluator().evaluate(trained.transform(test)) == pytest.approx(ndcg)
    model.save(f"{directory}/model")
    assert isinstance(LFMModel.load(f"{directory}/model").similar(1), DataFrame)

    als = ALS(rank=8, userCol="user_id", itemCol="item_id", ratingCol="", implicitPrefs=True, coldStartStrategy="drop")
    als_model = als.fit(df)
    assert (als_model.transform(pairs).count(), als_model.recommendForAllItems(2).count()) == (1, 80)
    spark.stop()


def test_connect_dataframes_run_on_the_embedded_engine(tmp_path):
    def build_command(call):
        return [sys.executable, "-c", f"from tests.api.test_connect import run_client, run_server; {call}"]

    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYTHONPATH": str(REPOSITORY_ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(build_command("run_server()"), env=environment, cwd=tmp_path, **pipes) as server:
        port = int(server.stdout.readline())
        without_java = environment | {"JAVA_HOME": str(tmp_path)}
        assert subprocess.run(build_command(f"run_client({port}, '.')"), env=without_java, cwd=tmp_path).returncode == 0

"""The measured workloads. Each runs in a new process: `python -m benchmarks.workloads FUNCTION JSON_ARGUMENTS`."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import datasets, factor_metrics, generate, list_metrics, peers
from benchmarks.commands import build_set_options, parse_stage_seconds, run_lfm
from benchmarks.factor_metrics import BiasedFactors, FactorMatrices, IndexedSplit
from benchmarks.processes import BIN_DIRECTORY, PeakMemory, Result, run_process, start_memory_monitor

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from lfm_spark import LFMModel

_CLUSTER_SUBMIT_ARGUMENTS = "--master local-cluster[2,1,6144] --executor-memory 6g --driver-memory 3g pyspark-shell"
_MAX_EVALUATED_USERS = 20_000


def _start_spark(cluster: bool = False, spark_defaults: bool = False) -> SparkSession:
    """Start the session for lfm-spark or a peer alike. By default it is the local one that `lfm` starts.

    With `cluster` it has two executors. With `spark_defaults` only its driver memory is configured.
    """
    from pyspark.sql import SparkSession

    from lfm_spark.engines.spark import session

    if spark_defaults:
        return SparkSession.builder.config("spark.driver.memory", "8g").getOrCreate()
    if cluster:
        os.environ["PYSPARK_SUBMIT_ARGS"] = _CLUSTER_SUBMIT_ARGUMENTS
    return session.start_session("benchmark")


def _load_indexed_split(dataset: str) -> IndexedSplit:
    if dataset in datasets.TOP_N:
        return factor_metrics.index_split(datasets.load_ranking_split(dataset))
    return factor_metrics.index_split(datasets.load_generated_split(generate.ensure_dataset(dataset)))


def _get_train_path(dataset: str) -> Path:
    if dataset in datasets.TOP_N:
        return datasets.DATA_DIRECTORY / dataset / "train.parquet"
    return generate.ensure_dataset(dataset) / "train"


def _compute_quality(data: IndexedSplit, dataset: str, explicit: bool, factors: FactorMatrices) -> float:
    """Compute the RMSE if `explicit`, and otherwise the NDCG."""
    if explicit:
        return factor_metrics.compute_rmse(data, factors)
    n = datasets.TOP_N.get(dataset, 10)
    return factor_metrics.compute_ranking_scores(data, factors, n, _MAX_EVALUATED_USERS).ndcg


def _get_resource_usage(memory: PeakMemory) -> Result:
    """Return the process's time and peak memory up to now, so that the evaluation that follows is not counted."""
    return {"process_seconds": time.time() - psutil.Process().create_time(), **vars(memory)}


def _to_biased_factors(frame: pa.Table | DataFrame) -> BiasedFactors:
    table = frame if isinstance(frame, pa.Table) else frame.toArrow()
    return BiasedFactors(table["id"], factor_metrics.to_matrix(table["factors"]), table["bias"].to_numpy())


def _collect_factors(model: LFMModel, data: IndexedSplit) -> FactorMatrices:
    users = _to_biased_factors(model.user_factors)
    items = _to_biased_factors(model.item_factors)
    return factor_metrics.align_biased_factors(users, items, model.record.recipe["mean"], data)


def time_mllib_fit(dataset: str, explicit: bool, cluster: bool = False) -> Result:
    """Time MLlib's ALS from Parquet to a model."""
    from benchmarks.peers import mllib

    memory = start_memory_monitor()
    spark = _start_spark(cluster)
    settings = peers.read_tuned_settings("mllib-explicit" if explicit else "mllib-implicit", dataset)
    seconds, model = mllib.fit_model(spark, _get_train_path(dataset), **settings)
    result = _get_resource_usage(memory) | {"seconds": seconds}
    data = _load_indexed_split(dataset)
    return result | {"quality": _compute_quality(data, dataset, explicit, mllib.collect_factors(model, data))}


def time_mllib_recommend(dataset: str, spark_defaults: bool = False) -> Result:
    """Time MLlib's top-10 lists from a model to Parquet. The fit is not timed, so one iteration is enough."""
    from benchmarks.peers import mllib

    settings = peers.read_tuned_settings("mllib-explicit", dataset) | {"iterations": 1}
    _, model = mllib.fit_model(_start_spark(spark_defaults=spark_defaults), _get_train_path(dataset), **settings)
    with tempfile.TemporaryDirectory() as directory:
        return {"seconds": mllib.time_recommendations(model, Path(directory) / "lists")}


def time_api_fit(dataset: str, explicit: bool, engine: str = "spark", cluster: bool = False, **keywords: Any) -> Result:
    """Time `LFM.fit` from Parquet to a model."""
    from lfm_spark import LFM

    memory = start_memory_monitor()
    train_path = str(_get_train_path(dataset))
    read_parquet = _start_spark(cluster).read.parquet if engine == "spark" else pq.read_table
    feedback_keywords = {"feedback": "explicit"} if explicit else {"rating_col": "", "blend_split": "none"}
    estimator = LFM(**feedback_keywords, **keywords)
    start_time = time.perf_counter()
    model = estimator.fit(read_parquet(train_path))
    result = _get_resource_usage(memory) | {"seconds": time.perf_counter() - start_time}
    data = _load_indexed_split(dataset)
    return result | {"quality": _compute_quality(data, dataset, explicit, _collect_factors(model, data))}


def time_api_recommend(dataset: str, spark_defaults: bool = False) -> Result:
    """Time every user's top-10 without seen items, from a fitted model to Parquet through Spark's writer."""
    from lfm_spark import LFM

    rows = _start_spark(spark_defaults=spark_defaults).read.parquet(str(_get_train_path(dataset)))
    model = LFM(feedback="explicit", epochs=2).fit(rows)
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        model.recommend().write.parquet(f"{directory}/lists")
        return {"seconds": time.perf_counter() - start_time}


def time_job_fit(dataset: str, cluster: bool = False, **keywords: Any) -> Result:
    """Time the `load` and `train` stages of `lfm train` on Spark: from Parquet ratings to a model in memory."""
    memory = start_memory_monitor()
    _start_spark(cluster)
    from lfm_spark import LFMModel
    from lfm_spark.config.loading import KEYS_BY_KEYWORD

    settings = [f"{KEYS_BY_KEYWORD[keyword]}={value}" for keyword, value in keywords.items()]
    settings += ["feedback=explicit", "engine=spark"]
    with tempfile.TemporaryDirectory() as directory:
        output = run_lfm("train", "--input", _get_train_path(dataset), "--output", directory, settings=settings)
        result = _get_resource_usage(memory)
        data = _load_indexed_split(dataset)
        factors = _collect_factors(LFMModel.load(f"{directory}/model"), data)
    stage_seconds = parse_stage_seconds(output)
    return result | {
        "seconds": stage_seconds["load"] + stage_seconds["train"],
        "quality": factor_metrics.compute_rmse(data, factors),
    }


def time_job_recommend(dataset: str) -> Result:
    """Time the stages of `lfm run` on Spark that rank, check and write the lists."""
    _start_spark()
    settings = ["engine=spark", "feedback=explicit", "train.epochs=2"]
    with tempfile.TemporaryDirectory() as directory:
        output = run_lfm("run", "--input", _get_train_path(dataset), "--output", directory, settings=settings)
    stage_seconds = parse_stage_seconds(output)
    return {"seconds": stage_seconds["top-N"] + stage_seconds["write lists"]}


def _time_list_process(argv: Sequence[object], dataset: str, lists_path: Path, warm_cache: bool = True) -> Result:
    """Time a process that writes top-10 lists to `lists_path`, and compute their NDCG@10."""
    result = run_process(argv, warm_cache)
    del result["output"]
    relevant = list_metrics.group_item_sets(pq.read_table(generate.ensure_dataset(dataset) / "test"))
    ndcg = list_metrics.compute_ndcg(list_metrics.read_recommendations(lists_path), relevant)
    return result | {"seconds": result["process_seconds"], "quality": float(ndcg.mean())}


def time_lfm_run(dataset: str, warm_cache: bool = True, settings: Sequence[str] = ()) -> Result:
    """Time the whole process of `lfm run`, from Parquet to top-10 Parquet."""
    with tempfile.TemporaryDirectory() as directory:
        argv = [BIN_DIRECTORY / "lfm", "run", "--input", _get_train_path(dataset), "--output", directory]
        argv += build_set_options(settings)
        return _time_list_process(argv, dataset, Path(directory) / "recommendations", warm_cache)


def time_implicit_script(dataset: str) -> Result:
    """Time the whole process of the `implicit` script, from Parquet to top-10 Parquet."""
    from benchmarks.peers import implicit_als

    implicit_als.require_avx()
    settings = peers.read_tuned_settings("implicit", dataset)
    with tempfile.TemporaryDirectory() as directory:
        lists_path = Path(directory) / "recommendations"
        argv = [sys.executable, "-m", "benchmarks.peers.implicit_script", _get_train_path(dataset), lists_path]
        argv += [settings["regularization"], settings["alpha"]]
        return _time_list_process(argv, dataset, lists_path)


def time_native_training(dataset: str, explicit: bool) -> Result:
    """Time only the training of LIBMF if `explicit`, and otherwise of `implicit`."""
    data = _load_indexed_split(dataset)
    memory = start_memory_monitor()
    if explicit:
        from benchmarks.peers import libmf

        seconds, factors = libmf.fit_model(data.train, **peers.read_tuned_settings("libmf", dataset))
    else:
        from benchmarks.peers import implicit_als

        implicit_als.require_avx()
        seconds, factors = implicit_als.fit_model(data.train, **peers.read_tuned_settings("implicit", dataset))
    result = _get_resource_usage(memory) | {"seconds": seconds}
    return result | {"quality": _compute_quality(data, dataset, explicit, factors)}


def time_lfm_training(dataset: str, explicit: bool, **keywords: Any) -> Result:
    """Time only the training of lfm-spark, on the embedded engine."""
    from benchmarks.training import time_training

    data = _load_indexed_split(dataset)
    memory = start_memory_monitor()
    seconds, factors = time_training(data, feedback="explicit" if explicit else "implicit", **keywords)
    result = _get_resource_usage(memory) | {"seconds": seconds}
    return result | {"quality": _compute_quality(data, dataset, explicit, factors)}


def time_negative_sampling(plain_sql: bool) -> Result:
    """Time one draw at ratio 1, from Parquet to a written samples table. `quality` is negatives per positive."""
    from benchmarks.peers import plain_join

    memory = start_memory_monitor()
    spark = _start_spark()
    train_path = str(_get_train_path("10m"))
    with tempfile.TemporaryDirectory() as directory:
        samples_path = f"{directory}/samples"
        start_time = time.perf_counter()
        if plain_sql:
            positives = spark.read.parquet(train_path).select("user_id", "item_id")
            plain_join.draw_samples(positives).write.parquet(samples_path)
        else:
            run_lfm("negatives", "--input", train_path, "--output", directory, settings=["columns.rating="])
        result = _get_resource_usage(memory) | {"seconds": time.perf_counter() - start_time}
        ratio = spark.read.parquet(samples_path).count() / spark.read.parquet(train_path).count() - 1
        return result | {"quality": ratio}


def run_python_pipeline(dataset: str, output_directory: str) -> Result:
    """Run the steps of `lfm run` through the Python API, on a pandas table. The caller times the process."""
    import pandas

    from lfm_spark import LFM

    model = LFM().fit(pandas.read_parquet(_get_train_path(dataset)))
    model.write().overwrite().save(f"{output_directory}/model")
    model.recommend().to_parquet(f"{output_directory}/recommendations.parquet")
    return {"done": True}


def measure_shuffle(train_path: str, executor_count: int, executor_cores: int) -> Result:
    from benchmarks import shuffle

    return shuffle.measure_epoch(train_path, executor_count, executor_cores)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))

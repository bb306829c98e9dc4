"""The planner's memory for a task is the limit that Spark gives its Python worker."""

import json
import subprocess
import sys

import pytest

from lfm_spark.engines.spark.cluster import compute_resources

MIB = 1 << 20
IMPORT_MIB = 600

MEASURE_LIMITS_SCRIPT = """
import json, resource
from pyspark.sql import SparkSession
from lfm_spark.engines.spark import cluster

spark = (
    SparkSession.builder.master("local-cluster[1,4,1024]")
    .config(map={"spark.executor.cores": 4, "spark.task.cpus": 2, "spark.executor.pyspark.memory": "8g"})
    .getOrCreate()
)
[limit] = spark.sparkContext.parallelize([0], 1).map(lambda _: resource.getrlimit(resource.RLIMIT_AS)[0]).collect()
resources = cluster.get_resources(spark)
print(json.dumps([limit, resources.executor_memory // (resources.executor_cores // resources.task_cores)]))
spark.stop()
"""


@pytest.mark.parametrize(
    ("spark_version", "executor_cores", "task_cpus", "expected_limit_mib"),
    [
        ("3.5.2", 4, "2", 3072),
        ("4.1.0-amzn-0", 4, "4", 3072),
        ("4.3.0", 4, "1", 3072),
        ("4.3.0", 4, "2", 6144),
        ("4.3.0", 4, "3", 12288),
        ("4.3.0", 4, "0.5", 1536),
        ("4.3.0", 1, "0.1", 1228),
        ("4.3.0", 6, "1.5", 3072),
        ("4.10.0", 4, "4", 12288),
    ],
)
def test_pyspark_memory_is_divided_as_spark_divides_it(spark_version, executor_cores, task_cpus, expected_limit_mib):
    conf = {
        "spark.master": "yarn",
        "spark.executor.cores": str(executor_cores),
        "spark.task.cpus": task_cpus,
        "spark.executor.pyspark.memory": "12g",
    }
    resources = compute_resources(conf, spark_version, [])
    task_memory = resources.executor_memory // (resources.executor_cores // resources.task_cores)
    assert task_memory == (expected_limit_mib - IMPORT_MIB) * MIB


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_task_memory_matches_the_limit_of_a_real_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.delenv("PYSPARK_SUBMIT_ARGS", raising=False)
    result = subprocess.run([sys.executable, "-c", MEASURE_LIMITS_SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    worker_limit, task_memory = json.loads(result.stdout.splitlines()[-1])
    assert task_memory == worker_limit - IMPORT_MIB * MIB

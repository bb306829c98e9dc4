"""The resources that a cluster's configuration implies, and the diagnosis of its memory errors."""

import pytest

from lfm_spark.engines.spark.cluster import compute_resources, diagnose_memory_error

MIB = 1 << 20


def parse_resources(master, version="4.0.1", live_cores=(), **settings):
    config = {"spark." + key.replace("_", "."): str(value) for key, value in settings.items()}
    return compute_resources(config | {"spark.master": master}, version, live_cores)


@pytest.mark.parametrize(
    ("master", "settings", "expected_mib"),
    [
        ("yarn", {}, 384),
        ("yarn", {"executor_memory": "20g"}, 2048),
        ("yarn", {"executor_memory": "16G", "executor_memoryOverheadFactor": 0.1875}, 3072),
        ("yarn", {"executor_memory": "2g", "executor_minMemoryOverhead": "1gb"}, 1024),
        ("yarn", {"executor_memory": "20g", "executor_memoryOverhead": 900}, 900),
        ("k8s://host", {"executor_memory": "10g", "kubernetes_memoryOverheadFactor": 0.4}, 4096),
        ("k8s://host", {"executor_memory": "10g"}, 1024),
        ("spark://host", {"executor_memory": "10g"}, None),
        ("yarn", {"executor_pyspark_memory": "8g", "executor_cores": 4}, 4 * (2048 - 600)),
    ],
)
def test_python_memory_follows_overhead_settings(master, settings, expected_mib):
    assert parse_resources(master, **settings).executor_memory == (expected_mib and expected_mib * MIB)


@pytest.mark.parametrize(
    ("master", "settings", "expected"),
    [
        ("spark://host", {"live_cores": [8, 6, 8], "default_parallelism": 2000}, (3, 6, 6)),
        ("yarn", {"executor_instances": 5, "executor_cores": 4}, (5, 4, 4)),
        ("yarn", {"executor_instances": 5, "executor_cores": 4, "version": "3.5.0"}, (5, 4, 1)),
        ("yarn", {"live_cores": [4, 4], "dynamicAllocation_enabled": "true", "task_cpus": 2}, (2, 4, 2)),
        (
            "yarn",
            {"live_cores": [4], "dynamicAllocation_enabled": "true", "dynamicAllocation_maxExecutors": 64},
            (64, 4, 1),
        ),
        (
            "yarn",
            {"live_cores": [4], "dynamicAllocation_enabled": "true", "dynamicAllocation_maxExecutors": 9999},
            (1, 4, 1),
        ),
        ("vendor:cluster", {"live_cores": [4, 4], "task_cpus": 0.5}, (2, 4, 1)),
        ("local-cluster[2,4,1024]", {"executor_cores": 2}, (4, 2, 2)),
        ("local[3,2]", {"task_cpus": 0.5}, (1, 3, 3)),
    ],
)
def test_cores_follow_executors_and_task_cores_are_schedulable(master, settings, expected):
    resources = parse_resources(master, **settings)
    assert (resources.executor_count, resources.executor_cores, resources.task_cores) == expected


@pytest.mark.parametrize(
    ("message", "setting"),
    [
        ("Container killed by YARN for exceeding physical memory limits. 5.5 GB of 5.5 GB", "executor.memoryOverhead"),
        ("Container from a bad node. Exit status: 137. Diagnostics: Killed by external", "executor.memoryOverhead"),
        ("The executor with id 3 exited with exit code 137(SIGKILL, possible container OOM)", "memoryOverhead"),
        ("java.lang.OutOfMemoryError: Java heap space", "spark.executor.memory,"),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 1.2 GiB", "pyspark.memory"),
        ("org.apache.spark.SparkException: Python worker exited unexpectedly (crashed)", "executor.memoryOverhead"),
    ],
)
def test_memory_error_names_setting_to_raise(message, setting):
    assert setting in str(diagnose_memory_error(message))


def test_other_errors_are_not_diagnosed_as_memory_errors():
    message = "Lost task 137.0 in stage 52.0: exit code 1. ValueError at MemoryStore.scala:137"
    assert diagnose_memory_error(message) is None

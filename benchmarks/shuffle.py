"""Count the tasks and shuffle bytes of one epoch on a cluster's default grid, from a local Spark's event log."""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.processes import Result
from benchmarks.training import create_cluster_resources
from lfm_spark.config.loading import build_settings_from_keywords
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.resources import Resources
from lfm_spark.engines.selection import start_spark
from lfm_spark.models.grid import Grid
from lfm_spark.training.trainer import Trainer

_JOB_GROUP = "measured"
_SPARK_OPTIONS = {
    "spark.eventLog.enabled": "true",
    "spark.eventLog.compress": "false",
    "spark.eventLog.rolling.enabled": "false",
    "spark.shuffle.compress": "false",
    "spark.driver.memory": "4g",
}


def _train_two_epochs(train_path: str, resources: Resources) -> Grid:
    """Train on the default grid for `resources`, with the second epoch in `_JOB_GROUP`, and stop Spark."""
    settings = build_settings_from_keywords({})
    engine = start_spark("scaling")
    with mock.patch.object(engine, "get_resources", return_value=resources):
        history = load_history(engine, engine.read_table([train_path]), settings)
        run = Trainer(history.training_data).start_run(settings)
        run.advance(1)
        engine.spark.sparkContext.setJobGroup(_JOB_GROUP, "")
        run.advance(2)
    engine.spark.stop()
    return run.grid


def _summarize_events(events: list[dict[str, Any]]) -> Result:
    """Count the tasks of `_JOB_GROUP`, and the shuffle bytes of the busiest partition, which represents an executor."""
    stage_ids = {
        event["Stage Info"]["Stage ID"]
        for event in events
        if event["Event"] == "SparkListenerStageSubmitted"
        and event["Properties"].get("spark.jobGroup.id") == _JOB_GROUP
    }
    tasks = [event for event in events if event["Event"] == "SparkListenerTaskEnd" and event["Stage ID"] in stage_ids]
    bytes_read: Counter[int] = Counter()
    bytes_written: Counter[int] = Counter()
    for task in tasks:
        partition = task["Task Info"]["Index"]
        read_metrics = task["Task Metrics"]["Shuffle Read Metrics"]
        bytes_read[partition] += read_metrics["Local Bytes Read"] + read_metrics["Remote Bytes Read"]
        bytes_written[partition] += task["Task Metrics"]["Shuffle Write Metrics"]["Shuffle Bytes Written"]
    return {
        "task_count": len(tasks),
        "bytes_written": max(bytes_written.values()),
        "bytes_written_and_read": max((bytes_read + bytes_written).values()),
    }


def measure_epoch(train_path: str, executor_count: int, executor_cores: int) -> Result:
    """Return the grid, the task count and the shuffle bytes. The process must not have started Spark yet."""
    with tempfile.TemporaryDirectory() as directory:
        options = _SPARK_OPTIONS | {"spark.eventLog.dir": directory}
        Path(directory, "spark-defaults.conf").write_text("".join(f"{key} {value}\n" for key, value in options.items()))
        os.environ["SPARK_CONF_DIR"] = directory
        grid = _train_two_epochs(train_path, create_cluster_resources(executor_count, executor_cores))
        event_log = next(Path(directory).glob("local-*")).read_text()
    return {"grid": grid} | _summarize_events([json.loads(line) for line in event_log.splitlines()])

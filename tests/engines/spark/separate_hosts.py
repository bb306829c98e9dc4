"""The jobs on hosts that share no disk. `scripts/check-hosts` creates the hosts, and runs this file on `head`.

The tests run in order on one output directory. The file's name keeps it out of pytest's default collection.
"""

import itertools
import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from benchmarks.commands import build_set_options
from lfm_spark.features.reranker import RERANKER
from tests.support import data
from tests.support.news import generate_news
from tests.support.paths import REPOSITORY_ROOT
from tests.support.s3 import connect_to_minio

WORKERS = {"worker1", "worker2"}
LOG = generate_news(21)
IS_FIRST_NIGHT = pc.field("timestamp") < data.START_TIMESTAMP + 20 * data.SECONDS_PER_DAY
FIRST_DATE = "2024-01-20"
SECOND_DATE = "2024-01-21"
ERASED_USERS = [3, 4]
GRID = ("train.replicas=1", "train.blocks=2", "train.tiles=1")
TRAINING = (*GRID, "model.factors=8", "train.epochs=4", "train.warm_start=true")
TIMEOUT_SECONDS = 900

# These replace or add to conf/cluster.conf.
SPARK_SETTINGS = {
    "spark.master": "spark://head:7077",
    "spark.submit.deployMode": "client",
    "spark.pyspark.driver.python": "unpacked/bin/python",
    "spark.driver.host": "head",
    "spark.driver.memory": "1g",
    "spark.executor.instances": 2,
    "spark.executor.cores": 1,
    "spark.executor.memory": "1g",
    "spark.executorEnv.NUMBA_CACHE_DIR": "/var/tmp/kernels",
    "spark.cores.max": 2,
    "spark.scheduler.minRegisteredResourcesRatio": 1,
    "spark.scheduler.maxRegisteredResourcesWaitingTime": f"{TIMEOUT_SECONDS}s",
    "spark.ui.enabled": "false",
    "spark.eventLog.enabled": "true",
}
# Unpacking the archive on three hosts takes longer than a small job, so only the first job ships it.
INSTALLED_ENVIRONMENT = {"spark.archives": "", "spark.pyspark.python": "/opt/environment/bin/python"}
# Spark's defaults take minutes to give up on a host that sends nothing.
SHORT_TIMEOUTS = {
    "spark.network.timeout": "30s",
    "spark.network.timeoutInterval": "2s",
    "spark.executor.heartbeatInterval": "2s",
    "spark.shuffle.io.maxRetries": 0,
}


@dataclass(frozen=True)
class Deployment:
    """The cluster with its bucket `lake`, and one machine with a directory `lake`. Both get the same commands."""

    directory: Path
    s3: pyarrow.fs.S3FileSystem

    def add_events(self, name, table):
        data.write_parquet(self.directory / "lake" / "events" / name, table)
        pq.write_table(table, f"lake/events/{name}", filesystem=self.s3)

    def run_embedded(self, command, arguments):
        argv = ["unpacked/bin/lfm", command, *(argument.replace("s3a://", "") for argument in arguments)]
        subprocess.run([*argv, "--set", "engine=embedded"], cwd=self.directory, check=True)

    def submit_job(self, command, arguments, settings=INSTALLED_ENVIRONMENT, on_line=lambda line: None):
        """Submit a job as docs/deployment.md says, and return Spark's events. `on_line` gets each line of its log."""
        event_directory = self.directory / f"events-{time.monotonic_ns()}"
        event_directory.mkdir()
        lines = (REPOSITORY_ROOT / "conf" / "cluster.conf").read_text().splitlines()
        conf = dict(line.split() for line in lines if line.startswith("spark"))
        conf |= SPARK_SETTINGS | {"spark.eventLog.dir": event_directory} | settings
        options = [part for key, value in conf.items() for part in ("--conf", f"{key}={value}")]
        script = REPOSITORY_ROOT / "jobs" / f"{command}.py"
        argv = ["timeout", str(TIMEOUT_SECONDS), "spark-submit", *options, script, *arguments]
        with subprocess.Popen(
            argv, cwd=self.directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout:
                print(line, end="")
                on_line(line)
        assert process.returncode == 0
        (event_log,) = event_directory.glob("app-*")
        return [json.loads(line) for line in event_log.read_text().splitlines()]

    def run_on_both(self, command, *arguments, **options):
        """Run a command on one machine and on the cluster, check that the tables are equal, and return the events."""
        arguments = [*arguments, "--output", "s3a://lake/lfm"]
        self.run_embedded(command, arguments)
        events = self.submit_job(command, arguments, **options)
        assert {task["Task Info"]["Host"] for task in select_events(events, "TaskEnd")} == WORKERS
        expected = read_tables(self.directory / "lake/lfm", pyarrow.fs.LocalFileSystem())
        assert read_tables("lake/lfm", self.s3) == expected
        return events

    def read_lists(self, date):
        table = pq.read_table(f"lake/lfm/recommendations/run_date={date}", filesystem=self.s3)
        return data.group_items_by_user(table)

    def read_metadata(self, date):
        with self.s3.open_input_stream(f"lake/lfm/model/run_date={date}/model.json") as stream:
            return json.loads(stream.read())


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("driver")
    (directory / "dist").symlink_to(os.environ["LFM_DIST_DIRECTORY"])
    (directory / "unpacked").mkdir()
    subprocess.run(["tar", "-C", "unpacked", "-xzf", "dist/lfm-env.tar.gz"], cwd=directory, check=True)
    return Deployment(directory, connect_to_minio())


def read_tables(output, filesystem):
    """Return the rows of the lists and of every date's factors, in a canonical order."""
    models = filesystem.get_file_info(pyarrow.fs.FileSelector(f"{output}/model"))
    dates = [model.base_name for model in models if model.base_name.startswith("run_date=")]
    names = ["recommendations", *(f"model/{date}/{side}" for date in dates for side in ("users", "items"))]
    return {
        name: sorted(pq.read_table(f"{output}/{name}", filesystem=filesystem).to_pylist(), key=str) for name in names
    }


def select_events(events, name):
    return [event for event in events if event["Event"] == f"SparkListener{name}"]


def wait_for_worker_processes():
    """Return the /proc directory of each worker's JVM. Only the cluster's processes are in this PID namespace."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        processes = [
            Path(f"/proc/{process.pid}")
            for process in psutil.process_iter(["name", "cmdline"])
            if process.info["name"] == "java"
            and "org.apache.spark.deploy.worker.Worker" in (arguments := process.info["cmdline"] or ())
            and "org.apache.spark.launcher.Main" not in arguments
        ]
        if len(processes) == len(WORKERS):
            return processes
        time.sleep(0.2)
    raise TimeoutError(f"The workers did not start in {TIMEOUT_SECONDS} seconds.")


def build_night_arguments(date, *settings):
    return "--input", "s3a://lake/events", "--run-date", date, *build_set_options([*TRAINING, *settings])


def test_hosts_share_no_files_and_have_no_outside_route(deployment):
    workers = wait_for_worker_processes()
    hosts = [Path("/proc/self"), *workers]
    for worker in workers:
        assert (worker / "root/opt/spark/jars").is_dir()
        for path in (REPOSITORY_ROOT, deployment.directory, Path(os.environ["LFM_DIST_DIRECTORY"]), Path.home()):
            assert not (worker / "root" / path.relative_to("/")).exists()
    for path in ("ns/net", "root/tmp", "root/var/tmp", "root/root"):
        assert not any((left / path).samefile(right / path) for left, right in itertools.combinations(hosts, 2)), path
    for host in hosts:
        routes = [line.split()[:3] for line in (host / "net/route").read_text().splitlines()[1:]]
        assert routes == [["eth0", "0000000A", "00000000"]]  # 10.0.0.0, with no gateway


def test_first_night_equals_one_machine(deployment):
    deployment.add_events("first.parquet", LOG.filter(IS_FIRST_NIGHT))
    deployment.run_on_both("run", *build_night_arguments(FIRST_DATE), settings={})
    for worker in wait_for_worker_processes():
        (environment,) = (worker / "root/var/tmp/spark").glob("app-*/*/environment")
        environment.rename(worker / "root/opt/environment")
    metadata = deployment.read_metadata(FIRST_DATE)
    assert metadata["grid"]["blocks"] == 2
    assert metadata["blend"]["second_stage"]["method"] == RERANKER
    assert deployment.read_lists(FIRST_DATE).keys() == set(LOG["user_id"].to_pylist())


def test_refresh_equals_one_machine(deployment):
    night_lists = deployment.read_lists(FIRST_DATE)
    deployment.add_events("second.parquet", LOG.filter(~IS_FIRST_NIGHT))
    deployment.run_on_both("recommend", "--model", "s3a://lake/lfm/model", "--input", "s3a://lake/events")
    assert deployment.read_lists(FIRST_DATE) != night_lists


def test_erasure_from_a_file_on_the_driver_equals_one_machine(deployment):
    lists = deployment.read_lists(FIRST_DATE)
    pyarrow.csv.write_csv(pa.table({"user_id": ERASED_USERS}), deployment.directory / "requests.csv")
    deployment.run_on_both("erase", "--users", "requests.csv")
    assert deployment.read_lists(FIRST_DATE) == {user: lists[user] for user in lists.keys() - ERASED_USERS}


def test_second_night_with_a_lost_worker_equals_one_machine(deployment):
    def disconnect_worker(line):
        if "epoch 3/" in line:  # the first epoch on all rows, which follows the trial's two
            subprocess.run(["ip", "link", "set", "worker2", "down"], check=True)

    arguments = build_night_arguments(SECOND_DATE, "train.checkpoint_seconds=0.001")
    settings = INSTALLED_ENVIRONMENT | SHORT_TIMEOUTS
    events = deployment.run_on_both("run", *arguments, settings=settings, on_line=disconnect_worker)
    hosts = {event["Executor ID"]: event["Executor Info"]["Host"] for event in select_events(events, "ExecutorAdded")}
    assert "worker2" in {hosts.get(event["Executor ID"]) for event in select_events(events, "ExecutorRemoved")}
    assert any(task["Task Info"]["Failed"] for task in select_events(events, "TaskEnd"))
    assert deployment.read_metadata(SECOND_DATE)["warm_start_from"] == deployment.read_metadata(FIRST_DATE)["run_id"]
    assert deployment.read_lists(SECOND_DATE).keys() == set(LOG["user_id"].to_pylist()) - set(ERASED_USERS)

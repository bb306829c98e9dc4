"""Kill real processes during a run, and check the output: `python -m benchmarks.failures [SCENARIO ...]`.

The scenarios are `executor`, `driver` (on the embedded engine) and `spark-driver`. The last two also kill `lfm erase`.
"""

import itertools
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import generate
from benchmarks.commands import build_set_options, run_lfm, select_sections
from benchmarks.processes import BIN_DIRECTORY, REPOSITORY_ROOT, build_environment

KillPoint = tuple[str, int]  # the `pattern` and `skip_count` of `run_with_kill_point`

TABLE_NAMES = ("recommendations", "model")
KILL_POINTS_BEFORE_PUBLISHING: list[KillPoint] = [
    ("^write .*/leases/", 0),
    ("^log .*rows read", 0),
    ("^log training", 0),
    ("^log epoch 1/", 0),
    ("^write .*/checkpoints/.*_SUCCESS", 1),
    ("^log checkpoint", 0),
    ("^log epoch 2/", 0),
    ("^delete .*/new/model/.*_temporary", 0),
    ("^write .*/new/model/_SUCCESS", 0),
    ("^write .*/new/recommendations/_SUCCESS", 0),
]
PUBLISHING_PATTERN = "^publishing: (rename|delete)"
KILL_POINTS_BEFORE_ERASING: list[KillPoint] = [("^rename .*/part-", 1), ("^write .*/new/_erasures/_SUCCESS", 0)]
ERASING_PATTERN = "^erasing: (rename|delete)"
PATH_METHODS_BY_OPERATION = {"write": "write_text", "rename": "rename", "delete": "delete"}


def read_output_tables(directory: Path) -> list[pa.Table]:
    """Read the user factors, item factors and recommendations, each in a canonical order."""
    factors = [pq.read_table(directory / "model" / side).sort_by("id") for side in ("users", "items")]
    lists = pq.read_table(directory / "recommendations").sort_by([("user_id", "ascending"), ("rank", "ascending")])
    return [*factors, lists]


def start_process(*argv: object) -> subprocess.Popen[str]:
    """Start a command in its own process group, with stdout and stderr on one pipe."""
    return subprocess.Popen(
        list(map(str, argv)),
        cwd=REPOSITORY_ROOT,
        env=build_environment(),
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process: subprocess.Popen[str], text: str) -> None:
    assert process.stdout
    assert any(text in line for line in process.stdout), f"the process exited before it printed {text!r}"


def check_executor_failure(directory: Path) -> None:
    """Kill one of two executors, first with one block on each and then with one replica on each."""
    train_path = generate.ensure_dataset("100k") / "train"
    spark_submit = (BIN_DIRECTORY / "spark-submit", "--master", "local-cluster[2,1,1024]", "jobs/run.py")
    for blocks, replicas in ((2, 1), (1, 2)):
        settings = [f"train.blocks={blocks}", f"train.replicas={replicas}", "train.tiles=1", "train.epochs=10"]
        expected_directory = directory / f"expected-{replicas}"
        actual_directory = directory / f"actual-{replicas}"
        run_lfm("run", "--input", train_path, "--output", expected_directory, settings=[*settings, "engine=embedded"])
        paths = ("--input", train_path, "--output", actual_directory)
        process = start_process(*spark_submit, *paths, *build_set_options(settings))
        wait_for_output(process, "epoch 3/")
        descendants = psutil.Process(process.pid).children(recursive=True)
        next(child for child in descendants if "ExecutorBackend" in str(child.as_dict(["cmdline"]))).kill()
        assert not list(actual_directory.glob("_work/*/new")), "the executor was killed after training had finished"
        output = process.communicate()[0]
        assert process.returncode == 0, output
        assert read_output_tables(actual_directory) == read_output_tables(expected_directory)
        print(f"executor killed after epoch 3, with {blocks=} and {replicas=}: identical tables", flush=True)


def run_with_kill_point(pattern: str, skip_count: int, *arguments: str) -> None:
    """Run an `lfm` command in this process, and kill the process group, JVM included, before a given step.

    That step is the first one that matches `pattern` after `skip_count` matches. A step is `log <message>`, or
    `write`, `rename` or `delete` and a path. Once publishing has started, it has the prefix `publishing: `, and once
    an erasure has started to commit, `erasing: `.
    """
    from lfm_spark.storage.file_changes import FileChanges
    from lfm_spark.storage.output import OutputTransaction
    from lfm_spark.storage.paths import LocalPath, StoragePath

    match_counter = itertools.count()
    step_prefix = ""

    def check_step(step: str) -> None:
        if re.search(pattern, step_prefix + step) and next(match_counter) == skip_count:
            os.killpg(0, signal.SIGKILL)

    def check_log_record(record: logging.LogRecord) -> bool:
        check_step(f"log {record.getMessage()}")
        return True

    def wrap_path_method(operation: str, method: Callable[..., None]) -> Callable[..., None]:
        def call_method(path: StoragePath, *args: Any, **kwargs: Any) -> None:
            check_step(f"{operation} {path}")
            method(path, *args, **kwargs)

        return call_method

    def wrap_commit_method(prefix: str, method: Callable[..., None]) -> Callable[..., None]:
        def call_method(*args: Any, **kwargs: Any) -> None:
            nonlocal step_prefix
            step_prefix = prefix
            method(*args, **kwargs)

        return call_method

    path_classes: list[type[StoragePath]] = [LocalPath]
    if any("://" in argument for argument in arguments):
        from lfm_spark.engines.spark.hadoop import HadoopPath

        path_classes.append(HadoopPath)
    for path_class in path_classes:
        for operation, method_name in PATH_METHODS_BY_OPERATION.items():
            setattr(path_class, method_name, wrap_path_method(operation, getattr(path_class, method_name)))
    logging.getLogger("lfm").addFilter(check_log_record)
    OutputTransaction.publish = wrap_commit_method("publishing: ", OutputTransaction.publish)
    FileChanges.commit_changes = wrap_commit_method("erasing: ", FileChanges.commit_changes)
    run_lfm(*arguments)


def run_until_killed(kill_point: KillPoint, *arguments: object) -> bool:
    """Run an `lfm` command in a subprocess. Return true if it was killed at `kill_point`, and false if it finished."""
    process = start_process(sys.executable, "-m", "benchmarks.failures", "--kill-at", *kill_point, *arguments)
    output = process.communicate()[0]
    assert process.returncode in (0, -signal.SIGKILL), output
    return process.returncode != 0


def check_driver_failure(directory: Path, engine: str = "embedded") -> None:
    """Kill the driver at each kill point. Check that the tables are consistent, and that the next run succeeds."""
    engine_setting = f"engine={engine}"
    settings = [engine_setting, "train.epochs=2", "train.blocks=2", "train.checkpoint_seconds=0", "output.report=false"]
    command = ("run", "--input", generate.ensure_dataset("100k") / "train", "--output")
    run_lfm(*command, directory / "old", settings=[*settings, "seed=1"])
    run_lfm(*command, directory / "new", settings=settings)
    old_tables = read_output_tables(directory / "old")
    new_tables = read_output_tables(directory / "new")
    assert old_tables != new_tables
    output_directory = directory / "out"
    publishing_kill_points = ((PUBLISHING_PATTERN, skip_count) for skip_count in itertools.count())
    for kill_point in itertools.chain(KILL_POINTS_BEFORE_PUBLISHING, publishing_kill_points):
        shutil.rmtree(output_directory, ignore_errors=True)
        shutil.copytree(directory / "old", output_directory)
        if not run_until_killed(kill_point, *command, output_directory, *build_set_options(settings)):
            assert kill_point not in KILL_POINTS_BEFORE_PUBLISHING, f"the run never reached {kill_point}"
            assert kill_point[1] >= 10, f"publishing took {kill_point[1]} steps, but a swap needs at least 10"
            break
        run_markers = [marker.name for table in TABLE_NAMES for marker in (output_directory / table).glob("_RUN_*")]
        assert len(set(run_markers)) <= 1, f"the output has tables of different runs: {run_markers}"
        needs_recovery = len(run_markers) < len(TABLE_NAMES)
        if needs_recovery:
            model_path = output_directory / "model"
            run_lfm("similar", "--model", model_path, "--output", directory / "reader", settings=[engine_setting])
        tables = read_output_tables(output_directory)
        assert tables in (old_tables, new_tables)
        has_resumed = "resuming" in run_lfm(*command, output_directory, settings=settings)
        assert read_output_tables(output_directory) == new_tables
        assert not [path for path in (output_directory / "_work").rglob("*") if path.is_file()]
        state = "old tables" if tables == old_tables else "new tables"
        recovery = ", recovered by a reader" if needs_recovery else ""
        next_run = "resumed and produced" if has_resumed else "produced"
        print(f"killed at {kill_point}: {state}{recovery}; the next run {next_run} the same model", flush=True)
    check_erasure_failure(directory, engine_setting)


def read_user_tables(directory: Path) -> dict[str, pa.Table]:
    """Read the tables that have user ids, by the name of their user column."""
    names_by_column = {"id": "model/users", "user": "model/history", "user_id": "recommendations"}
    return {column: pq.read_table(directory / name) for column, name in names_by_column.items()}


def check_erasure_failure(directory: Path, engine_setting: str) -> None:
    """Kill `lfm erase` on a copy of the output `directory/new`. Check the other users' rows, and the next erasure."""
    old_tables = read_user_tables(directory / "new")
    user = old_tables["id"]["id"][0]
    new_tables = {column: table.filter(pc.field(column) != user) for column, table in old_tables.items()}
    pq.write_table(pa.table({"user_id": [user]}), directory / "users.parquet")
    output_directory = directory / "out"
    command = ("erase", "--users", directory / "users.parquet", "--output", output_directory)
    erasing_kill_points = ((ERASING_PATTERN, skip_count) for skip_count in itertools.count())
    for kill_point in itertools.chain(KILL_POINTS_BEFORE_ERASING, erasing_kill_points):
        shutil.rmtree(output_directory)
        shutil.copytree(directory / "new", output_directory)
        if not run_until_killed(kill_point, *command, *build_set_options([engine_setting])):
            assert kill_point not in KILL_POINTS_BEFORE_ERASING, f"the erasure never reached {kill_point}"
            assert kill_point[1] >= 10, f"the erasure took {kill_point[1]} steps, but its commit needs at least 10"
            break
        tables = read_user_tables(output_directory)
        assert all(table in (old_tables[column], new_tables[column]) for column, table in tables.items())
        run_lfm(*command, settings=[engine_setting])
        assert read_user_tables(output_directory) == new_tables
        assert not [path for path in (output_directory / "_work").rglob("*") if path.is_file()]
        state = "old tables" if tables == old_tables else "new tables" if tables == new_tables else "some new tables"
        print(f"erasure killed at {kill_point}: {state}; the next one finished it", flush=True)


SCENARIOS = {
    "executor": check_executor_failure,
    "driver": check_driver_failure,
    "spark-driver": partial(check_driver_failure, engine="spark"),
}


def main() -> None:
    if sys.argv[1:2] == ["--kill-at"]:
        pattern, skip_count, *arguments = sys.argv[2:]
        run_with_kill_point(pattern, int(skip_count), *arguments)
        return
    for run_scenario in select_sections(SCENARIOS):
        with tempfile.TemporaryDirectory() as directory:
            run_scenario(Path(directory))


if __name__ == "__main__":
    main()

"""Publishing through S3A. `scripts/check-s3` starts the server that these tests need, and runs them.

The file's name keeps it out of pytest's default collection.
"""

import itertools

import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from benchmarks import failures
from benchmarks.commands import build_set_options
from lfm_spark.storage.commit import has_pending_commit
from lfm_spark.storage.markers import read_run_id
from lfm_spark.storage.output import recover_enclosing_output
from lfm_spark.storage.run_dates import list_complete_dates
from tests.support import data
from tests.support.publishing import (
    TABLE_NAMES,
    ProcessKilled,
    check_commit_failures,
    publish_stub_tables,
    write_interrupted_commit,
)
from tests.support.s3 import connect_to_minio

SETS = ("model.factors=8", "train.epochs=2", "recommend.n=3", "columns.timestamp=")


@pytest.fixture(scope="module")
def s3():
    return connect_to_minio()


@pytest.fixture
def root(spark_engine, request):
    return spark_engine.resolve_path(f"s3a://lake/{request.node.name}")


@pytest.fixture(scope="module")
def events(spark_engine, s3):
    pq.write_table(data.generate_shop(), "lake/events/all.parquet", filesystem=s3)
    pq.write_table(data.generate_shop(user_count=40), "lake/few/all.parquet", filesystem=s3)
    return "s3a://lake/events"


def get_object_key(path):
    return path.uri.removeprefix("s3a://")


def read_lists(s3, table):
    return pq.read_table(get_object_key(table), filesystem=s3).sort_by(
        [("user_id", "ascending"), ("rank", "ascending")]
    )


def list_objects(s3, directory):
    infos = s3.get_file_info(pyarrow.fs.FileSelector(get_object_key(directory), recursive=True, allow_not_found=True))
    return {info.path: info.mtime for info in infos if info.is_file}


def test_dated_runs_are_retained_and_a_gated_run_changes_nothing(lfm, s3, events, root):
    def run_pipeline(day, source=events, status=0):
        arguments = ("--input", source, "--output", root, "--run-date", f"2024-01-0{day}")
        return lfm("run", *arguments, sets=[*SETS, "output.keep_runs=2", "train.warm_start=true"], status=status)

    for day in (1, 2, 3):
        assert ("starting warm" in run_pipeline(day)) == (day > 1)
        assert (root / "_LATEST").read_text() == f"2024-01-0{day}\n"
    for name in (*TABLE_NAMES, "reports"):
        assert (root / name).list_names() == ["run_date=2024-01-02", "run_date=2024-01-03"]
    assert len(read_lists(s3, root / "recommendations")) == 2 * 240 * 3
    before = list_objects(s3, root)
    run_pipeline(4, source="s3a://lake/few", status=3)
    assert {path: time for path, time in list_objects(s3, root).items() if "/refused/" not in path} == before
    assert not list_objects(s3, root / "_work")


def test_undated_output_survives_a_rerun_concurrent_runs_and_a_kill(lfm, s3, events, root):
    command = ("run", "--input", events, "--output", root, *build_set_options(SETS))
    lfm(*command)
    first_run_id = read_run_id(root / "model")
    expected = read_lists(s3, root / "recommendations")

    other_process = failures.start_process(failures.BIN_DIRECTORY / "lfm", *command, "--set", "seed=1")
    failures.wait_for_output(other_process, "rows read")
    assert "waiting for run" in lfm(*command)
    output = other_process.communicate()[0]
    assert other_process.returncode == 0, output
    assert read_run_id(root / "model") == read_run_id(root / "recommendations") != first_run_id
    assert read_lists(s3, root / "recommendations") == expected  # this process committed second
    assert read_run_id(root / "model") in (root / "report.html").read_text()

    # Kill the run after the new lists are moved in, while the new model is being moved in.
    assert failures.run_until_killed(("^publishing: rename .*/new/model/users/part-", 0), *command, "--set", "seed=2")
    assert has_pending_commit(root)
    assert not (root / "model" / "_SUCCESS").exists()
    assert "undid" in lfm("recommend", "--model", root / "model", "--input", events, "--output", root / "reader")
    assert read_lists(s3, root / "recommendations") == read_lists(s3, root / "reader" / "recommendations") == expected
    assert not list_objects(s3, root / "_work")


def test_kill_at_sampled_commit_steps_leaves_one_complete_run(root, monkeypatch):
    check_commit_failures(root, monkeypatch, ProcessKilled, 2, itertools.count(4, 8))


def test_interrupted_commit_of_first_release_is_completed(root):
    write_interrupted_commit(root)
    recover_enclosing_output(root / "model")
    assert not has_pending_commit(root)
    assert (root / "_LATEST").read_text() == "2024-01-02\n"
    publish_stub_tables(root, "x", 3, keep_runs=2)
    assert [day.day for day in list_complete_dates(root / "model")] == [2, 3]

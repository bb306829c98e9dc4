"""The scripts in jobs/, as managed platforms start them."""

import runpy
import subprocess
import sys

import pytest

from tests.support import data
from tests.support.commands import SPARK_SUBMIT, get_submit_environment
from tests.support.paths import REPOSITORY_ROOT

JOB = str(REPOSITORY_ROOT / "jobs" / "run.py")
# The options that Glue 5 puts around a job's own.
GLUE_OPTIONS = [
    *("--JOB_ID", "j_1", "--JOB_RUN_ID", "jr_1", "--JOB_NAME", "nightly", "--TempDir", "scratch", "--conf", "a=b"),
    *("--job-bookmark-option", "job-bookmark-disable", "--enable-metrics", "--encryption-type=sse-s3"),
    *("--enable-continuous-cloudwatch-log", "true", "--continuous-log-logGroup", "/glue/jobs"),
    *("--glue-di-packages-correlation-ids", "1,2", "--internal-lib-urls", "a.zip?b=c", "--tenant-internal", "glue"),
]


def run_job_in_process(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [JOB, *map(str, arguments)])
    runpy.run_path(JOB, run_name="__main__")


def test_job_drops_glue_options_and_returns(shop_file, tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text('engine = "embedded"\n[model]\nfactors = 8\n')
    job_options = [f"--output={tmp_path / 'out'}", "--verbose", "true", "--config", tmp_path / "job.toml"]
    run_job_in_process(
        monkeypatch, "--input", shop_file, *GLUE_OPTIONS, *job_options, *GLUE_OPTIONS, "--set", "recommend.n=3"
    )
    assert len(data.read_rows(tmp_path / "out" / "recommendations")) == 240 * 3


@pytest.mark.parametrize(
    "extra", [["--ouptut", "x"], [*GLUE_OPTIONS, "--set", "model.factors=none"]], ids=["typo", "glue"]
)
def test_job_fails_on_invalid_arguments(shop_file, tmp_path, monkeypatch, extra):
    with pytest.raises(SystemExit) as system_exit:
        run_job_in_process(monkeypatch, "--input", shop_file, "--output", tmp_path, *extra)
    assert system_exit.value.code == 2


@pytest.mark.end_to_end
@pytest.mark.parametrize("databricks", [False, True])
def test_job_uses_the_running_session_and_leaves_it_running(
    spark, shop_file, tmp_path, monkeypatch, capsys, databricks
):
    if databricks:
        monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "16.4")
    sets = [
        part for setting in (*data.SMALL_MODEL, "train.epochs=2", "blend.split=none") for part in ("--set", setting)
    ]
    run_job_in_process(monkeypatch, "--input", shop_file, "--output", tmp_path, *sets)
    assert "engine: spark" in capsys.readouterr().err
    assert spark.read.parquet(str(tmp_path / "recommendations")).count() == 2400


@pytest.mark.slow
@pytest.mark.end_to_end
def test_spark_submit_accepts_glue_options(shop_file, tmp_path):
    job_options = ["--input", shop_file, "--output", tmp_path, "--set", "model.factors=8"]
    submit = [SPARK_SUBMIT, "--master", "local[2]", JOB, *job_options, *GLUE_OPTIONS]
    process = subprocess.run(
        submit, env=get_submit_environment(), cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "engine: spark, because spark-submit" in process.stdout + process.stderr
    assert len(data.read_rows(tmp_path / "recommendations")) == 2400

"""Which engine runs a command."""

import os
import subprocess
import sys

import pytest

from lfm_spark.cli import engine_choice
from lfm_spark.engines import embedded
from lfm_spark.storage.sources import files, listing
from tests.support import data
from tests.support.commands import SPARK_SUBMIT, get_submit_environment
from tests.support.paths import REPOSITORY_ROOT
from tests.support.reading import load_training_pairs, run_training


@pytest.mark.parametrize("is_estimated", [True, False])
def test_auto_chooses_spark_before_memory_runs_out(lfm, shop_file, tmp_path, monkeypatch, is_estimated):
    if not is_estimated:
        monkeypatch.setattr(engine_choice, "estimate_embedded_bytes", lambda *_: 0)
    monkeypatch.setattr(embedded, "USABLE_MEMORY_FRACTION", 1e-6)
    sets = [*data.SMALL_MODEL, "blend.split=none", "train.epochs=1"]
    log = lfm("train", "--input", shop_file, "--output", tmp_path, sets=sets)
    assert "engine: spark" in log
    assert ("engine: embedded" in log) == (not is_estimated)


def test_embedded_engine_needs_no_spark_or_java(shop_file, tmp_path):
    code = "import sys; sys.modules['pyspark'] = None; from lfm_spark.cli import main; main('run'); print('returned')"
    glue = ["--JOB_RUN_ID", "jr_1", "--enable-metrics", "--input", shop_file, "--job-bookmark-option", "off"]
    command = [sys.executable, "-c", code, *glue, "--output", tmp_path, "--set", "model.factors=8", "--TempDir", "x"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": "", "JAVA_HOME": ""})
    assert (process.returncode, process.stdout) == (0, "returned\n"), process.stderr
    assert len(data.read_rows(tmp_path / "recommendations")) == 2400


@pytest.mark.slow
@pytest.mark.end_to_end
def test_two_executor_processes_train_the_same_model_as_the_embedded_engine(shop_file, lfm, tmp_path):
    sets = ["train.blocks=2", "train.tiles=2", "train.epochs=4", "train.replicas=2", "model.factors=8"]
    options = ["--input", shop_file, *(part for setting in sets for part in ("--set", setting)), "--output"]
    submit = [SPARK_SUBMIT, "--master", "local-cluster[2,2,1024]", REPOSITORY_ROOT / "jobs" / "run.py"]
    command = [*submit, *options, tmp_path / "cluster"]
    process = subprocess.run(command, env=get_submit_environment(), capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stdout + process.stderr
    lfm("run", *options, tmp_path / "local")
    expected_vectors = data.read_vectors(tmp_path / "local" / "model" / "items")
    assert data.read_vectors(tmp_path / "cluster" / "model" / "items") == expected_vectors


def write_partitioned_csv(directory):
    rows = data.generate_shop().to_pandas()
    rows["code"] = rows["user_id"].map("{:03}".format)
    rows["score"] = (rows["item_id"] / 10).where(rows["item_id"] % 7 > 0)
    for day in (1, 2, 3):
        (directory / f"dt=2024-01-0{day}").mkdir(parents=True)
        rows[day - 1 :: 3].to_csv(directory / f"dt=2024-01-0{day}" / "a.csv", index=False)
    return directory


@pytest.mark.end_to_end
def test_plain_condition_gives_the_rows_of_spark_on_the_embedded_engine(lfm, spark_engine, tmp_path):
    path = write_partitioned_csv(tmp_path / "in")
    where = "DT >= '2024-01-02' AND NOT (score < 0.3 OR code IN ('007', '8'))"
    pairs, row_counts = load_training_pairs(path, input__where=where)
    assert (pairs, row_counts) == load_training_pairs(path, engine=spark_engine, input__where=where)
    log = run_training(lfm, tmp_path, path, sets=[f"input.where={where}"])
    assert f"{len(pairs):,} rows read" in log
    assert "engine: spark" not in log


@pytest.mark.end_to_end
def test_column_types_of_a_condition_can_select_spark(lfm, tmp_path):
    path = write_partitioned_csv(tmp_path / "in")
    sets = ["input.where=code > 7"]
    assert "input.where needs Spark" in run_training(lfm, tmp_path, path, sets=[*sets, "engine=embedded"], status=2)
    log = run_training(lfm, tmp_path, path, sets=sets)
    assert "engine: spark, because input.where" in log
    assert "engine: embedded" not in log


def test_condition_that_keeps_no_rows_is_rejected(lfm, shop_file, tmp_path):
    assert "input.where" in run_training(lfm, tmp_path, shop_file, sets=["input.where=user_id < 0"], status=2)


def test_input_is_opened_once(lfm, shop_file, tmp_path, monkeypatch):
    listed_paths = []
    monkeypatch.setattr(files, "list_files", lambda path: listed_paths.append(path) or listing.list_files(path))
    run_training(lfm, tmp_path, shop_file)
    assert listed_paths.count(shop_file) == 1

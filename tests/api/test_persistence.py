"""Saving and loading of models and pipelines, including those of earlier releases."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyspark.ml import Pipeline, PipelineModel

from lfm_spark import LFM, InputError, LFMModel
from lfm_spark.als import ALSModel
from tests.support import data
from tests.support.paths import FIXTURE_DIRECTORY, REPOSITORY_ROOT

FORMAT_1 = FIXTURE_DIRECTORY / "format-1"
PIPELINES = FIXTURE_DIRECTORY / "pipelines-0.2"  # saved by release 0.2.0, with its `transform` results
SHOP = data.generate_shop()


@pytest.fixture(scope="module")
def model():
    return LFM(factors=8).fit(SHOP)


def test_saved_model_loads_with_equal_results(model, tmp_path):
    model.save(str(tmp_path / "m"))
    with pytest.raises(InputError, match="overwrite"):
        model.save(tmp_path / "m")
    LFMModel.load(tmp_path / "m").write().overwrite().save(str(tmp_path / "m"))
    loaded = LFMModel.load(tmp_path / "m", engine="embedded")
    assert (loaded.uid, data.read_factors(loaded)) == (model.uid, data.read_factors(model))
    assert loaded.recommend(SHOP) == model.recommend(SHOP) == model.recommend()
    assert loaded.transform(SHOP) == pickle.loads(pickle.dumps(model)).transform(SHOP) == model.transform(SHOP)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_overwrite_rejects_directory_with_unrelated_files(model, tmp_path):
    (tmp_path / "notes.txt").write_text("unrelated")
    for saved in (model, LFM()):
        with pytest.raises(InputError, match="not written by lfm-spark"):
            saved.write().overwrite().save(str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_fit_save_and_load_work_without_java(tmp_path):
    script = (
        "import sys; from lfm_spark import Recommender; assert 'pyspark' not in sys.modules\n"
        "from lfm_spark import LFM, LFMModel; from tests.support import data\n"
        "LFM(factors=8).save(sys.argv[1] + '/e')\n"
        "LFM.load(sys.argv[1] + '/e').fit(data.generate_shop()).save(sys.argv[1] + '/m')\n"
        "print(LFMModel.load(sys.argv[1] + '/m').similar(2).shape)"
    )
    without_java = os.environ | {"JAVA_HOME": str(tmp_path), "PATH": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], env=without_java, cwd=REPOSITORY_ROOT, capture_output=True
    )
    assert process.stdout.strip() == b"(160, 4)", process.stderr


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_stored_model_reproduces_its_lists(lfm, engine, tmp_path, name):
    stored = FIXTURE_DIRECTORY / name
    command = ("recommend", "--model", stored / "model", "--input", stored / "history.parquet", "--output", tmp_path)
    lfm(*command, sets=[f"engine={engine.name}"])
    expected = [pytest.approx(row, abs=1e-4) for row in data.read_rows(stored / "recommendations")]
    assert data.read_rows(tmp_path / "recommendations") == expected
    assert data.read_rows(LFMModel.load(stored / "model").recommend()) == expected  # from its own history


def test_format_1_model_reproduces_its_lists(engine):
    model = LFMModel.load(FORMAT_1 / "model")
    path = str(FORMAT_1 / "history.parquet")
    history = engine.spark.read.parquet(path) if engine.name == "spark" else pq.read_table(path)
    lists = model.recommend(history, 3)
    assert data.group_items_by_user(lists) == data.group_items_by_user(FORMAT_1 / "recommendations")
    assert {row["source"] for row in data.read_rows(lists)} == {"model"}  # the history hashes still match
    with pytest.raises(InputError, match="history"):
        model.recommend()


@pytest.mark.parametrize("corruption", ["users", "model.json", "version"])
def test_partial_or_newer_model_is_rejected(tmp_path, corruption):
    directory = Path(shutil.copytree(FORMAT_1 / "model", tmp_path / "model"))
    if corruption == "version":
        (directory / "model.json").write_text(json.dumps({"format_version": 4}))
    else:
        next((directory / "users").glob("part-*") if corruption == "users" else directory.glob(corruption)).unlink()
    with pytest.raises(InputError, match="newer format 4" if corruption == "version" else "partial"):
        LFMModel.load(str(directory))


def write_release_0_1_metadata(directory, class_name, uid, params):
    (directory / "metadata").mkdir(parents=True)
    content = {"class": class_name, "timestamp": 0, "sparkVersion": "4.0.0", "uid": uid, "paramMap": params}
    (directory / "metadata" / "part-00000-c000.txt").write_text(json.dumps(content | {"defaultParamMap": {}}) + "\n")


@pytest.mark.end_to_end
def test_pipelines_saved_by_release_0_1_load(spark, tmp_path):
    for name, class_name in (("Pipeline", "estimator.LFM"), ("PipelineModel", "model.LFMModel")):
        stages = {"stageUids": ["LFM_1"], "language": "Python"}
        stage = tmp_path / name / "stages" / "0_LFM_1"
        write_release_0_1_metadata(tmp_path / name, f"pyspark.ml.pipeline.{name}", name, stages)
        if name == "PipelineModel":
            shutil.copytree(FORMAT_1 / "model", stage)
        write_release_0_1_metadata(
            stage, f"lfm_spark.{class_name}", "LFM_1", {"factors": 8} if name == "Pipeline" else {}
        )
    [lfm] = Pipeline.load(str(tmp_path / "Pipeline")).getStages()
    assert (lfm.uid, lfm.getFactors(), lfm.getSeed()) == ("LFM_1", 8, 42)
    lfm.setEpochs(3).write().overwrite().save(str(tmp_path / "Pipeline" / "stages" / "0_LFM_1"))
    [model] = PipelineModel.load(str(tmp_path / "PipelineModel")).stages
    assert model.record.format_version == 1


@pytest.mark.end_to_end
@pytest.mark.parametrize(("name", "model_class"), [("lfm", LFMModel), ("als", ALSModel)])
def test_pipeline_model_saved_by_release_0_2_reproduces_its_predictions(spark, name, model_class):
    pipeline_model = PipelineModel.load(str(PIPELINES / name))
    assert [type(stage) for stage in pipeline_model.stages] == [model_class]
    df = spark.read.parquet(str(PIPELINES / "history.parquet"))
    actual = data.read_rows(pipeline_model.transform(df).orderBy("user_id", "item_id"))
    assert actual == [pytest.approx(row, abs=1e-5) for row in data.read_rows(PIPELINES / f"{name}_predictions.parquet")]


@pytest.mark.end_to_end
@pytest.mark.usefixtures("spark")
def test_unfitted_pipeline_saved_by_release_0_2_loads_and_fits():
    lfm, als = Pipeline.load(str(PIPELINES / "unfitted")).getStages()
    assert (lfm.getFactors(), lfm.getEpochs()) == (4, 5)
    assert (als.getRank(), als.getMaxIter(), als.getColdStartStrategy()) == (4, 2, "drop")
    history = pq.read_table(PIPELINES / "history.parquet")
    scored = Pipeline(stages=[lfm, als]).fit(history).transform(history)
    assert scored.column_names == ["user_id", "item_id", "prediction", "als_prediction"]
    assert len(scored) == len(history)

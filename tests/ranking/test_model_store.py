"""A stored model gives the same lists whatever the order of its tables' rows and files."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from lfm_spark.models import factors
from tests.support import data
from tests.support.paths import FIXTURE_DIRECTORY

FORMAT_2 = FIXTURE_DIRECTORY / "format-2"
WARNING = "rebuilt the model's blend"


def shuffle_table(model, name):
    """Rewrite one table of a model as three files, with its rows in random order."""
    metadata = json.loads((model / "model.json").read_text())
    table = pq.read_table(model / name)
    for file in metadata["files"][name]:
        (model / name / file).unlink()
    metadata["files"][name] = [f"part-{index}.parquet" for index in range(3)]
    order = np.random.default_rng(0).permutation(len(table))
    for file, rows in zip(metadata["files"][name], np.array_split(order, 3), strict=True):
        pq.write_table(table.take(rows), model / name / file)
    (model / "model.json").write_text(json.dumps(metadata))


def read_lists(output_directory):
    return pq.read_table(output_directory / "recommendations").sort_by("rank").sort_by("user_id").to_pylist()


@pytest.mark.parametrize("name", ["users", "items", "blend", "history"])
def test_row_order_does_not_change_lists(lfm, out, shop_file, tmp_path, name):
    command = ("recommend", "--model", out / "model", "--input", shop_file, "--output")
    lfm(*command, tmp_path / "expected")
    shuffle_table(out / "model", name)
    assert WARNING not in lfm(*command, tmp_path / "actual")
    assert read_lists(tmp_path / "actual") == read_lists(tmp_path / "expected")


def test_shuffled_format_2_blend_is_repaired(lfm, engine, tmp_path):
    model = Path(shutil.copytree(FORMAT_2 / "model", tmp_path / "model"))
    command = ("recommend", "--model", model, "--input", FORMAT_2 / "history.parquet", "--output")
    sets = [f"engine={engine.name}"]
    assert WARNING not in lfm(*command, tmp_path / "expected", sets=sets)
    shuffle_table(model, "blend")
    log = lfm(*command, tmp_path / "actual", sets=sets)
    expected = data.read_rows(tmp_path / "expected" / "recommendations")
    assert data.read_rows(tmp_path / "actual" / "recommendations") == [pytest.approx(row, abs=1e-5) for row in expected]
    assert WARNING in log


@pytest.mark.slow
def test_model_published_through_hadoop_in_several_files(lfm, spark, shop_file, tmp_path, monkeypatch):
    monkeypatch.setattr(factors, "_ITEMS_PER_PARTITION", 10)
    mount = uuid.uuid4().hex
    spark.conf.set(f"fs.viewfs.mounttable.{mount}.link./lake", tmp_path.as_uri())
    remote = f"viewfs://{mount}/lake/output"
    lfm("run", "--input", shop_file, "--output", remote, sets=[*data.SMALL_MODEL, "train.epochs=2", "engine=spark"])
    assert len(list((tmp_path / "output" / "model" / "blend").glob("part-*"))) > 1
    expected = data.group_items_by_user(tmp_path / "output" / "recommendations")
    for name, model in (("embedded", tmp_path / "output" / "model"), ("spark", f"{remote}/model")):
        lfm("recommend", "--model", model, "--input", shop_file, "--output", tmp_path / name, sets=[f"engine={name}"])
        assert data.group_items_by_user(tmp_path / name / "recommendations") == expected

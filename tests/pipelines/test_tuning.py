"""The command `tune`."""

import json

from lfm_spark.training.cell_cache import CellCache
from tests.support import data
from tests.support.evaluation import read_metrics_file


def test_tune_builds_blocks_once_and_writes_a_config_for_run(lfm, tmp_path, monkeypatch):
    path = data.write_parquet(tmp_path / "in.parquet", data.generate_ratings()[0])
    output_directory = tmp_path / "out"
    calls = []
    original_init = CellCache.__init__
    monkeypatch.setattr(CellCache, "__init__", lambda *args, **kwargs: calls.append(original_init(*args, **kwargs)))
    sets = ["feedback=explicit", "tune.trials=4", *data.SMALL_MODEL]
    lfm("tune", "--input", path, "--output", output_directory, sets=sets)
    assert len(calls) == 1

    best_trial = min(read_metrics_file(output_directory)["trials"], key=lambda trial: trial["metrics"]["rmse"])
    lfm("run", "--input", path, "--output", output_directory, "--config", output_directory / "tuned.toml")
    metadata = json.loads((output_directory / "model" / "model.json").read_text())
    assert best_trial["settings"].items() <= metadata["settings"].items()


def test_sweep_prints_a_column_for_each_value(lfm, shop_file):
    output = lfm("tune", "--input", shop_file, "--sweep", "negatives.ratio=1,3", sets=data.SMALL_MODEL)
    header = next(line for line in output.splitlines() if line.startswith("Top")).split()
    ndcg_row = next(line for line in output.splitlines() if line.startswith("NDCG")).split()
    assert header[2:] == ["ratio=1", "ratio=3"]
    assert ndcg_row[1] != ndcg_row[2]
    assert "with no blend" in output

"""Evaluation of a model on a holdout."""

import pytest

from tests.support import data
from tests.support.commands import read_model_json


@pytest.mark.parametrize("feedback", ["implicit", "explicit"])
def test_earlier_model_is_scored_after_the_partition_count_changes(lfm, tmp_path, feedback):
    table = data.generate_shop()
    table = table.append_column("rating", [table["item_id"].to_numpy() % 4 + 1.0])
    input_file = data.write_parquet(tmp_path / "in.parquet", table)
    sets = [*data.SMALL_MODEL, f"feedback={feedback}", "train.warm_start=true", "validation.split=random"]
    sets += ["validation.fraction=0.3", "blend.split=none", "gate.min_vs_popular=0", "gate.min_vs_previous=0"]
    for day, tiles in (("07", 1), ("10", 2)):
        arguments = ("--input", input_file, "--output", tmp_path / "out", "--run-date", f"2024-01-{day}")
        lfm("train", *arguments, sets=[*sets, f"train.tiles={tiles}"])
    assert read_model_json(tmp_path / "out" / "model" / "run_date=2024-01-10")["validation"]["previous"]

"""Running commands on in-memory tables, and reading what they stored."""

import json
import os
import sys
from pathlib import Path

import pyarrow as pa

from tests.support import data

SHOP = data.generate_shop()
WITHOUT_BLEND = (*data.SMALL_MODEL, "blend.split=none", "train.epochs=10")
SPARK_SUBMIT = Path(sys.executable).parent / "spark-submit"


def get_submit_environment():
    """Return an environment in which `spark-submit` uses this Python."""
    return os.environ | {"PYSPARK_PYTHON": sys.executable, "PATH": f"{SPARK_SUBMIT.parent}:{os.environ['PATH']}"}


def read_model_json(model_directory):
    return json.loads((model_directory / "model.json").read_text())


def replace_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))


def snapshot_published_files(output):
    return {name: content for name, content in data.snapshot_files(output).items() if not name.startswith("refused")}


def run_on_table(lfm, tmp_path, table, *options, command="run", sets=(), status=0):
    """Run `command` on `table` into tmp_path/out, and return its log. A failure must leave the tables unchanged."""
    input_file = data.write_parquet(tmp_path / "in.parquet", table)
    output = tmp_path / "out"
    model_options = ["--model", output / "model"] if command == "recommend" else []
    files_before = snapshot_published_files(output)
    log = lfm(command, *model_options, "--input", input_file, "--output", output, *options, sets=sets, status=status)
    if status:
        assert snapshot_published_files(output) == files_before
    return log

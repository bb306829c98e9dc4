"""Options that are rejected before an engine starts."""

import subprocess
import sys

import pytest

from tests.support.commands import SHOP, run_on_table


@pytest.mark.parametrize("options", [["--set", "sed=1"], ["--run-date", "2024-02-30"]])
def test_invalid_option_is_rejected_before_spark_is_imported(options):
    code = "import sys; sys.modules['pyspark'] = None; from lfm_spark.cli import main; main('run')"
    command = [sys.executable, "-c", code, "--input", "a", "--output", "b", *options]
    process = subprocess.run(command, capture_output=True)
    assert (process.returncode, process.stderr.count(b"\n")) == (2, 1)


def test_future_run_date_is_rejected(lfm, tmp_path):
    assert "in the future" in run_on_table(lfm, tmp_path, SHOP, "--run-date", "2142-01-28", status=2)

"""The monitor: its share of a nightly run, and the coverage of its lift intervals in simulated experiments.

python -m benchmarks.monitor cost INPUT FIRST_DATE NIGHTS [KEY=VALUE ...]
python -m benchmarks.monitor coverage
"""

import contextlib
import sys
import tempfile
import time
from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from typer.testing import CliRunner

from lfm_spark.cli.app import app
from lfm_spark.pipelines.context import CommandContext

EXPERIMENT_COUNT = 200
USER_COUNT = 3000
ORDER_RATE = 0.3  # per user and day
FIRST_DAY_END = 1_704_153_599  # of 2024-01-01


def run_command(*arguments: object, sets: tuple[str, ...] = ()) -> None:
    result = CliRunner().invoke(app, [*map(str, arguments), *(f"--set={setting}" for setting in sets)])
    assert result.exit_code == 0, result.output


def measure_cost(directory: Path, input_path: str, first_date: str, night_count: str, *sets: str) -> None:
    """Print the CPU seconds of consecutive nights, and of their stage `monitor`. Start-up is not counted."""
    stage_seconds: Counter[str] = Counter()

    @contextlib.contextmanager
    def time_stage(_: CommandContext, name: str):
        start = time.process_time()
        yield
        stage_seconds[name] += time.process_time() - start

    for night in range(int(night_count)):
        run_date = date.fromisoformat(first_date) + timedelta(night)
        stage_seconds.clear()
        start = time.process_time()
        with patch.object(CommandContext, "time_stage", time_stage):
            run_command("run", "--input", input_path, "--output", directory, "--run-date", run_date, sets=sets)
        total = time.process_time() - start
        print(f"{run_date}: {stage_seconds['monitor']:.2f} of {total:.2f} s, {stage_seconds['monitor'] / total:.1%}")


def build_orders(rng: np.random.Generator, users: np.ndarray, timestamp: int) -> pa.Table:
    """Return an order for each of `users`, with a log-normal value whose mean is 1."""
    count = len(users)
    values = rng.lognormal(-(1.2**2) / 2, 1.2, count)
    return pa.table(
        {"user_id": users, "item_id": rng.integers(200, size=count), "timestamp": [timestamp] * count, "value": values}
    )


def measure_coverage(directory: Path) -> None:
    """Publish lists once, and run `lfm monitor` on simulated next days, in which treated users order more often."""
    rng = np.random.default_rng(0)
    users = np.arange(USER_COUNT)
    history = build_orders(rng, np.repeat(users, 3), FIRST_DAY_END)
    paths = ("--input", directory / "orders.parquet", "--output", directory / "out")
    pq.write_table(history, paths[1])
    sets = ("columns.value=value", "experiment.control_fraction=0.05", "blend.split=none")
    run_command("run", *paths, "--run-date", "2024-01-01", sets=sets)
    lists = pq.read_table(directory / "out" / "recommendations").to_pylist()
    is_treated = np.isin(users, [row["user_id"] for row in lists if row["source"] != "control"])
    for relative_lift in (0, 0.3):
        covered_counts: Counter[str] = Counter()
        for _ in range(EXPERIMENT_COUNT):
            rates = ORDER_RATE * rng.gamma(0.5, 2, USER_COUNT) * (1 + relative_lift * is_treated)
            orders = build_orders(rng, np.repeat(users, rng.poisson(rates)), FIRST_DAY_END + 1)
            pq.write_table(pa.concat_tables([history, orders]), paths[1])
            run_command("monitor", *paths)
            row = pq.read_table(directory / "out" / "monitor").to_pylist()[0]
            for name in ("conversion_lift", "value_lift"):
                covered_counts[name] += row[f"{name}_low"] <= relative_lift * ORDER_RATE <= row[f"{name}_high"]
        rates_text = ", ".join(f"{name} {count / EXPERIMENT_COUNT:.1%}" for name, count in covered_counts.items())
        print(f"a lift of {relative_lift:.0%} is covered by {rates_text}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"cost": measure_cost, "coverage": measure_coverage}[sys.argv[1]](Path(temporary_directory), *sys.argv[2:])

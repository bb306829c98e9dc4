"""A shop with repeats, views, refunds and values, and the commands that replay its nights."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import data

FAST_RUN = (
    *("model.factors=8", "train.epochs=3", "blend.split=none"),
    *("columns.value=value", "columns.weight=quantity", "gate.max_drop=1"),
)


def get_day_end(day):
    """Return the last second of a day of January 2024."""
    return data.START_TIMESTAMP + day * data.SECONDS_PER_DAY - 1


def generate_orders(user_count=400, row_count=6000, day_count=14):
    rng = np.random.default_rng(0)
    users = rng.integers(user_count, size=row_count)
    is_refund = rng.random(row_count) < 0.03
    values = rng.integers(1, 200, row_count) / 4 * np.where(is_refund, -1, 1)
    return pa.table(
        {
            "user_id": users,
            "item_id": np.minimum(rng.geometric(0.1, row_count), 30) * 4 + users % 4,
            "timestamp": data.START_TIMESTAMP + rng.integers(day_count * data.SECONDS_PER_DAY, size=row_count),
            "value": pa.array(values, mask=rng.random(row_count) < 0.05),
            "quantity": np.where(is_refund, -1, 1),
            "event": np.where(is_refund, "refund", np.where(rng.random(row_count) < 0.3, "view", "purchase")),
        }
    )


@dataclass
class Shop:
    """Runs commands on `orders`, into `directory`/out."""

    lfm: object
    directory: Path
    orders: pa.Table
    sets: tuple = ()

    @property
    def output(self):
        return self.directory / "out"

    def _run_command(self, *arguments, until=None, **options):
        orders = self.orders
        if until:
            orders = orders.filter(pa.array(orders["timestamp"].to_numpy() <= until))
        input_file = data.write_parquet(self.directory / "in.parquet", orders)
        return self.lfm(*arguments, "--input", input_file, "--output", self.output, **options)

    def run_night(self, day, *sets):
        """Run `lfm run` for a day of January 2024. With a negative `day`, the run is undated."""
        arguments = ["--run-date", date(2024, 1, day)] if day > 0 else []
        until = None if day > 0 else get_day_end(-day)
        return self._run_command("run", *arguments, until=until, sets=[*FAST_RUN, *self.sets, *sets])

    def run_refresh(self, until):
        return self._run_command("recommend", "--model", self.output / "model", until=until)

    def run_monitor(self, *arguments, **options):
        return self._run_command("monitor", *arguments, **options)

    def read_monitor(self):
        return pq.read_table(self.output / "monitor").to_pylist()

    def read_report(self, day):
        return (self.output / "reports" / f"run_date={date(2024, 1, day)}" / "report.html").read_text()

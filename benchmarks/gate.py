"""Replay 30 consecutive dated nights of each log, and count the honest and the broken inputs that the gate rejects.

python -m benchmarks.gate [--only TEXT ...] [--earlier N] [--nights N] [--train] [--set KEY=VALUE ...]

By default only the input checks run, and the broken feeds are tried on every night. With --train, each night is a
whole `lfm run`, and the broken feeds are tried on the last.
"""

import argparse
import logging
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import datasets
from benchmarks.commands import run_lfm
from benchmarks.results import format_table, publish_table
from lfm_spark.config.loading import load_settings
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.errors import GateError
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.monitoring.feed_checks import check_newest_rows
from lfm_spark.monitoring.gate import create_gate
from lfm_spark.monitoring.input_checks import check_input_age, check_input_size
from lfm_spark.storage.sources.source import create_memory_source

DAY = 86_400
EPOCH = date(1970, 1, 1)
LOGS = [
    "Deskdrop",
    "MovieLens 100K",
    "MovieTweetings",
    "Retailrocket",
    "Amazon Beauty",
    "Online Retail",
    "MovieLens 1M",
    "Complete Journey",
    "Diginetica",
]
FEEDS = ["One item id", "Changed item ids", "One user id", "Three days missing"]


def replace_ids(rows: pa.Table, column: str, is_replaced: pa.Array, ids: pa.Array | int | str) -> pa.Table:
    values = pc.if_else(is_replaced, ids, rows[column]).cast(rows[column].type)
    return rows.set_column(rows.column_names.index(column), column, values)


def change_ids(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return text ids in lower case or, if they have no letters, without leading zeros. Integers get other keys."""
    if pa.types.is_integer(ids.type):
        return pc.bit_wise_xor(ids, pa.scalar(1 << 30, ids.type))
    lower_case = pc.utf8_lower(ids)
    return pc.utf8_ltrim(ids, "0") if lower_case.equals(ids) else lower_case


def get_placeholder(ids: pa.ChunkedArray) -> int | str:
    return -1 if pa.types.is_integer(ids.type) else "unknown"


def iterate_broken_feeds(rows: pa.Table) -> Iterator[pa.Table]:
    """Yield the inputs of `FEEDS`, which break the last day of `rows`."""
    last_day = pc.max(rows["timestamp"]).as_py() // DAY
    is_last_day = pc.greater_equal(rows["timestamp"], last_day * DAY)
    yield replace_ids(rows, "item_id", is_last_day, get_placeholder(rows["item_id"]))
    yield replace_ids(rows, "item_id", is_last_day, change_ids(rows["item_id"]))
    yield replace_ids(rows, "user_id", is_last_day, get_placeholder(rows["user_id"]))
    yield rows.filter(pc.field("timestamp") < (last_day - 2) * DAY)


class InputReplay:
    """Runs the input checks of consecutive nights, without training."""

    def __init__(self) -> None:
        self.previous: ModelMetadata | None = None

    def find_failure(self, rows: pa.Table, run_date: date, overrides: Sequence[str], is_honest: bool) -> str | None:
        """Return why the gate rejects `rows`, or None. An honest night that passes is the next night's reference."""
        settings = load_settings(None, overrides)
        engine = EmbeddedEngine()
        history = load_history(engine, engine.open_source(create_memory_source(rows)), settings, run_date=run_date)
        gate = create_gate(settings.gate, self.previous)
        try:
            check_input_size(gate, history)
            check_input_age(gate, history, run_date, "UTC")
            check_newest_rows(gate, history, "UTC")
        except GateError as error:
            return str(error)
        if is_honest:
            self.previous = ModelMetadata.model_construct(
                **dict.fromkeys(["pairs", "users", "items"], 0),
                rows={},
                newest_timestamp=history.max_timestamp,
                window_start=history.window_start,
                gate=gate.next_state,
            )
        return None


class RunReplay:
    """Runs `lfm run` on consecutive nights, into one output directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find_failure(self, rows: pa.Table, run_date: date, overrides: Sequence[str], is_honest: bool) -> str | None:
        """Return why the gate rejects `rows`, or None. A broken feed runs on a copy of the output directory."""
        pq.write_table(rows, input_path := self.directory / "rows.parquet")
        settings = ["output.keep_runs=2", *overrides]
        output = self.directory / "out"
        if not is_honest:
            shutil.rmtree(self.directory / "copy", ignore_errors=True)
            output = shutil.copytree(output, self.directory / "copy")
        try:
            run_lfm("run", "--input", input_path, "--output", output, "--run-date", run_date, settings=settings)
        except RuntimeError as error:
            if "Nothing was published" not in str(error):
                raise
            return " ".join(str(error).partition("Nothing was published.")[2].split())
        return None


def replay_log(title: str, replay: InputReplay | RunReplay, options: argparse.Namespace) -> list[str]:
    """Replay the nights that end with the log's last whole day, or `options.earlier` days before it."""
    log = datasets.load_event_log(title)
    first_day, last_day = (np.array(list(pc.min_max(log["timestamp"]).as_py().values())) // DAY).tolist()
    end_day = last_day - options.earlier
    days = range(max(end_day - options.nights, first_day + 1), end_day)
    rejections: Counter[str] = Counter()
    trial_count = 0
    start_time = time.process_time()
    for day in days:
        run_date = EPOCH + timedelta(day)
        rows = log.filter(pc.field("timestamp") < (day + 1) * DAY)
        day_rows = rows.filter(pc.field("timestamp") >= day * DAY)
        size = f"{len(day_rows)} rows of {len(day_rows['user_id'].unique())} users"
        if len(day_rows) and day in (days[-1:] if options.train else days[1:]):
            trial_count += 1
            for feed, broken_rows in zip(FEEDS, iterate_broken_feeds(rows), strict=True):
                if replay.find_failure(broken_rows, run_date, options.overrides, is_honest=False):
                    rejections[feed] += 1
                else:
                    print(f"{title}, {run_date} ({size}): passed with {feed.lower()}", flush=True)
        if failure := replay.find_failure(rows, run_date, options.overrides, is_honest=True):
            rejections["honest"] += 1
            print(f"{title}, {run_date} ({size}): rejected. {failure}", flush=True)
            replay.find_failure(rows, run_date, [*options.overrides, "gate.max_drop=1"], is_honest=True)
    print(f"{title}: {time.process_time() - start_time:.0f} CPU seconds", flush=True)
    feed_cells = [f"{rejections[feed]} of {trial_count}" for feed in FEEDS]
    return [title, f"{rejections['honest']} of {len(days)}", *feed_cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="replay only the logs whose title contains one of these"
    )
    parser.add_argument("--earlier", type=int, default=0, help="end this many days earlier, to choose thresholds")
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--train", action="store_true", help="run the whole of `lfm run`")
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    options = parser.parse_args()
    logging.getLogger("lfm").setLevel(logging.ERROR)
    rows = []
    for title in (title for title in LOGS if any(text in title for text in options.only)):
        with tempfile.TemporaryDirectory() as directory:
            replay = RunReplay(Path(directory)) if options.train else InputReplay()
            rows.append(replay_log(title, replay, options))
    header = ["Data", "Honest nights", *FEEDS]
    if options == parser.parse_args([]):
        publish_table("gate", header, rows)
    else:
        print(format_table(header, rows))


if __name__ == "__main__":
    main()

"""Replay consecutive nightly runs, hourly refreshes and sessions, and score the lists on what followed.

python -m benchmarks.replay [nights] [refresh] [sessions] [--only TEXT] [--earlier] [--set KEY=VALUE ...]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import datasets
from benchmarks.baselines import build_frequency_lists, build_trending_lists
from benchmarks.commands import run_lfm
from benchmarks.list_metrics import (
    ItemLists,
    ItemSets,
    compute_ndcg,
    find_relevant_items,
    format_mean,
    format_mean_and_error,
    group_item_lists,
    group_item_sets,
    read_recommendations,
)
from benchmarks.results import format_table, publish_table

HOUR = 3600
DAY = 24 * HOUR
HALF_LIVES = [DAY * 2.0**exponent for exponent in range(-3, 9)]  # that the baselines choose from
WITH_REPEATS = "recommend.exclude_seen=false"
FIRST_STAGE_ONLY = "blend.rerank=false"
FIRST_REFRESH_DAY = int(datetime(2016, 7, 11, tzinfo=UTC).timestamp())
REFRESH_DAY_COUNT = 14
SESSION_LIST_LENGTH = 20

Baseline = Callable[[pa.Table, Iterable, ItemSets, float], ItemLists]


class Replay(NamedTuple):
    """Cut k is k horizons before a `quantile` of the timestamps, for k from 1 to `cut_count`."""

    dataset: str
    horizon_days: int
    cut_count: int
    allows_repeats: bool = False
    quantile: float = 0.995

    @property
    def label(self) -> str:
        return f"{self.dataset}, with repeats" if self.allows_repeats else self.dataset


REPLAYS = [
    Replay("Online Retail", 7, 4),
    Replay("Online Retail", 7, 4, allows_repeats=True),
    Replay("MovieTweetings", 1, 6),
    Replay("Amazon Beauty", 14, 3),
    Replay("Deskdrop", 1, 14, quantile=0.7),
    Replay("Complete Journey", 7, 2),
    Replay("Complete Journey", 7, 2, allows_repeats=True),
]


class Cut(NamedTuple):
    """The rows up to a time, and the items that each known user chose in the period after it."""

    train: pa.Table
    relevant: ItemSets
    excluded: ItemSets

    def evaluate_baseline(self, baseline: Baseline, half_life: float) -> np.ndarray:
        return compute_ndcg(baseline(self.train, self.relevant, self.excluded, half_life), self.relevant)


def cut_log(rows: pa.Table, time: float, duration: float, allows_repeats: bool = False) -> Cut:
    """Cut `rows` after `time`, with a test period of `duration` seconds."""
    timestamp = pc.field("timestamp")
    train = rows.filter(timestamp <= int(time))
    test = rows.filter((timestamp > int(time)) & (timestamp <= int(time + duration)))
    histories = train.filter(pc.field("user_id").isin(pc.unique(test["user_id"])))
    excluded = {} if allows_repeats else group_item_sets(histories)
    return Cut(train, find_relevant_items(test, histories, excluded), excluded)


def list_cuts(replay: Replay, offset: int = 0) -> list[Cut]:
    """Return the cuts of `replay`, or with an `offset` the cuts that are so many replays earlier."""
    rows = datasets.load_event_log(replay.dataset)
    end = np.quantile(rows["timestamp"].to_numpy(), replay.quantile)
    horizon = replay.horizon_days * DAY
    steps = range(1 + offset * replay.cut_count, 1 + (offset + 1) * replay.cut_count)
    return [cut_log(rows, end - step * horizon, horizon, replay.allows_repeats) for step in steps]


def publish_lists(directory: Path, rows: pa.Table, settings: Sequence[str], refresh: bool = False) -> ItemLists:
    """Run `lfm run` on `rows`, or `lfm recommend` with the model in `directory`, and return the published lists."""
    pq.write_table(rows, directory / "rows.parquet")
    paths = ("--input", directory / "rows.parquet", "--output", directory / "out")
    if refresh:
        run_lfm("recommend", "--model", directory / "out" / "model", *paths, settings=settings)
    else:
        run_lfm("run", *paths, settings=["output.report=false", *settings])
    return read_recommendations(directory / "out" / "recommendations")


def evaluate_lfm(cuts: Sequence[Cut], settings: Sequence[str]) -> np.ndarray:
    """Return the NDCG of every user of every cut, with a new model at each."""
    values = []
    for cut in cuts:
        with tempfile.TemporaryDirectory() as directory:
            values.append(compute_ndcg(publish_lists(Path(directory), cut.train, settings), cut.relevant))
    return np.concatenate(values)


def evaluate_baseline(baseline: Baseline, cuts: Sequence[Cut], validation_cuts: Sequence[Cut]) -> np.ndarray:
    """Return the NDCG of every user of `cuts`, at the half-life that is best on `validation_cuts`."""
    half_life = max(
        HALF_LIVES, key=lambda value: sum(cut.evaluate_baseline(baseline, value).sum() for cut in validation_cuts)
    )
    return np.concatenate([cut.evaluate_baseline(baseline, half_life) for cut in cuts])


def replay_nights(options: argparse.Namespace) -> tuple[list[str], list[list[str]]]:
    rows = []
    for replay in (replay for replay in REPLAYS if options.only in replay.label):
        cuts = list_cuts(replay, options.earlier)
        validation_cuts = list_cuts(replay, options.earlier + 1)
        settings = [
            f"blend.horizon={replay.horizon_days}d",
            *([WITH_REPEATS] if replay.allows_repeats else []),
            *options.overrides,
        ]
        frequency_cell = ""
        if replay.allows_repeats:
            frequency_cell = format_mean(evaluate_baseline(build_frequency_lists, cuts, validation_cuts))
        ndcg = evaluate_lfm(cuts, settings)
        rows.append(
            [
                replay.label,
                f"{replay.cut_count} × {replay.horizon_days}",
                f"{len(ndcg):,}",
                format_mean(evaluate_baseline(build_trending_lists, cuts, validation_cuts)),
                frequency_cell,
                format_mean(evaluate_lfm(cuts, [*settings, FIRST_STAGE_ONLY])),
                format_mean_and_error(ndcg),
            ]
        )
        print(rows[-1], flush=True)
    return ["Data", "Cuts × days", "Users", "Trending", "Frequency", "First stage", "LFM"], rows


def replay_refreshes(options: argparse.Namespace) -> tuple[list[str], list[list[str]]]:
    """Train at midnight, refresh at 16:00, and test on the next 8 hours of Deskdrop."""
    rows = datasets.load_event_log("Deskdrop")
    night = []
    refreshed = []
    cuts = []
    for day in range(REFRESH_DAY_COUNT):
        midnight = FIRST_REFRESH_DAY + (day - options.earlier * REFRESH_DAY_COUNT) * DAY
        cuts.append(cut := cut_log(rows, midnight + 16 * HOUR, 8 * HOUR))
        with tempfile.TemporaryDirectory() as directory:
            lists = publish_lists(Path(directory), rows.filter(pc.field("timestamp") <= midnight), options.overrides)
            night.append(compute_ndcg(lists, cut.relevant))
            refreshed.append(compute_ndcg(publish_lists(Path(directory), cut.train, (), refresh=True), cut.relevant))
    columns = [np.concatenate(night), np.concatenate(refreshed), evaluate_lfm(cuts, options.overrides)]
    header = ["Data", "Users", "The night's lists", "Refreshed", "Retrained at that hour"]
    return header, [["Deskdrop", f"{len(columns[0]):,}", *map(format_mean_and_error, columns)]]


def _split_sessions(rows: pa.Table) -> tuple[pa.Table, list[list[int]], list[int]]:
    """Hold out the newest 3% of the sessions. Return the others, and each proper prefix with its next item."""
    is_held_out = pc.field("user_id") > pc.quantile(rows["user_id"], 0.97)[0].as_py()
    train = rows.filter(~is_held_out)
    test = rows.filter(is_held_out & pc.field("item_id").isin(pc.unique(train["item_id"])))
    sessions = group_item_lists(test).values()
    cases = [(items[:length], items[length]) for items in sessions for length in range(1, len(items))]
    return train, [history for history, _ in cases], [target for _, target in cases]


def replay_sessions(options: argparse.Namespace) -> tuple[list[str], list[list[str]]]:
    """Train on Diginetica, and give each test history to `Recommender` as an anonymous user's."""
    from lfm_spark import Recommender

    train = pq.read_table(datasets.DATA_DIRECTORY / "diginetica" / "train.parquet")
    if options.earlier:
        train, histories, targets = _split_sessions(train)
    else:
        cases = pq.read_table(datasets.DATA_DIRECTORY / "diginetica" / "test.parquet")
        histories = cases["history"].to_pylist()
        targets = cases["target"].to_pylist()
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(train, input_path := Path(directory, "rows.parquet"))
        output_directory = Path(directory, "out")
        run_lfm(
            "train", "--input", input_path, "--output", output_directory, settings=[WITH_REPEATS, *options.overrides]
        )
        recommender = Recommender.load(output_directory / "model")
    lists = (
        [item for item, _ in recommender.recommend(history=history, n=SESSION_LIST_LENGTH)] for history in histories
    )
    reciprocal_ranks = np.array(
        [1 / (items.index(target) + 1) if target in items else 0 for items, target in zip(lists, targets, strict=True)]
    )
    row = ["Diginetica", f"{len(targets):,}", format_mean(reciprocal_ranks > 0), format_mean(reciprocal_ranks)]
    return ["Data", "Cases", "P@20", "MRR@20"], [row]


SECTIONS = {"nights": replay_nights, "refresh": replay_refreshes, "sessions": replay_sessions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS), help="default: all")
    parser.add_argument("--only", default="", help="replay only the nights whose label contains this text")
    parser.add_argument("--earlier", action="store_true", help="use the cuts before the test cuts, to choose settings")
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    options = parser.parse_args()
    for name in options.sections or SECTIONS:
        header, rows = SECTIONS[name](options)
        if options.only or options.earlier or options.overrides:
            print(format_table(header, rows))
        else:
            publish_table(name, header, rows)


if __name__ == "__main__":
    main()

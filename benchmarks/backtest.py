"""Temporal backtest: run `lfm run` on the rows up to a cutoff, and score its lists on the later rows.

python -m benchmarks.backtest [--only TEXT] [--earlier] [--random] [--set KEY=VALUE ...]
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import datasets
from benchmarks.baselines import build_trending_lists, rank_trending_items, select_top_items
from benchmarks.commands import build_set_options
from benchmarks.datasets import Split, split_by_time, split_last_item
from benchmarks.list_metrics import (
    ItemLists,
    ItemSets,
    compute_ndcg,
    compute_recall,
    find_relevant_items,
    format_mean,
    format_mean_and_error,
    group_item_lists,
    group_item_sets,
    read_recommendations,
)
from benchmarks.processes import REPOSITORY_ROOT, run_process
from benchmarks.results import format_table, publish_table

NO_BLEND = "blend.split=none"
EVENT_SETTINGS = ("columns.event=event", 'events.seen=["purchase"]')
EVENT_WEIGHTS = ("events.weights.view=1", "events.weights.cart=3", "events.weights.purchase=6")
QUALITY_CONFIG = ("--config", REPOSITORY_ROOT / "conf" / "quality.toml")


class Backtest(NamedTuple):
    """An evaluation protocol on one data set. `settings` only describe the protocol, and tune nothing."""

    protocol: str
    dataset: str
    split_rows: Callable[[pa.Table], Split] = split_by_time
    settings: tuple[str, ...] = ()
    allows_repeats: bool = False


BACKTESTS = [
    Backtest("Next items", "Online Retail"),
    Backtest("Next items", "MovieTweetings"),
    Backtest("Next items", "Amazon Beauty"),
    Backtest("Next items", "MovieLens 1M"),
    Backtest("With repeats", "Online Retail", settings=("recommend.exclude_seen=false",), allows_repeats=True),
    Backtest("Last item", "MovieLens 1M", split_last_item, ("blend.split=last",)),
    Backtest("Last item", "Amazon Beauty", split_last_item, ("blend.split=last",)),
]


def build_lfm_lists(train: pa.Table, settings: Iterable[str], *arguments: object) -> ItemLists:
    """Return the lists that `lfm run` publishes, with the gate enabled."""
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, "train.parquet")
        output_directory = Path(directory, "out")
        pq.write_table(train, train_path)
        command = [sys.executable, "-m", "lfm_spark", "run", "--input", train_path, "--output", output_directory]
        run_process([*command, *build_set_options(["output.report=false", *settings]), *arguments])
        return read_recommendations(output_directory / "recommendations")


def _get_time_span(train: pa.Table) -> float:
    return float(np.ptp(train["timestamp"].to_numpy()))


def evaluate_trending(train: pa.Table, relevant: ItemSets, excluded: ItemSets) -> np.ndarray:
    """Return each user's NDCG for the best of three half-lives. Choosing it on the test rows favors this baseline."""
    half_lives = [_get_time_span(train) * fraction for fraction in (1 / 256, 1 / 48, 1 / 10)]
    lists = (build_trending_lists(train, relevant, excluded, half_life) for half_life in half_lives)
    return max((compute_ndcg(candidate, relevant) for candidate in lists), key=np.mean)


def evaluate_user_history(train: pa.Table, relevant: ItemSets, excluded: ItemSets, by_frequency: bool) -> np.ndarray:
    """Return each user's NDCG for their own most recent, or most frequent, items. Trending items fill a short list."""
    histories = group_item_lists(train.sort_by([("timestamp", "descending")]))
    fallback_items = rank_trending_items(train, _get_time_span(train) / 48)[:200]
    lists = {}
    for user in relevant:
        ranking = [item for item, _ in Counter(histories[user]).most_common()] if by_frequency else histories[user]
        lists[user] = select_top_items(dict.fromkeys([*ranking, *fallback_items]), excluded.get(user, set()))
    return compute_ndcg(lists, relevant)


def run_backtest(backtest: Backtest, use_validation: bool, overrides: Sequence[str]) -> list[str]:
    """Return a row of the `backtest` table. With `use_validation`, the training rows are split again."""
    train, test = backtest.split_rows(datasets.load_event_log(backtest.dataset))
    if use_validation:
        train, test = backtest.split_rows(train)
    excluded = {} if backtest.allows_repeats else group_item_sets(train)
    relevant = find_relevant_items(test, train, excluded)
    lfm_ndcg = compute_ndcg(build_lfm_lists(train, [*backtest.settings, *overrides]), relevant)
    no_blend_ndcg = compute_ndcg(build_lfm_lists(train, [*backtest.settings, NO_BLEND]), relevant)
    buy_again_cell = ""
    if backtest.allows_repeats:
        buy_again_cell = format_mean(evaluate_user_history(train, relevant, excluded, by_frequency=True))
    return [
        backtest.protocol,
        backtest.dataset,
        f"{len(relevant):,}",
        format_mean(evaluate_trending(train, relevant, excluded)),
        buy_again_cell,
        format_mean(no_blend_ndcg),
        format_mean_and_error(lfm_ndcg),
    ]


def run_purchase_backtest(use_validation: bool, overrides: Sequence[str]) -> list[list[str]]:
    """Return the `events` table's rows, for Retailrocket. A list may contain viewed items, but not purchased ones."""
    train, test = split_by_time(datasets.load_event_log("Retailrocket"))
    if use_validation:
        train, test = split_by_time(train)
    is_purchase = pc.field("event") == "purchase"
    excluded = group_item_sets(train.filter(is_purchase))
    relevant = find_relevant_items(test.filter(is_purchase), train, excluded)

    def evaluate_lfm(*settings: str) -> np.ndarray:
        return compute_ndcg(build_lfm_lists(train, [*settings, *overrides]), relevant)

    weighted_ndcg = evaluate_lfm(*EVENT_SETTINGS, *EVENT_WEIGHTS)
    baselines = {
        "Trending": evaluate_trending(train, relevant, excluded),
        "Recently viewed": evaluate_user_history(train, relevant, excluded, by_frequency=False),
        "LFM, no event settings": evaluate_lfm(),
        "LFM, `events.seen` without weights": evaluate_lfm(*EVENT_SETTINGS),
    }
    rows = [[name, format_mean(ndcg), format_mean_and_error(weighted_ndcg - ndcg)] for name, ndcg in baselines.items()]
    return [*rows, [f"LFM, with weights ({len(relevant)} users)", format_mean(weighted_ndcg), ""]]


def evaluate_random_split(dataset: str, use_validation: bool, overrides: Sequence[str]) -> list[str]:
    """Return a row of the `random` table: conf/quality.toml without and with its blend."""
    train, test = datasets.load_ranking_split(dataset)
    if use_validation:
        train, test = datasets.create_validation_split(train)
    relevant = group_item_sets(test)
    row = [dataset]
    for settings in ([NO_BLEND], overrides):
        lists = build_lfm_lists(train, ["recommend.n=20", *settings], *QUALITY_CONFIG)
        row += [format_mean(compute_recall(lists, relevant)), format_mean(compute_ndcg(lists, relevant, 20))]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the rows whose protocol or data set contains this text")
    parser.add_argument("--earlier", action="store_true", help="split the training rows again, to choose settings")
    parser.add_argument("--random", action="store_true", help="use the random splits, with conf/quality.toml")
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    options = parser.parse_args()

    def report_table(name: str, header: list[str], rows: list[list[str]], label_columns: int = 1) -> None:
        """Publish the table of a complete run with default settings, and only print any other."""
        if options.only or options.earlier or options.overrides:
            print(format_table(header, rows, label_columns) if rows else "")
        else:
            publish_table(name, header, rows, label_columns)

    if options.random:
        names = [dataset for dataset in ("gowalla", "yelp2018") if options.only in dataset]
        rows = [evaluate_random_split(dataset, options.earlier, options.overrides) for dataset in names]
        report_table("random", ["Data", "Recall@20, no blend", "NDCG@20, no blend", "Recall@20", "NDCG@20"], rows)
        return
    backtests = [backtest for backtest in BACKTESTS if options.only in f"{backtest.protocol} {backtest.dataset}"]
    rows = [run_backtest(backtest, options.earlier, options.overrides) for backtest in backtests]
    header = ["Protocol", "Data", "Users", "Trending", "Buy again", "LFM, no blend", "LFM"]
    report_table("backtest", header, rows, label_columns=2)
    if options.only in "Retailrocket":
        rows = run_purchase_backtest(options.earlier, options.overrides)
        report_table("events", ["Lists", "NDCG@10", "Difference from the last row"], rows)


if __name__ == "__main__":
    main()

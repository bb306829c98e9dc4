"""The public data sets, split by their usual protocols, with the columns `user_id`, `item_id` and any `rating`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
TOP_N = {"ml-1m": 10, "gowalla": 20, "yelp2018": 20, "online-retail": 10}  # the list length of each ranking data set
RATING_DATASETS = ("ml-100k", "ml-1m", "movietweetings")
PAIR_COLUMNS = ["user_id", "item_id"]
FOLD_COUNT = 5
_LOG_COLUMNS = [*PAIR_COLUMNS, "timestamp"]


class Split(NamedTuple):
    """Training rows and test rows."""

    train: pa.Table
    test: pa.Table

    def write_tables(self, directory: Path) -> tuple[Path, Path]:
        """Write both tables to `directory` as Parquet, and return the train and test paths."""
        directory.mkdir(parents=True, exist_ok=True)
        paths = directory / "train.parquet", directory / "test.parquet"
        for table, path in zip(self, paths, strict=True):
            pq.write_table(table, path)
        return paths


def load_ranking_split(name: str, data_directory: Path = DATA_DIRECTORY, seed: int = 0) -> Split:
    """Load the random split of a data set in `TOP_N`. Every row is a positive."""
    if name not in TOP_N:
        raise ValueError(f"unknown ranking data set {name!r}: choose from {', '.join(TOP_N)}")
    if name != "online-retail":
        return Split(*(_read_pairs(data_directory / name / f"{part}.parquet") for part in Split._fields))
    pairs = _read_purchases(data_directory).group_by(PAIR_COLUMNS).aggregate([])
    pairs = pairs.sort_by([(column, "ascending") for column in PAIR_COLUMNS])
    return _hold_out_rows(pairs, np.random.default_rng([seed, 0]))


def create_validation_split(train: pa.Table, seed: int = 0) -> Split:
    """Hold out one row in eight of `train` for tuning, as the result's `test`."""
    return _hold_out_rows(train, np.random.default_rng([seed, 1]))


def load_folds(name: str, data_directory: Path = DATA_DIRECTORY, seed: int = 0) -> list[Split]:
    """Load five folds of a data set in `RATING_DATASETS`: the official ones for ml-100k, otherwise random ones."""
    if name not in RATING_DATASETS:
        raise ValueError(f"unknown rating data set {name!r}: choose from {', '.join(RATING_DATASETS)}")
    path = data_directory / name / "ratings.parquet"
    table = pa.concat_tables(load_ranking_split(name, data_directory)) if name == "ml-1m" else _read_pairs(path)
    if name == "ml-100k":
        row_folds = pq.read_table(path, columns=["fold"])["fold"].to_numpy() - 1
    else:
        row_folds = np.random.default_rng([seed, 2]).permutation(len(table)) % FOLD_COUNT
    return [Split(table.filter(row_folds != fold), table.filter(row_folds == fold)) for fold in range(FOLD_COUNT)]


def load_generated_split(directory: Path, test_part: str = "test") -> Split:
    """Load the output of `generate.generate_ratings`. `test_part` is "validation" or "test"."""
    return Split(pq.read_table(directory / "train"), pq.read_table(directory / test_part))


def load_event_log(title: str) -> pa.Table:
    """Load the timestamped rows of a public data set. Every row is a positive."""
    if title == "MovieLens 1M":
        tables = [pq.read_table(DATA_DIRECTORY / "ml-1m" / f"{part}.parquet") for part in Split._fields]
        return pa.concat_tables(tables).select(_LOG_COLUMNS)
    if title == "Online Retail":
        return _read_purchases(DATA_DIRECTORY).select(_LOG_COLUMNS)
    if title == "Retailrocket":
        return pq.read_table(DATA_DIRECTORY / "retailrocket" / "events.parquet")
    paths = {
        "MovieLens 100K": "ml-100k/ratings.parquet",
        "Diginetica": "diginetica/train.parquet",
        "MovieTweetings": "movietweetings/ratings.parquet",
        "Amazon Beauty": "amazon-beauty/reviews.parquet",
        "Deskdrop": "deskdrop/events.parquet",
        "Complete Journey": "complete-journey/orders.parquet",
    }
    return pq.read_table(DATA_DIRECTORY / paths[title], columns=_LOG_COLUMNS)


def split_by_time(rows: pa.Table, quantile: float = 0.94) -> Split:
    """Hold out the rows after a `quantile` of the timestamps."""
    timestamps = rows["timestamp"].to_numpy()
    is_test = timestamps > np.quantile(timestamps, quantile)
    return Split(rows.filter(~is_test), rows.filter(is_test))


def split_last_item(rows: pa.Table) -> Split:
    """Hold out each user's last row, with ties broken at random. Pairs must be distinct."""
    users = rows["user_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), rows["timestamp"].to_numpy(), users))
    is_test = np.zeros(len(rows), bool)
    is_test[order[np.append(users[order][1:] != users[order][:-1], True)]] = True
    return Split(rows.filter(~is_test), rows.filter(is_test))


def _read_pairs(path: Path) -> pa.Table:
    has_rating = "rating" in pq.read_schema(path).names
    return pq.read_table(path, columns=[*PAIR_COLUMNS, "rating"] if has_rating else PAIR_COLUMNS)


def _read_purchases(data_directory: Path) -> pa.Table:
    """Read the order lines of Online Retail that have a user and a positive quantity."""
    orders = pq.read_table(data_directory / "online-retail" / "orders.parquet")
    return orders.filter(pc.field("user_id").is_valid() & (pc.field("quantity") > 0))


def _hold_out_rows(table: pa.Table, rng: np.random.Generator) -> Split:
    is_test = rng.permutation(len(table)) % 8 == 0
    return Split(table.filter(~is_test), table.filter(is_test))

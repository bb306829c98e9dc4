"""Generated inputs whose expected results are known by construction, and readers of the output tables."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SECONDS_PER_DAY = 86_400
START_TIMESTAMP = 1_704_067_200  # 2024-01-01 UTC
CATEGORY_COUNT = 4
SMALL_MODEL = ("model.factors=8", "output.report=false")


def generate_shop(user_count=240, item_count=80, items_per_user=10, seed=0):
    """Generate a log in which user u buys one item a day from category u % 4. Item i is in category i % 4."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(user_count), items_per_user)
    index_in_category = np.concatenate(
        [rng.permutation(item_count // CATEGORY_COUNT)[:items_per_user] for _ in range(user_count)]
    )
    timestamp = START_TIMESTAMP + np.tile(np.arange(items_per_user), user_count) * SECONDS_PER_DAY + user
    item = index_in_category * CATEGORY_COUNT + user % CATEGORY_COUNT
    return pa.table({"user_id": user, "item_id": item, "timestamp": timestamp})


def generate_ratings(user_count=120, item_count=60, rank=2, density=0.5, noise=0.02, seed=0):
    """Generate a noisy low-rank matrix of ratings, and return its observed and its unobserved entries as tables."""
    rng = np.random.default_rng(seed)
    matrix = 3 + 0.6 * rng.normal(size=(user_count, rank)) @ rng.normal(size=(rank, item_count))
    matrix += noise * rng.normal(size=matrix.shape)
    is_observed = rng.random(matrix.shape) < density
    return tuple(
        pa.table({"user_id": np.nonzero(mask)[0], "item_id": np.nonzero(mask)[1], "rating": matrix[mask]})
        for mask in (is_observed, ~is_observed)
    )


def write_parquet(path, table=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns) if table is None else table, path)
    return str(path)


def read_rows(source):
    if hasattr(source, "collect"):
        return [row.asDict() for row in source.collect()]
    return (source if isinstance(source, pa.Table) else pq.read_table(source)).to_pylist()


def group_items_by_user(source, user="user_id", item="item_id"):
    """Return each user's items, ordered by rank if the rows have one."""
    lists = defaultdict(list)
    for row in sorted(read_rows(source), key=lambda row: row.get("rank", 0)):
        lists[row[user]].append(row[item])
    return dict(lists)


def read_vectors(table):
    return {row["id"]: (tuple(row["factors"]), row["bias"]) for row in read_rows(table)}


def read_factors(model):
    return read_vectors(model.user_factors), read_vectors(model.item_factors)


def compute_category_precision(lists):
    return np.mean([item % CATEGORY_COUNT == user % CATEGORY_COUNT for user, items in lists.items() for item in items])


def snapshot_files(directory):
    """Return the bytes of every published file, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file() and "_work" not in path.parts)
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}

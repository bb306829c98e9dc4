"""Generate ratings from planted latent factors, as train, validation and test Parquet.

Users and items have `RANK` latent factors, and items cluster around genre centers in that space. A user draws a genre
in proportion to its popularity times exp(`INVERSE_TEMPERATURE` x their affinity for it), then an item of that genre by
Zipf popularity. The rating is the sum of a mean, two biases, the affinity for the item and noise, rounded to 1-5 stars.

    python -m benchmarks.generate 10m
"""

import argparse
import json
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SCRATCH_DIRECTORY = Path(tempfile.gettempdir()) / "lfm-bench"
SPLITS = ("train", "validation", "test")
_10M_SHAPE = {"row_count": 10_000_000, "user_count": 70_000, "item_count": 20_000}
SHAPES: dict[str, dict[str, Any]] = {
    "100k": {"row_count": 100_000, "user_count": 2_000, "item_count": 2_000},
    "10m": _10M_SHAPE,
    "100m": {"row_count": 100_000_000, "user_count": 1_000_000, "item_count": 100_000},
    "2m-items": {"row_count": 20_000_000, "user_count": 200_000, "item_count": 2_000_000, "zipf_exponent": 0.7},
    "100-items": {"row_count": 10_000_000, "user_count": 1_000_000, "item_count": 100},
    "3-each": {"row_count": 9_000_000, "user_count": 3_000_000, "item_count": 20_000, "activity_skew": 0.0},
    "skewed": _10M_SHAPE | {"zipf_exponent": 1.5, "activity_skew": 2.0},
    "uuids": _10M_SHAPE | {"use_uuids": True},
}

RANK = 16
MAX_GENRES = 256
INVERSE_TEMPERATURE = 1.5
# The mean and the standard deviations of a rating's terms, in stars.
MEAN_RATING = 3.0
USER_BIAS_STD = 0.35
ITEM_BIAS_STD = 0.4
AFFINITY_STD = 0.5
NOISE_STD = 0.7
MAX_WEIGHTED_ATTEMPTS = 16
ROWS_PER_CHUNK = 1_000_000
ROWS_PER_FILE = 2_500_000
ROW_DTYPE = np.dtype([("user_id", np.int32), ("item_id", np.int32), ("rating", np.float32)])


class Catalog(NamedTuple):
    """The items, indexed so that each genre is a contiguous range."""

    genre_centers: np.ndarray  # (genres, RANK)
    genre_offsets: np.ndarray  # (genres + 1,) the index of each genre's first item
    cumulative_popularity: np.ndarray  # (items + 1,)
    factors: np.ndarray  # (items, RANK)
    biases: np.ndarray  # (items,)


def generate_ratings(
    directory: Path,
    row_count: int,
    user_count: int,
    item_count: int,
    seed: int = 0,
    *,
    zipf_exponent: float = 1.0,
    activity_skew: float = 1.0,
    use_uuids: bool = False,
) -> None:
    """Write `row_count` distinct pairs to `directory`/train (90%), validation (5%) and test (5%).

    The item of popularity rank r has weight r ** -`zipf_exponent`. Rows per user are log-normal with sigma
    `activity_skew` (0 gives every user the same number), from one row to half the catalog. Every item appears in
    train if `row_count` >= 4 x `item_count`. A directory that was completed with the same arguments is reused.
    """
    max_rows_per_user = item_count // 2
    if not 0 < user_count <= row_count <= user_count * max_rows_per_user:
        raise ValueError(f"{row_count=} must give each of {user_count} users from 1 to {max_rows_per_user} items")
    marker_path = directory / "generated.json"
    sizes = {"rows": row_count, "users": user_count, "items": item_count}
    parameters = json.dumps(sizes | {"seed": seed, "zipf": zipf_exponent, "skew": activity_skew, "uuids": use_uuids})
    if marker_path.exists() and marker_path.read_text() == parameters:
        return
    marker_path.unlink(missing_ok=True)

    # Chunks are generated in user order, so each is distributed over all the files, and each file is then shuffled.
    spill_paths = {}
    for split in SPLITS:
        shutil.rmtree(directory / split, ignore_errors=True)
        (directory / split).mkdir(parents=True)
        file_count = max(4, row_count // ROWS_PER_FILE) if split == "train" else 2
        spill_paths[split] = [directory / split / f"part-{index:05}.spill" for index in range(file_count)]
    rng = np.random.default_rng(seed)
    row_counts = _draw_row_counts(rng, row_count, user_count, max_rows_per_user, activity_skew)
    for chunk, is_preassigned in _generate_chunks(rng, row_counts, _generate_catalog(rng, item_count, zipf_exponent)):
        for paths, rows in zip(spill_paths.values(), _split_chunk(rng, chunk, is_preassigned), strict=True):
            for path, file_rows in zip(paths, np.array_split(rows, len(paths)), strict=True):
                with path.open("ab") as file:
                    file_rows.tofile(file)

    item_ids = rng.permutation(item_count).astype(np.int32)  # makes an item's id independent of its genre
    uuids = {}
    if use_uuids:
        uuids = {"user_id": _generate_uuids(rng, user_count), "item_id": _generate_uuids(rng, item_count)}
    for path in (path for paths in spill_paths.values() for path in paths):
        rows = np.fromfile(path, ROW_DTYPE)
        rows = rows.take(rng.permutation(len(rows)))
        rows["item_id"] = item_ids[rows["item_id"]]
        columns = {name: pa.array(rows[name]) for name in ("user_id", "item_id", "rating")}
        columns |= {name: values.take(columns[name]) for name, values in uuids.items()}
        pq.write_table(pa.table(columns), path.with_suffix(".parquet"))
        path.unlink()
    marker_path.write_text(parameters)


def ensure_dataset(shape: str, scratch_directory: Path = SCRATCH_DIRECTORY) -> Path:
    """Generate one of `SHAPES` unless it exists, and return its directory."""
    generate_ratings(scratch_directory / shape, **SHAPES[shape])
    return scratch_directory / shape


def _draw_row_counts(rng: np.random.Generator, total: int, user_count: int, maximum: int, skew: float) -> np.ndarray:
    """Return each user's row count as int64: from 1 to `maximum`, with the sum `total`."""
    weights = rng.lognormal(0.0, skew, user_count)
    row_counts = np.ones(user_count, np.int64)
    while remaining := total - row_counts.sum():
        cumulative_weights = np.cumsum(weights * (row_counts < maximum))
        increments = np.diff(np.rint(cumulative_weights / cumulative_weights[-1] * remaining), prepend=0)
        row_counts = np.minimum(row_counts + increments.astype(np.int64), maximum)
    return row_counts


def _generate_catalog(rng: np.random.Generator, item_count: int, zipf_exponent: float) -> Catalog:
    genre_count = min(MAX_GENRES, max(1, item_count // 4))
    genre_offsets = np.linspace(0, item_count, genre_count + 1).astype(np.int64)
    genre_centers = rng.standard_normal((genre_count, RANK), np.float32)
    residuals = rng.standard_normal((item_count, RANK), np.float32)
    factors = 0.8 * np.repeat(genre_centers, np.diff(genre_offsets), axis=0) + 0.6 * residuals
    cumulative_popularity = np.append(0.0, np.cumsum((1.0 + rng.permutation(item_count)) ** -zipf_exponent))
    biases = rng.normal(0.0, ITEM_BIAS_STD, item_count)
    return Catalog(genre_centers, genre_offsets, cumulative_popularity, factors, biases)


def _generate_chunks(
    rng: np.random.Generator, row_counts: np.ndarray, catalog: Catalog
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of successive users, with a mask of the rows that are preassigned so that every item appears."""
    row_ends = np.cumsum(row_counts)
    total_rows = int(row_ends[-1])
    item_count = len(catalog.biases)
    preassigned_rows = np.sort(rng.choice(total_rows, min(item_count, total_rows // 4), replace=False))
    preassigned_items = rng.permutation(item_count)
    spectrum = np.arange(1, RANK + 1) ** -0.5
    spectrum /= np.linalg.norm(spectrum)  # gives the affinities unit variance
    boundaries = np.unique(np.searchsorted(row_ends, np.arange(ROWS_PER_CHUNK, total_rows, ROWS_PER_CHUNK)))
    for users in np.split(np.arange(len(row_counts)), boundaries[boundaries > 0]):
        start = row_ends[users[0]] - row_counts[users[0]]
        stop = row_ends[users[-1]]
        items = np.full(stop - start, -1, np.int32)
        low, high = np.searchsorted(preassigned_rows, [start, stop])
        items[preassigned_rows[low:high] - start] = preassigned_items[low:high]
        is_preassigned = items >= 0
        user_factors = (rng.standard_normal((len(users), RANK)) * spectrum).astype(np.float32)
        affinities = _draw_items(rng, items, row_counts[users], user_factors, catalog)
        biases = np.repeat(rng.normal(0.0, USER_BIAS_STD, len(users)), row_counts[users]) + catalog.biases[items]
        noise = rng.normal(0.0, NOISE_STD, len(items))
        chunk = np.empty(len(items), ROW_DTYPE)
        chunk["user_id"] = np.repeat(users, row_counts[users])
        chunk["item_id"] = items
        chunk["rating"] = np.rint(MEAN_RATING + biases + AFFINITY_STD * affinities + noise).clip(1, 5)
        yield chunk, is_preassigned


@numba.njit(fastmath=True)
def _draw_items(
    rng: np.random.Generator, items: np.ndarray, row_counts: np.ndarray, user_factors: np.ndarray, catalog: Catalog
) -> np.ndarray:
    """Fill the negative entries of `items`, with no repeats within a user. Return each row's float32 affinity."""
    genre_centers, genre_offsets, cumulative_popularity, item_factors, _ = catalog
    genre_popularity = np.diff(cumulative_popularity[genre_offsets])
    last_user = np.full(len(item_factors), -1, np.int32)  # by item
    cumulative_weights = np.empty(len(genre_centers))
    affinities = np.empty(len(items), np.float32)
    start = 0
    for user in range(len(row_counts)):
        total_weight = 0.0
        for genre in range(len(genre_centers)):
            genre_affinity = _compute_dot_product(user_factors[user], genre_centers[genre])
            total_weight += genre_popularity[genre] * np.exp(INVERSE_TEMPERATURE * genre_affinity)
            cumulative_weights[genre] = total_weight
        for item in items[start : start + row_counts[user]]:
            if item >= 0:
                last_user[item] = user
        for row in range(start, start + row_counts[user]):
            attempt_count = 0
            while items[row] < 0:
                if attempt_count < MAX_WEIGHTED_ATTEMPTS:
                    genre = int(np.searchsorted(cumulative_weights, rng.random() * total_weight))
                    low = genre_offsets[genre]
                    high = genre_offsets[genre + 1]
                    threshold = cumulative_popularity[low] + rng.random() * genre_popularity[genre]
                    item = low + np.searchsorted(cumulative_popularity[low + 1 : high], threshold)
                else:  # the user already has the most probable items
                    item = int(rng.random() * len(item_factors))
                if last_user[item] != user:
                    last_user[item] = user
                    items[row] = item
                attempt_count += 1
            affinities[row] = _compute_dot_product(user_factors[user], item_factors[items[row]])
        start += row_counts[user]
    return affinities


@numba.njit(fastmath=True)
def _compute_dot_product(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0.0)
    for k in range(RANK):
        total += left[k] * right[k]
    return total


def _split_chunk(rng: np.random.Generator, chunk: np.ndarray, is_preassigned: np.ndarray) -> list[np.ndarray]:
    """Split at random into train, validation and test rows. The preassigned rows go to train."""
    holdout_size = len(chunk) // 20
    order = rng.permutation(np.flatnonzero(~is_preassigned))
    train = rng.permutation(np.append(order[2 * holdout_size :], np.flatnonzero(is_preassigned)))
    return [chunk.take(indices) for indices in (train, order[:holdout_size], order[holdout_size : 2 * holdout_size])]


def _generate_uuids(rng: np.random.Generator, count: int) -> pa.Array:
    buffer = rng.bytes(16 * count)
    offsets = range(0, len(buffer), 16)
    return pa.array([str(uuid.UUID(bytes=buffer[offset : offset + 16], version=4)) for offset in offsets])


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate ratings from planted latent factors.")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--scratch", type=Path, default=SCRATCH_DIRECTORY)
    options = parser.parse_args()
    print(ensure_dataset(options.shape, options.scratch))


if __name__ == "__main__":
    main()

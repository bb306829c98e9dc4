"""Synthetic data for `lfm demo`: a year of book sales, with titles that make recommendations easy to assess."""

from datetime import datetime

import numpy as np
import pyarrow as pa

# (title prefixes, subjects) by genre. Each prefix is a series, with one volume for each subject.
_GENRES = {
    "Crime": (
        "Murder at|A Body in|The Last Alibi of|Poison in|The Witness from",
        "the Vicarage Garden|Harbour Street|the Night Train|the Grand Hotel|Cell Nine|the Old Bank",
    ),
    "Space": (
        "Starships of|The Robots of|Signal from|Last Orbit of|Colony on",
        "Mars|Titan|Andromeda|the Red Dwarf|Europa|the Outer Belt",
    ),
    "Cooking": (
        "Cooking with|A Year of|Quick Suppers with|The Big Book of|Baking with",
        "Lemons|Beans|Wild Herbs|Sourdough|Chillies|Apples",
    ),
    "Gardening": ("Growing|Pruning|A Garden of|Planting|Caring for", "Roses|Ferns|Fruit Trees|Dahlias|Climbers|Hedges"),
    "History": (
        "A History of|The Fall of|Daily Life in|The Rise of|The Wars of",
        "Rome|Byzantium|the Incas|Old Egypt|Venice|the Mongols",
    ),
    "Programming": (
        "Learning|Practical|Testing|Mastering|Debugging",
        "Python|SQL|Compilers|Data Pipelines|Networks|Web Servers",
    ),
    "Fantasy": (
        "The Dragon of|The Sword of|A Wizard in|The Elves of|The Curse of",
        "Frostmere|the Glass Tower|the Ember Isles|Thornwood|the Ninth Realm|Mistvale",
    ),
    "Travel": (
        "Walking in|Cycling through|A Week in|By Train across|Hidden",
        "Portugal|Japan|Patagonia|Norway|Morocco|New Zealand",
    ),
}
_USER_COUNT = 3000
_MAX_PURCHASES_PER_USER = 20
_DAY_COUNT = 365
_DAYS_BETWEEN_VOLUMES = 30
_RELEASE_HALF_LIFE_DAYS = 15
_SEQUEL_PROBABILITY = 0.4


def _build_book_table() -> pa.Table:
    books = [
        {"title": f"{prefix} {subject} #{volume}", "genre": genre, "volume": volume}
        for genre, (prefixes, subjects) in _GENRES.items()
        for prefix in prefixes.split("|")
        for volume, subject in enumerate(subjects.split("|"), 1)
    ]
    return pa.Table.from_pylist([{"item_id": index, **book} for index, book in enumerate(books)])


def generate_bookshop(seed: int, end: datetime) -> tuple[pa.Table, pa.Table]:
    """Generate the tables (purchases, books) for the year up to `end`.

    Each user buys mostly from a primary and a secondary genre. Sales of a book decay after its release, and a user
    who has just bought a volume often buys the next.
    """
    rng = np.random.default_rng(seed)
    books = _build_book_table()
    volumes = books["volume"].to_numpy()
    genres = np.unique(books["genre"].to_pylist(), return_inverse=True)[1]
    series = np.cumsum(volumes == 1) - 1
    series_start_days = rng.uniform(-0.8 * _DAY_COUNT, 0.85 * _DAY_COUNT, series[-1] + 1)
    release_days = series_start_days[series] + (volumes - 1) * _DAYS_BETWEEN_VOLUMES
    primary_genres, secondary_genres = rng.integers(len(_GENRES), size=(2, _USER_COUNT, 1))
    genre_weights = 1 + 120 * (primary_genres == genres) + 30 * (secondary_genres == genres)
    affinities = rng.lognormal(0, 0.5, len(books)) * genre_weights  # (users, books)

    visit_days = np.sort(rng.uniform(0, _DAY_COUNT, (_MAX_PURCHASES_PER_USER, _USER_COUNT)), axis=0)
    signup_days = rng.uniform(-_DAY_COUNT, _DAY_COUNT, _USER_COUNT)
    purchase_probabilities = rng.uniform(0.4, 1, _USER_COUNT)
    is_purchase = (visit_days >= signup_days) & (rng.random(visit_days.shape) < purchase_probabilities)
    users = np.arange(_USER_COUNT)
    items = np.zeros(visit_days.shape, np.int64)
    last_items = np.full(_USER_COUNT, len(books) - 1)
    for visit, days in enumerate(visit_days):
        ages = days[:, None] - release_days
        weights = affinities * (ages >= 0) * (1 + 5 * np.exp2(-np.abs(ages) / _RELEASE_HALF_LIFE_DAYS))
        sequels = (last_items + 1) % len(books)
        has_sequel = (volumes[sequels] > 1) & (weights[users, sequels] > 0)
        buys_sequel = has_sequel & (rng.random(_USER_COUNT) < _SEQUEL_PROBABILITY)
        sampled_items = np.argmax(weights / rng.exponential(size=weights.shape), axis=1)
        items[visit] = np.where(buys_sequel, sequels, sampled_items)
        last_items = np.where(is_purchase[visit], items[visit], last_items)
        affinities[is_purchase[visit], last_items[is_purchase[visit]]] = 0

    seconds = (end.timestamp() + (visit_days[is_purchase] - _DAY_COUNT) * 86_400).astype(np.int64)
    purchases = {
        "user_id": [f"reader-{user:04}" for user in np.nonzero(is_purchase)[1]],
        "item_id": items[is_purchase],
        "timestamp": pa.array(seconds, pa.timestamp("s", "UTC")),
    }
    return pa.table(purchases), books

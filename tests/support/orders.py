"""A generated log of baskets over five weeks, and the faults and the real changes that its newest days may have."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa

from tests.support.data import CATEGORY_COUNT, SECONDS_PER_DAY, START_TIMESTAMP

USER_COUNT = 700
ITEM_COUNT = 240
DAY_COUNT = 35
LAST_DAY = 31  # a Thursday


def get_run_date(day):
    return date(2024, 1, 1) + timedelta(day)


def create_rows(users, items, day, hours):
    """Return rows with the ids `U<user>` and `SKU<item>`, at fractional `hours` of `day`."""
    users, items, hours = np.broadcast_arrays(users, items, hours)
    timestamps = START_TIMESTAMP + day * SECONDS_PER_DAY + (hours * 3600).astype(np.int64)
    ids = {"user_id": [f"U{user}" for user in users], "item_id": [f"SKU{item}" for item in items]}
    return pd.DataFrame({**ids, "timestamp": timestamps, "day": day})


def generate_orders(get_basket_count=lambda day: 60, basket_size=4):
    """Generate baskets from 8:00 to 20:00. User u buys items of category u % 4, and item i is in category i % 4."""
    rng = np.random.default_rng(0)
    days = []
    for day in range(DAY_COUNT):
        count = get_basket_count(day)
        users = np.repeat(rng.integers(USER_COUNT, size=count), basket_size)
        ranks = (rng.random(len(users)) ** 1.5 * (ITEM_COUNT // CATEGORY_COUNT)).astype(int)
        hours = np.repeat(rng.uniform(8, 20, count), basket_size)
        days.append(create_rows(users, ranks * CATEGORY_COUNT + users % CATEGORY_COUNT, day, hours))
    return pd.concat([rows for rows in days if len(rows)], ignore_index=True)


ORDERS = generate_orders()


def to_table(rows):
    return pa.Table.from_pandas(rows.drop(columns="day"), preserve_index=False)


def replace_ids(rows, column, change, is_changed=None):
    """Apply `change`, a value or a function of the id, to the rows of the mask `is_changed`, or of `LAST_DAY`."""
    is_changed = rows.day == LAST_DAY if is_changed is None else is_changed
    return rows.assign(
        **{column: rows[column].mask(is_changed, rows[column].map(change) if callable(change) else change)}
    )


def add_rows(rows, users, items, hours=None):
    """Add rows to `LAST_DAY`, by default spread over its business hours."""
    hours = np.linspace(8, 20, len(users), endpoint=False) if hours is None else hours
    return pd.concat([rows, create_rows(users, items, LAST_DAY, hours)], ignore_index=True)


def add_sale(rows):
    """Let 600 known users each buy 3 of 10 items, whatever their category."""
    rng = np.random.default_rng(0)
    items = np.concatenate([100 + rng.permutation(10)[:3] for _ in range(600)])
    return add_rows(rows, np.repeat(np.arange(600), 3), items)

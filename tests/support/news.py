"""A generated log on which the second stage beats the first."""

import numpy as np
import pyarrow as pa

from tests.support.data import SECONDS_PER_DAY, START_TIMESTAMP

USER_COUNT = 300
ITEMS_PER_DAY = 12


def generate_news(day_count=20):
    """Each day has 12 new articles of 4 topics. Odd users read today's of their topic, and even ones read old ones.

    Odd users read daily and even users every third day, so a ranker can tell them apart, and a weighted sum cannot.
    Article i has the topic i % 4, and user u the topic u // 2 % 4.
    """
    rng = np.random.default_rng(0)
    rows = []
    for day in range(day_count):
        for user in range(USER_COUNT):
            if user % 2 or (day + user) % 3 == 0:
                item_day = day - rng.integers(2) if user % 2 else rng.integers(-3, 1)
                item = (item_day + 3) * ITEMS_PER_DAY + 4 * rng.integers(3) + user // 2 % 4
                rows.append((user, item, START_TIMESTAMP + day * SECONDS_PER_DAY + rng.integers(SECONDS_PER_DAY)))
    return pa.table(dict(zip(("user_id", "item_id", "timestamp"), np.array(rows).T, strict=True)))

"""A generated log with timestamps, few users and many items, most of which have one row."""

import numpy as np
import pyarrow as pa

ITEM_COUNT = 500_000
TOPIC_COUNT = 500
TOPICS_PER_USER = 3
USER_COUNT = 5_000
ROW_COUNT = 1_000_000
START_TIMESTAMP = 1_700_000_000
SPAN_SECONDS = 90 * 86_400


def generate_log() -> pa.Table:
    """Generate rows in the users' topics. A topic's rows have each of its items once, and then follow Zipf's law."""
    rng = np.random.default_rng(0)
    users = rng.integers(USER_COUNT, size=ROW_COUNT)
    user_topics = rng.permutation(np.arange(USER_COUNT * TOPICS_PER_USER) % TOPIC_COUNT).reshape(USER_COUNT, -1)
    topics = user_topics[users, rng.integers(TOPICS_PER_USER, size=ROW_COUNT)]
    topic_size = ITEM_COUNT // TOPIC_COUNT
    order = np.argsort(topics, kind="stable")
    positions = np.empty(ROW_COUNT, np.int64)
    positions[order] = np.arange(ROW_COUNT) - np.searchsorted(topics[order], topics[order])
    ranks = np.where(positions < topic_size, positions, (topic_size ** rng.random(ROW_COUNT)).astype(np.int64) - 1)
    timestamps = START_TIMESTAMP + rng.integers(SPAN_SECONDS, size=ROW_COUNT)
    return pa.table({"user_id": users, "item_id": ranks * TOPIC_COUNT + topics, "timestamp": timestamps})

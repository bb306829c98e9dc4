"""A generated grocery log, in which what goes with an item and what a customer buys are known by construction."""

import numpy as np
import pyarrow as pa

from tests.support.data import SECONDS_PER_DAY, START_TIMESTAMP

PAIR_COUNT = 20  # the items 2k and 2k + 1 are always bought together
FIRST_STAPLE = 2 * PAIR_COUNT
STAPLE_COUNT = 10
ITEM_COUNT = FIRST_STAPLE + STAPLE_COUNT


def get_staple(user):
    return FIRST_STAPLE + user % STAPLE_COUNT


def generate_orders(user_count=100, order_count=6, has_staples=True):
    """Generate a daily order for each user, of one new pair and the user's staple. `order` restarts for each user."""
    rng = np.random.default_rng(0)
    rows = [
        {"user_id": user, "item_id": item, "order": order, "timestamp": START_TIMESTAMP + order * SECONDS_PER_DAY}
        for user in range(user_count)
        for order, pair in enumerate(rng.permutation(PAIR_COUNT)[:order_count].tolist())
        for item in (2 * pair, 2 * pair + 1, get_staple(user))[: 2 + has_staples]
    ]
    return pa.Table.from_pylist(rows)


def generate_item_table():
    """Give each item of `generate_orders` its own `kind`. The new items 100 and 101 are like 0, and 102 like 7."""
    kinds = [*range(ITEM_COUNT), 0, 0, 7]
    return pa.table({"item_id": [*range(ITEM_COUNT), 100, 101, 102], "kind": [f"kind {kind}" for kind in kinds]})

"""The reasons for recommendations."""

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import LFM
from tests.support import data
from tests.support.shop_models import SHOP_PAIRS, fit_plain_model


@pytest.mark.parametrize("options", [{}, {"loss": "squared"}, {"loss": "logistic"}], ids=str)
def test_reasons_are_history_items_of_same_category(options):
    model = LFM(factors=8, **options).fit(data.generate_shop())
    history_items = [0, 4, 8, 12, 1, 5, 9, 13]  # of the categories 0 and 1
    history = pa.table({"user_id": [900] * 8, "item_id": history_items})
    rows = data.read_rows(model.explain(history, 24, reasons=2))
    listed_items = data.group_items_by_user(model.recommend(history, 24))[900]
    assert {(row["rank"], row["item_id"]) for row in rows} == set(enumerate(listed_items, 1))
    assert all(row["because_item_id"] in history_items for row in rows)
    top_reasons = [row for row in rows if row["reason_rank"] == 1 and row["item_id"] % 4 < 2]
    assert np.mean([row["because_item_id"] % 4 == row["item_id"] % 4 for row in top_reasons]) > 0.9


def test_support_equals_documented_formula():
    model = fit_plain_model()
    users, items = data.read_factors(model)
    for row in data.read_rows(model.explain(SHOP_PAIRS, 2, reasons=2)):
        user = np.array(users[row["user_id"]][0])
        listed_item = np.array(items[row["item_id"]][0])
        history_item = np.array(items[row["because_item_id"]][0])
        assert row["support"] == pytest.approx(listed_item @ (history_item - (history_item @ user) * user), abs=1e-5)


def test_reasons_identify_transitions_trend_and_repeats():
    rng = np.random.default_rng(0)
    events = []
    for user in range(600):  # each user follows one sequence and repeats one item; item 99 is new and popular
        first_item = 10 * (user % 6)
        first_day = rng.integers(40)
        events += [(user, first_item + step, first_day + 12 * step) for step in range(rng.integers(2, 7))]
        events += [(user, 70 + user % 20, day) for day in range(first_day, 100, 9)]
        events += [(user, 99, 99)] * (user % 3 == 1)
    users, items, days = np.array(events).T
    timestamps = data.START_TIMESTAMP + days * data.SECONDS_PER_DAY + users
    history = pa.table({"user_id": users, "item_id": items, "timestamp": timestamps})
    rows = data.read_rows(
        LFM(factors=8, blend_rerank=False).fit(history).explain(history, 5, reasons=3, exclude_seen=False)
    )
    rows_by_kind = {kind: [row for row in rows if row["because"] == kind] for kind in ("after", "trending", "often")}
    transitions = [row for row in rows_by_kind["after"] if row["item_id"] < 60 and row["reason_rank"] == 1]
    assert np.mean([row["because_item_id"] // 10 == row["item_id"] // 10 for row in transitions]) > 0.8
    assert (99, None) in {(row["item_id"], row["because_item_id"]) for row in rows_by_kind["trending"]}
    repeat_users = {row["user_id"] for row in rows_by_kind["often"] if row["item_id"] == 70 + row["user_id"] % 20}
    assert len(repeat_users) > 500

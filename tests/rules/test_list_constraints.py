"""`recommend.per` and `recommend.cap`."""

from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm_spark import LFM, InputError
from tests.support import data

ITEM_COUNT = 24


@pytest.fixture(scope="module")
def model():
    return LFM(factors=8).fit(data.generate_shop(user_count=60, item_count=ITEM_COUNT, items_per_user=3))


@pytest.fixture(scope="module")
def ranking(model):
    """Every unseen item of every user, best first."""
    return data.group_items_by_user(model.recommend(n=ITEM_COUNT))


def select_greedily(ranked_items, n, brands, cap):
    selected = []
    brand_counts = Counter()
    for item in ranked_items:
        is_capped = cap and brands[item] is not None and brand_counts[brands[item]] >= cap
        if len(selected) < n and not is_capped:
            selected.append(item)
            brand_counts[brands[item]] += 1
    return selected


@settings(max_examples=40)
@given(
    categories=st.lists(st.sets(st.sampled_from("abcd")), min_size=ITEM_COUNT, max_size=ITEM_COUNT),
    brands=st.lists(st.none() | st.integers(0, 3), min_size=ITEM_COUNT - 1, max_size=ITEM_COUNT - 1),
    blocked=st.sets(st.integers(1, ITEM_COUNT - 1), max_size=12),
    n=st.integers(1, 12),
    cap=st.integers(0, 3),
    per=st.booleans(),
)
def test_groups_and_caps_equal_brute_force(model, ranking, categories, brands, blocked, n, cap, per):
    categories = [{"a"}, *categories[1:]]
    brands = [0, *brands]
    items = pa.table({"item_id": range(ITEM_COUNT), "category": list(map("|".join, categories)), "brand": brands})
    options = ({"cap_by": "brand", "cap": cap} if cap else {}) | ({"per": "category"} if per else {})
    blocked_items = pa.table({"item_id": pa.array(blocked, pa.int64())})
    lists = model.recommend(n=n, blocked_items=blocked_items, items=items if options else None, **options)
    actual = {(row["user_id"], row.get("category"), row["rank"]): row["item_id"] for row in data.read_rows(lists)}
    expected = {}
    for user, ranked_items in ranking.items():
        for group in "abcd" if per else [None]:
            candidates = [item for item in ranked_items if item not in blocked and group in (None, *categories[item])]
            selected = select_greedily(candidates, n, brands, cap)
            expected |= {(user, group, rank): item for rank, item in enumerate(selected, 1)}
    assert actual == expected


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"item_id": [1], "kind": ["a"]}, {"per": "category"}, "no column 'category'.*item_id, kind"),
        ({"item_id": [1, 2, 1], "kind": list("abc")}, {"per": "kind"}, "several rows for 1 item"),
        ({"item_id": [999], "kind": ["a"]}, {"per": "kind"}, "No item that may be listed"),
        ({"item_id": [1], "rank": ["a"]}, {"per": "rank"}, "another column of the lists"),
        ({"item_id": [1], "kind": [list(range(10_001))]}, {"per": "kind"}, "limit is 10,000"),
        ({"item_id": [1], "kind": [["a"]]}, {"cap_by": "kind", "cap": 1}, "one text or number"),
        ({"item_id": [1], "kind": ["a"]}, {"cap_by": "kind"}, "go together"),
    ],
)
def test_invalid_constraint_raises_input_error(model, columns, options, message):
    with pytest.raises(InputError, match=message):
        model.recommend(items=pa.table(columns), **options)

"""Any combination of rules equals a brute-force answer, in the table and in `Recommender`."""

import math
import shutil
from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lfm_spark import Recommender
from tests.support import data
from tests.support.news import generate_news

RUN_DATE = date(2024, 1, 20)
NEW_ITEMS = range(1000, 1008)
STORES = ("north", "south", "east")
SHELVES = ("a", "b")
RULE_SETTINGS = {
    "match": st.just("store"),
    "boost": st.just("boost"),
    "only_seen": st.just(True),
    "exclude_seen": st.just(False),
    "cooldown_days": st.integers(1, 3),
    "max_item_age_days": st.sampled_from([20, 35]),
    "new_item_slots": st.integers(1, 3),
    "per": st.just("shelf"),
    "cap": st.integers(1, 3),
    "blocked_items": st.just(True),
}


def generate_tables(log, seed):
    """Return the rows of an item table and of a user table, by id. Some have no store, and some several."""
    rng = np.random.default_rng(seed)
    items = {
        item: {
            "item_id": item,
            "store": [store for store in STORES if rng.random() < 0.5],
            "boost": rng.choice([None, 0.25, 1.0, 8.0]),
            "published": datetime(2024, 1, 21, tzinfo=UTC) - timedelta(days=rng.uniform(-2, 40)),
            "shelf": "|".join(shelf for shelf in SHELVES if rng.random() < 0.7),
            "brand": rng.choice([None, *"vwxyz"]),
            "topic": f"t{item % 4}",
            "size": [rng.normal(), rng.normal()],  # so that no two new items tie
        }
        for item in [*sorted(set(log["item_id"].to_pylist())), *NEW_ITEMS]
    }
    users = {
        user: {"user_id": user, "store": rng.choice([None, "closed", "north|east", *STORES, *STORES])}
        for user in sorted(set(log["user_id"].to_pylist()))[3:]
    }
    return items, users


def write_rows(path, rows_by_id):
    return data.write_parquet(path, pa.Table.from_pylist(list(rows_by_id.values())))


def select_greedily(ranking, n, cap, items, chosen=()):
    chosen = list(chosen)
    for item in ranking:
        brand = items[item]["brand"]
        is_capped = cap and brand and Counter(items[other]["brand"] for other in chosen)[brand] >= cap
        if len(chosen) < n and item not in chosen and not is_capped:
            chosen.append(item)
    return chosen


def is_candidate(item, user, rules, seen, earlier):
    age_days = (datetime(2024, 1, 21, tzinfo=UTC) - item["published"]) / timedelta(1)
    item_id = item["item_id"]
    conditions = {
        "match": bool(set(item["store"]) & set((user.get("store") or "").split("|"))),
        "only_seen": item_id in seen,
        "cooldown_days": all(age > rules.get("cooldown_days", 0) or item_id not in row for age, row in earlier.items()),
        "max_item_age_days": 0 <= age_days <= rules.get("max_item_age_days", 0),
        "new_item_slots": age_days >= 0 or item_id not in NEW_ITEMS,
        "blocked_items": item_id % 7 != 0,
    }
    allows_seen = "only_seen" in rules or "exclude_seen" in rules
    return all(conditions[name] for name in conditions if name in rules) and (allows_seen or item_id not in seen)


def compute_expected_list(scores, candidates, rules, items, n):
    def get_sort_key(item):
        boost = items[item]["boost"] if "boost" in rules else None
        return -(scores[item] + math.log(boost or 1)), item

    ranking = sorted(candidates, key=get_sort_key)
    new_items = [item for item in ranking if item in NEW_ITEMS]
    reserved = select_greedily(new_items, min(rules.get("new_item_slots", 0), n), rules.get("cap"), items)
    return sorted(select_greedily(ranking, n, rules.get("cap"), items, reserved), key=get_sort_key)


@pytest.fixture(scope="module", params=["first stage", "second stage"])
def nights(request, lfm, tmp_path_factory):
    """A log, and its outputs `out` and `shelved`, with lists for `RUN_DATE` and for one and three days earlier."""
    directory = tmp_path_factory.mktemp("nights")
    has_second_stage = request.param == "second stage"
    log = generate_news() if has_second_stage else data.generate_shop()
    input_file = data.write_parquet(directory / "log.parquet", log)
    item_file = write_rows(directory / "items.parquet", generate_tables(log, 0)[0])
    for age, n in ((3, 6), (1, 3), (0, 10)):
        options = ["--input", input_file, "--run-date", RUN_DATE - timedelta(age)]
        sets = [*data.SMALL_MODEL, f"recommend.n={n}", f"blend.rerank={has_second_stage}"]
        lfm("run", *options, "--output", directory / "out", sets=sets)
        options += ["--model", directory / "out" / "model", "--output", directory / "shelved"]
        lfm("recommend", *options, sets=[f"items.path={item_file}", "recommend.per=shelf"])
    shutil.copytree(directory / "out" / "model", directory / "shelved" / "model")
    scorer = Recommender.load(directory / "out" / "model")._snapshot.model.pipeline.ranker.scorer
    assert bool(scorer.reranker_columns) == has_second_stage
    return log, directory


def refresh_lists(lfm, source, output, sets):
    shutil.copytree(source, output)
    options = ["--model", output / "model", "--input", source.parent / "log.parquet", "--output", output]
    lfm("recommend", *options, sets=["gate.max_drop=1", *sets])
    return Recommender.load(output / "model")


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(rules=st.fixed_dictionaries({}, optional=RULE_SETTINGS), seed=st.integers(0, 99), n=st.sampled_from([2, 10]))
def test_table_and_recommender_equal_brute_force(lfm, nights, tmp_path_factory, rules, seed, n):
    log, directory = nights
    tmp_path = tmp_path_factory.mktemp("rules")
    items, users = generate_tables(log, seed)
    # With at most 100 allowed items, all of them are candidates of the second stage.
    allowed_items = list(items)[-100:]
    sets = [
        f"items.path={write_rows(tmp_path / 'items.parquet', items)}",
        f"recommend.allowed_items={data.write_parquet(tmp_path / 'allowed.parquet', item_id=allowed_items)}",
        "items.attributes=topic,size",
    ]
    allows_seen = "only_seen" in rules or "exclude_seen" in rules
    base_sets = [*sets, f"recommend.exclude_seen={not allows_seen}"]
    without_rules = refresh_lists(lfm, directory / "out", tmp_path / "plain", base_sets)
    values = rules | {"blocked_items": data.write_parquet(tmp_path / "blocked.parquet", item_id=range(0, 2000, 7))}
    sets += [f"recommend.{name}={values[name]}" for name in rules]
    sets += ["recommend.cap_by=brand"] * ("cap" in rules)
    sets += [
        f"users.path={write_rows(tmp_path / 'users.parquet', users)}",
        "items.published=published",
        f"recommend.n={n}",
    ]
    source = directory / ("shelved" if "per" in rules else "out")
    recommender = refresh_lists(lfm, source, tmp_path / "out", sets)

    table = defaultdict(list)
    for row in data.read_rows(tmp_path / "out" / "recommendations" / f"run_date={RUN_DATE}"):
        table[row["user_id"], row.get("shelf")].append(row["item_id"])
    histories = data.group_items_by_user(log)
    lists_by_age = {
        age: data.group_items_by_user(source / "recommendations" / f"run_date={RUN_DATE - timedelta(age)}")
        for age in (1, 3)
    }
    for user in range(0, 240, 11):
        scores = dict(without_rules.recommend(user, n=100))
        earlier = {age: lists.get(user, []) for age, lists in lists_by_age.items()}
        candidates = [
            item
            for item in allowed_items
            if is_candidate(items[item], users.get(user, {}), rules, histories[user], earlier)
        ]
        for shelf in SHELVES if "per" in rules else [None]:
            members = [item for item in candidates if not shelf or shelf in items[item]["shelf"]]
            expected = compute_expected_list(scores, members, rules, items, n)
            assert table[user, shelf] == expected
            assert list(dict(recommender.recommend(user, n=n, shelf=shelf))) == expected
            page = allowed_items[user % 3 :: 3]
            remaining = [item for item in members if item in page and item not in expected[:1]]
            actual = recommender.recommend(user, n=n, shelf=shelf, candidates=page, exclude=expected[:1])
            assert list(dict(actual)) == compute_expected_list(scores, remaining, rules, items, n)

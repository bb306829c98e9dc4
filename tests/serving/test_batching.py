"""A batch of requests gives what separate calls give."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark import Recommender
from lfm_spark.ranking.ranker import Ranker
from lfm_spark.serving.recommender import recommend_batch
from tests.support import data
from tests.support.commands import SHOP, run_on_table

ITEM_LISTS = st.lists(st.integers(0, 85), max_size=12)
REQUESTS = st.fixed_dictionaries(
    {"user": st.none() | st.integers(0, 250)},
    optional={
        "n": st.just(2),
        "history": ITEM_LISTS | st.dictionaries(st.integers(0, 85), st.integers(0, 1), max_size=5),
        "candidates": ITEM_LISTS,
        "exclude": ITEM_LISTS,
        "shelf": st.integers(0, 1),
        "match": st.lists(st.integers(0, 3), max_size=2),
    },
)


@pytest.fixture(scope="module")
def recommender(lfm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("batching")
    items = data.write_parquet(
        directory / "items.parquet", item_id=range(80), aisle=[0, 1] * 40, store=[*range(5)] * 16
    )
    users = data.write_parquet(directory / "users.parquet", user_id=range(240), store=[0, 1, 2] * 80)
    rules = [f"items.path={items}", f"users.path={users}", "recommend.per=aisle", "recommend.match=store"]
    options = ["recommend.exclude_seen=false", "experiment.control_fraction=0.2"]
    run_on_table(lfm, directory, SHOP, command="train", sets=[*data.SMALL_MODEL, *rules, *options])
    return Recommender.load(directory / "out" / "model")


@given(st.lists(REQUESTS, max_size=12))
def test_batch_equals_separate_calls(recommender, requests):
    for rows, arguments in zip(recommend_batch(recommender, requests), requests, strict=True):
        expected = recommender.recommend_rows(**arguments)
        assert rows == [row._replace(score=pytest.approx(row.score, abs=1e-4)) for row in expected]


def test_similar_requests_are_ranked_in_one_call(recommender, monkeypatch):
    user_counts = []
    rank_items = Ranker.rank_items

    def record_call(ranker, users, *arguments):
        user_counts.append(len(users.sources))
        return rank_items(ranker, users, *arguments)

    monkeypatch.setattr(Ranker, "rank_items", record_call)
    recommend_batch(recommender, [{"user": 9}, {"user": 4, "n": 2}, {"user": 3, "exclude": [7]}, {"user": 9}])
    assert user_counts == [3, 1]

"""Top-n selection that skips most of a large catalog."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import Recommender
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.kernels.top_k import NO_ITEM, TopKHeap
from lfm_spark.ranking import search_planning
from lfm_spark.retrieval.item_clusters import ClusterCache, build_item_clusters
from lfm_spark.retrieval.scorer import QueryBatch
from tests.support import data
from tests.support.commands import read_model_json

USER_COUNT = 4000
TOPIC_COUNT = 60
TOPIC_SIZE = 150


def generate_log(has_topics=True):
    """Generate 9,000 items, of which a user chooses 12 in one topic, or else in any."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(USER_COUNT), 12)
    topics = users % TOPIC_COUNT if has_topics else rng.integers(TOPIC_COUNT, size=len(users))
    items = topics * TOPIC_SIZE + rng.integers(TOPIC_SIZE, size=len(users))
    timestamps = data.START_TIMESTAMP + rng.integers(30 * data.SECONDS_PER_DAY, size=len(users))
    return pa.table({"user_id": users, "item_id": items, "timestamp": timestamps})


def publish_lists(lfm, directory, log, *sets):
    input_file = data.write_parquet(directory / "log.parquet", log)
    lfm("run", "--input", input_file, "--output", directory, sets=["output.report=false", "train.epochs=8", *sets])
    return data.group_items_by_user(directory / "recommendations")


@pytest.fixture(scope="module")
def output(lfm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    publish_lists(lfm, directory, generate_log())
    return directory


def refresh_lists(lfm, source, target, *sets):
    lfm("recommend", "--model", source / "model", "--input", source / "log.parquet", "--output", target, sets=sets)
    return data.group_items_by_user(target / "recommendations")


def compute_recall(lists, exact_lists):
    return np.mean([item in lists[user] for user, items in exact_lists.items() for item in items])


def search_clusters(margin, k, score_gap=None):
    """Return the filled heap of 6 users, the exact scores, and the number of items scanned.

    User 5 has no embedding. Items below 100 are no candidates, and user 0 excludes the even items.
    """
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(14, 10))[np.arange(700) % 14] + rng.normal(0, 0.2, (700, 10))).astype(np.float32)
    queries = np.column_stack([rng.normal(size=(6, 8)), np.ones(6), np.zeros(6)]).astype(np.float32)
    queries[5] = np.eye(10)[-1]
    sparse_items = np.concatenate([rng.permutation(700)[:40] for _ in range(5)]).astype(np.int32)
    sparse_values = rng.normal(0, 5, 200).astype(np.float32)
    sparse = CsrMatrix(np.array([*range(0, 201, 40), 200]), sparse_items, sparse_values)
    expected = queries @ vectors.T
    expected[np.repeat(np.arange(5), 40), sparse.indices] += sparse.values
    expected[:, :100] = -np.inf
    expected[0, ::2] = -np.inf
    exclusions = (np.array([0, *[350] * 6]), np.arange(0, 700, 2, dtype=np.int32))
    heap = TopKHeap(k, *exclusions)
    cutoff = score_gap and (TopKHeap(3, *exclusions), score_gap)
    clusters = build_item_clusters(vectors, np.arange(100, 700, dtype=np.int32), 1.0)
    return heap, expected, clusters.push_best_items(heap, QueryBatch(queries, sparse, 700), margin, cutoff)


@pytest.mark.parametrize(("margin", "k"), [(100, 20), (1.5, 20), (0, 700)])
def test_cluster_search_equals_the_full_product(margin, k):
    heap, expected, _ = search_clusters(margin, k)
    indptr, items, scores = heap.get_sorted()
    for user, user_scores in enumerate(expected):
        best = np.argsort(-user_scores, kind="stable")[: min(k, np.isfinite(user_scores).sum())]
        assert items[indptr[user] : indptr[user + 1]].tolist() == best.tolist()
        np.testing.assert_allclose(scores[indptr[user] : indptr[user + 1]], user_scores[best], atol=1e-5)


def test_smaller_margin_scans_fewer_items_and_keeps_the_fallback_list_exact():
    heap, expected, scanned_count = search_clusters(0, 20)
    assert scanned_count < search_clusters(100, 20)[2] / 2
    assert set(heap.get_items()[5]) == set(np.argsort(-expected[5])[:20])


def test_score_gap_keeps_exactly_the_items_near_the_best():
    heap, expected, _ = search_clusters(100, 200, score_gap=1.0)
    for items, user_scores in zip(heap.get_items_within_gap(3, 1.0), expected, strict=True):
        assert set(items) - {NO_ITEM} == set(np.flatnonzero(user_scores >= np.sort(user_scores)[-3] - 1))


def test_cached_clusters_follow_new_biases_and_added_items():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(600, 10)).astype(np.float32)
    is_old = np.arange(600) % 7 > 0
    cache = ClusterCache()
    first = cache.get_clusters(pa.array(np.flatnonzero(is_old)), vectors[is_old], 1.0)
    vectors[:, -2] = rng.normal(0, 3, 600)
    clusters = cache.get_clusters(pa.array(np.arange(600)), vectors, 1.0)
    assert np.array_equal(clusters.factors[: is_old.sum()], first.factors)
    queries = np.column_stack([rng.normal(size=(4, 8)), np.ones(4), np.zeros(4)]).astype(np.float32)
    heap = TopKHeap(30, np.zeros(5), np.zeros(0))
    clusters.push_best_items(heap, QueryBatch(queries, None, 600), 100)
    assert np.array_equal(heap.get_sorted()[1].reshape(4, 30), np.argsort(-queries @ vectors.T)[:, :30])


def test_approximate_lists_keep_the_exact_rows(lfm, output, tmp_path, monkeypatch):
    assert read_model_json(output / "model")["search_plan"]["margin"]
    monkeypatch.setattr(search_planning, "MIN_ITEM_COUNT", 10**9)
    exact_lists = refresh_lists(lfm, output, tmp_path)
    assert compute_recall(data.group_items_by_user(output / "recommendations"), exact_lists) >= 0.995


def test_catalog_without_clusters_is_ranked_exactly(lfm, tmp_path):
    publish_lists(lfm, tmp_path, generate_log(has_topics=False), "blend.split=none")
    assert read_model_json(tmp_path / "model")["search_plan"] is None


def test_service_and_refreshes_give_the_published_lists(lfm, output, tmp_path):
    expected = data.group_items_by_user(output / "recommendations")
    recommender = Recommender.load(output / "model")
    assert all(list(dict(recommender.recommend(user))) == expected[user] for user in range(0, USER_COUNT, 9))
    assert refresh_lists(lfm, output, tmp_path / "all") == expected
    user_file = data.write_parquet(tmp_path / "users.parquet", user_id=range(50))
    lists = refresh_lists(lfm, output, tmp_path / "few", f"recommend.users={user_file}")
    assert lists == {user: expected[user] for user in range(50)}


def test_lists_stay_full_and_trending_lists_exact(output):
    recommender = Recommender.load(output / "model")
    exact_recommender = Recommender.load(output / "model")
    snapshot = exact_recommender._snapshot
    pipeline = replace(snapshot.model.pipeline, ranker=snapshot.model.pipeline.ranker._exact_ranker)
    exact_recommender._snapshot = snapshot._replace(model=replace(snapshot.model, pipeline=pipeline))
    for arguments in (
        {"user": 0, "exclude": range(8990)},
        {},
        {"user": 0, "n": 500},
        {"candidates": [8000], "user": 0},
    ):
        actual = dict(recommender.recommend(**arguments))
        expected = dict(exact_recommender.recommend(**arguments))
        assert list(actual) == list(expected) != []
        assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_both_engines_choose_the_same_plan(lfm, output, tmp_path):
    expected = data.group_items_by_user(output / "recommendations")
    assert refresh_lists(lfm, output, tmp_path, "engine=spark") == expected

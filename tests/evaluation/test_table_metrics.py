"""The metrics and splits of the Python API."""

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import ranking_metrics, rating_metrics, split
from tests.support import data


@pytest.fixture(params=["arrow", pytest.param("spark", marks=pytest.mark.slow)])
def create_table(request):
    """Return a factory of Arrow tables, for the embedded engine, or of Spark DataFrames."""
    if request.param == "spark":
        return request.getfixturevalue("frame")
    return lambda **columns: pa.table(columns)


def read_pairs(table):
    return {(row["user_id"], row["item_id"]) for row in data.read_rows(table)}


def test_ranking_metrics_match_worked_example(create_table):
    # a has 4 targets and hits at ranks 1 and 3; b has no hit; c is cold and has no list; d has a list but no test rows
    lists = create_table(user_id=list("aaaabbd"), item_id=[1, 2, 3, 4, 1, 2, 1], score=[4.0, 3, 2, 1, 2, 1, 1])
    test = create_table(user_id=list("aaaaabc"), item_id=[1, 3, 4, 9, 5, 3, 1])  # (a, 5) is a training pair
    train = create_table(user_id=list("abbdddeee"), item_id=[5, 5, 4, 2, 3, 5, 1, 2, 6])
    assert ranking_metrics(lists, test, train, n=3) == pytest.approx(
        {
            "precision_pooled": 2 / 6,
            "precision_per_user": 2 / 9,
            "recall_pooled": 2 / 6,
            "recall_per_user": 0.5 / 3,
            "ndcg": 1.5 / (1.5 + 1 / np.log2(3)) / 3,
            "map": (1 + 2 / 3) / 3 / 3,
            "hit_rate": 1 / 3,
            "coverage": 3 / 6,
            "popularity": (4 * np.log(2) + 2 * np.log(3)) / 6,
            "test_users": 3,
            "users_without_list": 1,
            "cold_users": 1,
            "cold_items": 1,
            "cold_rows": 2,
        }
    )


@pytest.mark.end_to_end
def test_ranking_metrics_match_mllib(spark):
    from pyspark.mllib.evaluation import RankingMetrics

    rng = np.random.default_rng(0)
    cases = [
        (rng.permutation(30)[:10].tolist(), rng.permutation(30)[: rng.integers(1, 15)].tolist()) for _ in range(50)
    ]
    entries = [[{"item": item, "rating": 0.0} for item in listed_items] for listed_items, _ in cases]
    nested_lists = pa.table({"user_id": range(50), "recommendations": entries})
    test_rows = [{"user_id": user, "item_id": item} for user, (_, targets) in enumerate(cases) for item in targets]
    actual = ranking_metrics(nested_lists, pa.Table.from_pylist(test_rows), blocks=3)
    mllib = RankingMetrics(spark.sparkContext.parallelize(cases, 1))
    expected = {
        "precision_per_user": mllib.precisionAt(10),
        "recall_per_user": mllib.recallAt(10),
        "ndcg": mllib.ndcgAt(10),
        "map": mllib.meanAveragePrecisionAt(10),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_lists_need_an_order_column_and_at_most_one_run_date():
    test = pa.table({"user_id": [1], "item_id": [7]})
    lists = {"user_id": [1, 1], "item_id": [7, 8], "rank": [2, 1]}
    metrics = ranking_metrics(pa.table(lists | {"run_date": ["2024-01-01"] * 2}), test)
    assert metrics["ndcg"] == pytest.approx(1 / np.log2(3))
    with pytest.raises(ValueError, match="several run dates"):
        ranking_metrics(pa.table(lists | {"run_date": ["2024-01-01", "2024-01-02"]}), test)
    with pytest.raises(ValueError, match="'rank' or 'score'"):
        ranking_metrics(test, test)


def test_rating_metrics_match_worked_example(create_table):
    table = create_table(rating=[1, 2, 3, None], prediction=[2.0, 5, float("nan"), 1])
    assert rating_metrics(table) == pytest.approx({"rmse": 5**0.5, "mae": 2, "unscored_rows": 2})


@pytest.mark.parametrize(("kind", "test_fraction"), [("random", 0.125), ("kfold", 0.5), ("time", 0.125), ("last", 0.1)])
def test_train_and_test_are_disjoint_when_pairs_repeat(kind, test_fraction):
    table = data.generate_shop()
    folds = split(pa.concat_tables([table, table]), kind, **({"folds": 2} if kind == "kfold" else {}))
    for train, test in folds:
        assert read_pairs(train) ^ read_pairs(test) == read_pairs(table)
        assert len(test) == pytest.approx(2400 * test_fraction, rel=0.15)
    if kind == "time":
        assert max(train["timestamp"].to_pylist()) < min(test["timestamp"].to_pylist())
    if kind == "kfold":
        assert read_pairs(folds[0][1]) == read_pairs(folds[1][0])

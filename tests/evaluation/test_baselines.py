"""The baseline recommenders."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.config.loading import build_settings
from lfm_spark.evaluation.baselines.collaborative_filtering import open_item_cf, open_user_cf
from lfm_spark.evaluation.baselines.mllib import fit_mllib_als
from lfm_spark.evaluation.baselines.popularity import recommend_own_items
from lfm_spark.evaluation.baselines.trending import rank_trending_items
from lfm_spark.evaluation.holdout import Holdout
from tests.support.evaluation import EVENT_ROWS, build_holdouts, build_log_table, load_table, to_events, to_id_pairs


@pytest.mark.parametrize("open_model", [open_user_cf, open_item_cf])
def test_neighborhood_scores_match_dense_computation(embedded, open_model):
    by_item = open_model is open_item_cf
    matrix = (np.random.default_rng(0).random((40, 30)) < 0.3).astype(float)
    vectors = matrix.T if by_item else matrix
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors @ vectors.T - np.eye(len(vectors))
    scores = (matrix @ cosines if by_item else cosines @ matrix) * (1 - matrix)
    table = pa.table({"user_id": np.nonzero(matrix)[0], "item_id": np.nonzero(matrix)[1]})
    settings = build_settings({"train.blocks": 3})
    train = load_table(embedded, table, settings)
    excluded_items = Holdout(train, train.training_data, settings).get_excluded_items()

    with open_model(train.training_data, 100) as model:
        partitions = model.recommend_items(excluded_items, 4).collect()
    assert sum(len(lists.users) for lists in partitions) == 40
    for lists in partitions:
        expected = -np.sort(-scores[lists.users.to_numpy()])[:, :4]
        np.testing.assert_allclose(lists.values.reshape(-1, 4), expected, rtol=1e-4)
    with open_item_cf(train.training_data, 3) as model:
        assert set((model.similarities.toarray() > 0).sum(axis=1)) == {3}


@pytest.mark.slow
def test_mllib_receives_the_training_weights(spark_engine, monkeypatch):
    from pyspark.ml.recommendation import ALS

    table = pa.table({"user_id": [1, 1, 1], "item_id": [1, 2, 2], "event": ["view", "view", "buy"]})
    settings = build_settings({"columns.event": "event", "events.weights.buy": 6})
    monkeypatch.setattr(ALS, "fit", lambda _, frame: sorted((row.item, row.rating) for row in frame.collect()))
    with load_table(spark_engine, table, settings) as history:
        dataset = history.training_data
        ratings = fit_mllib_als(spark_engine, dataset.pairs, dataset.summary.catalog, settings)
    assert ratings == [(0, 1), (1, 3)]  # log2(1 + summed weights)


@given(EVENT_ROWS, st.booleans(), st.integers(1, 8))
def test_own_items_precede_fallback_items(rows, by_count, n):
    events = to_events(rows)
    ranked_items = [3, 0, 6, 1, 5, 2]
    excluded = events.get_seen_pairs()
    expected = []
    for user in events.users.to_pylist():
        timestamps = {item: [row[2] for row in rows if row[:2] == (user, item) and row[3]] for item in ranked_items}
        order = sorted(
            ranked_items, key=lambda item: (-len(timestamps[item]) * by_count, -max(timestamps[item], default=-1))
        )
        expected += [(user, item) for item in order if (user, item) not in to_id_pairs(excluded)][:n]
    assert to_id_pairs(recommend_own_items(events, by_count, pa.array(ranked_items), excluded, n)) == expected


def test_trending_ranks_recent_sales_above_old_sales(embedded):
    sales = [(user + 1000 * day, day // 10, day) for day in range(100) for user in range(30 - day // 5)]
    earlier_sales = [(user, 77, 0) for user, _, day in sales if day > 80]  # so that the late users are not cold
    (holdout,) = build_holdouts(embedded, build_log_table(*sales, *earlier_sales), evaluate__cuts=["2024-04-05"])
    assert holdout.rank_catalog()[0].as_py() in (0, 77)
    assert rank_trending_items(holdout)[0].as_py() == 9

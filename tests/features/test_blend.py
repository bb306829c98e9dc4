"""The item statistics and the ranking features against brute force."""

import itertools
import json
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.data.interactions import Interactions
from lfm_spark.features import builder
from lfm_spark.features.base import FeatureContext, HistoryLinks, RankingFeature, UserBatch
from lfm_spark.features.blend import Blend
from lfm_spark.features.builder import build_blend, compute_item_statistics
from lfm_spark.features.columns import build_feature_columns
from lfm_spark.features.repeats import RepeatFeature
from lfm_spark.features.trend import TrendFeature, compute_trending_scores
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.pipelines.fit import fit_model
from tests.support.blends import build_history, build_small_settings
from tests.support.training import collect_embeddings

USER_COUNT = 25
ITEM_COUNT = 14


def to_dense(matrix, column_count=ITEM_COUNT):
    dense = np.zeros((len(matrix.indptr) - 1, column_count))
    np.add.at(dense, (np.repeat(np.arange(len(dense)), np.diff(matrix.indptr)), matrix.indices), matrix.values)
    return dense


def generate_rows(user_count=USER_COUNT, item_count=ITEM_COUNT):
    """Return (user, item, day) rows with repeated pairs and tied days."""
    rng = np.random.default_rng(0)
    return [
        (user, int(rng.integers(item_count)), int(rng.integers(9)))
        for user in range(user_count)
        for _ in range(1 + user % 13)
    ]


def generate_event_weights():
    return np.random.default_rng(1).choice([1, 3], len(generate_rows())).astype(np.float32)


def enumerate_orders(day_by_item):
    """Return every order of the items that is consistent with their days, oldest first."""
    ties = [[item for item in day_by_item if day_by_item[item] == day] for day in sorted(set(day_by_item.values()))]
    return [
        list(itertools.chain(*permutations)) for permutations in itertools.product(*map(itertools.permutations, ties))
    ]


def compute_pair_weight(pair_events):
    return math.log2(1 + sum(weight for _, weight in pair_events))


def compute_query_and_sparse_scores(blend, context, users):
    sparse_scores = to_dense(blend.compute_sparse_scores(context, users), len(context.items.ids))
    return blend.compute_queries(context, users), sparse_scores


def compute_extended_sparse_scores(blend, context, users, catalog):
    """Return the dense form of the sparse scores, after the catalog has been extended to `catalog`."""
    blend = blend.extend_catalog(catalog)
    items = Embeddings.create_for_items(0, catalog, np.zeros(len(catalog), np.int64))
    context = FeatureContext(blend.statistics, items, context.temperature)
    users = UserBatch(users.positives.reindex_items(catalog), users.factors, blend.statistics)
    return to_dense(blend.compute_sparse_scores(context, users), len(catalog))


def select_user(users, index):
    return UserBatch(users.positives.take_users(np.array([index])), users.factors[[index]], users.statistics)


@pytest.fixture(scope="module")
def events_by_user():
    """The (day, weight) of each event, by user and then by item."""
    events = defaultdict(lambda: defaultdict(list))
    for (user, item, day), weight in zip(generate_rows(), generate_event_weights(), strict=True):
        events[user][item].append((day, weight))
    return events


@pytest.fixture(scope="module")
def history(embedded):
    return build_history(embedded, generate_rows(), partition_count=1, weights=generate_event_weights())


@pytest.fixture(scope="module")
def model(history):
    return fit_model(history, build_small_settings(train__epochs=2))


@pytest.fixture(scope="module")
def blend(model):
    """The model's blend, with a different nonzero value for every weight."""
    names = model.blend.weights
    return replace(model.blend, weights=dict(zip(names, np.linspace(0.3, 1.5, len(names)).tolist(), strict=True)))


@pytest.fixture(scope="module")
def context(model):
    return FeatureContext(model.blend.statistics, model.factors.items, model.factors.hyperparameters.temperature)


@pytest.fixture(scope="module")
def users(history, model):
    events = history.events.collect()[0].reindex_items(model.factors.items.ids)
    return UserBatch(events, collect_embeddings(model.factors)[0].matrix, model.blend.statistics)


def test_statistics_equal_mean_over_all_orders_of_ties(events_by_user, history):
    statistics = compute_item_statistics(history, "time", limits_bursts=False)
    counts = np.zeros((ITEM_COUNT, ITEM_COUNT))
    totals = np.zeros(ITEM_COUNT)
    trend = np.zeros((ITEM_COUNT, 3))
    days = np.array([day for _, _, day in generate_rows()])
    for events_by_item in events_by_user.values():
        pair_weights = {item: compute_pair_weight(events) for item, events in events_by_item.items()}
        orders = enumerate_orders({item: min(events)[0] for item, events in events_by_item.items()})
        for order in orders:
            for (source_step, source), (target_step, target) in itertools.combinations(enumerate(order), 2):
                distance = target_step - source_step
                weight = (
                    (distance <= 8) * 0.75 ** (distance - 1) * math.sqrt(pair_weights[source] * pair_weights[target])
                )
                counts[source, target] += weight / len(orders)
                counts[target, source] += 0.1 * weight / len(orders)
        for item, events in events_by_item.items():
            totals[item] += pair_weights[item]
            trend[item] += pair_weights[item] * 0.5 ** (np.mean(days > max(events)[0]) * np.array([256, 48, 10]))
    totals = totals * 1.1 * sum(0.75**step for step in range(8)) + 5
    expected = counts / totals[:, None] ** 0.65 / totals**0.35
    actual = to_dense(statistics.transitions)
    assert (actual <= expected + 1e-6).all()
    np.testing.assert_allclose(actual, expected, atol=0.006)  # the smallest weights are skipped
    np.testing.assert_allclose(statistics.trend, trend, atol=1e-3)


def compute_features_by_brute_force(events_by_item, user_factors, context):
    """Return one user's (weights, items) feature values."""
    statistics, items, temperature, _ = context
    orders = enumerate_orders({item: max(events)[0] for item, events in events_by_item.items()})
    recency_weights = np.zeros((2, ITEM_COUNT))
    for item, events in events_by_item.items():
        for row, decay in enumerate((0.4, 0.85)):
            mean_decay = np.mean([decay ** order[::-1].index(item) for order in orders])
            recency_weights[row, item] = compute_pair_weight(events) * mean_decay
    recency_weights /= recency_weights.sum(axis=1, keepdims=True)
    repeats = np.zeros((4, ITEM_COUNT))
    for item, events in events_by_item.items():
        count = sum(math.log2(1 + weight) for _, weight in events)
        decayed_count = sum(math.log2(1 + weight) * 0.5 ** ((8 - day) / 8 * 6) for day, weight in events)
        repeats[:, item] = 1, *np.log1p([count, 3 * decayed_count, 20 * recency_weights[1, item]])
    products = np.vstack([user_factors, recency_weights @ items.matrix]) @ items.matrix.T / temperature
    transitions = np.log1p(200 * recency_weights @ to_dense(statistics.transitions))
    return np.vstack([products, np.log(items.counts), np.log1p(statistics.trend.T / 0.3), transitions, repeats])


@pytest.fixture(scope="module")
def expected_features(events_by_user, users, context):
    """(users, weights, items)."""
    return np.array(
        [
            compute_features_by_brute_force(events_by_user[user], users.factors[user], context)
            for user in range(USER_COUNT)
        ]
    )


@pytest.fixture(scope="module")
def expected_scores(blend, expected_features):
    return np.einsum("k,uki->ui", list(blend.weights.values()), expected_features)


@pytest.fixture(scope="module")
def all_pairs(users, context):
    indptr = np.arange(USER_COUNT + 1) * ITEM_COUNT
    return Interactions(0, users.positives.users, context.items.ids, indptr, np.tile(np.arange(ITEM_COUNT), USER_COUNT))


def test_scores_equal_brute_force(blend, context, users, expected_scores):
    queries, sparse_scores = compute_query_and_sparse_scores(blend, context, users)
    actual = queries @ context.items.matrix.T + blend.compute_item_scores(context) + sparse_scores
    np.testing.assert_allclose(actual, expected_scores, atol=1e-3)


def test_features_for_weight_fitting_equal_brute_force(blend, context, users, all_pairs, expected_features):
    actual = (
        build_feature_columns(context, blend.first_stage_features)
        .evaluate_pairs(users, all_pairs)
        .reshape(-1, USER_COUNT, ITEM_COUNT)
    )
    np.testing.assert_allclose(actual.transpose(1, 0, 2), expected_features, atol=1e-3)


def test_explained_parts_add_up_to_scores(blend, context, users, all_pairs, expected_features, expected_scores):
    history = users.history
    row_pairs = [range(*history.indptr[user : user + 2]) for user in all_pairs.user_indices]
    rows = np.repeat(np.arange(len(row_pairs)), list(map(len, row_pairs)))
    links = HistoryLinks(rows, all_pairs.item_indices[rows], np.concatenate(row_pairs))
    explained = np.zeros(len(row_pairs))
    for feature, weights in blend.iterate_features(RankingFeature):
        if (attributions := feature.attribute_to_history(context, history, links, weights)) is not None:
            explained += np.bincount(rows, attributions)
        elif isinstance(feature, RepeatFeature):
            explained += feature.create_support_function(context, weights)(users, all_pairs)
        elif isinstance(feature, TrendFeature):
            explained += np.array(weights) @ feature.evaluate_pairs(context, users, all_pairs)
    remainder = blend.weights["taste"] * expected_features[:, 0] + blend.weights["popularity"] * expected_features[:, 3]
    np.testing.assert_allclose(explained.reshape(USER_COUNT, ITEM_COUNT) + remainder, expected_scores, atol=1e-3)


def test_single_user_scores_equal_batch_scores(blend, context, users):
    expected_queries, expected_sparse = compute_query_and_sparse_scores(blend, context, users)
    for user in range(USER_COUNT):
        queries, sparse_scores = compute_query_and_sparse_scores(blend, context, select_user(users, user))
        assert (queries == expected_queries[user]).all()
        assert (sparse_scores == expected_sparse[user]).all()


def test_empty_histories_give_finite_queries_and_no_sparse_scores(blend, context, users):
    no_events = users.positives.filter_rows(np.zeros(len(users.positives.item_indices), bool))
    users = replace(users, positives=no_events)
    assert not len(blend.compute_sparse_scores(context, users).indices)
    assert np.isfinite(blend.compute_queries(context, users)).all()


def test_sparse_scores_do_not_depend_on_catalog_size(blend, context, users):
    catalog = pa.array(range(5000))  # large enough that the kernels sum in a hash table
    for index in range(USER_COUNT):
        user = select_user(users, index)
        actual = compute_extended_sparse_scores(blend, context, user, catalog)
        assert (actual[:, :ITEM_COUNT] == to_dense(blend.compute_sparse_scores(context, user))).all()
        assert not actual[:, ITEM_COUNT:].any()


def test_blend_survives_storage_round_trip(blend):
    table = blend.to_table()
    metadata = json.loads(json.dumps(blend.to_metadata()))
    restored = Blend.from_table(blend.statistics.ids, table, metadata)
    assert restored.to_table() == table
    assert restored.to_metadata() == blend.to_metadata()


def test_items_added_to_catalog_have_no_transitions_and_lowest_trend(blend, context, users):
    catalog = pa.array(range(-2, 15))
    sparse_scores = compute_extended_sparse_scores(blend, context, users, catalog)
    assert (sparse_scores[:, 2:-1] == to_dense(blend.compute_sparse_scores(context, users))).all()
    assert not sparse_scores[:, [0, 1, -1]].any()
    trending_scores = compute_trending_scores(blend.extend_catalog(catalog).statistics)
    assert trending_scores.min() == trending_scores[0] > 0
    assert trending_scores.max() == 1


def test_transitions_span_eight_steps_in_each_direction(embedded):
    statistics = compute_item_statistics(build_history(embedded, [(0, step, step) for step in range(40)]), "time")
    steps = np.arange(40) - np.arange(40)[:, None]
    counts = np.where(steps > 0, 1, 0.1) * 0.75 ** (abs(steps) - 1.0) * (steps != 0) * (abs(steps) <= 8)
    expected = counts * (counts >= 0.03) / (5 + 1.1 * (1 - 0.75**8) / 0.25)
    np.testing.assert_allclose(to_dense(statistics.transitions, 40), expected, atol=1e-6)


def test_statistics_do_not_depend_on_ids_row_order_or_partitioning(embedded):
    rows = generate_rows(4000, 150) * 4  # enough for the rows of the transition matrix to be pruned
    expected = compute_item_statistics(build_history(embedded, rows, partition_count=1), "time")
    reversed_rows = [(-user, 149 - item, day) for user, item, day in rows[::-1]]
    actual = compute_item_statistics(build_history(embedded, reversed_rows, partition_count=5), "time")
    row_lengths = np.diff(expected.transitions.indptr)
    assert 90 < row_lengths.min() <= row_lengths.max() == 100
    assert (to_dense(actual.transitions, 150)[::-1, ::-1] == to_dense(expected.transitions, 150)).all()
    assert (actual.trend[::-1] == expected.trend).all()


def test_repeated_events_huge_ties_and_null_timestamps_have_bounded_effect(embedded):
    rows = [(user, item, item) for user in range(10) for item in (0, 1)]
    tied_rows = [(98, item, 1) for item in range(5000)]
    null_rows = [(97, 7, None), (97, 8, None), (97, 0, 0)]
    repeated_rows = [(99, 5, 1)] * 5000
    history = build_history(embedded, rows + tied_rows + null_rows + repeated_rows, partition_count=1)
    blend = build_blend(history, "time")
    statistics = blend.statistics
    assert statistics.transitions.indices.tolist() == [1, 0]
    assert compute_trending_scores(statistics).argmax() == 1
    events = history.events.collect()[0].reindex_items(statistics.ids)
    context = FeatureContext(statistics, Embeddings.create_for_items(0, statistics.ids, np.zeros(5000, np.int64)), 1.0)
    users = UserBatch(events, np.zeros((len(events.users), 0), np.float32), statistics)
    assert len(blend.compute_sparse_scores(context, users).indices) < 30


def test_large_log_counts_transitions_on_newest_pairs(embedded, monkeypatch):
    monkeypatch.setattr(builder, "_TRANSITION_PAIRS", 100)
    monkeypatch.setattr(builder, "_TRANSITION_PAIRS_PER_ITEM", 0)
    rows = [(user, step * (1 + user // 400), user + step / 2) for user in range(600) for step in (0, 1)]
    transitions = compute_item_statistics(build_history(embedded, rows), "time").transitions
    assert np.flatnonzero(to_dense(transitions, 3)[0]).tolist() == [2]

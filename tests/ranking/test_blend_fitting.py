"""The lists of fitted blends, on logs whose next events are known by construction."""

from dataclasses import replace

import numpy as np
import pytest

from lfm_spark.features.base import LogProfile
from lfm_spark.features.blend import get_default_weights
from lfm_spark.features.trend import compute_trending_scores
from lfm_spark.pipelines.fit import fit_model
from lfm_spark.ranking.recommend import recommend_items
from lfm_spark.rules.list_rules import ListRules
from lfm_spark.training.trainer import Trainer
from tests.support.blends import build_history, build_small_settings, recommend_lists
from tests.support.training import collect_embeddings, serialize_embeddings


def generate_sequences(user_count=400):
    """Give each user 6 consecutive items modulo 60, so that only their order determines the next one."""
    return [(user, (user * 7 + step) % 60, user % 11 + step) for user in range(user_count) for step in range(6)]


def compute_next_item_accuracy(model):
    return np.mean([items[0] == (user * 7 + 6) % 60 for user, items in recommend_lists(model).items()])


def serialize_factors(factors):
    return serialize_embeddings(*collect_embeddings(factors))


@pytest.mark.parametrize("split", [None, "last"])
def test_blend_continues_sequences(embedded, split):
    model = fit_model(build_history(embedded, generate_sequences()), build_small_settings(blend__split=split))
    assert compute_next_item_accuracy(model) > 0.95
    assert compute_next_item_accuracy(replace(model, blend=None)) < 0.7
    assert collect_embeddings(model.factors)[0].counts.sum() == 2400
    assert len(model.metadata.losses) == model.factors.hyperparameters.epochs == 40  # trained once


def test_trending_item_ranks_high_though_only_validation_rows_have_it(embedded):
    rng = np.random.default_rng(0)
    rows = [(user, int(rng.integers(30)), rng.random() * 99) for user in range(300) for _ in range(6)]
    rows += [(user, 77, 99.5) for user in range(25)]
    model = fit_model(build_history(embedded, rows), build_small_settings())
    assert model.factors.items.ids[int(compute_trending_scores(model.blend.statistics).argmax())].as_py() == 77
    assert np.mean([77 in items[:3] for user, items in recommend_lists(model).items() if user >= 25]) > 0.8


def test_model_that_excludes_seen_items_also_fits_repeat_weights(embedded):
    rng = np.random.default_rng(0)
    rows = [
        (user, user % 50 if rng.random() < 0.5 else int(rng.integers(50)), day + user / 300)
        for user in range(300)
        for day in range(14)
    ]
    model = fit_model(build_history(embedded, rows), build_small_settings())
    assert np.mean([items[0] == user % 50 for user, items in recommend_lists(model, exclude_seen=False).items()]) > 0.9
    assert list(model.blend.select_repeat_entries(model.blend.weights).values()) == [0] * 4
    assert model.blend.repeat_weights != get_default_weights(LogProfile("time", has_repeats=True))


def test_item_in_cart_ranks_above_viewed_item(embedded):
    rows = [(user, (user + step * 9) % 40, day) for user in range(200) for step, day in enumerate([0, 1, 2, 2])]
    event_types = np.tile([0, 0, 1, 2], 200)  # purchase, purchase, view, cart
    weights = np.array([6, 1, 3], np.float32)[event_types]
    history = build_history(embedded, rows, weights=weights, is_seen=event_types == 0)
    lists = recommend_lists(fit_model(history, build_small_settings(columns__event="event", events__seen=["purchase"])))
    assert np.mean([items[0] == (user + 27) % 40 for user, items in lists.items()]) > 0.9
    assert not any(user % 40 in items for user, items in lists.items())


@pytest.mark.parametrize(
    ("overrides", "has_timestamps"),
    [({"blend__split": "none"}, True), ({"train__loss": "logistic"}, True), ({}, False)],
    ids=str,
)
def test_model_without_blend_has_factors_of_plain_training(embedded, overrides, has_timestamps):
    history = build_history(embedded, generate_sequences(), has_timestamps=has_timestamps)
    settings = build_small_settings(train__epochs=3, **overrides)
    model = fit_model(history, settings, validate=True)
    with Trainer(history.training_data) as trainer:
        assert serialize_factors(model.factors) == serialize_factors(trainer.fit(settings))
    assert model.blend is model.metadata.blend is None
    assert model.metadata.validation is None


def test_random_split_ignores_timestamps(embedded):
    settings = build_small_settings(blend__split="random", train__epochs=4)
    actual = fit_model(build_history(embedded, generate_sequences()), settings)
    expected = fit_model(build_history(embedded, generate_sequences(), has_timestamps=False), settings)
    assert actual.blend.to_metadata() == expected.blend.to_metadata()
    assert recommend_lists(actual) == recommend_lists(expected)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([(0, 0, 0)], id="one row"),
        pytest.param([(0, 0, None), (1, 1, None)], id="null timestamps"),
        pytest.param([(user, item, 3) for user in range(50) for item in range(user % 3 + 1)], id="one timestamp"),
        pytest.param(generate_sequences(8), id="few users"),
    ],
)
def test_too_few_rows_keep_default_weights(embedded, rows):
    model = fit_model(build_history(embedded, rows), build_small_settings(train__epochs=2), validate=True)
    assert model.blend.weights == get_default_weights(LogProfile("time"))
    assert model.metadata.validation is None
    with recommend_items(model, None, ListRules()) as recommendations:
        assert all(np.isfinite(lists.values).all() for lists in recommendations.lists.collect())


@pytest.mark.end_to_end
def test_both_engines_fit_same_blend(embedded, spark_engine):
    settings = build_small_settings(train__epochs=2, train__blocks=1, train__tiles=1, train__replicas=1)
    get_cached_rdds = spark_engine.context._jsc.getPersistentRDDs
    cached_before = set(get_cached_rdds())
    rows = generate_sequences() + [(user, item, 20) for user, item, _ in generate_sequences(40)[::6]]
    expected = fit_model(build_history(embedded, rows, partition_count=2), settings, validate=True)
    with fit_model(build_history(spark_engine, rows, partition_count=2), settings, validate=True) as actual:
        assert actual.blend.statistics.to_table() == expected.blend.statistics.to_table()
        assert actual.blend.to_metadata() == expected.blend.to_metadata()
        assert actual.metadata.validation == expected.metadata.validation
        assert serialize_factors(actual.factors) == serialize_factors(expected.factors)
        assert recommend_lists(actual) == recommend_lists(expected)
    assert set(get_cached_rdds()) <= cached_before

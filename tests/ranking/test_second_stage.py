"""The second stage in published lists, under rules, and in every other interface."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import LFM, LFMModel, Recommender, ranking_metrics
from lfm_spark.config.loading import load_settings
from lfm_spark.errors import InputError
from lfm_spark.evaluation.periods import iterate_periods, plan_periods
from lfm_spark.features.reranker import RERANKER
from lfm_spark.pipelines.fit import fit_model
from lfm_spark.ranking.second_stage_fitting import _collect_examples
from lfm_spark.ranking.weight_fitting import RankingExamples
from tests.support import data
from tests.support.blends import FIRST_DAY, MICROSECONDS_PER_DAY, build_history, build_small_settings, recommend_lists
from tests.support.commands import read_model_json, run_on_table
from tests.support.news import USER_COUNT, generate_news

LOG = generate_news(21)
IS_PAST = pc.field("timestamp") < data.START_TIMESTAMP + 20 * data.SECONDS_PER_DAY
PAST = LOG.filter(IS_PAST)
ITEM_IDS = np.unique(PAST["item_id"])
ITEMS = pa.table({"item_id": ITEM_IDS, "topic": ITEM_IDS % 4, "author": ITEM_IDS % 3})


@pytest.fixture(scope="module")
def output_directory(lfm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("news")
    run_on_table(lfm, directory, PAST, sets=["model.factors=8"])
    assert read_model_json(directory / "out" / "model")["blend"]["second_stage"]["method"] == RERANKER
    return directory / "out"


@pytest.fixture(scope="module")
def model(output_directory):
    return LFMModel.load(output_directory / "model", engine="embedded")


def test_second_stage_beats_the_first_on_the_next_day(lfm, output_directory, tmp_path):
    arguments = ("--model", output_directory / "model", "--input", output_directory.parent / "in.parquet")
    lfm("recommend", *arguments, "--output", tmp_path, sets=["blend.rerank=false"])
    first, second = (
        ranking_metrics(pa.Table.from_pylist(data.read_rows(directory / "recommendations")), LOG.filter(~IS_PAST), PAST)
        for directory in (tmp_path, output_directory)
    )
    assert second["ndcg"] > 1.05 * first["ndcg"]
    assert "ranked by the second stage" in (output_directory / "report.html").read_text()


def test_python_service_predictions_and_explanations_agree_with_the_table(output_directory, model):
    expected = data.group_items_by_user(output_directory / "recommendations")
    lists = model.recommend(PAST)
    assert data.group_items_by_user(lists) == expected
    np.testing.assert_allclose(model.transform(lists)["prediction"], lists["score"], atol=1e-4)
    recommender = Recommender.load(output_directory / "model")
    assert {user: list(dict(recommender.recommend(user))) for user in expected} == expected
    explained = data.read_rows(model.explain(reasons=1))
    assert len(explained) > USER_COUNT
    assert all(expected[row["user_id"]][row["rank"] - 1] == row["item_id"] for row in explained)


def test_groups_caps_and_block_lists_filter_the_second_stage_ranking(model):
    ranking = data.group_items_by_user(model.recommend(n=len(ITEM_IDS)))
    blocked = {items[0] for items in ranking.values()}
    lists = model.recommend(n=4, items=ITEMS, per="topic", cap_by="author", cap=1, blocked_items=blocked)
    expected = {}
    for user, items in ranking.items():
        first_by_key = {(item % 4, item % 3): item for item in reversed(items) if item not in blocked}
        selected = [item for item in items if item in first_by_key.values()]
        expected[user] = sorted(selected, key=lambda item: item % 4)
    rows = sorted(data.read_rows(lists), key=lambda row: (row["topic"], row["rank"]))
    assert {user: [row["item_id"] for row in rows if row["user_id"] == user] for user in ranking} == expected


def test_capped_list_is_full_when_the_best_candidates_share_one_value(model):
    authors = pa.table(
        {"item_id": ITEM_IDS, "author": np.maximum(np.abs(ITEM_IDS - 100), 0) * (abs(ITEM_IDS - 100) < 10)}
    )
    lists = data.group_items_by_user(model.recommend(n=6, items=authors, cap_by="author", cap=1))
    assert Counter(map(len, lists.values())) == {6: USER_COUNT}


def test_novelty_is_added_to_the_second_stage_score(model):
    def compute_scores(novelty):
        rows = data.read_rows(model.recommend(n=len(ITEM_IDS), users=[1], novelty=novelty))
        return {row["item_id"]: row["score"] for row in rows}

    popularity = {row["id"]: row["popularity"] for row in data.read_rows(model.item_factors)}
    expected = {item: score - 0.5 * np.log(popularity[item]) for item, score in compute_scores(0).items()}
    assert compute_scores(0.5) == pytest.approx(expected, abs=1e-4)


@pytest.mark.end_to_end
def test_both_engines_publish_identical_reranked_lists(lfm, output_directory, tmp_path):
    run_on_table(lfm, tmp_path, PAST, sets=[*data.SMALL_MODEL, "engine=spark"])
    assert data.read_rows(tmp_path / "out" / "recommendations") == data.read_rows(output_directory / "recommendations")


def to_rows(table):
    days = (table["timestamp"].to_numpy() - data.START_TIMESTAMP) / data.SECONDS_PER_DAY
    return list(zip(table["user_id"].to_pylist(), table["item_id"].to_pylist(), days.tolist(), strict=True))


def test_features_of_a_period_do_not_depend_on_later_rows(embedded):
    rows = to_rows(PAST)
    cutoff = (FIRST_DAY + 16) * MICROSECONDS_PER_DAY
    model = fit_model(build_history(embedded, [row for row in rows if row[2] <= 16]), build_small_settings())
    plan = plan_periods(build_history(embedded, rows), cutoff, MICROSECONDS_PER_DAY, only_seen=False)
    plan = replace(plan, bounds=plan.bounds[1:2])
    start_day, end_day = (bound / MICROSECONDS_PER_DAY - FIRST_DAY for bound in plan.bounds[0])

    def collect_features(log):
        for period in iterate_periods(build_history(embedded, log), cutoff, plan, only_seen=False):
            [batches] = _collect_examples(model, period, [False], 10)
        return RankingExamples.concatenate([examples for examples, _ in batches]).features

    expected = collect_features(rows)
    burst = [(1000 + user, 230, start_day + 0.01) for user in range(50)]
    later_rows = [(user, 231, end_day + 0.01) for user in range(USER_COUNT)]
    assert len(expected) > 30
    assert np.array_equal(collect_features(rows + burst + later_rows), expected)


@pytest.mark.parametrize(("horizon_hours", "expected_hours"), [(24, 24), (1, 8)])
def test_horizon_is_lengthened_while_too_few_users_can_be_scored(embedded, horizon_hours, expected_hours):
    hour = MICROSECONDS_PER_DAY // 24
    cutoff = (FIRST_DAY + 15) * MICROSECONDS_PER_DAY
    plan = plan_periods(build_history(embedded, to_rows(PAST)), cutoff, horizon_hours * hour, only_seen=False)
    assert plan.horizon == expected_hours * hour
    assert {end - start for start, end in plan.bounds[1:-1]} == {plan.horizon}


def test_lists_follow_trending_where_histories_say_nothing(embedded):
    rng = np.random.default_rng(0)
    rows = [(user, int(rng.zipf(1.3) % 500), 3 * rng.random()) for user in range(1500) for _ in range(3)]
    model = fit_model(build_history(embedded, rows), build_small_settings(), validate=True)
    ndcg = model.blend.second_stage.ndcg_by_method
    assert ndcg[model.blend.second_stage.method] >= max(ndcg[name] for name in ndcg if name.startswith("trending"))
    validation = model.metadata.validation
    assert validation.metrics["ndcg"] >= 0.98 * validation.baseline["ndcg"]


@pytest.mark.parametrize("method", ["trending:trend_32", "frequency:had_often"])
def test_chosen_baseline_orders_the_lists(embedded, method):
    rows = [
        (user, item, day + user / 1000)
        for user in range(300)
        for day, item in enumerate([user % 9, user % 7, user % 9, 20 + user % 5] * 3)
    ]
    model = fit_model(build_history(embedded, rows), build_small_settings(recommend__exclude_seen=False))
    stage = model.blend.repeat_second_stage
    blend = replace(model.blend, repeat_second_stage=replace(stage, ndcg_by_method=stage.ndcg_by_method | {method: 2}))
    lists = recommend_lists(replace(model, blend=blend), exclude_seen=False)
    if method.startswith("trending"):
        order = np.argsort(-blend.statistics.activity.horizon_trend[:, -1], kind="stable")[:10]
        assert set(map(tuple, lists.values())) == {tuple(blend.statistics.ids.take(order).to_pylist())}
    else:
        assert all(items[0] == user % 9 for user, items in lists.items())


def test_item_attributes_are_features(tmp_path):
    """A user's items share a brand, but each item has so few users that only its attributes show that."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(2000), 3)
    items = rng.integers(100, size=len(users)) * 10 + users % 10
    items = np.where(np.arange(len(users)) % 3 == 0, 1000 + np.arange(len(users)), items % 120)
    brands = np.zeros(1000 + len(users), int)
    brands[items] = users % 10
    is_first = np.arange(len(users)) % 3 == 0
    days = np.where(is_first, 20 * rng.random(len(users)), 20 + 10 * rng.random(len(users)))
    log = pa.table(
        {"user_id": users, "item_id": items, "timestamp": data.START_TIMESTAMP + days * data.SECONDS_PER_DAY}
    )
    log = log.filter((np.arange(len(users)) % 3 < 2) & (is_first | (users < 1500)))
    path = data.write_parquet(
        tmp_path / "items.parquet", item_id=np.unique(log["item_id"]), brand_id=brands[np.unique(log["item_id"])]
    )

    def compute_precision(model, **options):
        lists = data.group_items_by_user(model.recommend(users=range(1500, 2000), **options))
        return np.mean([brands[item] == user % 10 for user, listed in lists.items() for item in listed])

    LFM(factors=8, items_path=path, item_attributes=["brand_id"]).fit(log).save(tmp_path / "model")
    model = LFMModel.load(tmp_path / "model", engine="embedded")
    assert compute_precision(model) > 0.8 > 0.3 > compute_precision(LFM(factors=8).fit(log))
    assert compute_precision(model, items="", attributes="") == compute_precision(model)  # the model stores them


@pytest.mark.parametrize("horizon", ["7", "0h", "1y", "-1d", "400d", "1 day"])
def test_invalid_horizon_is_rejected(horizon):
    with pytest.raises(InputError, match=r"blend\.horizon cannot be.*such as 30m"):
        load_settings(None, [f"blend.horizon={horizon}"])

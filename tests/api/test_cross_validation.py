"""Tuning with pyspark.ml's `CrossValidator`, and `RankingEvaluator`."""

import pytest
from chispa import assert_df_equality
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

from lfm_spark import LFM, InputError, RankingEvaluator, ranking_metrics, split
from tests.support import data

SHOP = data.generate_shop()


@pytest.mark.slow
def test_cross_validator_tunes_pipeline_that_saves_and_loads(frame, tmp_path):
    df = frame(data.generate_ratings()[0])
    lfm = LFM(feedback="explicit", factors=8)
    grid = ParamGridBuilder().addGrid(lfm.user_reg, [5.0, 0.01]).build()
    search = CrossValidator(
        estimator=Pipeline(stages=[lfm]),
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(labelCol="rating"),
        numFolds=2,
    )
    best = search.fit(df).bestModel
    assert best.stages[0].record.recipe["user_reg"] == 0.01
    best.save(str(tmp_path / "fitted"))
    loaded = PipelineModel.load(str(tmp_path / "fitted"))
    assert_df_equality(loaded.transform(df), best.transform(df), ignore_row_order=True)
    lfm.save(str(tmp_path / "lfm"))
    assert LFM.load(str(tmp_path / "lfm")).settings == lfm.settings


@pytest.mark.end_to_end
def test_ranking_evaluator_matches_ranking_metrics(frame):
    [(train, test)] = split(SHOP)
    model = LFM(factors=8).fit(train)
    expected = ranking_metrics(model.recommend(n=5), test, train, 5)
    scored = model.transform(frame(test)).select("prediction", "item_id", "user_id")
    assert RankingEvaluator(metricName="map", n=5).evaluate(scored) == pytest.approx(expected["map"])
    with pytest.raises(InputError, match="ranking_metrics"):
        RankingEvaluator().evaluate(scored.withColumn("prediction", scored.prediction + 1))


@pytest.mark.slow
def test_cross_validator_selects_better_setting_for_implicit_feedback(shop, tmp_path):
    lfm = LFM(factors=8, timestamp_col="")
    grid = ParamGridBuilder().addGrid(lfm.learning_rate, [1e-6, 2.0]).build()
    validator = CrossValidator(estimator=lfm, estimatorParamMaps=grid, evaluator=RankingEvaluator(n=5), numFolds=2)
    tuned = validator.fit(shop)
    assert tuned.bestModel.record.recipe["learning_rate"] == 2
    assert tuned.avgMetrics[1] > 2 * tuned.avgMetrics[0]
    tuned.save(str(tmp_path / "tuned"))
    assert CrossValidatorModel.load(str(tmp_path / "tuned")).getEvaluator().getN() == 5

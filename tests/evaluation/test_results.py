"""The conclusion of an evaluation."""

import pytest

from lfm_spark.evaluation.results import EvaluationResult


@pytest.mark.parametrize(
    ("ndcg", "margin", "expected_prefix"),
    [
        (0.3, 0.01, "LFM beats the best baseline, Trending, by 50% (NDCG@10 0.3000 against 0.2000;"),
        (0.1, 0.01, "LFM loses to the best baseline, Trending, by 50%"),
        (0.3, 0.11, "LFM and the best baseline, Trending, are too close to call"),
    ],
)
def test_conclusion_uses_best_baseline_and_confidence_interval(ndcg, margin, expected_prefix):
    metrics = {"LFM": {"ndcg": ndcg}, "Most popular": {"ndcg": 0.05}, "Trending": {"ndcg": 0.2}}
    interval = {"difference": ndcg - 0.2, "low": ndcg - 0.2 - margin, "high": ndcg - 0.2 + margin}
    assert EvaluationResult("", 10, metrics, {"Trending": interval}).conclusion.startswith(expected_prefix)

"""The gate's checks of a validation result."""

import json

import pytest

from lfm_spark.config.schema import GateSettings
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.models.validation_result import Estimate, ValidationResult
from lfm_spark.monitoring.model_checks import find_validation_failure
from tests.support.paths import FIXTURE_DIRECTORY


def create_result(value, baseline=0.1, metric="ndcg", **fields):
    defaults = {"protocol": "p", "curve": [], "best_epoch": 1}
    return ValidationResult(metrics={metric: value}, baseline={metric: baseline}, **defaults | fields)


def create_results(*values):
    return [create_result(value) for value in values]


def create_personalization_result(score, error=0.01, **fields):
    return create_result(0.2, split="time", personal=Estimate(score, error), **fields)


def create_sale_result(score_without_surges):
    return create_personalization_result(0.1, personal_without_surges=Estimate(score_without_surges, 0.01))


@pytest.mark.parametrize(
    ("result", "earlier_results", "violated_setting"),
    [
        (create_result(0.08), [], "min_vs_popular"),
        (create_result(0.08, errors={"baseline": 0.005}), [], None),
        (create_result(1.2, 1.0, "rmse"), [], "min_vs_popular"),
        (create_result(1.2, 1.0, "rmse", errors={"baseline": 0.05}), [], None),
        (create_result(0.2, previous={"ndcg": 0.3}), [], "min_vs_previous"),
        (create_result(0.2), create_results(0.3), "min_vs_previous"),
        (create_result(0.2), [create_result(0.3, protocol="other")], None),
        (create_result(0.2), create_results(0.3, 0.3, 0.3, 0.25, 0.24), "min_vs_previous"),  # a gradual decline
        (create_result(0.2), create_results(0.3, 0.3, 0.3, 0.2), None),  # a drop that was already accepted
        (create_result(0.15, 0.05), create_results(0.3), None),  # the baseline fell as much
        (create_result(0.1, split="time"), [create_result(0.3, split="time")], None),
        (create_result(0.08, baseline_name="trending", previous={"ndcg": 0.07}), [], None),
        (create_result(0.08, baseline_name="trending", previous={"ndcg": 0.09}), [], "min_vs_popular"),
        (create_sale_result(0.4), [create_personalization_result(0.4)], None),
        (create_sale_result(0.1), [create_personalization_result(0.4)], "min_vs_previous"),
        (create_personalization_result(0.0), [], None),
        (create_personalization_result(0.1), [create_personalization_result(0.4)], "min_vs_previous"),
        (create_personalization_result(0.1, error=0.08), [create_personalization_result(0.4)], None),
        (create_personalization_result(0.1), [create_personalization_result(score) for score in (0.4, 0.4, 0.1)], None),
    ],
)
def test_failure_reason_names_the_violated_setting(result, earlier_results, violated_setting):
    reason = find_validation_failure(result, earlier_results, GateSettings())
    assert reason is None if violated_setting is None else f"gate.{violated_setting}" in reason


def test_format_1_validation_result_is_comparable():
    stored = json.loads((FIXTURE_DIRECTORY / "format-1/model/model.json").read_text())
    stored["validation"] = {
        "protocol": "p",
        "curve": [[2, 0.3]],
        "best_epoch": 2,
        "metrics": {"ndcg": 0.3},
        "baseline": {"ndcg": 0.1},
        "previous": None,
    }
    earlier_result = ModelMetadata.model_validate(stored).validation
    assert "the previous model" in find_validation_failure(create_result(0.2), [earlier_result], GateSettings())

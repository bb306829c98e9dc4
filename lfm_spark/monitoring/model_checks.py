"""Checks on what a fit measured on its validation rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from lfm_spark.config.schema import GateSettings
from lfm_spark.evaluation.metrics import get_objective_value, get_primary_metric
from lfm_spark.models.validation_result import SIGNIFICANCE_Z, Metrics, ValidationResult
from lfm_spark.monitoring.gate import Gate

T = TypeVar("T")

_BASELINE_LABELS = {"popular": "the most popular items", "trending": "the trending items", "mean": "the mean rating"}


class _Floor(NamedTuple):
    """A reference that the model must reach a fraction of."""

    metrics: Metrics
    standard_error: float  # of the difference from the model's primary metric
    label: str
    setting: str  # the name in `gate` of the fraction
    scale: float = 1  # of the reference's objective value


def check_validation(gate: Gate, result: ValidationResult | None) -> None:
    """Reject a model that fails a quality floor. `result` is None if the fit held out no rows."""
    if result:
        gate.figures["validation"] = result.model_dump()
        if reason := find_validation_failure(result, gate.next_state.validations, gate.limits):
            gate.reject_run(reason)


def find_validation_failure(
    result: ValidationResult, earlier_results: list[ValidationResult], limits: GateSettings
) -> str | None:
    """Return why a model must not be published, or None. `earlier_results` are the recent runs', oldest first.

    A floor fails only if the result is below it by more than sampling error explains.
    """
    metric_failure = _find_metric_failure(result, earlier_results, limits)
    return metric_failure or _find_personalization_failure(result, earlier_results, limits)


def _select_median_run(runs: list[T], get_value: Callable[[T], float], reset_fraction: float) -> T:
    """Return the median of `runs`, oldest first. A run below `reset_fraction` of the median restarts the window."""
    median = runs[0]
    window: list[T] = []
    for run in runs:
        window = [run] if get_value(run) < min(reset_fraction, 1) * get_value(median) else [*window, run]
        median = sorted(window, key=get_value)[(len(window) - 1) // 2]
    return median


def _is_trend_missed_by_previous_model(result: ValidationResult) -> bool:
    """Return whether the previous model does no better against the trending items, so that keeping it gains nothing."""
    if result.baseline_name != "trending" or not result.previous:
        return False
    return get_objective_value(result.previous) <= get_objective_value(result.metrics)


def _iterate_floors(
    result: ValidationResult, earlier_results: list[ValidationResult], limits: GateSettings
) -> Iterator[_Floor]:
    errors = result.errors
    if "min_vs_popular" in limits.model_fields_set or not _is_trend_missed_by_previous_model(result):
        label = _BASELINE_LABELS[result.baseline_name]
        yield _Floor(result.baseline, errors.get("baseline", 0), label, "min_vs_popular")
    comparable = [run for run in earlier_results if run.protocol == result.protocol]
    if result.previous:
        yield _Floor(result.previous, errors.get("previous", 0), "the previous model", "min_vs_previous")
    elif comparable and not (result.split == "time" and "ndcg" in result.metrics):  # which varies with the trend
        median = _select_median_run(comparable, lambda run: get_objective_value(run.metrics), limits.min_vs_previous)
        standard_error = math.hypot(errors.get("metrics", 0), median.errors.get("metrics", 0))
        # If the baseline fell too, the held-out rows are harder to predict, also for the previous models.
        scale = min(get_objective_value(result.baseline) / (get_objective_value(median.baseline) or math.inf), 1) or 1
        yield _Floor(median.metrics, standard_error, "the previous models", "min_vs_previous", scale)


def _find_metric_failure(
    result: ValidationResult, earlier_results: list[ValidationResult], limits: GateSettings
) -> str | None:
    name, value = get_primary_metric(result.metrics)
    for floor in _iterate_floors(result, earlier_results, limits):
        margin = SIGNIFICANCE_Z * floor.standard_error
        best_case = value - margin if name == "rmse" else value + margin
        threshold = getattr(limits, floor.setting) * floor.scale * get_objective_value(floor.metrics)
        if get_objective_value({name: best_case}) < threshold:
            return (
                f"Validation {name} is {value:.4f}, against {get_primary_metric(floor.metrics)[1]:.4f} for "
                f"{floor.label}. Look for a change in the input or the settings, or lower gate.{floor.setting}."
            )
    return None


def _find_personalization_failure(
    result: ValidationResult, earlier_results: list[ValidationResult], limits: GateSettings
) -> str | None:
    """A blend can reach the baseline on trend alone, so permuted ids show only in the personalization score."""
    earlier_scores = [run.personal for run in earlier_results if run.personal and run.split == result.split]
    if not earlier_scores or not result.personal:
        return None
    fraction = limits.min_vs_previous**3  # about half by default: permuted ids score near 0
    median = _select_median_run(earlier_scores, lambda score: score.value, fraction)
    floor = fraction * median.value
    # A sale lowers the score only on its own items, and permuted ids lower it on all.
    own_scores = filter(None, [result.personal, result.personal_without_surges])
    cases = (
        (
            max(own_scores, key=lambda score: score.value + SIGNIFICANCE_Z * score.error),
            "This model",
            "were shuffled between rows",
        ),
        (result.personal_before, "On today's rows, the previous model", "were shuffled, or changed their meaning"),
    )
    for score, subject, cause in cases:
        if score and floor > 0 and score.value + SIGNIFICANCE_Z * math.hypot(score.error, median.error / 2) < floor:
            return (
                f"{subject} tells a user's items from other users' {(1 + score.value) / 2:.0%} of the time, "
                f"against {(1 + median.value) / 2:.0%} in recent runs, where 50% is chance. Look for item ids that "
                f"{cause}; if the change is real, run once with --set gate.min_vs_previous=0."
            )
    return None

"""Evaluation of a model on its validation split: early stopping, and the metrics that the gate checks."""

from __future__ import annotations

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.config.loading import override_settings
from lfm_spark.data.splits import create_random_split, get_timestamps
from lfm_spark.datasets.history import History
from lfm_spark.evaluation.holdout import Holdout
from lfm_spark.evaluation.metrics import get_objective_value, get_primary_metric
from lfm_spark.evaluation.personalization import estimate_personalization
from lfm_spark.evaluation.sampling import sample_test_users
from lfm_spark.evaluation.scoring import MethodScore
from lfm_spark.evaluation.significance import compute_standard_error
from lfm_spark.evaluation.validation_split import MAX_BLEND_USERS, MAX_USERS, ValidationSplit
from lfm_spark.features.trend import compute_trending_scores
from lfm_spark.kernels.hashing import derive_seed
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.factors import Factors
from lfm_spark.models.validation_result import SIGNIFICANCE_Z, Estimate, RepeatCost, ValidationResult
from lfm_spark.ranking.model import TrainedModel

if TYPE_CHECKING:
    from collections.abc import Callable

    from lfm_spark.config.schema import Settings
    from lfm_spark.training.dsgd import DsgdRun

log = logging.getLogger("lfm")

_DEFAULT_CHECK_COUNT = 10  # in a complete schedule, unless `validation.every` is set
_MIN_REPORTED_REPEAT_FRACTION = 0.1
_REPEAT_COST_USER_COUNT = 1000
_MIN_PERSONALIZATION = 0.05  # a score that is significantly lower causes a warning
_UNKNOWN_SCORE = Estimate(0.0, 1.0)


@dataclass(frozen=True)
class PartialTraining:
    """The result of training without the validation rows. The caller releases `factors`."""

    factors: Factors
    epoch: int
    curve: list[tuple[int, float]]  # (epoch, primary metric) of each early stopping check


def train_with_early_stopping(
    training: DsgdRun, holdout: Holdout, create_model: Callable[[Factors], TrainedModel]
) -> PartialTraining:
    """Train until `validation.patience` checks in a row do not improve, and return the factors of the best check.

    With many users, a check exports only the tested users' factors. The others keep those of the last epoch.
    """
    config = holdout.settings.validation
    epoch_count = training.hyperparameters.epochs
    check_interval = config.every or math.ceil(epoch_count / _DEFAULT_CHECK_COUNT)
    exports_all_users = holdout.train.training_data.summary.user_count <= 2 * MAX_USERS
    curve: list[tuple[int, float]] = []
    best_factors: Factors | None = None
    best_epoch = 0
    best_objective = -math.inf
    checks_since_best = 0
    while training.epoch < epoch_count and checks_since_best < config.patience:
        training.advance(min(training.epoch + check_interval, epoch_count))
        factors = training.export_factors(None if exports_all_users else holdout.test.pairs)
        metrics = holdout.compute_metrics(create_model(factors))
        name, value = get_primary_metric(metrics)
        log.info(f"validation after epoch {training.epoch}: {name} {value:.4f}")
        curve.append((training.epoch, value))
        if (objective := get_objective_value(metrics)) >= best_objective:
            if best_factors:
                best_factors.users.release()
            best_factors = factors
            best_epoch = training.epoch
            best_objective = objective
            checks_since_best = 0
        else:
            factors.users.release()
            checks_since_best += 1
    assert best_factors
    log.info(f"epoch {best_epoch} was the best")
    if exports_all_users:
        return PartialTraining(best_factors, best_epoch, curve)
    with best_factors, training.export_factors() as last_factors:
        users = last_factors.users.zip_with(best_factors.users, _overlay_embeddings).cache("factors")
    return PartialTraining(replace(best_factors, users=users), best_epoch, curve)


def _overlay_embeddings(base: Embeddings, overrides: Embeddings) -> Embeddings:
    """Return a copy of `base` with the rows of `overrides` in place of its own."""
    result = base.take_rows(np.arange(len(base.ids)))
    result.copy_from(overrides, accumulator_fraction=1.0)
    return result


def _estimate_previous_personalization(history: History, previous: TrainedModel) -> Estimate | None:
    """Score `previous` on random rows. It may have trained on them, since this only detects reassigned item ids."""
    summary = history.training_data.summary
    if previous.factors.items.ids.type != summary.catalog.ids.type:
        return None
    held_out = create_random_split(0, 0.2, derive_seed(0))
    trained_until = previous.metadata.newest_timestamp
    if trained_until is not None and history.has_timestamps:  # later rows may show a real change in demand
        history = history.map_events(lambda events: events.filter_rows(get_timestamps(events) <= trained_until))
    return estimate_personalization(history, held_out, MAX_BLEND_USERS / summary.user_count, previous.factors.items)


def _format_protocol(settings: Settings, kind: str, *, is_warm_start: bool, is_blended: bool) -> str:
    """Return the text that must be equal for two runs' metrics to be comparable. model.json stores it."""
    config = settings.validation
    sizes = (config.fraction, config.last_n) if config.split == kind else ()
    flags = {"blended": is_blended, "repeats": not settings.recommend.exclude_seen}
    return repr((settings.feedback, kind, *sizes, settings.recommend.n, is_warm_start, *filter(flags.get, flags)))


def _evaluate_baseline(holdout: Holdout, model: TrainedModel, kind: str) -> tuple[str, MethodScore]:
    """Return the name and the score of the baseline for `model` on a split of this `kind`."""
    if model.blend and kind == "time":
        name = "trending"
        score = holdout.evaluate_ranking(holdout.rank_catalog(compute_trending_scores(model.blend.statistics)))
    else:
        name = "popular"
        score = holdout.evaluate_baseline()
    return "mean" if holdout.settings.explicit else name, score


def _measure_repeat_cost(model: TrainedModel, validation_split: ValidationSplit, kind: str) -> RepeatCost | None:
    """Score lists without and with seen items on the same pairs, if a large fraction of those pairs are repeats."""
    holdout = validation_split.get_holdout(kind)
    if not model.blend or not holdout.settings.recommend.exclude_seen:
        return None
    test = validation_split.get_test_set(kind, repeats=True)
    repeat_fraction = 1 - holdout.test.summary.pair_count / max(test.summary.pair_count, 1)
    if repeat_fraction < _MIN_REPORTED_REPEAT_FRACTION:
        return None
    test = sample_test_users(test, _REPEAT_COST_USER_COUNT)
    ndcg, ndcg_with_repeats = (
        replace(holdout, test=test, settings=settings).compute_metrics(model)["ndcg"]
        for settings in (holdout.settings, override_settings(holdout.settings, {"recommend.exclude_seen": False}))
    )
    cost = RepeatCost(repeat_fraction=repeat_fraction, ndcg=ndcg, ndcg_with_repeats=ndcg_with_repeats)
    log.warning(cost.describe_cost())
    return cost


def validate_model(
    model: TrainedModel,
    validation_split: ValidationSplit,
    kind: str,
    partial_training: PartialTraining,
    *,
    earlier_model: TrainedModel | None,
    previous: TrainedModel | None,
) -> ValidationResult:
    """Evaluate `model` and its baseline on the split of this `kind`.

    `earlier_model` must not have been trained on the held-out rows. `previous` may have been.
    """
    holdout = validation_split.get_holdout(kind)
    settings = holdout.settings
    earlier_metrics = None
    with ExitStack() as stack:
        score = stack.enter_context(holdout.evaluate_model(model))
        baseline_name, baseline_score = _evaluate_baseline(holdout, model, kind)
        stack.enter_context(baseline_score)
        errors = {
            "metrics": compute_standard_error([score]).value,
            "baseline": compute_standard_error([score], [baseline_score]).value,
        }
        if earlier_model:
            earlier_score = stack.enter_context(holdout.evaluate_model(earlier_model, trained_on=False))
            earlier_metrics = earlier_score.metrics
            errors["previous"] = compute_standard_error([score], [earlier_score]).value

    personalization = None
    personalization_without_surges = None
    previous_personalization = None
    if not settings.explicit:
        history = validation_split.history
        split = validation_split.plan.splits[kind]
        arguments = (history, split.held_out, split.user_fraction, model.factors.items)
        personalization = estimate_personalization(*arguments)
        if personalization:
            personalization_without_surges = estimate_personalization(*arguments, without_surges=True) or _UNKNOWN_SCORE
        if previous:
            previous_personalization = _estimate_previous_personalization(history, previous)
        if personalization and personalization.value + SIGNIFICANCE_Z * personalization.error < _MIN_PERSONALIZATION:
            log.warning("the model's personalization score is near 0: check that the user and item ids are correct")

    name, value = get_primary_metric(score.metrics)
    baseline_value = get_primary_metric(baseline_score.metrics)[1]
    log.info(f"validation {name} {value:.4f}, against {baseline_value:.4f} for {baseline_name}")
    is_warm_start = earlier_model is not None
    return ValidationResult(
        protocol=_format_protocol(settings, kind, is_warm_start=is_warm_start, is_blended=model.blend is not None),
        curve=partial_training.curve,
        best_epoch=partial_training.epoch,
        metrics=score.metrics,
        baseline=baseline_score.metrics,
        previous=earlier_metrics,
        baseline_name=baseline_name,
        split=kind,
        errors=errors,
        personal=personalization,
        personal_without_surges=personalization_without_surges,
        personal_before=previous_personalization,
        repeat_cost=_measure_repeat_cost(model, validation_split, kind),
    )

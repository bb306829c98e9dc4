"""Fitting a model: a trial without the validation rows, and then training on every row."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from lfm_spark.config.loading import get_explicit_settings, override_settings
from lfm_spark.config.schema import Settings, ValidationSettings
from lfm_spark.config.scopes import list_quality_floors
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.errors import GateError, InputError
from lfm_spark.evaluation.scoring import MIN_USERS
from lfm_spark.evaluation.validation import PartialTraining, train_with_early_stopping, validate_model
from lfm_spark.evaluation.validation_split import ValidationPlan, ValidationSplit, plan_validation
from lfm_spark.features.blend import Blend
from lfm_spark.features.builder import build_blend, compute_item_statistics
from lfm_spark.features.item_attributes import ItemAttributes
from lfm_spark.features.split_choice import resolve_blend_split
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.factors import Factors
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.metadata import IdColumnMetadata, ModelMetadata
from lfm_spark.models.validation_result import ValidationResult
from lfm_spark.pipelines.blend_fit import choose_holdout_fraction, fit_blend_on_split
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.retrieval.item_clusters import ClusterCache
from lfm_spark.storage.output import generate_run_id
from lfm_spark.training.trainer import ResumeState, Trainer

if TYPE_CHECKING:
    from lfm_spark.storage.paths import StoragePath

log = logging.getLogger("lfm")

_TRIAL_EPOCH_FRACTION = 0.5  # without early stopping, the trial trains this fraction of the epochs


class Trial(NamedTuple):
    """The results of training without the validation rows. All are None if no rows were held out."""

    training: PartialTraining | None = None  # None also if the final training cannot continue from it
    blend: Blend | None = None
    validation: ValidationResult | None = None


@dataclass(frozen=True)
class ModelFit:
    """One fit on `history`, or on `samples` whose positives it holds: call `run_trial`, then `finish_training`."""

    history: History
    settings: Settings
    samples: Dataset | None = None
    warm_start: TrainedModel | None = None
    previous: TrainedModel | None = None  # the last published model, which validation compares with
    checkpoints: StoragePath | None = None  # a directory for this fit alone
    is_gated: bool = False  # whether the gate needs a validation result
    attributes: ItemAttributes | None = None  # for the second stage

    @cached_property
    def _blend_split(self) -> str | None:
        split = resolve_blend_split(self.settings, self.history, from_samples=self.samples is not None)
        if split == "last" and not self.settings.blend.split:
            log.info("the users are sessions, so the blend is fitted to predict the next item")
        return split

    @property
    def _stops_early(self) -> bool:
        return self.settings.validation.split != "none"

    @contextmanager
    def run_trial(self) -> Iterator[Trial]:
        """Split, train, fit the blend and validate. The trial's factors are released at the end of the block."""
        blend_split = self._blend_split
        if not (plan := self._plan_validation(blend_split)):
            yield Trial()
            return
        warm_start = self.warm_start if plan.is_warm_start else None
        with ExitStack() as exit_stack:
            with ValidationSplit(self.history, plan, self.settings) as split:
                training = self._train_trial(split, warm_start.factors if warm_start else None)
                model = create_model(exit_stack.enter_context(training.factors), split.train, self.settings)
                model = replace(model, cluster_cache=ClusterCache())
                if blend_split and blend_split in plan.splits:
                    model = replace(
                        model, blend=fit_blend_on_split(model, split, blend_split, self.attributes, warm_start)
                    )
                validation = self._validate_trial(model, split, training, warm_start, blend_split)
            # A cold trial in a warm fit serves only to measure.
            yield Trial(training if warm_start is self.warm_start else None, model.blend, validation)

    def finish_training(self, trial: Trial) -> TrainedModel:
        """Train on every row, and return the model. The caller releases it."""
        settings = self.settings
        initial_factors = self.warm_start.factors if self.warm_start else None
        resume_state = None
        if training := trial.training:
            hyperparameters = training.factors.hyperparameters
            if self._stops_early:  # resuming would train the validation rows only at the lowest learning rates
                epoch_count = _compute_refit_epochs(hyperparameters, training.epoch)
                settings = override_settings(settings, {"train.epochs": epoch_count})
            else:
                initial_factors = training.factors
                resume_state = ResumeState(training.epoch, max(hyperparameters.epochs, training.epoch + 1))
        with Trainer(self.history.training_data, self.samples) as trainer:
            factors = trainer.fit(settings, initial_factors, self.checkpoints, resume_state=resume_state)

        blend_split = self._blend_split
        blend = None
        if blend_split and trial.blend:
            statistics = compute_item_statistics(self.history, blend_split, trial.blend.statistics.horizon)
            blend = replace(trial.blend, statistics=statistics)
        elif blend_split:
            blend = build_blend(self.history, blend_split, self.settings.blend.horizon_microseconds)
        warm_start_from = self.warm_start.metadata.run_id if self.warm_start else None
        return create_model(factors, self.history, self.settings, blend, trial.validation, warm_start_from)

    def _find_requiring_setting(self) -> str | None:
        """Return the key of a setting that makes validation mandatory. Raise InputError if it cannot run."""
        settings = self.settings
        floors = list_quality_floors(settings) if self.is_gated else []
        key = "validation.split" if self._stops_early else next(iter(floors), None)
        if key and self.samples:
            raise InputError(f"{key} needs interactions, not samples. Use --input, or remove the setting.")
        if key and settings.train.solver == "lbfgs":
            raise InputError(f"{key} needs validation, and that needs train.solver=dsgd. Remove one of the two.")
        if settings.validation.split in ("time", "last") and not self.history.has_timestamps:
            raise InputError("validation.split needs times for that split. Set columns.timestamp, or split at random.")
        return key

    def _plan_validation(self, blend_split: str | None) -> ValidationPlan | None:
        """Choose the rows to hold out, if any."""
        settings = self.settings
        requiring_key = self._find_requiring_setting()
        splits = [settings.validation] if self._stops_early else []
        if blend_split and blend_split != settings.validation.split:
            fraction = choose_holdout_fraction(self.history, blend_split, settings)
            splits.append(ValidationSettings.model_validate({"split": blend_split, "fraction": fraction}))
        trained_until: list[int | None] = [None]
        if self.warm_start and self.warm_start.metadata.newest_timestamp is not None and self.history.has_timestamps:
            trained_until.insert(0, self.warm_start.metadata.newest_timestamp)

        plan = plan_validation(self.history, splits, settings, trained_until) if splits else None
        if requiring_key and not plan and not self._stops_early:
            plan = plan_validation(self.history, [ValidationSettings(split="random")], settings, trained_until)
        if requiring_key and not plan:
            remedy = "Raise validation.fraction" if self._stops_early else "Give more rows"
            raise GateError(
                f"Validation cannot run: fewer than {MIN_USERS} users have rows to hold out, and {requiring_key} asks "
                f"for it. {remedy}, or remove {requiring_key}."
            )
        if blend_split and not (plan and blend_split in plan.splits):
            log.info(f"the blend keeps its fixed weights: fewer than {MIN_USERS} users have rows to fit them on")
        if plan and self.warm_start and not plan.is_warm_start:
            log.info("too few rows are known to be new since the previous model, so a cold start is measured")
        return plan

    def _train_trial(self, split: ValidationSplit, warm_start: Factors | None) -> PartialTraining:
        summary = self.history.training_data.summary  # the epoch count follows the size of the complete data
        epoch_count = resolve_hyperparameters(self.settings, summary, warm_start is not None).epochs
        settings = override_settings(self.settings, {"train.epochs": epoch_count})
        with Trainer(split.train.training_data) as trainer:
            if not self._stops_early:
                stop_epoch = max(round(epoch_count * _TRIAL_EPOCH_FRACTION), 1)
                return PartialTraining(trainer.fit(settings, warm_start, self.checkpoints, stop_epoch), stop_epoch, [])
            # These checkpoints cover a lost executor. They lack the validation curve, so a new run starts over.
            checkpoints = self.checkpoints / "validation" if self.checkpoints else None
            if checkpoints:
                checkpoints.delete()
            return train_with_early_stopping(
                trainer.start_run(settings, warm_start, checkpoints),
                split.get_holdout(self.settings.validation.split),
                lambda factors: create_model(factors, split.train, self.settings),
            )

    def _validate_trial(
        self,
        model: TrainedModel,
        split: ValidationSplit,
        training: PartialTraining,
        warm_start: TrainedModel | None,
        blend_split: str | None,
    ) -> ValidationResult | None:
        if not (self.is_gated or self._stops_early):
            return None
        kind = next(iter(split.plan.splits))
        if kind != blend_split:  # a blend that is fitted to one kind of split says nothing about another
            model = replace(model, blend=None)
            warm_start = warm_start and replace(warm_start, blend=None)
        previous = self.previous or self.warm_start
        return validate_model(model, split, kind, training, earlier_model=warm_start, previous=previous)


def fit_model(
    history: History,
    settings: Settings,
    *,
    warm_start: TrainedModel | None = None,
    previous: TrainedModel | None = None,
    checkpoints: StoragePath | None = None,
    validate: bool = False,
    attributes: ItemAttributes | None = None,
) -> TrainedModel:
    """Run both steps of a `ModelFit`, with no gate between them. The caller releases the model."""
    fit = ModelFit(history, settings, None, warm_start, previous, checkpoints, is_gated=validate, attributes=attributes)
    with fit.run_trial() as trial:
        return fit.finish_training(trial)


def _compute_refit_epochs(hyperparameters: Hyperparameters, best_epoch: int) -> int:
    """Return the length of a complete schedule whose learning rates sum to those of the epochs before `best_epoch`.

    Adaptive rates fall linearly to 0, so n epochs sum to (n + 1) / 2 times the initial rate. Plain rates do not
    depend on the schedule's length.
    """
    if not hyperparameters.adaptive:
        return best_epoch
    return round(2 * sum(map(hyperparameters.get_learning_rate, range(best_epoch))) / hyperparameters.learning_rate) - 1


def create_model(
    factors: Factors,
    history: History,
    settings: Settings,
    blend: Blend | None = None,
    validation: ValidationResult | None = None,
    warm_start_from: str | None = None,
) -> TrainedModel:
    """Return the model of `factors`, which were trained on `history`, with new metadata."""
    summary = history.training_data.summary
    user, item = (IdColumnMetadata(name=column.name, type=column.type_name) for column in history.ids)
    metadata = ModelMetadata(
        run_id=generate_run_id(),
        warm_start_from=warm_start_from,
        settings=get_explicit_settings(settings),
        recipe=factors.hyperparameters._asdict(),
        grid=factors.grid._asdict(),
        user=user,
        item=item,
        rating_range=(summary.min_value, summary.max_value) if settings.explicit else None,
        rows=history.row_counts,
        pairs=summary.pair_count,
        users=summary.user_count,
        items=len(factors.items.ids),
        newest_timestamp=history.max_timestamp,
        window_start=history.window_start,
        input_versions=history.versions,
        input_profile=history.profile,
        losses=factors.losses,
        blend=blend.to_metadata() if blend else None,
        validation=validation,
    )
    return TrainedModel(factors, metadata, blend, history)

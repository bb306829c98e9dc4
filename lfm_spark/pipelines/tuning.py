"""Hyperparameter search on one validation split, which is loaded and partitioned into blocks once."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lfm_spark.config.loading import override_settings
from lfm_spark.config.schema import Settings
from lfm_spark.errors import DivergedError, InputError
from lfm_spark.evaluation.holdout import Holdout
from lfm_spark.evaluation.metrics import get_objective_value, get_primary_metric
from lfm_spark.models.losses import get_loss
from lfm_spark.models.losses.base import SearchRange
from lfm_spark.models.validation_result import Metrics
from lfm_spark.pipelines.fit import create_model
from lfm_spark.training.calibration import calibrate_hyperparameters
from lfm_spark.training.trainer import Trainer

log = logging.getLogger("lfm")


class TrialResult(NamedTuple):
    overrides: dict[str, Any]  # by dotted setting key
    metrics: Metrics


@dataclass
class TrialRunner:
    """Each trial trains factors with `trainer`, and scores them on `holdout` without a blend."""

    trainer: Trainer
    holdout: Holdout
    settings: Settings
    results: list[TrialResult] = field(default_factory=list, init=False)
    # The first trial's grid, which the later trials keep so that they can reuse its blocks.
    _grid_overrides: dict[str, int] = field(default_factory=dict, init=False)

    def run_trial(self, overrides: dict[str, Any]) -> Metrics:
        """Train and evaluate with `overrides` applied to the settings, and append to `results`."""
        settings = override_settings(self.settings, self._grid_overrides | overrides)
        start_time = time.monotonic()
        with create_model(self.trainer.fit(settings), self.holdout.train, settings) as model:
            fit_seconds = time.monotonic() - start_time
            grid = model.factors.grid
            metrics = replace(self.holdout, settings=settings).compute_metrics(model) | {"fit_seconds": fit_seconds}
        if settings.train.solver == "dsgd":
            self._grid_overrides = {
                "train.replicas": grid.replicas,
                "train.blocks": grid.blocks,
                "train.tiles": grid.tiles,
            }
        self.results.append(TrialResult(overrides, metrics))
        name, value = get_primary_metric(metrics)
        log.info(f"trial {len(self.results)}: {name} {value:.4f} with {overrides}")
        return metrics

    def _build_search_space(self) -> dict[str, SearchRange]:
        """Return the range of each setting to search."""
        hyperparameters = calibrate_hyperparameters(self.trainer.data, self.settings)
        space = {"model.factors": SearchRange.from_bounds(hyperparameters.factors, 16, 256)}
        if hyperparameters.solver == "dsgd":
            space["train.learning_rate"] = SearchRange.from_factor(hyperparameters.learning_rate, 4)
        return space | get_loss(hyperparameters).get_search_space()

    def search_settings(self) -> dict[str, Any]:
        """Return the best overrides that Optuna finds. The first trial uses the initial settings, as a lower bound."""
        try:
            import optuna
        except ImportError:
            raise InputError("`lfm tune` needs Optuna. Install lfm-spark with its `tune` extra.") from None
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        space = self._build_search_space()

        def compute_objective(trial: optuna.Trial) -> float:
            overrides: dict[str, Any] = {}
            for key, (_, low, high) in space.items():
                if key in ("model.factors", "negatives.per_batch"):
                    overrides[key] = trial.suggest_int(key, int(low), int(high), log=True)
                else:
                    overrides[key] = float(f"{trial.suggest_float(key, low, high, log=True):.3g}")
            if trial.number:  # each factor count compiles a kernel, and multiples of 16 run fastest
                overrides["model.factors"] = max(round(overrides["model.factors"] / 16), 1) * 16
            return get_objective_value(self.run_trial(overrides))

        sampler = optuna.samplers.TPESampler(seed=self.settings.seed, n_startup_trials=6)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.enqueue_trial({key: initial for key, (initial, _, _) in space.items()})
        study.optimize(compute_objective, n_trials=self.settings.tune.trials, catch=(DivergedError,))
        if not self.results:
            raise DivergedError("Every trial diverged. Start from a lower train.learning_rate.")
        return max(self.results, key=lambda result: get_objective_value(result.metrics)).overrides

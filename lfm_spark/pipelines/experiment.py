"""Evaluation of several methods on the same folds."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from lfm_spark.config.loading import override_settings
from lfm_spark.engines.selection import require_spark
from lfm_spark.errors import InputError
from lfm_spark.evaluation.baselines.trending import evaluate_own_items, rank_trending_items
from lfm_spark.evaluation.holdout import Holdout, disable_novelty
from lfm_spark.evaluation.results import METHOD_LABELS, EvaluationResult
from lfm_spark.evaluation.scoring import MethodScore, count_cold_start
from lfm_spark.evaluation.significance import compute_paired_difference
from lfm_spark.features.item_attributes import ItemAttributes
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.factors import Factors
from lfm_spark.models.grid import Grid
from lfm_spark.models.losses.pointwise import to_plain_inner_product
from lfm_spark.models.validation_result import Metrics
from lfm_spark.pipelines.fit import create_model, fit_model
from lfm_spark.ranking.model import TrainedModel

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.ranking.recommend import Recommendations

log = logging.getLogger("lfm")

CHEAP_BASELINES = ("popular", "trending", "buy_again", "recent")


def get_skip_reason(method: str, settings: Settings, is_temporal: bool) -> str | None:
    """Return why `method` does not apply, or None. `is_temporal` means that test rows are later than training rows."""
    allows_repeats = not settings.recommend.exclude_seen
    if settings.explicit and method not in ("lfm", "popular", "als"):
        return "it predicts no ratings"
    if method in ("trending", "recent") and not is_temporal:
        return "it needs timestamps, and a split that is not random"
    if method == "buy_again" and not allows_repeats:
        return "it needs recommend.exclude_seen=false"
    if method == "recent" and not allows_repeats and settings.events.seen is None:
        return "it needs recommend.exclude_seen=false, or events.seen"
    return None


def _add_costs(score: MethodScore, fit_seconds: float | None, size_bytes: int) -> MethodScore:
    timing = {} if fit_seconds is None else {"fit_seconds": fit_seconds}
    return replace(score, metrics=score.metrics | timing | {"model_mb": size_bytes / 1e6})


def _compute_model_size(model: TrainedModel) -> int:
    """Return the size in bytes of the arrays that scoring needs."""
    vector_bytes = (model.metadata.users + model.metadata.items) * (model.factors.hyperparameters.factors + 1) * 4
    return vector_bytes + (int(model.blend.to_table().nbytes) if model.blend else 0)


@dataclass
class Fold:
    """Evaluates methods on one holdout."""

    holdout: Holdout
    is_temporal: bool
    exit_stack: ExitStack  # releases the fitted model and its recommendations
    stored_model: TrainedModel | None = None  # evaluated as "lfm" instead of a new fit
    attributes: ItemAttributes | None = None  # for a new fit
    fitted_model: TrainedModel | None = field(default=None, init=False)

    @property
    def model(self) -> TrainedModel | None:
        """The model of the method "lfm". Without `stored_model`, it is None until that method is evaluated."""
        return self.stored_model or self.fitted_model

    @cached_property
    def recommendations(self) -> Recommendations:
        """The lists of `model`, generated once for both the metrics and the report."""
        assert self.model
        recommendations = self.holdout.recommend_items(self.model, trained_on=not self.stored_model)
        return self.exit_stack.enter_context(recommendations)

    @cached_property
    def _ranked_items(self) -> pa.Array:
        return rank_trending_items(self.holdout) if self.is_temporal else self.holdout.rank_catalog()

    def evaluate_method(self, method: str) -> MethodScore | None:
        """Return the score of `method`, or None if the data exceed its size limit."""
        match method:
            case "lfm":
                return self._evaluate_lfm()
            case "time_blind":
                return self._evaluate_without_blend()
            case "als":
                return self._evaluate_als()
            case "usercf" | "itemcf":
                return self._evaluate_neighborhood_model(method)
            case "buy_again" | "recent":
                return evaluate_own_items(self.holdout, self._ranked_items, by_count=method == "buy_again")
            case "trending":
                return self.holdout.evaluate_ranking(self._ranked_items)
            case _:
                return self.holdout.evaluate_baseline()

    def _evaluate_lfm(self) -> MethodScore:
        holdout = self.holdout
        fit_seconds = None
        if not self.stored_model:
            start_time = time.monotonic()
            self.fitted_model = self.exit_stack.enter_context(
                fit_model(holdout.train, holdout.settings, attributes=self.attributes)
            )
            fit_seconds = time.monotonic() - start_time
        assert self.model
        if holdout.settings.explicit:
            score = holdout.evaluate_model(self.model)
        else:
            score = holdout.evaluate_lists(self.recommendations.lists)
        return _add_costs(score, fit_seconds, _compute_model_size(self.model))

    def _evaluate_without_blend(self) -> MethodScore:
        with fit_model(self.holdout.train, override_settings(self.holdout.settings, {"blend.split": "none"})) as model:
            return self.holdout.evaluate_model(model)

    def _evaluate_als(self) -> MethodScore:
        from lfm_spark.evaluation.baselines.mllib import fit_mllib_als, read_mllib_embeddings

        settings = self.holdout.settings
        data = self.holdout.train.training_data
        catalog = data.summary.catalog
        engine = require_spark(data.engine, "MLlib ALS")
        start_time = time.monotonic()
        als_model = fit_mllib_als(engine, data.pairs, catalog, settings)
        fit_seconds = time.monotonic() - start_time
        users, items = read_mllib_embeddings(engine, als_model, data.pairs, catalog)
        hyperparameters = to_plain_inner_product(resolve_hyperparameters(settings, data.summary))
        factors = Factors(engine, data.ids, users, items, hyperparameters, Grid(1, 1, data.partition_count), losses=[])
        size_bytes = (data.summary.user_count + len(catalog)) * hyperparameters.factors * 4
        holdout = replace(self.holdout, settings=disable_novelty(settings))
        with create_model(factors, holdout.train, holdout.settings) as model:
            return _add_costs(holdout.evaluate_model(model), fit_seconds, size_bytes)

    def _evaluate_neighborhood_model(self, method: str) -> MethodScore | None:
        from lfm_spark.evaluation.baselines.collaborative_filtering import (
            find_size_violation,
            open_item_cf,
            open_user_cf,
        )

        holdout = self.holdout
        data = holdout.train.training_data
        config = holdout.settings.compare
        by_item = method == "itemcf"
        if reason := find_size_violation(data, by_item):
            log.warning(f"{METHOD_LABELS[method]} is skipped: {reason}")
            return None
        neighbor_count = config.item_neighbours if by_item else config.user_neighbours
        start_time = time.monotonic()
        with open_item_cf(data, neighbor_count) if by_item else open_user_cf(data, neighbor_count) as model:
            fit_seconds = time.monotonic() - start_time
            lists = model.recommend_items(holdout.get_excluded_items(), holdout.settings.recommend.n)
            return _add_costs(holdout.evaluate_lists(lists), fit_seconds, model.size_bytes)


def _average_metrics(folds: Sequence[Mapping[str, float]]) -> Metrics:
    """Average each metric over the folds that have it."""
    names = dict.fromkeys(name for fold in folds for name in fold)
    return {name: statistics.mean(fold[name] for fold in folds if name in fold) for name in names}


@dataclass
class Experiment:
    """Accumulates each method's score on each fold."""

    settings: Settings
    time_stage: Callable[[str], AbstractContextManager[None]]  # times a method under its label
    exit_stack: ExitStack  # releases the scores
    _scores: dict[str, list[MethodScore]] = field(default_factory=dict, init=False)  # by label
    _test_counts: list[Mapping[str, float]] = field(default_factory=list, init=False)  # of each fold
    _separates_cold_users: bool = field(default=False, init=False)

    def add_score(self, label: str, score: MethodScore) -> None:
        """Record a method's score on the current fold, and take ownership of it."""
        self._scores.setdefault(label, []).append(self.exit_stack.enter_context(score))

    def evaluate_fold(self, fold: Fold, methods: Sequence[str]) -> None:
        """Evaluate `methods` on the next fold."""
        holdout = fold.holdout
        summary = holdout.test.summary
        cold_counts = count_cold_start(holdout.train, holdout.test)
        self._test_counts.append(cold_counts | {"test_rows": summary.pair_count, "test_users": summary.user_count})
        self._separates_cold_users = holdout.separates_cold_users
        if holdout.separates_cold_users and cold_counts["cold_users"] == summary.user_count:
            raise InputError(
                "No user has rows on both sides of the cut, so there is no list to test. Cut elsewhere with "
                "evaluate.cuts, or set evaluate.split=last."
            )
        for method in methods:
            label = METHOD_LABELS["mean" if method == "popular" and self.settings.explicit else method]
            with self.time_stage(label):
                if score := fold.evaluate_method(method):
                    self.add_score(label, score)

    @property
    def fold_metrics(self) -> dict[str, list[Metrics]]:
        return {label: [score.metrics for score in scores] for label, scores in self._scores.items()}

    @property
    def mean_test_counts(self) -> Metrics:
        """The size of a test set and its cold-start counts, averaged over the folds."""
        return _average_metrics(self._test_counts)

    def _describe_scored_users(self) -> str:
        user_count = self.mean_test_counts["test_users"]
        cold_count = self.mean_test_counts["cold_users"]
        if not cold_count:
            return f"Users scored: {user_count:,.0f}."
        if self._separates_cold_users:
            returning_count = user_count - cold_count
            return f"Users scored: {returning_count:,.0f} returning, and apart from them {cold_count:,.0f} new (cold)."
        return f"Users scored: {user_count:,.0f}, including {cold_count:,.0f} with no training rows."

    def compute_result(self, split_description: str) -> EvaluationResult:
        """Average the folds, with LFM or else the given lists first. A method that skipped a fold is omitted."""
        labels = [label for label, scores in self._scores.items() if len(scores) == len(self._test_counts)]
        labels.sort(key=lambda label: (label != METHOD_LABELS["lfm"], label != METHOD_LABELS["given"]))
        metrics = {label: _average_metrics(self.fold_metrics[label]) for label in labels}
        differences = {
            label: compute_paired_difference(self._scores[labels[0]], self._scores[label])
            for label in labels[1:]
            if ("rmse" in metrics[label]) == ("rmse" in metrics[labels[0]])
        }
        description = f"{split_description} {self._describe_scored_users()}"
        return EvaluationResult(description, self.settings.recommend.n, metrics, differences)

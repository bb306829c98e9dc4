"""Fitting both stages of a blend on the rows that a trial held out."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from lfm_spark.data.splits import TimeSplit
from lfm_spark.datasets.history import History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_extent, get_timestamp_quantile
from lfm_spark.evaluation.holdout import has_only_seen_targets
from lfm_spark.evaluation.periods import iterate_periods, plan_periods
from lfm_spark.evaluation.sampling import sample_test_users
from lfm_spark.evaluation.validation_split import MAX_BLEND_USERS, MAX_TIME_FRACTION, ValidationSplit
from lfm_spark.features.blend import Blend
from lfm_spark.features.builder import build_blend
from lfm_spark.features.item_attributes import ItemAttributes
from lfm_spark.ranking.blend_fitting import PairCollection, fit_blend
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.ranking.second_stage_fitting import FittingPeriod, add_second_stages

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")

_ROW_FRACTIONS = {"time": 0.06, "last": 0.25, "random": 0.1}  # for "last", of the rows whose sessions are used


def choose_holdout_fraction(history: History, kind: str, settings: Settings) -> float:
    """Return the fraction of the rows to fit the blend on. A split by time covers the second stage's periods."""
    fraction = _ROW_FRACTIONS[kind]
    if kind != "time" or not settings.blend.rerank or not (row_count := get_timestamp_extent(history).row_count):
        return fraction
    cutoff = get_timestamp_quantile(history, 1 - MAX_TIME_FRACTION)
    plan = plan_periods(history, cutoff, settings.blend.horizon_microseconds, has_only_seen_targets(history, settings))
    if not plan.bounds:
        return fraction
    period_rows = get_timestamp_extent(replace(history, window_start=plan.bounds[-1][0] + 1)).row_count
    return min(max(fraction, period_rows / row_count), MAX_TIME_FRACTION)


def _get_reusable_blend(warm_start: TrainedModel | None, kind: str, settings: Settings) -> Blend | None:
    """Return the blend of `warm_start` if it was fitted for the same split and `blend.horizon`."""
    if not (warm_start and warm_start.blend and warm_start.blend.statistics.split == kind):
        return None
    horizon = warm_start.metadata.settings.get("blend.horizon", type(settings.blend)().horizon)
    return warm_start.blend if horizon == settings.blend.horizon else None


def fit_blend_on_split(
    model: TrainedModel,
    split: ValidationSplit,
    kind: str,
    attributes: ItemAttributes | None,
    warm_start: TrainedModel | None,
) -> Blend:
    """Return a blend for `model`, which was trained on `split.train`. The second stage continues from `warm_start`."""
    settings = split.settings
    previous = _get_reusable_blend(warm_start, kind, settings)
    horizon = previous.statistics.horizon if previous else settings.blend.horizon_microseconds
    has_second_stage = settings.blend.rerank and kind != "random"
    held_out = split.plan.splits[kind].held_out
    periods: Iterable[FittingPeriod] = ()
    if has_second_stage and isinstance(held_out, TimeSplit):
        plan = plan_periods(split.history, held_out.cutoff, horizon, split.only_seen)
        horizon = plan.horizon
        periods = iterate_periods(split.history, held_out.cutoff, plan, split.only_seen)
    elif has_second_stage:
        periods = [FittingPeriod(split.train, split.get_test_set(kind, repeats=True).pairs)]

    blend = build_blend(split.train, kind, horizon)
    # A random split, and that of `validation.split=last`, hold out all rows of a pair.
    splits_pairs = kind == "random" or kind == settings.validation.split == "last"
    fits_repeats = not splits_pairs and any(blend.select_repeat_entries(blend.repeat_weights).values())

    def get_targets(repeats: bool) -> PairCollection:
        test = split.get_test_set(kind, repeats)
        return (sample_test_users(test, MAX_BLEND_USERS) if kind == "last" else test).pairs

    pairs_with_repeats = get_targets(repeats=True) if fits_repeats else None
    new_pairs = get_targets(repeats=False)
    n = settings.recommend.n
    blend, search_plan = fit_blend(replace(model, blend=blend), split.train, new_pairs, pairs_with_repeats, n)
    if not has_second_stage:
        return blend

    metadata = model.metadata.model_copy(update={"search_plan": search_plan})
    model = replace(model, blend=replace(blend, attributes=attributes), metadata=metadata)
    blend = add_second_stages(model, periods, fits_repeats, n, previous)
    if stage := blend.get_second_stage(repeats=not settings.recommend.exclude_seen):
        log.info(f"{stage.describe_choice()} (horizon {horizon / 3.6e9:g}h)")
    return blend

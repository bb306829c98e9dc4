"""The rows that a fit holds out for early stopping, for fitting the blend and for the gate."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.splits import (
    SplitRule,
    TimeSplit,
    create_last_row_split,
    create_time_split,
    get_timestamps,
    mark_targets,
    sample_user_mask,
)
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_extent, get_timestamp_quantile
from lfm_spark.engines.releasable import Releasable
from lfm_spark.evaluation.holdout import (
    Holdout,
    build_test_set,
    build_training_set,
    create_split_rules,
    disable_novelty,
    has_only_seen_targets,
)
from lfm_spark.evaluation.scoring import MIN_USERS
from lfm_spark.kernels.hashing import derive_seed

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings, ValidationSettings

MAX_USERS = 10_000  # the approximate size of the user sample, so that validation costs the same at any scale
MAX_BLEND_USERS = 4_000
MAX_SECOND_STAGE_USERS = 8_000
_PREFERRED_MIN_USERS = 100  # with fewer, the gate cannot distinguish a bad model from noise, so other splits are tried
MAX_TIME_FRACTION = 0.24  # of the rows that a blend is fitted on
_FRACTION_MULTIPLIERS = (1, 2, 4)  # of the fraction that a time split holds out, tried in order


@dataclass(frozen=True)
class SampledSplit:
    """A split that is tested on a sample of the users who have both training rows and targets."""

    held_out: SplitRule
    tested: SplitRule  # the held-out rows of the sampled users
    user_count: int  # of testable users, before sampling
    user_fraction: float  # the sampling probability; above 1 if all users are sampled


@dataclass(frozen=True)
class ValidationPlan:
    """The splits that have enough users, by kind ("time", "last" or "random")."""

    splits: dict[str, SampledSplit]
    is_warm_start: bool  # if true, the earlier model was trained on none of the held-out rows


def _mark_users_with_rows(events: Events, row_mask: np.ndarray) -> np.ndarray:
    """Return a boolean (users,) mask of the users with a row in the boolean (rows,) `row_mask`."""
    return np.diff(np.searchsorted(np.flatnonzero(row_mask), events.indptr)) > 0


def _sample_split(history: History, rule: SplitRule, settings: Settings, max_users: int) -> SampledSplit:
    """Limit the test rows of `rule` to about `max_users` users."""
    window_start = history.window_start
    only_seen = has_only_seen_targets(history, settings)
    tests_repeats = only_seen or not settings.recommend.exclude_seen

    def mark_testable_users(events: Events, with_repeats: bool) -> np.ndarray:
        is_held_out = rule(events)
        is_trainable = mark_targets(events, only_seen=False)
        if window_start is not None:
            is_trainable = is_trainable & (get_timestamps(events) >= window_start)
        is_target = is_held_out & is_trainable & mark_targets(events, only_seen)
        if not with_repeats:
            is_target &= events.mark_pair_starts()
        has_training_rows = _mark_users_with_rows(events, is_trainable & ~is_held_out)
        return np.asarray(_mark_users_with_rows(events, is_target) & has_training_rows)

    user_count = history.events.map(lambda events: int(mark_testable_users(events, tests_repeats).sum())).sum()
    user_fraction = max_users / max(user_count, 1)

    def mark_tested_rows(events: Events) -> np.ndarray:
        # Keep the users whose only targets are repeats, or the repeat features would be fitted without them.
        is_sampled = mark_testable_users(events, with_repeats=True) & sample_user_mask(events, user_fraction)
        return np.asarray(rule(events) & np.repeat(is_sampled, events.counts))

    # A time split must hold out the later rows of all users, or they would leak future information.
    held_out = rule if isinstance(rule, TimeSplit) else mark_tested_rows
    return SampledSplit(held_out, mark_tested_rows, user_count, user_fraction)


def _iterate_candidate_rules(
    history: History, config: ValidationSettings, settings: Settings, newer_than: int | None
) -> Iterator[SplitRule]:
    """Yield the preferred split rule and then its fallbacks. They hold out only rows `newer_than` a timestamp."""
    if config.split == "last" != settings.validation.split:
        rule = create_last_row_split(derive_seed(settings.seed, False), has_only_seen_targets(history, settings))
        if settings.blend.split is None:  # in a session log, only the newest sessions show the current trend
            newer_than = max(get_timestamp_quantile(history, 1 - config.fraction), newer_than or int(NULL_TIMESTAMP))
    else:
        rule = next(create_split_rules(history, config, settings.seed))
    if not isinstance(rule, TimeSplit):
        yield rule if newer_than is None else lambda events: rule(events) & create_time_split(newer_than)(events)
    elif newer_than is None or rule.cutoff > newer_than:
        yield rule
        if get_timestamp_quantile(history, 0.5) < rule.cutoff:  # the newest rows may share a timestamp, such as a date
            yield create_time_split(rule.cutoff - 1)
    elif get_timestamp_extent(new_rows := replace(history, window_start=newer_than + 1)).row_count:
        yield create_time_split(get_timestamp_quantile(new_rows, 0.5))  # leaves half of the new rows for training
        yield create_time_split(newer_than)


def _select_split(
    history: History, config: ValidationSettings, settings: Settings, newer_than: int | None
) -> SampledSplit | None:
    """Return the first candidate split with enough users, or else the largest with at least `MIN_USERS`.

    The fraction of a split that `validation.split` requests is never increased.
    """
    is_requested = config.split == settings.validation.split
    fits_second_stage = config.split == "last" and settings.blend.rerank  # a time split has periods for that
    blend_users = MAX_SECOND_STAGE_USERS if fits_second_stage else MAX_BLEND_USERS
    max_users = MAX_USERS if is_requested else blend_users
    min_users = MIN_USERS if is_requested else _PREFERRED_MIN_USERS
    may_increase_fraction = config.split == "time" and not is_requested and newer_than is None
    candidates = []
    fractions = {min(config.fraction * multiplier, MAX_TIME_FRACTION) for multiplier in _FRACTION_MULTIPLIERS}
    for fraction in sorted(fractions) if may_increase_fraction else [config.fraction]:
        scaled_config = config.model_copy(update={"fraction": fraction})
        for rule in _iterate_candidate_rules(history, scaled_config, settings, newer_than):
            split = _sample_split(history, rule, settings, max_users)
            if split.user_count >= min_users:
                return split
            if split.user_count >= MIN_USERS:
                candidates.append(split)
    return max(candidates, key=lambda split: split.user_count, default=None)


def plan_validation(
    history: History, configs: list[ValidationSettings], settings: Settings, start_timestamps: list[int | None]
) -> ValidationPlan | None:
    """Select a split for each of `configs`. Return None if the first has too few users.

    `start_timestamps` are tried in order. Each is the newest timestamp that an earlier model was trained on, or None
    for a cold start.
    """
    primary_kind = configs[0].split
    plans = []
    for newer_than in start_timestamps:
        selected = {config.split: _select_split(history, config, settings, newer_than) for config in configs}
        splits: dict[str, SampledSplit] = {kind: split for kind, split in selected.items() if split}
        if primary_kind not in splits:
            continue
        plan = ValidationPlan(splits, is_warm_start=newer_than is not None)
        is_requested = primary_kind == settings.validation.split
        if all(selected.values()) and (is_requested or splits[primary_kind].user_count >= _PREFERRED_MIN_USERS):
            return plan
        plans.append(plan)
    return max(plans, key=lambda plan: (len(plan.splits), plan.splits[primary_kind].user_count), default=None)


@dataclass(frozen=True)
class ValidationSplit(Releasable):
    """One training set without the rows of any split of `plan`, and a test set for each split.

    Each set is cached on first use. As a context manager, it releases them on exit.
    """

    history: History
    plan: ValidationPlan
    settings: Settings
    _test_sets: dict[tuple[str, bool], Dataset] = field(default_factory=dict, init=False)
    _exit_stack: ExitStack = field(default_factory=ExitStack, init=False)

    @cached_property
    def train(self) -> History:
        rules = [split.held_out for split in self.plan.splits.values()]
        train = build_training_set(self.history, lambda events: np.any([rule(events) for rule in rules], axis=0))
        return self._exit_stack.enter_context(train)

    @cached_property
    def only_seen(self) -> bool:
        return has_only_seen_targets(self.history, self.settings)

    def get_test_set(self, kind: str, repeats: bool) -> Dataset:
        """Return the target pairs of one split. Pairs that are seen in `train` are dropped unless `repeats` is true."""
        if (kind, repeats) not in self._test_sets:
            tested = self.plan.splits[kind].tested
            test = build_test_set(self.history, self.train, tested, only_seen=self.only_seen, repeats=repeats)
            self._test_sets[kind, repeats] = self._exit_stack.enter_context(test)
        return self._test_sets[kind, repeats]

    def get_holdout(self, kind: str) -> Holdout:
        """Return the holdout of one split, with `recommend.novelty` disabled. The caller must not release it."""
        test = self.get_test_set(kind, repeats=not self.settings.recommend.exclude_seen)
        return Holdout(self.train, test, disable_novelty(self.settings), lists_all_users=False)

    def release(self) -> None:
        self._exit_stack.close()

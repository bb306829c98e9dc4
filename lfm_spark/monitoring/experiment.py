"""What the users of both arms of an experiment did, whatever their lists contained."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from datetime import date

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import find_indices, merge_sorted_ids
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.engines.releasable import Releasable
from lfm_spark.evaluation.lift import (
    COUNT_VARIANCE_POWER,
    VALUE_VARIANCE_POWER,
    Lift,
    OutcomeSums,
    estimate_lift,
)


@dataclass(frozen=True)
class UserOutcomes:
    """The arm and the outcomes of each user with a list, in one partition. `+` adds another period, by user."""

    users: pa.Array  # ascending
    is_control: np.ndarray
    conversions: np.ndarray  # float64 (users,)
    values: np.ndarray  # float64 (users,)

    def __add__(self, other: UserOutcomes) -> UserOutcomes:
        users = merge_sorted_ids([self.users, other.users])
        total = UserOutcomes(users, np.zeros(len(users), bool), np.zeros(len(users)), np.zeros(len(users)))
        for operand in (self, other):
            indices = find_indices(operand.users, users)
            total.is_control[indices] = operand.is_control
            total.conversions[indices] += operand.conversions
            total.values[indices] += operand.values
        return total

    def count_arm_changes(self, other: UserOutcomes) -> int:
        """Count the users who are in one arm here, and in the other arm in `other`."""
        indices = find_indices(other.users, self.users)
        return int((self.is_control[indices[indices >= 0]] != other.is_control[indices >= 0]).sum())


@dataclass(frozen=True)
class Arm:
    """The totals of one arm. `+` merges disjoint sets of users."""

    conversions: OutcomeSums
    values: OutcomeSums

    def __add__(self, other: Arm) -> Arm:
        return Arm(self.conversions + other.conversions, self.values + other.values)


def sum_arms(outcomes: PartitionedCollection[UserOutcomes]) -> tuple[Arm, Arm]:
    """Return the treated arm and the control arm."""

    def sum_partition(part: UserOutcomes) -> tuple[Arm, Arm]:
        treated, control = (
            Arm(OutcomeSums.from_outcomes(part.conversions[mask]), OutcomeSums.from_outcomes(part.values[mask]))
            for mask in (~part.is_control, part.is_control)
        )
        return treated, control

    return outcomes.map(sum_partition).reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]))


def estimate_lifts(treated: Arm, control: Arm, has_values: bool) -> dict[str, Lift]:
    """Return the lift per user in "conversion" and, if `has_values`, in "value". It is empty if an arm is."""
    if not (treated.conversions.user_count and control.conversions.user_count):
        return {}
    lifts = {"conversion": estimate_lift(treated.conversions, control.conversions, COUNT_VARIANCE_POWER)}
    if has_values:
        lifts["value"] = estimate_lift(treated.values, control.values, VALUE_VARIANCE_POWER)
    return lifts


@dataclass
class PooledExperiment(Releasable):
    """Each user's outcomes over the latest consecutive dates with one assignment, so that the user is the unit."""

    dates: list[date | None] = field(default_factory=list)
    totals: PartitionedCollection[UserOutcomes] | None = None

    def add_date(self, run_date: date | None, outcomes: PartitionedCollection[UserOutcomes]) -> None:
        """Add the next date. Pooling restarts if a user changed arms: the arms' users would differ in their dates."""
        if self.totals and not self.totals.zip_with(outcomes, UserOutcomes.count_arm_changes).sum():
            outcomes = self.totals.zip_with(outcomes, operator.add)
        else:
            self.dates.clear()
        totals = outcomes.truncate_lineage("outcomes")
        self.release()
        self.totals = totals
        self.dates.append(run_date)

    def estimate_lifts(self, has_values: bool) -> dict[str, Lift]:
        return estimate_lifts(*sum_arms(self.totals), has_values) if self.totals else {}

    def release(self) -> None:
        if self.totals:
            self.totals.release()

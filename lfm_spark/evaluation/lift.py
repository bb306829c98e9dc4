"""The lift of an experiment: the difference between the mean outcomes of its two arms, with a 95% interval.

Spending is so skewed that a small arm usually lacks its rare large values, and underestimates its own variance:
Welch's interval then covers far less than 95%. This is a score interval instead. It pools the variance of both arms,
and divides it between them in proportion to a power of the means that each tested lift implies.
"""

from __future__ import annotations

import math
import operator
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from lfm_spark.evaluation.scoring import MIN_USERS
from lfm_spark.evaluation.significance import Z_95

COUNT_VARIANCE_POWER = 1.0  # quasi-Poisson
VALUE_VARIANCE_POWER = 1.5  # Tweedie: between more orders (1) and larger orders (2)
_MIN_EXPECTED_NONZERO_COUNT = 10  # in the smaller arm, at the rate of both arms
_BISECTION_STEPS = 40


@dataclass(frozen=True)
class OutcomeSums:
    """The sufficient statistics of one outcome for each user of an arm. `+` merges disjoint sets of users."""

    user_count: int
    nonzero_count: int
    total: float
    absolute_total: float
    square_total: float

    @staticmethod
    def from_outcomes(outcomes: np.ndarray) -> OutcomeSums:
        totals = (float(terms.sum()) for terms in (outcomes, np.abs(outcomes), np.square(outcomes)))
        return OutcomeSums(len(outcomes), int(np.count_nonzero(outcomes)), *totals)

    def __add__(self, other: OutcomeSums) -> OutcomeSums:
        return OutcomeSums(*map(operator.add, astuple(self), astuple(other)))

    @property
    def mean(self) -> float:
        return self.total / self.user_count

    @property
    def squared_deviation_sum(self) -> float:
        return max(self.square_total - self.total * self.mean, 0)


class Lift(NamedTuple):
    """The treated arm's mean minus the control arm's. The bounds are None if there are too few users."""

    difference: float
    low: float | None = None
    high: float | None = None


def estimate_lift(treated: OutcomeSums, control: OutcomeSums, variance_power: float) -> Lift:
    """Estimate the lift between two non-empty arms, whose variances are proportional to mean ** `variance_power`."""
    difference = treated.mean - control.mean
    both = treated + control
    sizes = np.array([treated.user_count, control.user_count])
    if sizes.min() < MIN_USERS or both.nonzero_count * sizes.min() < _MIN_EXPECTED_NONZERO_COUNT * both.user_count:
        return Lift(difference)
    deviation_sum = treated.squared_deviation_sum + control.squared_deviation_sum

    def compute_standard_error(lift: float) -> float:
        # Absolute values keep the means positive where refunds cancel sales.
        means = (both.absolute_total + lift * np.array([control.user_count, -treated.user_count])) / both.user_count
        weights = np.maximum(means, 0) ** variance_power
        return math.sqrt(deviation_sum * (weights / sizes).sum() / (weights @ (sizes - 1)))

    def find_bound(sign: int) -> float:
        accepted = 0.0
        rejected = Z_95 * math.sqrt(deviation_sum) / (sizes.min() - 1)  # no division of the variance exceeds this
        for _ in range(_BISECTION_STEPS):
            margin = (accepted + rejected) / 2
            if margin <= Z_95 * compute_standard_error(difference + sign * margin):
                accepted = margin
            else:
                rejected = margin
        return float(difference + sign * accepted)

    return Lift(difference, find_bound(-1), find_bound(1))

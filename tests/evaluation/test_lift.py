"""The confidence interval of a lift, in simulated experiments."""

import numpy as np
import pytest

from lfm_spark.evaluation.lift import COUNT_VARIANCE_POWER, VALUE_VARIANCE_POWER, OutcomeSums, estimate_lift


def estimate_from_outcomes(treated, control, variance_power=VALUE_VARIANCE_POWER):
    return estimate_lift(OutcomeSums.from_outcomes(treated), OutcomeSums.from_outcomes(control), variance_power)


@pytest.mark.parametrize(
    ("control_count", "order_lift", "price_lift"),
    [(150, 0, 0), (150, 0.3, 0), (150, 0, 0.3), (150, -0.2, 0), (1500, 0.3, 0)],
)
def test_interval_covers_the_true_lift_of_skewed_values(control_count, order_lift, price_lift):
    rng = np.random.default_rng(0)

    def draw_users(count, order_rate, price_factor):
        orders = rng.poisson(rng.gamma(0.5, 2 * order_rate, count)).astype(float)
        signs = np.where(rng.random(count) < 0.05, -1, 1)
        return orders, orders * signs * price_factor * rng.lognormal(-(1.3**2) / 2, 1.3, count)

    true_lifts = (0.2 * order_lift, 0.2 * 0.9 * ((1 + order_lift) * (1 + price_lift) - 1))
    covered_counts = np.zeros(2)
    for _ in range(400):
        treated = draw_users(3000 - control_count, 0.2 * (1 + order_lift), 1 + price_lift)
        control = draw_users(control_count, 0.2, 1)
        for index, power in enumerate((COUNT_VARIANCE_POWER, VALUE_VARIANCE_POWER)):
            lift = estimate_from_outcomes(treated[index], control[index], power)
            covered_counts[index] += lift.low <= true_lifts[index] <= lift.high
    assert covered_counts / 400 == pytest.approx([0.95, 0.95], abs=0.03)


def test_equal_arms_have_the_normal_interval():
    treated, control = np.random.default_rng(0).normal([[10.5], [10]], 1, (2, 1000))
    margin = 1.96 * np.sqrt((treated.var(ddof=1) + control.var(ddof=1)) / 1000)
    difference = treated.mean() - control.mean()
    assert estimate_from_outcomes(treated, control) == pytest.approx(
        (difference, difference - margin, difference + margin)
    )


@pytest.mark.parametrize(
    ("treated", "control"),
    [(np.ones(1000), np.ones(29)), (np.arange(1000) < 50, np.arange(100) < 5), (np.zeros(100), np.zeros(100))],
)
def test_too_few_users_or_conversions_give_no_interval(treated, control):
    assert estimate_from_outcomes(treated.astype(float), control.astype(float)) == (0, None, None)

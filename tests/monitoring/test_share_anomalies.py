"""The beta-binomial model of a share."""

import numpy as np
import pytest
from scipy import stats

from lfm_spark.monitoring.share_anomalies import compute_p_value, fit_beta_binomial


@pytest.mark.parametrize(("count", "size", "mean", "dispersion"), [(5, 5, 0.3, 0.1), (500, 1000, 0.01, 0.02)])
def test_p_value_equals_that_of_scipy(count, size, mean, dispersion):
    concentration = 1 / dispersion - 1
    expected = stats.betabinom.pmf(np.arange(count, size + 1), size, mean * concentration, (1 - mean) * concentration)
    assert compute_p_value(count / size, size, mean, dispersion) == pytest.approx(expected.sum(), rel=1e-6, abs=0)


def test_fit_ignores_two_broken_days_among_four_weeks():
    values = np.append(np.random.default_rng(0).binomial(200, 0.1, 26) / 200, [1, 1])
    mean, dispersion = fit_beta_binomial(values, np.full(28, 200))
    assert mean == pytest.approx(0.1, abs=0.02)
    assert dispersion < 0.02

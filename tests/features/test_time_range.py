"""The time range of a log."""

import numpy as np
import pytest

from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.features.time_range import HourlyHistogram
from tests.support.blends import MICROSECONDS_PER_DAY as DAY


@pytest.mark.parametrize(
    "outliers",
    [[], [NULL_TIMESTAMP] * 500, [0] * 400, [30_000 * DAY] * 40, [-(2**62), 2**62], [20_106 * DAY]],
    ids=range(6),
)
def test_outlying_timestamps_do_not_change_time_range(outliers):
    inliers = np.linspace(20_000 * DAY, 20_100 * DAY, 3000).astype(np.int64)
    timestamps = np.append(inliers, np.array(outliers, np.int64))
    even, odd, empty = map(HourlyHistogram.from_timestamps, (timestamps[::2], timestamps[1::2], timestamps[:0]))
    time_range = (even + odd + empty).get_time_range()
    assert time_range.now == pytest.approx(20_100 * DAY, abs=DAY / 10)
    assert time_range.span == pytest.approx(100 * DAY, abs=DAY / 5)

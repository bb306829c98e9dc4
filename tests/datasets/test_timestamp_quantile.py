"""Quantiles of a history's timestamps."""

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.config.loading import build_settings
from lfm_spark.datasets import timestamp_statistics
from tests.support.data import START_TIMESTAMP
from tests.support.evaluation import load_table


@pytest.mark.parametrize("distinct_count", [3, 10**9])
def test_quantile_is_exact(embedded, monkeypatch, distinct_count):
    monkeypatch.setattr(timestamp_statistics, "_MAX_COLLECTED_ROWS", 2)
    timestamps = START_TIMESTAMP * 10**6 + np.random.default_rng(0).integers(distinct_count, size=5000) * 977
    column = pa.array(timestamps, pa.timestamp("us"))
    table = pa.table({"user_id": timestamps % 50, "item_id": timestamps % 7, "timestamp": column})
    history = load_table(embedded, table, build_settings({"train.blocks": 3}))
    for fraction in (0, 0.5, 0.94, 1):
        expected = np.quantile(timestamps, fraction, method="lower")
        assert timestamp_statistics.get_timestamp_quantile(history, fraction) == expected

"""Standard errors and paired confidence intervals."""

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.evaluation.significance import compute_paired_difference, compute_standard_error
from tests.support import data
from tests.support.evaluation import build_holdouts

ASCENDING = np.arange(80)
DESCENDING = ASCENDING[::-1]


def compute_user_ndcg(item_order):
    """Return each user's NDCG@10 for a fixed `item_order`, with the user's last item as the only target."""
    ranks = [
        [item for item in item_order if item not in items[:-1]].index(items[-1])
        for items in data.group_items_by_user(data.generate_shop()).values()
    ]
    return np.array([1 / np.log2(rank + 2) if rank < 10 else 0 for rank in ranks])


def score_both_orders(engine):
    (holdout,) = build_holdouts(engine, data.generate_shop(), evaluate__split="last")
    return [holdout.evaluate_ranking(pa.array(order)) for order in (ASCENDING, DESCENDING)]


@pytest.mark.parametrize("engine_fixture", ["embedded", pytest.param("spark_engine", marks=pytest.mark.slow)])
def test_interval_is_paired_and_counts_each_user_once(request, engine_fixture):
    score, other_score = score_both_orders(request.getfixturevalue(engine_fixture))
    differences = compute_user_ndcg(ASCENDING) - compute_user_ndcg(DESCENDING)
    mean = differences.mean()
    margin = 1.96 * differences.std(ddof=1) / np.sqrt(len(differences))
    expected = pytest.approx({"difference": mean, "low": mean - margin, "high": mean + margin})
    assert compute_paired_difference([score], [other_score]) == expected
    assert compute_paired_difference([score, score], [other_score, other_score]) == expected


def test_standard_error_has_no_bessel_correction_by_default(embedded):
    score, other_score = score_both_orders(embedded)
    ndcg = compute_user_ndcg(ASCENDING)
    differences = ndcg - compute_user_ndcg(DESCENDING)
    assert compute_standard_error([score]) == pytest.approx((ndcg.std() / np.sqrt(240), 240))
    assert compute_standard_error([score], [other_score]) == pytest.approx((differences.std() / np.sqrt(240), 240))

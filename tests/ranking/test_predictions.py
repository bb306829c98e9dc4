"""Scores for given rows."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support import data
from tests.support.shop_models import MODEL_FITTERS


@pytest.mark.parametrize("fit_model", MODEL_FITTERS)
def test_prediction_equals_ranking_score(fit_model):
    model = fit_model()
    predictions = model.transform(model.recommend(n=20))
    np.testing.assert_allclose(predictions["prediction"], predictions["score"], atol=1e-5)


@pytest.mark.parametrize("fit_model", MODEL_FITTERS)
def test_rows_with_null_unknown_or_duplicate_ids_are_kept(fit_model):
    rows = pa.table({"user_id": [None, 9999, 1, 1, 1], "item_id": [1, 1, 9999, 9999, None], "note": list("abcde")})
    predictions = data.read_rows(fit_model().transform(rows))
    assert sorted(row["note"] for row in predictions if np.isfinite(row["prediction"])) == list("abcde")

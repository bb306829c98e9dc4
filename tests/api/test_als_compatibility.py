"""lfm_spark.als compared with MLlib's ALS on edge cases."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml import recommendation

from lfm_spark import InputError
from lfm_spark.als import ALS, ALSModel
from tests.support import data

ZERO_ID = -1
NEGATIVE_ID = 900
UNKNOWN_ID = 999
NON_POSITIVE_ROWS = [(ZERO_ID, 1, 0), (ZERO_ID, 2, 0), (NEGATIVE_ID, 1, -2), (1, ZERO_ID, 0), (2, NEGATIVE_ID, -1)]
PAIRS = pa.table(
    {"user": [ZERO_ID, NEGATIVE_ID, 1, 1, UNKNOWN_ID, ZERO_ID], "item": [1, 1, ZERO_ID, NEGATIVE_ID, 1, UNKNOWN_ID]}
)


def create_ratings(extra_rows=()):
    shop = data.generate_shop()
    rows = [(row["user_id"], row["item_id"], 1) for row in shop.to_pylist()] + list(extra_rows)
    return pa.table(list(map(list, zip(*rows, strict=True))), names=["user", "item", "rating"])


def summarize_model(model, create_frame):
    """Return the results that do not depend on the training algorithm."""
    summary = {}
    for side, factors in (("user", model.userFactors), ("item", model.itemFactors)):
        rows = data.read_rows(factors)
        summary[f"{side}_count"] = len(rows)
        summary[f"zero_{side}s"] = sorted(row["id"] for row in rows if not any(row["features"]))
    pairs = create_frame(PAIRS)
    predictions = data.read_rows(model.setColdStartStrategy("drop").transform(pairs))
    summary["predictions"] = {(row["user"], row["item"]): row["prediction"] for row in predictions}
    for side, all_lists, subset_lists in (
        ("user", model.recommendForAllUsers(500), model.recommendForUserSubset(pairs, 2)),
        ("item", model.recommendForAllItems(500), model.recommendForItemSubset(pairs, 2)),
    ):
        summary[f"{side}_list_lengths"] = [len(row["recommendations"]) for row in data.read_rows(all_lists)]
        summary[f"{side}_list_is_zero"] = {
            row[side]: all(entry["rating"] == 0 for entry in row["recommendations"])
            for row in data.read_rows(subset_lists)
        }
    return summary


EXPECTED_SUMMARY = {
    "user_count": 242,
    "item_count": 82,
    "zero_users": [ZERO_ID, NEGATIVE_ID],
    "zero_items": [ZERO_ID, NEGATIVE_ID],
    "predictions": {(ZERO_ID, 1): 0, (NEGATIVE_ID, 1): 0, (1, ZERO_ID): 0, (1, NEGATIVE_ID): 0},
    "user_list_lengths": [82] * 242,
    "item_list_lengths": [242] * 82,
    "user_list_is_zero": {ZERO_ID: True, NEGATIVE_ID: True, 1: False},
    "item_list_is_zero": {ZERO_ID: True, NEGATIVE_ID: True, 1: False},
}


@pytest.mark.parametrize("alpha", [0, 1, 40])
def test_ids_without_a_positive_rating_get_zero_vectors(alpha):
    model = ALS(rank=8, implicitPrefs=True, alpha=alpha).fit(create_ratings(NON_POSITIVE_ROWS))
    assert summarize_model(model, lambda table: table) == EXPECTED_SUMMARY


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", [ALS, recommendation.ALS], ids=["lfm_spark", "mllib"])
def test_zero_vectors_match_mllib_after_save_and_load(estimator_class, frame, tmp_path):
    estimator = estimator_class(rank=8, maxIter=2, implicitPrefs=True)
    if estimator_class is not ALS:
        estimator.setNumBlocks(1)
    model = estimator.fit(frame(create_ratings(NON_POSITIVE_ROWS)))
    model.save(str(tmp_path / "model"))
    assert summarize_model(type(model).load(str(tmp_path / "model")), frame) == EXPECTED_SUMMARY


def check_id_column_names(estimator_class, create_frame, user_column, item_column):
    ratings = create_frame(create_ratings().rename_columns([user_column, item_column, "rating"]))
    estimator = estimator_class(maxIter=1, implicitPrefs=True, userCol=user_column, itemCol=item_column)
    model = estimator.setPredictionCol("output").fit(ratings)
    predictions = data.read_rows(model.transform(ratings))
    assert list(predictions[0]) == [user_column, item_column, "rating", "output"]
    assert np.isfinite([row["output"] for row in predictions]).sum() == 2400
    for lists, query_column, entry_column in (
        (model.recommendForUserSubset(ratings, 1), user_column, item_column),
        (model.recommendForItemSubset(ratings, 1), item_column, user_column),
    ):
        row = data.read_rows(lists)[0]
        assert list(row) == [query_column, "recommendations"]
        assert row["recommendations"][0][entry_column] in range(240)


@pytest.mark.parametrize(
    "names", [("source", "target"), ("rank", "Score"), ("support", "label"), ("prediction", "reason_rank")], ids=str
)
def test_id_columns_may_have_names_that_list_tables_reserve(names):
    check_id_column_names(ALS, lambda table: table, *names)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", [ALS, recommendation.ALS], ids=["lfm_spark", "mllib"])
def test_reserved_id_column_names_match_mllib(estimator_class, frame):
    check_id_column_names(estimator_class, frame, "source", "prediction")


def test_model_with_reserved_id_column_name_loads(tmp_path):
    ratings = create_ratings().rename_columns(["source", "item", "rating"])
    model = ALS(implicitPrefs=True, userCol="source").fit(ratings)
    model.save(str(tmp_path / "model"))
    assert ALSModel.load(str(tmp_path / "model")).transform(ratings) == model.transform(ratings)


def describe_params(estimator):
    return {param.name: (type(value), value) for param, value in estimator.extractParamMap().items()}


@pytest.mark.slow
@pytest.mark.usefixtures("spark")
def test_param_defaults_and_conversions_match_mllib():
    actual = describe_params(ALS())
    expected = describe_params(recommendation.ALS())
    assert actual.pop("seed") == (expected.pop("seed")[0], 42)  # MLlib's default seed differs between processes
    assert actual == expected
    values = {"rank": 2.0, "maxIter": np.float64(3), "regParam": 1, "alpha": np.int64(2), "seed": 7.0, "blockSize": 8.0}
    assert describe_params(ALS(**values)) == describe_params(recommendation.ALS(**values))


def test_setters_and_param_maps_convert_values():
    estimator = ALS(rank=2.0).setAlpha(3)
    estimator = estimator.copy({estimator.maxIter: 4.0})
    values = [estimator.getRank(), estimator.getAlpha(), estimator.getMaxIter(), estimator.getSeed()]
    assert repr(values) == "[2, 3.0, 4, 42]"


@pytest.mark.parametrize(
    ("name", "value"), [("rank", 2.5), ("implicitPrefs", "false"), ("seed", "1"), ("userCol", 0), ("blockSize", True)]
)
def test_values_that_mllib_cannot_convert_are_rejected(name, value):
    with pytest.raises(TypeError):
        getattr(recommendation.ALS, name).typeConverter(value)
    with pytest.raises(InputError, match=f"{name} cannot be"):
        getattr(ALS(), f"set{name[0].upper()}{name[1:]}")(value)

"""A ranking feature is one class: once registered, it is fitted, stored, scored and explained."""

import json

import numpy as np
import pytest

from lfm_spark import InputError, Recommender
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.base import ItemFeature, PairFeature, QueryFeature, SplitWeights
from lfm_spark.features.registry import FEATURES
from tests.support import data

PROMOTED_ITEM = 1
# No user of the shop has an item of another category, so no built-in feature lists `PROMOTED_ITEM` for these users.
OTHER_USERS = [user for user in range(240) if user % data.CATEGORY_COUNT != PROMOTED_ITEM % data.CATEGORY_COUNT]


class ToyItemFeature(ItemFeature):
    weight_names = ("toy",)
    default_weights = SplitWeights(time=(200.0,))
    reason = "promoted"

    def compute_values(self, context):
        return (context.items.ids.to_numpy() == PROMOTED_ITEM).astype(np.float32)[None]


class ToyQueryFeature(QueryFeature):
    weight_names = ("toy",)
    default_weights = SplitWeights(time=(2000.0,))
    reason = "promoted"

    def compute_query(self, context, users, weights):
        promoted_factors = context.items.matrix[context.items.ids.index(PROMOTED_ITEM).as_py()]
        return np.tile(promoted_factors * np.float32(weights[0]), (len(users.factors), 1))


class ToyPairFeature(PairFeature):
    weight_names = ("toy",)
    default_weights = SplitWeights(time=(200.0,))
    reason = "promoted"

    def compute_values(self, context, history):
        user_count = len(history.indptr) - 1
        items = np.full(user_count, context.items.ids.index(PROMOTED_ITEM).as_py(), np.int32)
        return CsrMatrix(np.arange(user_count + 1), items, np.ones((1, user_count), np.float32))


@pytest.fixture
def register_feature():
    """A function that appends a feature to `FEATURES` until the end of the test."""
    built_in_features = list(FEATURES)
    yield FEATURES.append
    FEATURES[:] = built_in_features


@pytest.mark.parametrize("feature_class", [ToyItemFeature, ToyQueryFeature, ToyPairFeature])
def test_registered_feature_applies_to_lists_recommender_and_explanations(
    lfm, shop_file, published, tmp_path, register_feature, feature_class
):
    baseline = data.group_items_by_user(published / "recommendations")
    assert not any(baseline[user][0] == PROMOTED_ITEM for user in OTHER_USERS)

    register_feature(feature_class())
    lfm("run", "--input", shop_file, "--output", tmp_path, sets=data.SMALL_MODEL)
    model_directory = tmp_path / "model"
    assert json.loads((model_directory / "model.json").read_text())["blend"]["weights"]["toy"] > 0
    lists = data.group_items_by_user(tmp_path / "recommendations")
    assert {lists[user][0] for user in OTHER_USERS} == {PROMOTED_ITEM}

    recommender = Recommender.load(model_directory)
    assert {user: list(dict(recommender.recommend(user))) for user in lists} == lists
    assert recommender.recommend(history=[0, 4, 8])[0][0] == PROMOTED_ITEM

    lfm("explain", "--model", model_directory, "--input", shop_file, "--output", tmp_path)
    top_reasons = {
        row["user_id"]: (row["item_id"], row["because"], row["because_item_id"])
        for row in data.read_rows(tmp_path / "explanations")
        if row["rank"] == row["reason_rank"] == 1
    }
    assert {top_reasons[user] for user in OTHER_USERS} == {(PROMOTED_ITEM, "promoted", None)}


def test_feature_registered_after_training_has_no_effect(published, register_feature):
    expected = Recommender.load(published / "model").recommend(0)
    register_feature(ToyItemFeature())
    assert Recommender.load(published / "model").recommend(0) == expected


def test_model_with_unregistered_feature_raises_input_error(out):
    metadata = json.loads((out / "model" / "model.json").read_text())
    metadata["blend"]["weights"]["toy"] = 1.0
    (out / "model" / "model.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="ranking feature 'toy'"):
        Recommender.load(out / "model")

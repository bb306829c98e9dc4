"""Fitting new users against fixed items, with each loss."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark.data.interactions import Interactions
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.retrieval.fold_in import build_fold_in
from tests.support import data
from tests.support.training import build_dataset, fit_factors, serialize_embeddings

LOSSES = {"softmax": {}, "squared": {"loss": "squared", "epochs": 60}, "logistic": {"loss": "logistic"}}


def to_interactions(engine, table):
    return build_dataset(engine, table, 1).pairs.collect()[0]


def create_history(items, weights=None):
    """Return the interactions of a single user."""
    weights = None if weights is None else np.array(weights, np.float32)
    indptr = np.array([0, len(items)])
    return Interactions(0, pa.array([0]), pa.array(items), indptr, np.arange(len(items)), weights=weights)


def predict_categories(items, users):
    """Return each user's category with the highest mean score."""
    scores = users.matrix @ items.matrix.T + items.bias
    return scores.reshape(len(scores), -1, data.CATEGORY_COUNT).mean(axis=1).argmax(axis=1).tolist()


@pytest.fixture(scope="module", params=LOSSES)
def factors(request, embedded):
    with fit_factors(embedded, data.generate_shop(), 1, **LOSSES[request.param]) as factors:
        yield factors


@pytest.fixture
def fold_in(factors):
    return build_fold_in(factors.items, factors.hyperparameters)


def test_new_users_prefer_their_category(embedded, factors, fold_in):
    pairs = to_interactions(embedded, data.generate_shop(user_count=100, seed=1))
    users = fold_in(pairs)
    assert predict_categories(factors.items, users) == [user % data.CATEGORY_COUNT for user in range(100)]
    assert users.counts.tolist() == pairs.counts.tolist()
    assert users.history_hashes.tolist() == pairs.hash_histories().tolist()


def test_embedding_depends_only_on_history_in_any_thread(embedded, fold_in):
    pairs = to_interactions(embedded, data.generate_shop(user_count=100, seed=1))
    with ThreadPoolExecutor(4) as pool:
        single_users = list(pool.map(lambda user: fold_in(pairs.take_users(np.array([user]))), range(100)))
    assert serialize_embeddings(Embeddings.concatenate(single_users)) == serialize_embeddings(fold_in(pairs))
    renamed = fold_in(replace(pairs, users=pc.add(pairs.users, 1000)))
    assert renamed.matrix.tolist() == fold_in(pairs).matrix.tolist()


@pytest.mark.parametrize("category", [0, 1])
def test_items_with_larger_weights_dominate(factors, fold_in, category):
    items = [0, 1, 4, 5, 8, 9]
    users = fold_in(create_history(items, [4 if item % 4 == category else 0.2 for item in items]))
    assert predict_categories(factors.items, users) == [category]


def test_cold_start_items_are_positives_but_never_negatives(factors, fold_in):
    source_items = factors.items.take_rows(np.array([2, 6, 10]))
    cold_items = replace(source_items, ids=pa.array([100, 101, 102]), counts=np.zeros(3, np.int64))
    extended_fold_in = build_fold_in(Embeddings.concatenate([factors.items, cold_items]), factors.hyperparameters)
    assert predict_categories(factors.items, extended_fold_in(create_history([100, 101, 102]))) == [2]
    history = create_history([1, 5])
    assert serialize_embeddings(extended_fold_in(history)) == serialize_embeddings(fold_in(history))


def test_unknown_items_are_ignored(fold_in):
    expected = serialize_embeddings(fold_in(create_history([1, 5])))
    assert serialize_embeddings(fold_in(create_history([1, 5, 999]))) == expected
    user = fold_in(create_history([999]))
    assert (user.counts.tolist(), user.matrix.any(), user.bias.any()) == ([0], False, False)
    assert fold_in(create_history([1]).take_users(np.zeros(0, int))).matrix.shape == (0, 8)


def test_user_with_every_item_gets_finite_factors(fold_in):
    assert np.isfinite(fold_in(create_history(list(range(80)))).matrix).all()


@pytest.mark.parametrize(
    "keywords", [{}, {"solver": "lbfgs", "user_reg": 1, "item_reg": 1, "epochs": 25}], ids=["dsgd", "lbfgs"]
)
def test_rating_fold_in_minimizes_training_loss(embedded, keywords):
    train, test = (table.set_column(2, "rating", pc.multiply(table["rating"], 10)) for table in data.generate_ratings())
    is_known_user = pc.field("user_id") < 100
    with fit_factors(embedded, train.filter(is_known_user), 1, feedback="explicit", **keywords) as factors:
        items = factors.items
        hyperparameters = factors.hyperparameters
    pairs = to_interactions(embedded, train)
    pairs = replace(pairs, weights=np.random.default_rng(0).uniform(0.5, 2, len(pairs.item_indices)).astype(np.float32))
    users = build_fold_in(items, hyperparameters)(pairs)
    scores = hyperparameters.mean + users.bias[:, None] + items.bias + users.matrix @ items.matrix.T
    test = test.filter(~is_known_user)
    errors = scores[test["user_id"].to_numpy(), test["item_id"].to_numpy()] - test["rating"].to_numpy()
    assert np.sqrt(np.mean(errors**2)) < 4

    # Solve the normal equations of user 110.
    users = users.to_training_units(hyperparameters)
    items = items.to_training_units(hyperparameters)
    is_user = pairs.user_indices == 110
    item_rows = pairs.item_indices[is_user]
    design = np.column_stack([items.matrix, np.ones(len(items.ids))])[item_rows]
    weights = pairs.weights[is_user]
    targets = (pairs.values[is_user] - hyperparameters.mean) / hyperparameters.scale - items.bias[item_rows]
    penalty = hyperparameters.user_reg
    if hyperparameters.solver == "dsgd":
        penalty = hyperparameters.user_reg * len(item_rows) + hyperparameters.shrinkage
    expected = np.linalg.solve(design.T * weights @ design + penalty * np.eye(9), design.T @ (weights * targets))
    np.testing.assert_allclose([*users.matrix[110], users.bias[110]], expected, atol=1e-3)

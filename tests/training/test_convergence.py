"""Training recovers the structure of generated data, and reports divergence."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.errors import LFMError
from lfm_spark.training.trainer import Trainer
from tests.support import data
from tests.support.training import build_dataset, build_test_settings, collect_embeddings, fit_factors

IMPLICIT_LOSSES = [{}, {"loss": "squared", "epochs": 60}, {"loss": "logistic"}]


def compute_scores(factors):
    users, items = collect_embeddings(factors)
    return factors.hyperparameters.mean + users.bias[:, None] + items.bias + users.matrix @ items.matrix.T


def compute_rmse(factors, table):
    users, items, ratings = (column.to_numpy() for column in table.columns)
    return np.sqrt(np.mean(np.square(compute_scores(factors)[users, items] - ratings)))


def compute_shop_precision(factors):
    """Return the fraction of the top 5 unseen items that are in their user's category. Random lists get 0.14."""
    scores = compute_scores(factors)
    shop = data.generate_shop()
    scores[shop["user_id"].to_numpy(), shop["item_id"].to_numpy()] = -np.inf
    return data.compute_category_precision(dict(enumerate(np.argsort(-scores)[:, :5])))


def transform_ratings(table, function):
    return table.set_column(2, "rating", pa.array(function(table["rating"].to_numpy())))


@pytest.mark.parametrize("replicas", [1, 12])
@pytest.mark.parametrize(
    "keywords",
    [
        {"shrinkage": 0, "epochs": 150},
        {"steps": "plain", "decay": 0.99, "epochs": 150, "biased": False, "learning_rate": 0.03},
        {"steps": "plain", "decay": 1, "epochs": 14, "learning_rate": 0.08, "blocks": 2},
    ],
    ids=str,
)
def test_low_rank_matrix_is_recovered(embedded, keywords, replicas):
    train, test = data.generate_ratings()
    keywords = keywords | {"feedback": "explicit", "user_reg": 0.002, "item_reg": 0.002, "replicas": replicas}
    assert compute_rmse(fit_factors(embedded, train, **keywords), test) < 0.15  # the standard deviation is 0.8


@pytest.mark.parametrize("replicas", [1, 4])
@pytest.mark.parametrize("keywords", IMPLICIT_LOSSES, ids=str)
def test_every_implicit_loss_learns_categories(embedded, keywords, replicas):
    factors = fit_factors(embedded, data.generate_shop(), partition_count=4, replicas=replicas, **keywords)
    assert compute_shop_precision(factors) > 0.9


@pytest.mark.slow
def test_redrawn_join_negatives_learn_categories(spark_engine):
    keywords = {"method": "join", "redraw_every": 20, "epochs": 60}
    with fit_factors(spark_engine, data.generate_shop(), partition_count=1, **keywords) as factors:
        assert compute_shop_precision(factors) > 0.9


@pytest.mark.parametrize("keywords", IMPLICIT_LOSSES, ids=str)
def test_pair_weights_determine_preferred_category(embedded, keywords):
    """Each user has ten items of their own category, with weight 3, and ten of the next, with weight 0.3."""
    shop = data.generate_shop().drop_columns("timestamp")
    shifted_shop = shop.set_column(1, "item_id", pa.array((shop["item_id"].to_numpy() + 1) % 80))
    dataset = build_dataset(embedded, pa.concat_tables([shop, shifted_shop]), 2)

    def add_weights(pairs):
        users, items = (ids.to_numpy() for ids in pairs.get_id_columns())
        return replace(pairs, weights=np.where(users % 4 == items % 4, 3, 0.3).astype(np.float32))

    with Trainer(replace(dataset, pairs=dataset.pairs.map(add_weights))) as trainer:
        scores = compute_scores(trainer.fit(build_test_settings(**keywords)))
    categories = scores.reshape(240, -1, data.CATEGORY_COUNT).mean(axis=1).argmax(axis=1)
    assert np.mean(categories == np.arange(240) % 4) > 0.95


@pytest.mark.parametrize(("scale", "shift"), [(2, 0), (4, -12), (25, 0), (70_000, 0)])
def test_losses_are_invariant_to_rating_scale(embedded, scale, shift):
    table = data.generate_ratings()[0]
    scaled_table = transform_ratings(table, lambda ratings: ratings * scale + shift)
    expected = fit_factors(embedded, table, partition_count=1, feedback="explicit").losses
    actual = fit_factors(embedded, scaled_table, partition_count=1, feedback="explicit").losses
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("replicas", [1, 12])
def test_heavy_tailed_play_counts_converge(embedded, replicas):
    table = data.generate_ratings()[0]
    table = transform_ratings(table, lambda ratings: np.minimum(np.round(np.exp(ratings * 2)), 350_000))
    losses = fit_factors(embedded, table, feedback="explicit", replicas=replicas).losses
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("steps", ["plain", "adaptive"])
@pytest.mark.parametrize("biased", [True, False])
def test_divergence_error_names_epoch_and_setting(embedded, steps, biased, replicas):
    keywords = {"learning_rate": 10, "steps": steps, "biased": biased, "replicas": replicas}
    with pytest.raises(LFMError, match=r"epoch 1:.*train\.learning_rate"):
        fit_factors(embedded, data.generate_ratings()[0], feedback="explicit", **keywords)

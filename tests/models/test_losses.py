"""The contract of the `Loss` interface, for every implementation and for one that a test defines."""

import ast

import numpy as np
import pytest

from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.losses import IMPLICIT_LOSSES, get_loss
from lfm_spark.models.losses.base import Loss, LossDefaults, StepResult
from lfm_spark.retrieval.fold_in import build_fold_in
from tests.support import data
from tests.support.paths import REPOSITORY_ROOT
from tests.support.training import (
    build_dataset,
    build_test_settings,
    collect_embeddings,
    fit_factors,
    generate_sparse_table,
)


@pytest.fixture(params=[*({"loss": name} for name in IMPLICIT_LOSSES), {"feedback": "explicit"}], ids=str)
def keywords(request):
    return request.param


@pytest.fixture
def dataset(embedded, keywords):
    return build_dataset(embedded, generate_sparse_table(keywords), 1)


@pytest.fixture
def loss(dataset, keywords):
    return get_loss(resolve_hyperparameters(build_test_settings(**keywords), dataset.summary))


def test_initial_factors_are_float32_and_normalized_if_declared(dataset, loss):
    users = Embeddings.create_for_users(dataset.pairs.collect()[0]).initialize(loss.hyperparameters)
    assert (users.matrix.dtype, users.matrix.shape) == (np.float32, (dataset.summary.user_count, 8))
    assert np.allclose(np.linalg.norm(users.matrix, axis=1), 1) == loss.has_unit_factors


def test_training_lowers_loss_and_respects_declared_properties(embedded, keywords, loss):
    factors = fit_factors(embedded, generate_sparse_table(keywords), 2, replicas=2, **keywords)
    users, items = collect_embeddings(factors)
    assert factors.losses[-1] < factors.losses[0]
    assert users.bias.any() == loss.supports_bias
    assert np.allclose(np.linalg.norm(items.matrix, axis=1), 1) == loss.has_unit_factors


def test_search_ranges_contain_their_start(loss):
    search_space = loss.get_search_space()
    assert search_space
    for search_range in search_space.values():
        assert 0 < search_range.low <= search_range.start <= search_range.high


def test_merge_limit_and_logit_scale_are_in_range(loss):
    assert loss.get_merge_limit(1) == 1
    assert 1 / 8 <= loss.get_merge_limit(8) <= 1
    assert loss.logit_scale > 0


def test_influence_is_positive_for_underestimated_pairs(loss):
    influence = loss.compute_influence(np.array([0.1, 0.5]), np.array([4.0, 5.0]), np.ones(2))
    assert influence.shape == (2,)
    assert (influence > 0).all()


class CountingLoss(Loss):
    """Counts each user's positives in every factor."""

    name = "counting"
    supports_bias = False

    @classmethod
    def get_defaults(cls, settings, summary, biased, ratio):
        return LossDefaults(adaptive_learning_rate=1, plain_learning_rate=1, epochs=3)

    def get_search_space(self):
        return {}

    def initialize_factors(self, uniform):
        return np.zeros_like(uniform)

    def step(self, positives, sampler, users, items, epoch):
        users.matrix[:] += np.diff(positives.indptr)[:, None]
        return StepResult(total_loss=epoch * len(positives.items), sample_count=len(positives.items))

    def create_fold_in(self, items):
        return lambda histories, _: (np.outer(np.diff(histories.indptr), np.ones(self.hyperparameters.factors)), 0.0)

    @property
    def logit_scale(self):
        return 1.0

    def compute_influence(self, scores, ratings, weights):
        return weights


def test_custom_loss_controls_defaults_training_and_fold_in(embedded, monkeypatch):
    monkeypatch.setitem(IMPLICIT_LOSSES, "logistic", CountingLoss)  # the settings accept only the released names
    factors = fit_factors(embedded, data.generate_shop(items_per_user=10), loss="logistic", blocks=2, replicas=2)
    users, items = collect_embeddings(factors)
    assert factors.losses == [0, 1, 2]
    assert (users.matrix == 30).all()
    pairs = build_dataset(embedded, data.generate_shop(items_per_user=4), 1).pairs.collect()[0]
    assert (build_fold_in(items, factors.hyperparameters)(pairs).matrix == 4).all()


def test_only_settings_schema_and_loss_modules_name_a_loss():
    package = REPOSITORY_ROOT / "lfm_spark"
    paths = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in IMPLICIT_LOSSES
    }
    assert {path for path in paths if not path.startswith("models/losses/")} == {"config/schema.py"}
